"""A process on the sweep's machine that carries a remote node's messages."""

import contextlib
import os
import subprocess
from collections import deque
from collections.abc import Mapping

from isorun.backends.connection import NodeConnection
from isorun.node.streams import LineReader


class RemoteConnection(NodeConnection):
    """The process that leads to a remote node, such as srun, with what it has printed to stderr."""

    def __init__(self, command: list[str], env: Mapping[str, str]) -> None:
        super().__init__(command, env, stderr=subprocess.PIPE)
        assert self.process.stderr
        self._stderr = self.process.stderr
        self.errors = LineReader(self._stderr.fileno())
        os.set_blocking(self.errors.fd, False)
        # The id of the Slurm job, which srun prints only if the job has to wait in the queue. It is "ssh" for the host
        # `local`.
        self.queued_as: str | None = None
        self.is_queued = False
        self.task_has_ended = False  # the node's process is known to be dead
        self.end_reason: str | None = None  # why the job ended, in the cluster's words, such as "was preempted"
        self.last_lines: deque[str] = deque(maxlen=20)

    @property
    def has_exited(self) -> bool:
        return self.inbox.closed and self.errors.closed

    @property
    def was_killed(self) -> bool:
        """Returns whether the node's process was killed by SIGKILL, as when its machine runs out of memory.

        A kill because its job was ending, as at the time limit, does not count.
        """
        return False

    @property
    def exit_reason(self) -> str:
        """Returns why the connection ended, taken from the last lines on its stderr."""
        if ours := [line.removeprefix("isorun: ") for line in self.last_lines if line.startswith("isorun: ")]:
            return ours[-1]
        return "; ".join(self._informative_stderr_lines()[-2:]) or "no reason given"

    def read_errors(self) -> list[str]:
        """Returns the new lines that the connection's process and its children have written to stderr."""
        lines = [text for line in self.errors.lines() if (text := line.decode(errors="replace").strip())]
        self.last_lines += lines
        return lines

    def withdraw(self) -> None:
        """Closes the stream of orders, and sends SIGTERM to the local process that leads to the node."""
        self.hang_up()
        self.process.terminate()

    def release(self) -> None:
        """Ends the connection when the sweep is over. By default this is the same as `withdraw`."""
        self.withdraw()

    def close(self) -> None:
        self.release()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1 if self.has_exited else 0)
        self.stop_listening()
        self._stderr.close()

    def _informative_stderr_lines(self) -> list[str]:
        """Returns the last lines of stderr that could explain why the process ended."""
        return list(self.last_lines)
