"""Options and output that several commands share."""

import sys
from collections.abc import Callable, Iterable

import click

from isorun.store.records import Record, Results
from isorun.ui.terminal import tables
from isorun.ui.text import printable

only_option = click.option(
    "--only", metavar="GLOB", multiple=True, help="Only runs whose name, label or id matches. May be repeated."
)
devices_option = click.option("--devices", metavar="0,1", help="GPUs to use, by nvidia-smi index or UUID.")
target_argument = click.argument("target", metavar="FILE|DIR")


def format_option(*formats: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--format", "form", type=click.Choice(formats), default=formats[0], show_default=True)


def print_table(records: list[Record], found: Results, most: int | None = None, also: str = "") -> None:
    click.echo("\n".join(tables.results_table(records, found, most, also)))
    if hint := tables.objective_hint(records, found.objective):
        print_message(hint)


def print_rows(rows: Callable[[], Iterable[list[str]]]) -> None:
    """`rows` is called twice, first for the columns' widths, so that no table has to fit in memory."""
    sys.stdout.writelines("  ".join(row).rstrip() + "\n" for row in tables.aligned(rows))


def print_message(*lines: str) -> None:
    click.echo("\n".join(map(printable, lines)), err=True)
