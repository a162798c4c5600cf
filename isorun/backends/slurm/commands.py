"""What Slurm says of the job that this process is in, and of a sweep's jobs."""

import contextlib
import hashlib
import math
import os
import re
import socket
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from isorun.model.errors import FatalError

_ANSWER_SECONDS = 15
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as the one that holds salloc's shell
_TRIES = 4  # for answers that a sweep cannot do without
_TEMPORARY = re.compile(
    r"(?i)timed out|unable to contact|temporarily|zero bytes|connection|communication|did not answer"
)
# A job reaches these only once its node has confirmed that its processes are gone. NODE_FAIL confirms nothing.
_CLEANED_UP = ("CANCELLED", "COMPLETED", "FAILED", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")


class SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def is_cleaned_up(self) -> bool:
        return self.state in _CLEANED_UP


def is_temporary(error: str) -> bool:
    """Whether the error comes from a controller that is busy or restarting, rather than from a refusal."""
    return bool(_TEMPORARY.search(error))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def is_in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def has_nodes_elsewhere() -> bool:
    """In a job of several nodes, or in the shell that `salloc` leaves on the login node. Not under `srun -N1`."""
    nodes, here = os.environ.get("SLURM_JOB_NODELIST"), (node_name(), node_name().split(".")[0])
    step = os.environ.get("SLURM_STEP_ID", "")
    is_confined = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and os.environ.get("SLURM_STEP_NODELIST") in here
    return is_in_job() and bool(nodes) and nodes not in here and not is_confined


def granted_gpus() -> dict[str, int]:
    """How many this job has on each of its nodes."""
    job = os.environ["SLURM_JOB_ID"]
    try:
        granted = dict.fromkeys(_names_in(os.environ["SLURM_JOB_NODELIST"]), 0)
        for nodes, count in gpus_in(_ask_with_retries("scontrol", "--details", "show", "job", job), job):
            granted |= dict.fromkeys(_names_in(nodes), count)
        return granted
    except OSError as error:
        raise FatalError(f"Slurm does not say which nodes this job has: {error}") from None


def gpus_in(details: str, job: str) -> list[tuple[str, int]]:
    """From lines like `Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1)`. An array's id shows every task."""
    own = "".join(part for part in re.split(r"(?m)^(?=JobId=)", details) if part.startswith(f"JobId={job} "))
    lines = re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=(.*)$", own)
    return [(nodes, sum(map(_count, re.findall(r"[=,]gpu(?::[^(,]*)?\(IDX:([-,\d]+)", rest)))) for nodes, rest in lines]


def _names_in(hostlist: str) -> list[str]:
    return _ask("scontrol", "show", "hostnames", hostlist).split()


def _count(indices: str) -> int:
    spans = [span.split("-") for span in indices.split(",")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


def seconds_left() -> float:
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit() and int(end) > time.time():
        return int(end) - time.time()
    try:  # Slurm before 23.02 has no such variable
        left = _ask_with_retries("squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%L") if is_in_job() else ""
    except OSError:
        return math.inf
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left.strip())):
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def job_name(output: Path) -> str:
    """Of all the jobs and steps that work for this output folder."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", output.name)[:24]
    return f"isorun-{slug}-{hashlib.sha256(os.fsencode(output)).hexdigest()[:10]}"


def jobs(name: str) -> list[SlurmJob]:
    """Those that ended in the last few minutes too."""
    lines = _squeue(f"--name={name}", "--states=all", "--format=%i|%T|%r")
    return [SlurmJob(*words) for line in lines if len(words := line.split("|", 2)) == 3]


def leftovers(name: str) -> list[str]:
    """The ids of the jobs and steps of this name that are still in the queue."""
    lines = [*_squeue(f"--name={name}", "--format=%i|%j"), *_squeue("--steps", "--format=%i|%j")]
    return [line.partition("|")[0] for line in lines if line.partition("|")[2] == name]


def cancel(ids: list[str]) -> None:
    """As far as it can be done: scancel also fails for those that are ending already."""
    if ids:
        with contextlib.suppress(OSError):
            _ask("scancel", "--quiet", *ids)


def _squeue(*words: str) -> list[str]:
    return _ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", *words).splitlines()


def _ask_with_retries(*command: str) -> str:
    for _ in range(_TRIES - 1):
        try:
            return _ask(*command)
        except OSError as error:
            if not is_temporary(str(error)):
                raise
        time.sleep(1)
    return _ask(*command)


def _ask(*command: str) -> str:
    """Raises OSError if there is no answer."""
    # People set these to their own taste, which would filter the answer or wait for a `y`.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} did not answer") from None
    if done.returncode:
        raise OSError(" ".join(done.stderr.split()) or f"{command[0]} failed")
    return done.stdout
