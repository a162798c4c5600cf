"""`--watch`: proposes each edit of a sweep file."""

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
from isorun.model.plan import Sweep, experiments_in
from isorun.scheduler.events import Event, RunsProposed
from isorun.sources.source import RunSource
from isorun.study.agenda import Agenda
from isorun.study.selection import Selection

_SETTLE_SECONDS = 0.25  # a file that has just changed may still be being saved


class WatchedFile(Struct, frozen=True):
    path: str
    version: object  # from before it was read


class SweepFileSource(RunSource):
    def __init__(self, sweep: Sweep, only: Sequence[str], watched: WatchedFile, history: SweepHistory) -> None:
        self._sweep, self._only, self._watched, self._history = sweep, tuple(only), watched, history
        self._loading: Future[Sweep] | None = None
        self._last_seen, self._next_check = watched.version, 0.0

    def poll(self) -> list[Event]:
        if self._loading and self._loading.done():
            loaded, self._loading = self._loading, None
            return [self._take_edit(loaded)]
        if not self._loading and time.monotonic() >= self._next_check:
            self._next_check, path = time.monotonic() + _SETTLE_SECONDS, self._watched.path
            before, self._last_seen = self._last_seen, version_of(path)
            if before == self._last_seen != self._watched.version:
                self._watched, thread = WatchedFile(path, before), BackgroundThread("watch")
                self._loading = thread.submit(lambda: load(path))
                thread.close()
        return []

    def is_exhausted(self) -> bool:
        return not self._loading and version_of(self._watched.path) == self._watched.version

    def _take_edit(self, loaded: Future[Sweep]) -> Event:
        """An edit changes the experiments, the objective and `ignore_changes`. The other keys stay as they were."""
        try:
            new = loaded.result()
            edited = structs.replace(
                self._sweep,
                runs=new.runs,
                searches=new.searches,
                stages=new.stages,
                objective=new.objective,
                ignore_changes=new.ignore_changes,
            )
            if self._only:
                check_selection(Agenda(edited, self._history, Selection(self._only)))
        except SweepError as error:
            return EditIgnored(str(error))
        return RunsProposed(edited, self._only)


def version_of(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def check_selection(agenda: Agenda) -> None:
    """Raises UsageError for a glob of `--only` that picks no run, search or stage."""
    if not agenda.selection.globs:
        return
    sweep = agenda.sweep
    names = {experiment.name for experiment in experiments_in(sweep.runs, sweep.searches, sweep.stages)}
    labels = (progress.search.label for progress in agenda.searches.values())
    # The labels of a stage's runs are not known before its parents are.
    waiting = tuple(stage.experiment.name + end for stage in sweep.stages if agenda.waits(stage) for end in " *")
    checked = Selection([glob for glob in agenda.selection.globs if not glob.startswith(waiting)])
    if (glob := checked.first_unmatched(list(agenda.runs.values()), [*names, *labels])) is not None:
        raise no_match(glob, names)


def no_match(glob: str, names: set[str]) -> UsageError:
    return UsageError(f"--only {glob} matches no run{suggest(glob, names, '`isorun plan` lists them')}")
