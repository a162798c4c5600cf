"""Starts a node's process, and holds the pipes through which the sweep talks to it."""

import subprocess
import sys
from collections.abc import Mapping

from isorun import boot
from isorun.model.messages import FromNode, ToNode
from isorun.model.plan import Sweep
from isorun.node.streams import MarkedMessageReader, MessageWriter


def node_command(sweep: Sweep) -> list[str]:
    """Returns the command line that starts a node's process."""
    gpus = "all" if sweep.slurm and not sweep.slurm.gres else "granted"
    return [sys.executable, boot.__file__, "isorun.backends.node_main", gpus]


class NodeConnection:
    """The pipes to a node's process.

    The process has its own Unix session, so a signal to the sweep's process group misses it. It can thus clean up the
    runs after the sweep is killed.
    """

    def __init__(self, command: list[str], env: Mapping[str, str], stderr: int | None = None) -> None:
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=env, start_new_session=True
        )
        assert self.process.stdin and self.process.stdout
        self._orders, self._events = self.process.stdin, self.process.stdout
        self.inbox = MarkedMessageReader[FromNode](self._events.fileno(), FromNode)
        self.outbox = MessageWriter(self._orders.fileno())

    def send(self, order: ToNode) -> None:
        if not self._orders.closed:
            self.outbox.send(order)

    def hang_up(self) -> None:
        """Closes the stream of orders. The node then kills whatever still runs, and exits."""
        self.outbox.backlog.clear()
        self._orders.close()

    def stop_listening(self) -> None:
        """Closes the pipe on which the node's messages arrive."""
        self._events.close()
