"""The base class of the backends, which start a sweep's nodes and carry messages to and from them."""

import abc
import selectors
from collections.abc import Callable, Iterable

from isorun.backends.connection import NodeConnection
from isorun.model.messages import ToNode
from isorun.model.notices import WaitReason
from isorun.scheduler.events import Event
from isorun.scheduler.sweep_state import SweepState

_BACKLOG_POLL = 0.01


class Backend(abc.ABC):
    """Starts the nodes on which runs execute, and carries messages between them and the scheduler."""

    def __init__(self) -> None:
        self._selector = selectors.PollSelector()
        self._events: list[Event] = []

    def wake_on(self, fd: int, read: Callable[[], object] = lambda: None) -> None:
        """Makes `poll` return when this file descriptor is readable, after calling `read` if that is given."""
        self._selector.register(fd, selectors.EVENT_READ, read)

    def poll(self, seconds: float) -> list[Event]:
        """Returns the nodes' events as soon as there are any, or after `seconds`.

        A node's last event is always `NodeLost`.
        """
        for outbox in (connection.outbox for connection in self._connections() if connection.outbox.backlog):
            outbox.flush()
            seconds = min(seconds, _BACKLOG_POLL)
        for key, _ in self._selector.select(0 if self._events else seconds):
            key.data()
        events = self._events
        self._events = []
        return events

    def wait_reasons(self) -> list[WaitReason]:
        """Returns why runs are waiting for a node, as when a Slurm job is still queued."""
        return []

    @abc.abstractmethod
    def is_ready(self) -> bool:
        """Returns whether the sweep can begin. Raises FatalError if it never can.

        Machines that are already ours, such as ssh hosts, must have joined or failed. Jobs in the queue of a cluster
        need not have started.
        """

    @abc.abstractmethod
    def send(self, node: int, order: ToNode) -> None:
        """Queues an order for a node, without blocking."""

    @abc.abstractmethod
    def adjust_to_work(self, state: SweepState) -> None:
        """Requests or releases nodes to match the runs that are left.

        Raises FatalError if no node can ever take the waiting runs.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Ends whatever still runs."""

    @abc.abstractmethod
    def _connections(self) -> Iterable[NodeConnection]:
        """Returns the connection to each of this backend's nodes."""
