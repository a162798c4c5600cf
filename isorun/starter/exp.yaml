# isorun plan exp.yaml       lists the runs
# isorun sweep exp.yaml      runs them, or continues where it stopped
# isorun results exp.yaml    ranks them

objective: {metric: val_loss, goal: min}
snapshot: true                # runs get the code as it is at the start, so you can keep editing

experiments:
  - name: next-letter
    entry: train.py:fit       # called with the params as keywords
    params: {steps: 300}
    grid:                     # every combination runs
      hidden: [32, 128]
      lr: [1e-3, 1e-2]
    seeds: [0]
    timeout: 10m
