"""The main loop: poll for events, pass them to the scheduler, sync the journal, and only then act."""

import contextlib
import functools
import itertools
import math
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Protocol

from msgspec import structs

from isorun import disk
from isorun.backends.backend import Backend
from isorun.background import BackgroundThread
from isorun.engine.callers import CallersVariables
from isorun.engine.orders import OrderBuilder
from isorun.engine.rereader import Rereader
from isorun.engine.status import StatusWriter
from isorun.model.call import Call
from isorun.model.errors import LockLost, SweepError
from isorun.model.messages import AttemptEnded, StartAttempt
from isorun.model.notices import Notice
from isorun.model.plan import Sweep
from isorun.policy.endings.deadline import Deadline
from isorun.scheduler import actions, events
from isorun.scheduler.events import Event
from isorun.scheduler.scheduler import Scheduler
from isorun.scheduler.snapshot import StatusSnapshot, take_snapshot
from isorun.sources.source import RunSource
from isorun.store import aside, folder, requests
from isorun.store.journal import Journal
from isorun.worker.signal_pipe import STOP_SIGNALS, SignalPipe, stop_signals_not_ignored

_TURN_SECONDS = 0.25
_DISK_SECONDS = 0.02  # how long one pass of the loop waits for the disk thread; a later pass collects slower work
_LAST_DISK_SECONDS = 2.0
_SOURCE_SECONDS = 0.005


class Reporter(Protocol):
    """Shows a sweep's notices and status. Neither method may block."""

    wants_snapshots: bool

    def report(self, notice: Notice) -> None:
        """Shows one notice to the user."""

    def show(self, snapshot: StatusSnapshot) -> None:
        """Redraws the live view with the sweep's current status. Called only if `wants_snapshots` is true."""


@contextlib.contextmanager
def open_driver(sweep: Sweep, deadline: Deadline, reporter: Reporter) -> Iterator["Driver"]:
    """Yields a Driver, after installing handlers for the stop signals and locking the output folder."""
    with contextlib.closing(SignalPipe()) as signals:
        if threading.current_thread() is threading.main_thread():
            signals.listen([*stop_signals_not_ignored(), requests.WAKE_UP])
        with contextlib.closing(Journal(sweep.output)) as journal:
            driver = Driver(Scheduler(sweep, journal.history, deadline), journal, signals, reporter)
            with contextlib.closing(driver):
                yield driver


class Driver:
    """Runs a sweep's main loop. It does the input and output for the scheduler, which does none itself."""

    def __init__(self, scheduler: Scheduler, journal: Journal, signals: SignalPipe, reporter: Reporter) -> None:
        self.state = scheduler.state
        self.journal = journal
        self.reporter = reporter
        self._scheduler = scheduler
        self._signals = signals
        self.orders = OrderBuilder(self.state.sweep, self.state.history)
        self._backend: Backend | None = None
        self._sources: Sequence[RunSource] = ()
        self._disk = BackgroundThread("disk")
        self._status = StatusWriter(journal.folder, journal.lock.me)
        self._disk_jobs: list[Callable[[], Event | None]] = []
        self._to_prepare: list[actions.AttemptPlan] = []
        self._disk_results: deque[futures.Future[list[Event | None]]] = deque()
        self._disk_done, self._disk_done_sender = socket.socketpair()  # wakes the loop
        self._disk_done_sender.setblocking(False)
        self._rereader = Rereader(journal.folder, self._wake_main_loop)
        self._warm_ups: dict[int, actions.WarmUp] = {}
        self._sends: list[actions.Send] = []
        self._after_commit: list[Callable[[], object]] = []
        self._next_request_check = self._next_snapshot = 0.0

    def connect(self, backend: Backend) -> bool:
        """Waits until the backend is ready to take runs.

        Returns False if a signal or the time limit stops the sweep during the wait.
        """
        self._backend = backend
        backend.wake_on(self._signals.fd)
        backend.wake_on(self._disk_done.fileno(), functools.partial(self._disk_done.recv, 1024))
        may_start = self.turn(backend.poll(0))
        while may_start and not backend.is_ready():
            may_start = self.turn(backend.poll(_TURN_SECONDS))
        if self.state.shutdown.error:
            raise self.state.shutdown.error
        return may_start

    def apply(self, *new: Event) -> None:
        """Passes events to the scheduler, syncs the journal, and carries out the resulting orders and notices.

        Use it before `run`. Unlike `turn`, it sends the scheduler no `Tick`, so no run starts.
        """
        self._handle_events(new)
        self._commit_and_act()

    def wait_for_rereading(self) -> bool:
        """Waits until earlier runs' metrics have been read again from their files.

        That is needed after the objective or a metric's pattern is edited. Call this method before `connect`. Returns
        False if a signal, the time limit or an error stops the sweep during the wait.
        """
        with selectors.DefaultSelector() as selector:
            selector.register(self._disk_done, selectors.EVENT_READ)
            while self.state.rereading and self.turn():
                if self.state.rereading and selector.select(_TURN_SECONDS):
                    self._disk_done.recv(1024)
        return not self.state.shutdown.has_begun

    def run(self, *sources: RunSource) -> None:
        """Runs the loop until all runs are done, or something stops the sweep."""
        assert self._backend
        self._sources, state = sources, self.state
        self.turn([])
        while not self._is_over():
            due = (at - time.monotonic() for at in structs.astuple(state.shutdown.deadline) if at > state.now)
            awaits_source = any(source.is_working for source in sources) and not state.shutdown.has_begun
            longest = _SOURCE_SECONDS if awaits_source else _TURN_SECONDS
            self.turn(self._backend.poll(max(0, min([longest, *due]))))

    def _is_over(self) -> bool:
        """Returns whether no run is going, and none will start."""
        state = self.state
        return state.is_idle and (state.shutdown.has_begun or all(source.is_exhausted() for source in self._sources))

    def turn(self, new: Iterable[Event] = ()) -> bool:
        """Runs one pass of the main loop, and returns False once the sweep has begun to stop.

        It gives the scheduler the `new` events and any others that are waiting, syncs the journal, and carries out the
        scheduler's actions.
        """
        self._handle_events([*self._take_signals(), *new, *self._rereader.take_events()])
        self._handle_events(self._take_requests())
        if not self.state.shutdown.has_begun:
            for source in self._sources:
                self._handle_events(source.poll())
        self._handle_events([events.Tick(self._backend.wait_reasons() if self._backend else [])])
        self._handle_events(self._take_disk_results())
        # Build the warm-up orders only when the disk thread has nothing left to do. They need each entry's imports,
        # which that thread reads.
        while self._warm_ups and not self._disk_results:
            self._sends += self.orders.warm_up(self._warm_ups.popitem()[1])
        self._commit_and_act()
        try:
            if self._backend:
                self._backend.adjust_to_work(self.state)
        except SweepError as error:
            self._handle_events([events.Failed(error)])
            self._commit_and_act()
        if self.reporter.wants_snapshots and self._sources and self.state.now >= self._next_snapshot:
            self._next_snapshot = self.state.now + _TURN_SECONDS
            self.reporter.show(take_snapshot(self.state))
        if self._sources:
            self._status.update(self.state)
        return not self.state.shutdown.has_begun

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        for source in self._sources:
            source.close()
        self._rereader.close()
        self._disk_jobs.append(functools.partial(folder.remove_scratch, self.journal.folder / actions.PROBE_FOLDER))
        self._disk_jobs.append(self.orders.snapshots.remove)
        self._take_disk_results(_LAST_DISK_SECONDS)
        self._disk.close()
        self._status.close()
        self._disk_done_sender.close()
        self._disk_done.close()
        self._handle_events(self._take_signals())  # a signal that came this late must still end the process

    def _handle_events(self, batch: Iterable[Event]) -> None:
        """Passes each event to the scheduler, and queues the actions that it returns."""
        for event in batch:
            for action in self._scheduler.handle(event, time.monotonic()):
                self._queue_action(action)

    def _queue_action(self, action: actions.Action) -> None:
        """Queues one of the scheduler's actions.

        `_commit_and_act` later syncs the journal entries, then sends the messages to the nodes, and then shows the
        notices.
        """
        output = self.journal.folder
        match action:
            case actions.Send():
                self._sends.append(action)
            case actions.PrepareAttempt():
                self._to_prepare.append(action.plan)
            case actions.PrepareTransfer():
                self._disk_jobs.append(functools.partial(self.orders.prepare_transfer, action))
            case actions.WarmUp():
                self._warm_ups[action.node] = action
            case actions.ReadEnding():
                read = functools.partial(folder.read_ending, output, action.start, action.metrics, self.state.objective)
                self._disk_jobs.append(lambda: events.EndingRead(read()))
            case actions.RereadRuns():
                self._rereader.submit(action.runs)
            case actions.MoveOutputAside():  # this blocks the loop, which is harmless since no run has started yet
                self._after_commit.append(functools.partial(aside.finish_move, self.journal))
            case actions.RemoveProbeFiles():
                self._disk_jobs.append(functools.partial(folder.remove_scratch, (output / action.run_dir).parent))
            case actions.MeasureRun():
                self._disk_jobs.append(functools.partial(_measure_run_folder, output, action))
            case actions.TidyAttemptFiles():
                tidy = functools.partial(folder.tidy_attempt, output, action.start, action.timeline)
                self._after_commit.append(lambda: self._disk_jobs.append(tidy))
            case Notice():
                self._after_commit.append(functools.partial(self._announce, action))
            case _:
                self.journal.append(action)

    def _commit_and_act(self) -> None:
        """Syncs the new journal entries to disk, and then sends the orders and shows the notices."""
        try:
            self.journal.commit()
        except LockLost:
            raise  # another sweep could now be starting the same runs, so quit at once and do not wait for ours to stop
        except SweepError as error:
            # The journal could not be written. Still send the messages that stop runs, but start no run and show no
            # notice, since the journal would have no record of them.
            starts = [(send.node, send.order.run_id) for send in self._sends if isinstance(send.order, StartAttempt)]
            self._sends = [send for send in self._sends if not isinstance(send.order, StartAttempt)]
            self._handle_events(events.NodeReported(node, AttemptEnded.never_started(id)) for node, id in starts)
            self._handle_events([events.Failed(error)])
            self._send()
            return
        self._send()
        due = self._after_commit
        self._after_commit = []
        for act in due:
            act()

    def _send(self) -> None:
        for send in self._sends:
            assert self._backend
            self._backend.send(send.node, send.order)
        self._sends.clear()

    def _announce(self, notice: Notice) -> None:
        """Shows a notice to the user, and passes it to the sources of runs."""
        self.reporter.report(notice)
        for source in self._sources:
            source.hear(notice)

    def _take_disk_results(self, seconds: float = _DISK_SECONDS) -> list[Event]:
        """Hands the queued jobs to the disk thread, and returns the events of those that have finished."""
        jobs = self._disk_jobs
        plans = self._to_prepare
        self._disk_jobs = []
        self._to_prepare = []
        if jobs or plans:
            work = itertools.chain((job() for job in jobs), self.orders.prepare(plans))
            self._disk_results.append(self._disk.submit(lambda: list(work)))
            # Waiting briefly lets one run's ending and the next run's start share one sync of the journal.
            for late in futures.wait([self._disk_results[-1]], seconds).not_done:
                late.add_done_callback(self._wake_main_loop)
        results: list[Event | None] = []
        while self._disk_results and self._disk_results[0].done():
            results += self._disk_results.popleft().result()
        return [event for event in results if event is not None]

    def _wake_main_loop(self, _: object = None) -> None:
        """Ends the main loop's wait. Other threads call it when they have a result."""
        with contextlib.suppress(OSError):  # the sweep may have ended meanwhile
            self._disk_done_sender.send(b".")

    def _take_signals(self) -> list[Event]:
        """Returns an event for each stop signal that has arrived since this was last called.

        The `WAKE_UP` signal gives no event, but makes `_take_requests` check for requests at once.
        """
        if requests.WAKE_UP in (numbers := self._signals.take()):
            self._next_request_check = -math.inf
        return [events.SignalReceived(number) for number in numbers if number in STOP_SIGNALS]

    def _take_requests(self) -> Iterator[Event]:
        """Yields events for what other commands, such as `isorun stop`, have asked of this sweep."""
        if self.state.now < self._next_request_check:
            return
        self._next_request_check = self.state.now + _TURN_SECONDS
        for path, request in requests.pending(self.journal.folder, self.journal.lock.me).items():
            if request.what == "join":
                self._add_call(path, request.call)
                continue
            if request.what == "cancel":
                yield events.CancelCall(request.call)
            elif request.what == "delete":
                yield events.DeletionAsked(request.paths)
            else:
                yield events.StopSweep(drain=request.what == "drain")
            self._after_commit.append(functools.partial(requests.acknowledge, path))

    def _add_call(self, request: Path, call: Call) -> None:
        """Lets an `isorun run` join this sweep, or tells it to try later."""
        if not self._sources:  # the sweep is still starting
            return
        if not self.state.shutdown.has_begun and any(source.join(request, call) for source in self._sources):
            # Ray and ssh runs use their own machine's environment, not the caller's.
            if not (self.state.sweep.ray or self.state.sweep.hosts):
                self.orders.invocations.callers |= dict.fromkeys(call.identities, CallersVariables.of(call.env))
        else:
            requests.acknowledge(request, requests.Answer("later"))


def _measure_run_folder(output: Path, run: actions.MeasureRun) -> Event | None:
    """Returns an event with the size of a run's folder and log, and the free space on their disk.

    Returns None if the free space cannot be read.
    """
    size = sum(disk.size_of(f"{output}/{path}") for path in (run.dir, run.log))
    volume = disk.volume_of(str(output))
    return events.RunMeasured(run.experiment, size, volume.mount, volume.free) if volume else None
