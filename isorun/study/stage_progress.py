"""Makes the runs of stages, the experiments with `after`, as the runs that they follow finish.

A stage without `top` gets runs for each parent as soon as that is `ok`. One with `top` waits until the whole experiment
before it has finished, and then gets runs for the best settings.
"""

import functools
import heapq
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec import structs

from isorun.model.entries import Entry
from isorun.model.history import SweepHistory
from isorun.model.notices import Notice, ParentCleaned
from isorun.model.params import Params
from isorun.model.plan import Experiment, Run, Stage
from isorun.study import stages
from isorun.study.choice import FinalRanking, parents_in
from isorun.study.followed import Followed, followed_names
from isorun.study.outcome import at_best_point
from isorun.study.search_progress import SearchProgress

if TYPE_CHECKING:
    from isorun.study.agenda import Agenda

Order = tuple[int, ...]  # sorts runs as the file lists them, and a stage's by their parents
News = Entry | Notice | Run  # a Run here is new, or has stopped waiting for `top` to choose its parent


class StageProgress:
    """Makes the runs of stages (experiments with `after`) as their parent runs finish.

    It tracks the progress of each followed experiment, that is, each one that a stage names in `after`.
    """

    def __init__(self, agenda: "Agenda", history: SweepHistory) -> None:
        self._agenda = agenda
        self._history = history
        self._followed = followed_names(agenda.sweep.stages)
        self._turn_of = {stage: turn for turn, stage in enumerate(agenda.sweep.stages, 1)}
        # The experiments to check again, since a stage after them may have new runs to make. It is a heap of (turn,
        # name), so that earlier stages are checked first.
        self._due = sorted((followed.turn, name) for name, followed in self._followed.items())
        self._parents_taken: set[tuple[Stage, str]] = set()
        self._superseded: set[str] = set()
        self._cleaned_told: set[tuple[str, str]] = set()

    @property
    def has_work(self) -> bool:
        """Returns whether any stage may have new runs for `advance` to make."""
        return bool(self._due)

    def waits(self, stage: Stage) -> bool:
        """Returns whether the experiment that a stage follows is unfinished, so more parent runs could come."""
        return not self._followed[stage.after.name].is_complete

    def waits_for_top_to_choose(self, experiment: Experiment) -> bool:
        """Returns whether `experiment` is a stage with `top` that cannot choose its parents yet.

        It can choose once the experiment that it follows has finished.
        """
        after = experiment.after
        return bool(after and after.top and not self._followed[after.name].is_complete)

    def choices(self) -> list[FinalRanking]:
        """Returns the final ranking of each experiment that a stage with `top` follows."""
        return [followed.choice for followed in self._followed.values() if followed.choice]

    def add_run(self, run: Run) -> None:
        """Starts tracking a run that has just been added to the sweep.

        If a stage follows the run's experiment, the run is a possible parent. If the run has a parent itself, it may
        have to wait: see `note_why_held`.
        """
        if followed := self._followed.get(run.name):
            followed.runs.append(run)
            followed.unsettled.add(run.id)
        if run.parent and not self._agenda.has_ended(run):
            self.note_why_held(run, run.experiment, run.params, run.parent)

    def update_run(self, run: Run) -> None:
        """Notes that a run has ended, or is being tried again, if a stage follows its experiment."""
        if not (followed := self._followed.get(run.name)):
            return
        is_settled = self._agenda.is_settled(run)
        # The run had ended, but is now being retried (as after a faulty GPU) or needs its metrics read again. So its
        # experiment is unfinished once more.
        if not is_settled and run.id not in followed.unsettled:
            followed.unsettled.add(run.id)
            self._agenda.must_be_rebuilt |= followed.is_complete
        elif run.id in followed.unsettled:
            if is_settled:
                followed.unsettled.remove(run.id)
            if self._agenda.has_ended(run) and self._history.runs[run.id].status == "ok":
                followed.newly_ok.append(run)
            self.check_stages_after(run.name)

    def update_search(self, progress: SearchProgress) -> None:
        """Notes whether a search will propose more settings, if a stage follows its experiment."""
        if followed := self._followed.get(progress.search.experiment.name):
            if progress.left:
                followed.searching.add(progress)
            else:
                followed.searching.discard(progress)
                self.check_stages_after(followed.name)

    def note_why_held(self, work: Run | SearchProgress, experiment: Experiment, params: Params, parent: Run) -> None:
        """Checks whether a stage's run or search cannot start yet, and records why.

        If `top` has yet to choose its parents, `work` is kept until `_release_held_work`. If `isorun clean` has deleted
        an ancestor's files that `work` needs, the user gets one notice.
        """
        if self.waits_for_top_to_choose(experiment):
            self._followed[parent.name].held.append(work)
            return
        ancestor = stages.cleaned_ancestor(experiment, params, parent, self._history)
        if ancestor and (experiment.name, ancestor) not in self._cleaned_told:
            self._cleaned_told.add((experiment.name, ancestor))
            self._agenda.news.append(ParentCleaned(experiment.name, self._history.runs[ancestor].plan))

    def check_stages_after(self, name: str) -> None:
        """Queues the stages that follow experiment `name` for the next `advance`.

        They are queued only if the experiment has a run that is newly `ok`, or has no unfinished run left.
        """
        followed = self._followed.get(name)
        if followed and (followed.newly_ok or not followed.unsettled):
            heapq.heappush(self._due, (followed.turn, followed.name))

    def advance(self) -> None:
        """Makes new runs for the stages whose parents have finished, and marks experiments as complete.

        Earlier stages go first, so that later ones see all of their parents.
        """
        while self._due and not self._agenda.must_be_rebuilt:
            _, name = heapq.heappop(self._due)
            if self._due and self._due[0][1] == name:
                continue
            followed = self._followed[name]
            finished = followed.newly_ok
            followed.newly_ok = []
            for stage in followed.stages:
                if not stage.after.top:
                    self._add_children(stage, [(run, self._agenda.order[run.id]) for run in self._sorted(finished)])
            if followed.is_complete:
                continue
            if not (
                followed.unsettled or followed.searching or followed.waits_for or self._agenda.races.holds_up(name)
            ):
                self._mark_complete(followed)
            # `top` cannot choose its parents yet. Until it can, use the last choice that the journal records.
            elif self._agenda.is_being_built:
                self._add_runs_for_top_parents(followed, self._history.rankings.get(name, []))

    def _mark_complete(self, followed: Followed) -> None:
        """Notes that an experiment has finished, and lets each `top` after it choose its parents."""
        followed.is_complete = True
        if with_top := [stage for stage in followed.stages if stage.after.top]:
            runs = (self._history.runs[run.id] for run in self._sorted(followed.runs))
            rows = [row for row in self._agenda.standings.ranking.of_settings(runs) if row.rank]
            followed.choice = FinalRanking(
                followed.name, rows, with_top, self._agenda.sweep.objective.sign if self._agenda.sweep.objective else 1
            )
            changes = followed.choice.changes(self._history, self._superseded)
            self._agenda.news += changes
            if changes and followed.has_earlier_choice:
                self._agenda.must_be_rebuilt = True
                return
            self._release_held_work(followed)
            self._add_runs_for_top_parents(followed, followed.choice.best)
        for stage in followed.stages:
            if later := self._followed.get(stage.experiment.name):
                later.waits_for.discard(followed.name)
                self.check_stages_after(later.name)

    def _release_held_work(self, followed: Followed) -> None:
        """Releases the runs and searches that were waiting for a stage's `top` to choose its parents."""
        held = followed.held
        followed.held = []
        for work in held:
            if isinstance(work, Run):
                assert work.parent
                self.note_why_held(work, work.experiment, work.params, work.parent)
                self._agenda.news.append(work)
            else:
                assert work.search.parent
                self.note_why_held(work, work.search.experiment, work.search.fixed, work.search.parent)
                self._agenda.update_search(work)

    def _add_runs_for_top_parents(self, followed: Followed, best: list[list[str]]) -> None:
        """Makes the runs of each stage with `top` that follows this experiment.

        `best` holds the run ids of each setting, the best setting first. Only runs that ended `ok` become parents.
        """
        for stage in followed.stages:
            if stage.after.top:
                listed = ((self._agenda.runs.get(id), place) for place, id in enumerate(parents_in(best, stage)))
                parents = [
                    (run, (place,)) for run, place in listed if run and self._history.runs[run.id].status == "ok"
                ]
                followed.has_earlier_choice |= bool(parents) and not followed.is_complete
                self._add_children(stage, parents)

    def _add_children(self, stage: Stage, parents: Sequence[tuple[Run, Order]]) -> None:
        """Makes a stage's runs and searches for these parent runs.

        Each parent comes with a sort key, which decides where its children are listed.
        """
        experiment = stage.experiment
        taken = [pair for pair in parents if pair[0].experiment in stage.follows]
        if stage.after.once_per_setting:
            # One seed of each setting becomes the parent. Prefer one that already has children in the journal, even if
            # a seed listed before it has since finished.
            taken.sort(key=lambda pair: (experiment.identity_hash, pair[0].id) not in self._earlier_parents)
        for parent, place in taken:
            plan = self._history.runs[parent.id].plan
            if self._stages_use_parents_best:
                if self._agenda.is_outdated(parent):
                    continue
                known = self._history.runs[parent.id]
                parent = structs.replace(
                    parent, best=at_best_point(known, self._agenda.standings.ranking.outcome(known).curve)
                )
            key = stage, self._agenda.standings.ranking.setting_of(plan) if stage.after.once_per_setting else parent.id
            if key in self._parents_taken:
                continue
            self._parents_taken.add(key)
            order = (self._turn_of[stage], *place)
            for at, run in enumerate(stages.runs_after(stage, parent)):
                self._agenda.add_run(run, (*order, at))
            if stage.searches:
                self._agenda.add_searches(stages.searches_after(stage, parent), {experiment: order})

    @functools.cached_property
    def _stages_use_parents_best(self) -> bool:
        """Returns whether any stage uses a `{parent.best.X}` placeholder."""
        return any(stage.experiment.parents_best for stage in self._agenda.sweep.stages)

    @functools.cached_property
    def _earlier_parents(self) -> set[tuple[str | None, str | None]]:
        """Returns the (experiment identity, parent id) pairs that the journal has runs for."""
        return {(run.plan.experiment, run.plan.parent) for run in self._history.runs.values() if run.plan.parent}

    def _sorted(self, runs: Iterable[Run]) -> list[Run]:
        return sorted(runs, key=lambda run: self._agenda.order[run.id])
