"""Whether two attempts ran the same code."""

from pathlib import PurePath

from isorun.model.entries import AttemptStarted
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.metrics import MetricsFile


def changed_files(history: SweepHistory, first: AttemptStarted, second: AttemptStarted) -> list[str]:
    """Returns the files that differ between two attempts of one experiment."""
    if files := changed_project_files(history, first, second):
        return files
    hashes = {first.code.entry_hash, second.code.entry_hash}
    if len(hashes) == 1 or None in hashes:
        return []
    return [PurePath(first.code_file).name if first.code_file else "the function"]


def changed_project_files(history: SweepHistory, first: AttemptStarted, second: AttemptStarted) -> list[str]:
    """A file that only one of the two versions has does not count, since code that uses it has changed too."""
    if first.code.fingerprint == second.code.fingerprint:
        return []
    ours = history.code.get(first.code.fingerprint or "", {})
    theirs = history.code.get(second.code.fingerprint or "", {})
    return sorted(
        path for path, _ in ours.items() - theirs.items() if path in theirs and path not in history.run_outputs
    )


def other_code(history: SweepHistory, run: RunHistory) -> list[int]:
    """Returns the indexes of the attempts that ran other code than the run's last one."""
    earlier = enumerate(run.attempts[:-1])
    return [at for at, attempt in earlier if changed_files(history, attempt.start, run.attempts[-1].start)]


def metrics_files(history: SweepHistory, run: RunHistory, output: PurePath) -> list[MetricsFile]:
    """Returns all that the run's curve is made from."""
    outdated = other_code(history, run)
    return [
        MetricsFile(f"{output}/{attempt.start.metrics}", at not in outdated, attempt.ran_to_end, attempt.start.changes)
        for at, attempt in enumerate(run.attempts)
    ]
