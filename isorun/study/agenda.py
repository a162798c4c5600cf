"""Works out which runs exist, and which ones searches, stages and races have yet to make.

It needs only the sweep file and the journal. The scheduler keeps one agenda up to date as entries are written. Any
other command builds its own and reads it.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence

from isorun.model import entries
from isorun.model.entries import Entry, SeedsRaised, SettingProposed
from isorun.model.history import SweepHistory
from isorun.model.notices import SearchResumed
from isorun.model.params import Params
from isorun.model.plan import Experiment, Run, Search, Stage, Sweep
from isorun.study import search_settings, stages
from isorun.study.best_run import BestRun
from isorun.study.outdated import is_outdated
from isorun.study.race import Entrant, Race
from isorun.study.races import Races
from isorun.study.search_progress import OpenSearches, SearchProgress
from isorun.study.selection import Selection
from isorun.study.stage_progress import News, Order, StageProgress
from isorun.study.standings import RunningCurves, Standings


class Agenda:
    """The runs of a sweep: those that the file lists, and those that searches, stages and races have made."""

    def __init__(
        self,
        sweep: Sweep,
        history: SweepHistory,
        selection: Selection | None = None,
        running: RunningCurves | None = None,
    ) -> None:
        """Works out which runs exist, and which are still to be made. It changes neither `sweep` nor `history`."""
        self.sweep = sweep
        self.selection = selection or Selection()
        self._history = history
        self.runs: dict[str, Run] = {}
        self.searches: dict[Hashable, SearchProgress] = {}  # each search's progress, by its `Search.key`
        self.search_of: dict[str, SearchProgress] = {}  # a run's id → the search that proposed it
        self.open_searches = OpenSearches()
        self.standings = Standings(history, sweep.objective, running or {})
        self.must_be_rebuilt = False  # set by a rare change that removes runs; the caller then builds a new Agenda
        self.is_being_built = True  # True only during __init__
        self.order: dict[str, Order] = {}
        self._order_of_search: dict[SearchProgress, Order] = {}
        self._changed: dict[str, None] = {}
        self.best_run = BestRun(sweep, history, self.standings, self.order)
        self.news: list[News] = []  # what the next `advance` will return
        self.races = Races(history, self.standings.ranking, has_stages=bool(sweep.stages))
        self.stages = StageProgress(self, history)

        for at, run in enumerate(sweep.runs):
            self.add_run(run, (0, 2 * at + 1))
        by_experiment: dict[Experiment, list[Search]] = defaultdict(list)
        for search in sweep.searches:
            by_experiment[search.experiment].append(search)
        orders = {
            experiment: (0, 2 * own[0].listed_after, at) for at, (experiment, own) in enumerate(by_experiment.items())
        }
        self.add_searches(sweep.searches, orders)
        self._advance_stages_and_races()
        self.is_being_built = False

    def in_order(self) -> list[Run]:
        """Returns all runs, in the order in which the file lists them."""
        return sorted(self.runs.values(), key=lambda run: self.order[run.id])

    def is_picked(self, run: Run) -> bool:
        """Returns whether `--only` selects this run. Without `--only`, every run is selected."""
        if not self.selection.globs:
            return True
        progress = self.search_of.get(run.id)
        return self.selection.picks_run(run, progress.search.label if progress else None)

    def picked_runs(self) -> list[Run]:
        """Returns the runs that `--only` selects, in order."""
        return list(filter(self.is_picked, self.in_order()))

    def picked_searches(self) -> list[SearchProgress]:
        """Returns the searches that `--only` selects."""
        return [progress for progress in self.searches.values() if self.selection.picks_search(progress.search)]

    def picked_stages(self) -> list[Stage]:
        """Returns the stages that `--only` selects."""
        return [stage for stage in self.sweep.stages if self.selection.picks_name(stage.experiment.name)]

    def waiting_stages(self) -> list[Stage]:
        """Returns the selected stages that could still get more parent runs."""
        return list(filter(self.stages.waits, self.picked_stages()))

    def stages_without_parents(self) -> list[Stage]:
        """Returns the selected stages whose `top` has found no finished run with an objective."""
        empty = {choice.name for choice in self.stages.choices() if not choice.rows}
        return [stage for stage in self.picked_stages() if stage.after.top and stage.after.name in empty]

    def has_work_left(self) -> bool:
        if self.waiting_stages() or any(progress.left for progress in self.picked_searches()):
            return True
        return any(self.is_picked(run) and not self.has_ended(run) for run in self.runs.values())

    def owes_runs(self, identities: Container[str] | None = None) -> bool:
        """Returns whether a search, race or stage may still add runs.

        If `identities` is given, only the experiments with those identity hashes count.
        """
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
        return self.stages.waits_for_top_to_choose(run.experiment) or self.cleaned_ancestor(run) is not None

    def cleaned_ancestor(self, run: Run) -> str | None:
        """Returns the id of an earlier stage's run whose files this run needs, if `isorun clean` deleted them."""
        return stages.cleaned_ancestor(run.experiment, run.params, run.parent, self._history)

    def lacks_files(self, search: Search) -> bool:
        """Returns whether `isorun clean` has deleted files of an earlier stage that this search needs."""
        return stages.cleaned_ancestor(search.experiment, search.fixed, search.parent, self._history) is not None

    def is_outdated(self, run: Run) -> bool:
        """Returns whether a run's metrics must be read again, since the objective or a pattern was edited."""
        known = self._history.runs.get(run.id)
        return bool(known and is_outdated(self._history, known, run.experiment.patterns, self.sweep.objective))

    def note_entry(self, entry: Entry) -> None:
        """Notes a journal entry that the history already has. `advance` then makes any runs that follow from it."""
        match entry:
            case entries.AttemptStarted() | entries.AttemptConcluded() | entries.RunRequeued() | entries.RunCancelled():
                self.review(entry.id)
            case entries.CurveSummarized() | entries.LogReread():
                self.review(entry.id)
            case entries.FilesDeleted() | entries.ExperimentCancelled():
                self.must_be_rebuilt = True
            case entries.RunOutputsFound():
                # Seeds are averaged only if their code files are the same. These files have turned out to be outputs of
                # runs, and not code. If their contents differed between runs, the seeds must be grouped again.
                hashes = ({files.get(path) for files in self._history.code.values()} - {None} for path in entry.paths)
                self.must_be_rebuilt |= any(len(versions) > 1 for versions in hashes)

    def review(self, id: str) -> None:
        """Marks a run whose state or curve has changed, so that the next `advance` takes that into account."""
        self.standings.ranking.forget(id)
        if id in self.runs:
            self._changed[id] = None

    def add_proposal(self, progress: SearchProgress, proposed: SettingProposed) -> None:
        """Adds the runs of a setting that a search has just proposed."""
        progress.untried -= 1
        number = len(self._history.proposals[proposed.experiment, proposed.parent])
        self._add_setting(progress, proposed.params, number)
        self.update_search(progress)

    def add_seeds(self, entrant: Entrant, count: int) -> None:
        """Adds runs to a setting in a race, so that it has `count` seeds, and queues the journal entry."""
        self.news.append(SeedsRaised(first=entrant.runs[0].id, count=count))
        self._add_more_seeds(entrant.last_usual, list(map(entrant.run_with, range(len(entrant.runs), count))))

    def open_races(self) -> list[Race]:
        """Returns the races that have not ended, and to which no search or stage will add a setting."""
        return [race for race in self.races.all.values() if not race.is_over and self._has_all_settings(race.name)]

    def mark_as_used_up(self, progress: SearchProgress) -> None:
        """Ends a search whose sampler can find no untried setting."""
        progress.untried = 0
        self.update_search(progress)

    def advance(self) -> list[News]:
        """Updates searches, stages and races for the runs that have changed, and returns what follows.

        That is the new runs, journal entries and notices since `advance` last returned. The caller applies the entries.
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
                self.update_search(progress)
            if progress and left != progress.left:
                self.update_search(progress)
                self.news.append(SearchResumed(progress.search.label) if progress.left else progress.ending())
        self._advance_stages_and_races()
        news = self.news
        self.news = []
        return news

    def add_run(self, run: Run, order: Order) -> None:
        """Puts a run on the agenda. `order` is its sort key in `in_order`."""
        if run.id in self.runs:  # a search has proposed a run that a grid already lists
            return
        self.runs[run.id] = run
        self.order[run.id] = order
        if not self.is_being_built:
            self.news.append(run)
        self.stages.add_run(run)
        self._update_run(run)
        if run.experiment.race:
            self._add_more_seeds(run, self.races.add(run, is_settled=self.is_settled(run)))

    def _add_more_seeds(self, last_required: Run, runs: list[Run]) -> None:
        """Adds a setting's extra seeds under `seeds: {min, max}`. They are listed after the last of its `min` runs."""
        for run in runs:
            if progress := self.search_of.get(last_required.id):
                self.search_of[run.id] = progress
            self.add_run(run, (*self.order[last_required.id], run.params["seed"]))

    def is_settled(self, run: Run) -> bool:
        """Returns whether a run has ended, and its metrics are up to date."""
        return self.has_ended(run) and not self.is_outdated(run)

    def _update_run(self, run: Run) -> None:
        """Passes a run's new state to the ranking, and to the search, race and stages that depend on it."""
        self.standings.update(run)
        if run.experiment.race:
            self.races.update_run(run.id, is_settled=self.is_settled(run))
        if (known := self._history.runs.get(run.id)) and known.attempts:
            self.best_run.reconsider(run)
        if progress := self.search_of.get(run.id):
            self._update_in_search(run, progress)
        self.stages.update_run(run)

    def _update_in_search(self, run: Run, progress: SearchProgress) -> None:
        """Notes whether a search's run has ended, and whether it has reached the search's `target`."""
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

    def add_searches(self, searches: Sequence[Search], orders: Mapping[Experiment, Order]) -> None:
        """Puts searches on the agenda, with the runs of the settings that the journal has for them."""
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
                self.stages.note_why_held(progress, search.experiment, search.fixed, search.parent)
            self.update_search(progress)

    def _add_setting(self, progress: SearchProgress, setting: Params, number: int) -> None:
        """Puts the runs of one of a search's settings on the agenda, one for each seed.

        `number` is the proposal's place in the journal's order, by which the runs are listed.
        """
        runs = search_settings.runs_of(progress.search, setting)
        if runs:
            progress.settings.append((setting, runs))
        for seed_number, run in enumerate(runs):
            self.search_of[run.id] = progress
            self.add_run(run, (*self._order_of_search[progress], number, seed_number))
            self._update_in_search(run, progress)

    def update_search(self, progress: SearchProgress) -> None:
        """Works out again whether a search may propose settings, and whether stages must wait for it."""
        search = progress.search
        is_held = self.stages.waits_for_top_to_choose(search.experiment) or self.lacks_files(search)
        self.open_searches.update(progress, may_propose=not is_held and self.selection.picks_search(search))
        self.stages.update_search(progress)

    def _has_all_settings(self, name: str) -> bool:
        """Returns whether no search or stage will add a setting to the experiment of this name.

        In a sweep without stages, the name "" stands for all experiments.
        """
        searches = (progress for progress in self.searches.values() if name in ("", progress.search.experiment.name))
        stages = (stage for stage in self.sweep.stages if stage.experiment.name == name)
        return not any(progress.left for progress in searches) and not any(map(self.stages.waits, stages))

    def _advance_stages_and_races(self) -> None:
        """Advances stages and races until nothing changes.

        A race that ends lets a stage begin, which may be a race itself.
        """
        while not self.must_be_rebuilt:
            self.stages.advance()
            for race in self.open_races():
                for entrant, count in race.advance():
                    self.add_seeds(entrant, count)
                if race.is_over:
                    self.stages.check_stages_after(race.name)
            if not self.stages.has_work:
                return
