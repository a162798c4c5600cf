"""The runs that a sweep file lists, and under `--watch` those of each edit of it."""

import fnmatch
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future

from msgspec import Struct, structs

from isorun.background import BackgroundThread
from isorun.config.load import load
from isorun.config.problems import suggest
from isorun.model.errors import SweepError, UsageError
from isorun.model.history import SweepHistory
from isorun.model.notices import EditIgnored
from isorun.model.plan import Experiment, Run, Search, Sweep, experiments_in
from isorun.policy.search_settings import matches
from isorun.policy.stages import with_later_runs
from isorun.scheduler.events import Event, RunsProposed
from isorun.sources.source import RunSource

_SETTLE_SECONDS = 0.25  # a file that has just changed may still be being saved


class WatchedFile(Struct, frozen=True):
    path: str
    version: object  # from before it was read


class SweepFileSource(RunSource):
    def __init__(self, sweep: Sweep, only: Sequence[str], watched: WatchedFile | None, history: SweepHistory) -> None:
        self._sweep, self._only, self._watched, self._history = sweep, only, watched, history
        self._has_proposed = False
        self._loading: Future[Sweep] | None = None
        self._last_seen, self._next_check = watched and watched.version, 0.0

    def poll(self) -> list[Event]:
        if not self._has_proposed:
            self._has_proposed = True
            return [select(with_later_runs(self._sweep, self._history), self._only, must_match=False)]
        if self._loading and self._loading.done():
            loaded, self._loading = self._loading, None
            return [self._take_edit(loaded)]
        if self._watched and not self._loading and time.monotonic() >= self._next_check:
            self._next_check, path = time.monotonic() + _SETTLE_SECONDS, self._watched.path
            before, self._last_seen = self._last_seen, version_of(path)
            if before == self._last_seen != self._watched.version:
                self._watched, thread = WatchedFile(path, before), BackgroundThread("watch")
                self._loading = thread.submit(lambda: load(path))
                thread.close()
        return []

    def is_exhausted(self) -> bool:
        is_edited = self._watched and version_of(self._watched.path) != self._watched.version
        return self._has_proposed and not self._loading and not is_edited

    def _take_edit(self, loaded: Future[Sweep]) -> Event:
        """An edit changes the runs, the searches and the objective. The other keys stay as they were."""
        try:
            return select(with_later_runs(loaded.result(), self._history), self._only)
        except SweepError as error:
            return EditIgnored(str(error))


def version_of(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def select(sweep: Sweep, globs: Sequence[str], *, must_match: bool = True) -> RunsProposed:
    """A glob picks runs by their experiment's name, their label (`name lr=0.1`) or the start of their id.

    One that picks a search or a stage, by its name or label, picks all of its runs.
    """
    stages = frozenset(experiments_in(sweep.stages))
    everything = RunsProposed(
        sweep.runs, sweep.runs, sweep.objective, sweep.searches, sweep.searches, sweep.stages, stages
    )
    if not globs:
        return everything
    ids, searches, followed = set[str](), set[Search](), set[Experiment]()
    for glob in globs:
        found = {search for search in sweep.searches if glob_matches(glob, search.experiment.name, search.label)}
        matching = {run.id for run in sweep.runs if glob_matches(glob, run.experiment.name, run.label, id=run.id)}
        named = {experiment for experiment in stages if glob_matches(glob, experiment.name)}
        if must_match and not (matching or found or named):
            names = {experiment.name for experiment in experiments_in(sweep.runs, sweep.searches, sweep.stages)}
            raise UsageError(f"--only {glob} matches no run{suggest(glob, names, '`isorun plan` lists them')}")
        ids, searches, followed = ids | matching, searches | found, followed | named
    return structs.replace(
        everything,
        runs=[run for run in sweep.runs if run.id in ids or any(_is_of(run, search) for search in searches)],
        searches=[search for search in sweep.searches if search in searches],
        followed=frozenset(followed),
    )


def glob_matches(glob: str, *names: str, id: str = "") -> bool:
    is_id = len(glob) >= 4 and id.startswith(glob.removesuffix("*"))
    return is_id or any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names)


def _is_of(run: Run, search: Search) -> bool:
    experiment = search.experiment
    in_grid = {name: search.fixed.get(name) for name in experiment.swept if name not in (*experiment.searched, "seed")}
    return run.experiment is experiment and run.parent is search.parent and matches(run.params, in_grid)
