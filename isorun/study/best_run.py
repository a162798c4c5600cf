"""Finds the best run so far, for the live view.

Each search looks only at the previous best, the runs that have not ended, and those that have changed.
"""

from collections import defaultdict
from collections.abc import Mapping

from isorun.model.history import SweepHistory
from isorun.model.plan import Run, Sweep, experiments_in
from isorun.study.standings import Standings


class BestRun:
    """Keeps track of the sweep's best run so far, for the live view."""

    def __init__(
        self, sweep: Sweep, history: SweepHistory, standings: Standings, order: Mapping[str, tuple[int, ...]]
    ) -> None:
        """`order` maps each run's id to its place in the sweep file, which breaks ties."""
        self._sweep = sweep
        self._history = history
        self._standings = standings
        self._order = order
        # The ids of the runs that could be the best, by experiment name. In a sweep without stages, all runs share the
        # key "".
        self._contenders: dict[str, set[str]] = defaultdict(set)
        self._tables = [""]
        if sweep.stages:
            experiments = experiments_in(sweep.runs, sweep.searches, sweep.stages)
            self._tables = list(dict.fromkeys(experiment.name for experiment in experiments))

    def reconsider(self, run: Run) -> None:
        """Marks a run whose result has changed, so that the next `find` looks at it."""
        self._contenders[run.name if self._sweep.stages else ""].add(run.id)

    def find(self) -> tuple[float, str] | None:
        """Returns the best run's score and id. With stages, it is from the last stage that has a value."""
        for name in reversed(self._tables):
            contenders = sorted(self._contenders[name], key=self._order.__getitem__)
            # Drop ended runs that rank behind another ended run, since they can never be the best.
            ended = [id for id in contenders if self._history.runs[id].has_ended]
            self._contenders[name].difference_update(ended)
            if best_ended := self._standings.best_of(ended):
                self._contenders[name].add(best_ended[1])
            if best := self._standings.best_of(contenders):
                return best
        return None
