"""Finds and deletes the files of runs that `isorun clean` does not keep."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from isorun.store.records import Record
from isorun.store.results import Results
from isorun.study import cleaning

_RUN_ID = re.compile(r"-([0-9a-f]{12})\b")  # a run's id, at the end of its folder's name


class Deletable(NamedTuple):
    """The files of one run that `isorun clean` could delete."""

    record: Record
    paths: list[str]  # each folder comes after its contents
    size: int

    @property
    def outermost(self) -> list[str]:
        """Returns only the top-most of `paths`, relative to the run's folder: `ckpt`, but not `ckpt/a.pt`."""
        paths = set(self.paths)
        return [os.path.relpath(path, self.record.dir) for path in self.paths if os.path.dirname(path) not in paths]


def find_deletable(results: Results, keep: int, globs: Sequence[str], sweep_text: str) -> Iterator[Deletable]:
    """Yields the files that `isorun clean` could delete, for each run that need not be kept.

    A run is kept if unfinished work needs it, if it is or may yet be among its experiment's `keep` best settings, or if
    `sweep_text` names its folder. If `globs` are given, only the files that match are yielded.
    """
    assert results.agenda
    records = results.records()
    history = results.sweep_history
    kept = cleaning.needed_for_work(results.agenda, history) | {*_RUN_ID.findall(sweep_text)}
    kept |= cleaning.among_the_best(results.agenda, results.ranking, history, keep)
    for record in records:
        # False if the folder is a link to elsewhere.
        is_inside = Path(record.dir).resolve() == results.output / Path(record.dir).name
        if record.id not in kept and is_inside and (paths := list(_paths_below(record.dir, "", globs))):
            yield Deletable(record, paths, sum(os.lstat(path).st_size for path in paths if not _is_folder(path)))


def delete(path: str) -> None:
    """Deletes a file or an empty folder. A link is deleted, and never what it leads to."""
    if _is_folder(path):
        os.rmdir(path)
    else:
        os.unlink(path)


def _paths_below(folder: str, prefix: str, globs: Sequence[str]) -> Iterator[str]:
    """Yields the paths under a folder that match the globs, or all of them if there are no globs.

    A glob matches a name at any depth, or a path from the run's folder. A matching folder is yielded after all its
    contents.
    """
    if not _is_folder(folder):
        return
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries)
    for name in names:
        path = os.path.join(folder, name)
        matches = not globs or any(
            fnmatch.fnmatchcase(spelling, glob) for glob in globs for spelling in (name, prefix + name)
        )
        if not os.path.ismount(path):
            yield from _paths_below(path, f"{prefix}{name}/", () if matches else globs)
            if matches:
                yield path


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
