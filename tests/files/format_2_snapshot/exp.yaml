snapshot: true
experiments:
  - entry: job.py:prepare
  - entry: job.py:fit
    after: prepare
    grid: {n: [1]}
