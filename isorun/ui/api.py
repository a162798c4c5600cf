"""`isorun.sweep` and `isorun.results`."""

import os
import signal
import sys
from collections.abc import Sequence

from isorun.config.load import SweepInput, load
from isorun.engine.session import SweepOptions
from isorun.store.records import Record
from isorun.ui.commands.lookup import open_results
from isorun.ui.run import run_and_report, seconds_in, with_overrides
from isorun.ui.terminal.progress import Terminal
from isorun.ui.text import printable

_MAX_WARNINGS = 30


def sweep(
    source: SweepInput,
    *,
    only: str | Sequence[str] = (),
    retry_failed: bool = False,
    fresh: bool = False,
    devices: Sequence[int | str] | None = None,
    parallel: int | None = None,
    output: str | os.PathLike[str] | None = None,
    time_limit: str | float | None = None,
    quiet: bool = False,
    local: bool = False,
) -> list[Record]:
    """Run a sweep file, or a mapping of the same shape, and return a record for each of its runs.

    In a mapping, `entry` may be the function itself. The keywords are the flags of `isorun sweep`. A run that
    fails is a record with that status; SweepError is raised only when the sweep itself is wrong or cannot go on.
    Ctrl-C stops the runs, then raises as usual.
    """
    words = None if devices is None else devices if isinstance(devices, str) else ",".join(map(str, devices))
    plan = with_overrides(load(source), words, parallel, output)
    globs = [only] if isinstance(only, str) else only
    options = SweepOptions(globs, retry_failed, fresh, seconds_in(time_limit), local=local)
    with Terminal(quiet=quiet) as terminal:
        summary = run_and_report(plan, options, terminal)
        terminal.wait(summary.seconds_for_output)
    if summary.outcome.error:
        raise summary.outcome.error
    if summary.outcome.signal:
        # The sweep caught the signal in order to stop its runs. Raise it again now, for the caller's own handler.
        signal.raise_signal(summary.outcome.signal)
    # Print the warnings here. They normally appear under the results table, which this function does not print.
    texts = (f"{warning.kind}: {warning.text}" for record in summary.selected for warning in record.warnings)
    if not quiet:
        for text in list(dict.fromkeys(texts))[:_MAX_WARNINGS]:
            print(f"isorun: {printable(text)}", file=sys.stderr)
    return summary.records


def results(path: str | os.PathLike[str]) -> list[Record]:
    """Returns the records of a sweep file or an output folder, also while its sweep runs. Nothing is run or written."""
    return open_results(os.path.expanduser(path)).records()
