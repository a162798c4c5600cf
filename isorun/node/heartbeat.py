"""How a remote node notices that its sweep is gone, since a dead network closes no stream."""

import math
import time

from isorun.model.messages import Heartbeat

_SLOWEST_BEAT = 5.0


class HeartbeatWatchdog:
    """Tells a node that its sweep is gone.

    It expires `timeout` after the node sent the last heartbeat that the sweep returned. So a sweep that has heard
    nothing for that long knows that the node has ended its runs, or is about to.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._expires_at = time.monotonic() + timeout
        self._next_beat = 0 if timeout < math.inf else math.inf

    @property
    def has_expired(self) -> bool:
        return time.monotonic() >= self._expires_at

    def beat_if_due(self) -> Heartbeat | None:
        if (now := time.monotonic()) < self._next_beat:
            return None
        self._next_beat = now + min(self._timeout / 8, _SLOWEST_BEAT)
        return Heartbeat(now)

    @property
    def wake_at(self) -> float:
        return min(self._next_beat, self._expires_at)

    def renew(self, returned: Heartbeat) -> None:
        self._expires_at = returned.sent + self._timeout
