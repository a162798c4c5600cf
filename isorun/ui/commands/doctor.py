"""`isorun doctor`: says what this machine has, and proves on it that leaked memory comes back."""

import contextlib
import importlib.metadata
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from importlib import resources

import click

from isorun.backends.choice import open_cluster
from isorun.backends.slurm.job import describe_host
from isorun.config.load import load
from isorun.engine.session import SweepOptions
from isorun.model.plan import Sweep, experiments_in
from isorun.model.units import GIB, MIB, show_size
from isorun.node.gpu import nvml
from isorun.node.gpu.tracker import GpuTracker, NodeGpus
from isorun.node.memory import host
from isorun.store.records import Record
from isorun.ui.commands.lookup import DEFAULT_FILE
from isorun.ui.run import run_and_report
from isorun.ui.terminal.progress import Terminal
from isorun.ui.text import printable

_LEAK = 256 * MIB

Say = Callable[[str, str], None]


@click.command()
@click.argument("file", required=False, type=click.Path(readable=False))
def doctor(file: str | None) -> None:
    """Check this machine, and prove on it that leaked memory comes back. Or check the nodes of FILE."""

    def say(topic: str, text: str) -> None:
        click.echo(printable(f"{topic:<10} {text}"))

    sweep = load(file or DEFAULT_FILE) if file or os.path.isfile(DEFAULT_FILE) else None
    is_well = _check_nodes(sweep, say) if sweep and (sweep.ray or sweep.hosts) else _check_machine(say)
    sys.exit(0 if is_well else 1)


def _check_nodes(sweep: Sweep, say: Say) -> bool:
    """Prints what each node has. Returns whether all can be used."""
    is_well = True
    cluster = open_cluster(sweep, experiments_in(sweep.runs, sweep.searches, sweep.stages))
    assert cluster
    with contextlib.closing(cluster):
        for node in cluster.survey():
            if isinstance(node, str):
                is_well = False
                say("PROBLEM", node)
                continue
            gpus = ", ".join(f"GPU {gpu.index} ({gpu.kind})" for gpu in node.gpus) or node.why_no_gpu
            say(node.node, f"{node.python or sys.executable}; {node.cores} cores, {show_size(node.host_total)}; {gpus}")
            for warning in node.warnings:
                say("note", f"{node.node}: {warning}")
            if node.driver_fault:
                is_well = False
                say("PROBLEM", f"the driver on {node.node} does not work ({node.driver_fault}); run `nvidia-smi` there")
    return is_well


def _check_machine(say: Say) -> bool:
    """Prints what this machine has. Returns whether isorun can isolate runs here."""
    say("isorun", f"{_installed_version('isorun')}, on Python {platform.python_version()} ({sys.platform})")
    say("torch", _installed_version("torch"))
    gpus = NodeGpus(describe_host())
    free = _describe_gpus(gpus, say)
    say(
        "memory",
        f"{show_size(host.memory_available())} available of {show_size(host.total_memory())}; {host.cores()} cores",
    )
    shared = host.shared_memory()
    small = "; DataLoader workers need more (in Docker, --shm-size)" if (shared or GIB) < GIB else ""
    say("/dev/shm", f"{show_size(shared)}{small}" if shared else "none")
    adoption = "orphans are adopted, so no process can escape its run"
    say("isolation", adoption if sys.platform == "linux" else "process groups only, which a daemon can escape")
    say("OOM kills", "counted by the kernel" if host.counts_oom_kills() else "not counted, so they read as failures")
    return _prove_memory_returns(free, say) and not gpus.driver_fault


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe_gpus(gpus: NodeGpus, say: Say) -> GpuTracker | None:
    """Prints the driver's version and each GPU's state. Returns a free GPU, or None if there is none."""
    if gpus.driver_fault:
        say("driver", f"PROBLEM: installed, but it does not work ({gpus.driver_fault}); check `nvidia-smi`")
    elif not gpus.by_uuid:
        say("GPUs", f"{gpus.why_none}, so runs use the CPU")
    else:
        say("driver", nvml.driver_version())
    free = []
    for uuid, status in gpus.statuses().items():
        gpu = gpus.by_uuid[uuid].gpu
        use = f"{show_size(status.used or 0)} of {show_size(gpu.total)} in use" if gpu.total else "memory unknown"
        state = {"ready": "", "leased": "; leased by a sweep"}.get(status.state, f"; {status.state}")
        say(f"GPU {gpu.index}", f"{gpu.name}, {use}{state}" + "".join(f"; {holder}" for holder in status.holders))
        if (
            status.state == "ready"
            and status.others <= (gpu.total or 0) / 5
            and not (status.exclusive and status.holders)
        ):
            free.append(gpus.by_uuid[uuid])
    for warning in gpus.warnings:
        say("note", warning)
    if gpus.by_uuid and not free:
        say("note", "no GPU is free, so the proof uses the CPU")
    return next(iter(free), None)


def _prove_memory_returns(tracker: GpuTracker | None, say: Say) -> bool:
    """Runs two trainings that leak memory on purpose, and prints whether the memory came back.

    They use the GPU of `tracker`, or the CPU if that is None. Returns False if a training failed or its memory was not
    released.
    """
    say("proof", f"running two trainings that each leak {show_size(_LEAK)} and leave a child holding it ...")
    experiment = {
        "entry": f"{resources.files('isorun') / 'starter' / 'leak.py'}:fit",
        "params": {"size": _LEAK},
        "grid": {"index": [1, 2]},
        "timeout": "5m",
        **({"devices": [tracker.gpu.uuid]} if tracker else {"gpus": 0}),
    }
    before = tracker.now.used if tracker else None
    with tempfile.TemporaryDirectory(prefix="isorun-") as output, Terminal(quiet=True) as terminal:
        sweep = load({"workdir": os.path.realpath(output), "experiments": [experiment]})
        summary = run_and_report(sweep, SweepOptions(local=True), terminal)
    if summary.outcome.error:
        raise summary.outcome.error
    records = summary.records
    for count, record in enumerate(records, 1):
        say(f"run {count}", _describe_run(record))
    if any(record.status != "ok" or record.attempts[-1].released is False for record in records):
        say("result", "PROBLEM: the proof failed")
        return False
    facts = records[0].metrics
    say(
        "torch",
        f"{facts['torch']}, " + (f"built for CUDA {facts['cuda']}" if facts["cuda"] else "built for the CPU only"),
    )
    if tracker and facts["device"] == "cpu":
        say("note", "this torch cannot use the GPU, so only host memory was tested; install a build for this driver")
    elif tracker and before is not None:
        tracker.refresh()
        say(f"GPU {tracker.gpu.index}", f"{show_size(before)} in use before, {show_size(tracker.now.used or 0)} after")
    confirmed = all(record.attempts[-1].released for record in records)
    say("result", "the memory came back" if confirmed else "every process ended; this GPU cannot show its memory")
    return True


def _describe_run(record: Record) -> str:
    if record.status != "ok":
        return f"{record.status}: {record.error}"
    peak = record.peak_gpu_bytes or record.peak_host_bytes or 0
    child = (
        "its child was killed"
        if any(warning.kind == "stragglers" for warning in record.warnings)
        else "its child had ended"
    )
    back = {True: "memory is back", False: "memory did NOT come back", None: "release cannot be checked"}
    where = "on the GPU" if record.peak_gpu_bytes else "of host memory"
    return f"held {show_size(peak)} {where}; {child}; {back[record.attempts[-1].released]}"
