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
    averaged: int
    lacking: int  # finished runs that logged no such number


class SeedGroup(NamedTuple):
    """The seeds of one setting that ran under the same conditions."""

    records: list[Record]
    ranked_by: Objective | None
    all_seeds: Sequence[Record] = ()  # of its setting

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]

    @property
    def objective(self) -> MeanAndDeviation | None:
        return spread_of(record.objective for record in self.finished)

    def metric(self, name: str) -> MeanAndDeviation | None:
        return spread_of(number(shown_metrics(record, self.ranked_by).get(name)) for record in self.finished)


def by_seed(records: Sequence[Record], results: Results) -> list[SeedGroup]:
    """The best mean first. One that lacks a seed which has ended comes later, since it may have lost the worst."""
    settings: dict[Hashable, list[Record]] = {}
    groups: dict[Hashable, SeedGroup] = {}
    for record in records:
        seeds = settings.setdefault(setting := results.setting_of(record), [])
        seeds.append(record)
        key = setting, results.conditions_of(record)
        groups.setdefault(key, SeedGroup([], results.objective, seeds)).records.append(record)
    sign = results.objective.sign if results.objective else 1

    def rank(group: SeedGroup) -> tuple[int, float]:
        if (spread := group.objective) is None or math.isnan(spread.mean):
            return 2, 0
        ended = sum(record.status in ("ok", "pruned", "failed", "oom", "timeout") for record in group.all_seeds)
        return spread.averaged < ended or any(map(has_diverged, group.finished)), sign * spread.mean

    return sorted(groups.values(), key=rank)


def spread_of(values: Iterable[float | None]) -> MeanAndDeviation | None:
    given = list(values)
    if not (known := [value for value in given if value is not None]):
        return None
    counts = len(known), len(given) - len(known)
    if len(known) == 1 or not all(map(math.isfinite, known)):  # a seed that diverged must show in the mean
        return MeanAndDeviation(sum(known) / len(known), None, *counts)
    return MeanAndDeviation(statistics.fmean(known), statistics.stdev(known), *counts)
