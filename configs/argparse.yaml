# yaml-language-server: $schema=../docs/sweep.schema.json
workdir: ..
objective: {metric: error, goal: min}

experiments:
  - name: argparse
    entry: scripts/examples/unedited/with_argparse.py
    args: "{flags} --checkpoint {run_dir}/checkpoint.pt"    # the same path for every attempt, so it resumes
    params: {batch-size: 64, accumulate: 1}                 # named as the script's flags are
    grid: {lr: [0.03, 0.1]}
    batch: {param: batch-size, accumulate: accumulate}
    metrics: {epoch: 'epoch (\d+)', error: 'error (\S+)'}
