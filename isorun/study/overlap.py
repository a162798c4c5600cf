"""Finds how much of a curve a later attempt does again, from the positions and values of its own reports."""

import bisect
import math
from typing import NamedTuple

from isorun.model.metrics import COUNTERS, OUTER_COUNTERS, Position
from isorun.study.series import Series, compare

_TELLING_DIGITS = 4  # a value with this many digits is unlikely to come twice by chance
_MAX_BEFORE_TRAINING = 3  # values that an attempt may report before its first counter
_INNER_COUNTERS = {*COUNTERS} - {*OUTER_COUNTERS}


class Piece(NamedTuple):
    """The part of one attempt's series that is in the curve."""

    attempt: int
    series: Series
    start: int
    stop: int

    @property
    def reports(self) -> int:
        return self.series.reports_before(self.stop) - self.series.reports_before(self.start)


def cut_at(pieces: list[Piece], stop: int) -> list[Piece]:
    """Returns the pieces with the last one ending at this index of its series."""
    last = pieces[-1]
    return [*pieces[:-1], last._replace(stop=stop)] if stop > last.start else pieces[:-1]


class Overlap:
    def __init__(self, pieces: list[Piece], series: Series, *, has_other_batch: bool) -> None:
        """Lines up a later attempt's `series` with `pieces`, the curve so far."""
        self._pieces = pieces
        self._series = series
        self._earliest = pieces[0]
        self._latest = pieces[-1]
        self._end = self._latest.series.position(self._latest.stop - 1)
        self.has_positions = bool(self._end)
        # These are the counters that do not tell how far the training has come.
        self.ignored = series.cyclic.union(*(piece.series.cyclic for piece in pieces))
        if has_other_batch and "epoch" in self._end:
            self.ignored |= _INNER_COUNTERS
        self.start = self._after_first_evaluation()  # the index at which the series begins to count
        self.kept = self._kept_by_position()  # what stays of the curve, or None if positions cannot tell

    @property
    def repeats_first_value(self) -> bool:
        """Returns whether the attempt begins with the run's first value, as a seeded restart does.

        A flat curve does not count.
        """
        first, last = self._first_and_last_value()
        is_flat = first == last and sum(piece.reports for piece in self._pieces) > 1
        return self._series.values[0] == first and not is_flat

    def start_of_repeat(self) -> int | None:
        """Returns the index in the old curve's last series at which the new attempt starts to repeat its values
        exactly.

        Returns None if there is no such match, or if it could be chance.
        """
        piece = self._latest
        values = self._series.values[self.start :]
        known = piece.series.values[piece.start : piece.stop]
        if known.count(values[0]) != 1 or values[0] == float(f"{values[0]:.{_TELLING_DIGITS - 1}g}"):
            return None
        at = known.index(values[0])
        overlap = min(len(known) - at, len(values))
        return piece.start + at if known[at : at + overlap] == values[:overlap] else None

    def _after_first_evaluation(self) -> int:
        """Returns the index after an evaluation that the attempt made before training.

        An unbroken run would make that only at its very start.
        """
        series = self._series
        earliest = self._earliest
        first = _first_with_position(series)
        if first:
            return first if all(value in self._latest.series.values for value in series.values[:first]) else 0
        if first is None or len(series) < 2 or earliest.stop - earliest.start < 2:
            return 0
        was_first, was_second = map(earliest.series.position, (earliest.start, earliest.start + 1))
        orders = [
            compare(series.position(0), was_first, self.ignored),
            compare(was_second, was_first, self.ignored),
            compare(series.position(1), was_second, self.ignored),
        ]
        return 1 if orders == [0, 1, 1] and not _is_evenly_spaced(series) else 0

    def _kept_by_position(self) -> list[Piece] | None:
        first = _first_with_position(self._series)
        resumed_at = self._series.position(max(first, self.start)) if first is not None else {}
        if compare(self._end, resumed_at, self.ignored) is None:
            return None
        if self._counts_on(resumed_at):
            return self._pieces
        # After a resume in mid-epoch, the `Epoch N` line is not printed again.
        if self._latest.series.restarting & resumed_at.keys():
            resumed_at = {name: self._end[name] for name in OUTER_COUNTERS if name in self._end} | resumed_at
        pieces = self._pieces
        while len(pieces) > 1 and self._index_of(pieces[-1], resumed_at, (0, 1)) == pieces[-1].start:
            pieces = pieces[:-1]
        stop = self._stop_within_position(pieces[-1], resumed_at)
        kept = None if stop is None else cut_at(pieces, stop)
        if kept and self._holds_only_evaluation(kept):
            return []
        return None if kept == [] and self._is_next_epoch(resumed_at) else kept

    def _holds_only_evaluation(self, kept: list[Piece]) -> bool:
        """Returns whether all that stays is from before the first counter, and the series has its own such values."""
        last = kept[-1]
        return not self.start and len(kept) == 1 and not last.series.position(last.stop - 1)

    def _counts_on(self, resumed_at: Position) -> bool:
        """Returns whether a step goes on rising, although the epoch begins anew, as it may in a second phase of
        training.
        """
        piece = self._latest
        before = piece.series.position(max(piece.start, piece.stop - 2))
        for name in (_INNER_COUNTERS & resumed_at.keys() & before.keys()) - piece.series.restarting - self.ignored:
            if 0 < resumed_at[name] - self._end[name] <= 1.5 * (self._end[name] - before[name]):
                return True
        return False

    def _stop_within_position(self, piece: Piece, resumed_at: Position) -> int | None:
        """Returns where a piece was redone from. One position, such as an epoch, may hold several reports."""
        series = piece.series
        first = self._index_of(piece, resumed_at, (0, 1))
        stop = self._index_of(piece, resumed_at, (1,))
        later = Piece(-1, self._series, self.start, len(self._series))
        moves_on = self._index_of(later, resumed_at, (1,))
        old = series.reports_before(stop) - series.reports_before(first)
        new = later._replace(stop=moves_on).reports
        if not old or (old == 1 and new <= 1):
            usual = self._reports_at(piece, first - 1) if old and first > piece.start + 1 else 1
        elif first > piece.start:
            usual = self._reports_at(piece, first - 1)
        elif moves_on < later.stop:
            usual = max(old, self._reports_at(later, moves_on))
        else:
            return None
        kept = min(old, max(0, usual - new))
        return min(stop, series.index_of_report(series.reports_before(first) + kept + 1)) if kept else first

    def _is_next_epoch(self, resumed_at: Position) -> bool:
        """Returns whether a lower step means a new epoch rather than a restart, judging by whether the value goes on
        from the last one.
        """
        if not resumed_at.keys() <= _INNER_COUNTERS:
            return False
        first, last = self._first_and_last_value()
        value = self._series.values[self.start]
        return 3 * abs(value - last) < abs(value - first)

    def _reports_at(self, piece: Piece, index: int) -> int:
        """Returns how many reports share the position of this value."""
        position = piece.series.position(index)
        start = self._index_of(piece, position, (0, 1))
        stop = self._index_of(piece, position, (1,))
        return piece._replace(start=start, stop=stop).reports

    def _index_of(self, piece: Piece, position: Position, orders: tuple[int, ...]) -> int:
        """Returns the first index that `compare` puts in one of these orders to the position, or else the end."""

        def is_there(at: int) -> bool:
            return compare(piece.series.position(at), position, self.ignored) in orders

        return bisect.bisect_left(range(piece.stop), True, lo=piece.start, key=is_there)

    def _first_and_last_value(self) -> tuple[float, float]:
        return self._earliest.series.values[self._earliest.start], self._latest.series.values[self._latest.stop - 1]


def _first_with_position(series: Series) -> int | None:
    return next((at for at in range(min(len(series), _MAX_BEFORE_TRAINING + 1)) if series.position(at)), None)


def _is_evenly_spaced(series: Series) -> bool:
    """Returns whether the first three values are evenly spaced, as after a restart with a smaller batch."""
    if len(series) < 3:
        return False
    first, second, third = map(series.position, range(3))
    shared = first.keys() & second.keys() & third.keys()
    return all(math.isclose(second[name] - first[name], third[name] - second[name], rel_tol=0.25) for name in shared)
