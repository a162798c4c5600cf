# yaml-language-server: $schema=../docs/sweep.schema.json
# Searches for a model and its learning rate on handwritten digits, and stops the runs that fall behind.
workdir: ..
objective: {metric: accuracy, goal: max}

experiments:
  - name: digits
    entry: scripts/examples/train_digits.py:fit
    params: {epochs: 20}
    search:
      runs: 40
      space:
        model: [mlp, cnn, gru]
        lr: {min: 1.0e-5, max: 1.0, log: true}
        batch_size: [16, 32, 64, 128]
    seeds: [0]
    early_stop: true
