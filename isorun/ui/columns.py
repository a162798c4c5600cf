"""The columns of a table of runs or of settings, whichever format it is then written in."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from isorun.config.problems import listing, suggest
from isorun.model.errors import UsageError
from isorun.model.metrics import COUNTERS, number
from isorun.model.params import Params, as_text
from isorun.model.plan import Objective
from isorun.model.units import show_duration, show_size
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import MeanAndDeviation, SeedGroup, spread_of
from isorun.ui.numbers import show_apart, show_number
from isorun.ui.text import short, show_status

MAX_METRICS = 3
# A metric whose rank in `_INTEREST` is this or higher gets no column if all rows have the same value.
_UNINTERESTING = 3
# The first pattern that matches a metric's name gives its place among the columns. Lower comes first.
_INTEREST = [
    (re.compile(r"(?i)runtime|second|time|flos|norm|(^|[^a-z])(lr|mfu|tokens)([^a-z]|$)|learning.rate|memory"), 3),
    (re.compile(r"(?i)(^|[^a-z])(val(id(ation)?)?|eval|test|dev)([^a-z]|$)"), 0),
    (re.compile(r"(?i)loss|acc|err|f1|auc|score|reward|perplexity|ppl|bleu"), 1),
]


class Column(NamedTuple):
    """One column of a results table: its title, and how to get and show its value for a run."""

    key: str  # the column's name in JSON and CSV
    title: str
    value: Callable[[Record], Any]
    is_averaged: bool = False  # whether it shows the mean over a setting's finished runs
    show: Callable[[Any], str] = as_text
    of_row: Callable[[SeedGroup], Any] | None = None  # computes the cell from a whole row, in place of `value`


class Grid(NamedTuple):
    """A table as text, ready for a terminal, Markdown or LaTeX."""

    titles: list[str]
    rows: list[list[str]]
    number_columns: list[int]


class Table(NamedTuple):
    """A results table, which the terminal, the exports and the report all show."""

    columns: list[Column]
    rows: list[SeedGroup]  # each row is a single run, unless the table is grouped
    is_grouped: bool
    # Whether a setting with no finished run shows the values of its runs that were stopped early.
    shows_pruned: bool = False

    def values(self, row: SeedGroup) -> list[Any]:
        return [self.value(column, row) for column in self.columns]

    def value(self, column: Column, row: SeedGroup) -> Any:
        """Returns the value of one cell."""
        if column.of_row:
            return column.of_row(row)
        return _cell_over_seeds(column, row, self.shows_pruned) if self.is_grouped else column.value(row.records[0])

    def grid(self) -> Grid:
        """Returns the table with each cell as text."""
        by_column = [[self.value(column, row) for row in self.rows] for column in self.columns]
        cells = [_show_column(column, values) for column, values in zip(self.columns, by_column, strict=True)]
        has_text = (any(isinstance(value, str | list | dict) for value in values) for values in by_column)
        numbers = [at for at, is_text in enumerate(has_text) if not is_text]
        return Grid([column.title for column in self.columns], list(map(list, zip(*cells, strict=True))), numbers)


def _show_column(column: Column, values: list[Any]) -> list[str]:
    """Returns a column's values as text."""
    if column.key == "objective":
        return show_apart(values)
    if column.show is short:
        return list(map(show_number, values))
    return [_show_in_unit(value, column.show) for value in values]


def _show_in_unit(value: Any, show: Callable[[Any], str]) -> str:
    """Returns a value, or a mean with its deviation, as text with a unit such as seconds."""
    if not isinstance(value, MeanAndDeviation):
        return "" if value is None else show(value)
    deviation = "" if value.deviation is None else f" ± {show(value.deviation)}"
    return show(value.mean) + deviation + (f" (n={value.averaged})" if value.lacking else "")


def metric_names(records: Iterable[Record], objective: Objective | None) -> list[str]:
    """Returns the names of the records' metrics, other than the objective, in the order of their columns.

    Validation and test metrics come first, and counters last.
    """
    names = dict.fromkeys(name for record in records for name in record.metrics)
    return sorted((name for name in names if not objective or name != objective.metric), key=_column_order_of)


def telling_metrics(records: Sequence[Record], results: Results) -> list[str]:
    """Returns the names from `metric_names` that are worth a column.

    It leaves out a metric that only repeats a param, and a counter, timing or the like that is the same in every row.
    """
    shown = [results.shown_metrics(record) for record in records]

    def says_nothing(name: str) -> bool:
        pairs = [(metrics.get(name), record.used.get(name)) for metrics, record in zip(shown, records, strict=True)]
        is_constant = len(records) > 1 and all(value in (None, pairs[0][0]) for value, _ in pairs)
        is_param = all(value in (None, param) for value, param in pairs)
        return is_param or (is_constant and _column_order_of(name) >= _UNINTERESTING)

    return [name for name in metric_names(records, results.objective) if not says_nothing(name)]


def _column_order_of(name: str) -> int:
    """Returns a metric's sort key among the columns: 0 for validation and test metrics, 4 for counters."""
    return 4 if name in COUNTERS else next((place for words, place in _INTEREST if words.search(name)), 2)


def make_table(rows: list[SeedGroup], results: Results, names: Sequence[str], *, is_grouped: bool) -> Table:
    """Builds a table with the columns in `names`, or with the default ones if that is empty.

    A status column is added if any run is not `ok`, and a warnings column if any run has a warning.
    """
    records = [record for row in rows for record in row.records]
    known = known_columns(records, results)
    keys = [_key_of(name, known) for name in names] or _usual_keys(records, results, is_grouped=is_grouped)
    if any(record.status != "ok" for record in records):
        keys.append("status")
    if any(record.warnings for record in records):
        keys.append("warnings")
    columns = [known[key] for key in dict.fromkeys(keys)]
    titles = Counter(column.title for column in columns)
    return Table(
        [column._replace(title=column.key) if titles[column.title] > 1 else column for column in columns],
        rows,
        is_grouped,
    )


def _usual_keys(records: Sequence[Record], results: Results, *, is_grouped: bool) -> list[str]:
    """Returns the columns that a table has unless the user chooses others."""
    params = dict.fromkeys(name for record in records for name in results.shown_params(record.id))
    metrics = [name for name in telling_metrics(records, results) if name not in COUNTERS][:MAX_METRICS]
    return [
        "name",
        *(f"params.{name}" for name in params if name != "seed" or not is_grouped),
        *(["count"] if is_grouped and any(map(results.has_seed, records)) else []),
        *(["objective"] if any(record.objective is not None for record in records) else []),
        *(
            ["objective_when_chosen"]
            if any(results.objective_when_chosen(record.id) is not None for record in records)
            else []
        ),
        *(f"metrics.{name}" for name in metrics),
    ]


def known_columns(records: Sequence[Record], results: Results) -> dict[str, Column]:
    """Returns every column that a table of these records can have, by its key."""
    objective = results.objective
    params = {record.id: with_dotted_names(results.shown_params(record.id) | record.params) for record in records}
    metrics = {record.id: results.shown_metrics(record) for record in records}

    def item_of(values: dict[str, dict[str, Any]], name: str) -> Callable[[Record], Any]:
        return lambda record: values[record.id].get(name)

    def field(name: str) -> Callable[[Record], Any]:
        return lambda record: getattr(record, name)

    columns = [
        *(Column(name, name, field(name)) for name in ("id", "name", "dir", "parent", "error")),
        Column("status", "status", lambda record: show_status(record.status, record.oom or record.stopped)),
        Column("count", "count", lambda record: int(record.status == "ok")),
        Column(
            "warnings", "warnings", lambda record: ", ".join(dict.fromkeys(warning.kind for warning in record.warnings))
        ),
        Column("objective", f"{objective.at} {objective.metric}" if objective else "", field("objective"), True, short),
        Column(
            "objective_when_chosen", "when chosen", lambda record: results.objective_when_chosen(record.id), show=short
        ),
        Column("seconds", "time", field("seconds"), True, show_duration),
        Column("peak_gpu_bytes", "GPU peak", field("peak_gpu_bytes"), True, show_size),
        Column("peak_host_bytes", "RAM peak", field("peak_host_bytes"), True, show_size),
    ]
    for name in dict.fromkeys(name for own in params.values() for name in own):
        columns.append(Column(f"params.{name}", name, item_of(params, name)))
    for name in dict.fromkeys(name for record in records for name in record.metrics | metrics[record.id]):
        columns.append(Column(f"metrics.{name}", name, item_of(metrics, name), True, short))
    return {column.key: column for column in columns}


def with_dotted_names(params: Params) -> Params:
    """Returns the params plus a dotted name for each nested one: {model: {name: x}} adds `model.name`."""
    found = dict(params)
    for name, value in params.items():
        if isinstance(value, dict):
            for inner, item in with_dotted_names(value).items():
                found.setdefault(f"{name}.{inner}", item)
    return found


def _key_of(name: str, known: dict[str, Column]) -> str:
    """Returns the column that a name in `--columns` means, such as `params.lr` for `lr`."""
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


def _cell_over_seeds(column: Column, group: SeedGroup, shows_pruned: bool) -> Any:
    """Returns one cell of a setting's row, by combining the values of its seeds.

    An averaged column gives the mean and deviation over the finished runs. With `shows_pruned`, runs that were stopped
    early stand in if none has finished. Other columns give a count or list the distinct values.
    """
    averaged = group.finished or [record for record in group.records if shows_pruned and record.status == "pruned"]
    values = list(map(column.value, averaged if column.is_averaged else group.records))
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
