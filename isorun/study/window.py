"""The moving mean for `objective.window`, which smooths the objective over its last few reports."""

import math
from collections import deque

from isorun.model.metrics import mean_of


class MovingMean:
    """The mean of the last few values, for `objective.window`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._earlier: deque[float] = deque()  # the window's reports before the current one
        self._sum = 0.0  # the sum of `_earlier`
        self._report = 0
        self._current: list[float] = []  # the current report's values, one from each process of a distributed run

    @property
    def mean(self) -> float:
        """Returns the mean of the reports in the window, even if it is not yet full."""
        return (self._sum + mean_of(self._current)) / (len(self._earlier) + 1)

    def add(self, report: int, value: float) -> float | None:
        """Adds a value. Returns the window's mean, or None until the window is full."""
        if self._size == 1:
            return value
        if report != self._report and self._current:
            self._earlier.append(mean_of(self._current))
            self._sum += self._earlier[-1]
            self._current = []
            if len(self._earlier) == self._size:
                self._sum -= self._earlier.popleft()
            # Recompute the sum now and then. Otherwise rounding errors build up, and a NaN stays after it has left the
            # window.
            if report % self._size == 0 or not math.isfinite(self._sum):
                self._sum = sum(self._earlier)
        self._report = report
        self._current.append(value)
        return self.mean if len(self._earlier) + 1 == self._size else None
