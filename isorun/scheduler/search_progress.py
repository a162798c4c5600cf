"""How far each search has come."""

from collections.abc import Iterator

from isorun.model.history import SweepHistory
from isorun.model.notices import SearchEnded
from isorun.model.plan import Params, Run, Search
from isorun.policy import search_settings
from isorun.scheduler.events import RunsProposed
from isorun.scheduler.standings import Standings


class SearchProgress:
    def __init__(self, search: Search) -> None:
        self.search = search
        self.settings: list[tuple[Params, list[Run]]] = []  # in the order proposed
        self.unfinished: set[str] = set()  # run ids
        self.left = 0  # settings to propose
        self.has_reached_target = False

    @property
    def runs_left(self) -> int:
        return self.left * max(1, len(self.search.seeds))

    def reaches_target(self, score: float | None, sign: int) -> bool:
        return score is not None and self.search.target is not None and score <= sign * self.search.target

    def ending(self) -> SearchEnded:
        search, tried = self.search, len(self.settings)
        return SearchEnded(
            search.label, "target" if self.has_reached_target else "runs" if tried >= search.runs else "used_up", tried
        )


class SearchTable:
    def __init__(self, proposal: RunsProposed, history: SweepHistory, standings: Standings) -> None:
        self.by_search = {search: SearchProgress(search) for search in proposal.searches}
        self.by_run: dict[str, SearchProgress] = {}
        self.taken = {run.id for run in proposal.listed} if proposal.searches else set()
        self._history, sign = history, proposal.objective.sign if proposal.objective else 1
        for search, proposals in search_settings.proposals_by_search(proposal.searches, history).items():
            progress = self.by_search[search]
            for setting in (proposed.params for proposed in proposals):
                self.add(progress, setting, search_settings.runs_of(search, setting))
            scores = (standings.score(run.id) for _, runs in progress.settings for run in runs)
            progress.has_reached_target = any(progress.reaches_target(score, sign) for score in scores)
            if not progress.has_reached_target:
                progress.left = search_settings.count_left(search, len(progress.settings), self.taken)

    def add(self, progress: SearchProgress, setting: Params, runs: list[Run]) -> None:
        if runs:
            progress.settings.append((setting, runs))
        for run in runs:
            self.by_run[run.id] = progress
            self.taken.add(run.id)
            if not ((known := self._history.runs.get(run.id)) and known.has_ended):
                progress.unfinished.add(run.id)

    def keep_endings(self, earlier: "SearchTable") -> None:
        """For the same file. A search may have ended for a cause that the journal does not show yet."""
        ended = {search.key: progress for search, progress in earlier.by_search.items() if not progress.left}
        for search, progress in self.by_search.items():
            if search.key in ended:
                progress.left, progress.has_reached_target = 0, ended[search.key].has_reached_target

    def unfinished(self) -> Iterator[SearchProgress]:
        """Those with settings left to propose."""
        return (progress for progress in self.by_search.values() if progress.left)
