"""Races, windows, requirements and a search's patience, as the scheduler acts on them."""

import random
from collections import Counter

import pytest

from isorun.model.call import Call
from isorun.model.messages import StopEarly
from isorun.scheduler import events

from simulation import Simulation, check_against_a_reader, sweep_of

RACE = {"name": "tune", "grid": {"true": [9, 3.01, 3, 7]}, "seeds": {"min": 3, "max": 12}}
BEST = {"name": "test", "after": {"name": "tune", "top": 1}, "params": {"true": "{parent.params.true}"}}


def begin(*experiments, gpus=4, **objective):
    sim = Simulation(sweep_of(*experiments, objective={"metric": "loss", "goal": "min"} | objective))
    sim.join(*[16] * gpus), sim.propose(), sim.settle()
    return sim


def finish_one(sim):
    id = next(iter(sim.alive))
    params = sim.state.history.runs[id].plan.params
    sim.finish(id, params["true"] + random.Random(repr(params)).gauss(0, 0.05))
    check_against_a_reader(sim)


def seeds_given(sim, name="tune"):
    return Counter(run.params["true"] for run in sim.state.agenda.runs.values() if run.name == name)


def test_a_race_keeps_every_gpu_busy_survives_kills_and_holds_up_its_stage():
    sim, busy = begin(RACE, BEST), []
    while sim.alive:
        busy.append(len(sim.alive))
        assert not seeds_given(sim, "test") or sim.state.agenda.races.holds_up("tune") is False
        finish_one(sim)
        if len(busy) % 7 == 0:
            sim.restart(16, 16, 16, 16)
    given = seeds_given(sim)
    assert (given[3], given[3.01]) == (12, 12) and given[7] <= 4 and given[9] <= 4
    assert sum(seeds_given(sim, "test").values()) == 12 and sum(count < 4 for count in busy) <= 12
    sim.restart(16, fresh=True)
    assert set(seeds_given(sim).values()) == {3}


def test_a_margin_ends_a_race_between_equals():
    sim = begin(RACE | {"seeds": {"min": 3, "max": 30, "margin": 0.5}}, gpus=1)
    while sim.alive:
        finish_one(sim)
    assert max(seeds_given(sim).values()) <= 6


def test_seeds_that_have_no_effect_are_not_raced():
    sim = begin(RACE, gpus=1)
    while sim.alive:
        sim.finish(next(iter(sim.alive)), 1)
    assert set(seeds_given(sim).values()) == {3}


def test_a_stage_races_the_best_of_a_search_on_new_seeds():
    search = {"name": "find", "search": {"runs": 4, "space": {"true": [9, 3.01, 3, 7]}}, "seeds": 1}
    sim = begin(search, {"name": "tune", "after": {"name": "find", "top": 3, "inherit": True}, "seeds": RACE["seeds"]})
    while sim.alive:
        finish_one(sim)
    seeds = Counter(run.params["seed"] for run in sim.state.agenda.runs.values())
    assert seeds[101] == 4 and seeds_given(sim)[3] == 12 and seeds_given(sim)[7] <= 6


def test_patience_ends_a_search_that_finds_nothing_better():
    sim = begin({"search": {"runs": 50, "patience": 3, "space": {"n": {"min": 0.0, "max": 1.0}}}}, gpus=1)
    for loss in (5, 6, 6, 4, 4, 9, 9):
        sim.finish(next(iter(sim.alive)), loss)
    assert not sim.alive and sim.notices[-1].cause == "patience"
    check_against_a_reader(sim)


def test_early_stopping_goes_by_the_window():
    sim = begin({"params": {"n": 1}, "early_stop": {"patience": 2}}, window=3)
    (id,) = sim.alive
    sim.report(id, 3, 9, 9, 0, 3, 9)  # a lucky first report is no best to beat
    assert not sim.stops
    sim.report(id, 9)
    assert sim.stops == [StopEarly(id, ask_trainer=True)]


def test_no_run_is_stopped_for_one_that_misses_a_requirement():
    sim = begin({"grid": {"n": [1, 2]}, "early_stop": {"behind": 1}}, require={"latency": {"max": 10}})
    fast, slow = sim.alive
    sim.report(slow, 1, 1, 1, 1, 1, 1), sim.report(fast, 5, 5, 5)
    sim.finish(slow, {"latency": 11}), sim.report(fast, 5)
    assert not sim.stops and sim.state.agenda.standings.score(slow) == float("inf")


def test_seeds_from_defaults_avoid_those_of_parents_at_any_depth():
    experiments = [
        {"name": "first"},
        {"name": "tune", "params": {"x": 1}},
        {"name": "tune", "params": {"x": 2}, "after": "first"},
        {"name": "last", "after": "tune"},
    ]
    sweep = sweep_of(*experiments, defaults={"command": "train {flags}", "seeds": 2})
    last = [stage for stage in sweep.stages if stage.experiment.name == "last"]
    assert len(last) == 2
    assert all(set(stage.experiment.seeds).isdisjoint(parent.seeds) for stage in last for parent in stage.follows)


@pytest.mark.parametrize(("cancelled", "other"), ["ab", "ba"])
def test_cancelling_one_experiment_of_a_race_ends_only_its_seeds(cancelled, other):
    sim = begin(*(RACE | {"name": name, "version": name, "grid": {"true": [3, 3.001]}} for name in "ab"), gpus=1)
    identity = next(run.experiment.identity_hash for run in sim.sweep.runs if run.name == cancelled)
    while len(sim.state.history.seed_counts) < 4:
        finish_one(sim)
    sim.handle(events.CancelCall(Call(open_ended=frozenset([identity])))), sim.settle()
    before = seeds_given(sim, cancelled)
    while sim.alive:
        finish_one(sim)
    assert seeds_given(sim, cancelled) == before and set(seeds_given(sim, other).values()) == {12}
