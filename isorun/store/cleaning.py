"""Which files of ended runs `isorun clean` may delete."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from isorun.model.outcome import ENDED_WELL
from isorun.store.records import Record, Results
from isorun.store.seeds import by_seed

_RUN_ID = re.compile(r"-([0-9a-f]{12})\b")  # the end of the name of its folder


class Deletable(NamedTuple):
    record: Record
    paths: list[str]  # each folder after what it holds
    size: int


def find_deletable(
    results: Results, keep: int, globs: Sequence[str], awaited: Collection[str], sweep_text: str
) -> Iterator[Deletable]:
    """`awaited` names the experiments from which a stage has yet to choose its parents."""
    records = results.records()
    kept = _best(records, results, keep) | _still_needed(records, sweep_text)
    for record in records:
        is_unwanted = record.id not in kept and record.name not in awaited
        is_inside = Path(record.dir).resolve() == results.output / Path(record.dir).name  # and no link
        if is_unwanted and is_inside and (paths := list(_paths_below(record.dir, "", globs))):
            yield Deletable(record, paths, sum(os.lstat(path).st_size for path in paths if not _is_folder(path)))


def delete(path: str) -> None:
    """A link is deleted, and never what it leads to."""
    if _is_folder(path):
        os.rmdir(path)
    else:
        os.unlink(path)


def _best(records: Sequence[Record], results: Results, keep: int) -> set[str]:
    """Of each experiment. One without an objective, such as one that prepares data, has no worst runs."""
    by_name, best, unranked = defaultdict(list), set[str](), set[str]()
    for record in records if keep else ():
        by_name[record.name].append(record)
    for name, own in by_name.items():
        groups = by_seed(own, results)
        if not any(group.objective for group in groups):
            unranked.update(record.id for record in own)
            continue
        settings = list({group.all_seeds[0].id: group.all_seeds for group in groups}.values())
        best.update(record.id for seeds in settings[:keep] for record in seeds)
        # A stage's `top` averages seeds whatever code they ran, and so may have chosen others.
        best.update(id for ids in results.sweep_history.rankings.get(name, [])[:keep] for id in ids)
    return best | _ancestors(best, records) | unranked


def _still_needed(records: Sequence[Record], sweep_text: str) -> set[str]:
    """Runs that have not ended, the ancestors of those and of failed ones, and any that the sweep file names."""
    open_runs = {record.id for record in records if record.status in ("pending", "running", "interrupted")}
    may_run = {record.id for record in records if record.status not in ENDED_WELL}
    return open_runs | _ancestors(may_run, records) | {*_RUN_ID.findall(sweep_text)}


def _ancestors(ids: set[str], records: Sequence[Record]) -> set[str]:
    parents, found = {record.id: record.parent for record in records}, set[str]()
    while ids := {parent for id in ids if (parent := parents.get(id))}:
        found |= ids
    return found


def _paths_below(folder: str, prefix: str, globs: Sequence[str]) -> Iterator[str]:
    """A glob matches a name at any depth, or a path from the run's folder. A folder goes with all that it holds."""
    if not _is_folder(folder):
        return
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries)
    for name in names:
        path = os.path.join(folder, name)
        matches = not globs or any(fnmatch.fnmatchcase(one, glob) for glob in globs for one in (name, prefix + name))
        if not os.path.ismount(path):
            yield from _paths_below(path, f"{prefix}{name}/", () if matches else globs)
            yield from [path] if matches else []


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
