"""Where things lie in an output folder."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from isorun.model.entries import RunPlanned, RunsListed, RunsReset
from isorun.model.errors import FatalError
from isorun.model.history import RunHistory
from isorun.model.metrics import MetricSummary, parse_point
from isorun.model.plan import Experiment, PickledFunction, Run
from isorun.model.timeline import MemorySample
from isorun.store.journal import Journal

SCRATCH = ".isorun-probes"  # it is deleted, so it has a name that no folder of the user's would

_NEARLY_FULL = 64 << 10


class AttemptPaths(NamedTuple):
    log: str
    metrics: str
    params: str
    memory: str


def planned(run: Run) -> RunPlanned:
    name = run.experiment.name
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "run"
    return RunPlanned(id=run.id, name=name, params=run.params, swept=run.experiment.swept, dir=f"{slug}-{run.id}")


def attempt_paths(run_dir: str, attempt: int) -> AttemptPaths:
    """Outside the run's own folder, which a training may want empty, or may wipe."""
    stem = f"logs/{run_dir}.{attempt}"
    return AttemptPaths(f"{stem}.log", f"{stem}.metrics.jsonl", f"{stem}.params.json", f"{stem}.memory.json")


def function_path(function: PickledFunction) -> str:
    return f"functions/{function.data_hash}.pickle"


def save_functions(folder: Path, experiments: Iterable[Experiment]) -> None:
    for function in filter(None, (experiment.program.pickled for experiment in experiments)):
        path = folder / function_path(function)
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(function.data)
        except OSError as error:
            raise FatalError(f"{path} cannot be written: {error.strerror}") from None


def probe_paths(run_dir: str) -> AttemptPaths:
    return AttemptPaths(*(f"{run_dir}.{kind}" for kind in AttemptPaths._fields))


def remove_scratch(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def save_timeline(path: Path, samples: Sequence[MemorySample]) -> None:
    with contextlib.suppress(OSError):  # the journal's own write reports a full disk
        path.write_bytes(msgspec.json.encode(samples))


def read_points(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            yield from filter(None, map(parse_point, file))
    except OSError:
        return


def summarize(path: Path) -> MetricSummary:
    summary = MetricSummary()
    for point in read_points(path):
        summary.add(point)
    return summary


def is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _NEARLY_FULL
    except OSError:
        return False


def move_aside(folder: Path, journal: Journal, runs: Sequence[RunHistory]) -> Path:
    """Moves runs into an output folder of their own, which `isorun results` opens like any other."""
    try:
        (folder / "aside").mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder / "aside"))
        shutil.copymode(folder, aside)
        (aside / "logs").mkdir()
        _copy_entries(runs, RunsListed(ids=[run.plan.id for run in runs], objective=journal.state.objective), aside)
        for run in runs:
            numbers = range(1, len(run.attempts) + 1)
            for path in (run.plan.dir, *(path for n in numbers for path in attempt_paths(run.plan.dir, n))):
                if os.path.lexists(folder / path):
                    os.rename(folder / path, aside / path)
    except OSError as error:
        raise FatalError(f"the old output could not be moved aside: {error}") from None
    journal.add(RunsReset(ids=[run.plan.id for run in runs], aside=str(aside.relative_to(folder))))
    return aside


def _copy_entries(runs: Sequence[RunHistory], listed: RunsListed, aside: Path) -> None:
    copy = Journal(aside)
    try:
        for run in runs:
            copy.add(run.plan)
            for entry in (entry for attempt in run.attempts for entry in (attempt.start, attempt.end) if entry):
                copy.add(entry)
        copy.add(listed)
        copy.commit()
    finally:
        copy.close()
