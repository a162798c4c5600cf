"""The two kinds of process that import a run's libraries before the run starts.

A standby worker becomes one run itself. A fork server stays, and forks a new worker for each run.
"""

import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Callable

from msgspec import Struct

from isorun import boot
from isorun.model.messages import PreloadSpec
from isorun.node.process import reports
from isorun.node.process.interpreter import Interpreter
from isorun.node.process.tree import KeeperFds, ProcessTree, TreeContext, exec_keeper


class WorkerKey(Struct, frozen=True):
    """The settings that cannot change once a warm worker's Python has started.

    A run can use a warm worker only if it needs exactly these settings.
    """

    preload_spec: PreloadSpec
    python: Interpreter
    folder: str
    env: frozenset[tuple[str, str]]


class StandbyWorker:
    """A Python process that imports libraries ahead of time, and then becomes one run."""

    def __init__(self, key: WorkerKey, context: TreeContext) -> None:
        self.leading: list[str] = []
        self.loaded: list[str] = []
        self.problem: reports.Declined | None = None
        with open(os.devnull, "wb") as output:
            self.tree = ProcessTree(exec_keeper(None, key.python, key.folder, dict(key.env), output.fileno()), context)
        self.pid = self.tree.keeper
        self.tree.on_report = self._on_report

    @property
    def worker(self) -> int | None:
        """Returns the pid of the worker process, once that is known."""
        return self.tree.worker

    def is_alive(self) -> bool:
        return not (self.tree.exit or self.tree.keeper_lost or self.tree.signalled)

    def load(self, leading: list[str], modules: list[str]) -> None:
        """Asks the worker to import these modules while it waits for its run."""
        self.tree.outbox.send({"preload": {"leading": leading, "modules": modules}})

    def close(self) -> None:
        self.tree.close()

    def _on_report(self, report: reports.FromWorker) -> None:
        if isinstance(report, reports.Declined):
            self.problem = report


class ForkServer:
    """A Python process that imports libraries once, and forks a new worker for each run."""

    def __init__(self, key: WorkerKey, context: TreeContext, on_keeper: Callable[[int], None]) -> None:
        self._context = context
        self._on_keeper = on_keeper
        self._spare: ProcessTree | None = None
        self.has_forked = False
        self.leading: list[str] = []
        self.loaded: list[str] = []
        self.problem: reports.Declined | None = None
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        with theirs:
            command = [
                *key.python.activation,
                key.python.path,
                boot.__file__,
                "isorun.worker.fork_server",
                str(theirs.fileno()),
                str(os.getpid()),
            ]
            # Give the server a pipe for its output, as a run has. Python remembers whether stdout is seekable, and
            # forked workers inherit that answer.
            self._process = subprocess.Popen(
                command,
                cwd=key.folder,
                env=dict(key.env),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self.worker = self._process.pid

    def is_alive(self) -> bool:
        try:
            # A read that does not block means that the server is exiting or gone. If it left requests unread, the first
            # read raises ConnectionResetError, and a second is needed to get its last message.
            with contextlib.suppress(ConnectionResetError):
                self._receive()
                return False
            self._receive()
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def load(self, leading: list[str], modules: list[str]) -> None:
        """Asks the server to import these modules before its next fork."""
        with contextlib.suppress(OSError):
            self._requests.send(json.dumps({"leading": leading, "modules": modules}).encode())
        self._end_spare_worker()

    def fork(self) -> ProcessTree:
        """Returns a newly forked worker for one run.

        Forking a process that has imported torch is slow, so it also requests a spare worker for the next call.
        """
        tree = self._spare or self._new_tree()
        self._spare = self._new_tree()
        self.has_forked = True
        return tree

    def _receive(self) -> None:
        """Reads the message in which an exiting fork server says why it gave up, and stores it in `problem`.

        Raises `BlockingIOError` if the server is still running and has sent nothing.
        """
        if last_words := self._requests.recv(1 << 20):
            self.problem = reports.Declined(**json.loads(last_words))

    def _new_tree(self) -> ProcessTree:
        """Asks the server to fork a keeper and its worker, and returns the node's handle on them."""
        tree = ProcessTree(self._fork_keeper, self._context)
        tree.on_keeper = self._on_keeper
        tree.give_up_start = self._process.kill
        return tree

    def _end_spare_worker(self) -> None:
        """Ends the worker that was forked in advance, if there is one."""
        if self._spare:
            self._spare.close()
        self._spare = None

    def _fork_keeper(self, fds: KeeperFds) -> int:
        """Asks the fork server to fork a keeper. Returns 0, since the keeper reports its pid later.

        If the request is lost, the keeper's socket closes. The node takes that as a failed warm start, and starts the
        run cold.
        """
        with contextlib.suppress(OSError):
            socket.send_fds(self._requests, [b"fork"], fds)
        return 0

    def close(self) -> None:
        self._end_spare_worker()
        self._requests.close()
        if self._process.stdout:
            self._process.stdout.close()
        self._process.kill()  # safe even if the pid was reused: Popen first checks that the process is still our child
