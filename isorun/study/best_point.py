"""Finds the values that the other metrics had at the epoch or step where the objective was best.

A metric logged with counters, such as `epoch`, is matched by those. Otherwise the order of logging is used. A metric
that cannot be matched for certain is left out.

A report is one value of the objective. A gap is what was logged between two reports: gap 0 comes before the first
report, and gap n after the nth.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from isorun.model.metrics import (
    COUNTERS,
    NOT_METRICS,
    OUTER_COUNTERS,
    OVERWRITTEN,
    SOURCE,
    Point,
    Position,
    counters_in,
)
from isorun.study import names
from isorun.study.attempt_metrics import AttemptMetrics, rank_of
from isorun.study.curve import Value
from isorun.study.names import Origin

_MISSING: Any = object()


class BestPoint(NamedTuple):
    """The other metrics' values at the epoch or step where the objective was best."""

    values: dict[str, Any]
    elsewhere: set[str]  # metrics that have values only at other positions


class _Sightings:
    """Records where one metric was logged, in relation to the objective's reports.

    A gap is what was logged between two reports: gap 0 comes before the first report, and gap n after the nth.
    """

    def __init__(self) -> None:
        self.count = 0
        self.with_reports = False  # whether it was logged in the same point as the objective
        self.same_number = _MISSING  # the metric's nth value, if the objective's best report is its nth
        # The first and last gap in which the metric was logged. Gap n is what comes after the objective's nth report.
        self.first_gap: int | None = None
        self.last_gap: int | None = None
        self.inner_gaps = 0  # how many gaps between two reports it appeared in
        self.varies_in_a_gap = False
        self.last_value = _MISSING
        self.before = _MISSING  # its last value in the gap before the best report
        self.after = _MISSING  # its first value in the gap after the best report
        # The first and the highest value of each counter with which it appeared.
        self.first: Position = {}
        self.furthest: Position = {}
        self.same_position = _MISSING


def find_best_point(
    read: Callable[[], Iterable[Point]], attempt: AttemptMetrics, best: Value, *, ran_to_end: bool
) -> BestPoint:
    """Returns the values that all metrics had at the epoch or step where the objective was best.

    `read` yields the points from which `attempt` was built. If `ran_to_end` is False, the attempt was cut short, so
    metrics that follow its last report may be missing.
    """
    series = best.piece.series
    source = attempt.origin_of(series).source
    point = next(itertools.islice(read(), series.rows[best.at], None), {})
    origins = attempt.origins()
    in_point = {
        name: point[origin.tag]
        for name, found in origins.items()
        for origin in found
        if origin.source == source and origin.tag in point
    }
    if len(in_point) == len(origins):
        return BestPoint(in_point, set())
    finder = _Finder(attempt, best, point, ran_to_end=ran_to_end)
    finder.look_through(read())
    values, elsewhere = finder.result()
    return BestPoint(values | in_point, elsewhere - in_point.keys())


class _Finder:
    """Matches each metric's values to the objective's best report, by counters or by their order."""

    def __init__(self, attempt: AttemptMetrics, best: Value, point: Point, *, ran_to_end: bool) -> None:
        self._keys_of_best = point.keys() | NOT_METRICS
        self._series = best.piece.series
        self._ran_to_end = ran_to_end
        self._objective = attempt.origin_of(self._series)
        self._row, self._report = self._series.rows[best.at], self._series.reports[best.at]
        self._position = self._series.position(best.at)
        self._varying = attempt.varying()
        self._origins = {name: found[-1] for name, found in attempt.origins().items()}
        self._origins |= {name: Origin(self._objective.source, name) for name in self._position}
        self._seen = {origin: _Sightings() for origin in self._origins.values()}

    def look_through(self, points: Iterable[Point]) -> None:
        """Goes through an attempt's points, and notes where each metric appears relative to the objective's reports."""
        # A point that has only counters, such as the line `Epoch 3`, gives the position of the points after it.
        headings: dict[tuple[str, int | None], Position] = {}
        for row, point in enumerate(points):
            source = names.source_of(point)
            if source == self._objective.source and self._objective.tag in point and point.keys() <= self._keys_of_best:
                # This point is another value of the objective, and holds only metrics that the best point already has.
                continue
            counters = counters_in(point)
            stream = source, rank_of(point)
            if len(point.keys() - NOT_METRICS) == len(counters):
                headings[stream] = headings.get(stream, {}) | counters
            if point.get(SOURCE) == OVERWRITTEN:
                continue
            position = headings.get(stream, {}) | counters
            for tag, value in point.items():
                if sightings := self._seen.get(Origin(source, tag)):
                    self._note_value(
                        sightings, value, position, row, point, is_own_stream=source == self._objective.source
                    )

    def _note_value(
        self, seen: _Sightings, value: Any, position: Position, row: int, point: Point, *, is_own_stream: bool
    ) -> None:
        """Notes where one value of a metric was logged, in relation to the best report."""
        seen.count += 1
        if seen.count == self._report:
            seen.same_number = value
        for name, count in position.items():
            seen.first.setdefault(name, count)
            seen.furthest[name] = max(count, seen.furthest.get(name, count))
        shared = position.keys() & self._position.keys()
        if shared and all(position[name] == self._position[name] for name in shared):
            is_nearer = not is_own_stream or row <= self._row or seen.same_position is _MISSING
            seen.same_position = value if is_nearer else seen.same_position
        if not is_own_stream:
            return
        if self._objective.tag in point:
            seen.with_reports = True
        else:
            self._note_gap(seen, value, self._series.reports_before(bisect.bisect_left(self._series.rows, row)))

    def _note_gap(self, seen: _Sightings, value: Any, gap: int) -> None:
        """Notes that a metric had a value between the objective's reports number `gap` and `gap + 1`."""
        if gap == self._report - 1:
            seen.before = value
        elif gap == self._report and seen.after is _MISSING:
            seen.after = value
        if gap == seen.last_gap:
            seen.varies_in_a_gap |= value != seen.last_value
        elif 0 < gap < self._series.count:
            seen.inner_gaps += 1
        if seen.first_gap is None:
            seen.first_gap = gap
        seen.last_gap = gap
        seen.last_value = value

    def result(self) -> BestPoint:
        """Returns each metric's value at the best report. Call it after `look_through`."""
        is_sure = not self._counters_may_follow_reports()
        values = {}
        elsewhere = set()
        for name, origin in self._origins.items():
            seen = self._seen[origin]
            if is_sure and name in self._position:
                value = _int_if_whole(self._position[name])
            elif is_sure and self._can_match_by_counters(seen):
                is_shifted = origin.source != self._objective.source and self._has_counter_off_by_one(seen)
                value = _MISSING if is_shifted else seen.same_position
            elif origin.source == self._objective.source:
                value = self._by_order(seen)
            else:
                value = seen.same_number if seen.count == self._series.count else _MISSING
            if value is not _MISSING:
                values[name] = value
            elif self._belongs_to_other_positions(name, seen):
                elsewhere.add(name)
        return BestPoint(values, elsewhere)

    def _counters_may_follow_reports(self) -> bool:
        """Returns whether the script seems to print each counter after the report that it belongs to.

        An example is `val 0.3` followed by `Epoch 1 done`. Matching by counters would then be off by one.
        """
        reports = self._series.count
        everywhere = (seen for seen in self._seen.values() if self._is_in_every_inner_gap(seen))
        if any((seen.first_gap, seen.last_gap) == (1, reports - 1) for seen in everywhere):
            # The first report was an evaluation before training, which explains why no counter precedes it.
            return False
        lacking = {*COUNTERS} - self._keys_of_best
        counters = (seen for origin, seen in self._seen.items() if origin.tag in lacking)
        return any(self._follows_each_report(seen) and not seen.varies_in_a_gap for seen in counters)

    def _can_match_by_counters(self, seen: _Sightings) -> bool:
        """Returns whether a metric can be matched to the objective's best report by counters such as `step`.

        They must share a counter that counts the same thing for both, and that tells the best report from its
        neighbours.
        """
        shared = seen.furthest.keys() & self._position.keys()
        if not shared or shared & self._series.cyclic:
            return False
        # Do not match by a counter such as `step` if it ends over twice as high for one metric as for the other. It
        # probably counts different things, such as batches and epochs.
        last = self._series.position(len(self._series) - 1)
        for name in shared.difference(OUTER_COUNTERS):
            low, high = sorted([seen.furthest[name], last.get(name, 0)])
            if high > 2 * low + 2:
                return False
        neighbours = (report for report in (self._report - 1, self._report + 1) if 1 <= report <= self._series.count)
        positions = (self._series.position(self._series.index_of_report(report)) for report in neighbours)
        return all(any(position.get(name) != self._position[name] for name in shared) for position in positions)

    def _has_counter_off_by_one(self, seen: _Sightings) -> bool:
        """Returns whether a metric's counter is offset by one from the objective's, at both start and end.

        That happens when a script prints `epoch + 1` with one of them and logs `epoch` with the other.
        """
        first, last = self._series.position(0), self._series.position(len(self._series) - 1)
        shared = seen.first.keys() & first.keys()
        shifts = ((seen.first[name] - first[name], seen.furthest[name] - last[name]) for name in shared)
        return any(shift in ((1, 1), (-1, -1)) for shift in shifts)

    def _by_order(self, seen: _Sightings) -> Any:
        """Returns a metric's value at the best report, judged only by the order of logging, or `_MISSING`.

        That is the value just after the best report if the metric follows every report, or just before it if the metric
        precedes every report.
        """
        reports = self._series.count
        follows_all_but_first = (seen.first_gap, seen.last_gap, seen.inner_gaps) == (2, reports, reports - 2)
        # `follows_all_but_first` allows for an evaluation before training, whose report this metric does not follow.
        if self._follows_each_report(seen) or follows_all_but_first:
            # Give no value if the attempt was cut short. The metric's last value could belong to an unfinished epoch,
            # in which case it really precedes each report, and `after` would be wrong.
            return seen.after if self._ran_to_end else _MISSING
        if (seen.first_gap, seen.last_gap) == (0, reports) and not seen.varies_in_a_gap:
            # Give no value: the metric has one value more than the objective, and it is not known which is the extra
            # one.
            return _MISSING
        if self._could_follow_each_new_best(seen):
            return _MISSING
        return seen.before if self._is_in_every_inner_gap(seen) else _MISSING

    def _could_follow_each_new_best(self, seen: _Sightings) -> bool:
        """Returns whether a metric might be logged only after each new best report, as a test score often is.

        If every report but the last was a new best, such a metric looks just like one that is logged before each report
        but the first. The two explanations give values one epoch apart, so neither is used.
        """
        reports = self._series.count
        if (seen.first_gap, seen.last_gap) != (1, reports - 1) or seen.varies_in_a_gap:
            return False
        if self._report < reports - 1 or (self._report == reports and self._ran_to_end):
            return False  # the metric came after a report that was no new best, or is missing after one that was
        values = [self._series.values[self._series.index_of_report(report)] for report in range(1, self._report + 1)]
        return values in (sorted(values), sorted(values, reverse=True))

    def _is_in_every_inner_gap(self, seen: _Sightings) -> bool:
        """Returns whether a metric was logged between every two consecutive reports of the objective."""
        return seen.inner_gaps == self._series.count - 1

    def _follows_each_report(self, seen: _Sightings) -> bool:
        """Returns whether a metric was logged after every report of the objective, and never before the first."""
        return self._is_in_every_inner_gap(seen) and seen.first_gap == 1 and seen.last_gap == self._series.count

    def _belongs_to_other_positions(self, name: str, seen: _Sightings) -> bool:
        """Returns whether a metric with no value at the best point must be left out of the run's results.

        Showing its last value would mix two epochs in one row. That does not apply to a constant, or to a score logged
        only before or after training.
        """
        if not seen.with_reports and (seen.last_gap == 0 or seen.first_gap == self._series.count):
            return False
        is_single_amid_reports = seen.count == 1 and (seen.with_reports or bool(seen.inner_gaps))
        return name in self._varying or is_single_amid_reports


def _int_if_whole(count: float) -> float:
    return int(count) if count.is_integer() else count
