# yaml-language-server: $schema=../docs/sweep.schema.json
# Padded batches that grow longer. The finder sees only short ones and picks a batch that fails late;
# recovery then splits it, and the run goes on from its checkpoint with the same effective batch.
workdir: ..
objective: {metric: loss, goal: min, at: last}

experiments:
  - name: padded
    entry: scripts/examples/train_padded.py:fit
    params: {batch_size: 16, grad_accum: 8, steps: 20, longest: 512}
    seeds: [0]
    batch: {param: batch_size, accumulate: grad_accum, find: fit}
    gpus: 0
    host_memory: 1400MiB
