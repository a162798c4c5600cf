"""Finds which part of a run's curve a resumed or restarted attempt trains again.

It compares the new attempt's values and positions (counters such as epoch and step) with the earlier ones.
"""

import bisect
import math
from typing import NamedTuple

from isorun.model.metrics import COUNTERS, OUTER_COUNTERS, Position
from isorun.study.series import Series, compare

_TELLING_DIGITS = 4  # a value with this many digits is unlikely to come twice by chance
_MAX_BEFORE_TRAINING = 3  # values that an attempt may report before its first counter
_INNER_COUNTERS = {*COUNTERS} - {*OUTER_COUNTERS}


class Piece(NamedTuple):
    """A slice, `start` to `stop`, of one attempt's values of a metric. A run's curve is a list of such slices."""

    attempt: int
    series: Series
    start: int
    stop: int

    @property
    def reports(self) -> int:
        """Returns how many reports this part of a curve holds."""
        return self.series.reports_before(self.stop) - self.series.reports_before(self.start)


def cut_at(pieces: list[Piece], stop: int) -> list[Piece]:
    """Returns the curve's slices with the last one cut to end at index `stop`, or dropped if left empty."""
    last = pieces[-1]
    return [*pieces[:-1], last._replace(stop=stop)] if stop > last.start else pieces[:-1]


class Overlap:
    """Finds the part of a curve that a resumed attempt has trained again."""

    def __init__(self, pieces: list[Piece], series: Series, *, has_other_batch: bool) -> None:
        """Lines up a later attempt's `series` with `pieces`, the curve so far."""
        self._pieces = pieces
        self._series = series
        self._earliest = pieces[0]
        self._latest = pieces[-1]
        self._end = self._latest.series.position(self._latest.stop - 1)
        self.has_positions = bool(self._end)
        # Counters that cannot be compared: those that reset, and steps after a change of batch size.
        self.ignored = series.cyclic.union(*(piece.series.cyclic for piece in pieces))
        if has_other_batch and "epoch" in self._end:
            self.ignored |= _INNER_COUNTERS
        self.start = self._index_after_initial_evaluation()  # the index of the new attempt's first value that counts
        # The slices of the old curve that the new attempt does not replace, or None if steps and epochs do not show
        # where it resumed.
        self.kept = self._kept_by_position()

    @property
    def repeats_first_value(self) -> bool:
        """Returns whether the attempt begins with the run's first value, as a seeded restart does.

        It is False if the old curve also ended on that value, since a resumed attempt could then give it too.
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

    def _index_after_initial_evaluation(self) -> int:
        """Returns how many of the attempt's first values to skip, as an evaluation made before training.

        Some scripts evaluate at every start. An uninterrupted run would have logged that only once, so it is left out
        after a resume.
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
        """Returns the slices of the old curve that precede the step or epoch at which the attempt resumed.

        An empty list means that it started over, and None that the counters do not tell.
        """
        first = _first_with_position(self._series)
        resumed_at = self._series.position(max(first, self.start)) if first is not None else {}
        if compare(self._end, resumed_at, self.ignored) is None:
            return None
        if self._step_keeps_rising(resumed_at):
            return self._pieces
        # After a resume in mid-epoch, the `Epoch N` line is not printed again, so take the epoch from where the old
        # curve ended.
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
        """Returns whether the part of the old curve that would stay, `kept`, is only an initial evaluation.

        That is so if all its values came before any counter was logged, and none of the new attempt's values is
        skipped. The attempt has then in effect started over.
        """
        last = kept[-1]
        return not self.start and len(kept) == 1 and not last.series.position(last.stop - 1)

    def _step_keeps_rising(self, resumed_at: Position) -> bool:
        """Returns whether the new attempt's step count carries on from where the old curve ended.

        If so, nothing was trained again, even if `epoch` has begun anew, as it may in a second phase of training.
        """
        piece = self._latest
        before = piece.series.position(max(piece.start, piece.stop - 2))
        for name in (_INNER_COUNTERS & resumed_at.keys() & before.keys()) - piece.series.restarting - self.ignored:
            if 0 < resumed_at[name] - self._end[name] <= 1.5 * (self._end[name] - before[name]):
                return True
        return False

    def _stop_within_position(self, piece: Piece, resumed_at: Position) -> int | None:
        """Returns the index in `piece` of the first value that the new attempt replaces, or None if unknown.

        One position, such as an epoch, can hold several reports. If an epoch usually has 4, and the new attempt logs 1
        in the epoch where it resumed, then up to 3 of that epoch's old reports stay.
        """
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
        """Returns whether a step that went back means a new epoch, rather than a restart.

        With no epoch logged, it guesses so if the attempt's first value is much nearer to the old curve's last value
        than to its first.
        """
        if not resumed_at.keys() <= _INNER_COUNTERS:
            return False
        first, last = self._first_and_last_value()
        value = self._series.values[self.start]
        return 3 * abs(value - last) < abs(value - first)

    def _reports_at(self, piece: Piece, index: int) -> int:
        """Returns how many reports in `piece` have the same epoch and step as the value at `index`."""
        position = piece.series.position(index)
        start = self._index_of(piece, position, (0, 1))
        stop = self._index_of(piece, position, (1,))
        return piece._replace(start=start, stop=stop).reports

    def _index_of(self, piece: Piece, position: Position, orders: tuple[int, ...]) -> int:
        """Returns the first index in `piece` that has reached or passed `position`, or else `piece.stop`.

        `orders` lists the results of `compare` to accept: (0, 1) for at or after `position`, and (1,) for after it.
        """

        def is_there(at: int) -> bool:
            return compare(piece.series.position(at), position, self.ignored) in orders

        return bisect.bisect_left(range(piece.stop), True, lo=piece.start, key=is_there)

    def _first_and_last_value(self) -> tuple[float, float]:
        return self._earliest.series.values[self._earliest.start], self._latest.series.values[self._latest.stop - 1]


def _first_with_position(series: Series) -> int | None:
    """Returns the index of the first value that has a counter, such as `epoch`, or None.

    Only the first `_MAX_BEFORE_TRAINING + 1` values are checked.
    """
    return next((at for at in range(min(len(series), _MAX_BEFORE_TRAINING + 1)) if series.position(at)), None)


def _is_evenly_spaced(series: Series) -> bool:
    """Returns whether the first three values were logged at evenly spaced steps or epochs.

    If so, the first value is a regular report, as after a restart with a smaller batch. It is not an extra evaluation
    that the script made on resuming.
    """
    if len(series) < 3:
        return False
    first, second, third = map(series.position, range(3))
    shared = first.keys() & second.keys() & third.keys()
    return all(math.isclose(second[name] - first[name], third[name] - second[name], rel_tol=0.25) for name in shared)
