"""Scores runs while a sweep is going, unfinished ones included, for early stopping and searches."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from isorun.model.history import RunHistory, SweepHistory
from isorun.model.params import canonical
from isorun.model.plan import Objective, Run
from isorun.study.best_so_far import BestSoFar
from isorun.study.early_stop import Leader
from isorun.study.ranking import Ranking

# The statuses whose logged values count. A run that timed out logged valid values until then.
_HAS_TRUE_VALUES = ("ok", "pruned", "timeout")

RunningCurves = dict[str, BestSoFar | None]  # by run id, as nodes send them. None for a run that has diverged


class Standings:
    """Tracks which run leads while the sweep runs. A score is the objective, signed so that lower is better."""

    def __init__(self, history: SweepHistory, objective: Objective | None, running: RunningCurves) -> None:
        self.ranking = Ranking(history, objective)
        self.running = running
        self._history = history
        self._objective = objective
        self._rivals: dict[str, Hashable] = {}  # a run's id → the key of the runs that early stopping compares it with
        # For each group of runs that compete in early stopping: (score, order of finishing, id) of its finished runs,
        # the best first.
        self._finished: dict[Hashable, list[tuple[float, int, str]]] = defaultdict(list)
        # Each group's runs that have started and not ended.
        self._unfinished: dict[Hashable, dict[str, None]] = defaultdict(dict)
        # For each group, the length of a full training: the most reports of any run that was not stopped early.
        self._full_lengths: dict[Hashable, int] = defaultdict(int)

    def update(self, run: Run) -> None:
        """Updates the records from which the leading run is found, after a run has changed.

        Call it for each new run, and whenever the journal changes for a run.
        """
        self.ranking.forget(run.id)
        known = self._history.runs.get(run.id)
        if not (run.experiment.early_stop and known and known.attempts):
            return
        group = self._rivals.get(run.id) or self._rivals.setdefault(run.id, _group_of_rivals(run))
        if not known.has_ended:
            self._unfinished[group][run.id] = None
            return
        self._unfinished[group].pop(run.id, None)
        # A run that failed ranks below every run that finishes, so it must not be the leader.
        outcome = self.ranking.outcome(known)
        if known.status == "ok" and outcome.is_sound and outcome.curve.improvements:
            finished = self._finished[group]
            bisect.insort(finished, (self._score_of_ended(known), len(finished), run.id))
            if not known.attempts[-1].early_stop:
                self._full_lengths[group] = max(self._full_lengths[group], outcome.curve.count)

    def score(self, id: str, *, when_stopped: bool = False) -> float | None:
        """Returns a run's score for a search to learn from, or None if it has none.

        The score is infinity if the run went wrong or missed a requirement of the objective.

        With `when_stopped`, a run that was stopped early is scored as it stood when that was decided. What it logged
        after that depends only on how fast the signal arrived.
        """
        run = self._history.runs.get(id)
        if not (self._objective and run) or run.status == "cancelled":
            return None
        if not run.has_ended:
            curve = self._curve_so_far(run)
            return curve.score if curve else None
        stop = run.attempts[-1].early_stop
        if when_stopped and stop and self._objective.at == "best" and not self.ranking.outcome(run).missed:
            return math.inf if stop.rule == "diverged" or stop.best is None else self.ranking.score(stop.best)
        return self._score_of_ended(run)

    def assured_score(self, id: str) -> float:
        """Returns an ended run's score, or the worst score that a running run can end with unless it fails.

        Returns infinity if nothing is certain yet. That is so for a running run if the objective has `require`, or an
        `at` other than `best`, since later values can still spoil the score.
        """
        run = self._history.runs.get(id)
        if not (self._objective and run):
            return math.inf
        if not run.has_ended and (self._objective.at != "best" or self._objective.require):
            return math.inf
        score = self.score(id)
        return math.inf if score is None else score

    def best_of(self, ids: Iterable[str]) -> tuple[float, str] | None:
        """Returns the best `assured_score` among these runs, with that run's id, or None.

        Only runs that ended `ok` or have not ended count.
        """
        runs = filter(None, map(self._history.runs.get, ids))
        scores = (
            (self.assured_score(run.plan.id), run.plan.id) for run in runs if run.status == "ok" or not run.has_ended
        )
        best = min(scores, key=lambda pair: pair[0], default=None)
        return best if best and best[0] < math.inf else None

    def leader_for(self, id: str) -> Leader | None:
        """Returns the run that early stopping compares run `id` with, or None.

        That is the best run of the same search, or without a search of the same experiment. Seeds of the run's own
        setting are left out.
        """
        if id not in self._rivals:
            return None
        group = self._rivals[id]
        runs = self._history.runs
        setting = self.ranking.setting_of(runs[id].plan)

        def is_rival(other: str) -> bool:
            return self.ranking.setting_of(runs[other].plan) != setting

        best_finished = next(([other] for _, _, other in self._finished[group] if is_rival(other)), [])
        if not (best := self.best_of([*best_finished, *filter(is_rival, self._unfinished[group])])):
            return None
        curve = self._curve_so_far(runs[best[1]])
        return Leader(best[1], curve, best[0], self._full_lengths[group]) if curve else None

    def _score_of_ended(self, run: RunHistory) -> float:
        """Returns an ended run's score, where lower is better.

        It is infinite if the run has no valid result, or misses a bound under `require`.
        """
        outcome = self.ranking.outcome(run)
        if outcome.value is None or not outcome.is_sound or outcome.missed or run.status not in _HAS_TRUE_VALUES:
            return math.inf
        return self.ranking.score(outcome.value)

    def _curve_so_far(self, run: RunHistory) -> BestSoFar | None:
        """Returns a run's best-so-far curve, or None if it has no finite value or has diverged.

        Between attempts it comes from the journal.
        """
        assert self._objective
        if run.plan.id in self.running:
            curve = self.running[run.plan.id]
        else:
            outcome = self.ranking.outcome(run)
            summary = outcome.curve
            curve = None if outcome.diverged else BestSoFar(self._objective.sign, summary.improvements, summary.count)
        return curve if curve and curve.improvements else None


def _group_of_rivals(run: Run) -> Hashable:
    """Returns a key shared by the runs that compete in early stopping: an experiment's, or a single search's."""
    experiment = run.experiment
    if not experiment.searched:
        return experiment
    in_grid = [run.params.get(name) for name in experiment.swept if name not in (*experiment.searched, "seed")]
    return experiment, canonical(in_grid), run.parent.id if run.parent else None
