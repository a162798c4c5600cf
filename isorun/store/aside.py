"""`--fresh`: moves old runs into a folder under `aside/`, which `isorun results` can open.

The journal records the reset before any file moves, so if isorun is killed half way, it finishes the move when it next
starts.
"""

import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence

from isorun.model.entries import CodeRecorded, CurveSummarized, EarlyStopDecided, Entry, OutputMoved, RunsListed
from isorun.model.errors import FatalError, describe_os_error
from isorun.model.history import RunHistory, SweepHistory
from isorun.store.folder import LOGS
from isorun.store.journal import Journal, write_journal


def new_aside_folder() -> str:
    """Returns a new path under `aside/` for the output that `--fresh` moves away. It creates nothing."""
    return f"aside/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def finish_move(journal: Journal) -> None:
    """Moves the runs that `--fresh` has reset into `aside/`. It is safe to repeat after a kill."""
    if not journal.history.unfinished_move:
        return
    folder, (name, runs) = journal.folder, journal.history.unfinished_move
    aside = folder / name
    dirs = {run.plan.dir for run in runs}
    try:
        (aside / LOGS).mkdir(parents=True, exist_ok=True)
        shutil.copymode(folder, aside)
        listed = RunsListed(ids=[run.plan.id for run in runs], objective=journal.history.objective)
        write_journal(aside, [*_code_of(runs, journal.history), *_entries_of(runs), listed])
        logs = os.listdir(folder / LOGS) if (folder / LOGS).is_dir() else []
        for path in [*dirs, *(f"{LOGS}/{file}" for file in logs if file.partition(".")[0] in dirs)]:
            if os.path.lexists(folder / path) and not os.path.lexists(aside / path):
                os.rename(folder / path, aside / path)
    except OSError as error:
        raise FatalError(f"the old output could not be moved aside: {describe_os_error(error)}") from None
    journal.add(OutputMoved())
    journal.commit()


def _code_of(runs: Sequence[RunHistory], history: SweepHistory) -> Iterator[Entry]:
    """Yields the journal entries for the code and packages that these runs used."""
    attempts = [attempt for run in runs for attempt in run.attempts]
    code = {attempt.fingerprint for attempt in attempts}
    packages = {attempt.end.packages for attempt in attempts if attempt.end}
    yield from (entry for known, entry in history.packages.items() if known in packages)
    yield from (CodeRecorded(fingerprint=known, files=files) for known, files in history.code.items() if known in code)
    yield from SweepHistory().entries_to_ignore(history.ignored_changes)


def _entries_of(runs: Sequence[RunHistory]) -> Iterator[Entry]:
    """Yields journal entries from which these runs can be read back."""
    for run in runs:
        yield run.plan
        for attempt in run.attempts:
            decided = attempt.early_stop and EarlyStopDecided(id=run.plan.id, stop=attempt.early_stop)
            yield from filter(None, (attempt.start, decided, attempt.end))
        if run.curve:
            yield CurveSummarized(id=run.plan.id, curve=run.curve)
