# yaml-language-server: $schema=../docs/sweep.schema.json
workdir: ..
objective: {metric: val/error, goal: min}    # read from TensorBoard's files in the run's folder

experiments:
  - name: hydra
    entry: scripts/examples/unedited/with_hydra.py
    args: "{overrides}"
    cwd: "{run_dir}"    # the checkpoint and the event files land there, and the next attempt resumes
    params: {data.batch_size: 64, optim.accumulate: 1}
    grid: {optim.lr: [0.03, 0.1]}
    gpus: 0             # the script trains on the CPU
    batch: {param: data.batch_size, accumulate: optim.accumulate}
