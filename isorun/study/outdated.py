"""Which runs' files must be read again, as after an edit of the objective or of a pattern."""

from collections.abc import Iterator
from pathlib import PurePath

from msgspec import Struct

from isorun.model.history import AttemptHistory, RunHistory, SweepHistory
from isorun.model.metrics import MetricsFile, number
from isorun.model.patterns import as_written, fallback_in, patterns_hash
from isorun.model.plan import Objective, Sweep, experiments_in
from isorun.study.code_versions import metrics_files, other_code
from isorun.study.names import find_name
from isorun.study.outcome import is_for


class OutdatedRun(Struct, frozen=True):
    """All that it takes to read a run's files again."""

    run: RunHistory
    patterns: dict[str, str]
    objective: Objective | None
    files: list[MetricsFile]

    @classmethod
    def of(
        cls,
        history: SweepHistory,
        run: RunHistory,
        patterns: dict[str, str],
        objective: Objective | None,
        output: PurePath,
    ) -> "OutdatedRun":
        return cls(run, patterns, objective, metrics_files(history, run, output))


def outdated_runs(sweep: Sweep, history: SweepHistory) -> Iterator[OutdatedRun]:
    """Yields the runs whose metrics must be read again.

    It includes runs of searches, stages and races, which the sweep file does not list one by one. Their results can
    decide which further runs exist.
    """
    by_id = {run.id: run.experiment for run in sweep.runs}
    by_identity = {experiment.identity_hash: experiment for experiment in experiments_in(sweep.searches, sweep.stages)}
    by_identity |= {experiment.identity_hash: experiment for experiment in by_id.values() if experiment.race}
    for id, run in history.runs.items():
        experiment = by_id.get(id) or by_identity.get(run.plan.experiment or "")
        if experiment and is_outdated(history, run, experiment.patterns, sweep.objective):
            yield OutdatedRun.of(history, run, experiment.patterns, sweep.objective, sweep.output)


def is_outdated(history: SweepHistory, run: RunHistory, patterns: dict[str, str], objective: Objective | None) -> bool:
    """Returns whether the journal's summary of a run's metrics is out of date, or missing.

    That happens after an edit of the objective or a pattern, for example, and the run's files must then be read again.
    It is False while the run's last attempt has not ended.
    """
    if not run.attempts or not run.attempts[-1].end:
        return False
    if patterns and any(needs_rereading(attempt, patterns) for attempt in run.attempts[run.discarded :]):
        return True
    if not needs_summary(run, objective):
        return False
    curve = run.curve
    if not curve or not is_for(curve, objective):
        return True
    return (curve.attempts, curve.other_code) != (len(run.attempts), other_code(history, run))


def needs_summary(run: RunHistory, objective: Objective | None) -> bool:
    """Returns whether the journal needs a summary of this run's curve.

    It does if the run logged the objective. It also does if the run has several attempts and any metric, since the
    summary records whether training started over.
    """
    logged = [attempt.metrics.last for attempt in run.attempts[run.discarded :] if attempt.metrics.last]
    if len(run.attempts) > 1:
        return bool(logged)
    return bool(objective and logged and find_name(objective.metric, logged[0]))


def needs_rereading(attempt: AttemptHistory, patterns: dict[str, str]) -> bool:
    """Returns whether an ended attempt's metrics lack what these patterns would find in its log."""
    if not (patterns and attempt.end):
        return False
    written = as_written(patterns)
    fallback = fallback_in(patterns)
    found = attempt.metrics.last
    if attempt.patterns_hash is None:  # format 1 did not record its patterns
        has_written = all(number(found.get(name)) is not None for name in written)
    else:
        has_written = attempt.patterns_hash.partition(":")[0] == patterns_hash(written) or not written
    has_fallback = not fallback or attempt.patterns_hash == patterns_hash(patterns) or find_name(fallback, found)
    was_reading = bool(written) or ":" in (attempt.patterns_hash or "")
    if has_written and has_fallback and (attempt.end.log_is_read or not was_reading):
        return False
    return all(warning.kind != "log_erased" for warning in attempt.end.warnings)
