"""Chooses which batch size to probe next.

It is always an allowed size above the largest that fitted, and below the smallest that did not.
"""

import bisect
import math
from collections.abc import Sequence

from msgspec import Struct

from isorun.model.outcome import ProbeResult
from isorun.model.plan import FindMode
from isorun.policy.memory.batch import at_most

MAX_FIT_PROBES = 12

_CLOSE_ENOUGH = 1.15
_BACK_OFF = 0.88
_BLIND_GROWTH = 8
# A difference below this share of the available memory may be noise, since identical runs differ by several MiB.
_NOISE = 0.02
_FAR = 10


class BatchSizeSearch(Struct):
    """Chooses the next batch size to probe, from the results so far."""

    mode: FindMode
    allowed: Sequence[int]
    start: int
    margin: float
    probes: list[ProbeResult] = []

    @property
    def best(self) -> int | None:
        """Returns the largest size that was tried and fitted."""
        return max((probe.size for probe in self.probes if probe.fits), default=None)

    def next_size(self) -> int | None:
        """Returns the next batch size to try, or None when the search is over."""
        if not self.probes:
            return at_most(self.allowed, self.start)
        low = self.best or 0
        high = min((probe.size for probe in self.probes if not probe.fits), default=math.inf)
        untried = self.allowed[bisect.bisect_right(self.allowed, low) : bisect.bisect_left(self.allowed, high)]
        if not untried:
            return None
        if self.mode == "fit":
            return self._next_size_by_extrapolation(untried, low, high)
        if not low or high == math.inf:
            return at_most(untried, low * 2 or high / 2)
        return untried[len(untried) // 2] if self.mode == "binsearch" else None

    def _next_size_by_extrapolation(self, untried: Sequence[int], low: int, high: float) -> int | None:
        """Returns the next size to probe, predicted from the memory that earlier probes used, or None to stop.

        `low` is the largest size that fitted, or 0. `high` is the smallest that did not, or infinity.
        """
        if not low:
            # No size has fitted yet, so drop to 2. BatchNorm refuses a batch of 1.
            return at_most(untried, 2)
        if len(self.probes) >= MAX_FIT_PROBES or high <= low * _CLOSE_ENOUGH:
            return None
        points = sorted((probe.size, probe.used) for probe in self.probes if probe.fits and probe.used)
        room = next((probe.room for probe in reversed(self.probes) if probe.room), None)
        limit = _predict(points, room) if room and len(points) > 1 else None
        if limit is None:
            # No prediction is possible yet. Memory grows at most in proportion to the batch, so scaling the batch by
            # available / used memory is safe. Grow to at least `least`, since sizes close together would not show the
            # memory per sample.
            in_proportion = points[-1][0] * room / points[-1][1] * (1 - self.margin) if room and points else 0
            least = low * (_BLIND_GROWTH if len(points) != 1 else 2 if low < 16 else 1.25)
            aim = max(in_proportion, least)
            return at_most(untried, aim if aim < high else math.sqrt(low * high))
        aim = min(math.floor(limit), math.ceil(limit * (1 - self.margin)))
        (_, before), (_, last) = points[-2:]
        if room and last - before < min(room * _NOISE, (room - last) / _FAR) and low * 2 < min(aim, high):
            # The last two probes used almost the same memory, so the prediction may rest on noise. Try a size well
            # above them but well below the prediction, to measure the slope better.
            return at_most(untried, max(low * 2, min(aim, high) / 3))
        if aim >= high:  # the predicted size has already failed: memory is fragmented, or does not grow linearly
            misses = sum(not probe.fits for probe in self.probes[1:])
            return at_most(untried, high * _BACK_OFF if misses == 1 else math.sqrt(low * high))
        return at_most(untried, aim) if aim >= untried[0] and low < aim * 0.95 else None


def _predict(points: Sequence[tuple[int, int]], room: int) -> float | None:
    """Predicts the batch size that would use `room` bytes, from (batch size, bytes used) points.

    It extends a line through the last two points, or a parabola through the last three if they curve upwards. Returns
    None if memory did not grow.
    """
    (x1, y1), (x2, y2) = points[-2:]
    slope = (y2 - y1) / (x2 - x1)
    curve = 0.0
    if y2 <= y1:
        return None
    if len(points) > 2 and y1 - points[-3][1] > room * _NOISE:
        x0, y0 = points[-3]
        curve = max(0, (slope - (y1 - y0) / (x1 - x0)) / (x2 - x0))
    slope_at_end = slope + curve * (x2 - x1)
    left = max(0, room - y2)
    return x2 + 2 * left / (slope_at_end + math.sqrt(slope_at_end**2 + 4 * curve * left))
