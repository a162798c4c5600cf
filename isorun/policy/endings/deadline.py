"""Works out when a sweep must begin stopping its runs, so that it ends within its time limit."""

import math

from msgspec import Struct

NOTIFY_SECONDS = 60.0


class Deadline(Struct, frozen=True):
    """When a sweep with a time limit sends its runs SIGTERM, sends SIGKILL, and stops waiting for them.

    The times are on the monotonic clock.
    """

    stop: float = math.inf  # when runs get SIGTERM
    kill: float = math.inf
    give_up: float = math.inf  # when the sweep stops waiting for them


def plan_deadline(now: float, left: float, grace: float, *, notifies: bool = False) -> Deadline:
    """Returns when to send runs SIGTERM and SIGKILL, so that the sweep ends within `left` seconds.

    Runs get `grace` seconds between the two signals, but at most half of the time left. With `notifies`, some time is
    kept for notifying the user that the sweep has ended.
    """
    if left == math.inf:
        return Deadline()
    if notifies:
        left -= min(left / 5, NOTIFY_SECONDS)
    closing = min(max(left / 10, 0.8), 10)
    grace = min(grace, left / 2)
    return Deadline(now + left - closing - grace, now + left - closing, now + left - closing / 2)
