"""An experiment's `seeds`: a list, a count, or a race."""

import itertools
from collections.abc import Container
from typing import NamedTuple

from isorun.config.schema import RaceKeys
from isorun.config.section import Section
from isorun.model.plan import RaceRules
from isorun.study.race import counts_to_compare_at

# Popular seeds, which are never chosen: a script that was tuned on one of them would look too good with it.
_USUAL = {0, 1, 42, 123, 777, 999, 1000, 1024, 1111, 1234, 1337, 12345}
_FIRST = 101
_PER_STAGE = 10_000


class Seeds(NamedTuple):
    """What an experiment's `seeds` key asks for."""

    values: tuple[int, ...] = ()
    race: RaceRules | None = None

    @property
    def at_first(self) -> tuple[int, ...]:
        """Returns the seeds that every setting gets, before a race adds more."""
        return self.values[: self.race.counts[0]] if self.race else self.values


def read_seeds(experiment: Section, depth: int, taken: Container[object]) -> Seeds:
    """Reads the `seeds` key.

    `depth` is how many experiments come before this one in its chain of `after`, and `taken` holds their seeds.
    """
    if "seeds" not in experiment:
        return Seeds()
    if isinstance(experiment["seeds"].value, dict):
        race = _read_race(Section(experiment["seeds"], RaceKeys, experiment.problems))
        return Seeds(_fresh_seeds(race.counts[-1], depth, taken), race)
    if not experiment.fits("seeds"):
        return Seeds((0,))
    written = experiment.get("seeds")
    return Seeds(tuple(written) if isinstance(written, list) else _fresh_seeds(written, depth, taken))


def _read_race(section: Section) -> RaceRules:
    fewest = section.get("min")
    most = section.get("max") if "max" in section else fewest
    if fewest < 2:
        section.complain("min", "one seed shows no spread, so a race needs a `min` of 2 or more")
    elif most < fewest:
        section.complain("max", f"`max` is below `min`, which is {fewest}; raise it")
    return RaceRules(counts_to_compare_at(fewest, max(fewest, most)), section.get("margin"))


def _fresh_seeds(count: int, depth: int, taken: Container[object]) -> tuple[int, ...]:
    """Returns `count` seeds, skipping popular ones such as 123 and those in `taken`.

    Each stage starts 10,000 higher than its parent, so giving one stage more seeds does not change another's.
    """
    candidates = itertools.count(_FIRST + depth * _PER_STAGE)
    return tuple(itertools.islice((seed for seed in candidates if seed not in _USUAL and seed not in taken), count))
