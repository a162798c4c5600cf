"""Which stages still wait for their parents, and which settings a stage with `top` takes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator

from msgspec import structs

from isorun.model.entries import Entry, RunsSuperseded, SettingsRanked
from isorun.model.history import SweepHistory
from isorun.model.notices import Notice, ParentsChosen, StageSuperseded
from isorun.model.plan import Experiment, Run, Stage
from isorun.policy.stages import parent_key, setting_of, with_stage_runs
from isorun.scheduler.events import RunsProposed
from isorun.scheduler.search_progress import SearchTable
from isorun.scheduler.standings import Standings


class StageTable:
    def __init__(
        self, proposal: RunsProposed, history: SweepHistory, standings: Standings, searches: SearchTable
    ) -> None:
        self._proposal, self._history, self._standings, self._searches = proposal, history, standings, searches
        self._by_name: dict[str, list[Run]] = defaultdict(list)
        self._followed: set[tuple[Experiment, Hashable]] = set()
        self._ranked: set[str] = set()  # experiments that have ended, and whose ranking the journal has
        self._tops: dict[str, int] = {}
        self._searching_elsewhere: set[str] = set()
        if not proposal.stages:
            return
        for run in proposal.listed:
            self.add(run)
        self._followed |= {
            (one.experiment, parent_key(one.experiment, one.parent)) for one in proposal.listed_searches if one.parent
        }
        left_out = [search for search in proposal.listed_searches if search not in searches.by_search]
        unfinished = SearchTable(structs.replace(proposal, searches=left_out), history, standings).unfinished()
        self._searching_elsewhere = {progress.search.experiment.name for progress in unfinished}
        for after in (stage.after for stage in proposal.stages if stage.after.top):
            self._tops[after.name] = max(after.top or 0, self._tops.get(after.name, 0))
        for name in self._tops:  # in the order of the stages, so a parent's own parent comes first
            if self._has_ended(name) and self._ranking(name) == history.rankings.get(name):
                self._ranked.add(name)

    @classmethod
    def of(cls, proposal: RunsProposed, history: SweepHistory) -> "StageTable":
        standings = Standings(history, [], proposal.objective)
        return cls(proposal, history, standings, SearchTable(proposal, history, standings))

    def add(self, run: Run) -> None:
        self._by_name[run.experiment.name].append(run)
        if run.parent:
            self._followed.add((run.experiment, parent_key(run.experiment, run.parent)))

    def next_after(self, parent: Run) -> Iterator[Stage]:
        """The stages that follow this run as soon as it has finished."""
        for stage in self._proposal.stages:
            is_due = stage.follows is parent.experiment and not stage.after.top
            if is_due and (stage.experiment, parent_key(stage.experiment, parent)) not in self._followed:
                yield stage

    def holds(self, experiment: Experiment) -> bool:
        """Its parents were the best when they were last ranked, but may not stay so."""
        return bool(experiment.after and experiment.after.top and experiment.after.name not in self._ranked)

    def waiting(self) -> list[Stage]:
        """The selected stages that may get more parents."""
        return [one for one in self._proposal.stages if one.experiment in self._proposal.followed and self._waits(one)]

    def due_ranking(self) -> SettingsRanked | None:
        name = next((name for name in self._tops if name not in self._ranked and self._has_ended(name)), None)
        return None if name is None else SettingsRanked(name=name, best=self._ranking(name))

    def _waits(self, stage: Stage) -> bool:
        return self.holds(stage.experiment) or not self._has_ended(stage.after.name)

    def _has_ended(self, name: str) -> bool:
        known = self._history.runs
        return not (
            any(run.id not in known or not known[run.id].has_ended for run in reversed(self._by_name[name]))
            or name in self._searching_elsewhere
            or any(progress.search.experiment.name == name for progress in self._searches.unfinished())
            or any(self._waits(stage) for stage in self._proposal.stages if stage.experiment.name == name)
        )

    def _ranking(self, name: str) -> list[list[str]]:
        """The finished runs of each best setting. One that has lost a seed comes later, as its mean flatters it."""
        settings, ranked = defaultdict(list), []
        for run in self._by_name[name]:
            settings[setting_of(run)].append(run.id)
        for ids in settings.values():
            finished = [id for id in ids if self._history.runs[id].status == "ok"]
            scores = [score for score in map(self._standings.score, finished) if score is not None and score < math.inf]
            counted = sum(self._history.runs[id].status != "cancelled" for id in ids)
            if scores:
                ranked.append((len(scores) < counted, statistics.fmean(scores), finished))
        return [finished for *_, finished in sorted(ranked, key=lambda one: one[:2])[: self._tops[name]]]


def relisted(proposal: RunsProposed, history: SweepHistory) -> RunsProposed:
    """With the runs and searches that its stages have by now."""
    listed, searches = with_stage_runs(proposal.listed, proposal.listed_searches, proposal.stages, history)
    ids, keys, followed = {run.id for run in proposal.runs}, {one.key for one in proposal.searches}, proposal.followed
    return structs.replace(
        proposal,
        runs=[run for run in listed if run.id in ids or run.experiment in followed],
        listed=listed,
        searches=[search for search in searches if search.key in keys or search.experiment in followed],
        listed_searches=searches,
    )


def take_ranking(ranking: SettingsRanked, proposal: RunsProposed, history: SweepHistory) -> Iterator[Entry | Notice]:
    """The caller applies each entry to `history` at once."""
    if ranking.best != history.rankings.get(ranking.name):
        yield ranking
        stages = (stage for stage in proposal.stages if stage.after.name == ranking.name)
        for name, top in dict.fromkeys((stage.experiment.name, stage.after.top) for stage in stages):
            chosen = [[history.runs[id].plan for id in ids] for ids in ranking.best[:top]]
            yield from [ParentsChosen(name, ranking.name, top, chosen)] if top else []
    ids, superseded = {run.id for run in relisted(proposal, history).listed}, defaultdict(list)
    for run in proposal.listed:
        if run.id not in ids and run.id in history.runs and history.runs[run.id].attempts:
            superseded[run.experiment.name].append(run.id)
    for name, gone in superseded.items():
        yield RunsSuperseded(ids=gone)
        yield StageSuperseded(name, ranking.name, [history.runs[id].plan for id in gone])


def take_due_rankings(proposal: RunsProposed, history: SweepHistory) -> tuple[RunsProposed, list[Entry | Notice]]:
    """Before a sweep begins. `history` gets the entries, and the caller decides whether the journal does."""
    actions: list[Entry | Notice] = []
    while proposal.stages and (ranking := StageTable.of(proposal, history).due_ranking()):
        for action in take_ranking(ranking, proposal, history):
            if isinstance(action, Entry):
                history.apply(action)
            actions.append(action)
        proposal = relisted(proposal, history)
    return proposal, actions
