"""How runs compare by their objective, for early stopping, searches and the live view."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from msgspec import structs

from isorun.model.history import AttemptHistory, SweepHistory
from isorun.model.metrics import Curve, MetricSummary
from isorun.model.plan import Objective, Run, canonical
from isorun.policy import trust
from isorun.policy.early_stop import Leader
from isorun.policy.stages import setting_of

# A run that a timeout has ended got as far as it was allowed to, and its values hold.
_HAS_TRUE_VALUES = ("ok", "pruned", "timeout")


class Standings:
    """A score is an objective turned so that lower is better."""

    def __init__(self, history: SweepHistory, listed: Sequence[Run], objective: Objective | None) -> None:
        self._history, self._listed, self.objective = history, listed, objective
        self._scores: dict[str, float] = {}
        self._best: tuple[float, str] | None = None  # worked out when it is first asked for
        self._rivalries: dict[
            str, tuple[Hashable, Hashable]
        ] = {}  # a run's id → whom it competes with, and its setting
        self._ended: dict[Hashable, list[tuple[float, str]]] = defaultdict(list)  # by the former, the best first
        self._full_lengths: dict[Hashable, int] = defaultdict(int)  # by rivals: the most reports of a full run
        for run in (run for run in listed if run.experiment.early_stop):
            self.add(run)

    def add(self, run: Run) -> None:
        """For a run that is new, or whose attempt has just ended."""
        self._scores.pop(run.id, None)
        if run.experiment.early_stop:
            rivals, _ = self._rivalries[run.id] = _rivalry(run)
            if self.score(run.id) not in (None, math.inf) and (curve := self._curve(run.id)).score < math.inf:
                bisect.insort(self._ended[rivals], (curve.score, run.id))
                if (ended := self._history.runs[run.id]).status == "ok" and not ended.attempts[-1].early_stop:
                    self._full_lengths[rivals] = max(self._full_lengths[rivals], curve.count)
        if self._best:
            self._best = min(self._best, self._as_candidate(run.id))

    def forget(self, id: str) -> None:
        """For a run that had failed, and is to be tried again."""
        self._scores.pop(id, None)

    def score(self, id: str) -> float | None:
        """Infinite if it failed, ran out of memory or diverged. None if it has not ended, or was cancelled."""
        if id not in self._scores:
            run = self._history.runs.get(id)
            if not (self.objective and run and run.has_ended) or run.status == "cancelled":
                return None
            code = run.attempts[-1].start.code.entry_hash
            attempts = [
                trust.AttemptResult(self._metrics(one), {}, one.start.code.entry_hash == code) for one in run.attempts
            ]
            result = trust.combine(attempts, self.objective)
            is_sound = run.status in _HAS_TRUE_VALUES and all(one.kind != "diverged" for one in result.warnings)
            value = result.objective if is_sound and result.objective is not None else math.nan
            self._scores[id] = self.objective.sign * value if math.isfinite(value) else math.inf
        return self._scores[id]

    def score_when_stopped(self, id: str) -> float | None:
        """As `score`, but without what a run logged between the deciding report and its signal."""
        score, run = self.score(id), self._history.runs[id]
        if score is None or not self.objective or not (stop := run.attempts[-1].early_stop):
            return score
        return math.inf if stop.rule == "diverged" or stop.best is None else self.objective.sign * stop.best

    def best(self) -> tuple[float, str] | None:
        """The score and id of the best run that has finished."""
        if not self._best:
            self._best = min((self._as_candidate(run.id) for run in self._listed), default=(math.inf, ""))
        return self._best if self._best[0] < math.inf else None

    def leader_for(self, id: str, running: Mapping[str, Curve]) -> Leader | None:
        """The best run of another setting, if it is ahead. `running` holds the curves of the open attempts."""
        if id not in self._rivalries:
            return None
        rivals, setting = self._rivalries[id]

        def is_rival(other: str) -> bool:
            return (found := self._rivalries.get(other)) is not None and found[0] == rivals and found[1] != setting

        ended = next(([pair] for pair in self._ended[rivals] if is_rival(pair[1])), [])
        best = min(
            [*ended, *((curve.score, other) for other, curve in running.items() if is_rival(other))], default=None
        )
        if best is None or best[0] >= self._curve(id).score:  # an earlier attempt of its own may lead
            return None
        curve = self._curve(best[1])
        if best[1] in running:
            curve.extend(running[best[1]].improvements, running[best[1]].count)
        return Leader(best[1], curve, self._full_lengths[rivals])

    def _as_candidate(self, id: str) -> tuple[float, str]:
        score = self.score(id) if id in self._history.runs and self._history.runs[id].status == "ok" else None
        return math.inf if score is None else score, id

    def _curve(self, id: str) -> Curve:
        """Of its ended attempts, since it last started over."""
        curve, ended = Curve(self.objective.sign if self.objective else 1), self._history.runs[id].attempts
        summaries = [self._metrics(attempt) for attempt in ended]
        first = trust.last_restart(summaries)
        for attempt, summary in zip(ended[first:], summaries[first:], strict=True):
            if logged := summary.objective:
                curve.extend(logged.improvements, attempt.early_stop.report if attempt.early_stop else logged.count)
        return curve

    def _metrics(self, attempt: AttemptHistory) -> MetricSummary:
        metrics = attempt.end.metrics if attempt.end else MetricSummary()
        return metrics if metrics.is_for(self.objective) else structs.replace(metrics, objective=None)


def _rivalry(run: Run) -> tuple[Hashable, Hashable]:
    """The runs of an experiment compete. With a search, only those of the same parent and point of its grid."""
    experiment = run.experiment
    apart = [name for name in experiment.swept if experiment.searched and name not in (*experiment.searched, "seed")]
    parent = run.parent.id if run.parent and experiment.searched else None
    return (experiment, canonical([run.params.get(name) for name in apart]), parent), setting_of(run)
