# yaml-language-server: $schema=../docs/sweep.schema.json
workdir: ..
objective: {metric: eval_loss, goal: min}

experiments:
  - name: gpt2
    entry: scripts/examples/unedited/with_transformers.py
    args: "{flags} --output_dir {run_dir}"    # the script resumes from the last checkpoint there
    params:
      per_device_train_batch_size: 32
      gradient_accumulation_steps: 1
      max_steps: 40
      logging_steps: 10
      save_steps: 20
      report_to: none
    grid: {learning_rate: [1e-3, 1e-2]}
    batch: {param: per_device_train_batch_size, accumulate: gradient_accumulation_steps}
