"""Reloads the sweep file after each edit under `--watch`, or when `isorun run` adds to it."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from msgspec import Struct, structs

from isorun.background import BackgroundThread
from isorun.config.load import load
from isorun.config.problems import suggest
from isorun.model.call import Call
from isorun.model.errors import SweepError, UsageError
from isorun.model.history import SweepHistory
from isorun.model.notices import EditApplied, EditIgnored, Notice
from isorun.model.plan import Sweep, experiments_in
from isorun.scheduler.events import Event, RunsProposed
from isorun.sources.source import RunSource
from isorun.store.requests import Answer, acknowledge
from isorun.study.agenda import Agenda
from isorun.study.selection import Selection

_SETTLE_SECONDS = 0.25  # a file that has just changed may still be being saved


class WatchedFile(Struct, frozen=True):
    """A sweep file, with the size and time that it had when it was last loaded."""

    path: str
    version: object  # what `version_of` returned just before the file was read: its modification time, size and inode
    takes_edits: bool = True  # if False, the file is read again only when an `isorun run` adds to it


class SweepFileSource(RunSource):
    """Loads the sweep file again while the sweep runs, after an edit or an `isorun run`."""

    def __init__(self, sweep: Sweep, only: Sequence[str], watched: WatchedFile, history: SweepHistory) -> None:
        self._sweep = sweep
        self._only = tuple(only)
        self._watched = watched
        self._history = history
        self._loading: Future[Sweep] | None = None
        self._last_seen = watched.version
        self._next_check = 0.0
        self._joining: dict[Path, Call] = {}  # calls that wait to join, by the path of their request file
        self._being_answered: dict[Path, Call] = {}  # the calls that had arrived when the file was last read

    def join(self, request: Path, call: Call) -> bool:
        """Accepts an `isorun run` call, so that the next poll reloads the sweep file, and returns True.

        A sweep under `--only` accepts no calls, and returns False.
        """
        if request not in self._being_answered and not self._only:
            self._joining[request] = call
        return not self._only

    def poll(self) -> list[Event]:
        """Starts loading the sweep file again once it has been edited, and returns the result when that is ready."""
        if self._loading and self._loading.done():
            loaded = self._loading
            self._loading = None
            self.is_working = False
            return [self._take_edit(loaded)]
        if not self._loading and (self._joining or self._has_settled_on_an_edit()):
            self._being_answered = self._joining
            self._joining = {}
            path = self._watched.path
            thread = BackgroundThread("watch")
            self._watched = structs.replace(self._watched, version=version_of(path))
            self._loading, self.is_working = thread.submit(lambda: load(path)), bool(self._being_answered)
            thread.close()
        return []

    def hear(self, notice: Notice) -> None:
        """Answers the waiting `isorun run` calls, once the scheduler has applied or refused the edited file."""
        if isinstance(notice, EditApplied | EditIgnored):
            answer = Answer("refused", notice.problems) if isinstance(notice, EditIgnored) else None
            while self._being_answered:
                acknowledge(self._being_answered.popitem()[0], answer)

    def is_exhausted(self) -> bool:
        has_edit = self._watched.takes_edits and version_of(self._watched.path) != self._watched.version
        return not (self._loading or self._joining or has_edit)

    def _has_settled_on_an_edit(self) -> bool:
        """Returns whether the file was edited since it was loaded, and has not changed since the last check.

        It is always False if edits are not watched, and between checks.
        """
        if not self._watched.takes_edits or time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + _SETTLE_SECONDS
        before = self._last_seen
        self._last_seen = version_of(self._watched.path)
        return before == self._last_seen != self._watched.version

    def _take_edit(self, loaded: Future[Sweep]) -> Event:
        """Returns `RunsProposed` for the reloaded sweep file, or `EditIgnored` if it has an error.

        Only edits of the experiments, the objective and `ignore_changes` take effect.
        """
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
        return RunsProposed(edited, self._only, calls=tuple(self._being_answered.values()))


def version_of(file: str) -> object:
    """Returns a file's time, size and inode, which change when it is edited. None if it is gone."""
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
    waiting = tuple(stage.experiment.name + end for stage in sweep.stages if agenda.stages.waits(stage) for end in " *")
    checked = Selection([glob for glob in agenda.selection.globs if not glob.startswith(waiting)])
    if (glob := checked.first_unmatched(list(agenda.runs.values()), [*names, *labels])) is not None:
        raise no_match(glob, names)


def no_match(glob: str, names: set[str]) -> UsageError:
    """Returns the error for an `--only` that selects no run."""
    return UsageError(f"--only {glob} matches no run{suggest(glob, names, '`isorun plan` lists them')}")
