"""The settings that a stage's `top` chooses, and the journal entries and notices for a new choice."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from isorun.model.entries import Entry, RunsSuperseded, SettingsRanked
from isorun.model.history import SweepHistory
from isorun.model.notices import Notice, ParentsChosen, StageSuperseded
from isorun.model.plan import Stage
from isorun.study.ranking import RankedSetting


class FinalRanking(NamedTuple):
    """The ranking of an experiment that has ended, for the stages that follow its best settings."""

    name: str
    rows: list[RankedSetting]  # only the settings that have a rank
    stages: Sequence[Stage]
    sign: int  # -1 if higher is better

    @property
    def best(self) -> list[list[str]]:
        """Returns the ids of the finished runs of each top setting, for as many settings as any stage takes."""
        most = max(stage.after.top or 0 for stage in self.stages)
        return [[run.plan.id for run in row.finished] for row in self.rows[:most]]

    @property
    def has_ties(self) -> bool:
        return len({row.rank for row in self.rows}) < len(self.rows)

    def notices(self) -> Iterator[ParentsChosen]:
        """Yields a notice for each stage, with the settings that its `top` takes.

        The notice also names two kinds of setting that were not taken: those that tie with the last one taken, and
        those that have a better mean but a failed or diverged seed.
        """
        for name, top in dict.fromkeys((stage.experiment.name, stage.after.top or 0) for stage in self.stages):
            taken = self.rows[:top]
            tied = [row for row in self.rows[top:] if row.rank == taken[-1].rank]
            passed_over = [row for row in self.rows[top:] if self._is_passed_over(row, taken[-1])]
            plans = [[row.finished[0].plan for row in rows] for rows in (taken, tied, passed_over)]
            yield ParentsChosen(name, self.name, top, *plans)

    def changes(self, history: SweepHistory, known_superseded: set[str]) -> list[Entry | Notice]:
        """Returns the journal entries and notices for this choice, or none if the journal already has it.

        Runs whose parent is no longer chosen are reported as superseded. Their ids are added to `known_superseded`, so
        that a later stage's new choice does not report them again.
        """
        before = history.rankings.get(self.name)
        if self.best == before:
            return []
        news: list[Entry | Notice] = [SettingsRanked(name=self.name, best=self.best), *self.notices()]
        superseded: dict[str, list[str]] = {}
        if before:
            for id in self._superseded(history, before):
                if id not in known_superseded:
                    known_superseded.add(id)
                    superseded.setdefault(history.runs[id].plan.name, []).append(id)
        for stage_name, ids in superseded.items():
            plans = [history.runs[id].plan for id in ids]
            news += [RunsSuperseded(ids=ids), StageSuperseded(stage_name, self.name, plans)]
        return news

    def _is_passed_over(self, row: RankedSetting, other: RankedSetting) -> bool:
        """Returns whether `row` ranks below `other` despite a better mean, due to a failed or diverged seed."""
        assert row.mean is not None and other.mean is not None
        return row.rank != other.rank and not row.has_missed and self.sign * row.mean < self.sign * other.mean

    def _superseded(self, history: SweepHistory, before: list[list[str]]) -> list[str]:
        """Returns the ids of the started runs whose parent `top` no longer chooses, and of their descendants.

        `before` is the previous choice, in the form of `best`.
        """
        dropped = set()
        for stage in self.stages:
            parents = set(parents_in(before, stage)) - set(parents_in(self.best, stage))
            dropped |= {(stage.experiment.identity_hash, parent) for parent in parents}
        if not dropped:
            return []
        children = [id for id, run in history.runs.items() if (run.plan.experiment, run.plan.parent) in dropped]
        listed = history.listed
        return [id for id in [*children, *history.descendants(children)] if id in listed and history.runs[id].attempts]


def parents_in(best: list[list[str]], stage: Stage) -> list[str]:
    """Returns the ids of the runs of the best settings, as many as a stage's `top` takes."""
    return [id for setting in best[: stage.after.top] for id in setting]
