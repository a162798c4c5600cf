"""Results as a person reads them: a ranked table, then each failure and warning."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich.cells import cell_len

from isorun.config.problems import listing, suggest
from isorun.model.plan import Objective, label, without_seed
from isorun.model.units import show_count, show_duration, show_size
from isorun.store.records import Record, Results
from isorun.store.seeds import SeedGroup, by_seed
from isorun.ui.columns import MOST_METRICS, Table, metric_names, show_value
from isorun.ui.terminal.searches import best_settings, doubts_about_choice, training_saved
from isorun.ui.text import near_path, printable, short, show_status

_ROWS_OF_A_STAGE = 10
_COLOURS = {"ok": "green", "oom": "red", "failed": "red", "timeout": "red", "interrupted": "yellow", "running": "cyan"}


def aligned(rows: Callable[[], Iterable[Sequence[str]]], right: Sequence[int] = ()) -> Iterator[list[str]]:
    """Pads cells to their column, going through `rows()` twice. rich's tables would take minutes for a large sweep."""
    widths: list[int] = []
    for row in rows():
        own = [_width(printable(cell)) for cell in row]
        widths = list(map(max, widths, own)) if widths else own
    for row in rows():
        cells = list(map(printable, row))
        pads = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
        yield [pads[at] + cell if at in right else cell + pads[at] for at, cell in enumerate(cells)]


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def results_table(
    records: Sequence[Record], results: Results, most: int | None = None, also: str = "", top: int | None = None
) -> Iterator[str]:
    """`records` come in the order to show, and all count in the means. `also` names a metric to give a column."""
    if not records:
        yield "0 runs"
        return
    stages = by_stage(records, results)
    for own in stages:
        limit = top or (most and (most if len(stages) == 1 else _ROWS_OF_A_STAGE))
        yield from [""] if own is not stages[0] else []
        yield from _runs(own, results, limit, also)
        yield from _seed_groups(own, results, limit)
    yield from failures_and_warnings(records, results, most)
    counts = Counter(record.status for record in records)
    yield f"\n{show_count(len(records), 'run')}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items())
    yield from training_saved(records, results)
    yield from best_settings(records, results) if len(stages) == 1 else ()


def by_stage(records: Sequence[Record], results: Results) -> list[Sequence[Record]]:
    """Stages are not ranked against each other. Without them, it is all one table."""
    if not results.has_stages:
        return [records]
    by_name: dict[str, list[Record]] = {run.plan.name: [] for run in results.runs}
    for record in records:
        by_name[record.name].append(record)
    return [own for own in by_name.values() if own] or [records]


def chosen_columns(table: Table) -> Iterator[str]:
    titles = [column.title for column in table.columns]
    header, *rows = aligned(lambda: [titles, *map(table.cells, table.rows)], table.number_columns())
    yield click.style("  ".join(header).rstrip(), bold=True)
    yield from ("  ".join(row).rstrip() for row in rows)


def failures_and_warnings(records: Sequence[Record], results: Results, most: int | None) -> Iterator[str]:
    yield from _failures([record for record in records if record.error], results, most)
    yield from _warnings(records, most)
    yield from _doubts_about_choices(records, results)


def run_label(record: Record, results: Results) -> str:
    """With what it really got, where that differs from what was asked."""
    changed = {name: value for name, value in record.used.items() if value != record.params.get(name)}
    asked = label(record.name, results.shown_params(record.id))
    return f"{asked} ({label('used', changed)})" if changed else asked


def group_label(group: SeedGroup, results: Results) -> str:
    first = group.records[0]
    if len(group.records) == 1:
        return run_label(first, results)
    return label(first.name, without_seed(results.shown_params(first.id)))


def _runs(records: Sequence[Record], results: Results, most: int | None, also: str) -> Iterator[str]:
    columns = _columns(shown := records[:most], results.ranks(records), results, also)
    right = [at for at, name in enumerate(columns) if name not in ("id", "run", "status", "warnings")]
    header, *rows = aligned(lambda: [[name.strip() for name in columns], *zip(*columns.values(), strict=True)], right)
    yield click.style("  ".join(header).rstrip(), bold=True)
    status = list(columns).index("status")
    for record, row in zip(shown, rows, strict=True):
        row[status] = click.style(row[status], fg=_COLOURS.get(record.status))
        yield "  ".join(row).rstrip()
    if len(records) > len(shown):
        yield f"... and {len(records) - len(shown):,} more; `isorun results` lists them all"


def _seed_groups(records: Sequence[Record], results: Results, most: int | None) -> Iterator[str]:
    """Only for the experiments that repeat a setting."""
    groups = by_seed([record for record in records if results.has_seed(record)], results)
    repeated = {group.records[0].name for group in groups if len(group.finished) > 1}
    if not (groups := [group for group in groups if group.records[0].name in repeated][:most]):
        return
    objective = results.objective if any(group.objective for group in groups) else None
    names = metric_names((record for group in groups for record in group.records), results.objective)[
        : MOST_METRICS - 1
    ]
    rows = [
        ["mean ± deviation over seeds", "ok", *([f"{objective.at} {objective.metric}"] if objective else []), *names]
    ]
    for group in groups:
        spreads = [*([group.objective] if objective else []), *(group.metric(name, results) for name in names)]
        kinds = ", ".join(dict.fromkeys(one.kind for record in group.finished for one in record.warnings))
        title = group_label(group, results) + (f" ({kinds})" if kinds else "")
        rows.append([title, f"{len(group.finished)}/{len(group.all_seeds)}", *map(show_value, spreads)])
    first, *rest = ("  ".join(row).rstrip() for row in aligned(lambda: rows))
    yield from ("", click.style(first, bold=True), *rest)


def _columns(
    records: Sequence[Record], ranks: Mapping[str, int | None], results: Results, also: str
) -> dict[str, list[str]]:
    objective = results.objective
    columns = {
        "#": [str(ranks[record.id] or "") for record in records],
        "id": [record.id[:8] for record in records],
        "run": [run_label(record, results) for record in records],
        "status": [show_status(record.status, record.oom or record.stopped) for record in records],
    }
    if objective:
        columns[f"{objective.at} {objective.metric}"] = [short(record.objective) for record in records]
    others = metric_names(records, objective)
    others = [also, *others] if also in others else others
    values = [results.shown_metrics(record) for record in records]
    for name in others[:MOST_METRICS]:  # the space keeps a metric called `status` apart from that column
        columns[f"{name} "] = [short(shown.get(name)) for shown in values]
    columns |= {
        "time": [show_duration(record.seconds) if record.seconds is not None else "" for record in records],
        "GPU peak": [show_size(record.peak_gpu_bytes) if record.peak_gpu_bytes else "" for record in records],
        "RAM peak": [show_size(record.peak_host_bytes) if record.peak_host_bytes else "" for record in records],
        "warnings": [", ".join(dict.fromkeys(one.kind for one in record.warnings)) for record in records],
    }
    return {name: cells for name, cells in columns.items() if any(cells) or name == "status"}


def _failures(failed: Sequence[Record], results: Results, most: int | None) -> Iterator[str]:
    for record in failed[:most]:
        yield "\n" + click.style(printable(f"{record.id[:8]} {run_label(record, results)}: {record.status}"), fg="red")
        yield printable(f"  {record.error}")
        yield printable(f"  log: {near_path(record.attempts[-1].log)}")
    if most and len(failed) > most:
        yield f"\n... and {show_count(len(failed) - most, 'more failure')}"


def _warnings(records: Sequence[Record], most: int | None) -> Iterator[str]:
    runs: dict[str, list[str]] = {}
    for record in records:
        for warning in record.warnings:
            runs.setdefault(f"{warning.kind}: {warning.text}", []).append(record.id[:8])
    if runs:
        yield ""
    for text, ids in list(runs.items())[:most]:
        whose = ", ".join(ids) if len(ids) <= 3 else show_count(len(ids), "run")
        yield click.style(printable(f"{text} ({whose})"), fg="yellow")


def _doubts_about_choices(records: Sequence[Record], results: Results) -> Iterator[str]:
    names = {record.name for record in records}
    for choice in results.agenda.choices() if results.agenda else ():
        for chosen in choice.notices():
            if not names.isdisjoint([chosen.stage, chosen.follows]):
                yield from ("\n" + click.style(printable(text), fg="yellow") for text in doubts_about_choice(chosen))


def batch_search_rows(batch_searches: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    yield ["runs", "hardware", "probes", "largest batch"]
    for one in batch_searches:
        outcome = one["batch_size"] or (f"a probe failed: {one['error']}" if one["error"] else "none fits")
        yield [label(one["name"], one["params"]), one["hardware"], str(one["probes"]), str(outcome)]


def objective_hint(records: Sequence[Record], objective: Objective | None) -> str | None:
    """For an objective that names a metric which no finished run has logged."""
    logged = dict.fromkeys(name for record in records if record.status == "ok" for name in record.metrics)
    if not objective or objective.metric in logged or not any(record.status == "ok" for record in records):
        return None
    if any(record.objective is not None for record in records):  # under its other spelling
        return None
    ways = "give `metrics` a pattern that matches what is printed, call isorun.log, or return it from the function"
    known = f"they logged {listing(list(logged)[:10])}" if logged else ways
    return f"no run logged the objective `{objective.metric}`{suggest(objective.metric, logged, known)}"
