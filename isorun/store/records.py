"""A sweep's results, as `isorun results` prints them and `isorun.sweep` returns them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from isorun.metrics.summarizer import points_before, read_points, summarize
from isorun.metrics.tracked_names import TrackedNames
from isorun.model.entries import AttemptConcluded, RunPlanned
from isorun.model.history import AttemptHistory, RunHistory, SweepHistory
from isorun.model.metrics import NOTE, SOURCE, TIME, MetricSummary, from_strict
from isorun.model.outcome import ENDED_WELL, AttemptWarning, OomKind, Status, StopRule, Verdict
from isorun.model.plan import Objective, Params, Sweep, canonical, label, only, without_seed
from isorun.policy import trust
from isorun.policy.stages import with_later_runs
from isorun.policy.trust import AttemptResult
from isorun.store import journal, lock
from isorun.store.comparison import CodeComparison, experiments_of, identical_runs
from isorun.store.rereading import Rereading, needs_rereading


@dataclass(frozen=True, slots=True)
class RunWarning:
    kind: str
    text: str


@dataclass(frozen=True, slots=True)
class CodeVersion:
    commit: str | None
    dirty: bool | None
    entry_hash: str | None
    fingerprint: str | None = None


@dataclass(frozen=True, slots=True)
class StopPoint:
    report: int
    best: float | None
    leader: str | None
    leader_report: int | None
    leader_best: float | None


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
    resumed_from: str | None = None
    config_file: str | None = None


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
    best: dict[str, Any] | None = None
    stopped: StopRule | None = None
    stopped_at: StopPoint | None = None
    parent: str | None = None


class SearchName(NamedTuple):
    label: str
    experiment: str  # which tells apart versions that have one label


class Results:
    """An output folder, read once. With a sweep, its runs; without, every run that the folder knows."""

    def __init__(
        self, output: Path, sweep: Sweep | None = None, history: SweepHistory | None = None, *, rereads: bool = True
    ) -> None:
        """With `rereads`, the sweep's patterns are applied to logs that were read with others."""
        self.output, self.sweep = output, sweep
        # Asked on both sides of the replay, so that a sweep that starts or ends meanwhile is not taken for dead.
        live = lock.live_holder(output)
        self.sweep_history = history or journal.replay(output)
        self.live = bool(live or lock.live_holder(output))
        self.objective = sweep.objective if sweep else self.sweep_history.objective
        if sweep := sweep and with_later_runs(sweep, self.sweep_history):
            self.runs = [self.sweep_history.runs.get(run.id) or RunHistory(RunPlanned.of(run)) for run in sweep.runs]
        else:
            self.runs = self.sweep_history.all_runs()
        self.planned = {run.id: run for run in sweep.runs} if sweep else {}
        self._plans = {run.plan.id: run.plan for run in self.runs}
        self._swept = _distinguishing_params(self._plans.values())
        self._rereads = rereads
        self._experiments = {run.id: run.experiment for run in sweep.runs} if sweep else {}
        self._searched = _searched_params(self.sweep_history)
        self._in_file = set(self.planned or self.sweep_history.listed)
        self._superseded = self.sweep_history.superseded - self._in_file
        self._experiment_keys = experiments_of(self.runs, self._experiments, self.sweep_history.listed)
        self._code = CodeComparison(output, self.sweep_history, self.runs)

    def records(self) -> list[Record]:
        records = {run.plan.id: self.record(run) for run in self.runs}
        for id, warning in [*identical_runs(self.runs, self._experiment_keys), *self._missing_objectives(records)]:
            if all(known.kind != warning.kind for known in records[id].warnings):
                records[id].warnings.append(RunWarning(warning.kind, warning.text))
        return list(records.values())

    def record(self, run: RunHistory) -> Record:
        """Without the warnings that take every other record to find."""
        ends = [self._end_of(run, attempt) for attempt in run.attempts]
        attempts = [self._attempt(run, attempt, end) for attempt, end in zip(run.attempts, ends, strict=True)]
        verdict = Verdict(run.status) if run.status in ("pending", "cancelled") else ends[-1].verdict
        result = trust.combine(list(self._results_of(run, [end.metrics for end in ends])), self.objective)
        spans = [attempt.ended - attempt.started for attempt in attempts if attempt.ended]
        code_changed = self._code.warning(run, self._experiments.get(run.plan.id)) if attempts else None
        warnings = [*_batch_warnings(run, ends), *_latest_of_each_kind(ends), *result.warnings, code_changed]
        warnings += [trust.SUPERSEDED] if run.plan.id in self._superseded else []
        stop = run.attempts[-1].stopped_by if run.status in ENDED_WELL else None
        return Record(
            id=run.plan.id,
            name=run.plan.name,
            dir=f"{self.output}/{run.plan.dir}",
            status=verdict.status,
            oom=verdict.oom,
            error=verdict.error,
            params=run.plan.params,
            used=attempts[-1].params if attempts else run.plan.params,
            metrics=from_strict(result.last),
            objective=result.objective,
            seconds=round(sum(spans), 3) if spans else None,
            peak_gpu_bytes=_highest(end.usage.gpu for end in ends),
            peak_host_bytes=_highest(end.usage.host for end in ends),
            warnings=[RunWarning(warning.kind, warning.text) for warning in warnings if warning],
            attempts=attempts,
            best=from_strict(result.best),
            stopped=stop.rule if stop else None,
            stopped_at=StopPoint(stop.report, stop.best, stop.leader, stop.leader_report, stop.leader_best)
            if stop
            else None,
            parent=run.plan.parent,
        )

    def history(self, id: str) -> Iterable[dict[str, Any]]:
        """Every logged point of a run, in order."""
        if not (run := self.sweep_history.runs.get(id)):
            return
        for count, attempt in enumerate(run.attempts, 1):
            trackers = TrackedNames()
            for point, _ in map(trackers.take, self._points_of(run, attempt)):
                point.pop(SOURCE, None)
                if point and NOTE not in point:
                    yield {"attempt": count, "time": point.pop(TIME, None), "metrics": point}

    def shown_params(self, id: str) -> Params:
        """Those that tell a run apart from the others of its name, its parent's among them."""
        plan = self._plans[id]
        return plan.parent_params | only(plan.params, self._swept[plan.name])

    def parent_params(self, id: str) -> Params:
        """Those that tell its parent apart."""
        return self._plans[id].parent_params

    def has_seed(self, record: Record) -> bool:
        return "seed" in record.params or "seed" in self.parent_params(record.id)

    def setting_of(self, record: Record) -> Hashable:
        """The same for runs that the sweep file tells apart only by their seed, or by their parents' seeds."""
        if not self.has_seed(record):
            return record.id
        params = canonical(without_seed(record.params))
        return self._experiment_keys[record.id], params, *self._ancestry(record.parent)

    def conditions_of(self, record: Record) -> Hashable:
        """What can differ among the seeds of a setting: their code and their effective batch."""
        has_other_batch = any(warning.kind == "batch_changed" for warning in record.warnings)
        run = self.sweep_history.runs.get(record.id)
        return has_other_batch and canonical(without_seed(record.used)), self._code.version_of(run) if run else ()

    def _ancestry(self, id: str | None) -> Iterator[Hashable]:
        """The setting of each run from this one up."""
        while id in self.sweep_history.runs:
            plan = self.sweep_history.runs[id].plan
            yield plan.experiment, canonical(without_seed(plan.params))
            id = plan.parent

    def reports_of(self, record: Record) -> int:
        """How many values of the objective it has logged."""
        ends = (attempt.end for attempt in self.sweep_history.runs[record.id].attempts) if record.attempts else ()
        return sum(end.metrics.objective.count for end in ends if end and end.metrics.objective)

    def search_of(self, record: Record) -> SearchName | None:
        """The search that proposed it."""
        experiment = self._experiments.get(record.id)
        searched = experiment.searched if experiment else self._searched.get(record.id)
        if not searched:
            return None
        swept = experiment.swept if experiment else self._swept[record.name]
        fixed = only(record.params, (name for name in swept if name not in (*searched, "seed")))
        text = label(record.name, self.parent_params(record.id) | fixed)
        text += "" if record.id in self._in_file else " (no longer in the file)"
        return SearchName(text, self._experiment_keys[record.id])

    def _results_of(self, run: RunHistory, summaries: list[MetricSummary]) -> Iterator[AttemptResult]:
        """Without the values of the objective that a later attempt went back over."""
        for at, (attempt, metrics) in enumerate(zip(run.attempts, summaries, strict=True)):
            if self.objective and at + 1 < len(summaries) and (redone := trust.redone_from(summaries, at)):
                points = points_before(self._points_of(run, attempt), self.objective.metric, redone)
                kept = summarize(points, self.objective)
                metrics = structs.replace(metrics, low=kept.low, high=kept.high, objective=kept.objective)
            is_final_code = not self._code.between(attempt.start, run.attempts[-1].start)
            yield AttemptResult(metrics, attempt.start.changes, is_final_code, attempt.start.checkpoint)

    def _points_of(self, run: RunHistory, attempt: AttemptHistory) -> Iterator[dict[str, Any]]:
        rereading = self._rereading(run, attempt)
        return rereading.points() if rereading else read_points(self.output / attempt.start.metrics)

    def _rereading(self, run: RunHistory, attempt: AttemptHistory) -> Rereading | None:
        experiment = self._experiments.get(run.plan.id) if self._rereads else None
        is_due = experiment and needs_rereading(self.output, attempt, experiment.patterns)
        return Rereading(self.output, run, attempt, experiment.patterns) if experiment and is_due else None

    def _end_of(self, run: RunHistory, attempt: AttemptHistory) -> AttemptConcluded:
        """With its metrics as the sweep's patterns and objective have them now."""
        if rereading := self._rereading(run, attempt):
            return attempt.end_after(rereading.entry(self.objective))
        if attempt.end and attempt.end.metrics.is_for(self.objective):
            return attempt.end
        metrics = summarize(read_points(self.output / attempt.start.metrics), self.objective, run.plan.params)
        if attempt.end:
            return structs.replace(attempt.end, metrics=metrics if metrics.last else attempt.end.metrics)
        cut_short: Status = "cancelled" if attempt.cancel_requested else "interrupted"
        verdict = Verdict("running" if self.live and attempt is run.attempts[-1] else cut_short)
        return AttemptConcluded(id=run.plan.id, verdict=verdict, metrics=metrics, warnings=list(attempt.early_warnings))

    def _attempt(self, run: RunHistory, attempt: AttemptHistory, end: AttemptConcluded) -> Attempt:
        start, given = attempt.start, attempt.start.checkpoint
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
            code=CodeVersion(start.code.commit, start.code.dirty, start.code.entry_hash, start.code.fingerprint),
            started=start.at,
            ended=end.at,
            resumed_from=f"{self.output}/{run.plan.dir}/{given.path}" if given and given.is_passed else None,
            config_file=start.config_file and f"{self.output}/{start.config_file}",
        )

    def _missing_objectives(self, records: dict[str, Record]) -> Iterator[tuple[str, AttemptWarning]]:
        """An experiment none of whose runs logs the objective, such as one that prepares data, is not meant to."""
        ranked_ones = {self._experiment_keys[id] for id, record in records.items() if record.objective is not None}
        for id, record in records.items():
            if self.objective and record.status == "ok" and record.objective is None:
                logged = record.metrics.get(self.objective.metric)
                if logged is not None or self._experiment_keys[id] in ranked_ones:
                    yield id, trust.missing_objective(self.objective, logged)


def _latest_of_each_kind(ends: list[AttemptConcluded]) -> Iterator[AttemptWarning]:
    """A later attempt's warnings replace earlier ones of the same kind."""
    by_kind: dict[str, list[AttemptWarning]] = {}
    for end in ends:
        for kind in dict.fromkeys(warning.kind for warning in end.warnings):
            by_kind[kind] = [warning for warning in end.warnings if warning.kind == kind]
    return itertools.chain(*by_kind.values())


def _batch_warnings(run: RunHistory, ends: list[AttemptConcluded]) -> list[AttemptWarning]:
    warnings = list(run.attempts[-1].start.warnings) if ends else []
    # An attempt that got somewhere may have left a checkpoint, and the later ones built on that.
    for count, (attempt, end) in enumerate(zip(run.attempts[:-1], ends, strict=False), 1):
        for warning in attempt.start.warnings if end.metrics.last or end.verdict.status == "interrupted" else []:
            if warning.kind == "batch_changed" and not any(one.kind == warning.kind for one in warnings):
                warnings.append(AttemptWarning(warning.kind, f"attempt {count} {warning.text}"))
    return warnings


def _distinguishing_params(plans: Iterable[RunPlanned]) -> dict[str, tuple[str, ...]]:
    """For each name, the params to show: those swept, and any in which runs of the same name differ."""
    first: dict[str, RunPlanned] = {}
    differing: dict[str, dict[str, None]] = {}
    for plan in plans:
        other = first.setdefault(plan.name, plan).params
        names = (name for name in other | plan.params if other.get(name) != plan.params.get(name))
        differing.setdefault(plan.name, {}).update(dict.fromkeys([*plan.swept, *names]))
    return {name: tuple(params) for name, params in differing.items()}


def _searched_params(history: SweepHistory) -> dict[str, set[str]]:
    """For each proposed run, the params that have been in its experiment's space at any time."""
    by_experiment: dict[str, set[str]] = defaultdict(set)
    for proposed in history.settings.values():
        by_experiment[proposed.experiment].update(proposed.searched)
    return {id: by_experiment[proposed.experiment] for proposed in history.settings.values() for id in proposed.runs}


def has_diverged(record: Record) -> bool:
    return any(warning.kind == "diverged" for warning in record.warnings)


def shown_metrics(record: Record, objective: Objective | None) -> dict[str, Any]:
    """The objective as it ranks. Beside a best value, the others as they were at that point, or else their last."""
    if not objective or record.objective is None:
        return record.metrics
    at_best = record.best if record.best and objective.at == "best" else {}
    return record.metrics | at_best | {objective.metric: record.objective}


def ranked(records: Iterable[Record], objective: Objective | None) -> list[Record]:
    """The best on top: finished runs, then pruned ones. Those that diverged follow healthy ones, and NaN is last."""
    sign = objective.sign if objective else 1

    def rank(record: Record) -> tuple[int, int, float]:
        value, by_status = record.objective, {"ok": 0, "pruned": 1}.get(record.status, 2)
        if value is None or math.isnan(value):
            return by_status, 2 if value is not None else 3, 0
        return by_status, has_diverged(record), sign * value

    return sorted(records, key=rank) if objective else list(records)


def _highest(sizes: Iterable[int | None]) -> int | None:
    return max(filter(None, sizes), default=None)
