"""Results as a person reads them: a ranked table, then each failure and warning."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich.cells import cell_len

from isorun.config.problems import listing, suggest
from isorun.model.metrics import COUNTERS
from isorun.model.plan import Objective, label
from isorun.model.units import show_count, show_duration, show_size
from isorun.store.records import Record, Results, ranked, shown_metrics
from isorun.store.seeds import MeanAndDeviation, SeedGroup, by_seed
from isorun.ui.terminal.searches import best_settings, training_saved
from isorun.ui.text import near_path, printable, short, show_status

_MOST_METRICS = 3
_COLOURS = {"ok": "green", "oom": "red", "failed": "red", "timeout": "red", "interrupted": "yellow", "running": "cyan"}

Swept = Mapping[str, Sequence[str]]  # run id → the params that tell it apart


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
    records: Sequence[Record], results: Results, most: int | None = None, also: str = ""
) -> Iterator[str]:
    """`records` come in the order to show. `also` names a metric that must have a column."""
    if not records:
        yield "0 runs"
        return
    shown, swept, objective = records[:most], results.swept, results.objective
    columns = _columns(shown, swept, objective, also)
    right = [at for at, name in enumerate(columns) if name not in ("id", "run", "status", "warnings")]
    header, *rows = aligned(lambda: [[name.strip() for name in columns], *zip(*columns.values(), strict=True)], right)
    yield click.style("  ".join(header).rstrip(), bold=True)
    status = list(columns).index("status")
    for record, row in zip(shown, rows, strict=True):
        row[status] = click.style(row[status], fg=_COLOURS.get(record.status))
        yield "  ".join(row).rstrip()
    if len(records) > len(shown):
        yield f"... and {len(records) - len(shown):,} more; `isorun results` lists them all"
    yield from _seed_groups(records, results, most)
    yield from failures_and_warnings(records, swept, most)
    counts = Counter(record.status for record in records)
    yield f"\n{show_count(len(records), 'run')}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items())
    yield from training_saved(records, results)
    yield from best_settings(records, results)


def failures_and_warnings(records: Sequence[Record], swept: Swept, most: int | None) -> Iterator[str]:
    yield from _failures([record for record in records if record.error], swept, most)
    yield from _warnings(records, most)


def metric_names(records: Sequence[Record], objective: Objective | None) -> list[str]:
    """Besides the objective, with mere counters last."""
    names = dict.fromkeys(name for record in records for name in record.metrics)
    return sorted((name for name in names if not objective or name != objective.metric), key=COUNTERS.__contains__)


def group_label(group: SeedGroup, swept: Swept) -> str:
    first = group.records[0]
    if len(group.records) == 1:
        return run_label(first, swept)
    return label(first.name, first.params, [name for name in swept[first.id] if name != "seed"])


def _seed_groups(records: Sequence[Record], results: Results, most: int | None) -> Iterator[str]:
    swept, objective = results.swept, results.objective
    groups = by_seed(records, results)[:most] if any("seed" in record.params for record in records) else []
    if not any(len(group.finished) > 1 for group in groups):
        return
    names = metric_names(records, objective)[: _MOST_METRICS - 1]
    header = [
        "mean ± deviation over seeds",
        "ok",
        *([f"{objective.at} {objective.metric}"] if objective else []),
        *names,
    ]
    rows = [header]
    for group in groups:
        spreads = [*([group.objective] if objective else []), *map(group.metric, names)]
        kinds = ", ".join(dict.fromkeys(one.kind for record in group.finished for one in record.warnings))
        title = group_label(group, swept) + (f" ({kinds})" if kinds else "")
        rows.append([title, f"{len(group.finished)}/{len(group.records)}", *map(_show_spread, spreads)])
    first, *rest = ("  ".join(row).rstrip() for row in aligned(lambda: rows))
    yield from ("", click.style(first, bold=True), *rest)


def _show_spread(spread: MeanAndDeviation | None) -> str:
    if spread is None:
        return ""
    return short(spread.mean) + ("" if spread.deviation is None else f" ± {spread.deviation:.2g}")


def _columns(records: Sequence[Record], swept: Swept, objective: Objective | None, also: str) -> dict[str, list[str]]:
    competing = (record for record in records if record.status == "ok" and record.objective is not None)
    ranks = {record.id: rank for rank, record in enumerate(ranked(competing, objective), 1)}
    columns = {
        "#": [str(ranks.get(record.id, "")) for record in records],
        "id": [record.id[:8] for record in records],
        "run": [run_label(record, swept) for record in records],
        "status": [show_status(record.status, record.oom or record.stopped) for record in records],
    }
    if objective:
        columns[f"{objective.at} {objective.metric}"] = [short(record.objective) for record in records]
    others = metric_names(records, objective)
    others = [also, *others] if any(also in record.metrics for record in records) else others
    values = [shown_metrics(record, objective) for record in records]
    for name in others[:_MOST_METRICS]:  # the space keeps a metric called `status` apart from that column
        columns[f"{name} "] = [
            short((one.metrics if name == also else shown).get(name))
            for one, shown in zip(records, values, strict=True)
        ]
    columns |= {
        "time": [show_duration(record.seconds) if record.seconds is not None else "" for record in records],
        "GPU peak": [show_size(record.peak_gpu_bytes) if record.peak_gpu_bytes else "" for record in records],
        "RAM peak": [show_size(record.peak_host_bytes) if record.peak_host_bytes else "" for record in records],
        "warnings": [", ".join(dict.fromkeys(one.kind for one in record.warnings)) for record in records],
    }
    return {name: cells for name, cells in columns.items() if any(cells) or name == "status"}


def run_label(record: Record, swept: Swept) -> str:
    """With what it really got, where that differs from what was asked."""
    changed = {name: value for name, value in record.used.items() if value != record.params.get(name)}
    asked = label(record.name, record.params, swept[record.id])
    return f"{asked} ({label('used', changed)})" if changed else asked


def _failures(failed: Sequence[Record], swept: Swept, most: int | None) -> Iterator[str]:
    for record in failed[:most]:
        yield "\n" + click.style(printable(f"{record.id[:8]} {run_label(record, swept)}: {record.status}"), fg="red")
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
    known = f"they logged {listing(list(logged)[:10])}" if logged else "return it from the function, or call isorun.log"
    return f"no run logged the objective `{objective.metric}`{suggest(objective.metric, logged, known)}"
