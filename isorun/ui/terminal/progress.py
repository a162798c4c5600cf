"""Where a running sweep reports: a live view on a terminal, and plain timestamped lines anywhere else.

All output goes through a background thread, so Ctrl-S or a pipe that nobody reads holds up no run.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import Protocol

from isorun.background import BackgroundThread
from isorun.model.notices import Level, Notice
from isorun.scheduler.snapshot import StatusSnapshot
from isorun.ui.terminal.wording import describe
from isorun.ui.text import printable

_MAX_UNPRINTED = 10_000


class View(Protocol):
    """A display that shows a running sweep's messages and its live state."""

    def open(self) -> None:
        """Starts the display, before any message or state is shown."""

    def say(self, at: time.struct_time, text: str, level: Level) -> None:
        """Shows a message above the live state. `at` is the time to print with it."""

    def show(self, snapshot: StatusSnapshot) -> None:
        """Redraws the live state of the sweep."""

    def close(self) -> None:
        """Removes the live state from the display. The messages stay."""


class Terminal:
    """Shows a running sweep to the user. It prints on a thread, so that a stuck terminal holds up no run."""

    def __init__(self, *, quiet: bool = False, plain: bool = False) -> None:
        self._quiet = quiet
        self._thread = BackgroundThread("terminal")
        self._view = None if quiet or plain else _live_view()
        self.wants_snapshots = self._view is not None
        self._skipped = 0
        self._has_waited = False
        self._last_job = self._last_snapshot = self.print(self._view.open if self._view else lambda: None)

    def report(self, notice: Notice) -> None:
        """Prints a notice. Only alerts are printed under `--quiet`, or while the terminal cannot keep up."""
        for text, level in describe(notice):
            if level == "alert" or not (self._quiet or self._drop_line_if_backlogged()):
                self.say(text, level)

    def say(self, text: str, level: Level = "plain") -> None:
        """Prints a message."""
        self.print(functools.partial(self._view.say if self._view else _say_plainly, time.localtime(), text, level))

    def show(self, snapshot: StatusSnapshot) -> None:
        """Redraws the live view, unless the last redraw is still under way."""
        if self._view and self._last_snapshot.done():
            self._last_snapshot = self.print(functools.partial(self._view.show, snapshot))

    def print(self, job: Callable[[], object]) -> futures.Future[None]:
        """Calls `job` on the printing thread, after all earlier output."""

        def run() -> None:
            with contextlib.suppress(OSError, ValueError):  # a closed or full stream must not end the trainings
                job()

        self._last_job = self._thread.submit(run)
        return self._last_job

    def close_view(self) -> None:
        if self._view:
            self.print(self._view.close)
        self._view = None

    def wait(self, seconds: float | None) -> bool:
        """Waits up to `seconds` for the queued output, and returns whether all of it has been printed.

        With None, there is no limit.
        """
        self._has_waited = True
        if done := futures.wait([self._last_job], seconds).done:
            self._last_job.result()
        return bool(done)

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the view and waits until all is printed. It does not wait if the caller has called `wait`."""
        self.close_view()
        self._thread.close()
        if not self._has_waited:
            self.wait(None)

    def _drop_line_if_backlogged(self) -> bool:
        """Returns whether to drop the next line, because too much output is waiting to be printed.

        Once there is room again, it prints how many lines were dropped.
        """
        if self._thread.backlog >= _MAX_UNPRINTED:
            self._skipped += 1
            return True
        if self._skipped:
            self.say(f"{self._skipped:,} lines were left out while nobody read this output", "warning")
            self._skipped = 0
        return False


def _say_plainly(at: time.struct_time, text: str, level: Level) -> None:
    """Prints a message with its date and time, when there is no live view."""
    if sys.stderr:
        print(f"{time.strftime('%Y-%m-%d %H:%M:%S', at)} {printable(text)}\n", end="", file=sys.stderr, flush=True)


def _live_view() -> View | None:
    """Returns the live view for a notebook or a terminal, or None if the output goes to neither."""
    if (ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel"):
        from isorun.ui.terminal.notebook import NotebookView

        return NotebookView()
    if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from isorun.ui.terminal.live import LiveView

        return LiveView()
    return None
