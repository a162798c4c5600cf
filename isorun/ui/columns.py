"""The columns of a table of runs or of settings, whichever format it is then written in."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from isorun.config.problems import listing, suggest
from isorun.model.errors import UsageError
from isorun.model.metrics import COUNTERS, number
from isorun.model.plan import Objective, as_text
from isorun.model.units import show_duration, show_size
from isorun.store.records import Record, Results
from isorun.store.seeds import MeanAndDeviation, SeedGroup, spread_of
from isorun.ui.text import short, show_status

MOST_METRICS = 3
# The first that matches gives a metric's place. Lower comes first.
_INTEREST = [
    (re.compile(r"(?i)runtime|second|time|flos|norm|(^|[^a-z])(lr|mfu|tokens)([^a-z]|$)|learning.rate|memory"), 3),
    (re.compile(r"(?i)(^|[^a-z])(val(id(ation)?)?|eval|test|dev)([^a-z]|$)"), 0),
    (re.compile(r"(?i)loss|acc|err|f1|auc|score|reward|perplexity|ppl|bleu"), 1),
]


class Column(NamedTuple):
    key: str  # as programs see it
    title: str
    value: Callable[[Record], Any]
    is_averaged: bool = False  # over a setting's finished runs
    show: Callable[[Any], str] = as_text


class Table(NamedTuple):
    columns: list[Column]
    rows: list[SeedGroup]  # of one run each, unless it is grouped
    is_grouped: bool

    def values(self, row: SeedGroup) -> list[Any]:
        return [_of_setting(one, row) if self.is_grouped else one.value(row.records[0]) for one in self.columns]

    def cells(self, row: SeedGroup) -> list[str]:
        return [show_value(value, column.show) for value, column in zip(self.values(row), self.columns, strict=True)]

    def number_columns(self) -> list[int]:
        texts = {
            at for row in self.rows for at, value in enumerate(self.values(row)) if isinstance(value, str | list | dict)
        }
        return [at for at in range(len(self.columns)) if at not in texts]


def show_value(value: Any, show: Callable[[Any], str] = short) -> str:
    if not isinstance(value, MeanAndDeviation):
        return "" if value is None else show(value)
    deviation = "" if value.deviation is None else f"{value.deviation:.2g}" if show is short else show(value.deviation)
    of_some = f" (n={value.averaged})" if value.lacking else ""
    return show(value.mean) + (f" ± {deviation}" if deviation else "") + of_some


def metric_names(records: Iterable[Record], objective: Objective | None) -> list[str]:
    """Besides the objective. Validation and test metrics come first, and mere counters last."""

    def place(name: str) -> int:
        return 4 if name in COUNTERS else next((place for words, place in _INTEREST if words.search(name)), 2)

    names = dict.fromkeys(name for record in records for name in record.metrics)
    return sorted((name for name in names if not objective or name != objective.metric), key=place)


def make_table(rows: list[SeedGroup], results: Results, names: Sequence[str], *, is_grouped: bool) -> Table:
    """With no `names`, the usual columns. Warnings always get one, and so do runs that did not finish."""
    records = [record for row in rows for record in row.records]
    known = _known_columns(records, results)
    keys = [_key_of(name, known) for name in names] or _usual_keys(records, results, is_grouped=is_grouped)
    keys += ["status"] * any(record.status != "ok" for record in records)
    keys += ["warnings"] * any(record.warnings for record in records)
    columns = [known[key] for key in dict.fromkeys(keys)]
    titles = Counter(column.title for column in columns)
    return Table([one._replace(title=one.key) if titles[one.title] > 1 else one for one in columns], rows, is_grouped)


def _usual_keys(records: Sequence[Record], results: Results, *, is_grouped: bool) -> list[str]:
    params = dict.fromkeys(name for record in records for name in results.shown_params(record.id))
    metrics = [name for name in metric_names(records, results.objective) if name not in COUNTERS][:MOST_METRICS]
    return [
        "name",
        *(f"params.{name}" for name in params if name != "seed" or not is_grouped),
        *(["count"] * (is_grouped and any(map(results.has_seed, records)))),
        *(["objective"] * any(record.objective is not None for record in records)),
        *(f"metrics.{name}" for name in metrics),
    ]


def _known_columns(records: Sequence[Record], results: Results) -> dict[str, Column]:
    objective = results.objective
    params = {record.id: results.shown_params(record.id) | record.params for record in records}
    metrics = {record.id: results.shown_metrics(record) for record in records}

    def item_of(values: dict[str, dict[str, Any]], name: str) -> Callable[[Record], Any]:
        return lambda record: values[record.id].get(name)

    def field(name: str) -> Callable[[Record], Any]:
        return lambda record: getattr(record, name)

    columns = [
        *(Column(name, name, field(name)) for name in ("id", "name", "dir", "parent", "error")),
        Column("status", "status", lambda record: show_status(record.status, record.oom or record.stopped)),
        Column("count", "count", lambda record: int(record.status == "ok")),
        Column("warnings", "warnings", lambda record: ", ".join(dict.fromkeys(one.kind for one in record.warnings))),
        Column("objective", f"{objective.at} {objective.metric}" if objective else "", field("objective"), True, short),
        Column("seconds", "time", field("seconds"), True, show_duration),
        Column("peak_gpu_bytes", "GPU peak", field("peak_gpu_bytes"), True, show_size),
        Column("peak_host_bytes", "RAM peak", field("peak_host_bytes"), True, show_size),
    ]
    for name in dict.fromkeys(name for own in params.values() for name in own):
        columns.append(Column(f"params.{name}", name, item_of(params, name)))
    for name in dict.fromkeys(name for record in records for name in record.metrics | metrics[record.id]):
        columns.append(Column(f"metrics.{name}", name, item_of(metrics, name), True, short))
    return {column.key: column for column in columns}


def _key_of(name: str, known: dict[str, Column]) -> str:
    if name in known:
        return name
    found = [key for key in (f"params.{name}", f"metrics.{name}") if key in known]
    if len(found) > 1:
        raise UsageError(f"--columns: `{name}` is both a param and a metric; write one of {listing(found)}")
    if not found:
        names = {key.partition(".")[2] or key for key in known} | known.keys()
        fields = listing(key for key in known if "." not in key)
        raise UsageError(
            f"--columns: no run has `{name}`{suggest(name, names, f'give a param, a metric, or {fields}')}"
        )
    return found[0]


def _of_setting(column: Column, group: SeedGroup) -> Any:
    values = list(map(column.value, group.finished if column.is_averaged else group.records))
    if column.key == "count":
        return sum(values)
    if column.is_averaged and (not values or any(number(value) is not None for value in values)):
        return spread_of(map(number, values))
    if column.key == "warnings":
        return ", ".join(dict.fromkeys(kind for value in values for kind in value.split(", ") if kind))
    counts = Counter(map(as_text, values))
    if len(counts) == 1:
        return values[0]
    return ", ".join(f"{count} {text}" if column.key == "status" else text for text, count in counts.items())
