"""Retries, the circuit breaker, bad GPUs, full disks and killed nodes, as the scheduler sees them."""

import pytest

from isorun.model.messages import FullDisk, Progress
from isorun.model.notices import DiskWillFill, GpuRetired, RunsHeldBack, RunWarned
from isorun.model.outcome import AttemptWarning, CodeInfo
from isorun.model.timeline import MemorySample
from isorun.model.units import GIB
from isorun.scheduler import events

from simulation import Simulation, sweep_of

ECC = {"exceptions": ["RuntimeError: CUDA error: uncorrectable ECC error encountered"]}
ASSERT = {"exceptions": ["RuntimeError: CUDA error: device-side assert triggered"]}


def started(count, gpus=(16,), **keys):
    sim = Simulation(sweep_of({"grid": {"n": list(range(count))}, **keys}))
    sim.join(*gpus)
    sim.propose()
    sim.settle()
    return sim


def play(sim, how_it_ends, **more):
    """To the end. `how_it_ends` gets a run's number and its first GPU. Failures come before successes."""
    order = []
    while not sim.state.is_idle and not sim.state.is_stranded:
        plans = [
            (how_it_ends(plan.run.params["n"], plan.gpus[0].index), id, plan) for id, (_, plan) in sim.alive.items()
        ]
        if plans:
            how, id, plan = min(plans, key=lambda one: one[0] == "ok")
            order.append(plan.run.params["n"])
            sim.end(id, how, **({} if how == "ok" else more))
        sim.wait(1)
    return order


def notices(sim, kind):
    return [notice for notice in sim.notices if isinstance(notice, kind)]


def attempts(sim):
    return [len(sim.state.history.runs[run.id].attempts) for run in sim.sweep.runs]


def test_a_retry_goes_behind_waiting_runs_and_backs_off():
    sim = started(12, retries=2)
    assert play(sim, lambda n, _: "ok" if n else "failed") == [*range(12), 0, 0]
    first, second, third = (one.start.at for one in sim.state.history.runs[sim.sweep.runs[0].id].attempts)
    assert (second - first, third - second) == (12, 10)


def test_an_edit_does_not_cut_a_backoff_short_and_a_cancel_does():
    sim = started(1, retries=1)
    sim.end(id := next(iter(sim.alive)), "failed")
    sim.propose()
    sim.wait(4)
    assert not sim.alive and not sim.state.is_idle
    sim.cancel(id)
    assert sim.state.is_idle and sim.statuses() == ["cancelled"]


def test_broken_code_is_held_back_before_every_run_has_used_its_retries():
    sim = started(40, retries=1)
    play(sim, lambda *_: "failed")
    assert attempts(sim) == [2] * 4 + [0] * 36


def test_the_breaker_trips_when_something_breaks_in_mid_sweep():
    sim = started(40)
    play(sim, lambda n, _: "ok" if n < 3 else "failed")
    assert sim.statuses().count("failed") == 7 and len(notices(sim, RunsHeldBack)) == 1


def test_successes_of_other_code_do_not_vouch_for_an_edit():
    sim = started(40, gpus=(16, 16))
    sim.code = CodeInfo(fingerprint="edited")
    play(sim, lambda n, _: "ok" if n < 2 else "failed")
    assert sim.statuses().count("failed") == 5


@pytest.mark.parametrize("bad", [range(5, 20), range(1, 40, 2), [*range(3, 12), *range(20, 29)]])
def test_bad_settings_do_not_hold_back_the_good_ones(bad):
    sim = started(40)
    play(sim, lambda n, _: "failed" if n in bad else "ok")
    assert [n for n, status in enumerate(sim.statuses()) if status == "ok"] == [n for n in range(40) if n not in bad]


def test_a_long_run_releases_the_rest_once_it_has_not_failed_at_once():
    sim = started(9, gpus=(16, 16))
    long = next(iter(sim.alive))
    for _ in range(4):
        sim.end(next(id for id in sim.alive if id != long), "failed")
        sim.wait(1)
    assert list(sim.alive) == [long]
    sim.now += 60
    sim.handle(events.NodeReported(0, Progress(long, {}, MemorySample(60))))
    sim.settle()
    assert len(sim.alive) == 2


def test_an_ecc_error_retires_the_gpu_and_costs_no_retry():
    sim = started(6, gpus=(16, 16))
    play(sim, lambda _, gpu: "ok" if gpu else "failed", **ECC)
    assert sim.statuses() == ["ok"] * 6 and sum(attempts(sim)) == 7
    assert [notice.place.gpus for notice in notices(sim, GpuRetired)] == [[0]]


def test_of_a_runs_gpus_only_the_one_with_errors_is_retired():
    sim = Simulation(sweep_of({"gpus": 2}))
    sim.join(16, 16, 16)
    sim.propose()
    sim.settle()
    sim.end(next(iter(sim.alive)), "failed", **ECC, suspect_gpus=["GPU-0-1"])
    sim.settle()
    assert [gpu.index for _, plan in sim.alive.values() for gpu in plan.gpus] == [0, 2]


def test_without_another_gpu_the_runs_stay_to_be_done():
    sim = started(2)
    play(sim, lambda *_: "failed", **ECC)
    assert sim.statuses() == ["pending"] * 2 and "GPU 0 is faulty" in sim.state.nodes.why_stranded()


@pytest.mark.parametrize(("count", "retries"), [(4, 0), (10, 0), (10, 1), (30, 0)])
def test_a_gpu_on_which_alone_runs_keep_failing_is_retired(count, retries):
    sim = started(count, gpus=(16, 16), retries=retries)
    play(sim, lambda _, gpu: "ok" if gpu else "odd")
    assert sim.statuses() == ["ok"] * count and len(notices(sim, GpuRetired)) == 1


@pytest.mark.parametrize(("how", "more", "extra"), [("failed", {}, 0), ("failed", ASSERT, 0), ("odd", {}, 1)])
def test_bad_settings_that_all_land_on_one_gpu_retire_nothing(how, more, extra):
    sim = started(4, gpus=(16, 16))
    play(sim, lambda n, _: how if n else "ok", **more)
    assert sim.statuses() == ["ok", "failed", "failed", "failed"] and sum(attempts(sim)) == 4 + extra
    assert not notices(sim, GpuRetired)


def test_failures_whose_cause_has_passed_retire_nothing():
    sim = started(8, gpus=(16, 16))
    play(sim, lambda n, _: "odd" if n and "ok" not in sim.statuses() else "ok")
    assert sim.statuses() == ["ok"] * 8 and not notices(sim, GpuRetired)


def test_an_error_about_space_on_a_roomy_disk_is_believed_the_second_time():
    sim = started(4)
    play(sim, lambda *_: "failed", full_disk=FullDisk("/data", 90 * GIB, is_certain=False))
    assert sim.statuses() == ["failed", "interrupted", "pending", "pending"] and "/data" in str(
        sim.state.shutdown.error
    )


@pytest.mark.parametrize(("free", "warned"), [(7 * GIB, [DiskWillFill("/", 7 * GIB, 8, 8 * GIB)]), (9 * GIB, [])])
def test_finished_runs_foretell_a_full_disk_once(free, warned):
    sim = started(10)
    sim.end(next(iter(sim.alive)), "ok")
    sim.settle()
    (asked,) = sim.to_measure
    for _ in range(2):
        sim.handle(events.RunMeasured(asked.experiment, GIB, "/", free))
    assert notices(sim, DiskWillFill) == warned


def test_a_run_that_takes_its_node_down_twice_has_run_out_of_host_memory():
    sim = started(2, gpus=(16, 16))
    guilty, innocent = sim.alive
    for node in range(3):
        assert list(sim.alive) == ([guilty, innocent] if node < 2 else [guilty])
        sim.lose(node, was_killed=True)
        while sim.to_read:
            sim.read_ending("stopped")
        sim.join(16, 16)
        sim.settle()
    sim.end(innocent, "ok")
    ends = [one.end.verdict for one in sim.state.history.runs[guilty].attempts]
    assert [(end.status, end.oom) for end in ends] == [("interrupted", None), ("oom", "host"), ("oom", "host")]
    assert sim.statuses() == ["oom", "ok"]


def test_a_torch_that_refuses_expandable_segments_is_asked_only_once():
    fragmented = "RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (15.75 GiB total capacity; 9.10 GiB "
    fragmented += "already allocated; 812.00 MiB free; 14.50 GiB reserved in total by PyTorch)"
    refusal = "RuntimeError: Unrecognized CachingAllocator option: expandable_segments"
    keys = {"params": {"b": 8, "k": 1}, "batch": {"param": "b", "accumulate": "k"}, "memory_by": []}
    sim, tried = started(2, **keys), []
    while sim.alive:
        ((id, (_, plan)),) = sim.alive.items()
        tried.append((batch := plan.settings.batch, expands := plan.settings.expandable))
        if batch > 4 - 2 * plan.run.params["n"]:
            sim.end(id, "oom", exceptions=[refusal if expands else fragmented], may_expand=not expands)
        else:
            sim.end(id, "ok")
        sim.settle()
    assert tried == [(8, False), (8, True), (4, False), (4, False), (2, False)] and sim.statuses() == ["ok"] * 2


def test_a_long_block_of_bad_settings_raises_few_false_alarms():
    sim = started(70)
    play(sim, lambda n, _: "failed" if 15 <= n < 55 else "ok")
    assert sim.statuses().count("ok") == 30 and len(notices(sim, RunsHeldBack)) <= 3


def test_each_stall_of_an_attempt_is_told_once():
    sim, stall = started(1), [AttemptWarning("stalled", "silent")]
    for warnings in ([], stall, stall, [], stall, stall):
        sim.handle(events.NodeReported(0, Progress(next(iter(sim.alive)), {}, MemorySample(0), warnings)))
    assert len(notices(sim, RunWarned)) == 2


def test_a_gpu_comes_back_if_the_runs_held_against_it_fail_elsewhere_too():
    sim = started(4, gpus=(16, 16))

    def how_it_ends(n, _):
        return "odd" if n > 1 or (n == 1 and attempts(sim)[n] == 1) else "ok"

    play(sim, how_it_ends)
    assert sim.statuses() == ["ok", "ok", "failed", "failed"]
    assert not any(health.is_retired for health in sim.state.nodes.health.values())


def test_a_bad_gpu_is_found_with_one_run_at_a_time():
    sim = Simulation(sweep_of({"grid": {"n": list(range(6))}}, parallel=1))
    sim.join(16, 16)
    sim.propose()
    play(sim, lambda _, gpu: "ok" if gpu else "odd")
    assert sim.statuses() == ["ok"] * 6


def test_the_runs_that_still_go_are_those_unlike_the_failures():
    sim = started(0, grid={"data": ["x", "y"], "model": ["good", "bad", "worse"], "n": [0, 1, 2, 3]})
    play(sim, lambda *_: "ok" if next(iter(sim.alive.values()))[1].run.params["model"] == "good" else "failed")
    assert sim.statuses().count("ok") == 8


def test_errors_that_differ_only_in_a_path_are_the_same():
    sim = started(9)
    for name in "abcd":
        sim.end(next(iter(sim.alive)), "failed", exceptions=[f"FileNotFoundError: '/gone/{name}.csv'"])
        sim.settle()
    assert not sim.alive
