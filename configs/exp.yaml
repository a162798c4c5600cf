# yaml-language-server: $schema=../docs/sweep.schema.json
# Three models, two amounts of data and two training lengths, on handwritten digits.
workdir: ..
objective: {metric: accuracy, goal: max, at: last}

experiments:
  - name: digits
    entry: scripts/examples/train_digits.py:fit
    grid:
      model: [mlp, cnn, gru]
      train_size: [300, 1200]
      epochs: [3, 12]
    seeds: [0]
    timeout: 10m
