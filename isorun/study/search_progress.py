"""How far each search has come, and whose turn it is to propose."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator

from isorun.model.history import SweepHistory
from isorun.model.metrics import mean_of
from isorun.model.notices import SearchEnded
from isorun.model.params import Params
from isorun.model.plan import Experiment, Run, Search

# How many settings a search with a `time` limit is assumed to have left, until its speed is known. It is enough to make
# isorun ask a cluster for nodes.
_SETTINGS_BEFORE_ANY_PACE = 64


class SearchProgress:
    """The settings that one search has tried, and how many more it will propose."""

    def __init__(self, search: Search, number: int) -> None:
        """`number` is the search's place in the order of creation, which breaks ties in `OpenSearches`."""
        self.search = search
        self.number = number
        self.settings: list[tuple[Params, list[Run]]] = []  # in the order proposed
        self.unfinished: set[str] = set()  # ids of its runs that have not ended
        self.at_target: set[str] = set()  # ids of the runs that have reached `target`
        self.has_converged = False  # `patience` has run out
        self.seconds_spent = 0.0  # how long it has had runs going; counted only if it has a `time`
        self.is_cancelled = False
        self.untried = 0  # settings that it may still propose

    @property
    def left(self) -> int:
        """Returns how many more settings the search may propose, which is 0 once it has ended."""
        return 0 if self.at_target or self.has_converged or self.is_out_of_time or self.is_cancelled else self.untried

    @property
    def is_out_of_time(self) -> bool:
        return self.seconds_spent >= (self.search.seconds or math.inf)

    @property
    def runs_left(self) -> int:
        """Returns how many more runs the search will make.

        With a `time` limit, this is an estimate from its pace so far.
        """
        settings = self.left
        if self.search.seconds and self.seconds_spent:
            pace = len(self.settings) / self.seconds_spent
            settings = min(settings, math.ceil(pace * max(0, self.search.seconds - self.seconds_spent)))
        elif self.search.seconds:
            settings = min(settings, _SETTINGS_BEFORE_ANY_PACE)
        return settings * max(1, len(self.search.seeds))

    def review_time(self, history: SweepHistory) -> None:
        """Updates `seconds_spent`. Time in which several of its runs were going counts once."""
        if not self.search.seconds:
            return
        runs = (history.runs.get(run.id) for _, runs in self.settings for run in runs)
        spans = sorted((attempt.start.at, attempt.seconds) for run in runs if run for attempt in run.attempts)
        self.seconds_spent = 0.0
        counted_until = -math.inf
        for start, seconds in spans:
            self.seconds_spent += max(0, start + seconds - max(start, counted_until))
            counted_until = max(counted_until, start + seconds)

    def review_patience(self, score_of: Callable[[str], float | None]) -> None:
        """Sets `has_converged` if `patience` settings in a row have ended without a new best."""
        if not self.search.patience:
            return
        best = math.inf
        since_best = 0
        for _, runs in self.settings:
            if self.unfinished.isdisjoint(run.id for run in runs):
                scores = [score for run in runs if (score := score_of(run.id)) is not None]
                if scores and mean_of(scores) < best:
                    best = mean_of(scores)
                    since_best = 0
                elif scores and best < math.inf:
                    since_best += 1
        self.has_converged = since_best >= self.search.patience

    def ending(self) -> SearchEnded:
        """Returns the notice that says why the search has ended."""
        tried = len(self.settings)
        if self.at_target:
            return SearchEnded(self.search.label, "target", tried)
        if self.is_cancelled and self.untried:
            return SearchEnded(self.search.label, "cancelled", tried)
        if self.is_out_of_time and self.untried:
            return SearchEnded(self.search.label, "time", tried)
        if self.has_converged and self.untried:
            return SearchEnded(self.search.label, "patience", tried)
        return SearchEnded(self.search.label, "runs" if tried >= self.search.runs else "used_up", tried)


class OpenSearches:
    """The searches that may propose a setting now, with those that have tried the fewest settings first.

    A stage has one search for each parent run, so there can be many. An update therefore never loops over them all.
    """

    def __init__(self) -> None:
        self.runs_left: Counter[Experiment] = Counter()
        # Each experiment's searches, the one with the fewest settings first.
        self._queues: dict[Experiment, list[tuple[int, int, SearchProgress]]] = {}
        # For each queued search, how many settings it had tried and how many runs it had left when it was queued.
        self._counts_when_queued: dict[SearchProgress, tuple[int, int]] = {}

    def in_turn(self, experiment: Experiment) -> Iterator[SearchProgress]:
        """Returns an experiment's searches that may propose, the one with the fewest settings first."""
        return (progress for _, _, progress in self._queues.get(experiment, ()))

    def update(self, progress: SearchProgress, *, may_propose: bool) -> None:
        """Lists a search among those that may propose a setting, or removes it, and updates `runs_left`."""
        experiment = progress.search.experiment
        queue = self._queues.setdefault(experiment, [])
        if progress in self._counts_when_queued:
            tried, runs_left = self._counts_when_queued.pop(progress)
            del queue[bisect.bisect_left(queue, (tried, progress.number))]
            self.runs_left[experiment] -= runs_left
        if may_propose and progress.left:
            self._counts_when_queued[progress] = len(progress.settings), progress.runs_left
            bisect.insort(queue, (len(progress.settings), progress.number, progress))
            self.runs_left[experiment] += progress.runs_left
        if not queue:
            self.runs_left.pop(experiment, None)
