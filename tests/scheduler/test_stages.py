import random

import pytest

from isorun.model.errors import UsageError
from isorun.model.notices import ParentsChosen, StageSuperseded
from isorun.study.agenda import Agenda

from simulation import Simulation, sweep_of

CONFIRM = {"name": "confirm", "after": {"name": "tune", "top": 2, "inherit": True}, "seeds": [1, 2]}
TEST = {"name": "test", "after": {"name": "confirm", "top": 1}, "params": {"x": "{parent.params.x}"}}


def begin(*experiments, gpus=2):
    sim = Simulation(sweep_of(*experiments))
    sim.restart(*[16] * gpus)
    return sim


def finish_all(sim, loss=lambda run: abs(run.params.get("x", 0) - 5) + run.params.get("seed", 0) / 10):
    while sim.alive:
        id, (_, plan) = next(iter(sim.alive.items()))
        sim.finish(id, loss(plan.run))
    assert sim.state.is_idle


def labels(sim, name):
    runs = Agenda(sim.sweep, sim.replay()).in_order()
    assert [run.id for run in runs] == [run.id for run in sim.state.agenda.in_order()]
    return [run.label for run in runs if run.experiment.name == name]


def test_a_child_comes_as_its_parent_finishes_and_none_for_a_failure():
    sim = begin({"name": "a", "grid": {"x": [1, 2, 3]}}, {"name": "b", "after": "a"}, gpus=4)
    first, second, _ = sim.alive
    sim.end(second, "failed")
    sim.finish(first, 1.0)
    assert [plan.run.label for _, plan in sim.alive.values()] == ["a x=3", "b x=1"]
    finish_all(sim)
    assert labels(sim, "b") == ["b x=1", "b x=3"]


def test_a_new_best_supersedes_and_a_stale_choice_waits():
    sim = begin({"name": "tune", "grid": {"x": [1, 2, 3]}}, CONFIRM, TEST)
    finish_all(sim)
    assert labels(sim, "confirm") == [f"confirm x={x} seed={seed}" for x in (3, 2) for seed in (1, 2)]
    assert labels(sim, "test") == ["test x=3 seed=1", "test x=3 seed=2"]
    sim.sweep = sweep_of({"name": "tune", "grid": {"x": [1, 2, 3, 5]}}, CONFIRM | {"seeds": [1, 2, 3]}, TEST)
    sim.restart(16, 16)
    assert [plan.run.label for _, plan in sim.alive.values()] == ["tune x=5"]
    finish_all(sim)
    assert labels(sim, "test") == [f"test x=5 seed={seed}" for seed in (1, 2, 3)]
    superseded = [(one.stage, len(one.runs)) for one in sim.notices if isinstance(one, StageSuperseded)]
    assert superseded == [("confirm", 2), ("test", 2)]


def test_a_setting_that_lost_a_seed_comes_after_whole_ones():
    sim = begin(
        {"name": "tune", "grid": {"x": [5, 1]}, "seeds": [0, 1]}, {"name": "b", "after": {"name": "tune", "top": 1}}
    )
    sim.end(next(iter(sim.alive)), "failed")
    sim.settle()
    finish_all(sim)
    assert labels(sim, "b") == ["b x=1 seed=0", "b x=1 seed=1"]


def test_with_nothing_to_choose_from_the_sweep_says_so_and_ends():
    sim = begin({"name": "tune", "params": {"x": 1}}, CONFIRM, TEST)
    sim.end(next(iter(sim.alive)), "failed")
    assert sim.state.is_idle and [one.settings for one in sim.notices if isinstance(one, ParentsChosen)] == [[], []]


def test_placeholders_reach_back_through_inherited_params():
    prepare = {"name": "prepare", "params": {"out": "{run_dir}/data", "n": 3}}
    tune = {
        "name": "tune",
        "after": "prepare",
        "params": {"data": "{parent.params.out}", "out": "{run_dir}", "o": {"a": 1}},
    }
    again = {
        "name": "again",
        "after": {"name": "tune", "inherit": True},
        "params": {"n": "{parent.parent.params.n}", "o": {"b": 2}},
    }
    finish_all(sim := begin(again, tune, prepare))
    assert [run.params for run in sim.state.agenda.in_order()[1:]] == [
        {"data": "{parent.dir}/data", "out": "{run_dir}", "o": {"a": 1}},
        {"data": "{parent.parent.dir}/data", "out": "{run_dir}", "o": {"a": 1, "b": 2}, "n": 3},
    ]


@pytest.mark.parametrize("seed", range(12))
def test_kills_change_nothing_of_what_is_run(seed):
    search = {"runs": 3, "method": "random", "space": {"x": [1, 4, 8]}}
    tune = {"name": "tune", "after": "prepare", "search": search, "seeds": [0, 1]}
    each = {"name": "each", "after": {"name": "tune", "inherit": True}, "seeds": [7]}
    draws, sim = (
        random.Random(seed),
        begin({"name": "prepare", "grid": {"d": [0, 9]}}, tune, each, CONFIRM, TEST, gpus=3),
    )
    while sim.alive:
        id, (_, plan) = draws.choice(list(sim.alive.items()))
        shown = plan.run.shown_params
        sim.finish(id, abs(shown.get("x", 0) - 5) + shown["d"])
        if draws.random() < 0.2:
            sim.restart(16, 16, 16)
    assert [len(labels(sim, name)) for name in ("tune", "each", "confirm")] == [12, 6, 4]
    assert labels(sim, "test") == ["test d=0 x=4 seed=1", "test d=0 x=4 seed=2"]
    assert len(sim.replay().runs) == 26 and all(run.status == "ok" for run in sim.replay().runs.values())


def test_cancelling_the_last_parent_lets_the_stage_go():
    sim = begin({"name": "tune", "grid": {"x": [1, 2]}}, CONFIRM, gpus=1)
    sim.cancel(sim.sweep.runs[1].id)
    finish_all(sim)
    assert labels(sim, "confirm") == ["confirm x=1 seed=1", "confirm x=1 seed=2"]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"after": "tun"}, "did you mean `tune`?"),
        ({"after": "b"}, "`b` goes round in a circle"),
        ({"after": ["tune"]}, "names one experiment"),
        ({"after": {"top": 1}}, "`name` is missing"),
        ({"after": "tune", "params": {"y": "{parent.params.xx}"}}, "did you mean `parent.params.x`?"),
        ({"after": "tune", "command": "eval {parent.folder}"}, "`{parent.folder}` in `command`"),
        ({"command": "eval {parent.dir}"}, "add `after`"),
    ],
)
def test_a_wrong_stage_is_refused(keys, message):
    with pytest.raises(UsageError) as raised:
        sweep_of({"name": "tune", "grid": {"x": [1]}}, {"name": "b", **keys})
    assert message in str(raised.value)
