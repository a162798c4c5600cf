"""The node's connection to one process tree: a keeper, its worker, and whatever that starts."""

import contextlib
import fcntl
import gc
import multiprocessing
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

import msgspec

from isorun import boot
from isorun.node.process import reports
from isorun.node.streams import MessageReader, read_ready
from isorun.worker import keeper, procs, queue

_QUEUE_BYTES = 1 << 20
_decode_report = msgspec.json.Decoder(reports.FromWorker).decode


# Given the far ends of the control socket, the queue and the orders, starts a keeper and returns its pid if known.
StartKeeper = Callable[[socket.socket, int, int], int]


class ProcessTree:
    def __init__(self, start_keeper: StartKeeper, selector: selectors.BaseSelector) -> None:
        self.worker: int | None = None
        self.exit: reports.Exited | None = None
        self.start_error: str | None = None
        self.stragglers: list[str] = []
        self.signalled = False
        self.empty = False
        self.on_keeper: Callable[[int], None] = lambda pid: None
        self.on_metrics: Callable[[list[bytes]], None] = lambda points: None
        self.on_report: Callable[[reports.FromWorker], None] = lambda report: None

        self._selector = selector
        self._messages = queue.Reader()
        self._control, their_control = socket.socketpair()
        self._orders, their_orders = socket.socketpair()
        self._queue, their_queue = multiprocessing.Pipe(duplex=False)
        with their_control, their_orders, their_queue:
            self.keeper = start_keeper(their_control, their_queue.fileno(), their_orders.fileno())
        self._inbox = MessageReader[reports.FromKeeper](self._control.fileno(), reports.FromKeeper)
        os.set_blocking(self._queue.fileno(), False)
        _enlarge(self._queue.fileno())
        selector.register(self._control, selectors.EVENT_READ, self._read_keeper)
        selector.register(self._queue, selectors.EVENT_READ, self._read_worker)

    @property
    def keeper_lost(self) -> bool:
        return self._inbox.closed and not self.empty

    def give(self, job: object) -> None:
        with contextlib.suppress(OSError):  # a worker that died is reported by its keeper
            self._orders.sendall(msgspec.json.encode(job) + b"\n")

    def terminate(self) -> None:
        with contextlib.suppress(OSError):
            self._control.send(b"T")

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        """Takes what the worker wrote before it ended."""
        for _ in range(3):  # a pipe holds one read's worth, and a leftover process could write for ever
            if not self._read_worker():
                break

    def close(self) -> None:
        self._forget(self._control)
        self._forget(self._queue)
        self._orders.close()

    def _read_keeper(self) -> None:
        if self._control.fileno() < 0:  # closed earlier in the same turn
            return
        for report in self._inbox.receive():
            match report:
                case reports.Forked():
                    self.keeper, self.worker = report.keeper, report.worker
                    self.on_keeper(self.keeper)
                case reports.NotStarted():
                    self.start_error = report.error
                case reports.Exited():
                    self.exit = report
                case reports.KeeperSignalled():
                    self.signalled = True
                case reports.Emptied():
                    self.empty, self.stragglers = True, report.stragglers
        if self._inbox.closed:
            self._forget(self._control)

    def _read_worker(self) -> bool:
        if self._queue.closed:
            return False
        data = read_ready(self._queue.fileno(), _QUEUE_BYTES)
        if data is None:
            self._forget(self._queue)
        messages = self._messages.feed(data or b"")
        if points := [body for kind, body in messages if kind == queue.METRICS]:
            self.on_metrics(points)
        for body in (body for kind, body in messages if kind == queue.REPORT):
            with contextlib.suppress(msgspec.DecodeError):
                self.on_report(_decode_report(body))
        return bool(data)

    def _forget(self, stream: "socket.socket | multiprocessing.connection.Connection[object, object]") -> None:
        with contextlib.suppress(KeyError, ValueError, OSError):  # already unregistered
            self._selector.unregister(stream)
        stream.close()


def _enlarge(pipe: int) -> None:
    """So that a burst of metrics does not make the training wait for the node."""
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _QUEUE_BYTES)


def exec_keeper(command: list[str] | None, cwd: str, env: dict[str, str], log: int) -> StartKeeper:
    """The worker will be a newly started program. With no `command`, that is a Python that waits for `give`."""

    def start(control: socket.socket, queue_fd: int, orders_fd: int) -> int:
        fds = [] if command else [queue_fd, orders_fd]
        words = command or [sys.executable, boot.__file__, "isorun.worker.main", *map(str, fds)]
        return os.fork() or _become_keeper(control, words, cwd, env, log, fds)

    return start


def _become_keeper(
    control: socket.socket, command: list[str], cwd: str, env: dict[str, str], log: int, fds: list[int]
) -> NoReturn:
    """Runs in a fork of the node, which is small and starts in a millisecond."""
    try:
        gc.disable()  # collecting the node's files would close descriptors that now mean something else
        os.dup2(log, 1)
        os.dup2(log, 2)
        procs.close_all_but({control.fileno(), *fds})
        keeper.fork_worker(control, fds)
        for fd in fds:
            os.set_inheritable(fd, True)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.chdir(cwd)
        os.execvpe(command[0], command, env)
    except BaseException as error:
        reason = getattr(error, "strerror", None) or error
        where = f" in {cwd}" if getattr(error, "filename", None) == cwd else ""
        problem = f"could not start {command[0]}{where}: {reason}"
        keeper.report(control, "NotStarted", error=problem)
        os.write(2, f"isorun: {problem}\n".encode(errors="replace"))
    finally:
        os._exit(127)
