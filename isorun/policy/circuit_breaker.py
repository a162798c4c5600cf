"""Keeps an experiment whose code is broken from failing all of its runs."""

import re

from isorun.model.outcome import Verdict

RUNS = 4
AT_ONCE_SECONDS = 60


class CircuitBreaker:
    """Trips if an experiment's first few runs all fail at once with the same error."""

    def __init__(self) -> None:
        self._errors: set[str] = set()
        self._failures = 0
        self._proven = False

    @property
    def is_tripped(self) -> bool:
        return not self._proven and self._failures >= RUNS

    def mark_proven(self) -> None:
        self._proven = True

    def trips(self, verdict: Verdict, seconds: float) -> bool:
        if verdict.status in ("interrupted", "cancelled"):
            return False
        self._errors.add(re.sub(r"0x\w+|[0-9a-f]{12}|\d+", "#", verdict.error or ""))  # pids, ids and the like
        self._failures += 1
        self._proven |= verdict.status != "failed" or seconds > AT_ONCE_SECONDS or len(self._errors) > 1
        return self.is_tripped and self._failures == RUNS
