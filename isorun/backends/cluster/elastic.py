"""A backend that requests identical nodes from Slurm or Ray, and releases those it has no work for."""

import abc
import time
from collections.abc import Sequence

from msgspec import structs

from isorun.backends.cluster.backend import ClusterBackend
from isorun.backends.cluster.budget import NodeProblem
from isorun.backends.cluster.remote import RemoteNode
from isorun.model.messages import RAY, NodeReady
from isorun.model.notices import Message
from isorun.model.plan import Experiment, Sweep
from isorun.model.units import show_count, show_duration, show_size
from isorun.policy.placement.fitting import is_usable
from isorun.policy.placement.multi_node import NodeShape, nodes_needed
from isorun.scheduler.events import NodesPromised
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.sweep_state import SweepState


class ElasticBackend(ClusterBackend):
    """Asks Slurm or Ray for as many nodes as the waiting runs need, and gives back idle ones."""

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment], gpus: int) -> None:
        """`gpus` is the number of GPUs to request for each node."""
        super().__init__(sweep, experiments)
        self._gpus = gpus
        self._shape = NodeShape(gpus, sweep.parallel, sweep.per_gpu)
        self._has_had_a_node = False
        self._blocked_since: dict[RemoteNode, float] = {}
        self.emit(NodesPromised(gpus))

    @abc.abstractmethod
    def _ask_for_node(self, excluded: set[str]) -> None:
        """Requests one more node from the cluster, on any machine that is not named in `excluded`."""

    @abc.abstractmethod
    def _allowed_nodes(self) -> int:
        """Returns the most nodes that the sweep file, or the size of the cluster, allows at once."""

    def on_ready(self, remote: RemoteNode, ready: NodeReady) -> None:
        super().on_ready(remote, ready)
        sizes = [gpu.total or 0 for gpu in ready.gpus if gpu.is_among(self.sweep.devices)]
        self._has_had_a_node = True
        self._shape = structs.replace(
            self._shape, gpus=len(sizes) or self._gpus, gpu_size=min(sizes, default=None), host_total=ready.host_total
        )

    def _max_nodes_to_hold(self) -> int:
        """Returns the most nodes that the sweep can have at once, counting those only requested.

        Until a first node has joined, each unfit machine lowers the limit by one, since a replacement would probably
        have the same fault.
        """
        return self._allowed_nodes() - (0 if self._has_had_a_node else len(self._budget.unfit))

    def _request_or_release_nodes(self, state: SweepState) -> None:
        """Releases spare nodes, and requests as many as the waiting runs need.

        If the sweep is shutting down, this only releases the nodes that have no runs.
        """
        if self._is_closing:
            for remote in self._remotes.values():
                if not remote.has_runs:
                    remote.dismiss()
            return
        needed = nodes_needed(state.workload(), self._shape)
        self._give_back(len(self._nodes_in_use) - needed, state)
        self._replace_idle_nodes(state)
        while state.has_runs_to_start and len(self._nodes_in_use) < needed and self._may_submit():
            self._ask_for_node(self._budget.excluded(time.monotonic()))

    def _may_submit(self) -> bool:
        """Returns whether one more node may be requested now."""
        awaits_answer = self._budget.is_backing_off and any(remote.job is None for remote in self._remotes.values())
        return (
            len(self._remotes) < self._max_nodes_to_hold()
            and self._budget.may_ask(time.monotonic())
            and not awaits_answer
        )

    def _give_back(self, count: int, state: SweepState) -> None:
        """Releases up to `count` nodes: first those that have not joined yet, then idle ones.

        The newest requests go first, since they are furthest back in the cluster's queue.
        """
        pending = [remote for remote in reversed(self._nodes_in_use) if remote.is_coming]
        idle = [
            remote
            for remote in self._nodes_in_use
            if remote.has_joined and not state.has_use_for(state.nodes.by_id[remote.id])
        ]
        for remote in [*pending, *idle][: max(0, count)]:
            remote.dismiss()
            if remote.has_joined and not state.is_idle:
                self.emit(Message(f"{'gave back':<11} {remote.title}, as nothing is left for it"))

    def _replace_idle_nodes(self, state: SweepState) -> None:
        """Releases nodes that stay idle although runs are waiting, so that others can be requested."""
        now = time.monotonic()
        patience = self.sweep.node_timeout
        queue = state.runs.queue
        # A node that stays idle while runs wait is replaced, but not while any node is receiving folders.
        is_blocked = bool(queue) and not any(map(state.nodes.is_receiving, state.nodes.usable))
        idle = [remote for remote in self._nodes_in_use if remote.has_joined and not remote.has_runs and is_blocked]
        self._blocked_since = {remote: self._blocked_since.get(remote, now) for remote in idle}
        for remote in idle:
            node = state.nodes.by_id[remote.id]
            title = remote.title
            if not any(
                node.could_run(state.requests[state.next_in_line(request).experiment]) for request in queue.requests()
            ):
                remote.dismiss(NodeProblem("unfit", f"{title} cannot take the waiting runs: {_describe_gpus(node)}"))
            elif not state.has_use_for(node):
                remote.dismiss(NodeProblem("unsuited", f"{title}, as the waiting runs need other GPUs"))
            elif now > self._blocked_since[remote] + patience:
                remote.dismiss(NodeProblem("unsuited", f"{title}, which had no free GPU for {show_duration(patience)}"))


def _describe_gpus(node: NodeState) -> str:
    """Returns text about a node's usable GPUs, or why it has none, to explain why runs cannot start on it."""
    if node.ready.driver_fault or not node.ready.gpus:
        return node.ready.driver_fault or node.ready.why_no_gpu
    working = [slot.gpu for slot in node.machine.slots if is_usable(slot)]
    size = f" of up to {show_size(max(gpu.total or 0 for gpu in working))}" if working else ""
    fix = "see `gpus`, `devices` and `gpu_memory`"
    if node.job != RAY:
        fix += ", or ask Slurm for a type of GPU in `options`"
    return f"it has {show_count(len(working), 'usable GPU')}{size}; {fix}"
