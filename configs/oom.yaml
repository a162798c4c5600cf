# yaml-language-server: $schema=../docs/sweep.schema.json
# The first run really runs out of memory, and is split until it fits. The second starts from what that taught.
# It uses the CPU and a cap on host memory, so that this happens on any machine.
workdir: ..
objective: {metric: accuracy, goal: max}

experiments:
  - name: wide
    entry: scripts/examples/train_wide.py:fit
    params: {batch_size: 1024, grad_accum: 1, steps: 8}
    grid: {lr: [0.02, 0.1]}
    seeds: [0]
    batch: {param: batch_size, accumulate: grad_accum}
    gpus: 0
    host_memory: 1400MiB
