"""The Slurm job that this process is in, if any."""

import math
import os
import re
import socket
import time

from isorun.backends.slurm import commands
from isorun.model.errors import FatalError
from isorun.node.host_info import HostInfo

# Slurm gives step ids this high only to its own steps, such as the shell of salloc.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_TASK_VARIABLES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID")
_OTHER_COMPONENT = r"SLURM_JOB_NODELIST_HET_GROUP_[1-9]\d*"
_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")


def is_in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def has_gpus_here() -> bool:
    """Returns whether Slurm's environment variables show that the current job was granted GPUs."""
    return any(name in os.environ for name in _GPU_VARIABLES)


def describe_host(*, has_all_gpus: bool = False) -> HostInfo:
    """Returns this machine's name, whether it is in a Slurm job, and a hint if that job has no GPU."""
    # Slurm leaves CUDA_VISIBLE_DEVICES unset in a job with no GPU, but also on a cluster that does not schedule GPUs.
    # On such a cluster `has_all_gpus` is True, and the machine's GPUs may be used.
    none_granted = is_in_job() and "CUDA_VISIBLE_DEVICES" not in os.environ and not has_all_gpus
    fix = "ask with --gres=gpu:N, or write `slurm: {gres: false}` if this cluster has no such flag"
    why = f"this Slurm job was granted no GPU ({fix})" if none_granted else None
    return HostInfo(_node_name(), in_batch_job=is_in_job(), why_no_gpu_is_ours=why)


def describe_unused_components() -> str | None:
    """Returns a message about the parts of a heterogeneous Slurm job that are not used, or None."""
    others = [nodes for name, nodes in sorted(os.environ.items()) if re.fullmatch(_OTHER_COMPONENT, name)]
    if not (is_in_job() and others):
        return None
    fix = "ask for nodes of one kind, or use the `slurm` key from a login node"
    return f"only the first component of this heterogeneous job is used, and not {', '.join(others)}; {fix}"


def hide_task_variables() -> None:
    """Removes Slurm's per-task variables, such as SLURM_NTASKS, from the environment.

    If Lightning sees them, it assumes that its training is the whole Slurm job. It would then requeue the job on a
    signal, and resume from a checkpoint that could be another run's.
    """
    for name in _TASK_VARIABLES:
        os.environ.pop(name, None)


def has_nodes_elsewhere() -> bool:
    """Returns whether this process is in a Slurm job that has machines other than this one.

    That includes an `salloc` shell on a login node. It is False under `srun -N1`, which confines the sweep to one
    machine.
    """
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    here = (_node_name(), _node_name().split(".")[0])
    step = os.environ.get("SLURM_STEP_ID", "")
    is_confined = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and os.environ.get("SLURM_STEP_NODELIST") in here
    return is_in_job() and bool(nodes) and nodes not in here and not is_confined


def granted_gpus() -> dict[str, int]:
    """Returns how many GPUs this Slurm job has on each of its nodes."""
    job = os.environ["SLURM_JOB_ID"]
    try:
        granted = dict.fromkeys(commands.host_names(os.environ["SLURM_JOB_NODELIST"]), 0)
        for nodes, count in gpus_in(commands.ask_with_retries("scontrol", "--details", "show", "job", job), job):
            granted |= dict.fromkeys(commands.host_names(nodes), count)
        return granted
    except OSError as error:
        raise FatalError(f"Slurm does not say which nodes this job has: {error}") from None


def gpus_in(details: str, job: str) -> list[tuple[str, int]]:
    """Returns (node list, GPUs on each) pairs from the output of `scontrol --details show job`.

    `Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1)` gives ("n[1-2]", 2). For a job array, scontrol also lists
    the other jobs, and those are skipped.
    """
    own = "".join(part for part in re.split(r"(?m)^(?=JobId=)", details) if part.startswith(f"JobId={job} "))
    lines = re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=(.*)$", own)
    return [
        (nodes, sum(map(_count_indices, re.findall(r"[=,]gpu(?::[^(,]*)?\(IDX:([-,\d]+)", rest))))
        for nodes, rest in lines
    ]


def seconds_left() -> float:
    """Returns the time until this Slurm job ends, or infinity outside a job."""
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit() and int(end) > time.time():
        return int(end) - time.time()
    if not is_in_job():
        return math.inf
    try:  # ask squeue, since Slurm before 23.02 does not set SLURM_JOB_END_TIME
        left = commands.ask_with_retries("squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%L")
    except OSError:
        return math.inf
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left.strip())):
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _count_indices(indices: str) -> int:
    """Returns how many numbers a Slurm list such as `0-2,5` holds."""
    spans = [span.split("-") for span in indices.split(",")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
