"""Reads and diffs the code files that a run used, as they were then.

For a file that other users cannot read, only the name is shown.
"""

import difflib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from isorun.files.archive import CodeArchive, current_umask
from isorun.model.history import RunHistory, SweepHistory
from isorun.study.code_versions import files_of
from isorun.worker.files import kinds


class UsedFile(NamedTuple):
    """A code file as it was when a run used it."""

    path: str  # relative to the workdir
    hash: str
    contents: bytes | None  # None if the file is private now, or was when the run used it


def used_files(output: Path, history: SweepHistory, run: RunHistory, workdir: Path | None) -> Iterator[UsedFile]:
    """Yields the code files that a run's last attempt used."""
    archive = CodeArchive(output)
    umask = current_umask()
    if run.attempts:
        for path, hash in sorted(files_of(history, run.attempts[-1]).items()):
            if path not in history.run_outputs:
                is_hidden = workdir and kinds.is_private(os.path.normpath(workdir / path), str(workdir), umask)
                yield UsedFile(path, hash, None if is_hidden else archive.file(hash))


def difference_from_today(file: UsedFile, workdir: Path) -> Iterator[str]:
    """Yields a unified diff from a file as a run used it to the file as it is now, if it can be read."""
    now = kinds.read_code(str(workdir / file.path))
    if now is not None:
        yield from difference(file, UsedFile(file.path, kinds.hash_of(now), now), "as it ran", "today")


def difference(old: UsedFile, new: UsedFile, old_title: str, new_title: str) -> Iterator[str]:
    """Yields the lines of a unified diff between two versions of a file.

    If either version is private, it yields only a line that says the file has changed.
    """
    if old.hash == new.hash:
        return
    if old.contents is None or new.contents is None:
        yield f"{old.path} has changed. It is or was private, so its lines are not shown."
        return
    before, after = (contents.decode(errors="replace").splitlines() for contents in (old.contents, new.contents))
    titles = f"{old.path} ({old_title})", f"{new.path} ({new_title})"
    yield from difflib.unified_diff(before, after, *titles, n=2, lineterm="")
