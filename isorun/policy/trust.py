"""Which of a run's values count, and the warnings for numbers that may not be what they seem."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from isorun.model.entries import RunPlanned
from isorun.model.metrics import COUNTERS, Counts, MetricSummary, ObjectiveSummary, counts_in, is_at_or_after, number
from isorun.model.outcome import AttemptWarning, Checkpoint
from isorun.model.plan import Objective, Params, as_text
from isorun.model.units import show_count

_SHOWS_DIVERGENCE = re.compile(r"(?i)(^|[^a-z])loss(_epoch|_step)?$|^loss/|grad(ient)?.?norm$")

SUPERSEDED = AttemptWarning("superseded", "its parent is no longer among the best; use the stage's newer runs")


class AttemptResult(NamedTuple):
    metrics: MetricSummary
    changes: Params  # to its params, by OOM recovery
    ran_final_code: bool
    checkpoint: Checkpoint | None = None  # that its folder held


class RunResult(NamedTuple):
    last: dict[str, Any]
    best: dict[str, Any] | None
    objective: float | None
    warnings: list[AttemptWarning]


def combine(attempts: Sequence[AttemptResult], objective: Objective | None) -> RunResult:
    """A run's values, from those of its attempts that led to its final model."""
    last = {name: value for attempt in attempts for name, value in attempt.metrics.last.items()}
    first_kept = last_restart([attempt.metrics for attempt in attempts])
    # A best value that other code produced, perhaps through its bug, must not rank this run.
    kept = [attempt.metrics for attempt in attempts[first_kept:] if attempt.ran_final_code]
    warnings = [*_divergence(kept, objective), *_inexact_resume(attempts[first_kept:], objective)]
    lost = (one.metrics.last for one in attempts[:first_kept] if one.ran_final_code)
    held = attempts[first_kept].checkpoint if first_kept else None
    if any(held or (objective and objective.metric in metrics) for metrics in lost):
        warnings.append(_restarted(held, attempts[first_kept - 1].checkpoint))
    if objective is None:
        return RunResult(last, None, None, warnings)
    logged = [metrics.objective for metrics in kept if metrics.objective and metrics.objective.count]
    if objective.at == "mean" and logged:
        warnings += (one for one in _doubts_about_mean(kept, logged) if all(one.kind != it.kind for it in warnings))
    pick = max if objective.goal == "max" else min
    best = pick(filter(None, (one.best for one in logged)), key=lambda at: float(at[objective.metric]), default=None)
    final = next((one.last[objective.metric] for one in reversed(kept) if objective.metric in one.last), None)
    # If an old attempt's points have been deleted, its lowest and highest values are still in the journal.
    extremes = [(one.high if objective.goal == "max" else one.low).get(objective.metric) for one in kept]
    at_best = pick((value for value in extremes if value is not None), key=float, default=final)
    value = {"best": at_best, "last": final, "mean": _mean(logged) if logged else final}[objective.at]
    return RunResult(last, best, number(value), warnings)


def _restarted(checkpoint: Checkpoint | None, before: Checkpoint | None) -> AttemptWarning:
    if not checkpoint and before and before.is_passed:
        fix = f"{before.path} could not be loaded, so keep more than one checkpoint"
    elif not checkpoint:
        fix = "save checkpoints in {run_dir}, and load them or set `resume`"
    elif checkpoint.is_passed:
        fix = f"it was told to resume from {checkpoint.path}, so check that the program obeys the `args` of `resume`"
    else:
        fix = f"its folder held {checkpoint.path}, so set `resume`, with a `from` that matches such files"
    return AttemptWarning("restarted", f"a later attempt started over, so the earlier values do not count; {fix}")


def _doubts_about_mean(kept: Sequence[MetricSummary], logged: Sequence[ObjectiveSummary]) -> Iterator[AttemptWarning]:
    name = logged[0].metric
    if len(logged) > 1 and not any(map(_first_counts, kept)):
        text = "several attempts are in its mean, and may have logged the same folds; log `fold` too, or pass --fresh"
        yield AttemptWarning("restarted", text)
    if any(one.non_numbers for one in logged):
        yield AttemptWarning(
            "no_objective", f"some values of `{name}` are not numbers, and its mean lacks them; see its log"
        )
    if not math.isfinite(_mean(logged)):
        yield AttemptWarning("diverged", f"a value of `{name}` is not finite, and so neither is its mean; see its log")


def _mean(logged: Sequence[ObjectiveSummary]) -> float:
    if len(logged) == 1:
        return float(logged[0].mean)
    return sum(float(one.mean) * one.averaged for one in logged) / sum(one.averaged for one in logged)


def last_restart(attempts: Sequence[MetricSummary]) -> int:
    """The position of the last attempt that began again from where the run had begun."""
    first = next((at for at, metrics in enumerate(attempts) if metrics.last), len(attempts))
    return max((at for at in range(first + 1, len(attempts)) if _starts_over(attempts[first], attempts[at])), default=0)


def _starts_over(first: MetricSummary, later: MetricSummary) -> bool:
    if later.notes:  # a Trainer has said that it resumed
        return False
    if (went_back := is_at_or_after(_first_counts(first), _first_counts(later))) is not None:
        return went_back
    values = [one.objective.first for one in (first, later) if one.objective and one.objective.count]
    return len(values) == 2 and values[0] == values[1]  # with no step to go by, a seeded run repeats itself


def _first_counts(metrics: MetricSummary) -> Counts:
    return metrics.first_counts or counts_in(metrics.low)  # format 1 has only the latter


def redone_from(attempts: Sequence[MetricSummary], at: int) -> Counts | None:
    """Where a later attempt took over, if it resumed from a checkpoint that is older than this one's last report."""
    own, later = attempts[at].objective, (one.objective for one in attempts[at + 1 :])
    if not own or at < last_restart(attempts):
        return None
    overlapping = (one.first_at for one in later if one and is_at_or_after(own.last_at, one.first_at))
    return min(overlapping, key=lambda counts: [counts.get(name, 0) for name in COUNTERS], default=None)


def _divergence(kept: Sequence[MetricSummary], objective: Objective | None) -> Iterator[AttemptWarning]:
    for name, value in {name: value for metrics in kept for name, value in metrics.last.items()}.items():
        ended_badly = isinstance(value, str) and not math.isfinite(number(value) or 0)
        if ended_badly and (_SHOWS_DIVERGENCE.search(name) or (objective and name == objective.metric)):
            fix = "lower the learning rate, clip the gradients, or use bf16 in place of fp16"
            yield AttemptWarning("diverged", f"`{name}` ended as {value}, so it ranks below healthy runs; {fix}")
            return


def _inexact_resume(attempts: Sequence[AttemptResult], objective: Objective | None) -> Iterator[AttemptWarning]:
    for at, attempt in enumerate(attempts):
        if "resumed_mid_epoch" in attempt.metrics.notes and any(
            one.changes != attempt.changes for one in attempts[:at]
        ):
            why = "Lightning resumed in mid-epoch by its count of batches, but at another batch size"
            fix = "save checkpoints only at an epoch's end, or pass --fresh with the smaller batch"
            yield AttemptWarning("inexact_resume", f"{why}, so it took another number of steps; {fix}")
            return
    if objective and objective.metric == "train_loss" and attempts and "trainer_resumed" in attempts[-1].metrics.notes:
        why = "the Trainer's `train_loss` sums only the steps since it resumed, and so is too low"
        yield AttemptWarning("inexact_resume", f"{why}; rank by `eval_loss` or `loss`")


def missing_objective(objective: Objective, logged: Any) -> AttemptWarning:
    if logged is None:
        text = f"it logged no `{objective.metric}`, as other runs did, and is not ranked; see its log"
    else:
        shown, fix = as_text(logged)[:40], "log one number, or narrow the pattern"
        text = f"`{objective.metric}` is {shown!r}, not a number, so it is not ranked; {fix}"
    return AttemptWarning("no_objective", text)


def no_effect(run: RunPlanned, twin: RunPlanned) -> AttemptWarning:
    """For two runs of one experiment that logged identical values."""
    names = sorted(name for name in run.params | twin.params if run.params.get(name) != twin.params.get(name))
    fix = "check that the program sets no seed of its own" if names == ["seed"] else "check that the program uses that"
    differ = " and ".join(f"`{name}`" for name in names) or "their parent"
    return AttemptWarning("no_effect", f"runs of `{run.name}` that differ in {differ} logged identical values; {fix}")


def code_changed(files: Sequence[str], *, between: str, fix: str) -> AttemptWarning:
    named = ", ".join(files[:5]) + (f" and {show_count(len(files) - 5, 'more file')}" if len(files) > 5 else "")
    return AttemptWarning("code_changed", f"{named} changed {between}; {fix}")
