"""Chooses where a sweep runs, and clears away what an earlier start left there."""

import os
import shutil
import time
from collections.abc import Sequence

from isorun.backends.slurm import commands as slurm
from isorun.engine.allocation import Allocation
from isorun.engine.clock import Deadline
from isorun.engine.jobs import Jobs, gpus_per_node
from isorun.engine.signals import Signals
from isorun.engine.site import Site, ThisMachine
from isorun.engine.watcher import Reporter
from isorun.model.plan import Experiment, Sweep

_GRANT_OF_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")


def open_site(sweep: Sweep, experiments: Sequence[Experiment], reporter: Reporter) -> Site:
    if "ISORUN_RUN_DIR" in os.environ:  # a sweep inside a run has only what that run has
        return ThisMachine(sweep, reporter)
    granted = slurm.granted_gpus() if slurm.has_nodes_elsewhere() else {}
    if sweep.slurm:
        # Where login nodes allow no long process, a job without GPUs stands in for one.
        has_gpus = any(granted.values()) or any(name in os.environ for name in _GRANT_OF_GPUS)
        if not slurm.is_in_job() or (gpus_per_node(sweep.slurm, experiments) and not has_gpus):
            return Jobs(sweep, experiments, reporter)
    return Allocation(sweep, experiments, reporter, granted) if granted else ThisMachine(sweep, reporter)


def end_leftovers(sweep: Sweep, jobs: set[str], reporter: Reporter, signals: Signals, deadline: Deadline) -> bool:
    """A sweep whose machine went down withdrew nothing. `jobs` may still hold runs of it, which must be dead first.

    False if a signal or the time limit cut the wait for that short.
    """
    if not shutil.which("squeue"):
        return True
    name, has_said = slurm.job_name(sweep.output), False
    give_up_at = time.monotonic() + sweep.node_timeout  # by then every node has ended its runs by itself
    while time.monotonic() < give_up_at:
        try:
            failed = [job.id for job in slurm.jobs(name) if job.id in jobs and job.state == "NODE_FAIL"] if jobs else []
            slurm.cancel(left := slurm.leftovers(name))
            unsettled = ", ".join([*left, *failed])
        except OSError as error:
            unsettled = f"Slurm does not say what ({error})" if slurm.is_temporary(str(error)) else ""
        if not (unsettled and jobs):
            break
        if not has_said:
            reporter.say(f"ending what an earlier start left in Slurm's queue: {unsettled}", "warning")
        if signals.is_pending() or time.monotonic() > deadline.wind_up:
            return False
        has_said = True
        time.sleep(1)
    return True
