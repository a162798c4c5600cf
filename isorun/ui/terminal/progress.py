"""Where a running sweep reports: a live view on a terminal, and plain timestamped lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from isorun.engine.watcher import Level, Reporter, StatusSnapshot
from isorun.ui.text import printable


class PlainLines:
    wants_snapshots = False

    def say(self, text: str, level: Level = "plain") -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed pipe or a full log must not end the trainings
            print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(text), file=sys.stderr, flush=True)

    def show(self, snapshot: StatusSnapshot) -> None:
        """Each line has already said what changed."""


class AlertsOnly(PlainLines):
    def say(self, text: str, level: Level = "plain") -> None:
        if level == "alert":
            super().say(text, level)


@contextlib.contextmanager
def reporter(*, quiet: bool = False) -> Iterator[Reporter]:
    if quiet:
        yield AlertsOnly()
    elif _in_notebook():
        from isorun.ui.terminal.notebook import NotebookView

        with contextlib.closing(NotebookView()) as cell:
            yield cell
    elif sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from isorun.ui.terminal.live import LiveView

        with contextlib.closing(LiveView()) as view:
            yield view
    else:
        yield PlainLines()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython.get_ipython(), "kernel") if ipython else False
