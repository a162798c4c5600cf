"""Where a sweep's nodes come from. The plainest site is this machine."""

import abc
import contextlib
import selectors
import sys
import time
from collections.abc import Callable
from typing import Any

from isorun.backends.connection import LocalConnection
from isorun.engine.dispatcher import Dispatcher
from isorun.engine.fleet import Fleet
from isorun.engine.nodes import Node
from isorun.engine.watcher import Reporter
from isorun.model.errors import FatalError
from isorun.model.messages import FromNode, NodeGone, NodeReady
from isorun.model.plan import Sweep
from isorun.policy.placement import WaitReason

News = list[tuple[Node, FromNode]]

NO_GPU_LEFT = "no GPU is left for the waiting runs: theirs no longer answer. Check `nvidia-smi`"

_READY_SECONDS = 120


class Site(abc.ABC):
    def __init__(self, sweep: Sweep, reporter: Reporter) -> None:
        self.fleet = Fleet(sweep)
        self._sweep, self._reporter = sweep, reporter
        self._selector = selectors.PollSelector()

    def wake_on(self, fd: int, hear: Callable[[], News] = list) -> None:
        self._selector.register(fd, selectors.EVENT_READ, hear)

    def listen(self, seconds: float) -> News:
        """Returns as soon as there is news. A node's last is `NodeGone`, however it went."""
        return [news for key, _ in self._selector.select(seconds) for news in key.data()]

    @abc.abstractmethod
    def flush(self) -> bool:
        """True once every order is on its way."""

    @abc.abstractmethod
    def is_assembled(self) -> bool:
        """Whether the nodes that need no queueing have reported. Raises if none ever will."""

    @abc.abstractmethod
    def tend(self, work: Dispatcher, *, closing: bool) -> None:
        """Gets and gives back nodes as the work requires. Raises if it can never be done."""

    def concerns_the_sweep(self, number: int) -> bool:
        """Whether a signal that a node got is meant for all of the sweep."""
        return True

    def waits(self) -> list[WaitReason]:
        return []

    @abc.abstractmethod
    def close(self) -> None:
        """Ends whatever still runs."""


class ThisMachine(Site):
    def __init__(self, sweep: Sweep, reporter: Reporter) -> None:
        super().__init__(sweep, reporter)
        self._link = LocalConnection(str(sweep.output))
        self._ready_by = time.monotonic() + _READY_SECONDS
        self.wake_on(self._link.inbox.fd, self._on_report)

    def flush(self) -> bool:
        self._link.outbox.flush()
        return not self._link.outbox.backlog

    def is_assembled(self) -> bool:
        if not self.fleet.nodes and (self._link.inbox.closed or time.monotonic() > self._ready_by):
            raise FatalError("the node process did not come up; a hung driver does that, so check `nvidia-smi`")
        return bool(self.fleet.nodes)

    def tend(self, work: Dispatcher, *, closing: bool) -> None:
        if not closing and work.is_stranded:
            raise FatalError(NO_GPU_LEFT)

    def close(self) -> None:
        self._link.close()

    def _on_report(self) -> News:
        events = self._link.inbox.receive()
        if events and isinstance(ready := events[0], NodeReady):
            node, by_torch = Node(self._link, ready, self._sweep), _held_by_our_torch()
            node.held_by_caller = {uuid: one.caller or by_torch.get(uuid, 0) for uuid, one in ready.statuses.items()}
            self.fleet.nodes.append(node)
        events += [NodeGone()] if self._link.inbox.closed or self._link.inbox.garbled else []
        return [(node, event) for node in self.fleet.nodes for event in events]


def _held_by_our_torch() -> dict[str, int]:
    """For a notebook in a container, whose pid NVML does not know. This starts nothing that was not started."""
    cuda: Any = sys.modules.get("torch.cuda")
    with contextlib.suppress(Exception):
        cards = range(cuda.device_count()) if cuda and cuda.is_initialized() else ()
        return {f"GPU-{cuda.get_device_properties(card).uuid}": cuda.memory_reserved(card) for card in cards}
    return {}
