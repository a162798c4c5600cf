"""Ends a sweep early, in bounded time: runs get SIGTERM, then SIGKILL, and then are no longer waited for."""

import math
import signal
from collections.abc import Iterable
from typing import Literal

from msgspec import structs

from isorun.model.errors import SweepError
from isorun.model.messages import StopAttempt
from isorun.model.notices import Draining, Stopping
from isorun.scheduler.actions import Actions, Send
from isorun.scheduler.events import SignalReceived
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import Starting
from isorun.scheduler.sweep_state import SweepState

# Wait this long after the runs' `grace` period before killing them, since a working node kills them itself.
_NODE_KILLS_FIRST_SECONDS = 1.0
_KILL_SECONDS = 6.0
_ECHO_SECONDS = 0.3  # one Ctrl-C can arrive twice, from the terminal and from a wrapper that passes it on


def check_deadline(state: SweepState) -> Actions:
    """Stops the runs as the time limit nears, and kills them once their grace is over."""
    if state.now >= state.shutdown.deadline.stop:
        yield from stop_as_asked(state, "time_limit")
    if state.now >= state.shutdown.deadline.kill:
        yield from _kill_runs(state)


def drain(state: SweepState) -> Actions:
    """Starts no more runs, and lets the running ones finish."""
    if not state.shutdown.has_begun:
        state.shutdown.was_asked = True
        yield Draining(state.in_progress)


def stop_as_asked(state: SweepState, cause: Literal["time_limit", "request"] | int) -> Actions:
    state.shutdown.was_asked = True
    return _stop(state, cause)


def take_signal(state: SweepState, received: SignalReceived) -> Actions:
    """Stops the sweep after a signal. A second Ctrl-C kills the runs without waiting."""
    shutdown = state.shutdown
    number = received.number
    if number == signal.SIGUSR1:
        yield from stop_as_asked(state, number)
        return
    shutdown.signal = shutdown.signal or number
    if number == signal.SIGINT and not received.by_node and state.now > shutdown.stopping_since + _ECHO_SECONDS:
        yield from _kill_runs(state)
    yield from _stop(state, number)


def fail(state: SweepState, error: SweepError) -> Actions:
    """Stops the sweep because of an error. The first error is the one that is reported."""
    state.shutdown.error = state.shutdown.error or error
    return _stop(state, "error")


def stop_runs_on(state: SweepState, nodes: Iterable[NodeState], *, at_once: bool) -> Actions:
    """Tells these nodes to stop their attempts, and puts runs that have not started yet back in the queue.

    With `at_once`, the attempts are killed without a grace period.
    """
    for node in nodes:
        for id, current in list(node.runs.items()):
            if isinstance(current, Starting):
                state.requeue(id, current.search)
            else:
                yield Send(node.id, StopAttempt(id, at_once))


def _stop(state: SweepState, cause: Literal["time_limit", "request", "error"] | int) -> Actions:
    """Stops every running attempt, and starts no more. An int `cause` is the number of a signal."""
    shutdown = state.shutdown
    nodes = state.nodes.by_id.values()
    if shutdown.stopping_since == math.inf:
        grace = max(
            (placed.assignment.run.experiment.grace for node in nodes for placed in node.runs.values()), default=0
        )
        kill = min(shutdown.deadline.kill, state.now + grace + _NODE_KILLS_FIRST_SECONDS)
        shutdown.stopping_since, shutdown.deadline = state.now, structs.replace(shutdown.deadline, kill=kill)
        yield from stop_runs_on(state, nodes, at_once=False)
        yield Stopping(cause, state.in_progress)


def _kill_runs(state: SweepState) -> Actions:
    if not (shutdown := state.shutdown).has_killed:
        give_up = min(shutdown.deadline.give_up, state.now + _KILL_SECONDS)
        shutdown.has_killed, shutdown.deadline = True, structs.replace(shutdown.deadline, give_up=give_up)
        yield from stop_runs_on(state, state.nodes.by_id.values(), at_once=True)
