"""Nodes that a sweep asks Slurm for from a login node: one job each, and only while there is work for them."""

import contextlib
import threading
import time
from collections.abc import Sequence

from msgspec import structs

from isorun.backends.slurm import commands as slurm
from isorun.backends.slurm import srun_options
from isorun.backends.slurm.budget import NodeProblem
from isorun.engine.cluster import Cluster
from isorun.engine.dispatcher import Dispatcher
from isorun.engine.fleet import gpus_of
from isorun.engine.nodes import Node
from isorun.engine.remote import Remote
from isorun.engine.watcher import Reporter
from isorun.model.plan import Experiment, SlurmConfig, Sweep
from isorun.model.units import show_count, show_duration, show_size
from isorun.policy.multi_node import NodeShape, nodes_needed
from isorun.policy.placement import WaitReason, is_responding

_SOONEST_LOOK, _LATEST_LOOK = 1.0, 30.0


class Jobs(Cluster):
    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment], reporter: Reporter) -> None:
        super().__init__(sweep, experiments, reporter)
        assert sweep.slurm
        self._wanted = sweep.slurm
        self._gpus = self.fleet.gpus_promised = gpus_per_node(sweep.slurm, experiments)
        self._shape = NodeShape(self._gpus, sweep.parallel, sweep.per_gpu)
        self._has_had_a_node = False
        self._blocked_since: dict[Remote, float] = {}
        self._troubled_jobs: list[str] = []
        self._queue = _QueueWatch(slurm.job_name(sweep.output))

    def is_assembled(self) -> bool:
        return True

    def concerns_the_sweep(self, number: int) -> bool:
        return False

    def tend(self, work: Dispatcher, *, closing: bool) -> None:
        super().tend(work, closing=closing)
        for remote in self._remotes:
            if closing and not (remote.node and remote.node.live):
                remote.dismiss()
            if remote.is_coming or remote.is_in_doubt:
                self._queue.look_if_due()
            if remote.is_in_doubt and (job := self._queue.jobs.get(remote.job)) and job.is_cleaned_up:
                remote.note_cleaned_up()

    def waits(self) -> list[WaitReason]:
        coming = (self._queue.jobs.get(remote.job) for remote in self._remotes if remote.is_coming and not remote.name)
        if not (reasons := [job.reason if job.state == "PENDING" else "being started" for job in coming if job]):
            return super().waits()
        why = ", ".join(sorted(set(reasons)))
        hint = "; lower `time` under `slurm`" if "TimeLimit" in why or "MaxWall" in why else ""
        return [*super().waits(), WaitReason(why, f"Slurm has {show_count(len(reasons), 'job')} pending: {why}{hint}")]

    def close(self) -> None:
        super().close()
        stuck = [remote.job for remote in self._remotes if remote.job and not remote.link.has_exited]
        slurm.cancel([*self._troubled_jobs, *stuck])  # an srun that was killed, or hangs, has withdrawn nothing

    def welcome(self, node: Node) -> None:
        super().welcome(node)
        self._has_had_a_node = True
        self._shape = structs.replace(
            self._shape,
            gpus=len(node.gpus) or self._gpus,
            gpu_size=min((gpu.total or 0 for gpu in node.gpus), default=None),
            host_total=node.ready.host_total,
        )

    def part_with(self, remote: Remote, problem: NodeProblem | None) -> None:
        if problem and remote.job:
            self._troubled_jobs.append(remote.job)
            self._queue.hurry()
        super().part_with(remote, problem)

    @property
    def _held(self) -> list[Remote]:
        return [remote for remote in self._remotes if not remote.is_dismissed]

    def _most_nodes(self) -> int:
        """Until isorun has started on one node, what keeps it from one most likely keeps it from all."""
        return self._wanted.nodes - (0 if self._has_had_a_node else len(self._supply.unfit))

    def _resize(self, work: Dispatcher) -> None:
        needed = nodes_needed(work.load(), self._shape)
        self._give_back(len(self._held) - needed, work)
        self._swap_the_useless(work)
        while work.lanes and len(self._held) < needed and self._may_submit():
            self._launch(srun_options.for_job(self._wanted, self._gpus, self._supply.excluded(time.monotonic())))
            self._queue.hurry()

    def _may_submit(self) -> bool:
        awaits_answer = self._supply.is_backing_off and any(remote.job is None for remote in self._remotes)
        return len(self._remotes) < self._most_nodes() and self._supply.may_ask(time.monotonic()) and not awaits_answer

    def _give_back(self, count: int, work: Dispatcher) -> None:
        """The youngest pending jobs go first, as they have earned the least priority."""
        pending = [remote for remote in reversed(self._held) if remote.is_coming]
        idle = [remote for remote in self._held if remote.node and not work.has_use_for(remote.node)]
        for remote in [*pending, *idle][: max(0, count)]:
            remote.dismiss()
            if remote.node and (work.live or work.lanes):
                self._reporter.say(f"{'gave back':<11} {remote.title}, as nothing is left for it")

    def _swap_the_useless(self, work: Dispatcher) -> None:
        """Nodes that stand idle while runs wait."""
        now, patience = time.monotonic(), self._sweep.node_timeout
        idle = {remote: remote.node for remote in self._held if remote.node and not remote.node.live and work.lanes}
        self._blocked_since = {remote: self._blocked_since.get(remote, now) for remote in idle}
        for remote, node in idle.items():
            if not any(node.could_run(self.fleet.demands[run.experiment]) for run in work.next_in_line()):
                remote.dismiss(NodeProblem("unfit", f"{remote.title} cannot take the waiting runs: {_equipment(node)}"))
            elif not work.has_use_for(node):
                remote.dismiss(NodeProblem("unsuited", f"{remote.title}, as the waiting runs need other GPUs"))
            elif now > self._blocked_since[remote] + patience:
                remote.dismiss(
                    NodeProblem("unsuited", f"{remote.title}, which had no free GPU for {show_duration(patience)}")
                )


def gpus_per_node(wanted: SlurmConfig, experiments: Sequence[Experiment]) -> int:
    written = (wanted.gpus_per_node, srun_options.gpus_asked_in(wanted.options))
    widest = max(gpus_of(experiment, has_gpus=True) for experiment in experiments)
    return next((count for count in written if count is not None), widest)


def _equipment(node: Node) -> str:
    if node.ready.driver_fault or not node.ready.gpus:
        return node.ready.driver_fault or node.ready.why_no_gpu
    working = [slot.gpu for slot in node.machine.slots if is_responding(slot)]
    size = f" of up to {show_size(max(gpu.total or 0 for gpu in working))}" if working else ""
    fix = "see `gpus`, `devices` and `gpu_memory`, or ask for a type of GPU in `options`"
    return f"it has {show_count(len(working), 'usable GPU')}{size}; {fix}"


class _QueueWatch:
    """Asks squeue beside the loop, which a busy controller must not hold up, and ever less often, to spare it."""

    def __init__(self, name: str) -> None:
        self.jobs: dict[str | None, slurm.SlurmJob] = {}
        self._name = name
        self._asking: threading.Thread | None = None
        self.hurry()

    def hurry(self) -> None:
        self._pause = _SOONEST_LOOK
        self._due = time.monotonic() + _SOONEST_LOOK

    def look_if_due(self) -> None:
        if time.monotonic() >= self._due and not (self._asking and self._asking.is_alive()):
            self._pause = min(self._pause * 1.5, _LATEST_LOOK)
            self._due = time.monotonic() + self._pause
            self._asking = threading.Thread(target=self._look, name="isorun-squeue", daemon=True)
            self._asking.start()

    def _look(self) -> None:
        with contextlib.suppress(OSError):
            self.jobs = {job.id: job for job in slurm.jobs(self._name)}
