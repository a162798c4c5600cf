"""`isorun clean`."""

import contextlib
import os
import sys
from pathlib import Path

import click

from isorun.config.load import load
from isorun.config.problems import Problems
from isorun.config.reader import read_tree
from isorun.engine.work_left import work_left
from isorun.model.errors import AlreadyRunning, UsageError, describe_os_error
from isorun.model.plan import Sweep, canonical
from isorun.model.units import show_count, show_size
from isorun.store import cleaning, journal
from isorun.store.lock import Lock
from isorun.store.records import Results
from isorun.ui.commands.common import file_argument, output_option, print_message, print_rows
from isorun.ui.run import with_overrides
from isorun.ui.terminal.tables import run_label

_MOST_NAMES = 4


@click.command()
@file_argument
@click.option("--keep", type=click.IntRange(0), metavar="N", required=True, help="Best settings of each experiment.")
@click.option("--files", metavar="GLOB", multiple=True, help="Only these, such as '*.pt'. May be repeated.")
@click.option("--yes", is_flag=True, help="Delete them. Without it they are only listed.")
@output_option
def clean(file: str, keep: int, files: tuple[str, ...], yes: bool, output: str | None) -> None:
    """Free the disk of what all but the best runs have saved."""
    sweep = with_overrides(load(file, check_code=False), output=output)
    if keep and not sweep.objective:
        raise UsageError(f"{file}: without an `objective` no run is the best; add one, or pass --keep 0")
    with contextlib.ExitStack() as held:
        # With the lock, no --retry-failed can start meanwhile. A sweep that has it runs no ended run again.
        with contextlib.suppress(AlreadyRunning):
            if yes and (sweep.output / journal.NAME).exists():
                held.callback(Lock(sweep.output).release)
        found, results = _find(file, sweep, keep, [glob.rstrip("/") for glob in files])
        rows = [[one.record.id[:8], run_label(one.record, results), show_size(one.size), _names(one)] for one in found]
        if rows:
            print_rows(lambda: [["id", "run", "size", "files"], *rows])
        problems = [text for one in found if yes for text in map(_delete, one.paths) if text]
    amount = f"{show_size(sum(one.size for one in found))} in the folders of {show_count(len(found), 'run')}"
    if problems:
        print_message(*problems[:10], f"{show_count(len(problems), 'file')} could not be deleted.")
        sys.exit(1)
    print_message(
        "Nothing to delete." if not found else f"Deleted {amount}." if yes else f"{amount}. Add --yes to delete."
    )


def _find(file: str, sweep: Sweep, keep: int, globs: list[str]) -> tuple[list[cleaning.Deletable], Results]:
    """With the stages that the next start would add."""
    history = journal.replay(sweep.output)
    left, awaited = work_left(sweep, history), set[str]()
    searching = {progress.search.experiment for progress in left.searches}
    for stage in reversed(left.proposal.stages):  # their runs may reach any of their ancestors
        if stage in left.stages or stage.experiment.name in awaited or stage.experiment in searching:
            awaited.add(stage.after.name)
    if awaited:
        print_message(f"The runs of {', '.join(sorted(awaited))} stay, since a later stage may need them.")
    results = Results(sweep.output, sweep, history)
    sweep_text = canonical(read_tree(Path(file), Problems(file)).plain())
    return list(cleaning.find_deletable(results, keep, globs, awaited, sweep_text)), results


def _names(one: cleaning.Deletable) -> str:
    paths = set(one.paths)
    top = [path[len(one.record.dir) + 1 :] for path in one.paths if os.path.dirname(path) not in paths]
    return ", ".join(top[:_MOST_NAMES]) + (f" and {len(top) - _MOST_NAMES:,} more" if len(top) > _MOST_NAMES else "")


def _delete(path: str) -> str | None:
    try:
        cleaning.delete(path)
    except OSError as error:
        return describe_os_error(error)
    return None
