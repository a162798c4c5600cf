"""Makes the entries that a journal needs for its runs to be compared, but does not have.

Most are missing because an older isorun wrote the journal, in format 1 or 2.
"""

from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from isorun.files.archive import CodeArchive
from isorun.model.entries import CodeRecorded, Entry, RunPlanned
from isorun.model.history import SweepHistory
from isorun.model.plan import Sweep


def missing_entries(output: Path, history: SweepHistory, sweep: Sweep | None) -> list[Entry]:
    """Returns the entries that an older journal lacks for its runs to be compared, as found in the output folder."""
    starts = (attempt.start for run in history.runs.values() for attempt in run.attempts)
    fingerprints = dict.fromkeys(start.code.fingerprint for start in starts)
    archive = CodeArchive(output)
    code = (
        CodeRecorded(fingerprint=fingerprint, files=archive.manifest(fingerprint))
        for fingerprint in fingerprints
        if fingerprint and fingerprint not in history.code
    )
    if not sweep:
        return [*code, *_guessed_plans(history)]
    return [*code, *_plans_from_file(history, sweep), *history.entries_to_ignore(sweep.ignore_changes)]


def _plans_from_file(history: SweepHistory, sweep: Sweep) -> Iterator[RunPlanned]:
    """Yields `RunPlanned` entries that fill in, from the sweep file, what an old journal lacks.

    Format 1 did not record a run's experiment, and format 2 did not record its version.
    """
    for run in sweep.runs:
        known = history.runs.get(run.id)
        if known and (not known.plan.experiment or known.plan.version != run.version):
            yield RunPlanned.of(run)


def _guessed_plans(history: SweepHistory) -> Iterator[RunPlanned]:
    """Yields entries that group format 1's runs into experiments by name, when there is no sweep file.

    Runs that the sweep file no longer listed at its last start are put in a separate experiment, as an earlier version.
    """
    for id, run in history.runs.items():
        if not run.plan.experiment:
            yield structs.replace(run.plan, experiment=f"{run.plan.name} {id in history.listed}")
