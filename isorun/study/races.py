"""Keeps a sweep's races, in which settings with the same `seeds: {min, max}` compete for more seeds.

In a sweep with stages, each experiment name has its own race. Otherwise the experiments share one.
"""

from isorun.model.history import SweepHistory
from isorun.model.params import canonical, without_seed
from isorun.model.plan import RaceRules, Run
from isorun.study.race import Entrant, Race
from isorun.study.ranking import Ranking


class Races:
    """All of a sweep's races, that is, its experiments with `seeds: {min, max}`."""

    def __init__(self, history: SweepHistory, ranking: Ranking, *, has_stages: bool) -> None:
        self.all: dict[tuple[str, RaceRules], Race] = {}
        self._history = history
        self._ranking = ranking
        self._has_stages = has_stages
        self._entrants: dict[tuple[str, str, str | None], Entrant] = {}
        self._race_of: dict[str, Race] = {}  # by run id

    def add(self, run: Run, *, is_settled: bool) -> list[Run]:
        """Adds a run to its race, and returns the extra runs that the journal records for its setting.

        They are returned only with the last of the setting's `min` seeds; for any other run the list is empty.
        `is_settled` says whether the run has ended and its metrics are up to date.
        """
        experiment = run.experiment
        assert experiment.race
        name = run.name if self._has_stages else ""
        if (name, experiment.race) not in self.all:
            self.all[name, experiment.race] = Race(name, experiment.race, self._history, self._ranking)
        race = self._race_of[run.id] = self.all[name, experiment.race]
        key = experiment.identity_hash, canonical(without_seed(run.params)), run.parent.id if run.parent else None
        if entrant := self._entrants.get(key):
            entrant.runs.append(run)
        else:
            race.add_entrant(entrant := self._entrants.setdefault(key, Entrant(run)))
        race.note(run.id, len(entrant.runs) - 1, is_settled=is_settled)
        if len(entrant.runs) != race.rules.counts[0]:
            return []
        count = min(self._history.seed_counts.get(entrant.runs[0].id, 0), race.rules.counts[-1])
        return list(map(entrant.run_with, range(len(entrant.runs), count)))

    def update_run(self, id: str, *, is_settled: bool) -> None:
        """Tells a run's race whether its result is final: it has ended, and its metrics need no rereading."""
        if race := self._race_of.get(id):
            race.note(id, is_settled=is_settled)

    def holds_up(self, name: str) -> bool:
        """Returns whether this experiment has a race that has not ended, which a stage after it must wait for."""
        return any(race.name == name and not race.is_over for race in self.all.values())
