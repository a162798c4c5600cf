"""Reads a sweep's results from its output folder, and makes each run's record."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isorun.model.entries import AttemptConcluded, RunPlanned, SettingProposed
from isorun.model.history import AttemptHistory, RunHistory, SweepHistory
from isorun.model.metrics import TIME, from_strict, mean_of
from isorun.model.outcome import ENDED_WELL, AttemptWarning, Status, Verdict
from isorun.model.params import Params, label, only, version_key
from isorun.model.plan import Sweep
from isorun.store import journal, lock
from isorun.store.comparison import CodeComparison, identical_runs
from isorun.store.reading import SweepReader
from isorun.store.records import Attempt, CodeVersion, Record, RunWarning, StopPoint
from isorun.study import doubts
from isorun.study.code_versions import packages_of
from isorun.study.evidence import runs_repeated_by
from isorun.study.outcome import Outcome, totals_of
from isorun.study.ranking import Ranking
from isorun.study.selection import Selection
from isorun.study.summary import RunMetrics


class SearchName(NamedTuple):
    """Identifies one search, even if an earlier search in the journal has the same label."""

    label: str
    experiment: str  # the hash of its experiment's identity, which tells apart searches with the same label


class Results:
    """The results in an output folder, read once.

    With `sweep`, it holds the runs of that sweep file. Without, it holds every run in the journal.
    """

    def __init__(
        self,
        output: Path,
        sweep: Sweep | None = None,
        history: SweepHistory | None = None,
        *,
        only: Sequence[str] = (),
        rereads: bool = True,
    ) -> None:
        """With `rereads`, a run's log is parsed again if the `metrics` patterns have changed since it ran."""
        self.output = output
        self.sweep = sweep
        self.selection = Selection(only)
        # Check the lock both before and after reading the journal, so that a sweep that starts or ends meanwhile is not
        # taken for dead.
        live = lock.live_holder(output)
        self.sweep_history = history or journal.replay(output)
        self.live = bool(live or lock.live_holder(output))
        self.objective = sweep.objective if sweep else self.sweep_history.objective
        self._reader = SweepReader(output, self.sweep_history, sweep, rereads_logs=rereads)
        self.agenda = self._reader.agenda(self.selection) if sweep else None
        self.planned = self.agenda.runs if self.agenda else {}
        if self.agenda:
            self.runs = list(map(self.sweep_history.of, self.agenda.in_order()))
        else:
            self.runs = self.sweep_history.all_runs()
        self.has_stages = bool(sweep and sweep.stages) or any(run.plan.parent for run in self.runs)
        self.ranking = Ranking(self.sweep_history, self.objective)
        self.by_id = {run.plan.id: run for run in self.runs}
        self._positions = {id: at for at, id in enumerate(self.by_id)}
        self._swept = _distinguishing_params(run.plan for run in self.runs)
        self._versioned = _names_with_several_versions(run.plan for run in self.runs)
        self._proposals = {id: proposed for proposed in self.sweep_history.all_proposals() for id in proposed.runs}
        self._searched = _searched_params(self.sweep_history.all_proposals())
        self._in_file = self.planned or self.sweep_history.listed
        self._read: set[str] = set()  # the runs whose summaries are known to be up to date
        self._code = CodeComparison(output, self.sweep_history, self.runs)

    def records(self) -> list[Record]:
        """Returns each run's record, and adds the warnings for identical runs and for a missing objective."""
        records = {run.plan.id: self.record(run) for run in self.runs}
        for id, warning in [*identical_runs(self.runs), *self._missing_objectives(records)]:
            if all(known.kind != warning.kind for known in records[id].warnings):
                records[id].warnings.append(RunWarning(warning.kind, warning.text))
        return list(records.values())

    def selected(self, records: Iterable[Record]) -> list[Record]:
        """Returns the records that `--only` selects."""
        if not self.selection.globs:
            return list(records)
        return [
            record
            for record in records
            if self.selection.picks_run(self.by_id[record.id].plan, self.search_label(record.id))
        ]

    def record(self, run: RunHistory) -> Record:
        """Returns one run's record, without the warnings that `records` adds."""
        planned = self.planned.get(run.plan.id)
        outcome = self._outcome(run)
        ends = [self._end_of(run, attempt) for attempt in run.attempts]
        attempts = [self._attempt_record(run, attempt, end) for attempt, end in zip(run.attempts, ends, strict=True)]
        verdict = Verdict(run.status) if run.status in ("pending", "cancelled") else ends[-1].verdict
        totals: dict[str, Any] = totals_of(run)
        warnings = [
            *doubts.about_batch(run),
            *_latest_of_each_kind(ends, run.discarded),
            *doubts.about_curve(run, outcome, self.objective),
            *self._code.warnings(run, planned.experiment if planned else None),
            *filter(None, [self._warning_about_parent(run)]),
        ]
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
            metrics=from_strict(run.last_metrics),
            objective=outcome.value,
            **totals,
            warnings=[RunWarning(warning.kind, warning.text) for warning in warnings],
            attempts=attempts,
            best=from_strict(outcome.curve.best) if self.objective else None,
            stopped=stop.rule if stop else None,
            stopped_at=StopPoint(stop.report, stop.best, stop.leader, stop.leader_report, stop.leader_best)
            if stop
            else None,
            parent=run.plan.parent,
            version=run.plan.version,
        )

    def history(self, id: str) -> Iterator[dict[str, Any]]:
        """Yields every logged point of a run, in order."""
        for attempt, point in self._reader.files(self.by_id[id]).history():
            yield {"attempt": attempt, "time": point.pop(TIME), "metrics": point}

    def metrics_of(self, id: str, curves: Iterable[str]) -> RunMetrics:
        """Reads a run's metrics from its files.

        Those named in `curves` keep every value, and the others only their last, lowest and highest.
        """
        return self._reader.files(self.by_id[id]).metrics(set(curves))

    def shown_metrics(self, record: Record) -> dict[str, Any]:
        """Returns the metrics to show for a run, with the objective set to the value by which it ranks.

        Under `at: best`, the other metrics come from the step or epoch of that value. Otherwise they have their last
        values.
        """
        if not self.objective or record.objective is None:
            return record.metrics
        shown = record.metrics
        if record.best and self.objective.at == "best":
            elsewhere = set(self._outcome(self.by_id[record.id]).curve.elsewhere)
            shown = {name: value for name, value in shown.items() if name not in elsewhere} | record.best
        return shown | {self.objective.metric: record.objective}

    def ranks(self, records: Iterable[Record]) -> dict[str, int | None]:
        """Returns the rank of each of these records among them, keyed by run id, with the best first.

        A run that is not ranked has None.
        """
        ids = {record.id for record in records}
        return {run.plan.id: rank for run, rank in self.ranking.of_runs(self.in_file_order(ids))}

    def ranked(self, records: Iterable[Record]) -> list[Record]:
        """Returns the records in the order of the ranking, the best first."""
        by_id = {record.id: record for record in records}
        return [by_id[id] for id in self.ranks(by_id.values())]

    def in_file_order(self, ids: Iterable[str]) -> list[RunHistory]:
        """Returns these runs in the sweep file's order, which breaks ties in every table."""
        return [self.runs[at] for at in sorted(map(self._positions.__getitem__, ids))]

    def shown_params(self, id: str) -> Params:
        """Returns the params that distinguish a run from the other runs of its experiment.

        They include the params that distinguish its parent, and its `version` if the experiment has several.
        """
        plan = self.by_id[id].plan
        return self._shown_versions(plan) | plan.parent_params | only(plan.params, self._swept[plan.name])

    def parent_params(self, id: str) -> Params:
        """Returns the params that tell this run's parent apart from other parents."""
        return self.by_id[id].plan.parent_params

    def objective_when_chosen(self, id: str) -> float | None:
        """Returns the mean objective for which a stage's `top` chose this run's setting.

        Returns None unless this run trains that same setting again.
        """
        values = (self.ranking.outcome(run).value for run in runs_repeated_by(self.by_id[id], self.sweep_history))
        known = [value for value in values if value is not None]
        return mean_of(known) if known else None

    def has_seed(self, record: Record) -> bool:
        return "seed" in record.params or "seed" in self.parent_params(record.id)

    def has_diverged(self, record: Record) -> bool:
        return bool(self._outcome(self.by_id[record.id]).diverged)

    def reports_of(self, record: Record) -> int:
        """Returns how many values of the objective a run has reported."""
        return self._outcome(self.by_id[record.id]).curve.count

    def search_label(self, id: str) -> str | None:
        """Returns the label of the search that proposed a run, as `--only` takes it."""
        if self.agenda:
            progress = self.agenda.search_of.get(id)
            return progress.search.label if progress else None
        if not (proposed := self._proposals.get(id)):
            return None
        plan = self.by_id[id].plan
        in_grid = (name for name in plan.swept if name not in self._searched[proposed.experiment])
        return label(plan.name, plan.parent_params | only(proposed.params, in_grid))

    def search_of(self, record: Record) -> SearchName | None:
        """Returns the name of the search that proposed a run, or None if no search did.

        It differs from the name of any earlier search with the same label.
        """
        if not (text := self.search_label(record.id)):
            return None
        experiment = self.by_id[record.id].plan.experiment or ""
        if not self.agenda:
            fixed = (name for name in self._swept[record.name] if name not in {*self._searched[experiment], "seed"})
            text = label(record.name, self.parent_params(record.id) | only(record.params, fixed))
        return SearchName(text if record.id in self._in_file else f"{text} (no longer in the file)", experiment)

    def _shown_versions(self, plan: RunPlanned) -> Params:
        """Returns the `version` of a run and of each of its ancestors, as params to show.

        A version is left out if it is the only one that its experiment has.
        """
        shown: Params = {}
        ancestor = self.by_id.get(plan.id) if self._versioned else None
        prefix = ""
        while ancestor:
            if ancestor.plan.name in self._versioned:
                shown[prefix + version_key(ancestor.plan.params)] = ancestor.plan.version
            ancestor = self.by_id.get(ancestor.plan.parent or "")
            prefix = f"parent.{prefix}"
        return shown

    def _outcome(self, run: RunHistory) -> Outcome:
        """Returns the value that ranks a run, after reading its metrics again if the objective was edited."""
        planned = self.planned.get(run.plan.id)
        if run.plan.id not in self._read:
            self._read.add(run.plan.id)
            self._reader.bring_up_to_date(run, planned.experiment.patterns if planned else {})
        return self.ranking.outcome(run)

    def _warning_about_parent(self, run: RunHistory) -> AttemptWarning | None:
        """Returns a warning if this run's parent is no longer among the best, or its files have been deleted."""
        id = run.plan.id
        if id in self.sweep_history.superseded and id not in self._in_file:
            return doubts.SUPERSEDED
        if self.agenda and run.status not in ENDED_WELL and (cleaned := self.agenda.cleaned_ancestor(self.planned[id])):
            return doubts.parent_cleaned(self.sweep_history.runs[cleaned].plan)
        return None

    def _end_of(self, run: RunHistory, attempt: AttemptHistory) -> AttemptConcluded:
        """Returns an attempt's `AttemptConcluded` entry, or makes a stand-in if the journal has none.

        The stand-in's status is `running`, `cancelled` or `interrupted`.
        """
        if attempt.end:
            return attempt.end
        cut_short: Status = "cancelled" if attempt.cancel_requested else "interrupted"
        verdict = Verdict("running" if self.live and attempt is run.attempts[-1] else cut_short)
        warnings = list(attempt.early_warnings)
        return AttemptConcluded(id=run.plan.id, verdict=verdict, metrics=attempt.metrics, warnings=warnings)

    def _attempt_record(self, run: RunHistory, attempt: AttemptHistory, end: AttemptConcluded) -> Attempt:
        start = attempt.start
        given = attempt.start.checkpoint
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
            code=CodeVersion(start.code.commit, start.code.dirty, start.code.entry_hash, attempt.fingerprint),
            started=start.at,
            ended=end.at,
            resumed_from=f"{self.output}/{run.plan.dir}/{given.path}" if given and given.is_passed else None,
            config_file=start.config_file and f"{self.output}/{start.config_file}",
            packages=packages_of(self.sweep_history, attempt),
        )

    def _missing_objectives(self, records: dict[str, Record]) -> Iterator[tuple[str, AttemptWarning]]:
        """Yields a warning, with the run's id, for each finished run that has no number for the objective.

        A run that never logged it is skipped if no run of its experiment has a value, as when the experiment only
        prepares data.
        """
        ranked_ones = {self.by_id[id].plan.experiment for id, record in records.items() if record.objective is not None}
        for id, record in records.items():
            if self.objective and record.status == "ok" and record.objective is None:
                logged = record.metrics.get(self.objective.metric)
                if logged is not None or self.by_id[id].plan.experiment in ranked_ones:
                    yield id, doubts.missing_objective(self.objective, logged)


def _latest_of_each_kind(ends: list[AttemptConcluded], discarded: int) -> Iterator[AttemptWarning]:
    """Yields the warnings of each kind from the last attempt that gave that kind.

    The first `discarded` attempts do not count, because the last of them read another run's file. Of their warnings,
    only `shared_file`, which explains this, is kept.
    """
    by_kind: dict[str, list[AttemptWarning]] = {}
    for at, end in enumerate(ends):
        for kind in dict.fromkeys(warning.kind for warning in end.warnings):
            if at >= discarded or (kind == "shared_file" and kind not in by_kind):
                by_kind[kind] = [warning for warning in end.warnings if warning.kind == kind]
    return itertools.chain(*by_kind.values())


def _distinguishing_params(plans: Iterable[RunPlanned]) -> dict[str, tuple[str, ...]]:
    """Returns, for each experiment name, the params to show: those swept, and any others in which its runs differ."""
    first: dict[str, RunPlanned] = {}
    differing: dict[str, dict[str, None]] = {}
    for plan in plans:
        other = first.setdefault(plan.name, plan).setting_params
        own = plan.setting_params
        names = (name for name in other | own if other.get(name) != own.get(name))
        differing.setdefault(plan.name, {}).update(dict.fromkeys([*plan.swept, *names]))
    return {name: tuple(params) for name, params in differing.items()}


def _names_with_several_versions(plans: Iterable[RunPlanned]) -> set[str]:
    first: dict[str, Any] = {}
    return {plan.name for plan in plans if first.setdefault(plan.name, plan.version) != plan.version}


def _searched_params(proposals: Iterable[SettingProposed]) -> dict[str, set[str]]:
    """Returns, for each experiment, the params that have been in its search `space` at any time."""
    by_experiment: dict[str, set[str]] = defaultdict(set)
    for proposed in proposals:
        by_experiment[proposed.experiment].update(proposed.searched)
    return by_experiment
