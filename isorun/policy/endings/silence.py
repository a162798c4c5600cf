"""How long a run has shown no sign of life, and when that is worth a warning."""

from collections.abc import Hashable

STALL_SECONDS = 600.0

# A silence counts as a stall only once it is this many times as long as the run's longest earlier silence. So a run
# that prints once an hour is stalled after three silent hours.
_TIMES_THE_LONGEST = 3
_LONGEST_STEP = 10.0  # a longer gap between two checks means that the job or the machine was suspended


class Silence:
    """Measures how long a run has printed and logged nothing."""

    def __init__(self, now: float) -> None:
        self.seconds = 0.0
        self._longest = 0.0
        self._looked_at = now
        self._signs: Hashable = None

    def observe(self, now: float, signs: Hashable) -> None:
        """Updates how long the run has been silent. `signs` is anything that changes when the run does something."""
        self.seconds += min(now - self._looked_at, _LONGEST_STEP)
        if signs != self._signs:
            self._longest = max(self._longest, self.seconds)
            self.seconds = 0
        self._looked_at = now
        self._signs = signs

    @property
    def is_stall(self) -> bool:
        """Returns whether the silence is long, and far longer than any that this run has had before."""
        return self.seconds >= max(STALL_SECONDS, _TIMES_THE_LONGEST * self._longest)
