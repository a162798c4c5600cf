"""`isorun clean`."""

import contextlib
import sys
from pathlib import Path

import click

from isorun.config.load import load
from isorun.config.problems import Problems
from isorun.config.reader import read_tree
from isorun.model.entries import FilesDeleted
from isorun.model.errors import AlreadyRunning, UsageError, describe_os_error
from isorun.model.params import canonical
from isorun.model.units import show_count, show_size
from isorun.store import cleaning, journal, lock, requests
from isorun.store.cleaning import Deletable
from isorun.store.journal import Journal
from isorun.store.results import Results
from isorun.study.cleaning import awaited_names
from isorun.ui.commands.common import file_argument, output_option, print_message, print_rows
from isorun.ui.overview import run_label
from isorun.ui.run import with_overrides

_MAX_NAMES = 4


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
    sweep_text = canonical(read_tree(Path(file), Problems(file)).plain())
    with contextlib.ExitStack() as held:
        # Opening the journal takes the output folder's lock, so no sweep can start and retry a run while its files are
        # deleted. If a running sweep has the lock, it is asked to record the deletions.
        own_journal = None
        with contextlib.suppress(AlreadyRunning):
            if yes and (sweep.output / journal.NAME).exists():
                own_journal = held.enter_context(contextlib.closing(Journal(sweep.output)))
        results = Results(sweep.output, sweep)
        if results.agenda and (awaited := awaited_names(results.agenda)):
            print_message(f"The runs of {', '.join(sorted(awaited))} stay, since a later stage may need them.")
        found = list(cleaning.find_deletable(results, keep, [glob.rstrip("/") for glob in files], sweep_text))
        if yes and found:
            found = _record(found, own_journal) if own_journal else _ask_sweep_to_record(found, results)
        rows = [
            [
                deletable.record.id[:8],
                run_label(deletable.record, results),
                show_size(deletable.size),
                _first_file_names(deletable),
            ]
            for deletable in found
        ]
        if rows:
            print_rows(lambda: [["id", "run", "size", "files"], *rows])
        problems = [text for deletable in found if yes for text in map(_delete, deletable.paths) if text]
    amount = (
        f"{show_size(sum(deletable.size for deletable in found))} in the folders of {show_count(len(found), 'run')}"
    )
    if problems:
        print_message(*problems[:10], f"{show_count(len(problems), 'file')} could not be deleted.")
        sys.exit(1)
    print_message(
        "Nothing to delete." if not found else f"Deleted {amount}." if yes else f"{amount}. Add --yes to delete."
    )


def _record(found: list[Deletable], own_journal: Journal) -> list[Deletable]:
    """Writes the planned deletions to the journal, and returns `found`.

    Call it before deleting, so that no stage ever takes a half-deleted folder for a whole one.
    """
    for deletable in found:
        own_journal.add(FilesDeleted(id=deletable.record.id, paths=deletable.outermost))
    own_journal.commit()
    return found


def _ask_sweep_to_record(found: list[Deletable], results: Results) -> list[Deletable]:
    """Asks the running sweep to journal the deletions, and returns those that it has agreed to."""
    paths = {deletable.record.id: deletable.outermost for deletable in found}
    if holder := lock.live_holder(results.output):
        requests.send(results.output, requests.Request(holder, "delete", paths=paths))
    runs = journal.replay(results.output).runs
    agreed = [
        deletable for deletable in found if set(paths[deletable.record.id]) <= set(runs[deletable.record.id].deleted)
    ]
    if len(agreed) < len(found):
        kept = show_count(len(found) - len(agreed), "run")
        print_message(f"The files of {kept} stay, since the running sweep may need them. Try again when it has ended.")
    return agreed


def _first_file_names(deletable: Deletable) -> str:
    """Returns the first few names of a run's files that would be deleted, as text."""
    top = deletable.outermost
    return ", ".join(top[:_MAX_NAMES]) + (f" and {len(top) - _MAX_NAMES:,} more" if len(top) > _MAX_NAMES else "")


def _delete(path: str) -> str | None:
    """Deletes a file or an empty folder. Returns the error's text if that fails, and otherwise None."""
    try:
        cleaning.delete(path)
    except OSError as error:
        return describe_os_error(error)
    return None
