# yaml-language-server: $schema=../docs/sweep.schema.json
workdir: ..
objective: {metric: val_loss, goal: min}

experiments:
  - name: lightning
    entry: scripts/examples/unedited/with_lightning.py
    cwd: "{run_dir}"    # last.ckpt lands in the run's own folder, where its next attempt finds it
    params: {batch_size: 64, accumulate_grad_batches: 1}
    grid: {lr: [3e-3, 3e-2]}
    batch: {param: batch_size, accumulate: accumulate_grad_batches}
