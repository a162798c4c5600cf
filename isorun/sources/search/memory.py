"""What the runs of a search so far say about the memory that its next one needs. No two of them are alike."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from isorun.model.axis import comparable, is_number
from isorun.model.history import AttemptHistory
from isorun.model.outcome import ENDED_WELL, MemoryProfile
from isorun.model.plan import Experiment, Params
from isorun.policy.memory.memory_profiles import booking_for, memory_params
from isorun.policy.memory.recovery import is_crowded

_MIN_ERROR = 0.05  # in log space, so about 5%
_STANDARD_ERRORS = 2.0
_LARGEST_LOGARITHM = 50.0
_INTERCEPT = 50.0  # the intercept's column, so large that the prior does not pull it towards zero


class MeasuredRun(NamedTuple):
    params: Params
    needs: list[tuple[Params, int]]  # an attempt's params, and bytes on each GPU
    profile: MemoryProfile

    @classmethod
    def of(cls, params: Params, attempts: Sequence[AttemptHistory], profile: MemoryProfile) -> "MeasuredRun":
        return cls(
            params,
            [(params | attempt.start.changes, need) for attempt in attempts if (need := _gpu_memory_needed(attempt))],
            profile,
        )


def _gpu_memory_needed(attempt: AttemptHistory) -> int | None:
    if not (end := attempt.end):
        return None
    if end.verdict.oom == "gpu" and end.oom_details and not is_crowded(end.oom_details):
        return end.oom_details.needed or end.oom_details.room  # a lower bound
    return end.usage.gpu if end.verdict.status in ENDED_WELL else None


def first_profile(experiment: Experiment, setting: Params, measured: Sequence[MeasuredRun]) -> MemoryProfile:
    """Returns the memory profile that a new setting starts with.

    What helped a run after an OOM is passed on to every setting that is at least as large.
    """
    own = memory_params(experiment, setting)
    batch = experiment.batch
    batch_names = {batch.param, batch.accumulate} if batch else set()
    ceilings: dict[str, int] = {}
    smaller = []
    for run in measured:
        larger_in = set(_larger_or_different(memory_params(experiment, run.params), own))
        smaller += [] if larger_in else [run.profile]
        if larger_in <= batch_names:
            for hardware, size in run.profile.ceilings.items():
                ceilings[hardware] = min(size, ceilings.get(hardware, size))
    needs = [(memory_params(experiment, params), need) for run in measured for params, need in run.needs]
    return MemoryProfile(
        expandable=any(profile.expandable for profile in smaller),
        gpu_size=max((profile.gpu_size for profile in smaller), default=0),
        estimate=booking_for(estimate_need(own, needs)) if needs and experiment.gpu_memory == "auto" else 0,
        ceilings=ceilings,
    )


def _larger_or_different(old: Params, new: Params) -> Iterator[str]:
    """Yields the params that are larger in `old` than in `new`, and any non-numeric ones that differ."""
    for name in old.keys() | new.keys():
        ours, theirs = old.get(name), new.get(name)
        if ours > theirs if is_number(ours) and is_number(theirs) else comparable(ours) != comparable(theirs):  # type: ignore[operator]
            yield name


def estimate_need(params: Params, needs: Sequence[tuple[Params, int]]) -> int:
    """Returns an upper bound on a setting's memory, from a Bayesian linear regression of log memory on the log params.

    Before any evidence, a param is taken to multiply the need by anything up to its square, either way. The bound is
    therefore loose for a setting unlike those measured, and for as long as the line fits them badly.
    """
    import numpy as np

    columns = list(_features([*(known for known, _ in needs), params]))
    every_row = np.array([[_INTERCEPT] * (len(needs) + 1), *columns]).T
    rows = every_row[:-1]
    new = every_row[-1]
    targets = np.log([need for _, need in needs])
    covariance = np.linalg.inv(rows.T @ rows / _MIN_ERROR**2 + np.eye(len(new)))
    slopes = covariance @ rows.T @ targets / _MIN_ERROR**2
    leverage = np.einsum("ij,jk,ik->i", rows, covariance, rows) / _MIN_ERROR**2
    misfit = np.mean((targets - rows @ slopes) ** 2 / np.maximum(1 - leverage, 1e-6)) / _MIN_ERROR**2
    error = math.sqrt((new @ covariance @ new + _MIN_ERROR**2) * max(1.0, misfit))
    return round(math.exp(min(new @ slopes + _STANDARD_ERRORS * error, _LARGEST_LOGARITHM)))


def _features(settings: Sequence[Params]) -> Iterator[list[float]]:
    """Yields one column for each number that varies, and one for each value of any other param."""
    for name in dict.fromkeys(name for setting in settings for name in setting):
        values: list[Any] = [setting.get(name) for setting in settings]
        if len(kinds := dict.fromkeys(map(comparable, values))) == 1:
            continue
        numbers = [value for value in values if is_number(value)]
        if numbers:
            scale = math.log if min(numbers) > 0 else math.asinh
            yield [scale(value) - scale(numbers[0]) if is_number(value) else 0 for value in values]
        others = {comparable(value) for value in values if not is_number(value)}
        yield from ([float(comparable(value) == kind) for value in values] for kind in kinds if kind in others)
