"""Compares settings with a baseline, giving each a confidence interval and a verdict.

The intervals are widened for the number of comparisons, so that with 95% confidence all of them are right at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from isorun.study.evidence import Sample
from isorun.study.intervals import Verdict, difference_of, risk_of_each, verdict_of


class Comparison(NamedTuple):
    """How one setting compares with the baseline: the verdict, and the difference with its interval."""

    verdict: Verdict
    difference: float | None = None
    interval: tuple[float, float] | None = None
    seeds_needed: int | None = None  # how many seeds each of the two settings needs in all, roughly, to reach a verdict


def compare_all(samples: Sequence[Sample], baseline: int, sign: int, margin: float | None) -> list[Comparison]:
    """Returns each sample's comparison with the sample at index `baseline`.

    Each sample must have a mean. `sign` is -1 if higher is better, and `margin` is a difference too small to matter.
    """
    scores = [(sample.tier, sign * (sample.mean or 0)) for sample in samples]
    is_picked = scores[baseline] in (min(scores), max(scores))
    risk = risk_of_each(len(samples), max(sample.looks for sample in samples), is_baseline_picked=is_picked)
    return [
        Comparison("baseline", 0.0) if at == baseline else compare(sample, samples[baseline], risk, sign, margin)
        for at, sample in enumerate(samples)
    ]


def compare(sample: Sample, baseline: Sample, risk: float, sign: int, margin: float | None) -> Comparison:
    """Returns a setting's difference from the baseline, with its interval and verdict.

    `risk` is the chance of error allowed to this one comparison.
    """
    gap = (sample.mean or 0) - (baseline.mean or 0)
    if not (difference := difference_of(sample.values, baseline.values)):
        return Comparison("undecided", gap)
    low, high = difference.interval(risk)
    # The interval may be computed from only the seeds that both settings have, while `gap` uses all seeds. So widen the
    # interval until it includes `gap`.
    interval = min(low, gap), max(high, gap)
    verdict = verdict_of(interval, sign, margin)
    # A seed that gave no result could have been the setting's worst, so give no verdict in that setting's favour.
    favoured = {"better": [sample], "worse": [baseline], "same": [sample, baseline]}.get(verdict, [])
    if any(side.lacks_a_seed for side in favoured):
        return Comparison("undecided", gap, interval)
    needed = difference.seeds_needed(risk, sign, margin) if verdict == "undecided" else None
    return Comparison(verdict, gap, interval, needed)
