"""What journals of formats 1 and 2 lack, and where in their folders it is found."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from isorun.model.entries import CodeRecorded, Entry, RunPlanned
from isorun.model.history import SweepHistory
from isorun.model.plan import Sweep
from isorun.store.code.archive import CodeArchive


def missing_entries(output: Path, history: SweepHistory, sweep: Sweep | None) -> list[Entry]:
    starts = (attempt.start for run in history.runs.values() for attempt in run.attempts)
    fingerprints = dict.fromkeys(start.code.fingerprint for start in starts)
    archive = CodeArchive(output)
    code = (
        CodeRecorded(fingerprint=fingerprint, files=archive.manifest(fingerprint))
        for fingerprint in fingerprints
        if fingerprint and fingerprint not in history.code
    )
    return [*code, *(_plans_from_file(history, sweep) if sweep else _guessed_plans(history))]


def _plans_from_file(history: SweepHistory, sweep: Sweep) -> Iterator[RunPlanned]:
    """Format 1 did not record a run's experiment."""
    for run in sweep.runs:
        if run.id in history.runs and not history.runs[run.id].plan.experiment:
            yield RunPlanned.of(run)


def _guessed_plans(history: SweepHistory) -> Iterator[RunPlanned]:
    """Without the file, the name must do. Runs that have left the file are most likely of an earlier version."""
    for id, run in history.runs.items():
        if not run.plan.experiment:
            yield structs.replace(run.plan, experiment=f"{run.plan.name} {id in history.listed}")
