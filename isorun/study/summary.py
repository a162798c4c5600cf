"""Reduces a run's curve to the summary that the journal keeps, and that all rankings go by."""

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any

from msgspec import structs

from isorun.model.metrics import FROM_LOG, CurveSummary, MetricsFile, Point, mean_of, number, strict
from isorun.model.plan import Objective
from isorun.study.attempt_metrics import AttemptMetrics
from isorun.study.best_point import find_best_point
from isorun.study.best_so_far import BestSoFar
from isorun.study.curve import Curve, Value
from isorun.study.window import MovingMean

ReadPoints = Callable[[str], Iterable[Point]]  # reads the points of a metrics file, given its path


class RunMetrics:
    """The metrics of a run's attempts. Those of the last one may still grow."""

    def __init__(self, objective: Objective | None, read: ReadPoints, more_curves: Collection[str] = ()) -> None:
        self.attempts: list[AttemptMetrics] = []
        self._files: list[MetricsFile] = []
        self._objective = objective
        self._read = read
        self._curves = {*more_curves, objective.metric} if objective else more_curves

    def begin_attempt(self, file: MetricsFile, params: Container[str] = ()) -> AttemptMetrics:
        """Starts and returns empty metrics for the next attempt. The caller adds points as they come."""
        self._files.append(file)
        self.attempts.append(AttemptMetrics(self._curves, params))
        return self.attempts[-1]

    def read_attempt(self, file: MetricsFile, params: Container[str] = ()) -> AttemptMetrics:
        """Reads the next attempt's metrics from its file, and returns them.

        They stay empty if the file is marked as discarded.
        """
        attempt = self.begin_attempt(file, params)
        if not file.is_discarded:
            for point in self._read(file.path):
                attempt.add(point)
        return attempt

    def mark_as_run_to_end(self) -> None:
        """Records that the last attempt finished, so it was not cut off between two metrics of a step."""
        self._files[-1] = structs.replace(self._files[-1], ran_to_end=True)

    def matched_by_patterns(self) -> set[str]:
        """Returns the names of the metrics that a `metrics` pattern has found in the log.

        Attempts that ran older code than the run's last attempt are left out.
        """
        counted = (attempt for at, attempt in enumerate(self.attempts) if at not in self._attempts_with_old_code)
        return {name for attempt in counted for name in attempt.names_from(FROM_LOG)}

    @property
    def _attempts_with_old_code(self) -> list[int]:
        """Returns the indexes of the attempts that ran older code than the run's last attempt."""
        return [at for at, file in enumerate(self._files) if not file.ran_final_code]

    def curve(self, name: str | None) -> Curve:
        """Returns a metric's curve over all the attempts that have been read."""
        return Curve(self.attempts, self._files, name)

    def summary(self) -> CurveSummary:
        """Returns the summary of the objective's curve that the journal keeps.

        It has the mean, each improvement, and all metrics' values at the point where the objective was best.
        """
        objective = self._objective
        curve = self.curve(objective.metric if objective else None)
        known = CurveSummary(
            metric=objective.metric if objective else None,
            goal=objective.goal if objective else None,
            window=objective.window if objective else 1,
            attempts=len(self._files),
            other_code=self._attempts_with_old_code,
            first_attempt=curve.first_attempt,
        )
        if not objective:
            return known
        so_far = BestSoFar(objective.sign)
        best = None
        best_value = math.nan
        counted = _counted_values(curve, objective.window)
        last = None
        for reported, last in counted:
            # Skip reports before the window is full, or early stopping would judge the run by a mean over too few
            # values.
            if reported.report >= objective.window or objective.window == 1:
                so_far.add(reported.report, last)
            if not math.isnan(last) and (not best or objective.sign * (last - best_value) < 0):
                best = reported
                best_value = last
        values, elsewhere = self._metrics_at_best(best, curve, objective.metric) if best else (None, [])
        if values and objective.window > 1:
            values[objective.metric] = strict(best_value)
        return structs.replace(
            known,
            count=curve.count,
            best=values,
            elsewhere=elsewhere,
            mean=strict(_mean(curve, objective.window)),
            last=strict(last) if objective.window > 1 else None,
            improvements=so_far.improvements,
            non_numbers=self._count_non_numbers(curve),
            may_repeat=curve.may_repeat,
        )

    def _metrics_at_best(self, best: Value, curve: Curve, metric: str) -> tuple[dict[str, Any], list[str]]:
        """Returns all metrics' values at the objective's best point, and the names of those left out.

        A metric is left out if it changes during the run and has no value at that point.
        """
        at = best.piece.attempt
        file = self._files[at]
        read = functools.partial(self._read, file.path)
        values, elsewhere = find_best_point(read, self.attempts[at], best, ran_to_end=file.ran_to_end)
        if number(values.get(metric)) != best.value:  # the file has been rewritten since it was first read
            values = {metric: strict(best.value)}
            elsewhere = self.attempts[at].varying()
        for other in range(curve.first_attempt, len(self.attempts)):
            if other != at:
                elsewhere |= self.attempts[other].varying()
        return values, sorted(elsewhere - values.keys())

    def _count_non_numbers(self, curve: Curve) -> int:
        """Returns how many of a curve's logged values are not numbers.

        Attempts that ran older code than the run's last attempt are left out.
        """
        other_code = self._attempts_with_old_code
        pieces = (piece for piece in curve.pieces if piece.attempt not in other_code)
        return sum(not piece.series.is_number(at) for piece in pieces for at in range(piece.start, piece.stop))


def _counted_values(curve: Curve, window: int, *, with_finals: bool = True) -> Iterator[tuple[Value, float]]:
    """Yields each of a curve's values with the moving mean of the last `window` reports.

    Nothing is yielded until the window is full. If the whole curve is shorter than the window, only the last value is
    yielded, with the curve's mean.
    """
    if window == 1 or not curve.count:
        values = itertools.chain(curve.values(), curve.final_values() if with_finals else ())
        yield from ((reported, reported.value) for reported in values)
        return
    moving = MovingMean(window)
    reported = None
    mean = None
    for reported in curve.values():
        if (mean := moving.add(reported.report, reported.value)) is not None:
            yield reported, mean
    if reported and mean is None:
        yield reported, moving.mean


def _mean(curve: Curve, window: int) -> float | None:
    """Returns the mean of the objective's values.

    If some were logged with a `fold`, only those count: a value without one is taken to be the script's own mean over
    the folds.
    """
    by_fold = array("d")
    others = array("d")
    for reported, value in _counted_values(curve, window, with_finals=False):
        (by_fold if reported.piece.series.has_fold(reported.at) else others).append(value)
    if not (values := by_fold or others):
        return None
    return mean_of(values)
