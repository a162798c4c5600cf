"""Estimates the memory that a search's next run needs, from its earlier runs.

Each run of a search has different params, so no earlier measurement applies directly.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from isorun.model.axis import comparable, is_number
from isorun.model.history import AttemptHistory
from isorun.model.outcome import ENDED_WELL, MemoryProfile
from isorun.model.params import Params
from isorun.model.plan import Experiment
from isorun.policy.memory.memory_profiles import booking_for, memory_params
from isorun.policy.memory.recovery import is_crowded

_MIN_ERROR = 0.05  # the least error to assume for an estimate. It is a difference of logarithms, so about 5%
_STANDARD_ERRORS = 2.0
_LARGEST_LOGARITHM = 50.0
# The constant feature of the regression. It is large so that the regularization barely pulls the intercept towards
# zero.
_INTERCEPT = 50.0


class MeasuredRun(NamedTuple):
    """A search's earlier run with the GPU memory that it needed, from which a new run's need is estimated."""

    params: Params
    needs: list[tuple[Params, int]]  # for each attempt: its params, and the bytes that it needed on each GPU
    profile: MemoryProfile

    @classmethod
    def of(cls, params: Params, attempts: Sequence[AttemptHistory], profile: MemoryProfile) -> "MeasuredRun":
        """Returns a run's params with the GPU memory that each of its attempts needed."""
        return cls(
            params,
            [(params | attempt.start.changes, need) for attempt in attempts if (need := _gpu_memory_needed(attempt))],
            profile,
        )


def _gpu_memory_needed(attempt: AttemptHistory) -> int | None:
    if not (end := attempt.end):
        return None
    if end.verdict.oom == "gpu" and end.oom_details and not is_crowded(end.oom_details):
        return end.oom_details.needed or end.oom_details.room  # it ran out of memory, so it needs at least this much
    return end.usage.gpu if end.verdict.status in ENDED_WELL else None


def first_profile(experiment: Experiment, setting: Params, measured: Sequence[MeasuredRun]) -> MemoryProfile:
    """Returns the memory profile that a new setting starts with, from the search's earlier runs.

    If an earlier run recovered from an OOM, say with a bigger GPU, the new setting starts with the same fix. That
    applies only if each param that affects memory is at least as large in the new setting as in that run.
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
    """Returns a high estimate of the GPU memory that a setting needs, in bytes.

    It fits a Bayesian linear regression of log memory on log params, and adds two standard errors. The prior lets
    memory scale as a param to any power from about -2 to 2. So the estimate is generous for a setting unlike those
    measured, or while the fit is poor.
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
    """Yields the feature columns for the memory regression, with one value for each setting.

    A numeric param that varies gets one column, on a log-like scale. Any other param that varies gets a one-hot column
    for each value.
    """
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
