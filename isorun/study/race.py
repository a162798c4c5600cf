"""`seeds: {min, max}`: more seeds go only to the settings that could still be the best.

The settings are compared each time that they reach one of a few fixed numbers of seeds. The test is that of `isorun
compare`, corrected for being repeated.

The journal records only how many seeds each setting was given. Which settings remain is worked out again from their
results.
"""

from collections.abc import Iterator

from isorun.model.history import SweepHistory
from isorun.model.plan import RaceRules, Run
from isorun.study.evidence import Evidence, Sample
from isorun.study.intervals import risk_of_each
from isorun.study.ranking import Ranking
from isorun.study.verdicts import compare

# The factor by which the number of seeds grows from one comparison of the settings to the next. Comparing more often
# would widen the confidence intervals, and less often would waste seeds.
_GROWTH = 1.25


def counts_to_compare_at(fewest: int, most: int) -> tuple[int, ...]:
    """Returns the numbers of seeds at which a race compares its settings, from `fewest` to `most`."""
    counts = [fewest]
    while counts[-1] < most:
        counts.append(min(most, max(counts[-1] + 1, round(counts[-1] * _GROWTH))))
    return tuple(counts)


def still_in(samples: list[Sample], settings: int, rules: RaceRules, sign: int) -> list[int]:
    """Returns the indexes of the settings that more seeds could show to be the best.

    `settings` is how many began the race.
    """
    known = [at for at, sample in enumerate(samples) if sample.mean is not None]
    best_tier = min((samples[at].tier for at in known), default=0)
    contenders = [at for at in known if samples[at].tier == best_tier and samples[at].values]
    if not contenders:
        return []
    leader = min(contenders, key=lambda at: sign * (samples[at].mean or 0))
    risk = risk_of_each(settings, len(rules.counts), is_baseline_picked=True)
    verdicts = {at: compare(samples[at], samples[leader], risk, sign, rules.margin).verdict for at in contenders}
    return [at for at in contenders if at == leader or verdicts[at] not in ("worse", "same")]


class Entrant:
    """One setting of a race."""

    def __init__(self, first: Run) -> None:
        self.runs = [first]  # the setting's runs, in the order of its seeds

    @property
    def last_usual(self) -> Run:
        """Returns the run of the last of the `min` seeds, which every setting gets."""
        rules = self.runs[0].experiment.race
        assert rules
        return self.runs[: rules.counts[0]][-1]

    def run_with(self, seed_number: int) -> Run:
        """Returns this setting's run with the experiment's nth seed."""
        first = self.runs[0]
        return Run.of(first.experiment, first.params | {"seed": first.experiment.seeds[seed_number]}, first.parent)


class Race:
    """Gives more seeds to the settings that could still be the best, under `seeds: {min, max}`."""

    def __init__(self, name: str, rules: RaceRules, history: SweepHistory, ranking: Ranking) -> None:
        self.name = name
        self.rules = rules
        self.entrants: list[Entrant] = []
        self.unsettled: set[str] = set()  # runs that have not ended, or whose metrics must be read again
        self._history = history
        self._ranking = ranking
        self._seed_numbers: dict[str, int] = {}  # a run's id → the index of its seed
        self._in: list[Entrant] = []
        self._look = 0  # how many comparisons have been made
        self._asked_for = 0  # how many seeds the remaining settings have been given

    @property
    def is_over(self) -> bool:
        """Returns whether at most one setting is left, or the seeds are used up."""
        return len(self._in) < 2 or self._look == len(self.rules.counts)

    def add_entrant(self, entrant: Entrant) -> None:
        """Adds a setting to the race, unless the user has cancelled its experiment."""
        if entrant.runs[0].experiment.identity_hash in self._history.cancelled_experiments:
            return
        self.entrants.append(entrant)
        if self._look:
            self._start_over()
        else:
            self._in.append(entrant)

    def note(self, id: str, seed_number: int | None = None, *, is_settled: bool) -> None:
        """Notes whether a run's result is final.

        For a new run, pass `seed_number`, the index of its seed. Call it again without that whenever the run gets a
        journal entry.
        """
        number = self._seed_numbers.setdefault(id, seed_number or 0)
        if is_settled:
            self.unsettled.discard(id)
        else:
            self.unsettled.add(id)
        if self._look and number < self.rules.counts[self._look - 1] and seed_number is None:
            # Redo the comparisons: this run's result has changed, and an earlier comparison used its old result.
            self._start_over()

    def advance(self) -> Iterator[tuple[Entrant, int]]:
        """Makes each comparison that is due. Yields the settings that need more seeds, each with its new count."""
        while not self.is_over:
            count = self.rules.counts[self._look]
            if self._asked_for != count:
                self._asked_for = count
                yield from ((entrant, count) for entrant in self._in if len(entrant.runs) < count)
            if any(run.id in self.unsettled for entrant in reversed(self._in) for run in entrant.runs[:count]):
                return
            assert self._ranking.objective
            samples = [self._sample_of(entrant.runs[:count]) for entrant in self._in]
            kept = still_in(samples, len(self.entrants), self.rules, self._ranking.objective.sign)
            self._in, self._look = [self._in[at] for at in kept], self._look + 1

    def spare_seed(self) -> Entrant | None:
        """Returns the setting that should get an extra seed to fill an idle GPU, or None.

        Of the two leading settings, it is the one with fewer seeds. No setting gets more seeds than the comparison
        after the pending one needs.
        """
        if self.is_over or self._look + 1 == len(self.rules.counts):
            return None
        samples = {entrant: self._sample_of(entrant.runs) for entrant in self._in}
        known = [entrant for entrant, sample in samples.items() if sample.mean is not None]
        known.sort(key=lambda entrant: (samples[entrant].tier, self._ranking.score(samples[entrant].mean or 0)))
        unknown = (entrant for entrant in self._in if not any(map(self._has_ended, entrant.runs)))
        likeliest = [*known, *unknown][:2]
        with_room = (entrant for entrant in likeliest if len(entrant.runs) < self.rules.counts[self._look + 1])
        return min(with_room, key=lambda entrant: len(entrant.runs), default=None)

    def _start_over(self) -> None:
        """Puts all settings back in the race, and goes back to its first comparison."""
        self._in = list(self.entrants)
        self._look = 0
        self._asked_for = 0

    def _has_ended(self, run: Run) -> bool:
        return self._history.of(run).has_ended

    def _sample_of(self, runs: list[Run]) -> Sample:
        """Returns a setting's values by seed. If the code has changed, only seeds that ran the newest code count."""
        rows = self._ranking.of_settings(map(self._history.of, runs))
        newest = max(rows, key=lambda row: max((run.attempts[-1].start.at for run in row.finished), default=0))
        return Evidence(self._history, self._ranking).sample_of(newest)
