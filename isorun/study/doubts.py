"""The warnings for numbers that may not be what they seem."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from isorun.model.entries import RunPlanned
from isorun.model.history import AttemptHistory, RunHistory
from isorun.model.metrics import number
from isorun.model.outcome import ENDED_WELL, AttemptWarning, Checkpoint, WarningKind
from isorun.model.params import as_text
from isorun.model.plan import Objective, Requirement
from isorun.model.units import show_size
from isorun.study.outcome import Outcome, counted_attempts

SUPERSEDED = AttemptWarning("superseded", "its parent is no longer among the best; use the stage's newer runs")


def about_curve(run: RunHistory, outcome: Outcome, objective: Objective | None) -> Iterator[AttemptWarning]:
    """Yields the warnings that come from a run's curve, such as `diverged` and `restarted`."""
    curve = outcome.curve
    if outcome.diverged:
        yield _diverged_warning(run, outcome, outcome.diverged)
    if run.status in ENDED_WELL:
        yield from (_requirement_missed(required, value) for required, value in outcome.missed)
    yield from _inexact_resume(run.attempts[max(curve.first_attempt, run.discarded) :], objective)
    is_mean = objective is not None and objective.at == "mean"
    if restarted := _restarted(run, outcome, objective):
        yield restarted
    elif is_mean and curve.may_repeat:
        text = "several attempts are in its mean, and may have logged the same folds; log `fold` too, or pass --fresh"
        yield AttemptWarning("restarted", text)
    if is_mean and curve.count and curve.non_numbers:
        text = f"some values of `{curve.metric}` are not numbers, and its mean lacks them; see its log"
        yield AttemptWarning("no_objective", text)


def about_batch(run: RunHistory) -> list[AttemptWarning]:
    """Returns a run's warnings that out-of-memory recovery has split its batch or changed the batch size."""
    warnings = list(run.attempts[-1].start.warnings) if run.attempts else []
    for count, attempt in enumerate(run.attempts[run.discarded : -1], run.discarded + 1):
        # Keep the `batch_changed` warning of an earlier attempt that may have trained. That attempt could have left a
        # checkpoint, so its batch size affects the final model too.
        if attempt.metrics.last or not attempt.end or attempt.end.verdict.status == "interrupted":
            for warning in attempt.start.warnings:
                if warning.kind == "batch_changed" and all(known.kind != warning.kind for known in warnings):
                    warnings.append(AttemptWarning(warning.kind, f"attempt {count} {warning.text}"))
    return warnings


def _diverged_warning(run: RunHistory, outcome: Outcome, name: str) -> AttemptWarning:
    logged = (attempt.metrics.last for attempt in reversed(counted_attempts(run, outcome.curve)))
    value = next((last[name] for last in logged if name in last), None)
    if math.isfinite(number(value) or 0):
        return AttemptWarning("diverged", f"a value of `{name}` is not finite, and so neither is its mean; see its log")
    fix = "lower the learning rate, clip the gradients, or use bf16 in place of fp16"
    return AttemptWarning("diverged", f"`{name}` ended as {value}, so it ranks below healthy runs; {fix}")


def _requirement_missed(required: Requirement, value: float | None) -> AttemptWarning:
    """Returns the warning for a run that misses `require`.

    Its text is the same for all such runs, so that it is printed once.
    """
    show = show_size if required.name.endswith("_bytes") else "{:g}".format
    if value is None or math.isnan(value):
        why = f"it logged no number for `{required.name}`"
    elif required.min is not None and value < required.min:
        why = f"`{required.name}` is below {show(required.min)}"
    else:
        why = f"`{required.name}` is above {show(required.max or 0)}"
    return AttemptWarning("requirement_missed", f"{why}, so it ranks below the runs that meet `require`")


def _restarted(run: RunHistory, outcome: Outcome, objective: Objective | None) -> AttemptWarning | None:
    """Returns a warning if an attempt trained from the beginning and so lost earlier work, or else None.

    Work was lost if the run had a checkpoint, or had already logged the objective.
    """
    first = outcome.curve.first_attempt
    lost = [run.attempts[at] for at in range(run.discarded, first) if at not in outcome.curve.other_code]
    if not lost:
        return None
    held = run.attempts[first].start.checkpoint
    if not held and not any(objective and objective.metric in attempt.metrics.last for attempt in lost):
        return None
    fix = _advice_after_restart(held, run.attempts[first - 1].start.checkpoint)
    return AttemptWarning("restarted", f"a later attempt started over, so the earlier values do not count; {fix}")


def _advice_after_restart(checkpoint: Checkpoint | None, before: Checkpoint | None) -> str:
    """Returns advice on how to make a run resume instead of starting over.

    `checkpoint` is the newest checkpoint at the start of the attempt that started over, and `before` is the same for
    the previous attempt.
    """
    if not checkpoint and before and before.is_passed:
        return f"{before.path} could not be loaded, so keep more than one checkpoint"
    if not checkpoint:
        return "save checkpoints in {run_dir}, and load them or set `resume`"
    if checkpoint.is_passed:
        return f"it was told to resume from {checkpoint.path}, so check that the program obeys the `args` of `resume`"
    return f"its folder held {checkpoint.path}, so set `resume`, with a `from` that matches such files"


def _inexact_resume(attempts: Sequence[AttemptHistory], objective: Objective | None) -> Iterator[AttemptWarning]:
    """Yields a warning if resuming from a checkpoint has probably changed this run's result."""
    for at, attempt in enumerate(attempts):
        had_other_batch = any(earlier.start.changes != attempt.start.changes for earlier in attempts[:at])
        if "resumed_mid_epoch" in attempt.metrics.notes and had_other_batch:
            why = "Lightning resumed in mid-epoch by its count of batches, but at another batch size"
            fix = "save checkpoints only at an epoch's end, or pass --fresh with the smaller batch"
            yield AttemptWarning("inexact_resume", f"{why}, so it took another number of steps; {fix}")
            return
    if objective and objective.metric == "train_loss" and attempts and "trainer_resumed" in attempts[-1].metrics.notes:
        why = "the Trainer's `train_loss` sums only the steps since it resumed, and so is too low"
        yield AttemptWarning("inexact_resume", f"{why}; rank by `eval_loss` or `loss`")


def parent_cleaned(ancestor: RunPlanned) -> AttemptWarning:
    """Returns the warning for a run that needs files which `isorun clean` has deleted."""
    fix = f"to make them again, sweep once with --fresh --only {ancestor.id[:8]}"
    return AttemptWarning("parent_cleaned", f"it needs files of {ancestor.label} that `isorun clean` deleted; {fix}")


def missing_objective(objective: Objective, logged: Any) -> AttemptWarning:
    """Returns the warning for a run whose objective is missing, or is not a number."""
    if logged is None:
        text = f"it logged no `{objective.metric}`, as other runs did, and is not ranked; see its log"
    else:
        shown = as_text(logged)[:40]
        fix = "log one number, or narrow the pattern"
        text = f"`{objective.metric}` is {shown!r}, not a number, so it is not ranked; {fix}"
    return AttemptWarning("no_objective", text)


def no_effect(run: RunPlanned, twin: RunPlanned) -> AttemptWarning:
    """Returns the warning for two runs of one experiment that logged identical values."""
    names = sorted(name for name in run.params | twin.params if run.params.get(name) != twin.params.get(name))
    fix = "check that the program sets no seed of its own" if names == ["seed"] else "check that the program uses that"
    differ = " and ".join(f"`{name}`" for name in names) or "their parent"
    return AttemptWarning("no_effect", f"runs of `{run.name}` that differ in {differ} logged identical values; {fix}")


def changed(kind: WarningKind, names: Sequence[str], *, between: str, fix: str) -> AttemptWarning:
    """Returns the warning that files or packages changed. `kind` is `code_changed` or `environment_changed`."""
    named = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
    return AttemptWarning(kind, f"{named} changed {between}; {fix}. If that is harmless, list it in `ignore_changes`")
