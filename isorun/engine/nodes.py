"""The sweep's picture of one node: its GPUs, what runs on it, and what could start there next."""

import math
import time
from collections.abc import Sequence

from msgspec import Struct, field

from isorun.backends.connection import NodeConnection
from isorun.model.messages import Gpu, GpuStatuses, LeaseGpus, NodeReady, Progress, StartAttempt, UpcomingRun
from isorun.model.plan import Run, Sweep
from isorun.policy import placement
from isorun.policy.placement import GpuSlot, Machine, Placement, ResourceRequest, WaitReason

_LEASE_PATIENCE = 2.0


class Live(Struct):
    """An attempt or a probe that its node has not yet reported as ended."""

    position: int
    run: Run
    order: StartAttempt
    node: "Node"
    gpus: list[Gpu]
    request: ResourceRequest
    started: float = field(default_factory=time.time)
    progress: Progress | None = None
    neighbours: int = 0  # the most that ran beside it at once
    card_neighbours: int = 0
    cancelled: bool = False

    @property
    def booked(self) -> float:
        """On each of its GPUs. A run that is starting holds nothing yet, and one may outgrow its booking."""
        held = self.progress.memory.gpu if self.progress else None
        return max(self.request.booking or math.inf, held or 0)

    @property
    def title(self) -> str:
        return f"{self.run.id[:8]} {self.run.label}"

    @property
    def place(self) -> str:
        cards = f"GPU {','.join(str(gpu.index) for gpu in self.gpus)}" if self.gpus else ""
        return f"{self.node.name} {cards}".rstrip() if self.node.is_distant else cards or "the CPU"


class Outlook(Struct):
    """What placement makes of these waiting runs on one node. It stands until either changes."""

    waiting: Sequence[ResourceRequest]
    waiting_elsewhere: frozenset[ResourceRequest]
    offer: Placement | None
    to_lease: list[str]
    waits: list[WaitReason] | None = None  # worked out when asked for


class Leases:
    """Which GPUs the node is known to hold for us. It holds only those in use, so the rest are free for others."""

    def __init__(self) -> None:
        self._asked = LeaseGpus(0, [])
        self._answer_due = math.inf
        self._granted: set[str] = set()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._answer_due

    def cover(self, gpus: list[Gpu]) -> bool:
        return all(gpu.uuid in self._granted for gpu in gpus)

    def ask_for(self, uuids: list[str]) -> LeaseGpus | None:
        if uuids == self._asked.gpus:
            return None
        self._asked = LeaseGpus(self._asked.serial + 1, uuids)
        self._answer_due = min(self._answer_due, time.monotonic() + _LEASE_PATIENCE)
        self._granted.intersection_update(uuids)
        return self._asked

    def note(self, statuses: GpuStatuses) -> None:
        if statuses.lease_serial == self._asked.serial:  # an older answer may name a GPU that we have given up since
            self._granted, self._answer_due = set(statuses.leased), math.inf


class Node:
    def __init__(self, link: NodeConnection, ready: NodeReady, sweep: Sweep, job: str | None = None) -> None:
        self.link, self.ready, self.name, self.job = link, ready, ready.node, job
        self.is_distant = job is not None
        self.held_by_caller: dict[str, int] = {}
        self.gpus = [gpu for gpu in ready.gpus if gpu.is_among(sweep.devices)]
        self.statuses = ready.statuses
        self.live: dict[str, Live] = {}
        self.leases = Leases()
        self.expected: list[UpcomingRun] = []
        self.leaving: str | None = None  # why it takes no more runs
        self._sweep = sweep
        self._machine: Machine | None = None
        self._outlook: Outlook | None = None
        self._distances: dict[ResourceRequest, float] = {}

    @property
    def machine(self) -> Machine:
        if self._machine is None:
            sweep, running = self._sweep, [live.request for live in self.live.values()]
            self._machine = Machine(
                self._slots(), running, self.ready.host_total, sweep.parallel, sweep.per_gpu, sweep.busy_above
            )
        return self._machine

    def outlook(self, waiting: Sequence[ResourceRequest], waiting_elsewhere: frozenset[ResourceRequest]) -> Outlook:
        if not self._outlook or (self._outlook.waiting, self._outlook.waiting_elsewhere) != (
            waiting,
            waiting_elsewhere,
        ):
            offer = placement.place(waiting, self.machine, waiting_elsewhere)
            staying = [request for request in waiting if request not in waiting_elsewhere]
            wanted = offer.gpus if offer else placement.gpus_being_gathered(staying, self.machine)
            in_use = (slot.gpu for slot in self.machine.slots if slot.runs)
            self._outlook = Outlook(waiting, waiting_elsewhere, offer, sorted({gpu.uuid for gpu in (*wanted, *in_use)}))
        return self._outlook

    def runs_ahead(self, request: ResourceRequest) -> float:
        if request not in self._distances:
            self._distances[request] = placement.runs_ahead(request, self.machine)
        return self._distances[request]

    def waits(self, outlook: Outlook) -> list[WaitReason]:
        if outlook.waits is None:
            blocked = [] if outlook.offer else outlook.waiting  # with an offer, only its lease is on the way
            found = ((request, wait) for request in blocked for wait in placement.explain(request, self.machine))
            outlook.waits = [wait for request, wait in found if wait.broken or self.could_run(request)]
        return outlook.waits

    def could_run(self, request: ResourceRequest) -> bool:
        return placement.has_gpus_for(request, self.machine)

    def add(self, newcomer: Live) -> None:
        self.live[newcomer.order.key] = newcomer
        sharing = [live for live in self.live.values() if any(gpu in newcomer.gpus for gpu in live.gpus)]
        for live in self.live.values():
            live.neighbours = max(live.neighbours, len(self.live) - 1)
        for live in sharing:
            live.card_neighbours = max(live.card_neighbours, len(sharing) - 1)
        self._forget_conclusions()

    def remove(self, live: Live) -> None:
        del self.live[live.order.key]
        self._forget_conclusions()

    def note_progress(self, progress: Progress) -> None:
        live = self.live[progress.key]
        booked, live.progress = live.booked, progress
        if live.booked != booked:
            self._forget_conclusions()

    def update_statuses(self, statuses: GpuStatuses) -> None:
        self.statuses = statuses.by_uuid
        self.leases.note(statuses)
        self._forget_conclusions()

    def _forget_conclusions(self) -> None:
        self._machine, self._outlook, self._distances = None, None, {}

    def _slots(self) -> list[GpuSlot]:
        booked: dict[Gpu, list[float]] = {gpu: [] for gpu in self.gpus}
        for live in self.live.values():
            for gpu in live.gpus:
                booked[gpu].append(live.booked)
        return [
            GpuSlot(gpu, self.statuses[gpu.uuid], len(sizes), sum(sizes), self.held_by_caller.get(gpu.uuid, 0))
            for gpu, sizes in booked.items()
        ]
