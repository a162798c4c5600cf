"""The sweep's end of a node."""

import os
import subprocess
import sys
from collections.abc import Mapping

from isorun import boot
from isorun.model.messages import FromNode, ToNode
from isorun.node.process.environment import SWEEP_MARK
from isorun.node.process.orphans import kill_marked
from isorun.node.streams import MarkedMessageReader, MessageWriter

AGENT = [sys.executable, boot.__file__, "isorun.node.agent"]

_EXIT_SECONDS = 10


class NodeConnection:
    """Its process is in a session of its own, so it outlives whatever kills the sweep, and cleans up."""

    def __init__(self, command: list[str], env: Mapping[str, str], stderr: int | None = None) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=env, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._events = self._process.stdin, self._process.stdout
        self.inbox = MarkedMessageReader[FromNode](self._events.fileno(), FromNode)
        self.outbox = MessageWriter(self._orders.fileno())

    def send(self, order: ToNode) -> None:
        if not self._orders.closed:
            self.outbox.send(order)

    def hang_up(self) -> None:
        """The node then kills whatever still runs, and leaves."""
        self.outbox.backlog.clear()
        self._orders.close()


class LocalConnection(NodeConnection):
    def __init__(self, output: str) -> None:
        super().__init__(AGENT, os.environ | {SWEEP_MARK: output})
        self._output = output

    def close(self) -> None:
        self.hang_up()
        self._events.close()
        try:
            orderly = self._process.wait(_EXIT_SECONDS) == 0
        except subprocess.TimeoutExpired:
            orderly = False
        if not orderly:
            kill_marked(self._output)
