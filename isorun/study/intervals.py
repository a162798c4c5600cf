"""The difference between two settings, with an interval that holds for few seeds and unequal spreads."""

import functools
import itertools
import math
import statistics
from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

Verdict = Literal["baseline", "better", "worse", "same", "undecided"]
Values = Mapping[Hashable, float]  # a setting's results, by seed

# The allowed chance that any interval misses the truth. It is under 5%, since real noise is not quite Gaussian.
RISK = 0.045
_MAX_SEEDS = 1000
_FINEST_STEP = 1e-4  # the finest grid that `_step_between` looks for, as a share of the values' range


class Difference(NamedTuple):
    """A setting's mean minus the baseline's mean, with the standard error of that difference."""

    mean: float
    error: float  # the standard error of the difference
    seeds: int  # the smaller of the two settings' seed counts

    def interval(self, risk: float, seeds: int | None = None) -> tuple[float, float]:
        """Returns the confidence interval, which misses the true difference with probability `risk`.

        With `seeds`, it predicts the interval for that many seeds, if the mean and standard deviation stay the same.
        """
        seeds = seeds or self.seeds
        reach = _t_quantile(seeds - 1, risk / 2) * self.error * math.sqrt(self.seeds / seeds)
        return self.mean - reach, self.mean + reach

    def seeds_needed(self, risk: float, sign: int, margin: float | None) -> int | None:
        """Returns about how many seeds would decide this comparison, or None if it would take too many."""
        count = self.seeds + 1
        while count <= _MAX_SEEDS and verdict_of(self.interval(risk, count), sign, margin) == "undecided":
            count += 1 + count // 20
        return count if count <= _MAX_SEEDS else None


def risk_of_each(settings: int, looks: int, *, is_baseline_picked: bool) -> float:
    """Returns the chance of error allowed to each comparison (a Bonferroni correction).

    That is `RISK` divided by the number of comparisons and by `looks`, the number of times that a race repeats them. If
    the baseline was picked for having the best result, any setting could have become the baseline, so every pair of
    settings counts as a comparison.
    """
    comparisons = settings * (settings - 1) // 2 if is_baseline_picked else settings - 1
    return RISK / max(1, comparisons) / looks


def difference_of(values: Values, baseline: Values) -> Difference | None:
    """Returns the difference of two settings' means, or None if either has fewer than two seeds.

    The values are paired by seed if nearly all the seeds of the smaller sample are in the other too. Otherwise the
    degrees of freedom are those of the smaller sample, since Welch's estimate gives too narrow an interval with three
    to five seeds.
    """
    fewer = min(len(values), len(baseline))
    if fewer < 2:
        return None
    shared = [seed for seed in values if seed in baseline]
    # Put a floor under the variance. Values that come in fixed steps, such as accuracies on a small test set, can be
    # equal by chance, so the floor comes from the size of that step.
    least_variance = _step_between([*values.values(), *baseline.values()]) ** 2 / 4
    if len(shared) >= max(2, fewer - 1 if fewer > 3 else fewer):
        gaps = [values[seed] - baseline[seed] for seed in shared]
        variance = max(_variance(gaps), least_variance)
        return Difference(statistics.fmean(gaps), math.sqrt(variance / len(gaps)), len(gaps))
    ours, theirs = list(values.values()), list(baseline.values())
    variance = max(_variance(ours) / len(ours) + _variance(theirs) / len(theirs), least_variance / fewer)
    return Difference(statistics.fmean(ours) - statistics.fmean(theirs), math.sqrt(variance), fewer)


def verdict_of(interval: tuple[float, float], sign: int, margin: float | None) -> Verdict:
    """Returns the verdict for a difference's interval. `sign` is -1 where higher is better."""
    low, high = interval
    if margin is not None and -margin <= low and high <= margin:
        return "same"
    if low > 0 or high < 0:
        return "better" if sign * low < 0 else "worse"
    return "undecided"


@functools.lru_cache(maxsize=4096)
def _t_quantile(freedom: int, tail: float) -> float:
    """Returns the value that Student's t exceeds with probability `tail`."""
    from scipy.special import stdtrit  # imported here, since SciPy is slow to import

    return -float(stdtrit(freedom, tail))


def _variance(values: list[float]) -> float:
    mean = statistics.fmean(values)
    return math.fsum((value - mean) * (value - mean) for value in values) / (len(values) - 1)


def _step_between(values: list[float]) -> float:
    """Returns the largest step that divides all gaps between the values, or 0 if there is none.

    For example, accuracies on 100 test examples come in steps of 0.01.
    """
    distinct = sorted(set(values))
    finest = (distinct[-1] - distinct[0]) * _FINEST_STEP
    step = 0.0
    for low, high in itertools.pairwise(distinct):
        gap = high - low
        while gap > finest:  # Euclid's algorithm
            step, gap = gap, abs(math.remainder(step, gap))
    return step if step > 10 * finest else 0.0
