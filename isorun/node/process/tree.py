"""The node's connection to one process tree: a keeper, its worker, and whatever that starts."""

import contextlib
import gc
import multiprocessing
import os
import selectors
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import msgspec

from isorun import boot
from isorun.node.process import reports
from isorun.node.process.interpreter import Interpreter
from isorun.node.streams import LineReader, MessageReader, MessageWriter
from isorun.worker import keeper, procs, queue

_decode_report = msgspec.json.Decoder(reports.FromWorker).decode


class TreeContext(NamedTuple):
    """What all of a node's process trees share. A tree is one keeper, its worker and their children."""

    selector: selectors.BaseSelector
    # The pipe on which the sweep sends orders to the node. Each keeper watches it too: if it closes, the sweep is gone.
    sweep_pipe: int


class KeeperFds(NamedTuple):
    """The file descriptors by which a keeper and its worker talk to the node."""

    control: int
    sweep_pipe: int
    queue: int
    orders: int


StartKeeper = Callable[[KeeperFds], int]  # returns the keeper's pid, or 0 if that is not known yet


class ProcessTree:
    """The node's handle on one training process: its keeper, its worker and their children."""

    def __init__(self, start_keeper: StartKeeper, context: TreeContext, log: int | None = None) -> None:
        """Opens the channels to a new keeper and its worker, and starts the keeper with `start_keeper`.

        `log` is the descriptor of the run's log file. It is None for a warm worker, which gets its log from `give_log`
        once it has a run.
        """
        self.worker: int | None = None
        self.exit: reports.Exited | None = None
        self.start_error: str | None = None
        self.log_error: str | None = None
        self.stragglers: list[str] = []
        self.signalled = False
        self.empty = False
        self.on_keeper: Callable[[int], None] = lambda pid: None
        # Cancels the start, if the tree is ended before it has a keeper.
        self.give_up_start: Callable[[], None] = lambda: None
        self.on_report: Callable[[reports.FromWorker], None] = lambda report: None

        self._selector = selector = context.selector
        self._control, their_control = socket.socketpair()
        self._orders, their_orders = socket.socketpair()
        self._queue, their_queue = multiprocessing.Pipe(duplex=False)
        if log is not None:
            # Send the log before the keeper starts, since a short command can end at once.
            self.give_log(log)
        with their_control, their_orders, their_queue:
            fds = KeeperFds(their_control.fileno(), context.sweep_pipe, their_queue.fileno(), their_orders.fileno())
            self.keeper = start_keeper(fds)
        self.outbox, self._reports = MessageWriter(self._orders.fileno()), LineReader(self._queue.fileno())
        self._inbox = MessageReader[reports.FromKeeper](self._control.fileno(), reports.FromKeeper)
        os.set_blocking(self._queue.fileno(), False)
        selector.register(self._control, selectors.EVENT_READ, self._read_keeper)
        selector.register(self._queue, selectors.EVENT_READ, self._read_worker)

    @property
    def keeper_lost(self) -> bool:
        """Returns whether the keeper has died while the training's processes may still be alive."""
        return self._inbox.closed and not self.empty

    def give_log(self, log: int) -> None:
        """Sends the keeper the open log file, into which it copies what the training prints."""
        with contextlib.suppress(ConnectionError):  # a dead keeper is noticed when its socket is read
            socket.send_fds(self._control, [keeper.HERE_IS_THE_LOG], [log])

    def terminate(self) -> None:
        """Asks the keeper to send SIGTERM to the training."""
        with contextlib.suppress(OSError):
            self._control.send(keeper.TERMINATE)
        if not self.keeper:
            self.give_up_start()

    def kill(self) -> None:
        """Has the keeper kill the training and all that it started, by closing the control socket."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            if self.keeper:
                os.kill(self.keeper, signal.SIGCONT)  # a suspended keeper could not kill its processes
            else:
                self.give_up_start()

    def drain(self) -> None:
        """Handles the messages that the worker sent before it ended, and that are still unread."""
        # Read at most three times, which empties the pipe. Reading to its end could take for ever if a leftover process
        # keeps writing.
        for _ in range(3):
            if not self._read_worker():
                break

    def close(self) -> None:
        self._close_stream(self._control)
        self._close_stream(self._queue)
        self._orders.close()

    def _read_keeper(self) -> None:
        if self._control.fileno() < 0:  # the socket was closed earlier in this turn of the loop
            return
        for report in self._inbox.receive():
            match report:
                case reports.Forked():
                    self.keeper = report.keeper
                    self.worker = report.worker
                    self.on_keeper(self.keeper)
                case reports.NotStarted():
                    self.start_error = report.error
                case reports.LogNotSaved():
                    self.log_error = report.error
                case reports.Exited():
                    self.exit = report
                case reports.KeeperSignalled():
                    self.signalled |= self.exit is None  # ignore a signal that came after the worker had exited
                case reports.Emptied():
                    self.empty = True
                    self.stragglers = report.stragglers
        if self._inbox.closed:
            self._close_stream(self._control)

    def _read_worker(self) -> bool:
        """Handles the worker's new messages. Returns whether there were any."""
        if self._queue.closed:
            return False
        lines = self._reports.lines()
        if self._reports.closed:
            self._close_stream(self._queue)
        for body in filter(None, map(queue.body_of, lines)):
            with contextlib.suppress(msgspec.DecodeError):
                self.on_report(_decode_report(body))
        return bool(lines)

    def _close_stream(self, stream: "socket.socket | multiprocessing.connection.Connection[object, object]") -> None:
        with contextlib.suppress(KeyError, ValueError, OSError):  # already unregistered
            self._selector.unregister(stream)
        stream.close()


def exec_keeper(command: list[str] | None, python: Interpreter, cwd: str, env: dict[str, str], log: int) -> StartKeeper:
    """Returns a function that starts a keeper with a fresh worker.

    With no `command`, the worker is a Python that waits for orders. The keeper's own errors go to `log`.
    """
    return lambda fds: os.fork() or _become_keeper(fds, command, python, cwd, env, log)


def _become_keeper(
    fds: KeeperFds, command: list[str] | None, python: Interpreter, cwd: str, env: dict[str, str], log: int
) -> NoReturn:
    """Turns a fork of the node into a keeper. The node is small, so this takes only a millisecond."""
    worker_fds = [] if command else [fds.queue, fds.orders]
    command = command or [python.path, boot.__file__, "isorun.worker.main", *map(str, worker_fds)]
    control = socket.socket(fileno=fds.control)
    try:
        # Turn off garbage collection. Collecting a file object inherited from the node would close its descriptor,
        # whose number this process may have reused.
        gc.disable()
        os.dup2(log, 1)
        os.dup2(log, 2)
        procs.close_all_but({fds.control, fds.sweep_pipe, *worker_fds})
        output = keeper.fork_worker(control, fds.sweep_pipe, worker_fds)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for fd in worker_fds:
            os.set_inheritable(fd, True)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.chdir(cwd)
        words = [*python.activation, *command]
        os.execvpe(words[0], words, env)
    except BaseException as error:
        reason = getattr(error, "strerror", None) or error
        where = f" in {cwd}" if getattr(error, "filename", None) == cwd else ""
        problem = f"could not start {command[0]}{where}: {reason}"
        keeper.report(control, "NotStarted", error=problem)
        os.write(2, f"isorun: {problem}\n".encode(errors="replace"))
    finally:
        os._exit(127)
