"""A metric that a run reports itself is not taken from a tracker too, where the name may mean something else."""

from typing import Any

from isorun.model.metrics import COUNTERS, FROM_TRACKER, SOURCE, TIME


class TrackedNames:
    def __init__(self) -> None:
        self._own: set[str] = set()
        self._tracked: set[str] = set()  # those that only a tracker has given so far

    def take(self, point: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
        """What counts of the point, and the names whose earlier values, a tracker's, no longer do."""
        if point.get(SOURCE) == FROM_TRACKER:
            kept = {name: value for name, value in point.items() if name not in self._own or name in (TIME, SOURCE)}
            if not kept.keys() - {TIME, SOURCE, *COUNTERS}:
                return {}, set()
            self._tracked.update(kept.keys() - {TIME, SOURCE})
            return kept, set()
        self._own.update(point)
        taken_over = self._tracked.intersection(point)
        self._tracked -= taken_over
        return point, taken_over
