"""Collects the metrics that one attempt logs.

Several sources, such as `isorun.log`, W&B and printed text, can give the same metric. `names.py` decides whose values
are used.
"""

import hashlib
import itertools
import math
import re
from array import array
from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any

from isorun.model.metrics import (
    COUNTERS,
    FROM_LOG,
    MAX_NAMES,
    NOT_METRICS,
    NOTE,
    OUTER_COUNTERS,
    OVERWRITTEN,
    PRINTED,
    RANK,
    RANKS,
    SOURCE,
    TIME,
    MetricSummary,
    Point,
    Position,
    counters_in,
    number,
)
from isorun.study import names
from isorun.study.names import Origin
from isorun.study.series import Place, Series, gone_back

# Metrics left out of the hash that detects identical runs, since they depend on the clock, the machine or a schedule.
_NOT_A_RESULT = re.compile(
    r"(?i)(^|[^a-z])(dt|eta|ms|s|sec(ond)?s?|min(ute)?s?|hours?|lr|mfu|fps|[kmg]i?b|vram|ram|steps?|epochs?|iters?)([^a-z]|$)"
    r"|time|elapsed|duration|speed|throughput|latency|mem|flo(p|s)|learning.rate|_per_"
)
# Metrics such as accuracy take few distinct values on a small data set, so different trainings often agree on them by
# chance.
_COARSE = re.compile(r"(?i)acc|f1|precision|recall|err|rate|auc|top|match|(^|[^a-z])(em|iou|wer|cer)([^a-z]|$)")
_ENOUGH_VALUES = 3
_ENOUGH_COARSE_VALUES = 5
_ENOUGH_DIGITS = 6


def rank_of(point: Point) -> int | None:
    """Returns the rank of the distributed process that logged a point, or None if the point has none."""
    rank = point.get(RANK)
    return rank if type(rank) is int else None


class AttemptMetrics:
    """The metrics of one attempt, built up from the lines of its metrics file."""

    def __init__(self, curves: Collection[str] = (), params: Container[str] = ()) -> None:
        """Keeps every value of the metrics in `curves`, and the last, lowest and highest of the rest.

        A metric named like one of `params`, such as a logged `dropout`, is left out of the hash that detects identical
        runs.
        """
        self.notes: list[str] = []
        self._curves = curves
        self._params = params
        # The key is the logging method, such as W&B, and the rank of the distributed process.
        self._streams: dict[tuple[str, int | None], _Stream] = {}
        self._series: dict[Origin, Series] = {}
        self._rows = 0
        self._ranks = 1

    def add(self, point: Point) -> None:
        """Takes the next line of the attempt's metrics file, and updates each metric that it holds."""
        row = self._rows
        self._rows += 1
        if isinstance(note := point.get(NOTE), str) and note not in self.notes:
            self.notes.append(note)
        if type(ranks := point.get(RANKS)) is int:
            self._ranks = max(self._ranks, ranks)
        source = names.source_of(point)
        rank = rank_of(point)
        stream = self._streams.get((source, rank)) or self._streams.setdefault((source, rank), _Stream())
        if counters := counters_in(point):
            stream.move_to(counters)
        is_overwritten = point.get(SOURCE) == OVERWRITTEN
        for tag, value in point.items():
            if tag in NOT_METRICS or not (tally := stream.tallies.get(tag) or self._new_tally(stream, source, tag)):
                continue
            tally.add(value, is_overwritten=is_overwritten)
            if tally.series is not None and not is_overwritten:
                printers = self._ranks if source in (FROM_LOG, PRINTED) else 1
                tally.series.add(value, Place(row, stream.position, stream.laps, counters, rank, printers))

    def series_of(self, name: str) -> list[Series]:
        """Returns the series that is a metric's curve, followed by any series of final results.

        A final result, such as a value that the function returned, comes from a way of logging that is preferred to the
        curve's. The list is empty if no values of the metric were kept.
        """
        tags: dict[str, list[str]] = {}
        for origin in self._series:
            tags.setdefault(origin.source, []).append(origin.tag)
        origins = names.origins_by_name(tags, [name]).get(name, [])
        owner = names.origin_of_curve({origin: len(self._series[origin]) for origin in origins})
        if not owner:
            return []
        finals = [self._series[origin] for origin in reversed(origins[: origins.index(owner)])]
        return [self._series[owner], *filter(None, finals)]

    def origin_of(self, series: Series) -> Origin:
        """Returns where a series came from: the way of logging, such as W&B, and the name used there."""
        return next(origin for origin, known in self._series.items() if known is series)

    def origins(self) -> dict[str, list[Origin]]:
        """Returns, for each metric, the origins whose values are used, the preferred first.

        An origin is a way of logging, such as W&B, with the name used there. The first origin gives the metric's last
        value, and the last origin gives its curve; they differ if, say, a function returns a metric that it also logs
        each epoch.
        """
        found = {}
        for name, origins in self._all_origins().items():
            owner = names.origin_of_curve({origin: self._tally(origin).count for origin in origins})
            found[name] = origins[: origins.index(owner) + 1] if owner else origins[:1]
        return found

    def counted_points(self, points: Iterable[Point]) -> Iterator[Point]:
        """Yields the points with duplicates removed, and each metric under the name that results show.

        A metric that was logged in several ways is kept only from those that `origins` selects. Of isorun's own keys,
        only `TIME` stays.
        """
        names_of = {origin: name for name, origins in self.origins().items() for origin in origins}
        previous: Point = {}
        for point in points:
            source = names.source_of(point)
            values = {}
            for tag, value in point.items():
                if name := names_of.get(Origin(source, tag)):
                    values[name] = value
                # Keep counters however they were logged. Also keep metrics that are not tracked because the limit of
                # `MAX_NAMES` metrics was reached.
                elif tag in COUNTERS or (tag not in NOT_METRICS and not self._has_tally(source, tag)):
                    values[tag] = value
            has_lost_its_metrics = values.keys() <= {*COUNTERS} and point.keys() - NOT_METRICS - {*COUNTERS}
            # As when each distributed process prints the same line.
            is_copy = values == previous and bool(counters_in(values))
            if values and not has_lost_its_metrics and not is_copy:
                previous = values
                yield values | {TIME: point.get(TIME)}

    def varying(self) -> set[str]:
        """Returns the metrics that have taken more than one value."""
        return {name for name, origins in self.origins().items() if self._tally(origins[-1]).varies}

    def names_from(self, source: str) -> set[str]:
        """Returns the names of the metrics that came from one way of logging, such as W&B."""
        return {
            tag for (its_source, _), stream in self._streams.items() if its_source == source for tag in stream.tallies
        }

    @property
    def has_values(self) -> bool:
        return any(stream.tallies for stream in self._streams.values())

    @property
    def cyclic(self) -> set[str]:
        """Returns the counters that went back within this attempt, and so do not measure its progress.

        An example is a `step` that resets each epoch, when `epoch` is not logged.
        """
        return {name for stream in self._streams.values() for name in stream.cyclic}

    def first_position(self) -> Position:
        """Returns the first value of each counter, such as `epoch` and `step`.

        If a counter was logged in several ways, the one that `names.precedence` prefers is used.
        """
        first: Position = {}
        for stream in reversed(self._streams_in_order()):
            first |= stream.first_position
        return first

    def rounds(self, counter: str) -> "array[float]":
        """Returns the values that the counter `fold` or `epoch` has taken, in order.

        If it was logged in several ways, the one that `names.precedence` prefers is used.
        """
        found = (stream.rounds[counter] for stream in self._streams_in_order() if counter in stream.rounds)
        return next(found, array("d"))

    def latest(self, most: int) -> dict[str, Any]:
        """Returns the latest value of each metric, for at most `most` metrics."""
        first_few = itertools.islice(self._all_origins(most).items(), most)
        return {name: self._tally(origins[0]).last for name, origins in first_few}

    def trend(self, name: str, most: int) -> list[float]:
        """Returns up to `most` evenly spaced values of a metric's curve, from its first to its last.

        Values that are not finite are left out.
        """
        series = next(iter(self.series_of(name)), Series())
        places = sorted({round(step * (len(series) - 1) / (most - 1)) for step in range(most)}) if series else []
        return [series.values[at] for at in places if series.is_number(at) and math.isfinite(series.values[at])]

    def summary(self) -> MetricSummary:
        """Returns each metric's last, lowest and highest value, for the journal."""
        summary = MetricSummary(notes=list(self.notes))
        results = {}
        for name, origins in self.origins().items():
            if len(summary.last) >= MAX_NAMES and name not in COUNTERS and name not in self._curves:
                continue
            tallies = list(map(self._tally, origins))
            summary.last[name] = tallies[0].last
            if numbers := [tally for tally in tallies if tally.low is not None]:
                summary.low[name] = min((tally.low for tally in numbers), key=float)
                summary.high[name] = max((tally.high for tally in numbers), key=float)
            if (fingerprint := tallies[-1].fingerprint) and fingerprint.hash:
                results[name] = fingerprint
        if any(fingerprint.is_distinctive for fingerprint in results.values()):
            hashed = str([(name, results[name].hash) for name in sorted(results)])
            summary.digest = hashlib.sha256(hashed.encode(errors="replace")).hexdigest()[:12]
        return summary

    def _all_origins(self, most_per_source: int | None = None) -> dict[str, list[Origin]]:
        """Returns, for each metric, the ways in which it was logged, the preferred first.

        `most_per_source` limits how many metrics are taken from each way of logging in each process.
        """
        tags: dict[str, dict[str, None]] = {}
        for (source, _), stream in self._streams.items():
            tags.setdefault(source, {}).update(dict.fromkeys(itertools.islice(stream.tallies, most_per_source)))
        origins = names.origins_by_name(tags, self._curves)
        # Ignore the counters, such as `step`, of a tracker such as W&B if all its other metrics are taken from a
        # preferred way of logging.
        useful = {names.OWN, names.RETURNED, FROM_LOG}
        useful.update(found[0].source for name, found in origins.items() if name not in COUNTERS)
        for name in origins.keys() & COUNTERS:
            origins[name] = [origin for origin in origins[name] if origin.source in useful]
        return {name: found for name, found in origins.items() if found}

    def _has_tally(self, source: str, tag: str) -> bool:
        """Returns whether the last, lowest and highest value of this metric are being kept."""
        return any(its_source == source and tag in stream.tallies for (its_source, _), stream in self._streams.items())

    def _tally(self, origin: Origin) -> "_Tally":
        """Returns the running statistics of one metric: its count and its last, lowest and highest value.

        If several distributed processes logged it, those of the lowest rank are returned.
        """
        ranks = [
            rank
            for (source, rank), stream in self._streams.items()
            if source == origin.source and origin.tag in stream.tallies
        ]
        return self._streams[origin.source, min(ranks, key=lambda rank: rank or 0)].tallies[origin.tag]

    def _streams_in_order(self) -> list["_Stream"]:
        keys = sorted(self._streams, key=lambda key: (names.precedence(key[0]), key[1] or 0))
        return [self._streams[key] for key in keys]

    def _new_tally(self, stream: "_Stream", source: str, tag: str) -> "_Tally | None":
        """Creates and returns the running statistics for a metric that is new to `stream`.

        Returns None once the stream has `MAX_NAMES` metrics, unless this one is a counter or its whole curve is wanted.
        """
        is_curve = any(names.may_be_called(name, source, tag) for name in self._curves)
        if len(stream.tallies) >= MAX_NAMES and not is_curve and tag not in COUNTERS:
            return None
        series = self._series.setdefault(Origin(source, tag), Series()) if is_curve else None
        is_result = tag not in self._params and not _NOT_A_RESULT.search(tag)
        fingerprint = _Fingerprint(is_coarse=bool(_COARSE.search(tag))) if is_result else None
        stream.tallies[tag] = _Tally(series, fingerprint)
        return stream.tallies[tag]


class _Stream:
    """The metrics and counters that one process logged in one way, such as through W&B.

    Each rank of a distributed training has its own stream. A stream's points arrive in the order logged, but those of
    different streams can arrive in any order.
    """

    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = {}
        self.position: Position = {}  # never changed in place, so others may keep a reference
        self.first_position: Position = {}
        self.rounds: dict[str, array[float]] = {}
        self.cyclic: set[str] = set()
        self.laps = 0

    def move_to(self, counters: Position) -> None:
        """Updates the stream's counters, such as epoch and step, and notes those that go back."""
        before = self.position
        self.position = before | counters
        if fallen := gone_back(before, self.position):
            self.cyclic.update(fallen)
            self.laps += 1
        if len(self.position) > len(before):
            self.first_position = counters | self.first_position
        for name in OUTER_COUNTERS:
            if name in counters and counters[name] != before.get(name):
                self.rounds.setdefault(name, array("d")).append(counters[name])


class _Tally:
    """The running statistics of one metric: its count and its last, lowest and highest value.

    Every value is also kept, in `series`, if the metric's whole curve is wanted.
    """

    __slots__ = ("_highest", "_lowest", "count", "fingerprint", "high", "last", "low", "series", "varies")

    def __init__(self, series: Series | None, fingerprint: "_Fingerprint | None") -> None:
        self.series = series
        self.fingerprint = fingerprint
        self.count = 0
        self.varies = False
        self.last: Any = None
        self.low: Any = None
        self.high: Any = None
        self._lowest = math.inf
        self._highest = -math.inf

    def add(self, value: Any, *, is_overwritten: bool) -> None:
        """Takes a metric's next value, and updates its last, lowest and highest."""
        self.varies = self.varies or (self.last is not None and value != self.last)
        self.last = value
        if is_overwritten:
            # Skip a value that a progress bar drew over: it is a running mean, so it must not become the best.
            return
        self.count += 1
        if (amount := number(value)) is None:
            return
        if amount <= self._lowest:
            self._lowest = amount
            self.low = value
        if amount >= self._highest:
            self._highest = amount
            self.high = value
        if self.fingerprint and type(value) is float:
            self.fingerprint.add(value)


class _Fingerprint:
    """A hash of one metric's values, used to detect runs that logged identical results.

    `is_distinctive` is set once another training is unlikely to give the same values by chance.
    """

    def __init__(self, *, is_coarse: bool) -> None:
        self.hash = 0
        self.is_distinctive = False
        self._is_coarse = is_coarse
        self._seen: set[float] = set()

    def add(self, value: float) -> None:
        """Adds a value to the hash, and notes once the values are too varied to equal another run's by chance."""
        self.hash = hash((self.hash, value))  # the hash of numbers, unlike that of text, is the same in every process
        if not self.is_distinctive and not value.is_integer():
            self._seen.add(value)
            is_precise = not self._is_coarse and value != float(f"{value:.{_ENOUGH_DIGITS - 1}g}")
            enough = _ENOUGH_COARSE_VALUES if self._is_coarse else _ENOUGH_VALUES
            self.is_distinctive = is_precise or len(self._seen) >= enough
