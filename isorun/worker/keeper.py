"""The keeper: the parent of one worker, which stays until every process of that training has ended.

Orphans of the training become its children, and it kills only its own children, so it cannot hit another program. Once
it has no children, nothing of the training is left.

On the control socket the node sends it the log, into which it copies the training's output, and can ask it to send
SIGTERM. It sends SIGKILL when that socket closes, which also happens if the node dies. It does the same when the pipe
from the sweep's main process closes, which works even if the node is frozen.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback

from isorun.worker import procs
from isorun.worker.output import OutputCopier
from isorun.worker.signal_pipe import STOP_SIGNALS, SignalPipe

# What the node sends on the control socket. `HERE_IS_THE_LOG` carries the log's file descriptor.
HERE_IS_THE_LOG = b"L"
TERMINATE = b"T"

# After the worker ends, its child processes get this long to end by themselves before they are killed and reported as
# left behind.
_SETTLE_SECONDS = 0.2
# Libraries start these helpers, which end by themselves. Some first free shared memory or save logs, so they
# are killed last.
_CLEANUP_HELPERS = (
    "multiprocessing.resource_tracker",
    "multiprocessing.forkserver",
    "externals.loky.backend",
    "torch_shm_manager",
    "torch/_inductor/compile_worker",
    "/wandb/bin/",
    "wandb-core",
    "wandb-service",
    "-m wandb service",
)
_CLEANUP_SECONDS = 4.0  # torch_shm_manager waits 2 s for new clients first
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "tcsh")
_FILTERS = ("tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "gzip", "tr", "tail", "perl")
_POLL_SECONDS = 0.02
# Under Slurm, wait this long before sending SIGTERM, and send none if Slurm's own arrives. Slurm signals every process
# of a job, and a second SIGTERM would interrupt the checkpoint that the first one started.
_WAIT_FOR_SLURM_SECONDS = 0.2
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def fork_worker(control: socket.socket, sweep_pipe: int, worker_fds: list[int]) -> int:
    """Turns this process into a keeper. Returns only in the worker, its new child, with the pipe for its output."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    procs.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    keeper = os.getpid()
    from_worker, to_keeper = os.pipe()
    # Block these signals until the keeper and the worker have each set their own handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if worker := os.fork():
        try:
            for fd in (*worker_fds, to_keeper):
                os.close(fd)
            _Keeper(control, sweep_pipe, worker, from_worker).keep()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(sweep_pipe)
    os.close(from_worker)
    os.setpgid(0, 0)
    procs.die_with(keeper)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return to_keeper


def report(control: socket.socket, event: str, **facts: object) -> None:
    """Sends the node one message. `event` names a class of node/process/reports.py."""
    with contextlib.suppress(OSError):  # the node may be gone
        control.sendall(json.dumps({"type": event, **facts}).encode() + b"\n")


class _Keeper:
    """The keeper's main loop, which signals the training's processes and waits for them."""

    def __init__(self, control: socket.socket, sweep_pipe: int, worker: int, output: int) -> None:
        self._control = control
        self._sweep_pipe = sweep_pipe
        self._worker = worker
        self._output = output
        self._copier: OutputCopier | None = None  # a warm worker has no log until it is given a run
        self._worker_ended: float | None = None
        self._worker_succeeded = False
        self._killing_since: float | None = None
        self._terminated: set[int] | None = None
        self._terminate_at = math.inf
        self._in_slurm = "SLURM_JOB_ID" in os.environ
        self._stragglers: dict[int, str] = {}
        self._signals = SignalPipe()
        self._signals.listen([*STOP_SIGNALS, signal.SIGCHLD])
        procs.resume_when_orphaned()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def keep(self) -> None:
        """Waits until the worker and all that it started have ended, and tells the node."""
        report(self._control, "Forked", keeper=os.getpid(), worker=self._worker)
        while living := self._reap():
            self._send_due_signals(living)
            self._wait_for_events()
        self._kill_group()
        if not self._copier and select.select([self._control], [], [], 0)[0]:
            # If the worker ended very quickly, the node's message with the log has not been read yet.
            self._take_orders()
        if self._copier:
            self._copier.finish()
        report(self._control, "Emptied", stragglers=list(self._stragglers.values())[:100])

    def _reap(self) -> list[int]:
        """Collects the children that have ended, and returns those that remain."""
        while True:
            for pid, code, usage in procs.reap():
                if pid == self._worker:
                    self._worker_ended = time.monotonic()
                    self._worker_succeeded = code == 0
                    # A forked child inherits its parent's peak RAM figure, so the worker's is real only if it is well
                    # above the keeper's.
                    inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                    peak = usage.ru_maxrss * _MAXRSS_UNIT if usage.ru_maxrss > inherited * 1.25 else None
                    report(self._control, "Exited", code=code, peak_host=peak)
            living = procs.children(os.getpid())
            if self._worker_ended is None:
                return living or [self._worker]
            if living or not _has_children():
                return living

    def _send_due_signals(self, living: list[int]) -> None:
        """Sends SIGTERM or SIGKILL to the processes that are still alive, if the time for that has come."""
        now = time.monotonic()
        if self._terminated is not None and self._killing_since is None:
            if now >= self._terminate_at:
                others = [
                    pid for pid in living if pid == self._worker or not _is_cleanup_helper(procs.command_line(pid))
                ]
                _terminate(os.getpid(), others, self._terminated)
            return
        leftovers = self._worker_ended is not None and now > self._worker_ended + _SETTLE_SECONDS
        if leftovers and self._killing_since is None:
            if self._worker_succeeded and any(map(procs.is_self_launched_rank, living)):
                # Kill nothing yet: the worker was rank 0, and the ranks that it launched are still finishing. The node
                # limits this wait.
                return
            self._killing_since = now
        if self._killing_since is None:
            return
        for pid in living:
            command = procs.command_line(pid)
            if pid != self._worker and _is_cleanup_helper(command):
                if now < self._killing_since + _CLEANUP_SECONDS:
                    continue
            elif leftovers and command:
                self._stragglers[pid] = procs.name(pid)
            procs.send(pid, signal.SIGKILL)

    def _kill_group(self) -> None:
        """Kills the worker's process group, on systems where orphans cannot be adopted."""
        if not procs.adopt_orphans():
            with contextlib.suppress(OSError):
                os.killpg(self._worker, signal.SIGKILL)

    def _wait_for_events(self) -> None:
        """Waits for a signal, a message from the node or the closing of the sweep's pipe, and handles it.

        Once the training is ending, it waits only briefly, so that the caller can send signals on time.
        """
        killing = self._killing_since is not None
        calm = self._worker_ended is None and self._terminated is None and not killing
        poll = select.poll()
        poll.register(self._signals.fd, select.POLLIN)
        if not killing:
            poll.register(self._control, select.POLLIN)
            poll.register(self._sweep_pipe, select.POLLHUP)  # only watch for the pipe closing; its data is for the node
        ready = dict(poll.poll(None if calm else _POLL_SECONDS * 1000))
        heard = set(self._signals.take())
        if heard & set(STOP_SIGNALS):
            report(self._control, "KeeperSignalled")
        if signal.SIGTERM in heard and self._in_slurm:
            self._terminated = set()
            self._terminate_at = math.inf
        if self._sweep_pipe in ready:
            self._killing_since = time.monotonic()
        elif self._control.fileno() in ready:
            self._take_orders()

    def _take_orders(self) -> None:
        """Handles what the node has sent: the log's file descriptor, or a request to send SIGTERM.

        If the control socket has closed, the keeper starts to kill the training.
        """
        try:
            orders, fds, _, _ = socket.recv_fds(self._control, 64, 1)
        except OSError:
            orders, fds = b"", []
        if fds:
            self._copier = OutputCopier(self._output, fds[0], self._report_log_error)
        if not orders:
            self._killing_since = time.monotonic()
        elif TERMINATE in orders and self._terminated is None:
            self._terminated = set()
            self._terminate_at = time.monotonic() + (_WAIT_FOR_SLURM_SECONDS if self._in_slurm else 0)

    def _report_log_error(self, error: OSError) -> None:
        report(self._control, "LogNotSaved", error=error.strerror or str(error))


def _is_cleanup_helper(command: str) -> bool:
    return any(helper in command for helper in _CLEANUP_HELPERS)


def _terminate(parent: int, pids: list[int], done: set[int]) -> None:
    """Sends SIGTERM to these processes and, for each that is a shell, to its children too.

    Other children, such as DataLoader workers, get no signal. Nor does a filter such as `tee` that reads from a pipe.
    `done` collects the pids that have been handled.
    """
    for pid in set(pids) - done:
        done.add(pid)
        program = procs.program(pid)
        if program in _FILTERS and procs.reads_a_pipe(pid):
            continue
        # A shell does not forward signals, and runs its own `trap` only after the current command ends. So signal its
        # children too.
        below = procs.children(pid) if program in _SHELLS else []
        if parent == os.getpid():
            procs.send(pid, signal.SIGTERM)
        elif not procs.send_below(parent, pid, signal.SIGTERM):
            done.discard(pid)  # its shell has just died, so the keeper adopts it and signals it on a later pass
        _terminate(pid, below, done)


def _has_children() -> bool:
    """Returns whether this process has children.

    It asks the kernel, since a listing can miss one that is being adopted.
    """
    if sys.platform != "linux":
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
