"""Which of a setting's runs are independent evidence of how good it is."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from isorun.model.history import RunHistory, SweepHistory
from isorun.model.metrics import mean_of
from isorun.model.params import without_seed
from isorun.study.intervals import Values
from isorun.study.ranking import RankedSetting, Ranking


class Sample(NamedTuple):
    """One setting's results over its seeds, as a statistical comparison uses them."""

    values: Values  # the objective by seed. Empty if the seeds have no effect
    runs: int
    mean: float | None
    tier: int  # lower is better: 0 is sound, 1 has a failed or diverged seed, 2 misses `require`, 3 has both flaws
    looks: int

    @property
    def lacks_a_seed(self) -> bool:
        """Returns whether one of the setting's seeds failed, diverged or gave no value of the objective."""
        return self.tier % 2 == 1

    @property
    def misses_a_requirement(self) -> bool:
        return self.tier >= 2


class Evidence:
    """Decides which seeds of a setting count as independent evidence for a verdict."""

    def __init__(self, history: SweepHistory, ranking: Ranking) -> None:
        self._history = history
        self._ranking = ranking

    def sample_of(self, row: RankedSetting, value_of: Callable[[RunHistory], float | None] | None = None) -> Sample:
        """Returns one setting's values by seed. `value_of` gives a metric other than the objective."""
        value_of = value_of or (lambda run: self._ranking.outcome(run).value)
        finite = [(run, value) for run in row.finished if math.isfinite(value := _or_nan(value_of(run)))]
        fresh = [(run, value) for run, value in finite if not self._is_replay(run)]
        by_seed: dict[Hashable, list[float]] = defaultdict(list)
        for (_, value), seed in zip(fresh, self._seeds_of([run for run, _ in fresh]), strict=True):
            by_seed[seed].append(value)
        values = {seed: mean_of(own) for seed, own in by_seed.items()}
        counted = [value for _, value in fresh or finite]
        has_diverged = row.mean is not None and not math.isfinite(row.mean)
        return Sample(
            values=values if len(set(map(self._curve_key, fresh))) > 1 else {},
            runs=len(counted),
            mean=mean_of(counted) if counted else None,
            tier=1 + 2 * row.has_missed if has_diverged else self._ranking.key_of_setting(row)[1],
            looks=max(run.plan.looks for run in row.runs),
        )

    def _is_replay(self, run: RunHistory) -> bool:
        """Returns whether a stage's run exactly repeats one of the runs that made `top` choose its setting.

        Such a run has the same luck as the original, so it is not new evidence.
        """
        selected = runs_repeated_by(run, self._history)
        if "seed" in run.plan.params and any(other.plan.params == run.plan.params for other in selected):
            return True
        # Also count identical logged values as a repeat. The original run may have used the script's default seed, and
        # this run may have been given that same seed.
        return bool(run.digest) and any(other.digest == run.digest for other in selected)

    def _seeds_of(self, runs: Sequence[RunHistory]) -> list[Hashable]:
        """Returns, for each run, the seed under which its result is counted.

        Runs that continue from one trained model are not independent. So if the runs' ancestors differ in seed, the
        seeds of the earliest such generation are used.
        """
        seeds: list[Hashable] = [repr(run.plan.params.get("seed", run.plan.id)) for run in runs]
        ancestors = list(runs)
        while ancestors and all(run.plan.parent in self._history.runs for run in ancestors):
            ancestors = [self._history.runs[run.plan.parent or ""] for run in ancestors]
            if len({repr(run.plan.params.get("seed")) for run in ancestors}) > 1:
                seeds = [repr(run.plan.params.get("seed")) for run in ancestors]
        return seeds

    def _curve_key(self, run_and_value: tuple[RunHistory, float]) -> Hashable:
        """Returns a key that differs between runs whose curves differ, to show whether seeds had an effect.

        The final value is not enough: several seeds can all reach an accuracy of 1.0 by different curves.
        """
        run, value = run_and_value
        return value, run.digest, tuple(map(tuple, self._ranking.outcome(run).curve.improvements))


def runs_repeated_by(run: RunHistory, history: SweepHistory) -> list[RunHistory]:
    """Returns the earlier runs whose results made a stage's `top` choose this run's setting.

    The list is empty unless this run trains that same setting again, with its parent's params apart from the seed.
    """
    parent = history.runs.get(run.plan.parent or "")
    if not parent or without_seed(parent.plan.params) != without_seed(run.plan.params):
        return []
    chosen = next((ids for ids in history.rankings.get(parent.plan.name, ()) if parent.plan.id in ids), [])
    return [history.runs[id] for id in chosen]


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
