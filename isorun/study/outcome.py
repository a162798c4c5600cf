"""Works out a run's objective value, whether it diverged, and which requirements it misses."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from isorun.model.history import AttemptHistory, RunHistory
from isorun.model.metrics import CurveSummary, number
from isorun.model.plan import Objective, Requirement
from isorun.study.names import find_name

_SHOWS_DIVERGENCE = re.compile(r"(?i)(^|[^a-z])loss(_epoch|_step)?$|^loss/|grad(ient)?.?norm$")


class Outcome(NamedTuple):
    """A run's objective value, with what could rank it lower: divergence or a missed requirement."""

    curve: CurveSummary
    value: float | None  # the objective's best, last or mean value, as `at` says
    diverged: str | None  # the name of the metric that became NaN or infinite, if any
    # The requirements that it misses, each with the run's value.
    missed: tuple[tuple[Requirement, float | None], ...] = ()

    @property
    def is_sound(self) -> bool:
        """Returns whether the run has a finite objective, and did not diverge."""
        return self.value is not None and math.isfinite(self.value) and not self.diverged


def outcome_of(run: RunHistory, objective: Objective | None) -> Outcome:
    """Returns a run's objective value, whether it diverged, and the requirements that it misses.

    The value is None if the run's curve was summarized for another objective, until its files are read again.
    """
    curve = run.curve if run.curve and is_for(run.curve, objective) else CurveSummary()
    last: dict[str, Any] = {}
    for attempt in counted_attempts(run, curve):
        last |= attempt.metrics.last
    diverged = next((name for name, value in last.items() if _shows_divergence(name, value, objective)), None)
    if not objective or curve.metric is None:
        return Outcome(curve, None, diverged)
    # Fall back on the last value: there is no best or mean if all values were NaN, or were drawn over by a progress
    # bar.
    value = last.get(find_name(objective.metric, last) or objective.metric)
    if objective.at == "last" and curve.last is not None:
        value = curve.last
    elif objective.at == "best" and curve.best:
        value = curve.best[objective.metric]
    elif objective.at == "mean" and curve.mean is not None:
        value = curve.mean
        if not math.isfinite(float(value)):
            diverged = diverged or objective.metric
    missed = tuple(_missed(run, curve, last, objective)) if objective.require else ()
    return Outcome(curve, number(value), diverged, missed)


def at_best_point(run: RunHistory, curve: CurveSummary) -> dict[str, Any]:
    """Returns a run's metrics from the point where its objective was best.

    Metrics that belong to no one point, such as a final test score, are included with their last value.
    """
    elsewhere = set(curve.elsewhere)
    return {name: value for name, value in run.last_metrics.items() if name not in elsewhere} | (curve.best or {})


def totals_of(run: RunHistory) -> dict[str, float | None]:
    """Returns a run's time and peak memory, over all its attempts."""
    ended = [(attempt.start, attempt.end) for attempt in run.attempts if attempt.end]
    spans = [end.at - start.at for start, end in ended if end.at]
    return {
        "seconds": round(sum(spans), 3) if spans else None,
        "peak_gpu_bytes": max(filter(None, (end.usage.gpu for _, end in ended)), default=None),
        "peak_host_bytes": max(filter(None, (end.usage.host for _, end in ended)), default=None),
    }


def _missed(
    run: RunHistory, curve: CurveSummary, last: dict[str, Any], objective: Objective
) -> Iterator[tuple[Requirement, float | None]]:
    """Yields each requirement in `require` that the run misses, with the run's value or None.

    A metric that was never logged counts as a miss, unless the run did not finish or belongs to a stage. Nor does a run
    without a GPU miss a limit on `peak_gpu_bytes`.
    """
    values = totals_of(run) | last | ((curve.best or {}) if objective.at == "best" else {})
    for required in objective.require:
        if (value := number(values.get(required.name))) is None:
            is_unmeasured = required.name == "peak_gpu_bytes" and run.attempts and not run.attempts[-1].start.gpus
            if run.status == "ok" and not run.plan.parent and not is_unmeasured:
                yield required, None
        elif not required.is_met_by(value):
            yield required, value


def counted_attempts(run: RunHistory, curve: CurveSummary) -> list[AttemptHistory]:
    """Returns the attempts that led to the run's final model."""
    since_restart = range(max(curve.first_attempt, run.discarded), len(run.attempts))
    return [run.attempts[at] for at in since_restart if at not in curve.other_code]


def is_for(curve: CurveSummary, objective: Objective | None) -> bool:
    """Returns whether a saved summary of a curve was made for this objective."""
    return objective is None or (curve.metric, curve.goal, curve.window) == (
        objective.metric,
        objective.goal,
        objective.window,
    )


def _shows_divergence(name: str, value: Any, objective: Objective | None) -> bool:
    if not isinstance(value, str) or math.isfinite(number(value) or 0):
        return False
    return bool(_SHOWS_DIVERGENCE.search(name) or (objective and name == objective.metric))
