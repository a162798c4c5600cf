"""How far each search has come, and whose turn it is to propose."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator

from isorun.model.metrics import mean_of
from isorun.model.notices import SearchEnded
from isorun.model.plan import Experiment, Params, Run, Search


class SearchProgress:
    def __init__(self, search: Search, number: int) -> None:
        """`number` tells searches apart in the order in which they were made."""
        self.search, self.number = search, number
        self.settings: list[tuple[Params, list[Run]]] = []  # in the order proposed
        self.unfinished: set[str] = set()  # run ids
        self.at_target: set[str] = set()  # the runs that have reached it
        self.has_converged = False  # by its `patience`
        self.untried = 0  # settings that it may still propose

    @property
    def left(self) -> int:
        """How many more settings it will propose."""
        return 0 if self.at_target or self.has_converged else self.untried

    @property
    def runs_left(self) -> int:
        return self.left * max(1, len(self.search.seeds))

    def review_patience(self, score_of: Callable[[str], float | None]) -> None:
        if not self.search.patience:
            return
        best, since_best = math.inf, 0
        for _, runs in self.settings:
            if self.unfinished.isdisjoint(run.id for run in runs):
                scores = [score for run in runs if (score := score_of(run.id)) is not None]
                if scores and mean_of(scores) < best:
                    best, since_best = mean_of(scores), 0
                elif scores and best < math.inf:
                    since_best += 1
        self.has_converged = since_best >= self.search.patience

    def ending(self) -> SearchEnded:
        tried = len(self.settings)
        if self.at_target:
            return SearchEnded(self.search.label, "target", tried)
        if self.has_converged and self.untried:
            return SearchEnded(self.search.label, "patience", tried)
        return SearchEnded(self.search.label, "runs" if tried >= self.search.runs else "used_up", tried)


class OpenSearches:
    """The searches that may propose now. A stage has one for each parent, so nothing here goes through them all."""

    def __init__(self) -> None:
        self.runs_left: Counter[Experiment] = Counter()
        self._lines: dict[Experiment, list[tuple[int, int, SearchProgress]]] = {}  # the fewest settings first
        self._known: dict[SearchProgress, tuple[int, int]] = {}  # its settings and runs left, when it was put in line

    def in_turn(self, experiment: Experiment) -> Iterator[SearchProgress]:
        return (progress for _, _, progress in self._lines.get(experiment, ()))

    def update(self, progress: SearchProgress, *, may_propose: bool) -> None:
        experiment = progress.search.experiment
        line = self._lines.setdefault(experiment, [])
        if progress in self._known:
            tried, runs_left = self._known.pop(progress)
            del line[bisect.bisect_left(line, (tried, progress.number))]
            self.runs_left[experiment] -= runs_left
        if may_propose and progress.left:
            self._known[progress] = len(progress.settings), progress.runs_left
            bisect.insort(line, (len(progress.settings), progress.number, progress))
            self.runs_left[experiment] += progress.runs_left
        if not line:
            self.runs_left.pop(experiment, None)
