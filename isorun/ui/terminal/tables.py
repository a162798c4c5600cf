"""Results as a person reads them: a ranked table, then each failure and warning."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich.cells import cell_len

from isorun.model.params import label
from isorun.model.units import show_count
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import SeedGroup
from isorun.ui.columns import Grid, Table
from isorun.ui.overview import overview, overview_rows, run_label
from isorun.ui.terminal.searches import best_settings, training_saved, warnings_about_top
from isorun.ui.text import near_path, printable
from isorun.ui.verdicts import verdict_lines

_ROWS_OF_A_STAGE = 10
_COLOURS = {"ok": "green", "oom": "red", "failed": "red", "timeout": "red", "interrupted": "yellow", "running": "cyan"}


def aligned(rows: Callable[[], Iterable[Sequence[str]]], right: Sequence[int] = ()) -> Iterator[list[str]]:
    """Yields each row with its cells padded to their column's width.

    `rows` is called twice: to measure and to pad. `right` lists the columns to align right. The tables of the `rich`
    library would take minutes for a large sweep.
    """
    widths: list[int] = []
    for row in rows():
        own = [_width(printable(cell)) for cell in row]
        widths = list(map(max, widths, own)) if widths else own
    for row in rows():
        cells = list(map(printable, row))
        pads = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
        yield [pads[at] + cell if at in right else cell + pads[at] for at, cell in enumerate(cells)]


def _width(text: str) -> int:
    """Returns how many columns of the terminal a text takes up."""
    return len(text) if text.isascii() else cell_len(text)


def results_table(
    records: Sequence[Record],
    results: Results,
    most: int | None = None,
    also: str = "",
    top: int | None = None,
    *,
    each_run: bool = False,
) -> Iterator[str]:
    """Yields the lines of the results: a table for each stage, then failures, warnings and verdicts.

    `records` are already in the order to show. `also` names an extra metric to show, by which they are sorted. `top`
    limits each table's rows. `most` limits failures and warnings, and the rows too if there is no `top`.
    """
    if not records:
        yield "0 runs"
        return
    stages = by_stage(records, results)
    for own in stages:
        limit = top or (most and (most if len(stages) == 1 else _ROWS_OF_A_STAGE))
        if own is not stages[0]:
            yield ""
        rows, is_grouped = overview_rows(own, results, each_run=each_run or bool(also))
        yield from _coloured_lines(overview(rows[:limit], results, also, is_grouped=is_grouped), rows[:limit])
        if limit and len(rows) > limit:
            yield f"... and {len(rows) - limit:,} more; `isorun results` lists them all"
    yield from failures_and_warnings(records, results, most)
    counts = Counter(record.status for record in records)
    yield f"\n{show_count(len(records), 'run')}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items())
    yield from training_saved(records, results)
    as_yaml = list(best_settings(records, results)) if len(stages) == 1 else []
    yield from as_yaml
    if verdicts := verdict_lines(stages, results):
        yield ""
    # After the best setting's YAML, print the verdict as a YAML comment, so that both can be pasted into a sweep file.
    for sentence in verdicts:
        yield printable(f"# {sentence}" if as_yaml else sentence)


def by_stage(records: Sequence[Record], results: Results) -> list[Sequence[Record]]:
    """Splits records by stage, since stages are not ranked against each other. Without stages, there is one list."""
    if not results.has_stages:
        return [records]
    by_name: dict[str, list[Record]] = {run.plan.name: [] for run in results.runs}
    for record in records:
        by_name[record.name].append(record)
    return [own for own in by_name.values() if own] or [records]


def grid_lines(grid: Grid) -> Iterator[str]:
    """Yields a table as lines of aligned text, starting with its header in bold."""
    header, *rows = aligned(lambda: [grid.titles, *grid.rows], grid.number_columns)
    yield click.style("  ".join(header).rstrip(), bold=True)
    yield from ("  ".join(row).rstrip() for row in rows)


def failures_and_warnings(records: Sequence[Record], results: Results, most: int | None) -> Iterator[str]:
    yield from _failure_lines([record for record in records if record.error], results, most)
    yield from _warning_lines(records, most)
    yield from (
        "\n" + click.style(printable(text), fg="yellow") for text in warnings_about_stage_tops(records, results)
    )


def _coloured_lines(table: Table, shown: Sequence[SeedGroup]) -> Iterator[str]:
    """Yields a table as aligned lines, with each status in its colour.

    `shown` has each row's runs. A row with several runs takes the colour of the first run whose status is not `ok`, if
    there is one.
    """
    grid = table.grid()
    keys = [column.key for column in table.columns]
    header, *rows = aligned(lambda: [grid.titles, *grid.rows], grid.number_columns)
    yield click.style("  ".join(header).rstrip(), bold=True)
    for group, row in zip(shown, rows, strict=True):
        if "status" in keys:
            worst = next((record for record in group.records if record.status != "ok"), group.records[0])
            row[keys.index("status")] = click.style(row[keys.index("status")], fg=_COLOURS.get(worst.status))
        yield "  ".join(row).rstrip()


def _failure_lines(failed: Sequence[Record], results: Results, most: int | None) -> Iterator[str]:
    """Yields the run, the error and the log's path for each distinct failure, up to `most` of them.

    Runs with the same status and error are listed as one failure.
    """
    by_error: dict[tuple[str, str | None], list[Record]] = {}
    for record in failed:
        by_error.setdefault((record.status, record.error), []).append(record)
    for first, *others in list(by_error.values())[:most]:
        more = f", and {show_count(len(others), 'more run')}" if others else ""
        title = f"{first.id[:8]} {run_label(first, results)}{more}: {first.status}"
        yield "\n" + click.style(printable(title), fg="red")
        yield printable(f"  {first.error}")
        yield printable(f"  log: {near_path(first.attempts[-1].log)}")
    if most and len(by_error) > most:
        yield f"\n... and {show_count(len(by_error) - most, 'more failure')}"


def _warning_lines(records: Sequence[Record], most: int | None) -> Iterator[str]:
    runs: dict[str, list[str]] = {}
    for record in records:
        for warning in record.warnings:
            runs.setdefault(f"{warning.kind}: {warning.text}", []).append(record.id[:8])
    if runs:
        yield ""
    for text, ids in list(runs.items())[:most]:
        whose = ", ".join(ids) if len(ids) <= 3 else show_count(len(ids), "run")
        yield click.style(printable(f"{text} ({whose})"), fg="yellow")


def warnings_about_stage_tops(records: Sequence[Record], results: Results) -> Iterator[str]:
    """Yields warnings about settings that a stage's `top: N` has left out, such as tied ones.

    It covers the stages of these records, and the stages that follow those stages.
    """
    names = {record.name for record in records}
    if results.agenda:
        for choice in results.agenda.stages.choices():
            for chosen in choice.notices():
                if not names.isdisjoint([chosen.stage, chosen.follows]):
                    yield from warnings_about_top(chosen)


def batch_search_rows(batch_searches: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    """Yields a header row, and then a row for each search for the largest batch size that fits."""
    yield ["runs", "hardware", "probes", "largest batch"]
    for search in batch_searches:
        outcome = search["batch_size"] or (f"a probe failed: {search['error']}" if search["error"] else "none fits")
        yield [label(search["name"], search["params"]), search["hardware"], str(search["probes"]), str(outcome)]
