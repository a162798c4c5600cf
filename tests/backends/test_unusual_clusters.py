"""Sites whose Slurm is set up otherwise, as far as the private one can be made to show it."""

import shutil
import subprocess
from pathlib import Path

import pytest

import slurm
from lab import ISORUN, statuses, until

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]

HOLD = {"command": ["sh", "-c", "sleep 4", "{n}"], "grid": {"n": [1, 2, 3, 4]}}


def places(records):
    return {(attempt["node"], *attempt["gpus"]) for record in records for attempt in record["attempts"]}


def in_a_job(lab, *options):
    """The sweep's exit code. `sbatch --wait` would look for it only every 32 s."""
    script = f"{' '.join(ISORUN)} sweep exp.yaml; echo $? > code.new; mv code.new code"
    words = ["sbatch", "--output=console.txt", *options, f"--wrap={script}"]
    subprocess.run(words, cwd=lab.dir, env=lab.env, capture_output=True, check=True)
    until((lab.dir / "code").exists, 200)
    return int((lab.dir / "code").read_text())


def wrap_srun(lab, script):
    lab.stand_in("srun", f'#!/bin/bash\n{script}\nexec {shutil.which("srun")} "$@"\n')


@pytest.mark.parametrize("nodes", [1, 2])
def test_without_gres_a_job_has_every_gpu_of_its_nodes(lab, nodes):
    lab.fake_gpus(16, 16)
    lab.write(HOLD, slurm={"gres": False})
    assert in_a_job(lab, f"--nodes={nodes}") == 0
    assert {place[1:] for place in places(lab.results())} == {(0,), (1,)}


def test_a_site_that_rejects_gres_is_advised_and_then_served(lab):
    lab.fake_gpus(16, 16)
    wrap_srun(lab, '[[ $* == *--gres* ]] && { echo "srun: error: Invalid generic resource (gres)" >&2; exit 1; }')
    lab.write(HOLD, slurm={"nodes": 2})
    lab.sweep(code=3)
    assert "write `gres: false`" in lab.said
    lab.write(HOLD, slurm={"nodes": 2, "gres": False})
    assert places(lab.sweep()) == {(node, gpu) for node in ("n1", "n2") for gpu in (0, 1)}


def test_a_sites_binding_and_step_killing_are_turned_off(lab):
    newer = '[[ $1 == --help ]] && echo "--oom-kill-step[=0|1]" && exit\necho "$@" > words\n'
    wrap_srun(lab, newer + 'set -- "${@/--oom-kill-step=0/--export=ALL}"')
    lab.write({"command": "true", "gpus": 0}, slurm={"options": ["--cpu-bind=quiet"]})
    lab.sweep()
    assert "--cpu-bind=none --oom-kill-step=0 --cpu-bind=quiet" in (lab.dir / "words").read_text()


def test_a_run_that_kills_its_step_twice_is_out_of_host_memory_and_recovers(lab):
    lab.script(
        "import time\n"
        "def fit(b, k):\n"
        "    if b > 2: __import__('psutil').Process().parent().parent().kill(); time.sleep(60)\n"
    )
    keys = {"params": {"b": 4, "k": 1}, "batch": {"param": "b", "accumulate": "k"}, "gpus": 0}
    lab.write({"entry": "script.py:fit", **keys}, slurm={"replacements": 1})
    (run,) = lab.sweep()
    assert statuses(run["attempts"]) == ["interrupted", "oom", "ok"] and run["attempts"][1]["oom"] == "host"


def test_the_partition_variable_reaches_jobs_that_a_job_submits(lab):
    lab.fake_gpus(16, 16)
    lab.env |= {"SLURM_PARTITION": "urgent", "SLURM_ACCOUNT": "vision"}
    lab.write({"command": ["sh", "-c", "echo $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT"]}, slurm={"options": ["-wn2"]})
    assert in_a_job(lab, "--nodelist=n1") == 0
    assert Path(lab.results()[0]["attempts"][0]["log"]).read_text() == "urgent vision\n"


def test_a_heterogeneous_job_says_what_it_leaves_out(lab):
    lab.write({"command": "true", "gpus": 0})
    words = ["salloc", "--nodelist=n1", ":", "--nodelist=n2", *ISORUN, "sweep", "exp.yaml", "--quiet"]
    done = subprocess.run(words, cwd=lab.dir, env=lab.env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "heterogeneous job is used, and not n2" in done.stderr, done.stderr
    assert slurm.jobs("pending") == []


@pytest.mark.slow
def test_the_runs_of_a_job_get_their_own_lightning_logs(lab):
    lab.script("import isorun, lightning\nisorun.log(dir=lightning.Trainer().logger.log_dir)")
    lab.write({"entry": "script.py", "gpus": 0})
    assert in_a_job(lab) == 0
    (run,) = lab.results()
    assert run["id"] in run["metrics"]["dir"]
