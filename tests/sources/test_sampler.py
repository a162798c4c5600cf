"""What a search proposes, with the library's real samplers."""

import math
import random
import statistics

import pytest

from isorun.config.load import load
from isorun.model.outcome import MemoryProfile
from isorun.model.units import GIB, MIB
from isorun.sources.search import optuna_models
from isorun.sources.search.memory import MeasuredRun, estimate_need, first_profile
from isorun.sources.search.question import Trial
from isorun.sources.search.sampler import propose
from isorun.study.search_settings import runs_of

LR = {"lr": {"min": 1e-6, "max": 1.0, "log": True}}


def search_of(space, more=(), **keys):
    experiment = {"command": "train {flags}", "search": {"runs": 99, "space": space, **keys}, **dict(more)}
    return load(
        {"objective": {"metric": "loss", "goal": "min"}, "experiments": [experiment]}, check_code=False
    ).searches[0]


def tried(search, score, count, earlier=()):
    trials, taken = list(earlier), set()
    while len(trials) < count and (setting := propose(search, trials, taken, optuna_models.answer)):
        taken.update(run.id for run in runs_of(search, setting))
        trials.append(Trial(setting, score(**setting)))
    return trials


def bowl(lr, **_):
    return (math.log10(lr) + 3) ** 2


def test_it_homes_in_on_conditional_and_listed_params():
    space = LR | {"opt": ["adam", "sgd", "lion"], "momentum": {"min": 0.0, "max": 1.0, "when": {"opt": "sgd"}}}
    trials = tried(search_of(space), lambda lr, opt, momentum=None: bowl(lr) + (opt != "sgd") * 5, 36)
    assert all(("momentum" in one.setting) == (one.setting["opt"] == "sgd") for one in trials)
    assert sum(one.score < 1 for one in trials[8:]) >= 7 and min(one.score for one in trials) < 0.01  # at random, 3


def test_it_steers_away_from_settings_that_went_wrong():
    trials = tried(search_of({"width": {"min": 1, "max": 1000}}), lambda width: math.inf if width > 300 else -width, 32)
    assert sum(one.score == math.inf for one in trials[8:]) <= 11  # at random, 17
    assert min(one.score for one in trials) < -280


def test_a_small_space_is_tried_once_and_first_comes_first():
    space, more = {"a": [1, 2, 4, 8], "b": [*"xyz"], "c": [0]}, {"exclude": [{"a": 8, "b": "x"}]}
    trials = tried(search_of(space, more, first=[{"a": 4.0, "b": "z"}, {"a": 2}]), lambda a, **_: a, 99)
    assert len(trials) == len({str(one.setting) for one in trials}) == 11
    assert str(trials[0].setting) == "{'a': 4, 'b': 'z', 'c': 0}" and trials[1].setting["a"] == 2


def test_trials_from_another_space_are_used():
    draws = random.Random(0)
    settings = [{"lr": 10 ** draws.uniform(-9, 3), "opt": draws.choice(["gone", "adam"]), "old": 1} for _ in range(60)]
    earlier = [Trial(setting, bowl(**setting)) for setting in settings]
    new = tried(search_of(LR | {"opt": ["adam", "new"], "added": [1, 2]}), bowl, 66, earlier)[60:]
    assert statistics.median(one.score for one in new) < 0.5  # at random, 2.25


def need(width, batch, gamma):
    return int(600 * MIB + width**2 * 2000 + width * batch * 30_000)


@pytest.mark.parametrize("seed", range(5))
def test_the_estimate_of_memory_is_rarely_too_low_and_soon_near(seed):
    draws, measured, ratios = random.Random(seed), [], []
    for _ in range(40):
        params = {
            "width": draws.randint(64, 1024),
            "batch": draws.choice([16, 64, 256]),
            "gamma": 10 ** draws.uniform(-4, 0),
        }
        ratios += [estimate_need(params, measured) / need(**params)] if measured else []
        measured.append((params, need(**params)))
    assert sum(ratio < 1 / 1.15 for ratio in ratios) <= 2 and statistics.median(ratios[10:]) < 2


def test_the_estimate_is_wary_of_a_choice_that_it_has_not_seen():
    measured = [({"model": "small", "depth": depth}, GIB) for depth in range(1, 9)]
    assert estimate_need({"model": "small", "depth": 9}, measured) < 1.2 * GIB
    assert estimate_need({"model": "huge", "depth": 4}, measured) > 8 * GIB


def test_what_recovery_learnt_goes_to_settings_that_are_at_least_as_large():
    more = {"params": {"accum": 1}, "batch": {"param": "b", "accumulate": "accum"}}
    experiment = search_of(LR | {"width": [1, 2, 3], "b": [32, 64]}, more).experiment
    learnt = MemoryProfile(gpu_size=40, ceilings={"A100": 16})
    measured = [MeasuredRun({"accum": 1, "lr": 0.5, "width": 2, "b": 64}, [], learnt)]

    def profile(width, b):
        return first_profile(experiment, {"accum": 1, "lr": 0.1, "width": width, "b": b}, measured)

    assert (profile(3, 64), profile(2, 32), profile(1, 64)) == (
        learnt,
        MemoryProfile(ceilings={"A100": 16}),
        MemoryProfile(),
    )


def test_first_is_tried_once_where_one_of_its_params_does_not_apply():
    space = LR | {"n": {"min": 1, "max": 50}, "momentum": {"min": 0.5, "max": 0.99, "when": {"opt": "sgd"}}}
    search = search_of(space, {"grid": {"opt": ["adam", "sgd"]}}, first=[{"lr": 0.01, "momentum": 0.9}, {"lr": 0.001}])
    rates = [trial.setting["lr"] for trial in tried(search, bowl, 4)]
    assert rates[:2] == [0.01, 0.001] and len(set(rates)) == 4
