"""The wall time of a whole sweep, and the idle gap between its trainings, for isorun and other launchers.

    pip install hydra-core 'ray[tune]'      # each is left out if it is missing
    python scripts/benchmarks/bench_launchers.py [WORKLOAD...] [--launchers A,B] [--rounds N] [--busy PROCESSES]

Trainings use the GPU if there is one, and run one at a time, each with all the cores. Figures are medians.
Ray contacts cloud metadata addresses when it starts; use `unshare --net` if that is unwelcome.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CNN = """
import torch
from torch import nn

def work(steps):
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(*layers).to(device := "cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    x, y = torch.randn(64, 1, 8, 8).to(device), torch.randint(10, (64,)).to(device)
    yield
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
    loss.item()
"""
LIGHTNING = """
import lightning, torch
from torch import nn

class Sine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
    def training_step(self, x):
        self.log("loss", loss := nn.functional.mse_loss(self.net(x), x.sin()))
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def work(steps):
    lightning.seed_everything(0)
    trainer = lightning.Trainer(max_steps=steps, devices=1)
    yield
    trainer.fit(Sine(), torch.utils.data.DataLoader(torch.randn(64 * steps, 1), 64))
"""
TRANSFORMERS = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

def work(steps):
    config = AutoConfig.for_model("gpt2", vocab_size=128, n_positions=32, n_embd=32, n_layer=1, n_head=2)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(128, (2000, 32))]
    settings = TrainingArguments("out", max_steps=steps, logging_steps=10, report_to="none")
    trainer = Trainer(AutoModelForCausalLM.from_config(config), settings, train_dataset=samples)
    yield
    trainer.train()
"""
# Each workload's `work` yields once it is set up.
TRAIN = """
import json, os, time

def train(n):
    next(stages := work({steps}))
    start = time.time()
    next(stages, None)
    with open(os.environ["SPANS"], "a") as file:
        print(json.dumps([start, time.time()]), file=file)
"""


class Workload(NamedTuple):
    source: str
    runs: int
    steps: int


WORKLOADS = {
    "short": Workload(CNN, 24, 250),
    "long": Workload(CNN, 4, 3000),
    "few": Workload(CNN, 5, 50),  # for --busy, under which the others can take an hour
    "lightning": Workload(LIGHTNING, 12, 200),
    "transformers": Workload(TRANSFORMERS, 12, 50),
}

ISORUN = """
import isorun
experiment = {"entry": "job.py:train", "grid": {"n": list(range(RUNS))}}
assert all(one.status == "ok" for one in isorun.sweep({"start": START, "parallel": 1, "experiments": [experiment]}))
"""
SPAWN = """
import multiprocessing
def train(n):
    __import__("job").train(n)
for n in range(RUNS) if __name__ == "__main__" else ():
    (process := multiprocessing.get_context("spawn").Process(target=train, args=[n])).start()
    process.join()
"""
HYDRA = """
import hydra, job, sys
sys.argv += ["--multirun", f"+n=range({RUNS})"]
hydra.main(version_base=None)(lambda config: job.train(config.n))()
"""
RAY = """
import os, ray, shutil
from ray import tune
ray.init(include_dashboard=False, object_store_memory=10**8)
everything = {"cpu": ray.cluster_resources()["CPU"], "gpu": int(bool(shutil.which("nvidia-smi")))}
trial = tune.with_resources(lambda config: __import__("job").train(config["n"]), everything)
tune.run(trial, config={"n": tune.grid_search(list(range(RUNS)))}, storage_path=os.getcwd())
"""
# By name: the program, and the package that it needs.
LAUNCHERS = {
    "loop": ("import job\nfor n in range(RUNS): job.train(n)", "torch"),
    "isorun": (ISORUN.replace("START", "'auto'"), "torch"),
    "isorun-spawn": (ISORUN.replace("START", "'spawn'"), "torch"),
    "hydra": (HYDRA, "hydra"),
    "spawn": (SPAWN, "torch"),
    "ray": (RAY, "ray"),
}


def measure(workload: Workload, launcher: str) -> tuple[float, float, float]:
    """The whole sweep's seconds, one training's, and the gap's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(workload.source + TRAIN.format(steps=workload.steps))
        Path(folder, "launch.py").write_text(f"RUNS = {workload.runs}\n{launcher}")
        spans, began = Path(folder, "spans.jsonl"), time.monotonic()
        env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        env |= {"SPANS": str(spans), "RAY_USAGE_STATS_ENABLED": "0"}
        done = subprocess.run([sys.executable, "launch.py"], cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        seconds, times = time.monotonic() - began, [json.loads(line) for line in spans.read_text().splitlines()]
    gap = statistics.median(after[0] - before[1] for before, after in itertools.pairwise(times))
    return seconds, statistics.median(end - start for start, end in times), gap


def compare(name: str, launchers: list[str], rounds: int) -> None:
    print(f"{name:<14}{'wall':>9}{'vs first':>10}{'training':>10}{'gap':>9}")
    results = [[measure(WORKLOADS[name], LAUNCHERS[one][0]) for one in launchers] for _ in range(rounds)]
    medians = [list(map(statistics.median, zip(*one, strict=True))) for one in zip(*results, strict=True)]
    for launcher, (wall, training, gap) in zip(launchers, medians, strict=True):
        print(f"  {launcher:<12}{wall:>8.1f}s{wall / medians[0][0]:>9.2f}×{training:>9.2f}s{gap:>8.3f}s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--launchers", default=",".join(LAUNCHERS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--busy", type=int, default=0, help="other processes that each keep a core busy")
    args = parser.parse_args()
    launchers = [name for name in args.launchers.split(",") if importlib.util.find_spec(LAUNCHERS[name][1])]
    with contextlib.ExitStack() as others:
        for _ in range(args.busy):
            # In a session of its own, as another user's job is, and only for as long as this process lives.
            spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
            others.callback(subprocess.Popen([sys.executable, "-c", spin], start_new_session=True).kill)
        for name in args.workloads:
            compare(name, launchers, args.rounds)


if __name__ == "__main__":
    main()
