"""`isorun clean`."""

import contextlib
import os
import sys

import click

from isorun.config.load import load
from isorun.model.errors import AlreadyRunning, UsageError, describe_os_error
from isorun.model.plan import Sweep
from isorun.model.units import show_count, show_size
from isorun.policy.stages import with_later_runs
from isorun.scheduler.search_progress import SearchTable
from isorun.scheduler.stage_progress import StageTable, take_due_rankings
from isorun.scheduler.standings import Standings
from isorun.sources.sweep_file import select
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
        found, results = _find(sweep, keep, [glob.rstrip("/") for glob in files])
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


def _find(sweep: Sweep, keep: int, globs: list[str]) -> tuple[list[cleaning.Deletable], Results]:
    """With the stages that the next start would add."""
    history = journal.replay(sweep.output)
    proposal, _ = take_due_rankings(select(with_later_runs(sweep, history), ()), history)
    waiting, awaited = StageTable.of(proposal, history).waiting(), set[str]()
    searches = SearchTable(proposal, history, Standings(history, [], sweep.objective))
    searching = {progress.search.experiment for progress in searches.unfinished()}
    for stage in reversed(proposal.stages):  # their runs may reach any of their ancestors
        if stage in waiting or stage.experiment.name in awaited or stage.experiment in searching:
            awaited.add(stage.after.name)
    if awaited:
        print_message(f"The runs of {', '.join(sorted(awaited))} stay, since a later stage may need them.")
    results = Results(sweep.output, sweep, history)
    return list(cleaning.find_deletable(results, keep, globs, awaited)), results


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
