"""Probes taken and batch found by isorun, Lightning's Tuner and accelerate's finder, against the same limits.

    python scripts/benchmarks/bench_finder.py [LIMIT ...]

Lightning and accelerate are left out where they are not installed.
Every finder trains the same model, whose memory grows in proportion to the batch. On a GPU, samples are sized
so that the GPU holds about LIMIT of them, and the OOMs are real. Without one, the room is 1.5 GiB of host memory:
isorun probes against that as `host_memory`, and since the other two would not survive a real host OOM, their
model raises CUDA's error for any batch above the exact limit that isorun's `binsearch` has found.
"""

import importlib.util
import json
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
HOST_ROOM, HOST_BASE = 1536 << 20, 300 << 20
START = 2


class Model(torch.nn.Module):
    def __init__(self, width: int, limit: int | None = None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.width, self.limit = width, limit

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        if self.limit and len(batch) > self.limit:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate more.")
        activations = torch.ones(len(batch), self.width, device=DEVICE)
        time.sleep(0.1)
        return activations[:, :1].sum() * self.weight.sum()


def train(batch_size: int, width: int, limit: int | None = None) -> int:
    model = Model(width, limit).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(batch_size)).backward()
        optimizer.step()
    return batch_size


def by_isorun(mode: str, width: int) -> tuple[int, int]:
    experiment = {
        "entry": f"{Path(__file__).resolve()}:train",
        "params": {"batch_size": START, "width": width},
        "batch": {"param": "batch_size"},
        "host_memory": None if ON_GPU else f"{HOST_ROOM}B",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "exp.yaml").write_text(json.dumps([experiment]))
        command = [sys.executable, "-m", "isorun", "find-batch", "exp.yaml", "--mode", mode, "--format", "json"]
        found = json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)[0]
    return found["probes"], found["batch_size"]


def by_lightning(mode: str, width: int, limit: int | None) -> tuple[int, int]:
    lightning: Any = importlib.import_module("lightning.pytorch")
    tried: list[int] = []
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model, self.batch_size = Model(width, limit), START

        def training_step(self, batch: torch.Tensor, _index: int) -> Any:
            tried.append(len(batch))
            return self.model(batch)

        def train_dataloader(self) -> Any:
            samples: Any = torch.ones(100_000)
            return torch.utils.data.DataLoader(samples, batch_size=self.batch_size)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(default_root_dir=folder, devices=1, logger=False, enable_progress_bar=False)
        found = importlib.import_module("lightning.pytorch.tuner").Tuner(trainer).scale_batch_size(Module(), mode=mode)
    return len(set(tried)), found


def by_accelerate(start: str, width: int, limit: int | None) -> tuple[int, int]:
    tried = []

    def attempt(batch_size: int) -> int:
        tried.append(batch_size)
        return train(batch_size, width, limit)

    finder = importlib.import_module("accelerate").find_executable_batch_size(attempt, starting_batch_size=int(start))
    found = finder()
    return len(tried), found


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """In a process of its own, so that no finder inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def room() -> int:
    return torch.cuda.mem_get_info()[0] if ON_GPU else HOST_ROOM - HOST_BASE


def main(limits: list[int]) -> None:
    rivals = [("lightning", by_lightning, "power"), ("lightning", by_lightning, "binsearch")]
    others = [*rivals, ("accelerate", by_accelerate, "2048")]
    table: dict[str, list[str]] = {}
    free = apart(room)
    for wanted in limits:
        width = int(free / (wanted + 0.5) / 4)
        found = {f"isorun {mode}": by_isorun(mode, width) for mode in ("fit", "power", "binsearch")}
        exact = found["isorun binsearch"][1]
        for package, finder, mode in others:
            if importlib.util.find_spec(package):
                name = f"{package} {'from ' * mode.isdigit()}{mode}"
                found[name] = apart(finder, mode, width, None if ON_GPU else exact)
        table.setdefault("probes → size", []).append(f"limit {exact}")
        for name, (probes, size) in found.items():
            table.setdefault(name, []).append(f"{probes} → {size}")
    for name, cells in table.items():
        print(f"{name:<22}" + "".join(f"{cell:>14}" for cell in cells))


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [37, 300, 1500])
