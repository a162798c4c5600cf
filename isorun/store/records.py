"""A sweep's results, as `isorun results` prints them and `isorun.sweep` returns them."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isorun.config.code import file_hash
from isorun.model.entries import AttemptConcluded, RunPlanned
from isorun.model.history import AttemptHistory, RunHistory, SweepHistory
from isorun.model.metrics import TIME, MetricSummary, from_strict, number
from isorun.model.outcome import OomKind, Status, Verdict
from isorun.model.plan import Objective, Params, Sweep
from isorun.store import folder, journal, lock


@dataclass(frozen=True, slots=True)
class RunWarning:
    kind: str
    text: str


@dataclass(frozen=True, slots=True)
class CodeVersion:
    commit: str | None
    dirty: bool | None
    entry_hash: str | None


@dataclass(frozen=True, slots=True)
class Attempt:
    status: Status
    oom: OomKind | None
    params: Params
    reason: str
    node: str
    gpus: list[int]
    exit_code: int | None
    released: bool | None
    log: str
    code: CodeVersion
    started: float
    ended: float | None


@dataclass(frozen=True, slots=True)
class Record:
    """One run. docs/results.md describes each field."""

    id: str
    name: str
    dir: str
    status: Status
    oom: OomKind | None
    error: str | None
    params: Params
    used: Params
    metrics: dict[str, Any]
    objective: float | None
    seconds: float | None
    peak_gpu_bytes: int | None
    peak_host_bytes: int | None
    warnings: list[RunWarning]
    attempts: list[Attempt]


class Results:
    """An output folder, read once. With a sweep, its runs; without, every run that the folder knows."""

    def __init__(self, output: Path, sweep: Sweep | None = None, history: SweepHistory | None = None) -> None:
        self.output = output
        # Asked on both sides of the replay, so that a sweep that starts or ends meanwhile is not taken for dead.
        live = lock.live_holder(output)
        self.sweep_history = history or journal.replay(output)
        self.live = bool(live or lock.live_holder(output))
        self._hash_now = functools.cache(file_hash)
        self._experiments = {run.id: run.experiment for run in sweep.runs} if sweep else {}
        self.objective = sweep.objective if sweep else self.sweep_history.objective
        self.runs = self.sweep_history.all_runs()
        if sweep:
            self.runs = [self.sweep_history.runs.get(run.id) or RunHistory(RunPlanned.of(run)) for run in sweep.runs]
        self.swept = _distinguishing_params([run.plan for run in self.runs])

    def records(self) -> list[Record]:
        return [self.record(run) for run in self.runs]

    def record(self, run: RunHistory) -> Record:
        ends = [self._end_of(attempt, is_last=attempt is run.attempts[-1]) for attempt in run.attempts]
        attempts = [self._attempt(run, attempt, end) for attempt, end in zip(run.attempts, ends, strict=True)]
        verdict = Verdict(run.status) if run.status in ("pending", "cancelled") else ends[-1].verdict
        summary = MetricSummary()
        for attempt, end in zip(attempts, ends, strict=True):
            # A best value that other code produced, perhaps through its bug, must not rank this run.
            same_code = attempt.code.entry_hash == attempts[-1].code.entry_hash
            summary.extend(end.metrics if same_code else MetricSummary(last=end.metrics.last))
        spans = [attempt.ended - attempt.started for attempt in attempts if attempt.ended]
        return Record(
            id=run.plan.id,
            name=run.plan.name,
            dir=f"{self.output}/{run.plan.dir}",
            status=verdict.status,
            oom=verdict.oom,
            error=verdict.error,
            params=run.plan.params,
            used=attempts[-1].params if attempts else run.plan.params,
            metrics=from_strict(summary.last),
            objective=objective_of(summary, self.objective),
            seconds=round(sum(spans), 3) if spans else None,
            peak_gpu_bytes=_highest(end.usage.gpu for end in ends),
            peak_host_bytes=_highest(end.usage.host for end in ends),
            warnings=self._warnings(run, ends),
            attempts=attempts,
        )

    def history(self, id: str) -> Iterable[dict[str, Any]]:
        """Every logged point of a run, in order."""
        run = self.sweep_history.runs.get(id)
        for count, attempt in enumerate(run.attempts if run else [], 1):
            for point in folder.read_points(self.output / attempt.start.metrics):
                yield {"attempt": count, "time": point.pop(TIME, None), "metrics": point}

    def _end_of(self, attempt: AttemptHistory, *, is_last: bool) -> AttemptConcluded:
        if attempt.end:
            return attempt.end
        cut_short: Status = "cancelled" if attempt.cancel_requested else "interrupted"
        return AttemptConcluded(
            id=attempt.start.id,
            verdict=Verdict("running" if self.live and is_last else cut_short),
            metrics=folder.summarize(self.output / attempt.start.metrics),
            warnings=list(attempt.early_warnings),
        )

    def _attempt(self, run: RunHistory, attempt: AttemptHistory, end: AttemptConcluded) -> Attempt:
        start = attempt.start
        return Attempt(
            status=end.verdict.status,
            oom=end.verdict.oom,
            params=run.plan.params | start.changes,
            reason=start.reason,
            node=start.node,
            gpus=start.gpus,
            exit_code=end.exit_code,
            released=end.released,
            log=f"{self.output}/{start.log}",
            code=CodeVersion(start.code.commit, start.code.dirty, start.code.entry_hash),
            started=start.at,
            ended=end.at,
        )

    def _warnings(self, run: RunHistory, ends: list[AttemptConcluded]) -> list[RunWarning]:
        by_kind: dict[str, list[RunWarning]] = {}
        for end in ends:  # a later attempt's warnings replace earlier ones of the same kind
            for kind in dict.fromkeys(warning.kind for warning in end.warnings):
                by_kind[kind] = [RunWarning(kind, warning.text) for warning in end.warnings if warning.kind == kind]
        return [*_batch_warnings(run, ends), *itertools.chain(*by_kind.values()), *self._code_warnings(run)]

    def _code_warnings(self, run: RunHistory) -> list[RunWarning]:
        start = run.attempts[-1].start if run.attempts else None
        if not start or not start.code.entry_hash:
            return []
        experiment = self._experiments.get(run.plan.id)
        if experiment and (sent := experiment.program.pickled) and sent.code_hash != start.code.entry_hash:
            hint = "to run it again, pass fresh=True or change `version`"
            return [RunWarning("code_changed", f"{experiment.program.function}() has changed since this ran; {hint}")]
        if not start.code_file:
            return []
        file = (experiment.code if experiment else None) or self.output / start.code_file
        if self._hash_now(file) in (None, start.code.entry_hash):
            return []
        hint = "to run it again, change `version` or pass --fresh"
        return [RunWarning("code_changed", f"{file.name} has changed since this ran; {hint}")]


def _batch_warnings(run: RunHistory, ends: list[AttemptConcluded]) -> list[RunWarning]:
    warnings = [RunWarning(warning.kind, warning.text) for warning in run.attempts[-1].start.warnings] if ends else []
    # An attempt that got somewhere may have left a checkpoint, and the later ones built on that.
    for count, (attempt, end) in enumerate(zip(run.attempts[:-1], ends, strict=False), 1):
        for warning in attempt.start.warnings if end.metrics.last or end.verdict.status == "interrupted" else []:
            if warning.kind == "batch_changed" and not any(one.kind == warning.kind for one in warnings):
                warnings.append(RunWarning(warning.kind, f"attempt {count} {warning.text}"))
    return warnings


def _distinguishing_params(plans: list[RunPlanned]) -> dict[str, tuple[str, ...]]:
    """For each run, the params to show: those swept, and any in which runs of the same name differ."""
    first: dict[str, RunPlanned] = {}
    differing: dict[str, dict[str, None]] = {}
    for plan in plans:
        other = first.setdefault(plan.name, plan).params
        names = (name for name in other | plan.params if other.get(name) != plan.params.get(name))
        differing.setdefault(plan.name, {}).update(dict.fromkeys([*plan.swept, *names]))
    by_name = {name: tuple(params) for name, params in differing.items()}
    return {plan.id: by_name[plan.name] for plan in plans}


def objective_of(summary: MetricSummary, objective: Objective | None) -> float | None:
    if objective is None or objective.metric not in summary.last:
        return None
    last = summary.last[objective.metric]
    best = (summary.low if objective.goal == "min" else summary.high).get(objective.metric, last)
    return number(last if objective.at == "last" else best)


def ranked(records: Iterable[Record], objective: Objective | None) -> list[Record]:
    """Finished runs first, the best on top. NaN ranks last."""
    sign = -1 if objective and objective.goal == "max" else 1

    def rank(record: Record) -> tuple[bool, int, float]:
        value = record.objective
        if value is None or math.isnan(value):
            return record.status != "ok", 1 if value is not None else 2, 0
        return record.status != "ok", 0, sign * value

    return sorted(records, key=rank) if objective else list(records)


def _highest(sizes: Iterable[int | None]) -> int | None:
    return max(filter(None, sizes), default=None)
