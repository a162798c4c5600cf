"""A sweep's races. The settings of one table race each other, if they have the same `seeds`."""

from isorun.model.history import SweepHistory
from isorun.model.plan import RaceRules, Run, canonical, without_seed
from isorun.study.race import Entrant, Race
from isorun.study.ranking import Ranking


class Races:
    def __init__(self, history: SweepHistory, ranking: Ranking, *, has_stages: bool) -> None:
        self.all: dict[tuple[str, RaceRules], Race] = {}
        self._history = history
        self._ranking = ranking
        self._has_stages = has_stages
        self._entrants: dict[tuple[str, str, str | None], Entrant] = {}
        self._race_of: dict[str, Race] = {}  # by run id

    def add(self, run: Run, *, is_settled: bool) -> list[Run]:
        """Adds a run to its race.

        With the last of a setting's `min` seeds, it returns the extra seeds' runs that the journal has.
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

    def note(self, id: str, *, is_settled: bool) -> None:
        if race := self._race_of.get(id):
            race.note(id, is_settled=is_settled)

    def holds_up(self, name: str) -> bool:
        return any(race.name == name and not race.is_over for race in self.all.values())
