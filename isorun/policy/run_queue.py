"""The waiting runs: one line for each distinct resource request, in the file's order."""

import bisect

from isorun.policy.placement import ResourceRequest


class RunQueue:
    """Placement sees only the first run of each line, so its cost does not grow with the number of runs."""

    def __init__(self) -> None:
        self._lines: dict[ResourceRequest, list[int]] = {}  # positions in the file, sorted

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def add(self, request: ResourceRequest, position: int) -> None:
        bisect.insort(self._lines.setdefault(request, []), position)

    def remove(self, request: ResourceRequest, position: int) -> None:
        line = self._lines[request]
        del line[bisect.bisect_left(line, position)]
        if not line:
            del self._lines[request]

    def requests(self) -> list[ResourceRequest]:
        """The one with the earliest run comes first."""
        return sorted(self._lines, key=self.head)

    def counts(self) -> dict[ResourceRequest, int]:
        return {request: len(line) for request, line in self._lines.items()}

    def head(self, request: ResourceRequest) -> int:
        return self._lines[request][0]

    def first(self, request: ResourceRequest, count: int) -> list[int]:
        return self._lines[request][:count]
