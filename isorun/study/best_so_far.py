"""The part of a curve that early stopping compares."""

import bisect
import math
from collections.abc import Sequence


class BestSoFar:
    """The best finite value of the objective after each report.

    It stores only the improvements, and merges those that are close together, so that its memory use stays small.
    """

    def __init__(self, sign: int, improvements: Sequence[tuple[int, float]] = (), count: int = 0) -> None:
        self.sign = sign
        self.count = count
        self.improvements = list(improvements)  # (report number, value) for each new best

    @property
    def best(self) -> float | None:
        return self.improvements[-1][1] if self.improvements else None

    @property
    def score(self) -> float:
        """Returns the best value so far, signed so that lower is better."""
        return self.sign * self.improvements[-1][1] if self.improvements else math.inf

    def best_after(self, report: int) -> float | None:
        """Returns the best value among the first `report` reports, or None if there is none."""
        known = bisect.bisect_right(self.improvements, (report, math.inf))
        return self.improvements[known - 1][1] if known else None

    def add(self, report: int, value: float) -> None:
        """Takes the objective's next value, and remembers it if it is the best so far."""
        self.count = report
        if not -math.inf < self.sign * value < self.score:
            return
        kept = self.improvements
        # Merge improvements whose report numbers are within 1% of each other, so a million reports leave about a
        # thousand.
        if kept and (kept[-1][0] == report or (len(kept) > 1 and kept[-1][0] * 100 < kept[-2][0] * 101)):
            kept.pop()
        kept.append((report, value))
