"""However a run or a sweep ends, nothing that it started survives, and nobody else is touched."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from lab import kinds, name_of, signal_deepest_first, statuses, until, waiting_in_a_shell

LITTER = {"name": "litter", "entry": "trainings.py:litter", "params": {"stay": True}, "grace": 0.5}
NEXT = {"entry": "trainings.py:look"}


def start_littering(lab, **options):
    lab.write(LITTER, NEXT)
    sweep = lab.start(start_new_session=True, **options)
    keeper = psutil.Process(until(lab.seen)[0]["parent"])
    return sweep, keeper.parent(), keeper


def test_what_a_run_leaves_is_gone_before_the_next_starts(lab):
    lab.write(LITTER | {"params": {}}, {"entry": "trainings.py:wait"})
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 2)
    assert "sleep" not in [name_of(process) for process in lab.survivors()]
    lab.wake()
    assert sweep.wait(60) == 0 and kinds(lab.results()[0]) == ["stragglers"] and not lab.survivors()


def test_the_litter_really_outlives_plain_python(lab):
    subprocess.run([sys.executable, "-c", "import trainings; trainings.litter()"], cwd=lab.dir, env=lab.env, check=True)
    assert until(lambda: len(lab.survivors()) == 4)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda n: n.name)
def test_a_stopped_sweep_leaves_nothing_and_continues(lab, number):
    sweep, _, _ = start_littering(lab)
    os.killpg(sweep.pid, number)
    assert sweep.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
    until(lambda: not lab.survivors())
    records = lab.results()
    assert statuses(records) == ["interrupted", "pending"] and records[0]["metrics"] == {"loss": 0.5}
    lab.wake()
    assert [statuses(record["attempts"]) for record in lab.sweep()] == [["interrupted", "ok"], ["ok"]]


def test_a_killed_keeper_costs_only_its_run(lab):
    sweep, _, keeper = start_littering(lab)
    keeper.kill()
    assert sweep.wait(60) == 1 and not lab.survivors()
    assert statuses(lab.results()) == ["failed", "ok"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda n: n.name)
@pytest.mark.parametrize("program", [{"entry": "trainings.py:wait"}, waiting_in_a_shell("|| exit $?")])
def test_a_run_that_dies_just_before_its_node_has_not_failed(lab, program, number):
    lab.write(program)
    sweep = lab.start()
    signal_deepest_first(until(lab.seen)[0], number)
    assert sweep.wait(60) == (3 if number == signal.SIGKILL else 143) and statuses(lab.results()) == ["interrupted"]


def test_a_keeper_that_dies_just_before_its_node_fails_no_run(lab):
    lab.write({"entry": "trainings.py:wait"})
    sweep = lab.start()
    keeper, node, *_ = psutil.Process(until(lab.seen)[0]["pid"]).parents()
    keeper.kill()
    time.sleep(0.3)
    node.kill()
    assert sweep.wait(60) == 3 and statuses(lab.results()) == ["interrupted"]


def test_a_probe_that_dies_just_before_its_node_teaches_nothing(lab):
    batch = {"param": "batch_size", "find": "power"}
    lab.script("import trainings\ndef fit(batch_size): trainings.wait()")
    lab.write({"entry": "script.py:fit", "params": {"batch_size": 8}, "host_memory": "1GiB", "batch": batch})
    sweep = lab.start()
    signal_deepest_first(until(lab.seen)[0], signal.SIGTERM)
    assert sweep.wait(60) == 143 and "a batch of 8 failed" not in lab.console()


@pytest.mark.parametrize("victims", ["node", "keeper node", "keeper sweep"])
def test_any_two_of_the_three_can_be_killed(lab, victims):
    sweep, node, keeper = start_littering(lab)
    named = {"sweep": psutil.Process(sweep.pid), "node": node, "keeper": keeper}
    for act in ("suspend", "kill"):
        for name in victims.split():
            getattr(named[name], act)()
    assert sweep.wait(60) == (-9 if "sweep" in victims else 3)
    until(lambda: not lab.survivors())
    assert statuses(lab.results()) == ["interrupted", "pending"]


def test_if_all_three_are_killed_the_next_start_cleans_up(lab):
    sweep, node, keeper = start_littering(lab)
    for act in ("suspend", "kill"):
        for process in (psutil.Process(sweep.pid), node, keeper):
            getattr(process, act)()
    sweep.wait(60)
    assert lab.survivors()
    lab.wake()
    lab.sweep()
    assert not lab.survivors()


def test_a_second_ctrl_c_skips_the_grace(lab):
    lab.write(LITTER | {"grace": "1h"})
    sweep = lab.start()
    until(lab.seen)
    until(lambda: sweep.send_signal(signal.SIGINT) or sweep.poll() is not None)
    assert statuses(lab.results()) == ["interrupted"] and not lab.survivors()


def test_nohup_is_respected(lab):
    sweep, _, _ = start_littering(lab, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    sweep.send_signal(signal.SIGHUP)
    lab.wake()
    assert sweep.wait(60) == 0


def test_a_run_that_exits_0_when_everything_is_signalled_is_interrupted(lab):
    lab.script("import os, signal, trainings\nsignal.signal(15, lambda *_: os._exit(0))\ntrainings.wait()")
    lab.write({"command": "{python} script.py"})
    sweep = lab.start()
    worker = psutil.Process(until(lab.seen)[0]["pid"])
    everything = [worker, *worker.parents()[:3]]
    for act in ("suspend", "terminate", "resume"):
        for process in everything:
            getattr(process, act)()
    assert sweep.wait(60) == 143 and statuses(lab.results()) == ["interrupted"]


def test_a_closed_stderr_does_not_end_the_sweep(lab):
    lab.write({"entry": "trainings.py:wait", "grid": {"n": [1, 2]}})
    sweep = lab.start(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    until(lab.seen)
    sweep.stdout.close()
    lab.wake()
    assert sweep.wait(60) == 0 and statuses(lab.results()) == ["ok", "ok"]
