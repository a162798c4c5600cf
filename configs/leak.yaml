# yaml-language-server: $schema=../docs/sweep.schema.json
# A training that leaks in two ways. scripts/examples/leak_demo.py runs it in plain loops too, for comparison.
workdir: ..
parallel: 1

experiments:
  - name: leaky
    entry: scripts/examples/leak_demo.py:train
    grid: {index: [1, 2, 3, 4]}
