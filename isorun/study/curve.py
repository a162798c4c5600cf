"""A run's one curve of a metric: what each attempt adds to it, and what a resumed attempt replaces."""

import bisect
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from isorun.model.metrics import Position
from isorun.study.attempt_metrics import AttemptMetrics
from isorun.study.names import RETURNED
from isorun.study.series import Series, compare

_TELLING_DIGITS = 4  # a value with this many is unlikely to come twice by chance
_MOST_BEFORE_TRAINING = 3  # values that an attempt may report before its first counter


class Piece(NamedTuple):
    """The part of one attempt's series that is in the curve."""

    attempt: int
    series: Series
    start: int
    stop: int

    @property
    def reports(self) -> int:
        return self.series.reports_before(self.stop) - self.series.reports_before(self.start)


class Value(NamedTuple):
    report: int  # from 1. Several ranks may give several values for one report
    value: float
    piece: Piece
    at: int  # its index in the piece's series


class Curve:
    def __init__(self, attempts: Sequence[AttemptMetrics], name: str | None, other_code: Collection[int] = ()) -> None:
        """`other_code` holds the attempts that ran other code than the last. Their values may come from its bug."""
        self.pieces: list[Piece] = []
        self.finals: list[Piece] = []  # results such as a returned value, which count but are no reports
        self.first_attempt = 0  # the last one that began the training anew
        self.may_repeat = False
        self._attempts, self._other_code = attempts, other_code
        for number, attempt in enumerate(attempts):
            self._add_attempt(number, attempt.series_of(name) if name else [])

    @property
    def count(self) -> int:
        return sum(piece.reports for piece in self.pieces)

    def values(self, skipped: int = 0) -> Iterator[Value]:
        """Yields the numbers that count, in order, but for the first `skipped` entries of the pieces.

        Attempts that ran other code give none. Their reports are still numbered, since the training has come that far.
        """
        reports = 0
        for piece in self.pieces:
            series = piece.series
            offset = reports - series.reports_before(piece.start)
            if piece.attempt not in self._other_code:
                for at in range(piece.start + skipped, piece.stop):
                    if series.is_number(at):
                        yield Value(offset + series.reports[at], series.values[at], piece, at)
            skipped = max(0, skipped - (piece.stop - piece.start))
            reports += piece.reports

    def final_values(self) -> Iterator[Value]:
        for piece in self.finals:
            if piece.attempt not in self._other_code and piece.series.is_number(piece.stop - 1):
                yield Value(self.count, piece.series.values[piece.stop - 1], piece, piece.stop - 1)

    def _add_attempt(self, number: int, found: list[Series]) -> None:
        series = found[0] if found else Series()
        if self.pieces and (not series or self._attempts[number].origin_of(series).source == RETURNED):
            # It resumed after the last report, and only had to test or to return.
            self.finals = [Piece(number, final, 0, len(final)) for final in found]
            return
        start = self._after_first_evaluation(series)
        if self._starts_over(number, series, start):
            self.pieces, self.first_attempt, self.may_repeat, start = [], number, False, 0
        elif self.pieces and not self._go_back_to_position(series, start):
            self._go_back_without_position(number, series)
            start = 0
        if series:
            self.pieces.append(Piece(number, series, start, len(series)))
            self.finals = [Piece(number, final, 0, len(final)) for final in found[1:]]

    def _after_first_evaluation(self, series: Series) -> int:
        """Returns the index at which a later attempt's training begins.

        Many scripts evaluate once before they train. An unbroken run would have done that only at its very start.
        """
        if not self.pieces or len(series) < 2:
            return 0
        first = _first_with_position(series, 0)
        if first:
            known = self.pieces[-1].series.values
            return first if all(value in known for value in series.values[:first]) else 0
        earliest = self.pieces[0]
        if first is None or earliest.stop - earliest.start < 2:
            return 0
        ignored = self._cyclic(series)
        is_at_start = compare(series.position(0), earliest.series.position(earliest.start), ignored) == 0
        jumps_ahead = compare(series.position(1), earliest.series.position(earliest.start + 1), ignored) == 1
        return 1 if is_at_start and jumps_ahead and not _is_evenly_spaced(series) else 0

    def _starts_over(self, number: int, series: Series, start: int) -> bool:
        """Whether an attempt began again from where the run had begun. Whatever can tell must say so."""
        attempt = self._attempts[number]
        first = next((earlier for earlier in self._attempts[self.first_attempt : number] if earlier.has_values), None)
        if not first or attempt.notes or start:  # with a note, a Trainer has said that it resumed
            return False
        orders = [compare(attempt.first_position(), first.first_position(), attempt.cyclic | first.cyclic)]
        if self.pieces:
            earliest = self.pieces[0]
            ours, theirs = _first_position(series, 0), _first_position(earliest.series, earliest.start)
            orders.append(compare(ours, theirs, self._cyclic(series)))
        if known := [order for order in orders if order is not None]:
            return max(known) <= 0
        if not self.pieces:
            return False
        # With no position to go by: a seeded run repeats itself, while a flat curve just goes on.
        earliest, latest = self.pieces[0], self.pieces[-1]
        is_flat = self.count > 1 and latest.series.values[latest.stop - 1] == series.values[0]
        return series.values[0] == earliest.series.values[earliest.start] and not is_flat

    def _go_back_to_position(self, series: Series, start: int) -> bool:
        """Drops all from the position at which the series goes on. False if their positions cannot be compared."""
        resumed_at, ignored = _first_position(series, start), self._cyclic(series)
        latest = self.pieces[-1]
        if compare(latest.series.position(latest.stop - 1), resumed_at, ignored) is None:
            return False
        while self.pieces:
            piece = self.pieces.pop()
            stop = _first_at_or_after(piece, resumed_at, ignored)
            if stop > piece.start:
                self.pieces.append(piece._replace(stop=stop))
                break
        return True

    def _go_back_without_position(self, number: int, series: Series) -> None:
        piece = self.pieces[-1]
        stop = self._stop_by_other_source(piece, self._attempts[number])
        if stop is None:
            stop = _start_of_repeat(piece, series)
        if stop is not None:
            self.pieces[-1:] = [piece._replace(stop=stop)] if stop > piece.start else []
        elif number not in self._other_code and piece.attempt in self._other_code:
            self.pieces = []  # mended code that started over would not repeat the old values
        else:
            self.may_repeat |= not piece.series.position(piece.stop - 1)

    def _stop_by_other_source(self, piece: Piece, later: AttemptMetrics) -> int | None:
        """Returns where a piece was redone from, if another source counted the epochs and each had one report."""
        earlier = self._attempts[piece.attempt]
        for counter in ("fold", "epoch"):
            rounds, resumed_at = earlier.rounds(counter), later.first_position().get(counter)
            is_usable = rounds and counter not in earlier.cyclic and abs(len(rounds) - piece.series.count) <= 1
            if is_usable and resumed_at is not None:
                before_training = max(0, piece.series.count - len(rounds))
                kept = before_training + bisect.bisect_left(rounds, resumed_at)
                return min(piece.stop, piece.series.index_of_report(kept + 1))
        return None

    def _cyclic(self, series: Series) -> set[str]:
        return series.cyclic.union(*(piece.series.cyclic for piece in self.pieces))


def _first_with_position(series: Series, start: int) -> int | None:
    first_few = range(start, min(len(series), start + _MOST_BEFORE_TRAINING + 1))
    return next((at for at in first_few if series.position(at)), None)


def _first_position(series: Series, start: int) -> Position:
    at = _first_with_position(series, start)
    return {} if at is None else series.position(at)


def _first_at_or_after(piece: Piece, position: Position, ignored: Collection[str]) -> int:
    def is_redone(at: int) -> bool:
        return compare(piece.series.position(at), position, ignored) in (0, 1)

    return bisect.bisect_left(range(piece.stop), True, lo=piece.start, key=is_redone)


def _is_evenly_spaced(series: Series) -> bool:
    """Whether the first three values are as far apart as each other, as after a restart with a smaller batch."""
    if len(series) < 3:
        return False
    first, second, third = map(series.position, range(3))
    shared = first.keys() & second.keys() & third.keys()
    return all(math.isclose(second[name] - first[name], third[name] - second[name], rel_tol=0.25) for name in shared)


def _start_of_repeat(piece: Piece, series: Series) -> int | None:
    """Returns the index from which a series repeats the end of a piece value for value, as a seeded run does."""
    known, first = piece.series.values[piece.start : piece.stop], series.values[0]
    if known.count(first) != 1 or first == float(f"{first:.{_TELLING_DIGITS - 1}g}"):
        return None
    at = known.index(first)
    overlap = min(len(known) - at, len(series))
    return piece.start + at if known[at : at + overlap] == series.values[:overlap] else None


class BestSoFar:
    """The best finite value of the objective after each report, in bounded space."""

    def __init__(self, sign: int, improvements: Sequence[tuple[int, float]] = (), count: int = 0) -> None:
        self.sign, self.count = sign, count
        self.improvements = list(improvements)  # a report, and its value

    @property
    def best(self) -> float | None:
        return self.improvements[-1][1] if self.improvements else None

    @property
    def score(self) -> float:
        """Lower is better, whatever the goal."""
        return self.sign * self.improvements[-1][1] if self.improvements else math.inf

    def best_after(self, report: int) -> float | None:
        known = bisect.bisect_right(self.improvements, (report, math.inf))
        return self.improvements[known - 1][1] if known else None

    def add(self, report: int, value: float) -> None:
        self.count = report
        if not -math.inf < self.sign * value < self.score:
            return
        kept = self.improvements
        # One is kept for each 1% of the reports, so that a million of them leave about a thousand.
        if kept and (kept[-1][0] == report or (len(kept) > 1 and kept[-1][0] * 100 < kept[-2][0] * 101)):
            kept.pop()
        kept.append((report, value))
