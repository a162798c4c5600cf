"""How much one sweep can drive: the real loop and journal, against 64 simulated nodes of 8 GPUs.

    python scripts/benchmarks/bench_cluster.py [RUNS [SECONDS_EACH]]

This file also plays srun and scontrol. Its nodes speak the real messages, but start no process. With 0 seconds a
run, the sweep is the bottleneck; with more, the runs also report their progress as often as real ones do.
"""

import heapq
import os
import select
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from isorun.model.gpus import Gpu, GpuStatus
from isorun.model.messages import (
    AttemptEnded,
    GpuStatuses,
    Heartbeat,
    JobGranted,
    LeaseGpus,
    NodeGone,
    NodeReady,
    Progress,
    StartAttempt,
    ToNode,
)
from isorun.model.metrics import MetricSummary
from isorun.model.outcome import PeakMemory
from isorun.model.timeline import MemorySample
from isorun.model.units import GIB
from isorun.node.streams import MARK, MessageReader, MessageWriter

NODES, GPUS = 64, 8
METRICS = {"loss": 0.25, "accuracy": 0.9, "step": 100}


class SimulatedNode:
    def __init__(self, name: str, seconds: float) -> None:
        self._seconds = seconds
        self._inbox, self._outbox = MessageReader[ToNode](0, ToNode), MessageWriter(1, MARK)
        os.set_blocking(1, True)
        gpus = [Gpu(index, f"GPU-{name}-{index}", "simulated", 80 * GIB) for index in range(GPUS)]
        self._statuses = {gpu.uuid: GpuStatus(used=0) for gpu in gpus}
        self._lease = LeaseGpus(0, [])
        self._due: list[tuple[float, str, float]] = []  # when, which attempt, and since when
        self._outbox.send(JobGranted(name, "1"))
        self._outbox.send(NodeReady(name, gpus, self._statuses, 1024 * GIB, 64, None, "", []))

    def serve(self) -> None:
        next_status = 0.0
        while not self._inbox.closed:
            wake_at = min(next_status, self._due[0][0]) if self._due else next_status
            if select.select([0], [], [], max(0, wake_at - time.monotonic()))[0]:
                self._take_orders()
            while self._due and self._due[0][0] <= time.monotonic():
                self._advance(*heapq.heappop(self._due)[1:])
            if time.monotonic() >= next_status:
                next_status = time.monotonic() + 1
                self._send_statuses()
                self._outbox.send(Heartbeat(0))
        self._outbox.send(NodeGone())

    def _take_orders(self) -> None:
        for order in self._inbox.receive():
            if isinstance(order, StartAttempt):
                heapq.heappush(self._due, (time.monotonic(), order.run_id, time.monotonic()))
            elif isinstance(order, LeaseGpus):
                self._lease = order
                self._send_statuses()

    def _advance(self, run_id: str, born: float) -> None:
        if (age := time.monotonic() - born) < self._seconds:
            self._outbox.send(Progress(run_id, METRICS, MemorySample(seconds=age, host=GIB, gpu=GIB)))
            pause = min(max(age / 40, 0.1), 1)
            heapq.heappush(self._due, (born + min(age + pause, self._seconds), run_id, born))
            return
        self._send_statuses()
        usage, metrics = PeakMemory(gpu=GIB, host=GIB), MetricSummary(METRICS)
        self._outbox.send(
            AttemptEnded(
                run_id=run_id, seconds=age, exit_code=0, finish="returned", released=True, usage=usage, metrics=metrics
            )
        )

    def _send_statuses(self) -> None:
        self._outbox.send(GpuStatuses(self._statuses, self._lease.serial, self._lease.gpus))


def play_slurm(folder: Path, seconds: float) -> None:
    names = " ".join(f"n{index}" for index in range(NODES))
    details = f"JobId=1 JobName=bench\\n  Nodes=all CPU_IDs=0-63 Mem=0 GRES=gpu:{GPUS}(IDX:0-{GPUS - 1})"
    programs = {
        "srun": f'exec {shlex.join([sys.executable, __file__, "node", str(seconds)])} "$@"',
        "scontrol": f'if [ "$2" = hostnames ]; then echo {names}; else printf "{details}"; fi',
        "squeue": "",
    }
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    os.environ.update(PATH=f"{folder}{os.pathsep}{os.environ['PATH']}", SLURM_JOB_ID="1", SLURM_JOB_NODELIST="all")


def measure(runs: int = 100_000, seconds: float = 0) -> None:
    # Only here, so that the 64 nodes stay small.
    from unittest import mock

    import psutil

    import isorun
    from isorun.scheduler import starting

    # One decision: look at every node, choose among their offers, and plan the attempt.
    decisions: list[float] = []
    offers, assign, began = starting._offers_by_node, starting._assign_gpus, [0.0]

    def begin(*args: Any) -> object:
        began[0] = time.perf_counter()
        return offers(*args)

    def finish(*args: Any) -> object:
        actions = list(assign(*args))
        decisions.append(time.perf_counter() - began[0])
        return actions

    with tempfile.TemporaryDirectory() as scratch:
        play_slurm(Path(scratch), seconds)
        Path(scratch, "runs/sweep/logs").mkdir(parents=True)
        Path(scratch, "train.py").write_text("def fit(a, b): ...")
        grid = {"a": list(range(100)), "b": list(range(runs // 100))}
        sweep = {"workdir": scratch, "experiments": [{"entry": "train.py:fit", "grid": grid}]}
        with mock.patch.object(starting, "_offers_by_node", begin), mock.patch.object(starting, "_assign_gpus", finish):
            records = isorun.sweep(sweep, quiet=True)

    attempts = [attempt for record in records for attempt in record.attempts if attempt.status == "ok"]
    span = max(attempt.ended or 0 for attempt in attempts) - min(attempt.started for attempt in attempts)
    gpus = {(attempt.node, *attempt.gpus) for attempt in attempts}
    cuts = statistics.quantiles(decisions, n=1000)
    print(f"{len(attempts):,} runs of {seconds:g} s ended ok on {len(gpus)} GPUs: {len(attempts) / span:.0f} a second")
    print(
        f"a decision: median {cuts[499] * 1000:.2f} ms, 99% {cuts[989] * 1000:.2f} ms, 99.9% {cuts[998] * 1000:.2f} ms"
    )
    cpu, size = sum(psutil.Process().cpu_times()[:2]) / len(attempts), psutil.Process().memory_info().rss
    print(f"the sweep: {cpu * 1000:.2f} ms of CPU a run, and {size / 1e6:.0f} MB at its end")


if __name__ == "__main__":
    if sys.argv[1:2] == ["node"]:
        name = next(word.removeprefix("--nodelist=") for word in sys.argv if word.startswith("--nodelist="))
        SimulatedNode(name, float(sys.argv[2])).serve()
    else:
        measure(int(sys.argv[1]) if sys.argv[1:] else 100_000, float(sys.argv[2]) if sys.argv[2:] else 0)
