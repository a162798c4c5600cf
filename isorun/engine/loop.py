"""Observe, decide, write the journal, act: until the work is done or something stops it."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterable

from msgspec import structs

from isorun.engine.board import board_of
from isorun.engine.clock import Deadline
from isorun.engine.dispatcher import Addressed, Dispatcher
from isorun.engine.nodes import Live, Node
from isorun.engine.signals import Signals
from isorun.engine.site import News, Site
from isorun.engine.watcher import Level, Reporter
from isorun.model.errors import FatalError, LockLost, SweepError
from isorun.model.messages import (
    AttemptEnded,
    FromNode,
    GpuStatuses,
    NodeFault,
    NodeGone,
    NodeSignalled,
    NodeWarning,
    Progress,
    StopAttempt,
)
from isorun.model.units import show_count
from isorun.store.journal import Journal
from isorun.store.lock import Lock

_TURN_SECONDS = 0.3
_BACKLOG_POLL = 0.01
_KILL_SECONDS = 10.0
# One Ctrl-C can arrive twice, from the terminal and from a wrapper that passes it on.
_ECHO_SECONDS = 0.3


class Loop:
    def __init__(
        self, site: Site, signals: Signals, lock: Lock, journal: Journal, reporter: Reporter, deadline: Deadline
    ) -> None:
        self.signal: int | None = None
        self.stopped_early = False  # by a time limit, `isorun stop` or SIGUSR1
        self._site, self._signals, self._lock, self._journal, self._reporter = site, signals, lock, journal, reporter
        self._deadline = deadline
        self._live: dict[str, Live] = {}
        self._error: SweepError | None = None
        self._stopping_since: float | None = None
        self._killed = False
        self._said_waits: dict[str, bool] = {}  # kind → whether it is routine
        self._next_board = 0.0
        self._early: News = []
        site.wake_on(signals.fd)

    @property
    def is_closing(self) -> bool:
        """No more runs will start."""
        return self.stopped_early or self._stopping_since is not None

    def await_nodes(self) -> bool:
        """False if a signal or the time limit came first."""
        while True:
            self._heed_signals_and_clock()
            if self.is_closing or self._site.is_assembled():
                return not self.is_closing
            self._early += self._receive()

    def run(self, work: Dispatcher, poll: Callable[[bool], None] = lambda about_to_end: None) -> None:
        self._live, news = work.live, self._early
        while True:
            self._heed_signals_and_clock()
            for node, event in news:
                self._observe(node, event, work)
            self._check_health(work)
            poll(not work.live and not work.lanes)
            self._act(work)
            if not work.live and (self.is_closing or not work.lanes):
                break
            self._show(work)
            news = self._receive()
        if self._error:
            with contextlib.suppress(SweepError):
                self._journal.commit()
            raise self._error

    def send(self, orders: Iterable[Addressed]) -> None:
        for node, order in orders:
            node.link.send(order)

    def drain(self) -> None:
        self.stopped_early = True
        self._reporter.say(
            f"draining: {show_count(len(self._live), 'run')} may finish, and no more will start", "warning"
        )

    def wind_up(self, why: str) -> None:
        self.stopped_early = True
        self._stop(why)

    def _receive(self) -> News:
        now = time.monotonic()
        due = [at - now for at in structs.astuple(self._deadline) if at > now]
        return self._site.listen(min([_TURN_SECONDS if self._site.flush() else _BACKLOG_POLL, *due]))

    def _observe(self, node: Node, event: FromNode, work: Dispatcher) -> None:
        try:
            match event:
                case Progress() if event.key in node.live:
                    work.note_progress(event)
                case GpuStatuses():
                    node.update_statuses(event)
                case AttemptEnded() if event.key in node.live:
                    work.note_end(event)
                case NodeWarning():
                    self._reporter.say(f"{node.name}: {event.text}" if node.is_distant else event.text, "warning")
                case NodeSignalled():
                    work.note_signal_to_all(node, event.at)
                    if not self.signal and self._site.concerns_the_sweep(event.number):
                        self._take_signal(event.number)
                case NodeFault():
                    if event.unstarted in node.live:
                        work.abandon(event.unstarted)
                    if not node.is_distant:
                        raise FatalError(event.error)
                case NodeGone():
                    for key in list(node.live):
                        work.abandon(key)
                    if not node.is_distant:
                        raise FatalError("the node process was killed, which ends its runs")
        except SweepError as error:
            self._fail(error)

    def _check_health(self, work: Dispatcher) -> None:
        for key, live in list(work.live.items()) if time.monotonic() >= self._deadline.leave else ():
            if live.node.is_distant:
                work.forget(key)  # it may be alive, so its attempt stays open for the next start to make sure
            else:
                work.abandon(key)
        if self._lock.lost:
            raise LockLost("the output folder was removed, or another isorun has taken it over; stopping")

    def _act(self, work: Dispatcher) -> None:
        held = set(work.live)
        try:
            orders = [] if self.is_closing else work.dispatch()
            self._journal.commit()
        except SweepError as error:
            for key in work.live.keys() - held:
                work.abandon(key)
            self._fail(error)
            return
        self.send(orders)
        try:
            self._site.tend(work, closing=self.is_closing)
        except SweepError as error:
            self._fail(error)

    def _heed_signals_and_clock(self) -> None:
        for number in self._signals.take():
            self._take_signal(number)
        if time.monotonic() >= self._deadline.wind_up:
            self.wind_up("the time limit is near")
        if time.monotonic() >= self._deadline.kill:
            self._kill()

    def _take_signal(self, number: int) -> None:
        name = signal.Signals(number).name
        if number == signal.SIGUSR1:
            self.wind_up(name)
            return
        self.signal = self.signal or number
        if number == signal.SIGINT and time.monotonic() > (self._stopping_since or math.inf) + _ECHO_SECONDS:
            self._kill()
        self._stop(f"{name} (press Ctrl-C again to kill at once)" if number == signal.SIGINT and self._live else name)

    def _fail(self, error: SweepError) -> None:
        self._error = self._error or error
        self._stop("cannot go on")

    def _stop(self, why: str) -> None:
        if self._stopping_since is None:
            self._stopping_since = time.monotonic()
            self._reporter.say(f"{why}: stopping {show_count(len(self._live), 'run')}", "warning")
            self.send((live.node, StopAttempt(key)) for key, live in self._live.items())

    def _kill(self) -> None:
        if not self._killed:
            self._killed = True
            self.send((live.node, StopAttempt(key, at_once=True)) for key, live in self._live.items())
            leave = min(self._deadline.leave, time.monotonic() + _KILL_SECONDS)  # a silent node is not waited for
            self._deadline = structs.replace(self._deadline, leave=leave)

    def _show(self, work: Dispatcher) -> None:
        waits = self._site.waits() + ([] if self.is_closing else work.waits())
        for wait in waits:
            if wait.kind not in self._said_waits:
                level: Level = "routine" if wait.routine else "alert" if wait.broken else "warning"
                self._reporter.say(f"{'waiting':<11} {wait.text}", level)
        # A routine reason is said once; any other, again whenever it comes back.
        self._said_waits = {kind: True for kind, routine in self._said_waits.items() if routine}
        self._said_waits |= {wait.kind: wait.routine for wait in waits}
        if self._reporter.wants_snapshots and time.monotonic() >= self._next_board:
            self._next_board = time.monotonic() + _TURN_SECONDS
            self._reporter.show(board_of(work, self._site.fleet.nodes, [wait.text for wait in waits]))
