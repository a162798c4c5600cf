"""Idle time between one training's last step and the next one's first, for isorun and other launchers.

    pip install hydra-core 'ray[tune]'      # each is left out if it is missing
    python scripts/benchmarks/bench_gap.py [SECONDS]

Each training takes 20 Adam steps, on the GPU if there is one. Under isorun's default start it then sleeps SECONDS
(default 6) in place of a longer training, since a standby needs that time to import torch.
Ray contacts cloud metadata addresses when it starts; use `unshare --net` if that is unwelcome.
"""

import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """
import json, os, time

def train(n, wait=0):
    import torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x, y, start = torch.randn(64, 64).to(device), torch.randint(10, (64,)).to(device), time.time()
    for _ in range(20):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    loss.item()
    time.sleep(wait)
    with open(os.environ["SPANS"], "a") as file:
        print(json.dumps([start, time.time()]), file=file)
"""
LOOP = "from job import train\nfor n in range(8): train(n)"
SPAWN = """
import multiprocessing, job
if __name__ == "__main__":
    for n in range(4):
        process = multiprocessing.get_context("spawn").Process(target=job.train, args=[n])
        process.start()
        process.join()
"""
HYDRA = """
import hydra, job, sys
sys.argv += ["--multirun", "+n=range(8)"]
hydra.main(version_base=None)(lambda config: job.train(config.n))()
"""
RAY = """
import os, job, ray, torch
from ray import tune
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
trial = tune.with_resources(lambda config: job.train(config["n"]), {"cpu": 1, "gpu": min(1, torch.cuda.device_count())})
tune.run(trial, config={"n": tune.grid_search([0, 1, 2, 3])}, storage_path=os.getcwd())
"""


def isorun(start: str, runs: int, wait: float) -> str:
    experiment = {"entry": "job.py:train", "params": {"wait": wait}, "grid": {"n": list(range(runs))}}
    return f"import isorun\nisorun.sweep({ {'start': start, 'parallel': 1, 'experiments': [experiment]} })"


def median_gap(launcher: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        Path(folder, "launch.py").write_text(launcher)
        spans = Path(folder, "spans.jsonl")
        env = os.environ | {"OMP_NUM_THREADS": "1", "SPANS": str(spans), "RAY_USAGE_STATS_ENABLED": "0"}
        done = subprocess.run([sys.executable, "launch.py"], cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        times = [json.loads(line) for line in spans.read_text().splitlines()]
    return float(statistics.median(after[0] - before[1] for before, after in itertools.pairwise(times)))


def main(wait: float) -> None:
    launchers = {
        "plain spawn": (SPAWN, "yes", "torch"),
        "Ray Tune": (RAY, "yes", "ray"),
        "isorun": (isorun("spawn", 6, wait), "yes", "torch"),
        "isorun, forkserver": (isorun("forkserver", 20, 0), "yes", "torch"),
        "Hydra multirun": (HYDRA, "no", "hydra"),
        "plain loop": (LOOP, "no", "torch"),
    }
    print(f"{'launcher':<20}{'gap':>9}{'vs spawn':>10}  fresh process")
    gaps: list[float] = []
    for name, (launcher, fresh, needs) in launchers.items():
        if importlib.util.find_spec(needs):
            gaps.append(median_gap(launcher))
            print(f"{name:<20}{gaps[-1]:>8.3f}s{gaps[0] / gaps[-1]:>9.1f}×  {fresh}", flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 6)
