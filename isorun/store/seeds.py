"""Groups runs that differ only in their seed, and gives each group's rank, mean and deviation."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from isorun.model.history import RunHistory
from isorun.model.metrics import mean_of, number
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.study.ranking import RankedSetting


class MeanAndDeviation(NamedTuple):
    """A value's mean and standard deviation over seeds, with how many seeds had it and lacked it."""

    mean: float
    deviation: float | None  # the sample standard deviation; None for a single value
    averaged: int
    lacking: int  # how many finished runs logged no such number


class SeedGroup(NamedTuple):
    """The runs of one setting, one for each seed, that used the same code and effective batch size."""

    records: list[Record]
    all_seeds: Sequence[Record] = ()  # `records`, and the setting's runs with other code or another effective batch
    rank: int | None = None
    setting: RankedSetting | None = None

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "ok"]

    @property
    def objective(self) -> MeanAndDeviation | None:
        """Returns the objective's mean and deviation over the finished seeds."""
        return spread_of(record.objective for record in self.finished)

    def metric(self, name: str, results: Results) -> MeanAndDeviation | None:
        """Returns a metric's mean and deviation over the finished seeds."""
        return spread_of(number(results.shown_metrics(record).get(name)) for record in self.finished)


def by_seed(records: Sequence[Record], results: Results) -> list[SeedGroup]:
    """Returns a group for each setting, the best first."""
    by_id = {record.id: record for record in records}

    def records_of(runs: Iterable[RunHistory]) -> list[Record]:
        return [by_id[run.plan.id] for run in runs]

    rows = results.ranking.of_settings(results.in_file_order(by_id))
    return [SeedGroup(records_of(row.runs), records_of(row.all_seeds), row.rank, row) for row in rows]


def spread_of(values: Iterable[float | None]) -> MeanAndDeviation | None:
    """Returns the mean and standard deviation of the values that are not None, or None if there are none."""
    given = list(values)
    if not (known := [value for value in given if value is not None]):
        return None
    has_spread = len(known) > 1 and all(map(math.isfinite, known))
    deviation = statistics.stdev(known) if has_spread else None
    return MeanAndDeviation(mean_of(known), deviation, len(known), len(given) - len(known))
