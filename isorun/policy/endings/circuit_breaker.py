"""Keeps an experiment whose code is broken from failing all of its runs."""

import math
import re

from msgspec import Struct

RUNS = 4
AT_ONCE_SECONDS = 60

_BY_CHANCE = 5e-4


class FailureStreak(Struct):
    """Consecutive runs that each failed soon after starting, all with the same error."""

    error: str  # the error, as `error_kind` simplifies it
    since: float  # when the first of these runs started
    runs: dict[str, None] = {}  # the ids of the runs that have failed in a row, in order


class CircuitBreaker(Struct):
    """Counts an experiment's quick failures in a row. Once it is tripped, the waiting runs are held back."""

    streak: FailureStreak | None = None
    code: str | None = None  # the fingerprint of the code that failed
    has_worked: bool = False  # whether the same code had worked before the breaker tripped
    is_tripped: bool = False
    limits: dict[tuple[str | None, str], int] = {}  # (code, error) → how long a streak must now be to trip the breaker

    def reset(self) -> None:
        """Ends the streak of failures, because a run has worked.

        If the breaker had tripped, that was a false alarm. It then takes a streak twice as long, with the same code and
        error, to trip it again.
        """
        if self.streak and self.is_tripped:
            self.limits[self.code, self.streak.error] = 2 * len(self.streak.runs)
        self.streak = None
        self.is_tripped = False


def error_kind(error: str | None) -> str:
    """Returns an error with its numbers, ids and quoted paths replaced by `#`, for comparing errors.

    Line numbers such as `train.py:12` are kept.
    """
    return re.sub(r"(\.py:\d+)|'[^']*/[^']*'|0x\w+|[0-9a-f]{12}|\d+", lambda match: match[1] or "#", error or "")


def extended(streak: FailureStreak | None, id: str, error: str | None, since: float) -> FailureStreak:
    """Adds a run that failed soon after starting to the streak, and returns the streak.

    A different error begins a new streak.
    """
    if streak is None or streak.error != error_kind(error):
        streak = FailureStreak(error_kind(error), since)
    streak.runs[id] = None
    return streak


def failures_to_trip(succeeded: int, failed: int) -> int:
    """Returns how many quick failures in a row it takes to stop starting an experiment's runs.

    `succeeded` and `failed` count earlier runs of the same code. The streak must be too long to be chance: if half of
    the settings fail anyway, four in a row prove nothing, and it takes 11.
    """
    if not succeeded:
        return RUNS
    return max(RUNS, math.ceil(math.log(_BY_CHANCE) / math.log((failed + 1) / (succeeded + failed + 2))))
