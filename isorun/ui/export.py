"""Results as programs read them: strict JSON, and CSV that is safe in a spreadsheet."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import msgspec

from isorun.model.metrics import strict
from isorun.model.params import as_text
from isorun.policy.memory.memory_profiles import memory_params
from isorun.sources.batch_searches import BatchSearch
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import MeanAndDeviation
from isorun.ui.columns import Table

_FIELDS = ("id", "name", "status", "oom", "error", "objective", "seconds", "peak_gpu_bytes", "peak_host_bytes", "dir")
_MEAN_PARTS = ("mean", "deviation", "count")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_json(items: Iterable[dict[str, Any]], out: TextIO, with_history: Results | None = None) -> None:
    """Writes a JSON list with one item on each line, so that it can be streamed and searched with grep.

    With `with_history`, each item also gets all the values that its run logged.
    """
    out.write("[")
    for at, item in enumerate(items):
        text = f"{',' if at else ''}\n{json.dumps(item, allow_nan=False)}"
        if not with_history:
            out.write(text)
            continue
        # Stream the history, since even one run's may not fit in memory.
        points = map(json.dumps, with_history.history(item["id"]))
        out.write(f'{text.removesuffix("}")}, "history": [{next(points, "")}')
        out.writelines(f", {point}" for point in points)
        out.write("]}")
    out.write("\n]\n")


def as_json(record: Record) -> dict[str, Any]:
    """Returns a run's record as a dict for strict JSON, with NaN and infinite metrics as strings."""
    fields: dict[str, Any] = msgspec.to_builtins(record)
    return fields | {
        "metrics": strict(record.metrics),
        "objective": strict(record.objective),
        "best": strict(record.best),
    }


def batch_search_as_json(search: BatchSearch) -> dict[str, Any]:
    """Returns the result of one search for a batch size, as `isorun find-batch` prints it in JSON."""
    assert search.result
    experiment = search.run.experiment
    return {
        "name": experiment.name,
        "params": memory_params(experiment, search.run.params),
        "batch_size": search.result.batch_size,
        "probes": search.result.probes,
        "hardware": search.hardware,
        "error": search.result.error,
    }


def write_csv(records: Sequence[Record], results: Results, out: TextIO) -> None:
    """Writes runs as CSV, one row for each, with all their params and metrics."""
    params = dict.fromkeys(name for record in records for name in record.used)
    metrics = dict.fromkeys(name for record in records for name in record.metrics)
    header = [*_FIELDS, "attempts", "warnings", *(f"params.{name}" for name in params)]
    changed = [name for name in params if any(record.used.get(name) != record.params.get(name) for record in records)]
    header += (f"used.{name}" for name in changed)
    header += (f"metrics.{name}" for name in metrics)
    best = dict.fromkeys(name for record in records for name in record.best or ())
    header += (f"best.{name}" for name in best)
    occasional = ["stopped"] if any(record.stopped for record in records) else []
    if any(record.parent for record in records):
        occasional.append("parent")
    if any(record.version is not None for record in records):
        occasional.append("version")
    of_parents = {record.id: results.parent_params(record.id) for record in records if record.parent}
    parent_params = dict.fromkeys(name for own in of_parents.values() for name in own)
    header += [*occasional, *(f"parent.{name.removeprefix('parent.')}" for name in parent_params)]
    rows = (
        [
            *(getattr(record, field) for field in _FIELDS),
            len(record.attempts),
            " ".join(dict.fromkeys(warning.kind for warning in record.warnings)),
            *map(record.params.get, params),
            *map(record.used.get, changed),
            *map(record.metrics.get, metrics),
            *map((record.best or {}).get, best),
            *(getattr(record, field) for field in occasional),
            *map(of_parents.get(record.id, {}).get, parent_params),
        ]
        for record in records
    )
    write_rows(header, rows, out)


def _parts_of(spread: MeanAndDeviation) -> dict[str, Any]:
    """Returns a mean over seeds as a dict of its mean, deviation and count."""
    return dict(zip(_MEAN_PARTS, (spread.mean, spread.deviation, spread.averaged), strict=True))


def table_as_json(table: Table) -> Iterator[dict[str, Any]]:
    for row in table.rows:
        values = (_parts_of(value) if isinstance(value, MeanAndDeviation) else value for value in table.values(row))
        yield strict(dict(zip((column.key for column in table.columns), values, strict=True)))


def write_table(table: Table, out: TextIO) -> None:
    """Writes a table as CSV. A column averaged over seeds becomes three: mean, deviation and count."""
    is_split = [table.is_grouped and column.is_averaged for column in table.columns]

    def split(value: Any) -> Iterable[Any]:
        return _parts_of(value).values() if isinstance(value, MeanAndDeviation) else (value, None, None)

    keys = (
        [f"{column.key}.{part}" for part in _MEAN_PARTS] if is_mean else [column.key]
        for column, is_mean in zip(table.columns, is_split, strict=True)
    )
    rows = (zip(table.values(row), is_split, strict=True) for row in table.rows)
    cells = ([cell for value, is_mean in row for cell in (split(value) if is_mean else [value])] for row in rows)
    write_rows([key for some in keys for key in some], cells, out)


HISTORY_HEADER = ["id", "name", "attempt", "time", "step", "metric", "value"]


def history_rows(records: Sequence[Record], results: Results) -> Iterable[list[Any]]:
    """Yields a CSV row for each logged value."""
    for record in records:
        for point in results.history(record.id):
            values = point["metrics"]
            for name, value in values.items():
                if name != "step" or len(values) == 1:
                    yield [record.id, record.name, point["attempt"], point["time"], values.get("step"), name, value]


def write_rows(header: list[str], rows: Iterable[list[Any]], out: TextIO) -> None:
    """Writes a header and rows as CSV, with cells that a spreadsheet will not run as formulas."""
    writer = csv.writer(out)
    writer.writerow(header)
    writer.writerows([_csv_cell(value) for value in row] for row in rows)


def _csv_cell(value: Any) -> str:
    text = "" if value is None else as_text(strict(value))
    # Put a `'` before text that a spreadsheet would run as a formula.
    is_formula = isinstance(value, str) and text != "-Infinity" and text.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text
