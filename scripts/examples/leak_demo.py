"""Shows the problem: memory in use at the start of each run, in two kinds of loop and under isorun.

    python scripts/examples/leak_demo.py

It measures the GPU's memory where there is one, and the process's otherwise.
"""

import atexit
import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import isorun

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 4096


class Schedule:
    """Keeps one of its own bound methods: a cycle, so the model and optimizer outlive `del` until a collection."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.step = self._decay

    def _decay(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.9


class Trainer:
    """Registers an exit hook, which keeps it and its dataloader alive whatever is collected."""

    def __init__(self, loader: DataLoader[tuple[torch.Tensor, ...]]) -> None:
        self.loader = loader
        atexit.register(self.close)

    def fit(self, model: nn.Module, schedule: Schedule) -> None:
        for (rows,), _ in zip(self.loader, range(3), strict=False):
            schedule.optimizer.zero_grad()
            nn.functional.mse_loss(model(rows), rows).backward()
            schedule.optimizer.step()
            schedule.step()

    def close(self) -> None:
        del self.loader


def mib_in_use() -> int:
    if DEVICE == "cpu":
        return psutil.Process().memory_info().rss >> 20
    free, total = torch.cuda.mem_get_info()
    return (total - free) >> 20


def train(index: int) -> dict[str, int]:
    """Leaves 256 MiB in the cycle and 128 MiB in the trainer."""
    at_start = mib_in_use()
    model = nn.Linear(WIDTH, WIDTH, device=DEVICE)
    trainer = Trainer(DataLoader(TensorDataset(torch.randn(8192, WIDTH, device=DEVICE)), batch_size=16))
    trainer.fit(model, Schedule(torch.optim.Adam(model.parameters())))
    return {"mib_at_start": at_start, "index": index}


def loop(runs: int, collect: bool) -> list[int]:
    starts = []
    for index in range(1, runs + 1):
        starts.append(train(index)["mib_at_start"])
        if collect:
            gc.collect()
            torch.cuda.empty_cache()
    return starts


def loop_in_one_process(runs: int, collect: bool) -> list[int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(loop, runs, collect).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as output:
        records = isorun.sweep(Path(__file__).parents[2] / "configs/leak.yaml", output=output)
    if failed := [record.error for record in records if record.status != "ok"]:
        raise SystemExit(failed[0])
    columns = {
        "plain loop": loop_in_one_process(len(records), collect=False),
        "gc.collect()": loop_in_one_process(len(records), collect=True),
        "isorun": [record.metrics["mib_at_start"] for record in records],
    }
    print(f"\nMiB of {'GPU' if DEVICE == 'cuda' else 'host'} memory in use as each run starts")
    print("run" + "".join(f"{name:>14}" for name in columns))
    for index, row in enumerate(zip(*columns.values(), strict=True), 1):
        print(f"{index:>3}" + "".join(f"{mib:>14}" for mib in row))


if __name__ == "__main__":
    main()
