"""When a sweep must be over, and when it must begin to stop for that."""

import math

from msgspec import Struct

NOTIFY_SECONDS = 60.0


class Deadline(Struct, frozen=True):
    """When a sweep must begin to stop and be over, on the monotonic clock."""

    stop: float = math.inf  # when runs get SIGTERM
    kill: float = math.inf
    give_up: float = math.inf  # when the sweep stops waiting for them


def plan_deadline(now: float, left: float, grace: float, *, notifies: bool = False) -> Deadline:
    """Returns when to stop runs before a time limit.

    They get their whole grace, unless that is over half of the time.
    """
    if left == math.inf:
        return Deadline()
    if notifies:
        left -= min(left / 5, NOTIFY_SECONDS)
    closing = min(max(left / 10, 0.8), 10)
    grace = min(grace, left / 2)
    return Deadline(now + left - closing - grace, now + left - closing, now + left - closing / 2)
