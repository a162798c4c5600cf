"""Sweeps across a real Slurm. Both of its nodes are this machine."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import slurm
from lab import ISORUN, ROOT, statuses, until

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]


def waiting(runs, **keys):
    return {"entry": "trainings.py:alone", "grid": {"n": list(range(runs))}, **keys}


def sbatch(lab, *words):
    env = lab.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{lab.env['PATH']}"}
    command = ["sbatch", "--parsable", "--output=console.txt", *words]
    return subprocess.run(command, cwd=lab.dir, env=env, capture_output=True, text=True, check=True).stdout.strip()


def ending_of(job):
    until(lambda: job not in slurm.jobs(), 120)
    return slurm.run("squeue", "-h", "--states=all", "-j", job, "-o", "%T").strip()


def places(records):
    return {(attempt["node"], *attempt["gpus"]) for record in records for attempt in record["attempts"]}


@pytest.mark.parametrize(
    ("asked", "granted"), [(["--gres=gpu:2"], 4), (["--gpus=3"], 3), (["--ntasks-per-node=2", "--gpus-per-task=1"], 4)]
)
def test_an_allocation_is_used_whole_however_it_was_asked_for(lab, asked, granted):
    lab.fake_gpus(16, 16)
    lab.write(waiting(6), slurm={"nodes": 1, "partition": "not used inside a job"})
    job = sbatch(lab, "--nodes=2", *asked, ROOT / "scripts/sweep.sbatch", "exp.yaml")
    until(lambda: len(lab.seen()) == granted)
    assert slurm.jobs() == [job]
    lab.wake()
    assert ending_of(job) == "COMPLETED"
    assert len(places(lab.results())) == granted and {node for node, _ in places(lab.results())} == {"n1", "n2"}


def test_the_batch_script_requeues_itself_until_the_sweep_is_done(lab):
    lab.write(waiting(2, gpus=0))
    job = sbatch(lab, "--nodes=2", ROOT / "scripts/sweep.sbatch", "exp.yaml")
    until(lambda: len(lab.seen()) == 2)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    until(lambda: slurm.jobs("pending") == [job])
    assert statuses(lab.results()) == ["interrupted"] * 2
    lab.wake()
    time.sleep(2)  # Slurm dates a job's revoked credential in whole seconds, and may refuse one from the same second
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert ending_of(job) == "COMPLETED" and statuses(lab.results()) == ["ok"] * 2
    assert [seen["resumed"] for seen in lab.seen()] == [False, False, True, True]


def test_a_step_that_dies_is_started_again_and_a_cancelled_job_gives_grace(lab):
    lab.write(waiting(2, gpus=0))
    job = sbatch(lab, "--nodes=2", ROOT / "scripts/sweep.sbatch", "exp.yaml")
    until(lambda: len(lab.seen()) == 2)
    slurm.run("scancel", "--signal=KILL", f"{job}.1")
    until(lambda: len(lab.seen()) == 3)
    slurm.run("scancel", job)
    assert ending_of(job) == "CANCELLED" and statuses(lab.results()) == ["interrupted"] * 2
    assert len(list(lab.output.glob("*/saved"))) == 2 and not any(seen["overlaps"] for seen in lab.seen())
    assert not (lab.dir / "signalled twice").exists()


def test_the_shell_that_salloc_leaves_runs_on_the_node(lab):
    lab.write({"entry": "trainings.py:look"})
    subprocess.run(["salloc", "--nodelist=n2", *ISORUN, "sweep", "exp.yaml"], cwd=lab.dir, env=lab.env, check=True)
    assert places(lab.results()) == {("n2",)} and "SLURM_NTASKS" not in lab.seen()[0]["env"]


def test_a_step_on_one_node_keeps_to_it(lab):
    lab.write({"entry": "trainings.py:look", "seeds": [1, 2]})
    assert ending_of(sbatch(lab, "--nodes=2", "--wrap=srun -N1 -n1 -w n2 isorun sweep exp.yaml")) == "COMPLETED"
    assert places(lab.results()) == {("n2",)}


def test_a_small_job_can_stand_in_for_the_login_node(lab):
    lab.fake_gpus(16, 16)
    lab.write({"entry": "trainings.py:look"}, slurm={"options": ["--nodelist=n2"]})
    assert ending_of(sbatch(lab, "--nodelist=n1", ROOT / "scripts/sweep.sbatch", "exp.yaml")) == "COMPLETED"
    assert places(lab.results()) == {("n2", 0)}


def test_nodes_are_asked_for_and_given_back_as_the_queue_needs(lab):
    lab.fake_gpus(16, 16)
    lab.write(waiting(4), slurm={"nodes": 5, "gpus_per_node": 2, "partition": "main", "time": "90m"})
    stranger, before = slurm.occupy("n2"), slurm.submitted()
    until(lambda: slurm.jobs("running"))
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 2 and "Slurm has 1 job pending: Resources" in lab.console())
    assert slurm.run("squeue", "-h", "-j", lab.seen()[0]["job"], "-o", "%l").strip() == "1:30:00"
    slurm.run("scancel", stranger)
    until(lambda: len(lab.seen()) == 4)
    (lab.dir / "wake-n1").touch()
    until(lambda: slurm.jobs() == [lab.seen()[-1]["job"]])
    assert "training on n2" in lab.isorun("logs", "exp.yaml", lab.results()[-1]["id"]).stdout
    lab.wake()
    assert sweep.wait(60) == 0 and slurm.submitted() == before + 2
    assert places(lab.results()) == {("n1", 0), ("n1", 1), ("n2", 0), ("n2", 1)}
    lab.isorun("report", "exp.yaml")
    assert '"n2"' in (lab.output / "report.html").read_text()
    until(lambda: not slurm.jobs())


def test_a_pending_job_is_withdrawn_once_the_work_fits_on_fewer(lab):
    lab.write(waiting(2, gpus=0), slurm={"nodes": 2, "options": ["--exclusive", "--nodelist=n1"]})
    sweep = lab.start()
    until(lambda: lab.seen() and slurm.jobs("pending"))
    lab.isorun("stop", "exp.yaml", lab.results()[0]["id"])
    until(lambda: len(lab.seen()) == 2 and len(slurm.jobs()) == 1)
    lab.isorun("stop", "exp.yaml")
    assert sweep.wait(60) == 75 and statuses(lab.results()) == ["cancelled", "interrupted"]
    until(lambda: not slurm.jobs())


def test_a_time_limit_ends_a_sweep_that_was_granted_nothing(lab):
    lab.write(waiting(1, gpus=0), slurm={"options": ["--begin=now+1hour"]})
    assert statuses(lab.sweep("--time-limit", "8s", code=75)) == ["pending"]
    until(lambda: not slurm.jobs())


def test_recovery_and_the_release_check_work_on_a_node(lab):
    lab.fake_gpus(4, 4)
    batch = {"param": "batch_size", "accumulate": "grad_accum"}
    lab.write({"entry": "trainings.py:train", "params": {"batch_size": 32, "grad_accum": 1}, "batch": batch}, slurm={})
    (record,) = lab.sweep()
    assert [(one["status"], one["released"]) for one in record["attempts"]] == [("oom", True), ("ok", True)]
    assert record["used"] == {"batch_size": 16, "grad_accum": 2}


def test_jobs_that_start_after_an_edit_run_the_snapshot(lab):
    lab.script("K = 1", "model.py")
    waits = f"trainings.HERE = trainings.Path({str(lab.dir)!r})\ntrainings.see()\ntrainings.wait_for_wake()"
    lab.script(f"import isorun, trainings\n{waits}\nimport model\nisorun.log(k=model.K)")
    experiments = [{"name": "entry", "entry": "script.py"}, {"name": "command", "command": "{python} script.py"}]
    lab.write(*experiments, defaults={"gpus": 0}, snapshot=True, slurm={"nodes": 1})
    sweep = lab.start()
    until(lab.seen)
    lab.script("K = 22", "model.py")
    lab.wake()
    assert sweep.wait(120) == 0
    assert [(record["metrics"], record["warnings"]) for record in lab.results()] == [({"k": 1}, [])] * 2


def test_a_search_gets_the_nodes_that_its_runs_to_come_need_and_stops_runs_on_them(lab):
    lab.fake_gpus(16, 16)
    lab.script(
        "import isorun, trainings\ndef fit(n):\n"
        "    trainings.wait(), isorun.log(loss=float('nan')), trainings.time.sleep(600)"
    )
    search = {"runs": 6, "space": {"n": {"min": 1, "max": 100}}}
    top = {"slurm": {"nodes": 2, "gpus_per_node": 2}, "objective": {"metric": "loss", "goal": "min"}}
    lab.write({"entry": "script.py:fit", "search": search, "early_stop": True}, **top)
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 4)
    lab.wake()
    assert sweep.wait(120) == 0 and statuses(lab.results()) == ["pruned"] * 6 and len(places(lab.results())) == 4
