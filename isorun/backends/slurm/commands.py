"""Runs Slurm's commands, such as squeue and scancel, each with a timeout."""

import contextlib
import functools
import hashlib
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

_ANSWER_SECONDS = 15
_TRIES = 4  # tries for the Slurm commands that a sweep cannot do without
_TEMPORARY = re.compile(
    r"(?i)timed out|unable to contact|temporarily|zero bytes|connection|communication|did not answer"
)
# Slurm gives a job one of these states only once its processes are gone. After NODE_FAIL they could still be running.
_CLEANED_UP = ("CANCELLED", "COMPLETED", "FAILED", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")


class SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def is_cleaned_up(self) -> bool:
        """Returns whether the job's state shows that all its processes are gone."""
        return self.state in _CLEANED_UP


def is_temporary(error: str) -> bool:
    """Returns whether the error comes from a controller that is busy or restarting, rather than from a refusal."""
    return bool(_TEMPORARY.search(error))


@functools.cache
def srun_has(option: str) -> bool:
    """Returns whether the installed srun knows this option."""
    with contextlib.suppress(OSError):
        return option in _ask("srun", "--help")
    return False


def host_names(hostlist: str) -> list[str]:
    """Expands a Slurm host list, such as `n[1-2]`, into the names of its machines."""
    return _ask("scontrol", "show", "hostnames", hostlist).split()


def job_name(output: Path) -> str:
    """Returns the Slurm name of all the jobs and steps that work for this output folder."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", output.name)[:24]
    return f"isorun-{slug}-{hashlib.sha256(os.fsencode(output)).hexdigest()[:10]}"


def jobs(name: str) -> list[SlurmJob]:
    """Returns the Slurm jobs of this name, including those that ended in the last few minutes."""
    lines = _squeue(f"--name={name}", "--states=all", "--format=%i|%T|%r")
    return [SlurmJob(*words) for line in lines if len(words := line.split("|", 2)) == 3]


def leftovers(name: str) -> list[str]:
    """Returns the ids of the jobs and steps of this name that are still in the queue."""
    lines = [*_squeue(f"--name={name}", "--format=%i|%j"), *_squeue("--steps", "--format=%i|%j")]
    return [line.partition("|")[0] for line in lines if line.partition("|")[2] == name]


def cancel(ids: list[str]) -> None:
    """Cancels Slurm jobs. Errors are ignored, since scancel also fails for jobs that are already ending."""
    if ids:
        with contextlib.suppress(OSError):
            _ask("scancel", "--quiet", *ids)


def _squeue(*words: str) -> list[str]:
    return _ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", *words).splitlines()


def ask_with_retries(*command: str) -> str:
    """Runs a Slurm command and returns its output, retrying while Slurm is busy or restarting.

    Raises OSError for any other failure, or if the last try fails.
    """
    for _ in range(_TRIES - 1):
        try:
            return _ask(*command)
        except OSError as error:
            if not is_temporary(str(error)):
                raise
        time.sleep(1)
    return _ask(*command)


def _ask(*command: str) -> str:
    """Runs a Slurm command and returns its output. Raises OSError if it fails or does not answer."""
    # Drop the user's SQUEUE_* and SCANCEL_* defaults. They could hide jobs from squeue, or make scancel ask for
    # confirmation.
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
