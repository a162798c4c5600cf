"""This machine, as a sweep's only node."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

from isorun.backends.backend import Backend
from isorun.backends.connection import NodeConnection, node_command
from isorun.model.errors import FatalError
from isorun.model.messages import FromNode, NodeFault, NodeReady, NodeSignalled, ToNode
from isorun.model.plan import Sweep
from isorun.node.process.environment import SWEEP_MARK
from isorun.node.process.orphans import kill_marked
from isorun.scheduler.events import Event, Failed, NodeJoined, NodeLost, NodeReported, SignalReceived
from isorun.scheduler.sweep_state import SweepState

_NODE = 0
_READY_SECONDS = 120
_EXIT_SECONDS = 5
_KEEPER_SECONDS = 2


class LocalBackend(Backend):
    """Runs one node, as a child process on this machine."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__()
        self._output = str(sweep.output)
        self._connection = NodeConnection(node_command(sweep), os.environ | {SWEEP_MARK: self._output})
        self._ready_by = time.monotonic() + _READY_SECONDS
        self._has_joined = self._is_lost = False
        self.wake_on(self._connection.inbox.fd, self._read)

    def is_ready(self) -> bool:
        """Returns whether the node has started. Raises FatalError if it has died or takes too long."""
        if not self._has_joined and (self._is_lost or time.monotonic() > self._ready_by):
            raise FatalError("the node process did not come up; a hung driver does that, so check `nvidia-smi`")
        return self._has_joined

    def send(self, node: int, order: ToNode) -> None:
        self._connection.send(order)

    def adjust_to_work(self, state: SweepState) -> None:
        """Raises FatalError if the waiting runs can never start, since no node can be added here."""
        if not state.shutdown.has_begun and state.is_stranded:
            raise FatalError(state.nodes.why_stranded())

    def close(self) -> None:
        self._connection.hang_up()
        self._connection.stop_listening()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._connection.process.wait(_EXIT_SECONDS)
        if self._connection.process.returncode != 0:
            kill_marked(self._output)

    def _connections(self) -> Iterable[NodeConnection]:
        return [self._connection]

    def _read(self) -> None:
        """Turns the node's messages into events. If the node has died, kills what is left of its runs."""
        inbox = self._connection.inbox
        self._events += map(self._as_event, inbox.receive())
        if inbox.closed or inbox.garbled:
            self._is_lost = True
            self._selector.unregister(inbox.fd)
            self._connection.hang_up()
            kill_marked(self._output, wait=_KEEPER_SECONDS)  # so that no run logs more after its ending is recorded
            if self._has_joined:
                self._events += [
                    Failed(FatalError("the node process was killed, which ends its runs")),
                    NodeLost(_NODE),
                ]

    def _as_event(self, message: FromNode) -> Event:
        """Turns a message from the node into an event for the scheduler."""
        match message:
            case NodeReady():
                self._has_joined = True
                by_torch = _held_by_our_torch()
                held = {uuid: status.caller or by_torch.get(uuid, 0) for uuid, status in message.statuses.items()}
                return NodeJoined(_NODE, message, held_by_caller=held)
            case NodeSignalled():
                return SignalReceived(message.number, by_node=True)
            case NodeFault():
                return Failed(FatalError(message.error))
        return NodeReported(_NODE, message)


def _held_by_our_torch() -> dict[str, int]:
    """Returns the bytes that torch has reserved in this process, by GPU UUID, without starting CUDA.

    A notebook that starts a sweep can hold GPU memory itself. In a container, NVML lists the notebook under another
    pid, so only torch can say how much it holds.
    """
    cuda: Any = sys.modules.get("torch.cuda")
    with contextlib.suppress(Exception):
        devices = range(cuda.device_count()) if cuda and cuda.is_initialized() else ()
        return {f"GPU-{cuda.get_device_properties(device).uuid}": cuda.memory_reserved(device) for device in devices}
    return {}
