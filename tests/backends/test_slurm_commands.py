"""The parts of Slurm support that need no cluster."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.backends.cluster.budget import NodeBudget, NodeProblem
from isorun.backends.slurm.job import gpus_in
from isorun.backends.slurm.srun_options import for_job, gpus_asked_in
from isorun.model.machines import SlurmConfig
from isorun.model.messages import FromNode, NodeWarning
from isorun.node.streams import MARK, MarkedMessageReader, MessageWriter

LOOK = {"entry": "trainings.py:look"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"time": 90}, "with its unit"),
        ({"time": "90"}, "needs its unit"),
        ({"time": "1-12:00:00"}, "needs its unit"),
        ({"node": 2}, "did you mean `nodes`"),
        ({"options": "--mem=8G"}, "a list"),
        ({"options": ["--mem 8G"]}, "--name=value"),
        ({"options": ["mem=8G"]}, "start with a dash"),
        ({"options": ["-t5"], "time": "1h"}, "`time` is given too"),
        ({"options": ["-N2"]}, "`nodes` says how many"),
        ({"options": ["--output=x.log"]}, "standard streams"),
    ],
)
def test_a_wrong_slurm_key_is_explained(lab, keys, words):
    lab.write(LOOK, slurm=keys)
    said = lab.isorun("plan", "exp.yaml", code=2).stderr
    assert words in said and ("exp.yaml:2:" in said or "exp.yaml:3:" in said)


def test_without_srun_nothing_runs(lab):
    lab.write(LOOK, slurm={"nodes": 2})
    lab.env["PATH"] = str(lab.dir)
    lab.sweep(code=3)
    assert "exp.yaml:1: `slurm` needs srun" in lab.said and not lab.seen()
    assert lab.sweep("--local")[0]["status"] == "ok"


def test_an_empty_slurm_key_does_not_train_on_the_login_node(lab):
    lab.file.write_text("slurm:\n#  nodes: 2\nexperiments: [{entry: trainings.py:look}]")
    assert "exp.yaml:1: `slurm` is empty" in lab.isorun("sweep", "exp.yaml", code=2).stderr


def test_a_run_wider_than_a_job_is_refused_before_any_is_submitted(lab):
    lab.script("#!/bin/sh\n>submitted", "srun")
    (lab.dir / "srun").chmod(0o755)
    lab.env["PATH"] = str(lab.dir)
    lab.write(LOOK | {"gpus": 4}, slurm={"gpus_per_node": 2})
    lab.sweep(code=2)
    assert "needs 4 GPUs, but each job has 2" in lab.said and not (lab.dir / "submitted").exists()


def test_granted_gpus_are_counted_for_this_job_alone():
    details = """JobId=8 ArrayJobId=7 ArrayTaskId=0
     Nodes=other CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)
JobId=7 ArrayJobId=7 ArrayTaskId=1
   NumNodes=5 ExcNodeList=(null)
     Nodes=a[1-2] CPU_IDs=0-7 Mem=1 GRES=gpu:8(IDX:0-7)
     Nodes=b CPU_IDs=0,4 Mem=1 GRES=tmp:5,gpu:2080:2(IDX:0,3),gpu:1g.5gb:1(IDX:4)
     Nodes=c CPU_IDs=0 Mem=1 GRES=
     Nodes=d CPU_IDs=0 Mem=1 GRES=gpu(IDX:0-1,5)
"""
    assert gpus_in(details, "7") == [("a[1-2]", 8), ("b", 3), ("c", 0), ("d", 3)]


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("--account=LAB-SL3-GPU --constraint A100-GPU --gres=gpumem:20g", None),
        ("--gres=gpumem:20g --gpus=4", 4),
        ("--gres scratch:9,gpu:a100:2,gpu:v100:1", 3),
        ("--gres=gpu", 1),
        ("-G2", 2),
        ("--gpus-per-node a100:8", 8),
    ],
)
def test_gpus_in_the_users_options_are_counted(options, gpus):
    assert gpus_asked_in(options.split()) == gpus


def test_the_users_own_options_stand():
    wanted = SlurmConfig(1, None, "gpu", 61, ("--gres", "scratch:9", "-x", "old[1,9]"), 3, gres=True)
    ours = ["--partition=gpu", "--time=2", *wanted.options, "--gres=scratch:9,gpu:4", "--exclude=old[1,9],n7"]
    assert for_job(wanted, 4, {"n7"}) == ours


@pytest.mark.parametrize(
    ("kind", "has_worked", "seconds"),
    [("refused", False, 0), ("unanswered", False, 75), ("refused", True, 3615), ("unanswered", True, 3615)],
)
def test_a_slurm_that_never_relents_is_asked_ever_less_often_and_then_no_more(kind, has_worked, seconds):
    supply, asked = NodeBudget(replacements=3), []
    supply.record_work(running=has_worked, ended=0)
    for now in range(10_000):
        if supply.may_ask(now):
            asked.append(now)
            supply.record_problem(NodeProblem(kind, "no"), None, now, was_last=True)
    assert supply.is_exhausted and asked[-1] == seconds and len(asked) < 20


def test_requests_go_one_at_a_time_from_a_refusal_until_a_node_joins():
    supply = NodeBudget(replacements=1)
    supply.record_problem(NodeProblem("refused", "no"), None, 0, was_last=False)
    assert supply.is_backing_off
    supply.record_join()
    assert not supply.is_backing_off


def test_a_run_that_ends_renews_the_budget():
    supply = NodeBudget(replacements=1)
    supply.record_held(2)
    for ended in (1, 2, 2):
        assert not supply.is_exhausted
        supply.record_work(running=2, ended=ended)
        for node in ("a", "b"):
            supply.record_problem(NodeProblem("lost", "preempted"), node, 0, was_last=False)
    assert supply.is_exhausted


@given(st.lists(st.tuples(st.binary(max_size=60).filter(lambda noise: MARK not in noise), st.text()), max_size=8))
def test_any_noise_between_messages_loses_none(pieces):
    heard, told = os.pipe()
    inbox, outbox, received = MarkedMessageReader(heard, FromNode), MessageWriter(told, MARK), []
    for noise, text in pieces:
        os.write(told, noise)
        outbox.send(NodeWarning(text))
        received += inbox.receive()
    os.write(told, MARK + b'{"type":"Rem noise ark"}\n')
    outbox.send(NodeWarning("too late"))
    assert received + inbox.receive() == [NodeWarning(text) for _, text in pieces] and inbox.garbled
    os.close(heard)
    os.close(told)
