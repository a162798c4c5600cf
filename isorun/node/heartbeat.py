"""Lets a remote node notice that it has lost its sweep.

When the network fails, the connection goes silent without closing, so the node sends heartbeats and the sweep echoes
them.
"""

import math
import time

from isorun.model.messages import Heartbeat

_SLOWEST_BEAT = 5.0


class HeartbeatWatchdog:
    """Tells a node that its sweep is gone, when the sweep stops echoing the node's heartbeats.

    It expires `timeout` seconds after the last echoed heartbeat was sent, and the node then ends its runs. So a sweep
    that has heard nothing from a node for `timeout` seconds knows that those runs have ended, or are about to.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._expires_at = time.monotonic() + timeout
        self._next_beat = 0 if timeout < math.inf else math.inf

    @property
    def has_expired(self) -> bool:
        """Returns whether the sweep has not answered for too long, so that the node must kill its runs."""
        return time.monotonic() >= self._expires_at

    def beat_if_due(self) -> Heartbeat | None:
        """Returns a heartbeat to send to the sweep, or None if it is too soon for the next one."""
        if (now := time.monotonic()) < self._next_beat:
            return None
        self._next_beat = now + min(self._timeout / 8, _SLOWEST_BEAT)
        return Heartbeat(now)

    @property
    def wake_at(self) -> float:
        """Returns the time of the next heartbeat, or of the deadline if that comes first."""
        return min(self._next_beat, self._expires_at)

    def renew(self, returned: Heartbeat) -> None:
        """Moves the deadline on, since the sweep has echoed this heartbeat."""
        self._expires_at = returned.sent + self._timeout
