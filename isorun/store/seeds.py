"""Runs that differ only in their seed, taken together."""

import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from isorun.model.metrics import number
from isorun.model.plan import Objective
from isorun.store.records import Record, Results, has_diverged, shown_metrics


class MeanAndDeviation(NamedTuple):
    mean: float
    deviation: float | None  # of the sample; None for a single value


class SeedGroup(NamedTuple):
    records: list[Record]
    ranked_by: Objective | None

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]

    @property
    def objective(self) -> MeanAndDeviation | None:
        return spread_of(record.objective for record in self.finished)

    def metric(self, name: str) -> MeanAndDeviation | None:
        return spread_of(number(shown_metrics(record, self.ranked_by).get(name)) for record in self.finished)


def by_seed(records: Sequence[Record], results: Results) -> list[SeedGroup]:
    """The best mean first. A group with a seed that ended badly or early comes later: its mean flatters it."""
    groups: dict[Hashable, SeedGroup] = {}
    for record in records:
        groups.setdefault(results.setting_of(record), SeedGroup([], results.objective)).records.append(record)
    sign = results.objective.sign if results.objective else 1

    def rank(group: SeedGroup) -> tuple[int, float]:
        if (spread := group.objective) is None or math.isnan(spread.mean):
            return 2, 0
        has_lost_seeds = any(record.status in ("pruned", "failed", "oom", "timeout") for record in group.records)
        return has_lost_seeds or any(map(has_diverged, group.finished)), sign * spread.mean

    return sorted(groups.values(), key=rank)


def spread_of(values: Iterable[float | None]) -> MeanAndDeviation | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    if len(known) == 1 or not all(map(math.isfinite, known)):  # a seed that diverged must show in the mean
        return MeanAndDeviation(sum(known) / len(known), None)
    return MeanAndDeviation(statistics.fmean(known), statistics.stdev(known))
