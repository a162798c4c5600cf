"""An attempt's memory use over time, kept in at most `MAX_POINTS` samples."""

from collections.abc import Callable

from msgspec import Struct

MAX_POINTS = 256


class MemorySample(Struct, frozen=True, omit_defaults=True):
    """Memory use in bytes, over the stretch of time that ends `seconds` into the attempt."""

    seconds: float
    gpu: int | None = None  # the most GPU memory that the attempt held, on its fullest GPU
    tensor_floor: int | None = None  # the least that torch had allocated
    reserved: int | None = None  # the most that torch had reserved
    host: int | None = None
    host_floor: int | None = None


class MemoryTimeline:
    """An attempt's memory samples.

    At `MAX_POINTS` samples, adjacent pairs are merged. So the timeline always spans the whole attempt, and keeps its
    highs and lows.
    """

    def __init__(self) -> None:
        self.samples: list[MemorySample] = []
        self._per_point = 1
        self._in_last = 1

    def add(self, sample: MemorySample) -> None:
        """Adds a sample. When the timeline is full, neighbouring samples are merged, which halves its length."""
        if self._in_last < self._per_point:
            self.samples[-1] = _merged(self.samples[-1], sample)
            self._in_last += 1
            return
        if len(self.samples) == MAX_POINTS:
            self.samples = list(map(_merged, self.samples[::2], self.samples[1::2]))
            self._per_point *= 2
        self.samples.append(sample)
        self._in_last = 1


def _merged(first: MemorySample, second: MemorySample) -> MemorySample:
    """Merges two neighbouring samples into one, with the higher of their peaks and the lower of their floors."""

    def either(pick: Callable[[list[int]], int], field: str) -> int | None:
        known = [size for sample in (first, second) if (size := getattr(sample, field)) is not None]
        return pick(known) if known else None

    return MemorySample(
        seconds=second.seconds,
        gpu=either(max, "gpu"),
        tensor_floor=either(min, "tensor_floor"),
        reserved=either(max, "reserved"),
        host=either(max, "host"),
        host_floor=either(min, "host_floor"),
    )
