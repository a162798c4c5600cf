output: out
parallel: 1
ignore_changes: [notes.py]
objective: {metric: loss, goal: min, window: 2, require: {size: {max: 8}}}
experiments:
  - name: search
    entry: job.py:fit
    search: {runs: 2, method: random, space: {x: [1, 9]}, first: [{x: 1}]}
    early_stop: true
  - {name: race, entry: "job.py:fit", grid: {x: [2, 2.01]}, seeds: {min: 2, max: 3}}
  - name: test
    after: {name: search, top: 1}
    entry: job.py:test
    params: {model: "{parent.dir}/model.txt", step: "{parent.best.step}"}
  - {name: shared, entry: "job.py:resume_from_fixed_path", grid: {x: [5, 6]}, version: 2}
  - {name: oom, command: [sh, -c, "echo MemoryError; exit 1"]}
