"""Joins the values that a run's attempts logged for one metric into a single curve.

Where a resumed attempt trains some steps again, its values replace the earlier ones.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from isorun.model.metrics import OUTER_COUNTERS, MetricsFile
from isorun.study.attempt_metrics import AttemptMetrics
from isorun.study.names import RETURNED
from isorun.study.overlap import Overlap, Piece, cut_at
from isorun.study.series import Series, compare


class Value(NamedTuple):
    """One value on a curve, with the number of its report and where it is stored."""

    # The number of its report, from 1. In distributed training, several processes may each give a value for one report.
    report: int
    value: float
    piece: Piece
    at: int  # the value's index in `piece.series`


class Curve:
    """A metric's values over all of a run's attempts, without the parts that a resumed attempt repeated."""

    def __init__(self, attempts: Sequence[AttemptMetrics], files: Sequence[MetricsFile], name: str | None) -> None:
        self.pieces: list[Piece] = []
        # Final results, such as a returned value. They can rank the run, but are not steps of the curve.
        self.finals: list[Piece] = []
        self.first_attempt = 0  # the index of the attempt where the curve starts: the latest that trained from scratch
        self.may_repeat = False
        self._attempts = attempts
        self._files = files
        for number, attempt in enumerate(attempts):
            self._add_attempt(number, attempt.series_of(name) if name else [])

    @property
    def count(self) -> int:
        """Returns how many reports the curve has."""
        return sum(piece.reports for piece in self.pieces)

    def values(self, skipped: int = 0) -> Iterator[Value]:
        """Yields the curve's values in order, skipping the first `skipped`.

        Values from attempts that ran older code are left out, since a bug that has since been fixed could have caused
        them. Leaving them out does not renumber the later reports.
        """
        reports = 0
        for piece in self.pieces:
            series = piece.series
            offset = reports - series.reports_before(piece.start)
            if self._files[piece.attempt].ran_final_code:
                for at in range(piece.start + skipped, piece.stop):
                    if series.is_number(at):
                        yield Value(offset + series.reports[at], series.values[at], piece, at)
            skipped = max(0, skipped - (piece.stop - piece.start))
            reports += piece.reports

    def final_values(self) -> Iterator[Value]:
        """Yields final results, such as a returned value, which can rank the run but are not on the curve."""
        for piece in self.finals:
            if self._files[piece.attempt].ran_final_code and piece.series.is_number(piece.stop - 1):
                yield Value(self.count, piece.series.values[piece.stop - 1], piece, piece.stop - 1)

    def _add_attempt(self, number: int, found: list[Series]) -> None:
        """Appends an attempt's values to the curve, dropping the earlier values that it trains again.

        `found` is what `AttemptMetrics.series_of` returns: the attempt's curve, then any final results.
        """
        attempt = self._attempts[number]
        series = found[0] if found else Series()
        finals = [Piece(number, final, 0, len(final)) for final in found]
        if self.pieces and (not series or attempt.origin_of(series).source == RETURNED):
            # This attempt resumed after the curve's last report, and only ran a test or returned a result.
            self.finals = finals
            return
        start = 0
        overlap = None
        if self.pieces:
            has_other_batch = self._files[number].changes != self._files[self.pieces[-1].attempt].changes
            overlap = Overlap(self.pieces, series, has_other_batch=has_other_batch)
            start = overlap.start
        if self._starts_over(number, overlap):
            self.pieces = []
            self.first_attempt = number
            self.may_repeat = False
            start = 0
        elif overlap:
            self._drop_retrained_part(number, overlap)
        if series:
            self.pieces.append(Piece(number, series, start, len(series)))
            self.finals = finals[1:]

    def _starts_over(self, number: int, overlap: Overlap | None) -> bool:
        """Returns whether an attempt trained from the beginning, rather than from a checkpoint.

        The answer is no if a Lightning or transformers Trainer said that it resumed. Otherwise the attempt's first
        counters and values are compared with those of the earlier attempts.
        """
        attempt = self._attempts[number]
        first = next((earlier for earlier in self._attempts[self.first_attempt : number] if earlier.has_values), None)
        if not first or attempt.notes:  # a note means that a Trainer has said that it resumed
            return False
        ignored = attempt.cyclic | first.cyclic | (overlap.ignored if overlap else set())
        order = compare(attempt.first_position(), first.first_position(), ignored)
        if order == 1 or not overlap:
            return order in (-1, 0)
        if overlap.kept is not None:
            return not overlap.kept
        return (order is not None and not overlap.has_positions) or overlap.repeats_first_value

    def _drop_retrained_part(self, number: int, overlap: Overlap) -> None:
        """Drops the part of the curve that a resumed attempt trains again."""
        if overlap.kept is not None:
            self.pieces = overlap.kept
            return
        piece = self.pieces[-1]
        stop = _stop_by_other_source(piece, self._attempts[piece.attempt], self._attempts[number])
        if stop is None:
            stop = overlap.start_of_repeat()
        if stop is not None:
            self.pieces = cut_at(self.pieces, stop)
        elif self._files[number].ran_final_code and not self._files[piece.attempt].ran_final_code:
            # The code was edited between the attempts, so their values cannot be compared to see whether the run
            # resumed. Assume that it started over.
            self.pieces = []
        else:
            self.may_repeat |= not overlap.has_positions


def _stop_by_other_source(piece: Piece, earlier: AttemptMetrics, later: AttemptMetrics) -> int | None:
    """Returns the index of the first value in `piece` that a resumed attempt replaces, or None if unknown.

    This is for a metric logged without an epoch or fold, when another logger, such as W&B, did record the epoch or
    fold. It works only if the metric has one report for each epoch or fold.
    """
    for counter in OUTER_COUNTERS:
        rounds = earlier.rounds(counter)
        resumed_at = later.first_position().get(counter)
        is_usable = rounds and counter not in earlier.cyclic and abs(len(rounds) - piece.series.count) <= 1
        if is_usable and resumed_at is not None and counter not in piece.series.position(piece.stop - 1):
            before_training = max(0, piece.series.count - len(rounds))
            kept = before_training + bisect.bisect_left(rounds, resumed_at)
            return min(piece.stop, piece.series.index_of_report(kept + 1))
    return None
