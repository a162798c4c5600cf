"""`isorun status`: what sweeps are doing, from their output folders alone."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

from isorun.config.load import load
from isorun.engine.status import read_status
from isorun.model.errors import UsageError
from isorun.model.units import show_duration
from isorun.store import lock
from isorun.store.journal import JournalReader
from isorun.store.reading import SweepReader
from isorun.store.recent import recent_sweeps
from isorun.ui import export
from isorun.ui.commands import lookup
from isorun.ui.commands.common import format_option, print_message
from isorun.ui.text import near_path, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_LOOK_SECONDS = 1.0
_SILENT_SECONDS = 15


class _WatchedSweep:
    """One sweep that `isorun status` shows, as read from its output folder."""

    def __init__(self, file: str | None, output: Path) -> None:
        self._file = file
        self._output = output
        self._journal = JournalReader(output)
        self.refresh()

    def refresh(self) -> None:
        """Reads the lock and the journal again, and counts the runs by status."""
        # Check the lock before and after reading the journal, so that a sweep that starts or ends meanwhile
        # is not taken for dead.
        before = lock.live_holder(self._output)
        self._history = history = self._journal.update()
        self.holder = before or lock.live_holder(self._output)
        statuses = (history.runs[id].status for id in history.listed if id in history.runs)
        self.counts = Counter(
            "interrupted" if status == "running" and not self.holder else status for status in statuses
        )

    def as_json(self) -> dict[str, Any]:
        return {"file": self._file, "output": str(self._output), "running": bool(self.holder), "counts": self.counts}

    def view(self) -> Iterator["RenderableType"]:
        """Yields the parts of this sweep's live view."""
        from rich.text import Text

        from isorun.ui.terminal.live import render

        saved = read_status(self._output, self.holder) if self.holder else None
        name, (state, style) = (
            near_path(self._file or str(self._output)),
            self._state_and_style(saved[1] if saved else None),
        )
        yield Text.assemble((printable(name), "bold"), ": ", (printable(state), style))
        if saved:
            yield render(saved[0])
        elif self.counts:
            yield Text("  " + ", ".join(f"{count:,} {status}" for status, count in self.counts.items()))

    def _state_and_style(self, saved_at: float | None) -> tuple[str, str]:
        """Returns a phrase for the sweep's state, such as "not started", and the colour to show it in.

        `saved_at` is when the running sweep last saved its status, or None if it has not.
        """
        if self.holder:
            who = f"pid {self.holder.pid} on {self.holder.host}"
            if saved_at and (silence := time.time() - saved_at) > _SILENT_SECONDS:
                return f"{who} has been silent for {show_duration(silence)}; it is suspended, or cut off", "yellow"
            return f"{'running' if saved_at else 'starting'} as {who}", "green"
        again = "`isorun sweep` continues it"
        if dead := lock.dead_holder(self._output):
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(dead[1]))
            return (
                f"dead: pid {dead[0].pid} on {dead[0].host} was killed, or its machine went down, at {when}; {again}",
                "red",
            )
        if not self.counts:
            return "not started", ""
        if self.counts["pending"] or self.counts["interrupted"] or self._file_has_more():
            return f"stopped with work left; {again}", "yellow"
        if unranked := [name for name, best in self._history.rankings.items() if not best]:
            return f"not running; no run of {unranked[0]} finished with an objective, so no stage followed it", "red"
        return "not running; every run so far has ended", ""

    def _file_has_more(self) -> bool:
        """Returns whether the sweep file has work left, such as an unfinished search or a newly added run."""
        if not self._file:
            return False
        try:
            sweep = structs.replace(load(self._file, check_code=False), output=self._output)
        except UsageError:  # the sweep file is being edited
            return False
        return SweepReader(self._output, self._history, sweep).agenda().has_work_left()


@click.command()
@click.argument("target", metavar="[FILE|DIR]", required=False, type=click.Path(readable=False))
@click.option("--follow", "-f", is_flag=True, help="Keep showing it until the sweep ends.")
@format_option("table", "json")
def status(target: str | None, follow: bool, form: str) -> None:
    """Show the live view of a sweep, or of all yours on this machine."""
    recent = recent_sweeps()
    if target:
        file, output = lookup.find_output(target)
        known = (sweep.file for sweep in recent if sweep.output == str(output))
        sweeps = [_WatchedSweep(os.path.abspath(file) if file else next(known, None), output)]
    else:
        sweeps = [_WatchedSweep(sweep.file, Path(sweep.output)) for sweep in recent]
    if form == "json":
        for _ in _moments_to_redraw(sweeps, follow, only_changes=True):
            export.write_json((sweep.as_json() for sweep in sweeps), sys.stdout)
            sys.stdout.flush()
    elif sweeps:
        _show(sweeps, follow)
    else:
        print_message("None of your sweeps is running on this machine. `isorun status FILE` shows one on any other.")


def _moments_to_redraw(sweeps: list[_WatchedSweep], follow: bool, *, only_changes: bool) -> Iterator[None]:
    """Yields each time that the status should be shown: once, or with `follow` until no sweep is running."""
    yield
    while follow and any(sweep.holder for sweep in sweeps):
        before = [sweep.as_json() for sweep in sweeps]
        time.sleep(_LOOK_SECONDS)
        for sweep in sweeps:
            sweep.refresh()
        if not only_changes or before != [sweep.as_json() for sweep in sweeps]:
            yield


def _show(sweeps: list[_WatchedSweep], follow: bool) -> None:
    """Prints the sweeps' status once or, with `follow`, keeps it up to date until they end."""
    from rich.console import Console, Group
    from rich.live import Live

    def view() -> Group:
        return Group(*[part for sweep in sweeps for part in ("", *sweep.view())][1:])

    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    if follow and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for _ in _moments_to_redraw(sweeps, follow, only_changes=False):
                live.update(view(), refresh=True)
    else:
        for _ in _moments_to_redraw(sweeps, follow, only_changes=True):
            console.print(view())
