"""Chooses a search's next setting. It keeps nothing between calls, so the same trials give the same setting."""

import itertools
import math
import random
from collections.abc import Callable, Container, Iterator, Sequence

from isorun.model.params import Params
from isorun.model.plan import Search
from isorun.sources.search.optuna_models import Question
from isorun.sources.search.question import Trial, as_fractions_of_ranges, question_for
from isorun.study.search_settings import is_new, matches, new_settings, runs_of, setting_at

RANDOM_TRIALS = 8  # `bayes` draws at random until this many runs have a result

_NEARBY_TRIES = 60
_RANDOM_TRIES = 200
_LISTED_TRIES = 1000

AskModel = Callable[[Question], list[float]]


def propose(
    search: Search, trials: Sequence[Trial], taken: Container[str], ask: AskModel | None = None
) -> Params | None:
    """Returns the next setting to try, or None once the space is used up.

    `taken` holds the ids of the existing runs.
    """
    draws = random.Random(f"{search.seed} {len(trials)}")
    scores = [trial.score for trial in trials if trial.score is not None]
    promising = []
    if ask and search.method == "bayes" and len(scores) >= RANDOM_TRIALS and min(scores) < math.inf:
        question = question_for(search.axes, trials, draws)
        promising = as_fractions_of_ranges(ask(question), question.dimensions)
    untried = (
        given
        for given in search.first
        if not any(_matches_first_setting(search, trial.setting, given) for trial in trials)
    )
    for given in (*untried, None):
        candidates = itertools.chain(
            _candidates_near(promising, draws) if promising else (), _random_candidates(search, draws)
        )
        for setting in (setting_at(search, positions, given) for positions in candidates):
            if is_new(search, setting, taken):
                return setting
    # Random draws found no untried setting, so few are left. List those, and pick one.
    left = list(itertools.islice(new_settings(search, taken), _LISTED_TRIES))
    return draws.choice(left) if left else None


def sample_settings(search: Search, count: int) -> list[Params]:
    """Returns the first few settings that a new search would try."""
    trials: list[Trial] = []
    taken: set[str] = set()
    while len(trials) < min(count, search.runs) and (setting := propose(search, trials, taken)) is not None:
        trials.append(Trial(setting, None))
        taken.update(run.id for run in runs_of(search, setting))
    return [trial.setting for trial in trials]


def _matches_first_setting(search: Search, setting: Params, given: Params) -> bool:
    """Returns whether a setting matches `given`, one of the settings listed under the search's `first`.

    Conditional params that do not apply to the setting are ignored.
    """
    applying = {axis.name for axis in search.axes if axis.applies_to(setting)}
    return matches(setting, {name: value for name, value in given.items() if name in applying})


def _candidates_near(start: Sequence[float], draws: random.Random) -> Iterator[list[float]]:
    """Yields `start`, then random candidates ever further from it, in case it is tried or excluded.

    Each candidate is a list with a fraction from 0 to 1 of each param's range.
    """
    for count in range(_NEARBY_TRIES):
        spread = count / _NEARBY_TRIES / 2
        yield [min(max(draws.gauss(position, spread), 0), 1) for position in start]


def _random_candidates(search: Search, draws: random.Random) -> Iterator[list[float]]:
    """Returns random candidates from the whole space, each with a fraction of every param's range."""
    return ([draws.random() for _ in search.axes] for _ in range(_RANDOM_TRIES))
