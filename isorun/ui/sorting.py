"""`results --sort`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from isorun.config.problems import suggest
from isorun.model.errors import UsageError
from isorun.model.metrics import number
from isorun.model.params import as_text
from isorun.store.records import Record
from isorun.store.seeds import SeedGroup, spread_of

Row = TypeVar("Row")
_FIELDS = ("id", "name", "status", "objective", "seconds", "peak_gpu_bytes", "peak_host_bytes")


class SortKey(NamedTuple):
    """What `--sort` sorts by, and in which direction."""

    value_of: Callable[[Record], Any]
    highest_first: bool


def sort_key(records: Sequence[Record], key: str, metrics_of: Callable[[Record], dict[str, Any]]) -> SortKey:
    """Parses `--sort`: a field, a metric or a param, after an optional `-`."""
    name = key.removeprefix("-")
    highest_first = key.startswith("-")
    metrics = {metric for record in records for metric in record.metrics}
    params = {param for record in records for param in record.params}
    if name in _FIELDS:
        return SortKey(lambda record: getattr(record, name), highest_first)
    if (metric := name.removeprefix("metrics.")) in metrics:
        return SortKey(lambda record: metrics_of(record).get(metric), highest_first)
    if (param := name.removeprefix("params.")) in params:
        return SortKey(lambda record: record.params.get(param), highest_first)
    hint = suggest(name, [*_FIELDS, *metrics, *params], f"give a metric, a param, or one of {', '.join(_FIELDS)}")
    raise UsageError(f"--sort: no run has `{name}`{hint}")


def sort_records(records: Sequence[Record], key: SortKey) -> list[Record]:
    return _sorted(records, key.value_of, reverse=key.highest_first)


def sort_groups(groups: Sequence[SeedGroup], key: SortKey) -> list[SeedGroup]:
    """Sorts settings by a key, using the mean over their finished runs for a number."""

    def of_group(group: SeedGroup) -> Any:
        spread = spread_of(number(key.value_of(record)) for record in group.finished)
        return spread.mean if spread else key.value_of(group.records[0])

    return _sorted(groups, of_group, reverse=key.highest_first)


def _sorted(rows: Sequence[Row], value_of: Callable[[Row], Any], *, reverse: bool) -> list[Row]:
    """Sorts rows by a value. Missing values and NaN go last."""

    def is_known(row: Row) -> bool:
        value = value_of(row)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    def order(row: Row) -> tuple[bool, Any]:
        value = value_of(row)
        return (False, value) if isinstance(value, int | float) else (True, as_text(value))

    return sorted(filter(is_known, rows), key=order, reverse=reverse) + [row for row in rows if not is_known(row)]
