"""Cron, batch jobs, and steering a sweep that is running."""

import json
import signal
import time

import pytest

from lab import statuses, until

THREE = {"name": "w", "entry": "trainings.py:wait", "grid": {"n": [1, 2, 3]}}
SAVES = """
import isorun, signal, sys, time
run = isorun.current()
signal.signal(15, lambda *_: (time.sleep(0.5), (run.dir / "saved").touch(), sys.exit()))
time.sleep(0 if (run.dir / "saved").exists() else 600)
"""


@pytest.mark.parametrize("limit", ["flag", "slurm's variable", "squeue"])
def test_a_time_limit_gives_grace_and_the_next_start_continues(lab, limit):
    lab.script(SAVES)
    lab.write({"entry": "script.py", "grace": "1h"})
    before = dict(lab.env)
    if limit == "slurm's variable":
        lab.env["SLURM_JOB_END_TIME"] = str(int(time.time()) + 12)
    elif limit == "squeue":
        lab.stand_in("squeue", "#!/bin/sh\necho 0:10")
        lab.env["SLURM_JOB_ID"] = "7"
    assert statuses(lab.sweep(*["--time-limit", "10s"] * (limit == "flag"), code=75)) == ["interrupted"]
    lab.env = before
    assert statuses(lab.sweep()) == ["ok"]


def test_a_time_limit_outranks_a_longer_grace(lab):
    lab.write({"entry": "trainings.py:litter", "params": {"stay": True}, "grace": "1h"})
    assert statuses(lab.sweep("--time-limit", "4s", code=75)) == ["interrupted"]
    until(lambda: not lab.survivors())


def test_quiet_tells_each_trouble_once_and_nothing_else(lab):
    lab.write(
        {"name": "bad", "command": "false"},
        {"entry": "trainings.py:fail_until", "params": {"attempt": 2}, "retries": 1},
    )
    first, second = (lab.isorun("sweep", "exp.yaml", "--quiet", code=1) for _ in range(2))
    assert first.stderr.count("log: ") == 1 and "bad: failed" in first.stderr
    assert first.stdout + second.stdout + second.stderr == ""


def test_an_overlapping_quiet_start_is_silent(lab):
    lab.write(THREE)
    lab.start()
    until(lab.seen)
    assert lab.isorun("sweep", "exp.yaml", "--quiet", code=4).stderr == ""


def test_a_failing_notification_is_told_and_loses_nothing(lab):
    lab.write({"entry": "trainings.py:look"}, notify=["sh", "-c", "cat > told.json; echo $ISORUN_EXIT_CODE; exit 9"])
    assert statuses(lab.sweep("--quiet")) == ["ok"] and "`notify` failed (exit code 9)" in lab.said
    assert json.loads((lab.dir / "told.json").read_text()) == lab.results()
    assert (lab.output / "notify.log").read_text() == "0\n"


def test_a_slurm_job_uses_only_granted_gpus_and_hides_its_tasks(lab):
    lab.fake_gpus(16)
    lab.env |= {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_JOB_END_TIME": str(int(time.time()) + 9999)}
    lab.write({"entry": "trainings.py:look"})
    assert lab.sweep()[0]["attempts"][0]["gpus"] == [] and "granted no GPU" in lab.said
    assert "SLURM_NTASKS" not in lab.seen()[0]["env"]


@pytest.mark.parametrize("how", ["stop", "SIGUSR1"])
def test_a_sweep_that_is_told_to_stop_exits_75(lab, how):
    lab.write(THREE)
    sweep = lab.start()
    until(lab.seen)
    lab.isorun("stop", "exp.yaml") if how == "stop" else sweep.send_signal(signal.SIGUSR1)
    assert sweep.wait(60) == 75 and statuses(lab.results()) == ["interrupted", "pending", "pending"]
    assert "No sweep is running" in lab.isorun("stop", "exp.yaml").stderr


def test_runs_can_be_cancelled_running_waiting_or_at_rest(lab):
    lab.write(THREE | {"grid": {"n": [1, 2, 3, 4]}})
    lab.isorun("stop", "exp.yaml", "w n=4")
    sweep = lab.start()
    until(lab.seen)
    assert "fits 4 runs" in lab.isorun("stop", "exp.yaml", "w", code=2).stderr
    lab.isorun("stop", "exp.yaml", "w n=2")
    lab.isorun("stop", "exp.yaml", "w n=1")
    until(lambda: len(lab.seen()) == 2)
    lab.wake()
    assert sweep.wait(60) == 1 and statuses(lab.results()) == ["cancelled", "cancelled", "ok", "cancelled"]
    assert statuses(lab.sweep("--retry-failed")) == ["ok"] * 4


def test_draining_lets_the_running_run_finish(lab):
    lab.write(THREE)
    sweep = lab.start()
    until(lab.seen)
    lab.isorun("stop", "exp.yaml", "--drain")
    lab.wake()
    assert sweep.wait(60) == 75 and statuses(lab.results()) == ["ok", "pending", "pending"]


def test_watch_follows_the_file_past_a_broken_edit(lab):
    lab.write(THREE)
    sweep = lab.start("--watch")
    until(lab.seen)
    lab.write(THREE | {"timout": 1})
    until(lambda: "the edit is ignored" in lab.console() and "did you mean `timeout`" in lab.console())
    assert "Cancelled" in lab.isorun("stop", "exp.yaml", "w n=2").stderr
    lab.write(THREE | {"grid": {"n": [1, 9, 3]}})
    until(lambda: "1 added, 0 dropped" in lab.console())
    lab.wake()
    assert sweep.wait(60) == 0 and [one["params"]["n"] for one in lab.seen()] == [1, 9, 3]


def test_a_broken_experiment_does_not_burn_its_list(lab):
    broken = {"name": "broken", "command": "false {n}", "grid": {"n": list(range(7))}}
    varied = {"name": "varied", "command": "sh -c 'echo {n}; exit 1'", "grid": {"n": list("abcde")}}
    lab.write(broken, varied)
    assert statuses(lab.sweep("--quiet", code=1)) == ["failed"] * 4 + ["pending"] * 3 + ["failed"] * 5
    assert "holding back 3 runs of `broken`" in lab.said


def test_held_runs_are_released_when_an_earlier_one_succeeds(lab):
    lab.script("import trainings\ndef fit(n):\n    assert n not in (1, 2, 3, 4)\n    trainings.wait_for_wake()")
    lab.write({"entry": "script.py:fit", "grid": {"n": list(range(7))}}, parallel=2)
    sweep = lab.start()
    until(lambda: "holding back 2 runs" in lab.console())
    lab.wake()
    assert sweep.wait(60) == 1 and statuses(lab.results()) == ["ok", *["failed"] * 4, "ok", "ok"]


def test_the_doctor_names_who_holds_a_card_and_proves_the_release(lab):
    lab.fake_gpus(16, 16)
    stranger = lab.stranger(0, 9000)
    printed = lab.isorun("doctor").stdout
    assert f"9.2 GiB of 15.8 GiB in use; pid {stranger.pid}" in printed and "580.00.00" in printed
    assert printed.count("its child was killed") == 2 and "the memory came back" in printed
