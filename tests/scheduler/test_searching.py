"""What the scheduler does with searches and with reports of the objective."""

import pytest

from isorun.model.messages import StopEarly
from isorun.model.notices import ObjectiveMissing, RunsHeldBack, SearchEnded
from isorun.policy.placement.multi_node import NodeShape, nodes_needed
from isorun.scheduler.snapshot import take_snapshot

from simulation import Simulation, sweep_of

SEARCH = {"search": {"runs": 20, "space": {"x": {"min": 1, "max": 1000}}}}
STOPS = {"early_stop": {"behind": 1}}


def started(experiment, gpus=(16, 16), **top):
    sim = Simulation(sweep_of(experiment, **top))
    sim.join(*gpus)
    sim.propose()
    sim.settle()
    return sim


def proposed(sim):
    return len(list(sim.state.history.all_proposals()))


def changed(**keys):
    return {"search": SEARCH["search"] | keys}


def test_a_setting_is_proposed_only_when_it_can_start():
    sim = started(SEARCH)
    assert proposed(sim) == len(sim.alive) == 2
    assert take_snapshot(sim.state).total == 20 and nodes_needed(sim.state.workload(), NodeShape(2, None, 4)) == 10
    sim.end(next(iter(sim.alive)), "ok")
    sim.settle()
    assert proposed(sim) == 3 and not sim.state.runs.queue


def test_under_parallel_1_it_waits_for_the_ending_and_ignores_what_came_after_a_stop():
    sim = started(SEARCH | STOPS, parallel=1)
    sim.finish(next(iter(sim.alive)), 1, 1, 1)
    sim.report(id := next(iter(sim.alive)), 5, 5, 0)
    sim.free_resources(id)
    sim.settle()
    assert not sim.alive
    sim.end(id, "stopped early")
    assert [sim.state.agenda.standings.score(id, when_stopped=then) for then in (False, True)] == [0, 5]


@pytest.mark.parametrize(("at", "settings"), [("best", 2), ("last", 3)])
def test_the_target_ends_a_search_for_good(at, settings):
    sim = started(changed(target=0.5), objective={"metric": "loss", "goal": "min", "at": at})
    one, other = sim.alive
    sim.report(one, 0.5)
    sim.finish(other, 0.9)
    sim.finish(one)
    assert proposed(sim) == settings and SearchEnded("train", "target", settings) in sim.notices
    sim.propose()
    assert not sim.state.runs_to_propose()


def test_broken_code_does_not_use_up_a_search():
    sim = started(SEARCH, gpus=(16,))
    while sim.alive:
        sim.end(next(iter(sim.alive)), "failed")
        sim.settle()
    assert proposed(sim) == 4 and RunsHeldBack("train", 16, 4, "ValueError: a bug") in sim.notices


def test_a_search_goes_on_beside_held_runs_once_its_code_has_shown_another_ending():
    sim = started(SEARCH | {"seeds": list(range(9))})
    slow = next(iter(sim.alive))
    for _ in range(4):
        sim.end(list(sim.alive)[-1], "failed")
        sim.settle()
    assert list(sim.alive) == [slow]
    sim.end(slow, "timeout")
    sim.settle()
    assert len(sim.alive) == 2


def test_an_objective_that_the_first_run_did_not_log_is_said_at_once():
    sim = started(SEARCH, objective={"metric": "los", "goal": "min"})
    for id in list(sim.alive):
        sim.end(id, "ok")
    assert [one for one in sim.notices if isinstance(one, ObjectiveMissing)] == [ObjectiveMissing("train", "los", [])]


@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        (changed(space={"x": {"min": 2000, "max": 3000}}), 1),  # the interrupted one is dropped
        (changed(space={"x": {"min": 1, "max": 2000}}, seed=7, method="random"), 2),
        (changed(space={"x": [1], "fixed": [1, 2]}), 1),
        (changed(space={"y": [1, 2]}) | {"params": {"fixed": 1, "x": 5}}, 1),
        (SEARCH | {"params": {"fixed": 2}}, 0),
        (SEARCH | {"version": 2}, 0),
    ],
)
def test_a_search_keeps_its_runs_while_only_its_space_changes(edited, kept):
    sim = started(SEARCH | {"params": {"fixed": 1}}, gpus=(16,))
    sim.finish(next(iter(sim.alive)), 1)
    sim.end(next(iter(sim.alive)), "stopped")
    sim.propose(sweep_of({"params": {"fixed": 1}} | edited))
    assert len(sim.state.agenda.in_order()) == kept


def test_seeds_of_one_setting_do_not_stop_each_other():
    sim = started(STOPS | {"grid": {"x": [1, 2]}, "seeds": [0, 1]}, gpus=(16, 16, 16))
    leader, its_twin, other = sim.alive
    for id, loss in [(leader, 1), (its_twin, 5), (other, 6)]:
        sim.report(id, loss, loss)
    assert sim.stops == [StopEarly(other, ask_trainer=False)]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_run_is_not_stopped_at_the_report_with_which_finished_runs_ended(restarts):
    sim = started({"early_stop": True, "grid": {"x": [1, 2]}}, gpus=(16,))
    sim.report(first := next(iter(sim.alive)), 4, 3, 2, 1)
    sim.end(first, "ok")
    if restarts:
        sim.restart(16)
    sim.settle()
    sim.report(id := next(iter(sim.alive)), 4, 4, 4, 4)
    assert not sim.stops
    sim.report(id, 4)
    assert sim.stops == [StopEarly(id, ask_trainer=False)]


def test_searches_at_different_points_of_a_grid_do_not_stop_each_other():
    sim = started(SEARCH | STOPS | {"grid": {"data": ["easy", "hard"]}})
    for id, loss in zip(list(sim.alive), (1, 5), strict=True):
        sim.report(id, loss, loss)
    assert not sim.stops


@pytest.mark.parametrize(("how", "last", "leads"), [("ok", 1, True), ("failed", 1, False), ("ok", "NaN", False)])
def test_only_a_sound_run_leads_and_it_still_does_after_a_kill(how, last, leads):
    sim = started(STOPS | {"grid": {"x": [1, 2]}}, gpus=(16,))
    sim.report(id := next(iter(sim.alive)), 1, 1, last)
    sim.end(id, how)
    sim.restart(16)
    sim.report(next(iter(sim.alive)), 5, 5)
    assert bool(sim.stops) == leads


@pytest.mark.parametrize(
    ("rules", "how", "status", "is_stopped"),
    [
        ({"patience": 1}, "stopped early", "ok", True),
        ({"patience": 1}, "stopped", "interrupted", False),
        ({"patience": 1}, "ok", "ok", False),
        ({}, "stopped early", "pruned", True),
        ({}, "stopped", "pruned", True),
        ({}, "failed", "failed", False),
    ],
)
def test_a_run_counts_as_stopped_only_if_that_is_what_ended_it(rules, how, status, is_stopped):
    sim = started({"early_stop": rules})
    sim.report(id := next(iter(sim.alive)), 1, 1 if rules else "NaN")
    sim.end(id, how)
    run = sim.replay().runs[id]
    assert (run.status, bool(run.attempts[-1].stopped_by)) == (status, is_stopped)


@pytest.mark.parametrize(("values", "how"), [((0.1,), "failed"), ((0.1, "NaN"), "stopped early")])
def test_a_run_that_reaches_the_target_and_then_ends_badly_does_not_end_the_search(values, how):
    sim = started(changed(target=0.5) | STOPS, gpus=(16,))
    sim.report(id := next(iter(sim.alive)), values[0])
    assert not sim.state.runs_to_propose()
    sim.report(id, *values[1:])
    sim.end(id, how)
    sim.settle()
    assert proposed(sim) == 2 and sim.state.runs_to_propose()
