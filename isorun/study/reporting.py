"""Turns a running run's new objective values into messages for the scheduler's early stopping."""

import itertools
from collections.abc import Iterator

from isorun.model.messages import ObjectiveReported
from isorun.model.metrics import strict
from isorun.study.curve import Curve
from isorun.study.overlap import Piece

_MAX_AT_ONCE = 20_000


class CurveReporter:
    """Works out which values of a running attempt's objective the sweep has not been sent yet."""

    def __init__(self, run_id: str, attempt: int) -> None:
        """`attempt` is the index of the running attempt among the run's attempts."""
        self._run_id = run_id
        self._attempt = attempt
        self._sent: list[Piece] | None = None

    def news(self, curve: Curve) -> Iterator[ObjectiveReported]:
        """Yields messages with the objective values that the curve has gained since the last `news`.

        If a part that was already sent has changed, the whole curve is sent again.
        """
        sent = self._sent
        self._sent = curve.pieces
        starts_anew = sent is None or not _has_only_grown(sent, curve.pieces)
        known = 0 if starts_anew or not sent else sum(piece.stop - piece.start for piece in sent)
        inherited = sum(piece.reports for piece in curve.pieces if piece.attempt != self._attempt)
        values = ((reported.report, strict(reported.value)) for reported in curve.values(skipped=known))
        while (batch := list(itertools.islice(values, _MAX_AT_ONCE))) or starts_anew:
            yield ObjectiveReported(self._run_id, batch, starts_anew, inherited)
            starts_anew = False


def _has_only_grown(before: list[Piece], now: list[Piece]) -> bool:
    """Returns whether the curve `now` is the curve `before` with, at most, new values at its end."""
    if now[: len(before)] == before:
        return True
    if len(now) != len(before) or now[-1].stop < before[-1].stop:
        return False
    return [*now[:-1], now[-1]._replace(stop=before[-1].stop)] == before
