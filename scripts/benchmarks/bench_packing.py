"""How long eight small trainings take on one GPU: one at a time, and four at a time.

python scripts/benchmarks/bench_packing.py [EPOCHS]
"""

import sys
import tempfile
import time
from pathlib import Path

import isorun


def sweep_seconds(epochs: int, gpu_memory: str | None) -> float:
    experiment = {
        "entry": f"{Path(__file__).parents[1] / 'examples/train_digits.py'}:fit",
        "params": {"model": "cnn", "epochs": epochs},
        "seeds": range(8),
        "gpus": 1,  # without a real GPU there is nothing to measure, so this refuses to run
        "gpu_memory": gpu_memory,
    }
    with tempfile.TemporaryDirectory() as output:
        began = time.monotonic()
        records = isorun.sweep([experiment], output=output, parallel=4 if gpu_memory else 1)
    if errors := [record.error for record in records if record.status != "ok"]:
        raise SystemExit(errors[0])
    return time.monotonic() - began


if __name__ == "__main__":
    epochs = int(sys.argv[1]) if sys.argv[1:] else 200
    try:
        alone, packed = sweep_seconds(epochs, None), sweep_seconds(epochs, "2GiB")
    except isorun.SweepError as error:
        raise SystemExit(error) from None
    print(f"one at a time: {alone:.0f} s; four at a time: {packed:.0f} s ({alone / packed:.1f}× faster)")
