"""Runs that differ only in their seed, taken together."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from isorun.model.metrics import number
from isorun.model.plan import Objective
from isorun.store.records import Record


class MeanAndDeviation(NamedTuple):
    mean: float
    deviation: float | None  # of the sample; None for a single value


class SeedGroup(NamedTuple):
    records: list[Record]

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]

    @property
    def objective(self) -> MeanAndDeviation | None:
        return _spread(record.objective for record in self.finished)

    def metric(self, name: str) -> MeanAndDeviation | None:
        return _spread(number(record.metrics.get(name)) for record in self.finished)


def by_seed(records: Sequence[Record], objective: Objective | None) -> list[SeedGroup]:
    """The best mean first."""
    groups: dict[str, SeedGroup] = {}
    for record in records:
        others = {name: value for name, value in record.params.items() if name != "seed"}
        key = json.dumps([record.name, others], sort_keys=True) if "seed" in record.params else record.id
        groups.setdefault(key, SeedGroup([])).records.append(record)
    sign = -1 if objective and objective.goal == "max" else 1

    def rank(group: SeedGroup) -> tuple[bool, float]:
        spread = group.objective
        return (False, sign * spread.mean) if spread and not math.isnan(spread.mean) else (True, 0)

    return sorted(groups.values(), key=rank)


def _spread(values: Iterable[float | None]) -> MeanAndDeviation | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    if len(known) == 1 or not all(map(math.isfinite, known)):  # a seed that diverged must show in the mean
        return MeanAndDeviation(sum(known) / len(known), None)
    return MeanAndDeviation(statistics.fmean(known), statistics.stdev(known))
