"""What goes wrong on a real Slurm."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import slurm
from lab import signal_deepest_first, statuses, until, waiting_in_a_shell

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]

ONE = {"entry": "trainings.py:alone", "gpus": 0}
# Hides a folder from n1, or from every node, as if it were on a disk of the login node's own.
HIDING_SRUN = """#!{python}
import os, sys
at = sys.argv.index("/bin/sh")
hide = 'case $SLURMD_NODENAME in {nodes}) mount -t tmpfs none "$0";; esac; exec "$@"'
os.execv({srun!r}, [*sys.argv[:at], "unshare", "--mount", "sh", "-c", hide, {folder!r}, *sys.argv[at:]])
"""


def agent_of(seen):
    return psutil.Process(seen["parent"]).parent()


def srun_of(sweep):
    return psutil.Process(sweep.pid).children()[0].children()[0]


def is_connected_srun(process):
    try:
        return process.name() == "srun" and bool(process.net_connections())
    except psutil.NoSuchProcess:  # it has ended since it was listed
        return False


def hide(lab, folder, nodes):
    text = HIDING_SRUN.format(python=sys.executable, srun=shutil.which("srun"), folder=str(folder), nodes=nodes)
    lab.stand_in("srun", text)


def fail_node(seen):
    slurm.run("scontrol", "update", f"NodeName={seen['node']}", "State=down", "Reason=test")
    until(lambda: seen["job"] not in slurm.jobs("running"))
    slurm.run("scontrol", "update", f"NodeName={seen['node']}", "State=resume")


FAULTS = {
    "was cancelled": lambda seen, sweep: slurm.run("scancel", seen["job"]),
    "was preempted": lambda seen, sweep: slurm.occupy(seen["node"], "--partition=urgent"),
    "has died": lambda seen, sweep: agent_of(seen).kill(),
    "has been silent": lambda seen, sweep: agent_of(seen).suspend(),
    "its srun was killed": lambda seen, sweep: srun_of(sweep).kill(),
    "failed": lambda seen, sweep: fail_node(seen),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lost_node_is_replaced_and_its_run_goes_on_uncharged(lab, fault):
    lab.write(ONE, slurm={}, node_timeout="8s" if fault in ("has been silent", "failed") else "10m")
    sweep = lab.start()
    FAULTS[fault](until(lab.seen)[0], sweep)
    until(lambda: len(lab.seen()) == 2)
    lab.wake()
    assert sweep.wait(60) == 0
    first, second = lab.results()[0]["attempts"]
    assert (first["status"], second["status"]) == ("interrupted", "ok") and fault in second["reason"]
    assert not lab.seen()[1]["overlaps"]
    assert lab.seen()[1]["resumed"] or fault not in ("was cancelled", "was preempted")
    assert not (lab.dir / "signalled twice").exists() or fault == "was preempted"  # then Slurm itself sends two


@pytest.mark.parametrize(
    ("number", "sequel"),
    [(signal.SIGKILL, "|| exit 1"), (signal.SIGKILL, "| tee out.txt"), (signal.SIGTERM, "|| true")],
)
def test_a_run_that_dies_just_before_its_node_goes_on_uncharged(lab, number, sequel):
    lab.write(waiting_in_a_shell(sequel) | {"gpus": 0}, slurm={})
    sweep = lab.start()
    signal_deepest_first(until(lab.seen)[0], number)
    lab.wake()
    assert sweep.wait(60) == 0 and statuses(lab.results()[0]["attempts"]) == ["interrupted", "ok"]


def test_a_run_gets_its_grace_before_its_job_runs_out_of_time(lab):
    lab.write(ONE | {"grace": "1h"}, slurm={"time": "1m"})
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 2, 90)
    lab.wake()
    assert sweep.wait(60) == 0 and lab.seen()[1]["resumed"]
    assert "near its time limit" in lab.results()[0]["attempts"][1]["reason"]


def test_a_request_that_has_worked_is_made_again_after_a_refusal(lab):
    lab.write(ONE, slurm={})
    sweep = lab.start()
    job = until(lab.seen)[0]["job"]
    slurm.run("scontrol", "update", "PartitionName=main", "State=drain")
    try:
        slurm.run("scancel", job)
        until(lambda: "isorun will ask again" in lab.console())
    finally:
        slurm.run("scontrol", "update", "PartitionName=main", "State=up")
    lab.wake()
    assert sweep.wait(60) == 0


def test_a_job_whose_card_someone_else_fills_is_swapped(lab):
    lab.fake_gpus(16, 16)
    lab.write({"entry": "trainings.py:look"}, slurm={}, node_timeout="4s")
    stranger = lab.stranger(0, 8000)
    sweep = lab.start()
    until(lambda: "had no free GPU" in lab.console())
    stranger.kill()
    assert sweep.wait(60) == 0 and lab.results()[0]["attempts"][0]["node"] == "n2"


def test_replacements_have_a_budget(lab):
    lab.write({"command": ["sh", "-c", "scancel $SLURM_JOB_ID; sleep 60"], "gpus": 0}, slurm={"replacements": 1})
    (record,) = lab.sweep(code=3)
    assert statuses(record["attempts"]) == ["interrupted"] * 2 and "gave up after losing 2 nodes" in lab.said


def test_a_killed_sweep_leaves_no_job_running_or_pending(lab):
    litter = {"entry": "trainings.py:litter", "params": {"stay": True}, "seeds": [1, 2], "gpus": 0}
    lab.write(litter, slurm={"nodes": 2, "options": ["--exclusive", "--nodelist=n1"]})
    sweep = lab.start()
    until(lambda: lab.seen() and slurm.jobs("pending"))
    sweep.kill()
    sweep.wait()
    until(lambda: not slurm.jobs() and not lab.survivors())


def test_a_node_ends_its_runs_when_the_sweep_falls_silent(lab):
    lab.write(ONE, slurm={}, node_timeout="5s")
    sweep = lab.start()
    first = until(lab.seen)[0]
    sweep.send_signal(signal.SIGSTOP)
    until(lambda: not psutil.pid_exists(first["pid"]) and not slurm.jobs())
    lab.wake()
    sweep.send_signal(signal.SIGCONT)
    assert sweep.wait(60) == 0 and statuses(lab.results()[0]["attempts"]) == ["interrupted", "ok"]


def test_a_sweep_killed_while_it_submits_leaves_no_job(lab):
    lab.write(ONE, slurm={"options": ["--begin=now+1hour"]})
    controller = psutil.Process(int(Path(os.environ["TEST_CLUSTER"], "ctld.pid").read_text()))
    lab.stand_in("squeue", "#!/bin/sh")  # which would wait for the controller too
    controller.suspend()
    try:
        sweep = lab.start()
        until(lambda: any(map(is_connected_srun, lab.survivors())))
        sweep.kill()
        sweep.wait()
    finally:
        controller.resume()
    until(lambda: not lab.survivors() and not slurm.jobs())


def test_a_run_that_may_be_alive_when_the_sweep_ends_is_ended_by_the_next_start(lab):
    lab.write(ONE | {"grace": 1}, slurm={})
    sweep = lab.start()
    first = until(lab.seen)[0]
    (srun := srun_of(sweep)).suspend()
    sweep.send_signal(signal.SIGINT)
    until(lambda: "press Ctrl-C again" in lab.console())
    time.sleep(0.5)  # or the second would pass for an echo of the first
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(60) == 130 and statuses(lab.results()) == ["interrupted"]
    again = lab.start()
    until(lambda: f"left in Slurm's queue: {first['job']}" in lab.console())
    srun.resume()
    lab.wake()
    assert again.wait(60) == 0 and not lab.seen()[1]["overlaps"]


def test_a_new_start_first_cancels_what_a_dead_login_node_left(lab):
    lab.write(ONE, slurm={})
    sweep = lab.start()
    first = until(lab.seen)[0]
    (srun := srun_of(sweep)).suspend()  # so that it cannot tell anyone
    sweep.kill()
    sweep.wait()
    again = lab.start()
    until(lambda: f"left in Slurm's queue: {first['job']}" in lab.console() and not psutil.pid_exists(first["pid"]))
    srun.resume()
    lab.wake()
    assert again.wait(60) == 0 and [seen["overlaps"] for seen in lab.seen()] == [False, False]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"partition": "nowhere"}, "Invalid partition"),
        ({"gpus_per_node": 9}, "not available"),
        ({"options": ["--bogus"]}, "--bogus"),
    ],
)
def test_a_refused_job_says_what_slurm_said(lab, keys, words):
    lab.write(ONE | {"seeds": [1, 2, 3]}, slurm={"nodes": 3, **keys})
    assert statuses(lab.sweep(code=3)) == ["pending"] * 3
    assert "exp.yaml:1: Slurm refused a job" in lab.said and words in lab.said


@pytest.mark.parametrize("what", ["output folder", "interpreter"])
def test_a_path_that_the_nodes_lack_is_named(lab, what):
    hide(lab, lab.output if what == "output folder" else sys.executable.rpartition("/")[0], nodes="*")
    lab.write(ONE, slurm={})
    assert statuses(lab.sweep(code=3)) == ["pending"] and f"cannot see the {what}" in lab.said


@pytest.mark.parametrize("options", [["--exclusive"], []], ids=["a node each", "both on the first"])
def test_one_node_without_the_folder_is_done_without(lab, options):
    hide(lab, lab.output, nodes="n1")
    lab.write(ONE | {"seeds": [1, 2]}, slurm={"nodes": 2, "options": options})
    sweep = lab.start("--quiet")
    until(lambda: lab.seen() and "cannot start on n1" in lab.console())
    lab.wake()
    assert sweep.wait(60) == 0 and {seen["node"] for seen in lab.seen()} == {"n2"}


def test_cards_too_small_for_the_work_end_the_sweep_with_the_reason(lab):
    lab.fake_gpus(16, 16)
    lab.write({"entry": "trainings.py:look", "gpu_memory": "40GiB"}, slurm={})
    assert statuses(lab.sweep(code=3)) == ["pending"] and "1 usable GPU of up to 1" in lab.said


def test_noise_from_login_scripts_is_set_aside(lab):
    noise = r"""import os; os.write(1, b'Welcome!\n{"type":"Gone"}\n\xff no newline'); os.write(2, b'quota: 99%\n')"""
    lab.script(f"import os\nif 'SLURMD_NODENAME' in os.environ: {noise}", "site/sitecustomize.py")
    lab.script("#!/bin/sh\necho print from the prolog", "prolog")
    (lab.dir / "prolog").chmod(0o755)
    lab.env |= {"PYTHONPATH": str(lab.dir / "site"), "SLURM_LABELIO": "1"}
    lab.write({"entry": "trainings.py:look", "gpus": 0}, slurm={"options": [f"--task-prolog={lab.dir / 'prolog'}"]})
    assert statuses(lab.sweep()) == ["ok"] and lab.said.count("ignoring what a login script") == 1
    assert all(words in (lab.output / "slurm.log").read_text() for words in ("Welcome!", "the prolog", "quota: 99%"))
