"""The process in which Optuna's samplers run.

It is separate so that the sweep's process never imports torch, and is not slowed by sampling.
"""

import contextlib
import os
import sys
from typing import Any, Literal

import msgspec
from msgspec import Struct

from isorun.node.streams import MARK

_TPE_CANDIDATES = 48


class Dimension(Struct, frozen=True):
    """One param as the sampler sees it: one of `size` values or, without a size, a number from 0 to 1."""

    size: int | None  # the number of choices, or None for a continuous value from 0 to 1
    is_ordered: bool = True


class Question(Struct, frozen=True):
    """A request to Optuna for the next setting to try, with the settings so far and their scores.

    Each item of `points` is one setting, as a coordinate for each param. Optuna gets it as a completed trial, even if
    its run was stopped early or is still running.
    """

    model: Literal["gp", "tpe"]
    dimensions: list[Dimension]
    points: list[list[float | None]]  # None where a param does not apply, which only "tpe" allows
    scores: list[float]  # lower is better
    seed: int


Answer = list[float] | str  # the coordinates of the proposed setting, or an error message


def answer(question: Question) -> list[float]:
    """Returns the setting that Optuna proposes, as one coordinate for each param.

    If the Gaussian process fails, as it does without torch or before Optuna 3.6, TPE is used instead.
    """
    if question.model == "gp":
        with contextlib.suppress(Exception):
            return _ask_optuna(question)
    return _ask_optuna(msgspec.structs.replace(question, model="tpe"))


def _ask_optuna(question: Question) -> list[float]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler: optuna.samplers.BaseSampler
    if question.model == "gp":
        sampler = optuna.samplers.GPSampler(n_startup_trials=1, seed=question.seed)
    else:
        options: dict[str, Any] = {"n_ei_candidates": _TPE_CANDIDATES, "constant_liar": False}
        sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=question.seed, **options)
    space = {str(at): _distribution(dimension) for at, dimension in enumerate(question.dimensions)}
    study = optuna.create_study(sampler=sampler)
    for point, score in zip(question.points, question.scores, strict=True):
        params = {name: value for name, value in zip(space, point, strict=True) if value is not None}
        distributions = {name: space[name] for name in params}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    chosen = study.ask(space).params
    return [float(chosen[name]) for name in space]


def _distribution(dimension: Dimension) -> Any:
    """Returns the Optuna distribution for one param of the search space."""
    from optuna import distributions

    # Optuna 2, which Hydra's sweeper needs, has other names for the distributions.
    known = vars(distributions)
    if dimension.size is None:
        return (known.get("FloatDistribution") or known["UniformDistribution"])(0, 1)
    if dimension.is_ordered:
        return (known.get("IntDistribution") or known["IntUniformDistribution"])(0, dimension.size - 1)
    return distributions.CategoricalDistribution(range(dimension.size))


def main() -> None:
    # A dummy question loads Optuna and torch now, so that the first real one is quick.
    with contextlib.suppress(Exception):
        answer(Question("gp", [Dimension(None)], [[0.2], [0.8]], [0, 1], 0))
    with contextlib.suppress(OSError):  # the sweep has gone
        for line in sys.stdin.buffer:
            try:
                reply: Answer = answer(msgspec.json.decode(line, type=Question))
            except Exception as error:
                reply = f"{type(error).__name__}: {error}"
            sys.stdout.buffer.write(MARK + msgspec.json.encode(reply) + b"\n")
            sys.stdout.buffer.flush()
    os._exit(0)  # exit at once, since torch takes most of a second to unload
