"""Follows one attempt's memory, and notices growth while there is still time to act."""

from isorun.model.messages import Progress
from isorun.model.outcome import AttemptWarning
from isorun.model.timeline import MemoryTimeline
from isorun.policy.growth import find_growth

# Growth that had stopped before this share of the attempt's time was warm-up after all.
_STILL_RECENT = 0.8


class Monitor:
    def __init__(self, host_room: int) -> None:
        self.timeline = MemoryTimeline()
        self._host_room = host_room
        self._training_since: float | None = None
        self._next_look = 0.0
        self._seen: dict[str, tuple[float, AttemptWarning]] = {}

    def take(self, progress: Progress, gpu_room: int | None) -> list[AttemptWarning]:
        """The warnings that are new."""
        now = progress.memory.seconds
        self.timeline.add(progress.memory)
        if progress.metrics and self._training_since is None:
            self._training_since = now
        if now < self._next_look:
            return []
        self._next_look = now * 1.01 + 0.5
        warnings = find_growth(self.timeline.samples, self._training_since, gpu_room, self._host_room)
        new = [warning for warning in warnings if warning.kind not in self._seen]
        self._seen |= {warning.kind: (now, warning) for warning in warnings}
        return new

    def final_warnings(self) -> list[AttemptWarning]:
        return [
            warning for at, warning in self._seen.values() if at >= self.timeline.samples[-1].seconds * _STILL_RECENT
        ]
