"""Starts a node with srun, and talks to it through srun's stdin and stdout."""

import os
import re
import sys

from isorun import boot
from isorun.backends.cluster.connection import RemoteConnection
from isorun.backends.connection import node_command
from isorun.backends.slurm import commands, job
from isorun.model.plan import Sweep
from isorun.node.process.environment import SWEEP_MARK
from isorun.node.streams import MARK

# This shell script runs on the node's machine before Python starts, so that it can report a missing path, even the
# interpreter's. It looks for the sweep's lock file to check that the output folder is on a shared disk.
_PREAMBLE = rf"""
printf '%s{{"type":"JobGranted","node":"%s","job":"%s"}}\n' "$1" "$SLURMD_NODENAME" "$SLURM_JOB_ID"
need() {{ test "$1" "$2" || {{ printf '\nisorun: it cannot %s; every node needs that path\n' "$3" >&2; exit 1; }}; }}
need -s "$2/lock" "see the output folder $2"
need -w "$2" "write to the output folder $2"
need -d "$3" "see the workdir $3"
need -x "$4" "see the interpreter $4"
need -f "$5" "see isorun's own code, $5"
export {SWEEP_MARK}="$2"
shift 3
exec "$@"
"""

_STREAM_VARIABLES = ("SLURM_LABELIO", "SLURM_UNBUFFEREDIO", "SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_WORKING_CLUSTER")
# The variables that users set for all their jobs. A job that isorun submits inherits them.
_REQUEST_VARIABLES = ("SLURM_ACCOUNT", "SLURM_PARTITION", "SLURM_QOS")
_KILLED = re.compile(r"task 0: (Killed|Out Of Memory)|Detected \d+ oom[-_]kill")
_ROUTINE = re.compile(r"srun: (job \d|Force Terminated|Job step aborted|.*support for cpu binding)|Try ")
_SLURM_REASONS = {
    "DUE TO TIME LIMIT": "reached its time limit",
    "DUE TO PREEMPTION": "was preempted",
    "(?i:node failure)": "failed",
    r"CANCELLED AT|has been (cancelled|revoked)": "was cancelled",
}


class SrunConnection(RemoteConnection):
    """A node that is reached through srun.

    Ending srun cancels a pending job, or kills all that runs in a granted one.
    """

    def __init__(self, sweep: Sweep, options: list[str], *, own_job: bool) -> None:
        ours = ["--nodes=1", "--ntasks=1", f"--job-name={commands.job_name(sweep.output)}"]
        preamble = ["/bin/sh", "-c", _PREAMBLE, "isorun", MARK.decode(), str(sweep.output), str(sweep.workdir)]
        node = [*node_command(sweep), str(sweep.node_timeout), "own" if own_job else "shared"]
        # Override two defaults that a cluster might have: binding the node's process to one core, and killing the whole
        # step when one run is out of memory.
        defaults = ["--cpu-bind=none", *(["--oom-kill-step=0"] if commands.srun_has("--oom-kill-step") else [])]
        srun = ["srun", "--export=ALL", "--mpi=none", *defaults, *options, *ours, *preamble, *node]
        watchdog = [sys.executable, boot.__file__, "isorun.backends.slurm.srun_watchdog", str(os.getpid())]
        super().__init__([*watchdog, *srun], _environment(own_job=own_job))

    @property
    def was_killed(self) -> bool:
        lines = [line for line in self.last_lines if _KILLED.search(line)]
        return bool(lines) and (not self.end_reason or any("Killed" not in line for line in lines))

    def _informative_stderr_lines(self) -> list[str]:
        """Returns srun's last lines on stderr, without its routine notes and its prefixes."""
        telling = (line for line in self.last_lines if not _ROUTINE.match(line))
        return [re.sub(r"^srun: (error: )?(\S+: task 0: )?", "", line) for line in telling]

    def read_errors(self) -> list[str]:
        """Returns srun's new stderr lines, and notes from them whether the job is queued or has ended.

        srun's exit code is no guide, since it is 0 even when the machine fails.
        """
        lines = super().read_errors()
        for line in (line for line in lines if re.search(r"srun: |slurmstepd|\*\*\* (STEP|JOB)", line)):
            if queued := re.search(r"job (\d+) (queued and waiting|has been allocated)", line):
                self.queued_as = queued[1]
                self.is_queued = queued[2].startswith("queued")
            self.task_has_ended |= bool(re.search(r"srun: error: \S+: task 0: ", line))
            self.end_reason = self.end_reason or next(
                (reason for words, reason in _SLURM_REASONS.items() if re.search(words, line)), None
            )
        return lines


def _environment(*, own_job: bool) -> dict[str, str]:
    """Returns the environment for srun, without the variables of the Slurm job that the sweep is in.

    srun would read those, such as SLURM_NTASKS, as options for the one node that it starts.
    """

    kept = _CLUSTER_VARIABLES + (_REQUEST_VARIABLES if own_job else ())

    def is_wanted(name: str) -> bool:
        of_this_job = job.is_in_job() and name.startswith(("SLURM_", "SRUN_")) and name not in kept
        return not of_this_job and name not in (*_STREAM_VARIABLES, "CUDA_VISIBLE_DEVICES")

    return {name: value for name, value in os.environ.items() if is_wanted(name)}
