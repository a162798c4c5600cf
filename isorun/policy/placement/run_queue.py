"""The waiting runs, in a separate queue (a "line") for each distinct resource request."""

import bisect
from typing import NamedTuple

from isorun.policy.placement.fitting import ResourceRequest


class Turn(NamedTuple):
    """A run's place in the queue.

    Runs with fewer `failures` go first, and ties follow the sweep file's order. `position` is the run's index in that
    order.
    """

    failures: int
    position: int


class RunQueue:
    """The waiting runs, in one line for each resource request, such as "2 GPUs".

    Placement looks only at the first run of each line, so it is no slower when many runs wait.
    """

    def __init__(self) -> None:
        self._lines: dict[ResourceRequest, list[Turn]] = {}  # the waiting runs of each request, sorted

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def add(self, request: ResourceRequest, turn: Turn) -> None:
        bisect.insort(self._lines.setdefault(request, []), turn)

    def remove(self, request: ResourceRequest, turn: Turn) -> None:
        line = self._lines[request]
        del line[bisect.bisect_left(line, turn)]
        if not line:
            del self._lines[request]

    def requests(self) -> list[ResourceRequest]:
        """Returns the requests that have waiting runs, ordered by the `Turn` of each one's first run."""
        return sorted(self._lines, key=self.head)

    def counts(self) -> dict[ResourceRequest, int]:
        """Returns how many runs are waiting with each request."""
        return {request: len(line) for request, line in self._lines.items()}

    def head(self, request: ResourceRequest) -> Turn:
        """Returns the `Turn` of the first run that waits with this request."""
        return self._lines[request][0]

    def first(self, request: ResourceRequest, count: int) -> list[Turn]:
        """Returns the `Turn` of each of the first `count` runs that wait with this request."""
        return self._lines[request][:count]
