"""The waiting runs. A GPU's queue is the lanes whose demand names it, read in the file's order."""

import heapq
from collections.abc import Callable

from isorun.policy.placement import ResourceRequest


class RunQueue:
    """Placement sees one head per lane, so its cost does not grow with the number of runs."""

    def __init__(self) -> None:
        self._lanes: dict[ResourceRequest, list[int]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def add(self, request: ResourceRequest, position: int) -> None:
        heapq.heappush(self._lanes.setdefault(request, []), position)

    def demands(self) -> list[ResourceRequest]:
        return sorted(self._lanes, key=lambda request: self._lanes[request][0])

    def counts(self) -> dict[ResourceRequest, int]:
        return {request: len(lane) for request, lane in self._lanes.items()}

    def take(self, request: ResourceRequest) -> int:
        position = heapq.heappop(self._lanes[request])
        if not self._lanes[request]:
            del self._lanes[request]
        return position

    def head(self, request: ResourceRequest) -> int:
        return self._lanes[request][0]

    def first(self, request: ResourceRequest, count: int) -> list[int]:
        """Up to eight, which a heap keeps within its first 255 places."""
        return sorted(self._lanes[request][:255])[:count]

    def remove(self, unwanted: Callable[[int], bool]) -> list[int]:
        removed = [position for lane in self._lanes.values() for position in lane if unwanted(position)]
        gone = set(removed)
        kept = {request: sorted(set(lane) - gone) for request, lane in self._lanes.items()}
        self._lanes = {request: lane for request, lane in kept.items() if lane}
        return removed
