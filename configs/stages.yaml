# yaml-language-server: $schema=../docs/sweep.schema.json
# From a search to the number for a paper: isorun sweep configs/stages.yaml --format markdown
workdir: ..
objective: {metric: accuracy, goal: max}
snapshot: true

experiments:
  - name: tune
    entry: scripts/examples/train_digits.py:fit
    params: {epochs: 15}
    search:
      runs: 60
      space:
        model: [mlp, cnn, gru]
        lr: {min: 1.0e-5, max: 1.0, log: true}
        batch_size: [16, 32, 64, 128]
    seeds: [0]
    early_stop: true

  - name: confirm                      # the three best settings again, with five new seeds each
    after: {name: tune, top: 3, inherit: true}
    seeds: 5

  - name: test                         # the five models of the best of those, on unseen digits
    after: {name: confirm, top: 1}
    entry: scripts/examples/train_digits.py:test
    params: {checkpoint: "{parent.dir}/checkpoint.pt", model: "{parent.params.model}"}
