"""Which batch size to probe next. Every answer is an allowed size strictly between what fitted and what did not."""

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
_NOISE = 0.02  # as a share of the memory; resident size differs by several MiB between equal runs
_FAR = 10


class BatchSizeSearch(Struct):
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
            return self._by_model(untried, low, high)
        if not low or high == math.inf:
            return at_most(untried, low * 2 or high / 2)
        return untried[len(untried) // 2] if self.mode == "binsearch" else None

    def _by_model(self, untried: Sequence[int], low: int, high: float) -> int | None:
        if not low:
            return at_most(untried, 2)  # start at 2, since BatchNorm refuses a batch of 1
        if len(self.probes) >= MAX_FIT_PROBES or high <= low * _CLOSE_ENOUGH:
            return None
        points = sorted((probe.size, probe.used) for probe in self.probes if probe.fits and probe.used)
        room = next((probe.room for probe in reversed(self.probes) if probe.room), None)
        limit = _predict(points, room) if room and len(points) > 1 else None
        if limit is None:
            # Memory grows at most in proportion, so that much is safe. A small step would not show the slope.
            in_proportion = points[-1][0] * room / points[-1][1] * (1 - self.margin) if room and points else 0
            least = low * (_BLIND_GROWTH if len(points) != 1 else 2 if low < 16 else 1.25)
            aim = max(in_proportion, least)
            return at_most(untried, aim if aim < high else math.sqrt(low * high))
        aim = min(math.floor(limit), math.ceil(limit * (1 - self.margin)))
        (_, before), (_, last) = points[-2:]
        if room and last - before < min(room * _NOISE, (room - last) / _FAR) and low * 2 < min(aim, high):
            # A slope this faint may be mostly noise. Measure it again over a longer stretch that is still safe.
            return at_most(untried, max(low * 2, min(aim, high) / 3))
        if aim >= high:  # the predicted size has already failed: memory is fragmented, or does not grow linearly
            misses = sum(not probe.fits for probe in self.probes[1:])
            return at_most(untried, high * _BACK_OFF if misses == 1 else math.sqrt(low * high))
        return at_most(untried, aim) if aim >= untried[0] and low < aim * 0.95 else None


def _predict(points: Sequence[tuple[int, int]], room: int) -> float | None:
    """Returns the size at which memory fills `room`, along the last two points, or three where they curve upwards."""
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
