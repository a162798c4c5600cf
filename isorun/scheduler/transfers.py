"""Has folders copied to a node before the run that needs them gets a GPU there.

A resumed run needs its own folder, and a stage's run needs its parent's. An ssh or Ray node without a shared disk must
be sent those, which can take minutes. The run stays queued meanwhile, and other runs use the GPUs. A busy node is sent
the folders of its next runs in advance, so that those start as soon as a GPU is free.
"""

from collections import Counter

from msgspec import structs

from isorun.model.notices import WaitReason
from isorun.model.plan import Run
from isorun.policy.placement import fitting
from isorun.policy.placement.fitting import FolderLocation, ResourceRequest
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import Queued
from isorun.scheduler.sweep_state import SweepState

# A node keeps its GPUs free for this long after a transfer to it begins, so that a run whose folders are small is not
# overtaken by the runs behind it in the queue.
_KEEPS_TURN_SECONDS = 1.0
_NOT_SENT = FolderLocation(node=None, has_arrived=False)


def location_of_folders(state: SweepState, run: Run) -> FolderLocation | None:
    """Returns where the folders that a run needs have been sent, or None if it needs none sent to any node."""
    if not (run.parent or state.history.runs[run.id].attempts):
        return None
    nodes = {node.id for node in state.nodes.usable if node.ready.has_own_disk}
    sent = state.nodes.transfers.get(run.id)
    # Let a run's transfer finish before another begins, even if its node takes no more runs. The next node could be on
    # the same machine, and both transfers would then write to the same folders.
    if sent and (sent.node in nodes or not sent.has_arrived):
        return sent
    return _NOT_SENT if nodes else None


def startable_on(state: SweepState, node: NodeState, waiting: list[ResourceRequest]) -> list[ResourceRequest]:
    """Returns the waiting requests whose runs need nothing more copied to this node."""
    if not node.ready.has_own_disk:
        return waiting
    startable = [request for request in waiting if node.has_folders_for(request)]
    if state.now < node.keeps_turn_until:
        return [request for request in startable if request.folders]
    return startable


def next_to_send(state: SweepState, waiting: list[ResourceRequest]) -> tuple[NodeState, Run] | None:
    """Returns a node, and the next waiting run whose folders should be copied to it, or None.

    Only runs whose folders have been sent nowhere are chosen. A node is sent the folders of at most as many waiting
    runs with similar requests as it can run at once.
    """
    for request in waiting:
        if request.folders != _NOT_SENT or _can_start_now(state, request):
            continue
        run = state.next_in_line(request)
        backlog = _similar_runs_by_node(state, request)
        choices = []
        for node in state.nodes.usable:
            capacity = state.max_runs_at_once(node)
            if node.ready.has_own_disk and node.could_run(request) and backlog[node.id] < capacity:
                load = (len(node.assignments) + backlog[node.id]) / capacity
                # Prefer a node with room now, then one that probably has the folders, and then the least busy.
                choices.append((load >= 1, not _probably_has_folders(state, node, run), load, node.id))
        if choices:
            return state.nodes.by_id[min(choices)[-1]], run
    return None


def next_to_move(
    state: SweepState, waiting: list[ResourceRequest], without_work: list[NodeState]
) -> tuple[NodeState, Run] | None:
    """Returns an idle node and a run to send there instead of leaving it to wait, or None.

    The run's folders have already been copied to another node, which has no room for it now.
    """
    idle = [node for node in without_work if node.ready.has_own_disk]
    for request in waiting:
        if idle and request.folders and request.folders.has_arrived:
            backlog = _similar_runs_by_node(state, request)
            for node in idle:
                if (
                    not backlog[node.id]
                    and fitting.place([request], node.machine)
                    and not _can_start_now(state, request)
                ):
                    return node, state.next_in_line(request)
    return None


def record_start(state: SweepState, node: NodeState, run: Run) -> None:
    """Notes that a run's folders are on their way to a node."""
    state.nodes.transfers[run.id] = FolderLocation(node.id, has_arrived=False)
    node.keeps_turn_until = state.now + _KEEPS_TURN_SECONDS


def record_arrival(state: SweepState, node: NodeState, id: str) -> None:
    """Notes that a run's folders have reached a node, so that the run can start there."""
    queued = state.runs.states.get(id)
    if isinstance(queued, Queued):
        state.nodes.transfers[id] = FolderLocation(node.id, has_arrived=True)
        request = structs.replace(queued.request, folders=state.nodes.transfers[id])
        state.runs.move(id, structs.replace(queued, request=request))
    else:  # the run was cancelled during the copy, or has started on a node that shares the sweep's disk
        del state.nodes.transfers[id]
    if not state.nodes.is_receiving(node):
        node.keeps_turn_until = state.now


def forget(state: SweepState, run: Run) -> None:
    """Forgets where a run's folders were sent, since the attempt that has just started will change them."""
    if (sent := state.nodes.transfers.get(run.id)) and sent.has_arrived:
        del state.nodes.transfers[run.id]


def wait_reasons(state: SweepState) -> list[WaitReason]:
    """Returns a reason for each node to which folders have been on their way for a while."""
    return [
        WaitReason(f"folders {node.name}", f"a run's folders are being copied to {node.name}", routine=True)
        for node in state.nodes.usable
        if node.ready.has_own_disk and state.now >= node.keeps_turn_until and state.nodes.is_receiving(node)
    ]


def _can_start_now(state: SweepState, request: ResourceRequest) -> bool:
    """Returns whether some node has both room for this request and all the folders that its run needs."""
    return any(node.has_folders_for(request) and fitting.place([request], node.machine) for node in state.nodes.usable)


def _similar_runs_by_node(state: SweepState, request: ResourceRequest) -> Counter[int | None]:
    """Counts, for each node, the similar queued runs whose folders are on it or on their way to it.

    Similar runs have the same `gpus`, `devices` and `line` as `request`. Others are left out since runs that wait for a
    CPU, say, must not keep a GPU run's folders from being sent.
    """
    counts: Counter[int | None] = Counter()
    for other, count in state.runs.queue.counts().items():
        if other.folders and (other.gpus, other.devices, other.line) == (request.gpus, request.devices, request.line):
            counts[other.folders.node] += count
    return counts


def _probably_has_folders(state: SweepState, node: NodeState, run: Run) -> bool:
    """Returns whether the run last ran on this node or, if it has never run, whether its parent did."""
    attempts = state.history.runs[run.id].attempts or (state.history.runs[run.parent.id].attempts if run.parent else [])
    return bool(attempts) and attempts[-1].start.node == node.name
