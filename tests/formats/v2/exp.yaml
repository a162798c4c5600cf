output: out
objective: {metric: loss, goal: min}
experiments:
  - name: search
    entry: job.py:fit
    search: {runs: 2, method: random, space: {x: [1, 9]}, first: [{x: 1}]}
    early_stop: true
  - {name: tune, entry: "job.py:fit", grid: {x: [3, 2]}, seeds: [0, 1]}
  - {name: test, after: {name: tune, top: 1}, entry: "job.py:test", params: {model: "{parent.dir}/model.txt"}}
  - {name: each, after: search, command: "true"}
  - name: resumed
    command: [sh, -c, 'echo loss 7.$#; touch "$0/ckpt.pt"; [ $# = 2 ]', "{run_dir}", "{config_file}"]
    config_file: base.yaml
    params: {lr: 1e-5}
    resume: {from: "*.pt", args: "{checkpoint}"}
    retries: 1
    metrics: {loss: 'loss (\S+)'}
  - {name: oom, command: [sh, -c, "echo MemoryError; exit 1"]}
