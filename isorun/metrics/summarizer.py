"""Reduces an attempt's points to the summary that the journal keeps."""

import contextlib
import hashlib
import math
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from isorun.metrics.tracked_names import TrackedNames
from isorun.model.metrics import (
    COUNTERS,
    MAX_NAMES,
    NOTE,
    OVERWRITTEN,
    SOURCE,
    TIME,
    Counts,
    Curve,
    MetricSummary,
    ObjectiveSummary,
    counts_in,
    is_at_or_after,
    number,
    parse_point,
    strict,
)
from isorun.model.plan import Objective

# These say nothing of whether two runs trained alike: they follow the clock, the machine or a schedule.
_NOT_A_RESULT = re.compile(
    r"(?i)(^|[^a-z])(dt|eta|ms|s|sec(ond)?s?|min(ute)?s?|hours?|lr|mfu|fps|[kmg]i?b|vram|ram|steps?|epochs?|iters?)([^a-z]|$)"
    r"|time|elapsed|duration|speed|throughput|latency|mem|flo(p|s)|learning.rate|_per_"
)
# Shares of a small data set take few values, so different trainings often agree on them.
_COARSE = re.compile(r"(?i)acc|f1|precision|recall|err|rate|auc|top|match|(^|[^a-z])(em|iou|wer|cer)([^a-z]|$)")
_ENOUGH_VALUES, _ENOUGH_COARSE_VALUES, _ENOUGH_DIGITS = 3, 5, 6


class Summarizer:
    def __init__(
        self,
        objective: Objective | None = None,
        params: Container[str] = (),
        on_report: Callable[[float | str], None] | None = None,
    ) -> None:
        """`on_report` gets each value of the objective."""
        self._summary = MetricSummary()
        self._best = _BestPoint(objective, on_report) if objective else None
        self._always_kept = {*COUNTERS, objective.metric if objective else ""}
        self._params, self._trackers = params, TrackedNames()
        self._counts: Counts = {}  # the latest
        self._series: dict[str, _Series | None] = {}

    @property
    def names(self) -> Container[str]:
        return self._summary.last

    def add(self, point: dict[str, Any]) -> None:
        point, taken_over = self._trackers.take(point)
        for name in taken_over:
            self._forget(name)
        summary, is_overwritten = self._summary, point.get(SOURCE) == OVERWRITTEN
        if isinstance(note := point.get(NOTE), str) and note not in summary.notes:
            summary.notes.append(note)
        values = {}
        for name, value in point.items():
            if name in summary.last or (name not in (TIME, SOURCE, NOTE) and self._has_room_for(name)):
                values[name] = summary.last[name] = value
        if counts := counts_in(values):
            summary.first_counts, self._counts = counts | summary.first_counts, self._counts | counts
        if is_overwritten:  # a progress bar's running mean is no value that the model ever had
            return
        for name, value in values.items():
            summary.widen(name, value)
            if type(value) is float and (series := self._series_of(name)):
                series.add(value)
        if self._best:
            self._best.add(values, self._counts)

    def finish(self) -> MetricSummary:
        results = sorted((name, series) for name, series in self._series.items() if series)
        if any(series.is_distinctive for _, series in results):
            hashed = str([(name, series.hash) for name, series in results])
            self._summary.digest = hashlib.sha256(hashed.encode(errors="replace")).hexdigest()[:12]
        self._summary.objective = self._best.finish() if self._best else None
        return self._summary

    def _forget(self, name: str) -> None:
        for known in (self._summary.low, self._summary.high, self._summary.first_counts, self._series):
            known.pop(name, None)
        if self._best:
            self._best.forget(name)

    def _has_room_for(self, name: str) -> bool:
        return len(self._summary.last) < MAX_NAMES or name in self._always_kept

    def _series_of(self, name: str) -> "_Series | None":
        if name not in self._series:
            is_result = name not in self._params and not _NOT_A_RESULT.search(name)
            self._series[name] = _Series(is_coarse=bool(_COARSE.search(name))) if is_result else None
        return self._series[name]


def read_points(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        yield from filter(None, map(parse_point, file))


def summarize(
    points: Iterable[dict[str, Any]], objective: Objective | None, params: Container[str] = ()
) -> MetricSummary:
    summarizer = Summarizer(objective, params)
    for point in points:
        summarizer.add(point)
    return summarizer.finish()


def points_before(points: Iterable[dict[str, Any]], metric: str, redone_from: Counts) -> Iterator[dict[str, Any]]:
    """Up to the first value of the metric that a later attempt logged again."""
    counts: Counts = {}
    for point in points:
        counts |= counts_in(point)
        if metric in point and point.get(SOURCE) != OVERWRITTEN and is_at_or_after(counts, redone_from):
            return
        yield point


class _Series:
    """A hash of one metric's values, and whether another training could give the same ones by chance."""

    def __init__(self, *, is_coarse: bool) -> None:
        self.hash, self.is_distinctive = 0, False
        self._is_coarse = is_coarse
        self._seen: set[float] = set()

    def add(self, value: float) -> None:
        self.hash = hash((self.hash, value))  # unlike that of text, the same in every process
        if not self.is_distinctive and not value.is_integer():
            self._seen.add(value)
            is_precise = not self._is_coarse and value != float(f"{value:.{_ENOUGH_DIGITS - 1}g}")
            enough = _ENOUGH_COARSE_VALUES if self._is_coarse else _ENOUGH_VALUES
            self.is_distinctive = is_precise or len(self._seen) >= enough


class _BestPoint:
    """Every metric's value where the objective was best.

    A loop may log one round's metrics in several calls. A metric that first came before the objective keeps the value
    that it had then. One that first came after it takes its next value, as does any that is logged for the same step.
    """

    def __init__(self, objective: Objective, on_report: Callable[[float | str], None] | None) -> None:
        self._objective, self._sign, self._on_report = objective, objective.sign, on_report
        self._curve = Curve(objective.sign)
        self._leading: dict[str, Any] = {}
        self._best: dict[str, Any] | None = None
        self._best_value = math.inf
        self._is_open = False  # the best point's round is not over
        self._first: Any = None
        self._first_at: Counts = {}
        self._last_at: Counts = {}
        self._total, self._averaged, self._has_folds, self._non_numbers = 0.0, 0, False, 0

    def add(self, values: dict[str, Any], counts: Counts) -> None:
        value = number(values.get(self._objective.metric))
        is_first = not self._curve.count
        self._non_numbers += value is None and self._objective.metric in values
        self._leading |= {name: one for name, one in values.items() if is_first or name in self._leading}
        if value is not None:
            if is_first:
                self._first, self._first_at = strict(value), counts
            self._last_at = counts
            self._add_to_mean(value, has_fold="fold" in values)
            self._curve.add(value)
            if self._on_report:
                self._on_report(strict(value))
            self._is_open = self._sign * value < self._best_value
            if self._is_open:
                self._best, self._best_value = self._leading | values, self._sign * value
        elif self._is_open and self._best is not None:
            counters = [name for name in COUNTERS if name in values and name in self._best]
            self._is_open = all(values[name] == self._best[name] for name in counters)
            if self._is_open:
                self._best = self._best | values if counters else values | self._best

    def forget(self, name: str) -> None:
        """A longer curve stays, since early stopping has gone by it: the run may just return its last value."""
        if name == self._objective.metric:
            self._best, self._best_value, self._total, self._averaged = None, math.inf, 0.0, 0
            self._curve = self._curve if self._curve.count > 1 else Curve(self._sign)

    def _add_to_mean(self, value: float, *, has_fold: bool) -> None:
        """After values with a `fold`, one without is a summary, such as what the function returns."""
        self._has_folds |= has_fold
        if has_fold or not self._has_folds:
            self._total, self._averaged = self._total + value, self._averaged + 1

    def finish(self) -> ObjectiveSummary:
        return ObjectiveSummary(
            metric=self._objective.metric,
            goal=self._objective.goal,
            best=self._best,
            first=self._first,
            mean=strict(self._total / self._averaged) if self._averaged else None,
            count=self._curve.count,
            averaged=self._averaged,
            improvements=self._curve.improvements,
            first_at=self._first_at,
            last_at=self._last_at,
            non_numbers=self._non_numbers,
        )
