"""Chooses the Slurm backend, if any, and cancels the jobs that an earlier start of the sweep left."""

import shutil
import time
from collections.abc import Callable, Sequence

from isorun.backends.cluster.backend import ClusterBackend
from isorun.backends.slurm import commands, job
from isorun.backends.slurm.allocation import AllocationBackend
from isorun.backends.slurm.submitted_jobs import SubmittedJobsBackend, gpus_per_node
from isorun.model.notices import Message
from isorun.model.plan import Experiment, Sweep


def open_slurm_backend(sweep: Sweep, experiments: Sequence[Experiment]) -> ClusterBackend | None:
    """Returns the Slurm backend that the sweep needs, or None if it has only this machine."""
    granted = job.granted_gpus() if job.has_nodes_elsewhere() else {}
    # Some clusters forbid long processes on login nodes, so users start the sweep in a job without GPUs. From such a
    # job, it submits GPU jobs as it would from a login node.
    has_gpus = any(granted.values()) or job.has_gpus_here() or bool(sweep.slurm and not sweep.slurm.gres)
    if sweep.slurm and (not job.is_in_job() or (gpus_per_node(sweep.slurm, experiments) and not has_gpus)):
        return SubmittedJobsBackend(sweep, experiments)
    return AllocationBackend(sweep, experiments, granted) if granted else None


def cancel_leftovers(
    sweep: Sweep, jobs: set[str], report: Callable[[Message], None], may_go_on: Callable[[], bool]
) -> None:
    """Cancels the Slurm jobs and steps that a crashed sweep left behind.

    `jobs` holds the ids of the Slurm jobs in which that sweep's runs could still be alive. Unless it is empty, this
    waits for the leftovers to end, for at most `node_timeout` and only while `may_go_on` returns True.
    """
    name = commands.job_name(sweep.output)
    has_said = False
    give_up_at = time.monotonic() + sweep.node_timeout  # after this timeout, every node has killed its own runs
    while shutil.which("squeue") and time.monotonic() < give_up_at and may_go_on():
        try:
            known = commands.jobs(name) if jobs else []
            failed = [job.id for job in known if job.id in jobs and job.state == "NODE_FAIL"]
            commands.cancel(left := commands.leftovers(name))
            unsettled = ", ".join([*left, *failed])
        except OSError as error:
            unsettled = f"Slurm does not say what ({error})" if commands.is_temporary(str(error)) else ""
        if not (unsettled and jobs):
            return
        if not has_said:
            report(Message(f"ending what an earlier start left in Slurm's queue: {unsettled}", "warning"))
        has_said = True
        time.sleep(1)
