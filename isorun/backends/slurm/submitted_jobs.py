"""Nodes that a sweep asks Slurm for from a login node: one job each, and only while there is work for them."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import Future

from msgspec import structs

from isorun.backends.slurm import commands, srun_options
from isorun.backends.slurm.budget import NodeProblem
from isorun.backends.slurm.cluster import ClusterBackend
from isorun.backends.slurm.remote import RemoteNode
from isorun.background import BackgroundThread
from isorun.model.messages import NodeReady
from isorun.model.notices import Message, WaitReason
from isorun.model.plan import Experiment, SlurmConfig, Sweep
from isorun.model.units import show_count, show_duration, show_size
from isorun.policy.placement.feasibility import gpus_of
from isorun.policy.placement.fitting import is_usable
from isorun.policy.placement.multi_node import NodeShape, nodes_needed
from isorun.scheduler.events import NodesPromised
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.sweep_state import SweepState

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class SubmittedJobsBackend(ClusterBackend):
    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment]) -> None:
        super().__init__(sweep, experiments)
        assert sweep.slurm
        self._wanted, self._gpus = sweep.slurm, gpus_per_node(sweep.slurm, experiments)
        self._shape = NodeShape(self._gpus, sweep.parallel, sweep.per_gpu)
        self._has_had_a_node = False
        self._blocked_since: dict[RemoteNode, float] = {}
        self._troubled_jobs: list[str] = []
        self._squeue = _SqueuePoller(commands.job_name(sweep.output))
        self.emit(NodesPromised(self._gpus))

    def is_ready(self) -> bool:
        return True

    def wait_reasons(self) -> list[WaitReason]:
        coming = (self._squeue.jobs.get(remote.job) for remote in self._held if not remote.name)
        if not (reasons := [job.reason if job.state == "PENDING" else "being started" for job in coming if job]):
            return super().wait_reasons()
        why = ", ".join(sorted(set(reasons)))
        hint = "; lower `time` under `slurm`" if "TimeLimit" in why or "MaxWall" in why else ""
        pending = WaitReason(why, f"Slurm has {show_count(len(reasons), 'job')} pending: {why}{hint}")
        return [*super().wait_reasons(), pending]

    def close(self) -> None:
        super().close()
        self._squeue.thread.close()
        stuck = [remote.job for remote in self._remotes.values() if remote.job and not remote.srun.has_exited]
        commands.cancel([*self._troubled_jobs, *stuck])  # an srun that was killed, or hangs, has withdrawn nothing

    def on_ready(self, remote: RemoteNode, ready: NodeReady) -> None:
        super().on_ready(remote, ready)
        sizes = [gpu.total or 0 for gpu in ready.gpus if gpu.is_among(self.sweep.devices)]
        self._has_had_a_node = True
        self._shape = structs.replace(
            self._shape, gpus=len(sizes) or self._gpus, gpu_size=min(sizes, default=None), host_total=ready.host_total
        )

    def on_dismissed(self, remote: RemoteNode, problem: NodeProblem | None) -> None:
        if problem and remote.job:
            self._troubled_jobs.append(remote.job)
            self._squeue.ask_soon()
        super().on_dismissed(remote, problem)

    def _most_nodes(self) -> int:
        """Until isorun has started on one node, what keeps it from one most likely keeps it from all."""
        return self._wanted.nodes - (0 if self._has_had_a_node else len(self._budget.unfit))

    def _resize(self, state: SweepState) -> None:
        for remote in self._remotes.values():
            if self._is_closing and not remote.has_runs:
                remote.dismiss()
            if remote.is_coming or remote.may_have_live_runs:
                self._squeue.ask_if_due()
            if remote.may_have_live_runs and (job := self._squeue.jobs.get(remote.job)) and job.is_cleaned_up:
                remote.confirm_dead()
        if self._is_closing:
            return
        needed = nodes_needed(state.workload(), self._shape)
        self._give_back(len(self._held) - needed, state)
        self._replace_idle_nodes(state)
        while state.has_runs_to_start and len(self._held) < needed and self._may_submit():
            self._launch(srun_options.for_job(self._wanted, self._gpus, self._budget.excluded(time.monotonic())))
            self._squeue.ask_soon()

    def _may_submit(self) -> bool:
        awaits_answer = self._budget.is_backing_off and any(remote.job is None for remote in self._remotes.values())
        return len(self._remotes) < self._most_nodes() and self._budget.may_ask(time.monotonic()) and not awaits_answer

    def _give_back(self, count: int, state: SweepState) -> None:
        """The youngest pending jobs go first, as they have earned the least priority."""
        pending = [remote for remote in reversed(self._held) if remote.is_coming]
        idle = [one for one in self._held if one.has_joined and not state.has_use_for(state.nodes.by_id[one.id])]
        for remote in [*pending, *idle][: max(0, count)]:
            remote.dismiss()
            if remote.has_joined and not state.is_idle:
                self.emit(Message(f"{'gave back':<11} {remote.title}, as nothing is left for it"))

    def _replace_idle_nodes(self, state: SweepState) -> None:
        """Those that stand idle although runs wait."""
        now, patience, queue = time.monotonic(), self.sweep.node_timeout, state.runs.queue
        idle = [remote for remote in self._held if remote.has_joined and not remote.has_runs and queue]
        self._blocked_since = {remote: self._blocked_since.get(remote, now) for remote in idle}
        for remote in idle:
            node, title = state.nodes.by_id[remote.id], remote.title
            if not any(node.could_run(state.requests[state.next_in_line(one).experiment]) for one in queue.requests()):
                remote.dismiss(NodeProblem("unfit", f"{title} cannot take the waiting runs: {_describe_gpus(node)}"))
            elif not state.has_use_for(node):
                remote.dismiss(NodeProblem("unsuited", f"{title}, as the waiting runs need other GPUs"))
            elif now > self._blocked_since[remote] + patience:
                remote.dismiss(NodeProblem("unsuited", f"{title}, which had no free GPU for {show_duration(patience)}"))


def gpus_per_node(wanted: SlurmConfig, experiments: Sequence[Experiment]) -> int:
    written = (wanted.gpus_per_node, srun_options.gpus_asked_in(wanted.options))
    widest = max(gpus_of(experiment, has_gpus=True) for experiment in experiments)
    return next((count for count in written if count is not None), widest)


def _describe_gpus(node: NodeState) -> str:
    if node.ready.driver_fault or not node.ready.gpus:
        return node.ready.driver_fault or node.ready.why_no_gpu
    working = [slot.gpu for slot in node.machine.slots if is_usable(slot)]
    size = f" of up to {show_size(max(gpu.total or 0 for gpu in working))}" if working else ""
    fix = "see `gpus`, `devices` and `gpu_memory`, or ask for a type of GPU in `options`"
    return f"it has {show_count(len(working), 'usable GPU')}{size}; {fix}"


class _SqueuePoller:
    """Asks in the background, since a busy controller must not hold up the loop, and ever less often, to spare it."""

    def __init__(self, name: str) -> None:
        self.jobs: dict[str | None, commands.SlurmJob] = {}
        self.thread = BackgroundThread("squeue")
        self._name = name
        self._asking: Future[None] | None = None
        self.ask_soon()

    def ask_soon(self) -> None:
        self._pause, self._due = _SHORTEST_PAUSE, time.monotonic() + _SHORTEST_PAUSE

    def ask_if_due(self) -> None:
        if time.monotonic() >= self._due and (not self._asking or self._asking.done()):
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
            self._due, self._asking = time.monotonic() + self._pause, self.thread.submit(self._ask)

    def _ask(self) -> None:
        with contextlib.suppress(OSError):
            self.jobs = {job.id: job for job in commands.jobs(self._name)}
