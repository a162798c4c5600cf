"""Warns of a run whose memory keeps growing.

On a GPU it tells two causes apart. In a leak, even the lowest use (the "floor") rises. With ever longer padded batches,
only the peaks rise (a "ratchet").
"""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import Literal

from isorun.model.messages import Progress
from isorun.model.outcome import AttemptWarning
from isorun.model.timeline import MemorySample, MemoryTimeline
from isorun.model.units import MIB, show_duration, show_size

_SHORTEST_TRAINING = 8.0
_SILENT_WARM_UP = 60.0  # a run that logs nothing may still be loading its data
_SHORTEST_RECENT_WINDOW = 60.0
_STRETCHES = 6
_MIN_GROWTH = 48 * MIB
_STILL_RECENT = 0.8  # growth that had stopped before this share of the attempt's time was only warm-up

_LEAK = "the floor of allocated memory is rising, so something keeps tensors, such as a loss stored with its graph"
_RATCHET = "the floor is steady and only the peaks rise, as with padded batches; cap or bucket their lengths"
_EITHER = "without torch's counters, a leak cannot be told from peaks that ratchet up"
_HOST = "look for a list, a cache or DataLoader workers that keep growing"


class GrowthMonitor:
    """Follows one attempt's memory, so that growth is noticed while there is still time to act."""

    def __init__(self, host_room: int) -> None:
        self.timeline = MemoryTimeline()
        self._host_room = host_room
        self._logged_at: list[float] = []
        self._points = 0
        self._next_check = 0.0
        self._seen: dict[str, tuple[float, AttemptWarning]] = {}

    def add(self, progress: Progress, gpu_room: int | None) -> list[AttemptWarning]:
        """Takes an attempt's latest memory sample, and returns warnings if its memory keeps climbing."""
        now = progress.memory.seconds
        self.timeline.add(progress.memory)
        if progress.points > self._points and (not self._logged_at or now > self._logged_at[-1] * 1.01):
            self._logged_at.append(now)
        self._points = progress.points
        if now < self._next_check:
            return []
        self._next_check = now * 1.01 + 0.5
        warnings = find_growth(self.timeline.samples, self._logged_at, gpu_room, self._host_room)
        self._seen |= {warning.kind: (now, warning) for warning in warnings}
        return warnings

    def final_warnings(self) -> list[AttemptWarning]:
        """Returns the warnings about growth that still held near the attempt's end."""
        samples = self.timeline.samples
        return [warning for at, warning in self._seen.values() if at >= samples[-1].seconds * _STILL_RECENT]


def find_growth(
    samples: Sequence[MemorySample], logged_at: Sequence[float], gpu_room: int | None, host_room: int | None
) -> list[AttemptWarning]:
    """Returns warnings for memory that keeps growing in the later part of a run.

    `logged_at` are the times at which it logged a metric.
    """
    now = samples[-1].seconds if samples else 0
    span = now - (logged_at[0] if logged_at else _SILENT_WARM_UP)
    if span < _SHORTEST_TRAINING:
        return []
    # The shorter window catches growth that begins late.
    windows = [span / 2, *([span / 6] if span / 6 >= _SHORTEST_RECENT_WINDOW else [])]
    # Growth while no metrics are logged may only be data loading. So check such a window only if over half of the
    # memory is already in use.
    in_training = [window for window in windows if _logs_throughout(logged_at, now, window)]
    on_gpu = windows if _is_half_full(samples[-1].gpu or samples[-1].reserved, gpu_room) else in_training
    on_host = windows if _is_half_full(samples[-1].host, host_room) else in_training
    gpu = next(filter(None, (_gpu_growth_warning(samples, window, gpu_room) for window in on_gpu)), None)
    rate = max((_steady_climb(samples, "host_floor", window) for window in on_host), default=0)
    host = _growth_warning("host", rate, samples[-1].host, host_room, _HOST) if rate else None
    return [note for note in (gpu, host) if note]


def _logs_throughout(logged_at: Sequence[float], now: float, window: float) -> bool:
    """Returns whether the run has logged metrics in both halves of the last `window` seconds."""
    start = bisect.bisect(logged_at, now - window)
    middle = bisect.bisect(logged_at, now - window / 2)
    return start < middle < len(logged_at)


def _is_half_full(held: int | None, room: int | None) -> bool:
    return bool(held and room and held > room / 2)


def _gpu_growth_warning(samples: Sequence[MemorySample], window: float, room: int | None) -> AttemptWarning | None:
    """Returns a warning with the likely cause if GPU memory kept growing in the last `window` seconds."""
    if samples[-1].tensor_floor is None:
        rate = _steady_climb(samples, "gpu", window) or _peak_growth_rate(samples, "gpu", window)
        cause = _EITHER
    elif rate := _steady_climb(samples, "tensor_floor", window):
        cause = _LEAK
    else:
        rate = _peak_growth_rate(samples, "reserved", window)
        cause = _RATCHET
        # Give no warning about rising peaks if allocated memory also rose in this window. That could be a leak, which
        # raises the peaks too, and which `_steady_climb` misses if the tensors were just freed.
        floors = list(map(min, _stretches(samples, "tensor_floor", window)))
        if floors and max(floors) - floors[0] > rate * window / 4:
            return None
    return _growth_warning("gpu", rate, samples[-1].gpu or samples[-1].reserved, room, cause) if rate else None


def _steady_climb(samples: Sequence[MemorySample], field: str, window: float) -> float:
    """Returns the growth in bytes a second if the lowest use keeps rising, or else 0.

    The last `window` seconds are cut into six parts, and the minimum must rise from nearly every part to the next. A
    single jump does not count.
    """
    stretches = _stretches(samples, field, window)
    if not stretches:
        return 0
    lows = list(map(min, stretches))
    noise = statistics.median(abs(after - before) for before, after in itertools.pairwise(itertools.chain(*stretches)))
    if lows[-1] - lows[0] < max(_MIN_GROWTH, lows[-1] / 50, 4 * noise):
        return 0
    rises = [after - before for before, after in itertools.pairwise(lows)]
    real = (lows[-1] - lows[0]) / len(rises) / 4
    steady = rises[-1] > real and min(rises) > -real and sum(rise > real for rise in rises) >= len(rises) - 1
    return _growth_rate(lows, window) if steady else 0


def _peak_growth_rate(samples: Sequence[MemorySample], field: str, window: float) -> float:
    """Returns the growth in bytes a second if `field` kept reaching new peaks, or else 0.

    Only the last `window` seconds count. A single new peak, as from validation, is not growth.
    """
    highs = list(map(max, _stretches(samples, field, window)))
    if not highs:
        return 0
    earlier = (getattr(sample, field) or 0 for sample in samples if sample.seconds <= samples[-1].seconds - window)
    records = list(itertools.accumulate(highs, max, initial=max(earlier, default=0)))[1:]
    rises = [after - before > after / 100 for before, after in itertools.pairwise(records)]
    grown = records[-1] - records[0] >= max(_MIN_GROWTH, records[-1] / 20)
    return _growth_rate(records, window) if grown and sum(rises) >= 3 and any(rises[-2:]) else 0


def _stretches(samples: Sequence[MemorySample], field: str, window: float) -> list[list[int]]:
    """Cuts the last `window` seconds into six equal parts, and returns the values of `field` in each.

    Returns [] if any part has no value.
    """
    stretches: list[list[int]] = [[] for _ in range(_STRETCHES)]
    for sample in reversed(samples):
        age = int((samples[-1].seconds - sample.seconds) / window * _STRETCHES)
        if age >= _STRETCHES:
            break
        if (size := getattr(sample, field)) is not None:
            stretches[-1 - age].insert(0, size)
    return stretches if all(stretches) else []


def _growth_rate(figures: Sequence[int], window: float) -> float:
    """Returns the growth in bytes a second, from memory figures that are evenly spread over `window`."""
    return (figures[-1] - figures[0]) / (window * (_STRETCHES - 1) / _STRETCHES)


def _growth_warning(
    kind: Literal["gpu", "host"], rate: float, held: int | None, room: int | None, cause: str
) -> AttemptWarning:
    text = f"{'GPU' if kind == 'gpu' else kind} memory grows by {show_size(rate * 60)} a minute"
    if held and room:
        text += f", and would reach the limit of {show_size(room)} in {show_duration(max(0, room - held) / rate)}"
    return AttemptWarning("gpu_growth" if kind == "gpu" else "host_growth", f"{text}: {cause}")
