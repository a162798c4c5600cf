"""How much a param has mattered to the objective."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from isorun.model.params import as_text

# At least three, since with two bins a param that is best in the middle of its range would look unimportant.
_MIN_BINS = 3
_MAX_BINS = 5
_MIN_IN_A_BIN = 4


def importance_of(values: Sequence[Any], scores: Sequence[float | None]) -> float | None:
    """Returns how much a param matters, from 0 to 1, or None if there is too little data.

    `values` and `scores` hold each row's param value and objective. Rows are grouped by value, or by range if there are
    many numbers. The result is the share of the variance in the scores' ranks that the groups explain (the
    Kruskal-Wallis effect size), corrected for what that many groups would explain by chance.
    """
    pairs = [(value, score) for value, score in zip(values, scores, strict=True) if score is not None]
    numbers = sorted(value for value, _ in pairs if type(value) in (int, float))
    bins = max(_MIN_BINS, min(_MAX_BINS, len(pairs) // _MIN_IN_A_BIN))
    is_binned = len(set(numbers)) > min(_MAX_BINS, len(numbers) // 2)
    if is_binned and len(numbers) < 3 * _MIN_BINS:
        return None
    groups: dict[Any, list[float]] = defaultdict(list)
    for value, score in pairs:
        if is_binned and type(value) in (int, float):
            groups[bisect.bisect_left(numbers, value) * bins // len(numbers)].append(score)
        else:
            groups[as_text(value)].append(score)
    if not 1 < len(groups) < len(pairs) or len({score for _, score in pairs}) < 2:
        return None
    from scipy.stats import kruskal  # imported here, since SciPy is slow to import

    statistic = float(kruskal(*groups.values()).statistic)
    return min(1.0, max(0.0, (statistic - len(groups) + 1) / (len(pairs) - len(groups))))
