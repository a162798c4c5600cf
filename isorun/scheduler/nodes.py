"""The scheduler's picture of each node: its GPUs, what runs on it, and what could start there next."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from isorun.model.gpus import Gpu, GpuStatus
from isorun.model.messages import GpuStatuses, LeaseGpus
from isorun.model.notices import Place, WaitReason
from isorun.model.plan import Experiment, Sweep
from isorun.policy.endings.circuit_breaker import FailureStreak
from isorun.policy.placement import feasibility, fitting
from isorun.policy.placement.fitting import FolderLocation, GpuSlot, Machine, Placement, ResourceRequest
from isorun.scheduler.events import NodeJoined
from isorun.scheduler.states import Assignment, Finishing, OnNode

_LEASE_ANSWER_SECONDS = 2.0


class NodeOffer(Struct):
    """Which waiting run could start on a node, and on which GPUs.

    It is cached until the node or the waiting requests change.
    """

    waiting: Sequence[ResourceRequest]
    waiting_elsewhere: frozenset[ResourceRequest]
    placement: Placement | None
    to_lease: list[str]
    why_not: list[WaitReason] | None = None  # why no run can start here; worked out only when asked for


class LeaseState:
    """Which GPUs a node has leased, that is, locked against other isorun sweeps.

    It leases only the GPUs that runs use or are about to use, so other sweeps can have the rest.
    """

    def __init__(self) -> None:
        self.answer_due = math.inf
        self._asked = LeaseGpus(0, [])
        self._granted: set[str] = set()

    def cover(self, gpus: list[Gpu]) -> bool:
        """Returns whether the node has leased all of these GPUs."""
        return all(gpu.uuid in self._granted for gpu in gpus)

    def ask_for(self, uuids: list[str], now: float) -> LeaseGpus | None:
        """Returns the message that asks the node to lease these GPUs, or None if it has been asked already."""
        if uuids == self._asked.gpus:
            return None
        self._asked = LeaseGpus(self._asked.serial + 1, uuids)
        self.answer_due = min(self.answer_due, now + _LEASE_ANSWER_SECONDS)
        self._granted.intersection_update(uuids)
        return self._asked

    def take_answer(self, answer: GpuStatuses) -> None:
        """Notes which GPUs the node says that it has leased."""
        if answer.lease_serial == self._asked.serial:  # an older answer may name a GPU that we have given up since
            self._granted = set(answer.leased)
            self.answer_due = math.inf


class GpuHealth(Struct):
    """The evidence that one GPU may be faulty, from the runs that failed on it. `gpu_health.py` updates it."""

    is_failing: bool = False  # its latest attempt failed at once
    streak: FailureStreak | None = None
    # The id of a run that failed on this GPU and is being repeated on another GPU, to see whether the run or this GPU
    # is at fault. This GPU takes no runs meanwhile.
    checked_by: str | None = None
    paused_until: float = 0
    likely_faulty_since: float = math.inf  # when a run that had failed here worked on another GPU
    is_retired: bool = False

    @property
    def is_likely_faulty(self) -> bool:
        return self.likely_faulty_since < math.inf


class NodeState:
    """One node as the scheduler sees it: its GPUs, its runs and its leases."""

    def __init__(self, joined: NodeJoined, sweep: Sweep, health: dict[str, GpuHealth]) -> None:
        self.id = joined.node
        self.ready = joined.ready
        self.name = joined.ready.node
        self.job = joined.job
        self.is_remote = joined.job is not None
        self.held_by_caller = joined.held_by_caller
        self.gpus = [gpu for gpu in self.ready.gpus if gpu.is_among(sweep.devices)]
        self.statuses = self.ready.statuses
        self.runs: dict[str, OnNode] = {}  # maintained by `RunTable.move`
        self.leases = LeaseState()
        self.leaving: str | None = None  # why it takes no more runs
        self.was_killed = False
        # Until this time, only runs whose folders have been copied here may start on the node. That keeps its GPUs free
        # for a run whose folders are about to arrive.
        self.keeps_turn_until = -math.inf
        self._sweep = sweep
        self._health = health
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets what was worked out about this node, such as which run could start on it.

        Call it after any change to the node, or placement will go on using the old answer.
        """
        self._machine: Machine | None = None
        self._offer: NodeOffer | None = None
        self._runs_ahead: dict[ResourceRequest, float] = {}

    @property
    def assignments(self) -> list[Assignment]:
        """Returns the attempts that take up room on this node."""
        return [state.assignment for state in self.runs.values() if not isinstance(state, Finishing)]

    @property
    def machine(self) -> Machine:
        """Returns the node's GPUs and running runs, in the form that placement takes."""
        if self._machine is None:
            sweep = self._sweep
            running = [assignment.request for assignment in self.assignments]
            self._machine = Machine(
                self._slots(), running, self.ready.host_total, sweep.parallel, sweep.per_gpu, sweep.busy_above
            )
        return self._machine

    def place_of(self, gpus: list[Gpu]) -> Place:
        """Returns this node and these GPUs, in the form that messages to the user take."""
        return Place(self.name if self.is_remote else None, [gpu.index for gpu in gpus])

    def offer(self, waiting: Sequence[ResourceRequest], elsewhere: frozenset[ResourceRequest]) -> NodeOffer:
        """Returns which waiting run could start on this node, and the GPUs that the node should lease.

        `elsewhere` holds the waiting requests for which other nodes keep GPUs free, so that this node need not.
        """
        if not self._offer or (self._offer.waiting, self._offer.waiting_elsewhere) != (waiting, elsewhere):
            chosen = fitting.place(waiting, self.machine, elsewhere)
            here = [request for request in waiting if request not in elsewhere]
            wanted = chosen.gpus if chosen else fitting.gpus_being_gathered(here, self.machine)
            in_use = (slot.gpu for slot in self.machine.slots if slot.runs)
            self._offer = NodeOffer(waiting, elsewhere, chosen, sorted({gpu.uuid for gpu in (*wanted, *in_use)}))
        return self._offer

    def has_folders_for(self, request: ResourceRequest) -> bool:
        """Returns whether a run with this request needs no more folders copied to this node."""
        return not self.ready.has_own_disk or request.folders in (None, FolderLocation(self.id, has_arrived=True))

    def runs_ahead(self, request: ResourceRequest) -> float:
        """Returns the most runs that must end on this node before a run with `request` can start.

        The result is infinite if the run could not start even after they had all ended.
        """
        if not self.has_folders_for(request):
            return math.inf
        if request not in self._runs_ahead:
            self._runs_ahead[request] = fitting.runs_ahead(request, self.machine)
        return self._runs_ahead[request]

    def why_runs_wait(self, offer: NodeOffer) -> list[WaitReason]:
        """Returns the reasons that the waiting runs cannot start on this node."""
        if offer.why_not is None:
            # A run that has a placement is not blocked; it only awaits its GPU lease.
            blocked = [] if offer.placement else offer.waiting
            found = ((request, why) for request in blocked for why in fitting.explain(request, self.machine))
            offer.why_not = [why for request, why in found if why.broken or self.could_run(request)]
        return offer.why_not

    def could_run(self, request: ResourceRequest) -> bool:
        """Returns whether this node has the GPUs for a request, once the runs on them have ended."""
        return fitting.has_gpus_for(request, self.machine)

    def _slots(self) -> list[GpuSlot]:
        """Returns each GPU with its status, and with the number and booked memory of this sweep's runs on it."""
        booked: dict[Gpu, list[float]] = {gpu: [] for gpu in self.gpus}
        for assignment in self.assignments:
            for gpu in assignment.gpus:
                booked[gpu].append(assignment.booked)
        return [
            GpuSlot(gpu, self._status_of(gpu), len(sizes), sum(sizes), self.held_by_caller.get(gpu.uuid, 0))
            for gpu, sizes in booked.items()
        ]

    def _status_of(self, gpu: Gpu) -> GpuStatus:
        status = self.statuses[gpu.uuid]
        health = self._health[gpu.uuid]
        if health.is_retired or (health.checked_by and status.state == "ready"):
            return structs.replace(status, state="faulty" if health.is_retired else "suspect")
        return status


class NodePool:
    """All of a sweep's nodes, and the health of their GPUs."""

    def __init__(self, sweep: Sweep) -> None:
        self.by_id: dict[int, NodeState] = {}
        self.gpus_promised: int | None = None  # GPUs on each node, if nodes are requested only once there is work
        # Each GPU's health, by its UUID and not by node, since the same GPU can come back in a new Slurm job.
        self.health: dict[str, GpuHealth] = defaultdict(GpuHealth)
        self.suspects: set[str] = set()  # the UUIDs of the GPUs on which runs keep failing
        # The ids of failed runs that were repeated on another GPU to test a suspect GPU; each is repeated only once.
        self.checked_runs: set[str] = set()
        self.transfers: dict[str, FolderLocation] = {}  # where waiting runs' folders were sent, by run id
        self._sweep = sweep

    @property
    def usable(self) -> list[NodeState]:
        """Returns the nodes that still take new runs."""
        return [node for node in self.by_id.values() if not node.leaving]

    def is_receiving(self, node: NodeState) -> bool:
        """Returns whether a waiting run's folders are on their way to this node."""
        return FolderLocation(node.id, has_arrived=False) in self.transfers.values()

    def remove(self, node: NodeState) -> None:
        """Forgets a node that is gone, and the folders that were sent to it."""
        del self.by_id[node.id]
        self.transfers = {id: transfer for id, transfer in self.transfers.items() if transfer.node != node.id}

    def clear_caches(self) -> None:
        for node in self.by_id.values():
            node.clear_cache()

    def why_stranded(self) -> str:
        """Returns the error text for waiting runs that no remaining GPU can take."""
        found = ((node, why) for node in self.usable for why in fitting.why_out_of_use(node.machine))
        reasons = [f"{node.name}'s {why}" if node.is_remote else why for node, why in found]
        return f"no GPU is left for the waiting runs: {', '.join(reasons[:8]) or 'theirs are gone'}. Check `nvidia-smi`"

    def gpu_sizes(self, request: ResourceRequest) -> list[int]:
        """Returns the GPU memory sizes that a run with this request could get on any node."""
        return sorted({size for node in self.usable for size in fitting.gpu_sizes(request, node.machine)})

    def requests_for(self, experiments: Iterable[Experiment]) -> feasibility.Requests:
        """Returns each experiment's resource request. Raises an error if no node can meet one."""
        nodes = [node.ready for node in self.usable]
        return feasibility.checked_requests(self._sweep, experiments, nodes, self.gpus_promised)
