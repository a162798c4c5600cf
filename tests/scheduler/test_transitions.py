"""What the scheduler does in particular cases."""

import signal

from isorun.model.messages import StopAttempt
from isorun.model.notices import RunsHeldBack
from isorun.scheduler import events

from simulation import Simulation, sweep_of


def started(*experiments, gpus=(16,), **top):
    sim = Simulation(sweep_of(*experiments, **top))
    sim.join(*gpus)
    sim.propose()
    sim.settle()
    return sim


def only_alive(sim):
    ((id, (_, plan)),) = sim.alive.items()
    return id, plan


def test_an_edit_reaches_the_retry_of_a_run_that_was_running():
    sim = started({"retries": 1, "timeout": 5})
    sim.propose(sweep_of({"retries": 1, "timeout": 50}))
    sim.end(only_alive(sim)[0], "timeout")
    sim.wait(5)
    assert only_alive(sim)[1].run.experiment.timeout == 50


def test_a_run_that_left_the_file_is_not_retried():
    sim = started({"name": "old", "retries": 3})
    old = only_alive(sim)[0]
    sim.propose(sweep_of({"name": "new"}))
    sim.end(old, "failed")
    sim.settle()
    assert sim.state.history.runs[old].status == "failed" and only_alive(sim)[1].run.experiment.name == "new"


def test_the_next_run_starts_while_an_ending_is_still_unknown():
    sim = started({"grid": {"n": [1, 2]}})
    sim.free_resources(only_alive(sim)[0])
    sim.settle()
    assert sim.statuses() == ["running", "running"]


def test_the_next_run_waits_for_an_ending_that_measures_its_booking():
    sim = started({"grid": {"lr": [1, 2, 3]}, "gpu_memory": "auto"})
    sim.free_resources(first := only_alive(sim)[0])
    sim.settle()
    assert not sim.alive
    sim.end(first, "ok")
    sim.settle()
    assert sim.statuses() == ["ok", "running", "running"]


def test_a_lost_node_costs_no_retry_and_keeps_what_had_finished():
    sim = started({"grid": {"n": [1, 2]}}, gpus=(16, 16))
    sim.lose(0)
    sim.read_ending("ok")
    sim.read_ending("stopped")
    sim.join(16)
    sim.settle()
    assert sim.statuses() == ["ok", "running"]
    assert sim.state.history.runs[only_alive(sim)[0]].attempts[1].start.reason == "after an interruption: it failed"


def test_a_duration_is_the_nodes_own_whatever_the_clocks_say():
    sim = started({"name": "a"})
    sim.now += 1000
    sim.end(id := only_alive(sim)[0], "ok", seconds=7.5)
    (attempt,) = sim.state.history.runs[id].attempts
    assert attempt.end.at - attempt.start.at == 7.5


def test_a_run_that_finishes_despite_its_cancel_is_ok():
    sim = started({"grid": {"n": [1, 2]}, "retries": 2}, gpus=(16, 16))
    for id, how in zip(list(sim.alive), ["ok", "failed"], strict=True):
        sim.cancel(id)
        sim.end(id, how)
    assert sim.statuses() == ["ok", "cancelled"]


def test_sigterm_ends_the_sweep_although_no_node_answers():
    sim = started({"grace": 10})
    id = only_alive(sim)[0]
    sim.handle(events.SignalReceived(signal.SIGTERM))
    for sim.now in (10, 11, 16):
        sim.handle(events.Tick())
        assert not sim.state.is_idle
    sim.now = 17
    sim.handle(events.Tick())
    assert sim.state.is_idle and sim.stops == [StopAttempt(id), StopAttempt(id, at_once=True)]


def test_one_run_is_probed_for_its_whole_group_and_another_takes_over_if_it_is_cancelled():
    batch = {"param": "b", "find": "power", "max": 8}
    sim = started({"params": {"b": 8}, "grid": {"lr": [1, 2, 3]}, "batch": batch}, gpus=(16, 16))
    sim.cancel(first := only_alive(sim)[0])
    sim.end(first, "stopped")
    sim.settle()
    sim.end(only_alive(sim)[0], "ok")
    sim.settle()
    assert sim.statuses() == ["cancelled", "running", "running"]


def test_four_like_failures_hold_back_the_rest():
    sim = started({"name": "broken", "grid": {"n": list(range(7))}})
    while sim.alive:
        sim.end(only_alive(sim)[0], "failed")
        sim.settle()
    assert sim.state.is_idle and RunsHeldBack("broken", 3, 4, "ValueError: a bug") in sim.notices
