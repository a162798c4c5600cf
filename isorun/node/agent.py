"""The node's main loop: starts and stops attempts for the sweep, and reports on them.

If the sweep's process dies or stops answering, the node kills its runs.
"""

import errno
import math
import selectors
import signal
import time

from isorun.model.errors import describe_os_error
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
    ResourcesFreed,
    StartAttempt,
    StopAttempt,
    StopEarly,
    ToNode,
)
from isorun.node.attempt import AttemptSupervisor
from isorun.node.ending import PendingEnding
from isorun.node.files import RunCannotStart
from isorun.node.gpu.tracker import NodeGpus
from isorun.node.heartbeat import HeartbeatWatchdog
from isorun.node.host_info import HostInfo
from isorun.node.memory import host
from isorun.node.metrics.reader_pool import ReaderPool
from isorun.node.process.orphans import OrphanReaper
from isorun.node.process.ports import PortAllocator
from isorun.node.process.ranks import NodeResources
from isorun.node.process.tree import TreeContext
from isorun.node.process.warm_pool import WarmPool
from isorun.node.streams import MARK, MessageReader, MessageWriter
from isorun.worker import procs
from isorun.worker.signal_pipe import SignalPipe, stop_signals_not_ignored

_STATUS_SECONDS = 1.0
_LAST_WAIT_SECONDS = 3.0
_BACKLOG_POLL = 0.01
# How many ended runs may have their logs read while the next runs are already training. More would take CPU from those
# trainings.
_MAX_LATE_READERS = 2
_NO_ADOPTION = "this system cannot adopt orphans, so clean-up relies on process groups and may miss a daemon"


class NodeAgent:
    """The node's main loop, with its attempts, GPUs and helper processes."""

    def __init__(self, orders: int, events: int, host_info: HostInfo, timeout: float, seconds_left: float) -> None:
        self._host = host_info
        self._ends_at = time.monotonic() + seconds_left
        self._inbox = MessageReader[ToNode](orders, ToNode)
        self._outbox = MessageWriter(events, MARK)
        self._is_leaving = self._was_signalled = False
        self._attempts: dict[str, AttemptSupervisor] = {}
        self._endings: dict[str, PendingEnding] = {}
        self._next_status = 0.0
        self._lease = LeaseGpus(0, [])
        self._signals = SignalPipe()
        self._signals.listen(stop_signals_not_ignored())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if SIGCHLD were inherited as ignored, exit codes would be lost
        procs.resume_when_orphaned()
        self._selector = selectors.DefaultSelector()
        self._selector.register(orders, selectors.EVENT_READ, self._take_orders)
        self._selector.register(self._signals.fd, selectors.EVENT_READ, self._take_signals)
        self._orphans, self._gpus, trees = OrphanReaper(), NodeGpus(host_info), TreeContext(self._selector, orders)
        self._pool = WarmPool(self._gpus, self._orphans, trees, self._send_to_sweep)
        self._readers = ReaderPool(self._selector, self._orphans)
        self._resources = NodeResources(self._gpus, self._orphans, self._pool, PortAllocator(), trees)
        self._watchdog = HeartbeatWatchdog(timeout)

    def serve(self) -> None:
        """Runs the node until its sweep hangs up and all attempts have ended."""
        gpus = self._gpus
        self._send_to_sweep(
            NodeReady(
                node=self._host.name,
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
        while self._attempts or self._endings or not self._is_leaving:
            self._wait()
            self._advance(time.monotonic())
        self._readers.close()
        self._orphans.await_all(_LAST_WAIT_SECONDS)
        self._outbox.send(NodeGone())

    def _wait(self) -> None:
        """Sleeps until a message arrives or the next check is due, and handles what has arrived."""
        due = [self._next_status, self._pool.wake_at, math.inf if self._is_leaving else self._watchdog.wake_at]
        due += [
            *(attempt.wake_at for attempt in self._attempts.values()),
            *(ending.wake_at for ending in self._endings.values()),
        ]
        seconds = max(0, min(due) - time.monotonic())
        for key, _ in self._selector.select(min(seconds, _BACKLOG_POLL) if self._outbox.backlog else seconds):
            key.data()

    def _advance(self, now: float) -> None:
        """Does one pass of the node's work: the heartbeat, each attempt and ending, warm workers and GPU leases."""
        if not self._is_leaving and (self._inbox.closed or self._watchdog.has_expired):
            self._shut_down()
        elif beat := self._watchdog.beat_if_due():
            self._send_to_sweep(beat)
        for id, attempt in list(self._attempts.items()):
            if ending := attempt.advance(now):
                self._endings[id] = ending
                del self._attempts[id]
        may_free = sum(ending.is_reading_metrics_late for ending in self._endings.values()) < _MAX_LATE_READERS
        for id, ending in list(self._endings.items()):
            if ending.advance(
                now, node_was_signalled=self._was_signalled, node_is_leaving=self._is_leaving, may_free=may_free
            ):
                del self._endings[id]
        self._pool.advance(now, running=len(self._attempts) + len(self._endings))
        if now >= self._next_status:
            self._next_status = now + _STATUS_SECONDS
            self._renew_leases(is_for_order=False)
        self._orphans.reap()
        self._outbox.flush()

    def _renew_leases(self, *, is_for_order: bool) -> None:
        """Locks the GPUs that the sweep wants, unlocks the rest, and reports each GPU's state.

        `is_for_order` is True when answering a `LeaseGpus` order, and False for the regular update.
        """
        self._gpus.leases.hold(self._lease.gpus)
        for tracker in self._gpus.by_uuid.values() if is_for_order else self._gpus.on_machine:
            if not tracker.claimed:
                tracker.refresh()
        if is_for_order or not self._outbox.backlog:
            self._send_statuses()

    def _send_statuses(self) -> None:
        if self._gpus.by_uuid:
            self._outbox.send(GpuStatuses(self._gpus.statuses(), self._lease.serial, sorted(self._gpus.leases.held)))

    def _send_to_sweep(self, message: FromNode) -> None:
        """Sends a message to the sweep, unless the node is shutting down.

        A `Progress` is dropped if the sweep has not yet read earlier messages.
        """
        if self._is_leaving:
            return  # the sweep will read the endings from the disk
        if isinstance(message, Progress) and self._outbox.backlog:
            return  # the sweep is behind with reading, so drop this update; a newer one follows soon
        if isinstance(message, AttemptEnded | ResourcesFreed):
            # Send fresh GPU statuses first, since the sweep uses them to choose a GPU for the next run.
            self._send_statuses()
        self._outbox.send(message)

    def _take_orders(self) -> None:
        """Reads the sweep's new orders and carries them out, unless the sweep's heartbeat has timed out."""
        if not self._watchdog.has_expired:
            for order in self._inbox.receive():
                match order:
                    case Heartbeat():
                        self._watchdog.renew(order)
                    case StartAttempt():
                        self._start(order)
                    case StopAttempt():
                        self._stop(order.run_id, at_once=order.at_once)
                    case StopEarly() if order.run_id in self._attempts:
                        self._attempts[order.run_id].stop_early(ask_trainer=order.ask_trainer)
                    case ExpectRuns():
                        self._pool.expect(order.upcoming)
                    case LeaseGpus():
                        self._lease = order
                        self._renew_leases(is_for_order=True)

    def _take_signals(self) -> None:
        """Records that the node has received a stop signal, and tells the sweep."""
        for number in self._signals.take()[:1]:
            self._was_signalled = True
            self._send_to_sweep(NodeSignalled(number))

    def _start(self, order: StartAttempt) -> None:
        """Starts an attempt, or tells the sweep why it could not start."""
        try:
            attempt = AttemptSupervisor(order, self._resources, self._readers, self._host, self._send_to_sweep)
        except RunCannotStart as problem:
            self._send_to_sweep(AttemptEnded(run_id=order.run_id, seconds=0, start_error=str(problem)))
        except OSError as error:
            # If a run with several ranks hits the limit on open files while nothing else is running, fail only that
            # run, not the node.
            if error.errno == errno.EMFILE and (order.ranks or 1) > 1 and not self._attempts:
                self._send_to_sweep(AttemptEnded(run_id=order.run_id, seconds=0, start_error=describe_os_error(error)))
                return
            self._send_to_sweep(NodeFault(f"a run could not be started: {describe_os_error(error)}"))
            self._send_to_sweep(AttemptEnded.never_started(order.run_id))
        else:
            self._attempts[order.run_id] = attempt
            for running in self._attempts.values():
                running.count_neighbours(list(self._attempts.values()))

    def _stop(self, id: str, *, at_once: bool) -> None:
        if attempt := self._attempts.get(id):
            attempt.stop("stop", at_once=at_once)
        if at_once and (unfinished := attempt or self._endings.get(id)):
            unfinished.cut_waits_short()

    def _shut_down(self) -> None:
        """Kills all runs at once and begins to shut the node down.

        The runs get no `grace` period, since the sweep may soon start them again on another node.
        """
        self._is_leaving = True
        self._pool.close()
        self._selector.unregister(self._inbox.fd)
        for id in [*self._attempts, *self._endings]:
            self._stop(id, at_once=True)
