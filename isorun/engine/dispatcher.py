"""Hands waiting runs their GPUs, and keeps count of what is running. Subclasses say what starts and what follows."""

import abc
import itertools
from collections import Counter

from msgspec import structs

from isorun.engine.fleet import Fleet
from isorun.engine.nodes import Live, Node, Outlook
from isorun.engine.orders import Orders
from isorun.engine.watcher import Reporter
from isorun.model.messages import (
    MAX_STANDBYS,
    AttemptEnded,
    ExpectRuns,
    Gpu,
    Progress,
    StartAttempt,
    ToNode,
    UpcomingRun,
)
from isorun.model.outcome import Verdict
from isorun.model.plan import Run, Sweep
from isorun.policy import multi_node
from isorun.policy.placement import Placement, ResourceRequest, WaitReason
from isorun.policy.run_queue import RunQueue
from isorun.policy.verdict import judge

Addressed = tuple[Node, ToNode]


class Dispatcher(abc.ABC):
    def __init__(self, sweep: Sweep, runs: list[Run], fleet: Fleet, reporter: Reporter) -> None:
        self.runs = runs
        self.live: dict[str, Live] = {}
        self.lanes = RunQueue()
        self.ended: Counter[str] = Counter()
        self.total = len(runs)
        self.busy_seconds = 0.0
        self._sweep, self._fleet, self._reporter = sweep, fleet, reporter
        self._orders = Orders(sweep, fleet)

    @abc.abstractmethod
    def _demand(self, position: int) -> ResourceRequest:
        """What a waiting run needs now. That can change while it waits."""

    @abc.abstractmethod
    def _launch(self, position: int, node: Node, gpus: list[Gpu], request: ResourceRequest) -> Live | None:
        """None if the run has to wait for something else than a GPU."""

    @abc.abstractmethod
    def _next_order(self, position: int, node: Node, gpus: list[Gpu]) -> StartAttempt:
        """What `_launch` would most likely start. This changes nothing."""

    @abc.abstractmethod
    def _conclude(self, live: Live, ended: AttemptEnded, verdict: Verdict) -> None: ...

    def dispatch(self) -> list[Addressed]:
        """Journals each run that can start now. The caller commits, and only then sends the orders."""
        orders: list[Addressed] = []
        while start := _first_leased(outlooks := self._outlooks()):
            node, offer = start
            if live := self._launch(self.lanes.take(offer.request), node, offer.gpus, offer.request):
                self.live[live.order.key] = live
                node.add(live)
                orders.append((node, live.order))
        for node in dict.fromkeys(node for node, _ in orders):
            if (upcoming := self._upcoming(node)) != node.expected:
                node.expected = upcoming
                orders.append((node, ExpectRuns(upcoming)))
        # A node's answer brings us back here.
        return orders + [
            (node, lease) for node, one in outlooks.items() if (lease := node.leases.ask_for(one.to_lease))
        ]

    def waits(self) -> list[WaitReason]:
        found: dict[str, WaitReason] = {}
        for node, outlook in self._outlooks().items():
            for wait in node.waits(outlook):
                if node.is_distant and not wait.routine:
                    wait = structs.replace(wait, kind=f"{node.name} {wait.kind}", text=f"{node.name}: {wait.text}")
                found[wait.kind] = wait
        return list(found.values())

    @property
    def is_stranded(self) -> bool:
        """Runs wait, none is running, and no node could ever start one."""
        return bool(self.lanes) and not self.live and not any(map(self.has_use_for, self._fleet.nodes))

    def has_use_for(self, node: Node) -> bool:
        return bool(node.live) or any(map(node.could_run, self.lanes.demands()))

    def next_in_line(self) -> list[Run]:
        return [self.runs[self.lanes.head(request)] for request in self.lanes.demands()]

    def load(self) -> Counter[ResourceRequest]:
        """Every run that is running or has yet to."""
        return Counter(self.lanes.counts()) + Counter(live.request for live in self.live.values())

    def note_progress(self, progress: Progress) -> None:
        self.live[progress.key].node.note_progress(progress)

    def note_end(self, ended: AttemptEnded) -> None:
        live = self.forget(ended.key)
        self.busy_seconds += ended.at - live.started
        verdict = judge(ended, live.order.limits, must_return=live.run.experiment.program.kind == "function")
        self._conclude(live, ended, verdict)

    def note_signal_to_all(self, node: Node, at: float) -> None:  # noqa: B027
        """The node was signalled at this time, and so, probably, was every run on it."""

    def abandon(self, key: str) -> None:
        """For what its node never started, or will never report."""
        self.forget(key)

    def forget(self, key: str) -> Live:
        live = self.live.pop(key)
        live.node.remove(live)
        return live

    def _outlooks(self) -> dict[Node, Outlook]:
        if not (nodes := self._fleet.nodes):
            return {}
        waiting = self._current_demands()
        waiting_elsewhere = multi_node.waiting_elsewhere(
            self.lanes.counts(), nodes, lambda request, node: node.runs_ahead(request)
        )
        return {node: node.outlook(waiting, waiting_elsewhere.get(node, frozenset())) for node in nodes}

    def _upcoming(self, node: Node) -> list[UpcomingRun]:
        """For each attempt, the run that would take its place."""
        queues = {request: self.lanes.first(request, MAX_STANDBYS) for request in self.lanes.demands()}
        orders = []
        for live in itertools.islice(node.live.values(), MAX_STANDBYS):
            cards = live.gpus
            heirs = [
                queue
                for one, queue in queues.items()
                if queue and one.gpus == len(cards) and all(map(one.allows, cards))
            ]
            if live.order.probe_steps:
                orders.append(live.order)
            elif heirs and self.runs[position := min(heirs).pop(0)].experiment.program.kind != "command":
                orders.append(self._next_order(position, node, cards))
        return [UpcomingRun(order.launch, order.preload_spec) for order in orders if order.preload_spec]

    def _enqueue(self, position: int) -> None:
        self.lanes.add(self._demand(position), position)

    def _current_demands(self) -> list[ResourceRequest]:
        """Moves each lane's head to the lane where it belongs by now."""
        while stale := [one for one in self.lanes.demands() if self._demand(self.lanes.head(one)) != one]:
            for position in [self.lanes.take(request) for request in stale]:
                self._enqueue(position)
        return self.lanes.demands()


def _first_leased(outlooks: dict[Node, Outlook]) -> tuple[Node, Placement] | None:
    """A node that is slow to lease its idle GPU must not keep the others from sharing theirs."""
    offers = {node: one.offer for node, one in outlooks.items() if one.offer}
    leased = {node for node, offer in offers.items() if node.leases.cover(offer.gpus)}
    best = multi_node.best_offers(
        {node: one for node, one in offers.items() if node in leased or not node.leases.is_overdue}
    )
    return next(((node, offers[node]) for node in best if node in leased), None)
