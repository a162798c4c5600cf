"""`isorun results`."""

import sys
from collections.abc import Iterator

import click

from isorun.model.errors import UsageError
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import SeedGroup, by_seed
from isorun.ui import export, sorting
from isorun.ui.commands import lookup
from isorun.ui.commands.common import (
    format_option,
    only_option,
    print_message,
    print_rows,
    print_stages,
    print_table,
    target_argument,
)
from isorun.ui.terminal.tables import by_stage
from isorun.ui.text import short


@click.command()
@target_argument
@format_option("table", "json", "csv", "markdown", "latex")
@only_option
@click.option(
    "--columns", metavar="a,b", help="Params, metrics and fields. params.a and metrics.a tell namesakes apart."
)
@click.option("--group", is_flag=True, help="A row for each setting, with the mean and deviation over its seeds.")
@click.option("--runs", "each_run", is_flag=True, help="A row for each run, also where there are seeds.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only the first N rows of each stage.")
@click.option("--sort", metavar="KEY", help="A metric, param or field. -KEY puts the highest first.")
@click.option("--history", is_flag=True, help="Every logged value, not only the last.")
def results(
    target: str,
    form: str,
    only: tuple[str, ...],
    columns: str | None,
    group: bool,
    each_run: bool,
    top: int | None,
    sort: str | None,
    history: bool,
) -> None:
    """Show the results of a sweep, also while it runs."""
    names = [name.strip() for name in (columns or "").split(",") if name.strip()]
    has_own_columns = bool(names or group or form in ("markdown", "latex"))
    if history and has_own_columns:
        raise UsageError("--history has a row for each value; use it without --columns, --group, markdown and latex")
    found = lookup.open_results(target, only)
    for line in found.sweep_history.damaged_lines[:5]:
        print_message(f"line {line} of the journal is damaged and was skipped")
    records = found.selected(found.records())
    if group:
        settings = [by_seed(own, found) for own in by_stage(records, found)]
        key = sorting.sort_key(records, sort, found.shown_metrics) if sort else None
        stages = [(sorting.sort_groups(own, key) if key else own)[:top] for own in settings]
        print_stages(stages, found, form, names, is_grouped=True)
        return
    is_table = has_own_columns or (form == "table" and not history)
    if sort:  # sort by the value that is printed: plain JSON and CSV have each metric's last value
        metrics_of = found.shown_metrics if is_table else lambda record: record.metrics
        records = sorting.sort_records(records, sorting.sort_key(records, sort, metrics_of))
    elif top or is_table:  # without --sort or --top, plain JSON and CSV keep the sweep file's order
        records = found.ranked(records)
    best = [record for own in by_stage(records, found) for record in own[:top]] if top else records
    if has_own_columns:
        stages = [[SeedGroup([record]) for record in own] for own in by_stage(best, found)]
        print_stages(stages, found, form, names, is_grouped=False)
    elif form == "json":
        export.write_json(map(export.as_json, best), sys.stdout, found if history else None)
    elif history and form == "csv":
        export.write_rows(export.HISTORY_HEADER, export.history_rows(best, found), sys.stdout)
    elif history:
        print_rows(lambda: _history_table(best, found))
    elif form == "csv":
        export.write_csv(best, found, sys.stdout)
    else:
        print_table(records, found, also=(sort or "").lstrip("-").removeprefix("metrics."), top=top, each_run=each_run)


def _history_table(records: list[Record], found: Results) -> Iterator[list[str]]:
    yield export.HISTORY_HEADER
    yield from ([*map(short, row)] for row in export.history_rows(records, found))
