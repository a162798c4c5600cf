"""Turns a search's trials into the points and scores that are given to Optuna's samplers."""

import bisect
import random
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from isorun.model.axis import Axis, Choice
from isorun.model.params import Params
from isorun.sources.search.optuna_models import Dimension, Question

# Optuna gets only the best trials and a sample of the rest, so that it stays quick in a long search.
_BEST_KEPT = 21
_MAX_FOR_GP = 64
_MAX_FOR_TPE = 300
_MAX_UNSCORED_FOR_GP = 8
_MAX_INDEXED = 32  # a range with more values than this is treated as continuous
# After a range is narrowed, an old trial still counts if it lies outside by at most this share of the range.
_JUST_OUTSIDE = 0.1


class Trial(NamedTuple):
    """A setting that a search has tried, with its score. Lower is better."""

    setting: Params
    score: float | None  # lower is better. Infinite if it went wrong, and None until it has a value


def question_for(axes: Sequence[Axis], trials: Sequence[Trial], draws: random.Random) -> Question:
    """Returns the question to ask Optuna for the next setting.

    Two models take turns: the Gaussian process wins on smooth problems, and TPE on noisy ones. Both get ranks in place
    of values, so that one huge loss does not flatten the rest.
    """
    unscored = [trial for trial in trials if trial.score is None]
    uses_gp = len(trials) % 2 == 1 and len(unscored) <= _MAX_UNSCORED_FOR_GP
    scores = {at: trial.score for at, trial in enumerate(trials) if trial.score is not None}
    ranked = sorted(scores, key=scores.__getitem__)
    in_order = sorted(scores.values())
    if len(ranked) > (most := _MAX_FOR_GP if uses_gp else _MAX_FOR_TPE):
        ranked = ranked[:_BEST_KEPT] + draws.sample(ranked[_BEST_KEPT:], most - _BEST_KEPT)
    known = [(trials[at].setting, _normal_score(scores[at], in_order)) for at in sorted(ranked)]
    # Give the Gaussian process the running trials too, with an average score. Otherwise it would propose nearly the
    # same setting for each free GPU.
    known += [(trial.setting, 0.0) for trial in unscored if uses_gp]
    dimensions = list(map(_dimension, axes))
    question_points = []
    question_scores = []
    for setting, score in known:
        if (point := _point(axes, dimensions, setting, draws if uses_gp else None)) is not None:
            question_points.append(point)
            question_scores.append(score)
    return Question("gp" if uses_gp else "tpe", dimensions, question_points, question_scores, draws.getrandbits(32))


def as_fractions_of_ranges(point: Sequence[float], dimensions: Sequence[Dimension]) -> list[float]:
    """Converts the coordinates that Optuna has proposed to a fraction from 0 to 1 of each param's range."""
    return [
        (at + 0.5) / dimension.size if dimension.size else at for at, dimension in zip(point, dimensions, strict=True)
    ]


def _normal_score(score: float, in_order: Sequence[float]) -> float:
    """Returns a score's rank as a standard normal value, so that outliers do not mislead the sampler."""
    middle_rank = (bisect.bisect_left(in_order, score) + bisect.bisect_right(in_order, score)) / 2
    return statistics.NormalDist().inv_cdf(middle_rank / len(in_order))


def _dimension(axis: Axis) -> Dimension:
    """Returns how the sampler sees a param: as one of so many values, or as a continuous range."""
    if isinstance(axis, Choice):
        return Dimension(axis.size, axis.is_ordered)
    return Dimension(axis.size if not axis.log and axis.size <= _MAX_INDEXED else None)


def _point(
    axes: Sequence[Axis], dimensions: Sequence[Dimension], setting: Params, draws: random.Random | None
) -> list[float | None] | None:
    """Returns a setting's coordinates, or None if it lies well outside the search space as last edited.

    A conditional param that does not apply gets a random coordinate from `draws`, or None if `draws` is None.
    """
    point: list[float | None] = []
    for axis, dimension in zip(axes, dimensions, strict=True):
        if axis.name not in setting or not axis.applies_to(setting):
            point.append(_coordinate(draws.random(), dimension) if draws else None)
        elif (position := _position(axis, setting[axis.name])) is None:
            return None
        else:
            point.append(_coordinate(position, dimension))
    return point


def _position(axis: Axis, value: Any) -> float | None:
    """Returns where a value lies on an axis, from 0 to 1, or None if it lies well outside it."""
    position = axis.position_of(value)
    return None if position is None or abs(position - 0.5) > 0.5 + _JUST_OUTSIDE else min(max(position, 0.0), 1.0)


def _coordinate(position: float, dimension: Dimension) -> float:
    """Converts a fraction from 0 to 1 of a param's range to the coordinate that Optuna takes.

    That is the index of a value for a discrete param, and the fraction itself for a continuous one.
    """
    return min(int(position * dimension.size), dimension.size - 1) if dimension.size else position
