"""The one order of runs and of settings. Tables, the report, stages and `clean` all take it from here."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from isorun.model.entries import RunPlanned
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.metrics import mean_of
from isorun.model.outcome import ENDED_WELL
from isorun.model.params import Params, canonical, without_seed
from isorun.model.plan import Objective
from isorun.study import doubts
from isorun.study.code_versions import is_same_code
from isorun.study.outcome import Outcome, outcome_of

SortKey = tuple[int, int, float]  # the lower, the better

_BY_STATUS = {"ok": 0, "pruned": 1}
_HAS_HAD_ITS_TURN = ("ok", "pruned", "failed", "oom", "timeout")
_DIGITS = 12  # means are rounded to this many digits, so that float error breaks no tie


class RankedRun(NamedTuple):
    run: RunHistory
    rank: int | None  # from 1, and shared by equal results. None unless it has finished with a finite value


class RankedSetting(NamedTuple):
    """The runs of one setting, one for each seed, that used the same code and effective batch size."""

    runs: list[RunHistory]
    all_seeds: list[RunHistory]  # all runs of this setting, whatever their code or batch size
    mean: float | None  # the mean objective of the finished runs in `runs`
    rank: int | None
    has_missed: bool = False  # whether any of its seeds misses `require`

    @property
    def finished(self) -> list[RunHistory]:
        return [run for run in self.runs if run.status == "ok"]


class Ranking:
    """Sorts runs and settings by the objective.

    Equal results keep the order given, which should be that of the sweep file.
    """

    def __init__(self, history: SweepHistory, objective: Objective | None) -> None:
        self.objective = objective
        self._history = history
        self._outcomes: dict[str, Outcome] = {}
        self._settings: dict[str, str] = {}

    def outcome(self, run: RunHistory) -> Outcome:
        """Returns a run's objective value, whether it diverged, and which requirements it misses.

        The result is cached until `forget` is called.
        """
        if run.plan.id not in self._outcomes:
            self._outcomes[run.plan.id] = outcome_of(run, self.objective)
        return self._outcomes[run.plan.id]

    def forget(self, id: str) -> None:
        """Drops a run's cached outcome. Call it when the journal changes for that run."""
        self._outcomes.pop(id, None)

    def key_of_run(self, run: RunHistory) -> SortKey:
        """Returns a run's sort key.

        Finished runs come first, then those stopped early, then the rest. Within each group, healthy runs come first,
        then those that miss `require`, then diverged ones, then those with no value.
        """
        outcome = self.outcome(run)
        by_status = _BY_STATUS.get(run.status, 2)
        if outcome.value is None:
            return by_status, 4, 0
        if math.isnan(outcome.value):
            return by_status, 3, 0
        tier = int(bool(outcome.missed)) if outcome.is_sound else 2
        return by_status, tier, _rounded(self.score(outcome.value))

    def score(self, value: float) -> float:
        """Returns a value of the objective, signed so that lower is better."""
        return self.objective.sign * value if self.objective else value

    def of_runs(self, runs: Iterable[RunHistory]) -> list[RankedRun]:
        """Returns the runs with the best first."""
        if not self.objective:
            return [RankedRun(run, None) for run in runs]
        keyed = sorted(((self.key_of_run(run), run) for run in runs), key=lambda pair: pair[0])
        is_ranked = [run.status == "ok" and _is_finite(self.outcome(run).value) for _, run in keyed]
        ranks = _shared_ranks([key for key, _ in keyed], is_ranked)
        return [RankedRun(run, rank) for (_, run), rank in zip(keyed, ranks, strict=True)]

    def of_settings(self, runs: Iterable[RunHistory]) -> list[RankedSetting]:
        """Groups runs by setting, and returns a ranked row for each, the best first.

        Seeds that ran other code, or used another effective batch size, get a row of their own.
        """
        by_setting: dict[str, list[RunHistory]] = {}
        for run in runs:
            by_setting.setdefault(self.setting_of(run.plan), []).append(run)
        rows = [
            self._setting_row(alike, seeds)
            for seeds in by_setting.values()
            for alike in self._split_by_code_and_batch(seeds)
        ]
        rows.sort(key=self.key_of_setting)
        ranks = _shared_ranks(list(map(self.key_of_setting, rows)), [_is_finite(row.mean) for row in rows])
        return [row._replace(rank=rank) for row, rank in zip(rows, ranks, strict=True)]

    def key_of_setting(self, row: RankedSetting) -> SortKey:
        """Returns a setting's sort key.

        A setting with a failed or diverged seed ranks after those without, since that seed could have been its worst.
        Settings that miss `require` rank after both.
        """
        if row.mean is None or not math.isfinite(row.mean):
            return 1, 0, 0
        outcomes = list(map(self.outcome, row.finished))
        averaged = sum(outcome.value is not None for outcome in outcomes)
        ended = sum(run.status in _HAS_HAD_ITS_TURN for run in row.all_seeds)
        is_flawed = averaged < ended or any(outcome.diverged for outcome in outcomes)
        return 0, int(is_flawed) + 2 * row.has_missed, _rounded(self.score(row.mean))

    def setting_of(self, plan: RunPlanned) -> str:
        """Returns a key that is the same for runs that differ only in their seed, or in their ancestors' seeds."""
        lineage = [plan]
        while lineage[-1].id not in self._settings and (parent := self._history.runs.get(lineage[-1].parent or "")):
            lineage.append(parent.plan)
        key = ""
        for ancestor in reversed(lineage):
            if ancestor.id not in self._settings:
                self._settings[ancestor.id] = setting_key(
                    ancestor.experiment or ancestor.name, ancestor.setting_params, key
                )
            key = self._settings[ancestor.id]
        return key

    def _setting_row(self, runs: list[RunHistory], all_seeds: list[RunHistory]) -> RankedSetting:
        outcomes = [self.outcome(run) for run in runs if run.status == "ok"]
        known = [outcome.value for outcome in outcomes if outcome.value is not None]
        has_missed = any(outcome.missed for outcome in outcomes)
        return RankedSetting(runs, all_seeds, mean_of(known) if known else None, None, has_missed)

    def _split_by_code_and_batch(self, seeds: list[RunHistory]) -> list[list[RunHistory]]:
        """Splits a setting's runs into groups with the same code and effective batch size.

        A run that is unfinished or has failed is counted as having the newest code.
        """
        if len(seeds) == 1:
            return [seeds]
        versions: list[RunHistory] = []  # one run of each version of the code, the newest first
        version_of: dict[str, int] = {}
        ended_well = (run for run in seeds if run.status in ENDED_WELL)
        for run in sorted(ended_well, key=lambda run: run.attempts[-1].start.at, reverse=True):
            alike = (
                at
                for at, other in enumerate(versions)
                if is_same_code(self._history, run.attempts[-1], other.attempts[-1])
            )
            version_of[run.plan.id] = next(alike, len(versions))
            if version_of[run.plan.id] == len(versions):
                versions.append(run)
        groups: dict[Hashable, list[RunHistory]] = {}
        for run in seeds:
            groups.setdefault((version_of.get(run.plan.id, 0), _changed_batch(run)), []).append(run)
        return list(groups.values())


def setting_key(experiment: str, params: Params, of_parent: str) -> str:
    """Returns a key that runs share if they differ only in their seed."""
    described = canonical([experiment, without_seed(params), "seed" in params, of_parent])
    return hashlib.sha256(described.encode()).hexdigest()[:24]


def _changed_batch(run: RunHistory) -> str | None:
    """Returns the params that out-of-memory recovery changed, as text that can be compared.

    Returns None unless that gave the run a different effective batch size.
    """
    if any(warning.kind == "batch_changed" for warning in doubts.about_batch(run)):
        return canonical(run.attempts[-1].start.changes)
    return None


def _rounded(score: float) -> float:
    """Rounds a score, so that values which differ only by floating-point error tie."""
    return float(f"{score:.{_DIGITS}g}")


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _shared_ranks(keys: Sequence[SortKey], is_ranked: Sequence[bool]) -> list[int | None]:
    """Returns ranks such as 1, 1, 3 for keys that are sorted."""
    ranks: list[int | None] = []
    first_with_key: dict[SortKey, int] = {}
    count = 0
    for key, has_rank in zip(keys, is_ranked, strict=True):
        count += has_rank
        ranks.append(first_with_key.setdefault(key, count) if has_rank else None)
    return ranks
