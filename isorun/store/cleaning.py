"""Which files of ended runs `isorun clean` may delete."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from isorun.model.outcome import ENDED_WELL
from isorun.model.plan import canonical
from isorun.store.records import Record, Results
from isorun.store.seeds import by_seed

_RUN_ID = re.compile(r"-([0-9a-f]{12})\b")  # the end of the name of its folder


class Deletable(NamedTuple):
    record: Record
    paths: list[str]  # each folder after what it holds
    size: int


def find_deletable(results: Results, keep: int, globs: Sequence[str], awaited: Collection[str]) -> Iterator[Deletable]:
    """`awaited` names the experiments from which a stage has yet to choose its parents."""
    records = results.records()
    kept = _best(records, results, keep) | _still_needed(records, results)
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
    by_name, kept = defaultdict(list), set[str]()
    for record in records if keep else ():
        by_name[record.name].append(record)
    for own in by_name.values():
        groups = by_seed(own, results)
        is_ranked = any(group.objective for group in groups)
        kept.update(record.id for group in groups[: keep if is_ranked else None] for record in group.records)
    return kept


def _still_needed(records: Sequence[Record], results: Results) -> set[str]:
    """Runs that have not ended; the parents of those and of failed ones; and any that their params or words name."""
    by_id, needed = {record.id: record for record in records}, set[str]()
    texts = set()
    for record in (record for record in records if record.status not in ENDED_WELL):
        if record.status in ("pending", "running", "interrupted"):
            needed.add(record.id)
            experiment = results.planned[record.id].experiment
            texts.add(canonical([record.params, experiment.program.words, experiment.env, experiment.cwd]))
        while record.parent in by_id:
            needed.add((record := by_id[record.parent]).id)
    return needed | {id for text in texts for id in _RUN_ID.findall(text)}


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
