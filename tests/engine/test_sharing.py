"""Runs that share a GPU, sweeps that share a machine, and runs that span GPUs."""

import sys

import pytest

from lab import kinds, most_at_once, statuses, until

DDP = """
import os, time, torch, torch.distributed as dist, isorun
from trainings import see

def fit(batch_size=4, grad_accum=1, n=0, trouble=None):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    see(rank=rank, batch=batch_size, accum=grad_accum, port=os.environ["MASTER_PORT"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    if rank == 1 and trouble == "kill":
        os.kill(os.getpid(), 9)
    if rank == 1 and trouble == "memory" and batch_size > 2:
        try:
            torch.empty(2**60, dtype=torch.uint8)
        finally:  # its peer hears of this, and fails, before it has told its own error
            del model
            dist.destroy_process_group()
            time.sleep(0.5)
    model(torch.tensor([rank + 1.0])).backward()
    isorun.log(rank=rank)
    dist.destroy_process_group()
    return {"gradient": model.module.weight.grad}
"""


def holding(runs, **keys):
    params = {"mib": 3000, "stay": True} | keys.pop("params", {})
    return {"entry": "trainings.py:hold", "grid": {"lr": list(range(runs))}, "params": params, **keys}


def running_once_settled(lab, count):
    sweep = lab.start()
    until(lambda: len(lab.seen()) >= count and "waiting" in lab.console())
    running = statuses(lab.results()).count("running")
    lab.wake()
    assert sweep.wait(60) == 0
    return running


@pytest.mark.parametrize(
    "top, others, host_pids, count",
    [({}, 0, False, 4), ({"per_gpu": 2}, 0, False, 2), ({}, 5000, False, 3), ({}, 5000, True, 3)],
)
def test_bookings_count_other_peoples_use(lab, top, others, host_pids, count):
    lab.fake_gpus(16, lag_ms=200, host_pids=host_pids)
    if others:
        lab.stranger(0, others)
    lab.write(holding(5, gpu_memory="3500MiB"), **top)
    assert running_once_settled(lab, count) == count
    assert [[one["released"] for one in record["attempts"]] for record in lab.results()] == [[True]] * 5


def test_a_leak_is_seen_on_a_shared_card(lab):
    lab.fake_gpus(16, lag_ms=600_000)
    lab.write(
        holding(1),
        holding(1, name="brief", params={"stay": False}),
        defaults={"gpu_memory": "4GiB"},
        release_timeout=0.3,
    )
    lab.start()
    until(lambda: statuses(lab.results()) == ["running", "ok"])
    assert lab.results()[1]["attempts"][0]["released"] is False


def test_auto_measures_one_run_alone_and_then_packs(lab):
    lab.fake_gpus(16)
    lab.write(holding(4, gpu_memory="auto", params={"stay": False, "seconds": 1.5}))
    lab.sweep()
    first, *rest = sorted(lab.seen(), key=lambda one: one["start"])
    assert all(one["start"] > first["end"] for one in rest) and most_at_once(rest) == 3


def test_a_booking_that_is_too_small_or_too_large_is_named(lab):
    lab.fake_gpus(16)
    lab.write(holding(1, gpu_memory="1GiB", params={"stay": False}))
    assert kinds(lab.sweep()[0]) == ["over_booking"]
    lab.write(holding(2, gpu_memory="20GiB"))
    assert "more than the 15.8 GiB" in lab.isorun("sweep", lab.file, code=2).stderr


def test_host_memory_caps_are_booked_against_the_machine(lab):
    lab.write({"entry": "trainings.py:wait", "grid": {"n": [1, 2]}, "host_memory": "100T"}, parallel=2)
    assert running_once_settled(lab, 1) == 1 and "lower `host_memory`" in lab.console()


def test_threads_are_divided_only_when_runs_share_the_machine(lab):
    lab.write({"entry": "trainings.py:look", "grid": {"n": [1, 2]}})
    lab.sweep()
    lab.sweep("--fresh", "--parallel", "2")
    assert ["OMP_NUM_THREADS" in one["env"] for one in lab.seen()] == [False, False, True, True]


def test_sweeps_lease_only_the_cards_they_use_and_a_kill_ends_the_lease(lab):
    lab.fake_gpus(16, 16)
    lab.write(holding(1, params={"mib": 1}))
    sweeps = []
    for count in (1, 2):
        sweeps.append(lab.start("--output", f"out{count}"))
        until(lambda: len(lab.seen()) == count)  # noqa: B023
    sweeps.append(lab.start("--output", "out3"))
    until(lambda: "leased by another sweep" in lab.console())
    sweeps[0].kill()
    until(lambda: len(lab.seen()) == 3)
    assert [one["cards"] for one in lab.seen()] == [[0], [1], [0]]


def test_another_sweep_cannot_take_the_cards_that_a_wide_run_is_gathering(lab):
    lab.fake_gpus(16, 16)
    lab.write(holding(1), holding(1, name="wide", gpus=2))
    first = lab.start()
    until(lab.seen)
    second = lab.start("--output", "other", "--only", "hold")
    until(lambda: "GPU 1 is leased by another sweep" in lab.console())
    lab.wake()
    assert (first.wait(60), second.wait(60)) == (0, 0) and lab.seen()[1]["cards"] == [0, 1]


def test_a_run_on_a_card_that_falls_off_the_bus_moves_uncharged(lab):
    lab.fake_gpus(16, 16)
    lab.write(holding(1))
    sweep = lab.start()
    until(lab.seen)
    (lab.cards / "gpu0/lost").write_text("1")
    until(lambda: len(lab.seen()) == 2)
    lab.wake()
    assert sweep.wait(60) == 0
    assert [(one["status"], one["gpus"]) for one in lab.results()[0]["attempts"]] == [("interrupted", [0]), ("ok", [1])]


@pytest.mark.slow
def test_real_ddp_runs_side_by_side_and_rank_0_speaks_for_each(lab):
    lab.script(DDP)
    lab.write({"entry": "script.py:fit", "ranks": 2, "grid": {"n": [1, 2]}}, parallel=2)
    assert [record["metrics"] for record in lab.sweep()] == [{"rank": 0, "gradient": 1.5}] * 2
    assert len({one["port"] for one in lab.seen()}) == 2


def test_the_first_cause_decides_and_an_oom_keeps_the_global_batch(lab):
    lab.script(DDP)
    split = {"params": {"batch_size": 4, "grad_accum": 1}, "batch": {"param": "batch_size", "accumulate": "grad_accum"}}
    lab.write({"entry": "script.py:fit", "ranks": 2, "grid": {"trouble": ["kill", "memory"]}, "grace": 600, **split})
    killed, recovered = lab.sweep(code=1)
    assert (killed["status"], killed["error"].split(";")[0]) == ("failed", "was killed by SIGKILL")
    assert statuses(recovered["attempts"]) == ["oom", "ok"] and "still 8" in recovered["warnings"][0]["text"]
    assert not lab.survivors()


def test_each_rank_of_a_command_gets_a_gpu(lab):
    lab.fake_gpus(16, 16, 16)
    lab.write({"command": [sys.executable, "-c", "import trainings; trainings.look()"], "ranks": 2})
    lab.sweep()
    names = ("LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    assert sorted([one["env"][name] for name in names] for one in lab.seen()) == [["0", "2", "0,1"], ["1", "2", "0,1"]]


@pytest.mark.slow
def test_a_script_can_launch_its_own_ranks(lab):
    lab.script(DDP, "ddp.py")
    lab.script(
        "import ddp, isorun, sys, torch.distributed.run\n"
        "if __name__ == '__main__' and sys.argv[1:] == ['rank']: isorun.log(ddp.fit())\n"
        "else: torch.distributed.run.main(\n"
        "    ['--standalone', '--local-addr=127.0.0.1', '--nproc-per-node=2', __file__, 'rank'])"
    )
    lab.write({"entry": "script.py"})
    assert lab.sweep()[0]["metrics"]["gradient"] == 1.5 and not lab.survivors()
