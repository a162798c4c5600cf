"""Works out which runs exist, and which ones searches, stages and races have yet to make.

It needs only the sweep file and the journal. The scheduler keeps one agenda up to date as entries are written. Any
other command builds its own and reads it.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

from msgspec import structs

from isorun.model import entries
from isorun.model.entries import Entry, SeedsRaised, SettingProposed
from isorun.model.history import SweepHistory
from isorun.model.notices import Notice, ParentCleaned, SearchResumed
from isorun.model.plan import Experiment, Params, Run, Search, Stage, Sweep
from isorun.study import search_settings, stages
from isorun.study.best_run import BestRun
from isorun.study.choice import Choice, parents_in
from isorun.study.followed import Followed, followed_names
from isorun.study.outcome import at_best_point
from isorun.study.outdated import is_outdated
from isorun.study.race import Entrant, Race
from isorun.study.races import Races
from isorun.study.search_progress import OpenSearches, SearchProgress
from isorun.study.selection import Selection
from isorun.study.standings import RunningCurves, Standings

Order = tuple[int, ...]  # sorts runs as the file lists them, and a stage's by their parents
News = Entry | Notice | Run  # a Run here is new on the agenda, or no longer waits for a stage's `top` to choose


class Agenda:
    def __init__(
        self,
        sweep: Sweep,
        history: SweepHistory,
        selection: Selection | None = None,
        running: RunningCurves | None = None,
    ) -> None:
        """Works out the runs that exist and are owed. It changes neither `sweep` nor `history`."""
        self.sweep = sweep
        self.selection = selection or Selection()
        self._history = history
        self.runs: dict[str, Run] = {}
        self.searches: dict[Hashable, SearchProgress] = {}  # by `Search.key`
        self.search_of: dict[str, SearchProgress] = {}  # by run id
        self.open_searches = OpenSearches()
        self.standings = Standings(history, sweep.objective, running or {})
        self.must_be_rebuilt = False  # set by a rare change that would remove runs
        self._is_new = True  # True only during __init__
        self._order: dict[str, Order] = {}
        self._order_of_search: dict[SearchProgress, Order] = {}
        self._parents_taken: set[tuple[Stage, str]] = set()
        self._changed: dict[str, None] = {}
        self.best_run = BestRun(sweep, history, self.standings, self._order)
        self._news: list[News] = []
        self._superseded: set[str] = set()
        self._cleaned_told: set[tuple[str, str]] = set()
        self._turn_of = {stage: turn for turn, stage in enumerate(sweep.stages, 1)}
        self.races = Races(history, self.standings.ranking, has_stages=bool(sweep.stages))
        self._followed = followed_names(sweep.stages)
        self._due = sorted((followed.turn, name) for name, followed in self._followed.items())  # a heap

        for at, run in enumerate(sweep.runs):
            self._add_run(run, (0, 2 * at + 1))
        by_experiment: dict[Experiment, list[Search]] = defaultdict(list)
        for search in sweep.searches:
            by_experiment[search.experiment].append(search)
        orders = {
            experiment: (0, 2 * own[0].listed_after, at) for at, (experiment, own) in enumerate(by_experiment.items())
        }
        self._add_searches(sweep.searches, orders)
        self._advance_stages_and_races()
        self._is_new = False

    def in_order(self) -> list[Run]:
        return self._sorted(self.runs.values())

    def is_picked(self, run: Run) -> bool:
        """Returns whether `--only` selects it."""
        if not self.selection.globs:
            return True
        progress = self.search_of.get(run.id)
        return self.selection.picks_run(run, progress.search.label if progress else None)

    def picked_runs(self) -> list[Run]:
        return list(filter(self.is_picked, self.in_order()))

    def picked_searches(self) -> list[SearchProgress]:
        return [progress for progress in self.searches.values() if self.selection.picks_search(progress.search)]

    def picked_stages(self) -> list[Stage]:
        return [stage for stage in self.sweep.stages if self.selection.picks_name(stage.experiment.name)]

    def waits(self, stage: Stage) -> bool:
        """Returns whether the experiment that a stage follows is unfinished, so more parent runs could come."""
        return not self._followed[stage.after.name].is_complete

    def waiting_stages(self) -> list[Stage]:
        return list(filter(self.waits, self.picked_stages()))

    def choices(self) -> list[Choice]:
        return [followed.choice for followed in self._followed.values() if followed.choice]

    def stages_without_parents(self) -> list[Stage]:
        """Returns the selected stages whose `top` has found no finished run with an objective."""
        empty = {choice.name for choice in self.choices() if not choice.rows}
        return [stage for stage in self.picked_stages() if stage.after.top and stage.after.name in empty]

    def has_work_left(self) -> bool:
        if self.waiting_stages() or any(progress.left for progress in self.picked_searches()):
            return True
        return any(self.is_picked(run) and not self.has_ended(run) for run in self.runs.values())

    def owes_runs(self, identities: Container[str] | None = None) -> bool:
        """Returns whether a search, race or stage will make more runs, of these experiments or of any."""
        experiments = [progress.search.experiment for progress in self.searches.values() if progress.left]
        experiments += (stage.experiment for stage in self.waiting_stages())
        experiments += (entrant.runs[0].experiment for race in self.open_races() for entrant in race.entrants)
        return any(identities is None or experiment.identity_hash in identities for experiment in experiments)

    def has_ended(self, run: Run) -> bool:
        known = self._history.runs.get(run.id)
        return bool(known and known.has_ended)

    def holds(self, run: Run) -> bool:
        """Returns whether a run must not start now.

        Either the ranking from which `top` chooses its parent is not final yet, or `isorun clean` has deleted an
        ancestor's files that it needs.
        """
        return self._waits_for_top_to_choose(run.experiment) or self.cleaned_ancestor(run) is not None

    def cleaned_ancestor(self, run: Run) -> str | None:
        return stages.cleaned_ancestor(run.experiment, run.params, run.parent, self._history)

    def lacks_files(self, search: Search) -> bool:
        return stages.cleaned_ancestor(search.experiment, search.fixed, search.parent, self._history) is not None

    def is_outdated(self, run: Run) -> bool:
        known = self._history.runs.get(run.id)
        return bool(known and is_outdated(self._history, known, run.experiment.patterns, self.sweep.objective))

    def take(self, entry: Entry) -> None:
        """Notes a journal entry that the history already has. `advance` then makes any runs that follow from it."""
        match entry:
            case entries.AttemptStarted() | entries.AttemptConcluded() | entries.RunRequeued() | entries.RunCancelled():
                self.review(entry.id)
            case entries.CurveSummarized() | entries.LogReread():
                self.review(entry.id)
            case entries.FilesDeleted() | entries.ExperimentCancelled():
                self.must_be_rebuilt = True
            # Files that were taken for code have turned out to be written by runs. Seeds that were ranked apart because
            # those files differed must be grouped again.
            case entries.RunOutputsFound():
                hashes = ({files.get(path) for files in self._history.code.values()} - {None} for path in entry.paths)
                self.must_be_rebuilt |= any(len(versions) > 1 for versions in hashes)

    def review(self, id: str) -> None:
        """Marks a run whose state or curve has changed, so that the next `advance` takes that into account."""
        self.standings.ranking.forget(id)
        if id in self.runs:
            self._changed[id] = None

    def add_proposal(self, progress: SearchProgress, proposed: SettingProposed) -> None:
        progress.untried -= 1
        number = len(self._history.proposals[proposed.experiment, proposed.parent])
        self._add_setting(progress, proposed.params, number)
        self._update_search(progress)

    def add_seeds(self, entrant: Entrant, count: int) -> None:
        self._news.append(SeedsRaised(first=entrant.runs[0].id, count=count))
        self._add_more_seeds(entrant.last_usual, list(map(entrant.run_with, range(len(entrant.runs), count))))

    def open_races(self) -> list[Race]:
        """Returns the `seeds: {min, max}` races that have all their settings, and have not ended."""
        return [race for race in self.races.all.values() if not race.is_over and self._has_all_settings(race.name)]

    def mark_as_used_up(self, progress: SearchProgress) -> None:
        progress.untried = 0
        self._update_search(progress)

    def advance(self) -> list[News]:
        """Returns the new runs, journal entries and notices that are due since the last call.

        The caller applies the entries.
        """
        changed = self._changed
        self._changed = {}
        for id in changed:
            run = self.runs[id]
            progress = self.search_of.get(id)
            left = progress.left if progress else 0
            self._update_run(run)
            if progress and self.has_ended(run):
                progress.review_patience(self.standings.score)
            if progress and progress.search.seconds:
                progress.review_time(self._history)
                self._update_search(progress)
            if progress and left != progress.left:
                self._update_search(progress)
                self._news.append(SearchResumed(progress.search.label) if progress.left else progress.ending())
        self._advance_stages_and_races()
        news = self._news
        self._news = []
        return news

    def _add_run(self, run: Run, order: Order) -> None:
        if run.id in self.runs:  # a search has proposed a run that a grid already lists
            return
        self.runs[run.id] = run
        self._order[run.id] = order
        if not self._is_new:
            self._news.append(run)
        if followed := self._followed.get(run.name):
            followed.runs.append(run)
            followed.unsettled.add(run.id)
        if run.parent and not self.has_ended(run):
            self._note_why_held(run, run.experiment, run.params, run.parent)
        self._update_run(run)
        if run.experiment.race:
            self._add_more_seeds(run, self.races.add(run, is_settled=self._is_settled(run)))

    def _add_more_seeds(self, last_required: Run, runs: list[Run]) -> None:
        """Adds a setting's extra seeds under `seeds: {min, max}`. They are listed after the last of its `min` runs."""
        for run in runs:
            if progress := self.search_of.get(last_required.id):
                self.search_of[run.id] = progress
            self._add_run(run, (*self._order[last_required.id], run.params["seed"]))

    def _is_settled(self, run: Run) -> bool:
        return self.has_ended(run) and not self.is_outdated(run)

    def _update_run(self, run: Run) -> None:
        self.standings.update(run)
        if run.experiment.race:
            self.races.update_run(run.id, is_settled=self._is_settled(run))
        if (known := self._history.runs.get(run.id)) and known.attempts:
            self.best_run.reconsider(run)
        if progress := self.search_of.get(run.id):
            self._update_in_search(run, progress)
        if not (followed := self._followed.get(run.name)):
            return
        is_settled = self._is_settled(run)
        # An ended run is being tried again, as after a faulty GPU.
        if not is_settled and run.id not in followed.unsettled:
            followed.unsettled.add(run.id)
            self.must_be_rebuilt |= followed.is_complete
        elif run.id in followed.unsettled:
            if is_settled:
                followed.unsettled.remove(run.id)
            if self.has_ended(run) and self._history.runs[run.id].status == "ok":
                followed.newly_ok.append(run)
            self._queue_stages_after(followed)

    def _update_in_search(self, run: Run, progress: SearchProgress) -> None:
        if self.has_ended(run):
            progress.unfinished.discard(run.id)
        else:
            progress.unfinished.add(run.id)
        if (target := progress.search.target) is None:
            return
        if self.standings.assured_score(run.id) <= self.standings.ranking.score(target):
            progress.at_target.add(run.id)
        else:
            progress.at_target.discard(run.id)

    def _add_searches(self, searches: Sequence[Search], orders: Mapping[Experiment, Order]) -> None:
        owned = search_settings.proposals_by_search(searches, self._history)
        numbers: dict[str, int] = {}
        for key in {(proposed.experiment, proposed.parent) for own in owned.values() for proposed in own}:
            numbers |= {id: number for number, id in enumerate(self._history.proposals[key], 1)}
        for search in searches:
            progress = self.searches[search.key] = SearchProgress(search, len(self.searches))
            self._order_of_search[progress] = orders[search.experiment]
            for proposed in owned[search]:
                self._add_setting(progress, proposed.params, numbers[proposed.id])
            progress.review_patience(self.standings.score)
            progress.review_time(self._history)
            progress.is_cancelled = search.experiment.identity_hash in self._history.cancelled_experiments
            progress.untried = search_settings.count_left(search, len(progress.settings), self.runs)
            if search.parent and progress.left:
                self._note_why_held(progress, search.experiment, search.fixed, search.parent)
            self._update_search(progress)

    def _add_setting(self, progress: SearchProgress, setting: Params, number: int) -> None:
        runs = search_settings.runs_of(progress.search, setting)
        if runs:
            progress.settings.append((setting, runs))
        for seed_number, run in enumerate(runs):
            self.search_of[run.id] = progress
            self._add_run(run, (*self._order_of_search[progress], number, seed_number))
            self._update_in_search(run, progress)

    def _update_search(self, progress: SearchProgress) -> None:
        search = progress.search
        is_held = self._waits_for_top_to_choose(search.experiment) or self.lacks_files(search)
        self.open_searches.update(progress, may_propose=not is_held and self.selection.picks_search(search))
        if followed := self._followed.get(search.experiment.name):
            if progress.left:
                followed.searching.add(progress)
            else:
                followed.searching.discard(progress)
                self._queue_stages_after(followed)

    def _waits_for_top_to_choose(self, experiment: Experiment) -> bool:
        after = experiment.after
        return bool(after and after.top and not self._followed[after.name].is_complete)

    def _note_why_held(self, work: Run | SearchProgress, experiment: Experiment, params: Params, parent: Run) -> None:
        if self._waits_for_top_to_choose(experiment):
            self._followed[parent.name].held.append(work)
            return
        ancestor = stages.cleaned_ancestor(experiment, params, parent, self._history)
        if ancestor and (experiment.name, ancestor) not in self._cleaned_told:
            self._cleaned_told.add((experiment.name, ancestor))
            self._news.append(ParentCleaned(experiment.name, self._history.runs[ancestor].plan))

    def _queue_stages_after(self, followed: Followed) -> None:
        if followed.newly_ok or not followed.unsettled:
            heapq.heappush(self._due, (followed.turn, followed.name))

    def _has_all_settings(self, name: str) -> bool:
        """Returns whether no search or stage will add a setting to the experiment of this name.

        In a sweep without stages, the name "" stands for all experiments.
        """
        searches = (progress for progress in self.searches.values() if name in ("", progress.search.experiment.name))
        stages = (stage for stage in self.sweep.stages if stage.experiment.name == name)
        return not any(progress.left for progress in searches) and not any(map(self.waits, stages))

    def _advance_stages_and_races(self) -> None:
        """Advances stages and races until nothing changes.

        A race that ends lets a stage begin, which may be a race itself.
        """
        while not self.must_be_rebuilt:
            self._advance_stages()
            for race in self.open_races():
                for entrant, count in race.advance():
                    self.add_seeds(entrant, count)
                if race.is_over and (followed := self._followed.get(race.name)):
                    self._queue_stages_after(followed)
            if not self._due:
                return

    def _advance_stages(self) -> None:
        """Makes the runs of the stages that are due.

        Earlier stages go first, so that later ones see all of their parents.
        """
        while self._due and not self.must_be_rebuilt:
            _, name = heapq.heappop(self._due)
            if self._due and self._due[0][1] == name:
                continue
            followed = self._followed[name]
            finished = followed.newly_ok
            followed.newly_ok = []
            for stage in followed.stages:
                if not stage.after.top:
                    self._follow(stage, [(run, self._order[run.id]) for run in self._sorted(finished)])
            if followed.is_complete:
                continue
            if not (followed.unsettled or followed.searching or followed.waits_for or self.races.holds_up(name)):
                self._mark_complete(followed)
            # `top` cannot choose yet, so keep listing the runs made for its last choice in the journal.
            elif self._is_new:
                self._add_runs_for_top_parents(followed, self._history.rankings.get(name, []))

    def _mark_complete(self, followed: Followed) -> None:
        followed.is_complete = True
        if with_top := [stage for stage in followed.stages if stage.after.top]:
            runs = (self._history.runs[run.id] for run in self._sorted(followed.runs))
            rows = [row for row in self.standings.ranking.of_settings(runs) if row.rank]
            followed.choice = Choice(
                followed.name, rows, with_top, self.sweep.objective.sign if self.sweep.objective else 1
            )
            changes = followed.choice.changes(self._history, self._superseded)
            self._news += changes
            if changes and followed.has_earlier_choice:
                self.must_be_rebuilt = True
                return
            self._release_held_work(followed)
            self._add_runs_for_top_parents(followed, followed.choice.best)
        for stage in followed.stages:
            if later := self._followed.get(stage.experiment.name):
                later.waits_for.discard(followed.name)
                self._queue_stages_after(later)

    def _release_held_work(self, followed: Followed) -> None:
        held = followed.held
        followed.held = []
        for work in held:
            if isinstance(work, Run):
                assert work.parent
                self._note_why_held(work, work.experiment, work.params, work.parent)
                self._news.append(work)
            else:
                assert work.search.parent
                self._note_why_held(work, work.search.experiment, work.search.fixed, work.search.parent)
                self._update_search(work)

    def _add_runs_for_top_parents(self, followed: Followed, best: list[list[str]]) -> None:
        for stage in followed.stages:
            if stage.after.top:
                listed = ((self.runs.get(id), place) for place, id in enumerate(parents_in(best, stage)))
                parents = [
                    (run, (place,)) for run, place in listed if run and self._history.runs[run.id].status == "ok"
                ]
                followed.has_earlier_choice |= bool(parents) and not followed.is_complete
                self._follow(stage, parents)

    def _follow(self, stage: Stage, parents: Sequence[tuple[Run, Order]]) -> None:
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
                if self.is_outdated(parent):
                    continue
                known = self._history.runs[parent.id]
                parent = structs.replace(parent, best=at_best_point(known, self.standings.ranking.outcome(known).curve))
            key = stage, self.standings.ranking.setting_of(plan) if stage.after.once_per_setting else parent.id
            if key in self._parents_taken:
                continue
            self._parents_taken.add(key)
            order = (self._turn_of[stage], *place)
            for at, run in enumerate(stages.runs_after(stage, parent)):
                self._add_run(run, (*order, at))
            if stage.searches:
                self._add_searches(stages.searches_after(stage, parent), {experiment: order})

    @functools.cached_property
    def _stages_use_parents_best(self) -> bool:
        return any(stage.experiment.parents_best for stage in self.sweep.stages)

    @functools.cached_property
    def _earlier_parents(self) -> set[tuple[str | None, str | None]]:
        """Returns the (experiment identity, parent id) pairs that the journal has runs for."""
        return {(run.plan.experiment, run.plan.parent) for run in self._history.runs.values() if run.plan.parent}

    def _sorted(self, runs: Iterable[Run]) -> list[Run]:
        return sorted(runs, key=lambda run: self._order[run.id])
