"""Nodes that a sweep asks Slurm for from a login node: one job each, and only while there is work for them."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import Future

from isorun.backends.cluster.budget import NodeProblem
from isorun.backends.cluster.elastic import ElasticBackend
from isorun.backends.cluster.remote import RemoteNode
from isorun.backends.slurm import commands, srun_options
from isorun.backends.slurm.backend import SlurmBackend
from isorun.background import BackgroundThread
from isorun.model.machines import SlurmConfig
from isorun.model.notices import WaitReason
from isorun.model.plan import Experiment, Sweep
from isorun.model.units import show_count
from isorun.policy.placement.feasibility import gpus_of
from isorun.scheduler.sweep_state import SweepState

_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0


class SubmittedJobsBackend(ElasticBackend, SlurmBackend):
    """Submits a Slurm job for each node, as the sweep file's `slurm` key asks."""

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment]) -> None:
        assert sweep.slurm
        super().__init__(sweep, experiments, gpus_per_node(sweep.slurm, experiments))
        self._wanted = sweep.slurm
        self._troubled_jobs: list[str] = []
        self._squeue = _SqueuePoller(commands.job_name(sweep.output))

    def is_ready(self) -> bool:
        """Returns True, since the sweep begins without waiting for Slurm to start a job."""
        return True

    def wait_reasons(self) -> list[WaitReason]:
        coming = (self._squeue.jobs.get(remote.job) for remote in self._nodes_in_use if not remote.name)
        if not (reasons := [job.reason if job.state == "PENDING" else "being started" for job in coming if job]):
            return super().wait_reasons()
        why = ", ".join(sorted(set(reasons)))
        hint = "; lower `time` under `slurm`" if "TimeLimit" in why or "MaxWall" in why else ""
        pending = WaitReason(why, f"Slurm has {show_count(len(reasons), 'job')} pending: {why}{hint}")
        return [*super().wait_reasons(), pending]

    def close(self) -> None:
        super().close()
        self._squeue.thread.close()
        stuck = [remote.job for remote in self._remotes.values() if remote.job and not remote.link.has_exited]
        commands.cancel([*self._troubled_jobs, *stuck])  # a killed or hung srun has not cancelled its own job

    def on_dismissed(self, remote: RemoteNode, problem: NodeProblem | None) -> None:
        if problem and remote.job:
            self._troubled_jobs.append(remote.job)
            self._squeue.ask_soon()
        super().on_dismissed(remote, problem)

    def _allowed_nodes(self) -> int:
        """Returns the most jobs that the sweep file allows at once."""
        return self._wanted.nodes

    def _ask_for_node(self, excluded: set[str]) -> None:
        self._srun(srun_options.for_job(self._wanted, self._gpus, excluded))
        self._squeue.ask_soon()

    def _request_or_release_nodes(self, state: SweepState) -> None:
        """Checks with squeue on the jobs of pending and cut-off nodes, and then submits or releases jobs."""
        for remote in self._remotes.values():
            if remote.is_coming or remote.may_have_live_runs:
                self._squeue.ask_if_due()
            if remote.may_have_live_runs and (job := self._squeue.jobs.get(remote.job)) and job.is_cleaned_up:
                remote.confirm_dead()
        super()._request_or_release_nodes(state)


def gpus_per_node(wanted: SlurmConfig, experiments: Sequence[Experiment]) -> int:
    """Returns how many GPUs to request in each Slurm job.

    That is `gpus_per_node` if set, or else the count in `options`, or else the most GPUs that one run needs.
    """
    written = (wanted.gpus_per_node, srun_options.gpus_asked_in(wanted.options))
    widest = max(gpus_of(experiment, has_gpus=True) for experiment in experiments)
    return next((count for count in written if count is not None), widest)


class _SqueuePoller:
    """Polls squeue on a thread, so that a slow answer does not hold up the sweep.

    The pause between polls grows from 1 to 30 seconds, to keep the load on Slurm low.
    """

    def __init__(self, name: str) -> None:
        self.jobs: dict[str | None, commands.SlurmJob] = {}
        self.thread = BackgroundThread("squeue")
        self._name = name
        self._asking: Future[None] | None = None
        self.ask_soon()

    def ask_soon(self) -> None:
        """Makes the next call of squeue come soon, since a job's state is about to change."""
        self._pause = _SHORTEST_PAUSE
        self._due = time.monotonic() + _SHORTEST_PAUSE

    def ask_if_due(self) -> None:
        """Calls squeue on the thread, if the pause is over and the previous call has finished."""
        if time.monotonic() >= self._due and (not self._asking or self._asking.done()):
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
            self._due, self._asking = time.monotonic() + self._pause, self.thread.submit(self._ask)

    def _ask(self) -> None:
        """Calls squeue, and keeps what it says about this sweep's jobs."""
        with contextlib.suppress(OSError):
            self.jobs = {job.id: job for job in commands.jobs(self._name)}
