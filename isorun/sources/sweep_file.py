"""The runs that a sweep file lists, and under `--watch` those of each edit of it."""

import fnmatch
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future

from msgspec import Struct

from isorun.background import BackgroundThread
from isorun.config.load import load
from isorun.config.problems import suggest
from isorun.model.errors import SweepError, UsageError
from isorun.model.notices import EditIgnored
from isorun.model.plan import Run, Sweep
from isorun.scheduler.events import Event, RunsProposed
from isorun.sources.source import RunSource

_SETTLE_SECONDS = 0.25  # a file that has just changed may still be being saved


class WatchedFile(Struct, frozen=True):
    path: str
    version: object  # from before it was read


class SweepFileSource(RunSource):
    def __init__(self, sweep: Sweep, only: Sequence[str], watched: WatchedFile | None) -> None:
        self.first = RunsProposed(select(sweep.runs, only), sweep.runs, sweep.objective)
        self._only, self._watched = only, watched
        self._has_proposed = False
        self._loading: Future[Event] | None = None
        self._last_seen, self._next_check = watched and watched.version, 0.0

    def poll(self) -> list[Event]:
        if not self._has_proposed:
            self._has_proposed = True
            return [self.first]
        if self._loading and self._loading.done():
            loaded, self._loading = self._loading, None
            return [loaded.result()]
        if self._watched and not self._loading and time.monotonic() >= self._next_check:
            self._next_check, path = time.monotonic() + _SETTLE_SECONDS, self._watched.path
            before, self._last_seen = self._last_seen, version_of(path)
            if before == self._last_seen != self._watched.version:
                self._watched, thread = WatchedFile(path, before), BackgroundThread("watch")
                self._loading = thread.submit(lambda: self._load(path))
                thread.close()
        return []

    def is_exhausted(self) -> bool:
        is_edited = self._watched and version_of(self._watched.path) != self._watched.version
        return self._has_proposed and not self._loading and not is_edited

    def _load(self, path: str) -> Event:
        """An edit changes the runs and the objective. The sweep's other keys stay as they were at its start."""
        try:
            edited = load(path)
            return RunsProposed(select(edited.runs, self._only), edited.runs, edited.objective)
        except SweepError as error:
            return EditIgnored(str(error))


def version_of(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def select(runs: list[Run], globs: Sequence[str]) -> list[Run]:
    """A glob picks runs by their experiment's name, their label (`name lr=0.1`) or the start of their id."""
    chosen: set[str] = set()
    for glob in globs:
        matching = {run.id for run in runs if _matches(run, glob)}
        if not matching:
            hint = suggest(glob, {run.experiment.name for run in runs}, "`isorun plan` lists them")
            raise UsageError(f"--only {glob} matches no run{hint}")
        chosen |= matching
    return [run for run in runs if run.id in chosen] if globs else runs


def _matches(run: Run, glob: str) -> bool:
    names = (run.experiment.name, run.label)
    is_id = len(glob) >= 4 and run.id.startswith(glob.removesuffix("*"))
    return is_id or any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names)
