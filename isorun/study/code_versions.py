"""Tells whether two attempts ran the same code: the same files and the same package versions."""

import fnmatch
import posixpath
import re
from collections.abc import Mapping
from pathlib import PurePath

from isorun.model.history import AttemptHistory, RunHistory, SweepHistory
from isorun.model.metrics import MetricsFile
from isorun.model.outcome import AttemptWarning


def is_same_code(history: SweepHistory, first: AttemptHistory, second: AttemptHistory) -> bool:
    if changed_files(history, first, second):
        return False
    return not changed_packages(history, packages_of(history, first), packages_of(history, second))


def changed_files(history: SweepHistory, first: AttemptHistory, second: AttemptHistory) -> list[str]:
    """Returns the files that differ between two attempts of one experiment."""
    if files := differing_files(history, files_of(history, first), files_of(history, second)):
        return files
    hashes = {first.start.code.entry_hash, second.start.code.entry_hash}
    entry = first.start.code_file
    if len(hashes) == 1 or None in hashes or (entry and is_entry_ignored(history, entry)):
        return []
    return [PurePath(entry).name if entry else "the function"]


def differing_files(history: SweepHistory, ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Returns the files that are in both mappings of path to hash, but with different hashes.

    A file that only one side has is skipped, since adding or removing it also changes the file that uses it. Files that
    runs wrote, and those in `ignore_changes`, are skipped too.
    """
    if ours is theirs:
        return []
    differing = (path for path, hash in ours.items() if theirs.get(path, hash) != hash)
    return sorted(path for path in differing if path not in history.run_outputs and not _is_ignored(history, path))


def changed_packages(history: SweepHistory, ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Describes each package whose version differs between two mappings, as in `torch (2.4.0 to 2.5.1)`.

    A package that only one side has, or that `ignore_changes` covers, is skipped.
    """
    if ours is theirs:
        return []
    ignored = list(map(package_name, history.ignored_changes))
    return [
        f"{name} ({version} to {theirs[name]})"
        for name, version in sorted(ours.items())
        if theirs.get(name, version) != version and not any(fnmatch.fnmatchcase(name, glob) for glob in ignored)
    ]


def files_of(history: SweepHistory, attempt: AttemptHistory) -> dict[str, str]:
    """Returns the hash of each code file that an attempt used."""
    return history.code.get(attempt.fingerprint or "", {})


def packages_of(history: SweepHistory, attempt: AttemptHistory) -> dict[str, str]:
    """Returns the version of each package that an ended attempt imported."""
    recorded = history.packages.get(attempt.end.packages or "") if attempt.end else None
    return recorded.versions if recorded else {}


def package_name(name: str) -> str:
    """Returns a package's name in the normalized spelling by which pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()


def is_entry_ignored(history: SweepHistory, code_file: str) -> bool:
    """Returns whether `ignore_changes` covers the experiment's `entry` script.

    `code_file` is relative to the output folder, unlike the names in `ignore_changes`. So each tail is tried:
    `../src/train.py`, `src/train.py`, `train.py`.
    """
    parts = code_file.split("/")
    return any(_is_ignored(history, "/".join(parts[at:])) for at in range(len(parts)))


def other_code(history: SweepHistory, run: RunHistory) -> list[int]:
    """Returns the indexes of the attempts that ran other code than the run's last one."""
    earlier = range(run.discarded, len(run.attempts) - 1)
    return [at for at in earlier if not is_same_code(history, run.attempts[at], run.attempts[-1])]


def metrics_files(history: SweepHistory, run: RunHistory, output: PurePath) -> list[MetricsFile]:
    """Returns the metrics files of a run's attempts, from which its curve is made."""
    outdated = other_code(history, run)
    discarded = run.discarded
    return [
        MetricsFile(
            path=f"{output}/{attempt.start.metrics}",
            ran_final_code=at not in outdated,
            ran_to_end=attempt.ran_to_end,
            is_discarded=at < discarded,
            changes=attempt.start.changes,
        )
        for at, attempt in enumerate(run.attempts)
    ]


def _is_ignored(history: SweepHistory, path: str) -> bool:
    for name in map(posixpath.normpath, history.ignored_changes):
        if path == name or path.startswith(f"{name}/") or fnmatch.fnmatchcase(path, name):
            return True
    return False


def edited_since_call(history: SweepHistory, paths: list[str]) -> list[AttemptWarning]:
    """Returns a warning that a run read a file which was edited after its `isorun run` command.

    `paths` are the edited files that it read; there is no warning if `ignore_changes` covers them all. The run was
    given the edited version because the file may be data that the run itself wrote.
    """
    edited = [path for path in paths if not _is_ignored(history, path)]
    if not edited:
        return []
    fix = "To keep it as it was, put `config` in its path; if a step of the run writes it, list it in `ignore_changes`"
    return [AttemptWarning("code_changed", f"it read {edited[0]} as it was changed after the call. {fix}")]
