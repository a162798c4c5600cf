"""What isorun itself costs: dispatch, large sweeps, waiting, and logging.

    python scripts/benchmarks/bench_scale.py
    python tests/rig/fake_gpu.py --gpus 16,16,16,16 -- python scripts/benchmarks/bench_scale.py waiting

The second runs as if on 4 GPUs. Name parts to run only those: dispatch, code, files, growth, waiting, logging, report.
"""

import contextlib
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import psutil

from isorun.config.load import load
from isorun.model.entries import AttemptConcluded, AttemptStarted, RunPlanned, RunsListed
from isorun.model.metrics import MetricSummary
from isorun.model.outcome import CodeInfo, Verdict
from isorun.store import folder
from isorun.store.journal import Journal, replay

ISORUN = [sys.executable, "-m", "isorun"]
FILE = Path("exp.yaml")
LOGGER = """
import time, isorun

def fit(points):
    began = time.perf_counter()
    for step in range(points):
        isorun.log(loss=1 / (step + 1), step=step)
    return {"microseconds": (time.perf_counter() - began) / points * 1e6}
"""
READER = """
import glob, io, time, numpy, torch

def fit(n):
    paths, model = sorted(glob.glob("images/*/*.npy")), torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU())
    optimizer, reading = torch.optim.SGD(model.parameters(), lr=0.01), 0.0
    began = time.perf_counter()
    for first in range(0, len(paths), 100):
        before = time.perf_counter()
        contents = [open(path, "rb").read() for path in paths[first : first + 100]]
        reading += time.perf_counter() - before
        batch = torch.from_numpy(numpy.stack([numpy.load(io.BytesIO(image)) for image in contents])) / 255
        optimizer.zero_grad(), model(batch).mean().backward(), optimizer.step()
    return {"seconds": time.perf_counter() - began, "reading": reading}

if __name__ == "__main__":
    import json
    print(json.dumps(fit(0)))
"""
CURVES = """
import random, isorun

def fit(a, b):
    for step in range(100):
        isorun.log(step=step, loss=random.random() + a / (step + 1), val_loss=random.random() + b, acc=random.random())
"""


def write(name: str, runs: int, parallel: int | None = None, **experiment: Any) -> None:
    grid = {"a": list(range(100)), "b": list(range(runs // 100))} if runs > 1 else None
    sweep = {"output": name, "parallel": parallel, "experiments": [{"grid": grid, **experiment}]}
    FILE.write_text(json.dumps(sweep))


def seconds(*command: Any) -> float:
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


@contextlib.contextmanager
def sweeping() -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen([*ISORUN, "sweep", FILE], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as sweep:
        try:
            yield sweep
        finally:
            sweep.terminate()


def dispatch() -> None:
    bare = statistics.median(seconds(sys.executable, "-c", "pass") for _ in range(30))
    print(f"a bare Python start: {bare * 1000:.1f} ms")
    for queued in (200, 20_000):
        write(f"dispatch{queued}", queued, parallel=1, command="true {flags}")
        with sweeping() as sweep:
            while sweep.poll() is None and len(list(Path(f"dispatch{queued}/logs").glob("*.log"))) < 200:
                time.sleep(0.5)
        starts = [run.attempts[0].start.at for run in replay(Path(f"dispatch{queued}")).runs.values() if run.attempts]
        each = statistics.mean(after - before for before, after in itertools.pairwise(starts[:200]))
        print(f"a no-op command with {queued:,} queued: {each * 1000:.1f} ms, {each / bare:.1f}× a bare start")


def code() -> None:
    """In a repository of 5,000 source files, beside a data set of 50,000 that git does not ignore."""
    Path("project").mkdir()
    os.chdir("project")
    names = [f"src/package{a}/part{b}/module{c}.py" for a in range(50) for b in range(10) for c in range(10)]
    for path in map(Path, names + [f"data/class{a}/{b}.jpg" for a in range(100) for b in range(500)]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {path}\n" * 200 if path.suffix == ".py" else "")
    subprocess.run("git init -q && git add src", shell=True, check=True)
    for snapshot in (False, True):
        runs = {"command": "true {n}", "grid": {"n": list(range(200))}}
        FILE.write_text(json.dumps({"output": f"../code{snapshot}", "snapshot": snapshot, "experiments": [runs]}))
        began = time.time()
        seconds(*ISORUN, "sweep", FILE)
        starts = [run.attempts[0].start.at for run in replay(Path(f"../code{snapshot}")).runs.values()]
        each = statistics.median(after - before for before, after in itertools.pairwise(starts))
        print(f"snapshot: {snapshot}: first start after {starts[0] - began:.1f} s, then {each * 1000:.0f} ms each")
    os.chdir("..")


def files() -> None:
    """What watching files costs a small training that reads 100,000 images, each from a file of its own."""
    numpy.save(image := io.BytesIO(), numpy.zeros((3, 32, 32), numpy.uint8))
    for number in range(100_000):
        (path := Path(f"images/{number % 100}/{number}.npy")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image.getvalue())
    Path("reader.py").write_text(READER)
    times: dict[str, list[dict[str, float]]] = {"by hand": [], "under isorun": [], "with a snapshot": []}
    for number in range(7):
        times["by hand"].append(json.loads(subprocess.check_output([sys.executable, "reader.py"])))
        for how in ("under isorun", "with a snapshot"):
            runs, output = {"entry": "reader.py:fit", "params": {"n": 0}}, f"{how} {number}"
            FILE.write_text(json.dumps({"output": output, "snapshot": "snapshot" in how, "experiments": [runs]}))
            seconds(*ISORUN, "sweep", FILE)
            times[how] += (run.last_metrics for run in replay(Path(output)).runs.values())
    for how, runs_times in times.items():
        whole, reading = (min(run[part] for run in runs_times) for part in ("seconds", "reading"))
        print(f"{how}: {whole:.2f} s, of which {reading:.2f} s to open and read the files")


def growth() -> None:
    for runs in (2_000, 20_000, 200_000):
        write(f"growth{runs}", runs, command="true {flags}")
        _journal_as_finished()
        plan, resume = seconds(*ISORUN, "plan", FILE), seconds(*ISORUN, "sweep", FILE)
        results = seconds(*ISORUN, "results", FILE, "--format", "json")
        status = seconds(*ISORUN, "status", FILE)
        print(
            f"{runs:,} runs: plan {plan:.1f} s, resume {resume:.1f} s, results {results:.1f} s, status {status:.1f} s"
        )


def _journal_as_finished() -> None:
    """Running 200,000 processes only to time reading about them would take half an hour."""
    sweep = load(FILE)
    sweep.output.mkdir()
    journal = Journal(sweep.output)
    for run in sweep.runs:
        journal.add(plan := RunPlanned.of(run))
        log, metrics, *_ = folder.AttemptPaths.of(plan.dir, 1)
        where: dict[str, Any] = {"node": "here", "gpus": [], "log": log, "metrics": metrics}
        journal.add(AttemptStarted(id=run.id, at=1, reason="first attempt", code=CodeInfo(), code_file=None, **where))
        journal.add(AttemptConcluded(id=run.id, verdict=Verdict("ok"), metrics=MetricSummary({"loss": 0.5}), at=2))
    journal.add(RunsListed(ids=[run.id for run in sweep.runs], objective=None))
    journal.commit()
    journal.close()


def waiting() -> None:
    Path("idle.py").write_text("import time\ndef fit(a, b): time.sleep(600)")
    write("waiting", 1000, entry="idle.py:fit")
    with sweeping() as sweep:
        time.sleep(45)  # by then a run is sampled once a second
        parent = psutil.Process(sweep.pid)
        processes = _our_processes(parent)
        for process in processes:
            process.cpu_percent()
        time.sleep(20)
        running = sum(run.status == "running" for run in replay(Path("waiting")).runs.values())
        for name, process in zip(["the sweep", "its node", "a metrics reader"], processes, strict=False):
            use = f"{process.memory_info().rss / 1e6:.0f} MB, {process.cpu_percent():.2f}% of a core"
            print(f"{name}, with {running} of 1,000 runs running: {use}")


def logging() -> None:
    Path("logger.py").write_text(LOGGER)
    for points in (100_000, 1_000_000):
        write(f"logging{points}", 1, entry="logger.py:fit", params={"points": points})
        peak = 0
        with sweeping() as sweep, contextlib.suppress(psutil.Error, ProcessLookupError):
            parent = psutil.Process(sweep.pid)
            while sweep.poll() is None:
                peak = max(peak, sum(one.memory_info().rss for one in _our_processes(parent)))
                time.sleep(0.1)
        (run,) = replay(Path(f"logging{points}")).runs.values()
        end = run.attempts[0].end
        assert end
        cost = end.metrics.last["microseconds"]
        print(f"{points:,} points: {cost:.0f} µs a call; isorun's own processes peak at {peak / 1e6:.0f} MB")


def report() -> None:
    """Until Chromium has drawn every plot, less the time that it takes over an empty page."""
    Path("curves.py").write_text(CURVES)
    Path("empty.html").write_text("<!doctype html>")
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    browser += ["--user-data-dir=profile", "--virtual-time-budget=5000", "--screenshot=page.png"]
    for runs in (1_000, 10_000):
        write(f"report{runs}", runs, parallel=2, entry="curves.py:fit")
        more = {"objective": {"metric": "loss", "goal": "min"}, "start": "forkserver"}
        FILE.write_text(json.dumps(json.loads(FILE.read_text()) | more))
        seconds(*ISORUN, "sweep", FILE)
        writing = seconds(*ISORUN, "report", FILE, "--out", "report.html")
        empty, full = (
            statistics.median(seconds(*browser, Path(page).absolute().as_uri()) for _ in range(3))
            for page in ("empty.html", "report.html")
        )
        print(f"a report of {runs:,} runs: written in {writing:.1f} s, drawn in {full - empty:.1f} s")


def _our_processes(sweep: psutil.Process) -> list[psutil.Process]:
    """The sweep, its node and the node's metrics readers. A keeper has a session of its own."""
    nodes = sweep.children()
    return [sweep, *nodes, *(one for node in nodes for one in node.children() if os.getsid(one.pid) == node.pid)]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dispatch, code, files, growth, waiting, logging, report)}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or parts:
            parts[name]()
