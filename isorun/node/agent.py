"""The node's process: takes orders on stdin, sends events on stdout, and ends its runs when the sweep is gone."""

import math
import os
import selectors
import signal
import time

from isorun.backends.slurm import commands as slurm
from isorun.model.messages import (
    AttemptEnded,
    ExpectRuns,
    FromNode,
    GpuStatuses,
    Heartbeat,
    LeaseGpus,
    NodeFault,
    NodeGone,
    NodeReady,
    NodeSignalled,
    Progress,
    StartAttempt,
    StopAttempt,
    ToNode,
)
from isorun.node.attempt import AttemptSupervisor
from isorun.node.endings import HeldEndings
from isorun.node.gpu.tracker import NodeGpus
from isorun.node.heartbeat import HeartbeatWatchdog
from isorun.node.memory import host
from isorun.node.process.orphans import OrphanReaper
from isorun.node.process.ports import PortAllocator
from isorun.node.process.ranks import NodeResources
from isorun.node.process.warm_pool import WarmPool
from isorun.node.streams import MARK, MessageReader, MessageWriter
from isorun.worker.keeper import STOP_SIGNALS

_STATUS_SECONDS = 1.0
_LAST_WAIT_SECONDS = 3.0
_BACKLOG_POLL = 0.01
_NO_ADOPTION = "this system cannot adopt orphans, so clean-up relies on process groups and may miss a daemon"


def main(timeout: str = "inf", job: str = "shared") -> None:
    """A distant node has a `timeout`, and may have a Slurm job of its own."""
    orders, events = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # nothing that a library prints may be taken for an event
    NodeAgent(orders, events, float(timeout), slurm.seconds_left() if job == "own" else math.inf).serve()


class NodeAgent:
    def __init__(self, orders: int, events: int, timeout: float, seconds_left: float) -> None:
        self._ends_at = time.monotonic() + seconds_left
        self._inbox = MessageReader[ToNode](orders, ToNode)
        self._outbox = MessageWriter(events, MARK)
        self._leaving = False
        self._orphans = OrphanReaper()
        self._attempts: dict[str, AttemptSupervisor] = {}
        self._endings = HeldEndings(in_slurm=slurm.is_in_job())
        self._next_status = 0.0
        self._selector = selectors.DefaultSelector()
        self._selector.register(orders, selectors.EVENT_READ, self._take_orders)
        self._signals, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is inherited as ignored, exit codes are lost
        self._selector.register(self._signals, selectors.EVENT_READ, self._take_signal)
        self._gpus = NodeGpus()
        self._lease = LeaseGpus(0, [])
        self._pool = WarmPool(self._gpus, self._orphans, self._selector, self._emit)
        self._resources = NodeResources(self._gpus, self._orphans, self._pool, PortAllocator(), self._selector)
        self._watchdog = HeartbeatWatchdog(timeout)

    def serve(self) -> None:
        gpus = self._gpus
        self._emit(
            NodeReady(
                node=slurm.node_name(),
                gpus=[tracker.gpu for tracker in gpus.by_uuid.values()],
                statuses=gpus.statuses(),
                host_total=host.total_memory(),
                cores=host.cores(),
                driver_fault=gpus.driver_fault,
                why_no_gpu=gpus.why_none,
                warnings=gpus.warnings + ([] if self._orphans.can_adopt else [_NO_ADOPTION]),
                seconds_left=self._ends_at - time.monotonic() if self._ends_at < math.inf else None,
            )
        )
        while self._attempts or not self._leaving:
            self._turn()
        self._orphans.await_all(_LAST_WAIT_SECONDS)
        self._outbox.send(NodeGone())

    def _turn(self) -> None:
        wake_at = min(self._next_status, self._pool.wake_at, *(one.wake_at for one in self._attempts.values()))
        wake_at = wake_at if self._leaving else min(wake_at, self._watchdog.wake_at, self._endings.wake_at)
        wait = max(0, wake_at - time.monotonic())
        for key, _ in self._selector.select(min(wait, _BACKLOG_POLL) if self._outbox.backlog else wait):
            try:
                key.data()
            except OSError as error:
                self._emit(NodeFault(f"a run's metrics cannot be written: {error.strerror}"))
        if not self._leaving and (self._inbox.closed or self._watchdog.has_expired):
            self._leave()
        elif beat := self._watchdog.beat_if_due():
            self._emit(beat)
        now = time.monotonic()
        for name, attempt in list(self._attempts.items()):
            if attempt.advance(now):
                del self._attempts[name]
        if due := self._endings.take_due(now):
            self._report_held(due)
        self._pool.advance(now, keep_fork_servers=bool(self._attempts or self._endings))
        if now >= self._next_status:
            self._next_status = now + _STATUS_SECONDS
            self._renew_leases(tell=not self._outbox.backlog)
        self._orphans.reap()
        self._outbox.flush()

    def _renew_leases(self, *, tell: bool) -> None:
        self._gpus.leases.hold(self._lease.gpus)
        for tracker in self._gpus.by_uuid.values():
            if not tracker.claimed:
                tracker.refresh()
        if tell and self._gpus.by_uuid:
            self._send_statuses()

    def _send_statuses(self) -> None:
        self._outbox.send(GpuStatuses(self._gpus.statuses(), self._lease.serial, sorted(self._gpus.leases.held)))

    def _hear_attempt(self, event: FromNode) -> None:
        if not (isinstance(event, AttemptEnded) and self._endings.hold_if_doubtful(event)):
            self._emit(event)

    def _report_held(self, endings: list[AttemptEnded]) -> None:
        for tracker in self._gpus.by_uuid.values():
            tracker.refresh()  # the release check's reading has grown old
        for ended in endings:
            self._emit(ended)

    def _emit(self, event: FromNode) -> None:
        if self._leaving:
            return  # `NodeGone` says it all
        if isinstance(event, Progress) and self._outbox.backlog:
            return  # the sweep is suspended or busy, and a later one will do
        if isinstance(event, AttemptEnded) and self._gpus.by_uuid:
            self._send_statuses()  # the next run is placed by these
        self._outbox.send(event)

    def _take_orders(self) -> None:
        for order in () if self._watchdog.has_expired else self._inbox.receive():
            match order:
                case Heartbeat():
                    self._watchdog.renew(order)
                case StartAttempt():
                    self._start(order)
                case StopAttempt() if order.key in self._attempts:
                    self._attempts[order.key].stop("stop", at_once=order.at_once)
                case ExpectRuns():
                    self._pool.expect(order.upcoming)
                case LeaseGpus():
                    self._lease = order
                    self._renew_leases(tell=True)

    def _leave(self) -> None:
        """Without grace, since the runs may soon be started elsewhere."""
        self._leaving = True
        self._pool.close()
        self._selector.unregister(self._inbox.fd)
        for attempt in self._attempts.values():
            attempt.hurry()

    def _start(self, order: StartAttempt) -> None:
        try:
            self._attempts[order.key] = AttemptSupervisor(order, self._resources, self._hear_attempt)
        except OSError as error:
            self._emit(NodeFault(f"a run could not be started: {error}", order.key))

    def _take_signal(self) -> None:
        self._endings.note_signal()
        self._emit(NodeSignalled(os.read(self._signals, 4096)[0], time.time()))
