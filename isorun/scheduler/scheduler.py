"""The one way into the scheduler: `handle` takes an event and the time, and returns what to do."""

import itertools

from isorun.model.entries import Entry
from isorun.model.history import SweepHistory
from isorun.model.messages import (
    AttemptEnded,
    FoldersSent,
    GpuStatuses,
    NodeWarning,
    ObjectiveReported,
    Progress,
    ResourcesFreed,
)
from isorun.model.notices import EditIgnored, Message
from isorun.model.plan import Sweep
from isorun.policy.endings.deadline import Deadline
from isorun.scheduler import (
    disk_space,
    early_stopping,
    ending,
    events,
    gpu_health,
    holding_back,
    planning,
    rereading,
    searching,
    starting,
    stopping,
    transfers,
)
from isorun.scheduler.actions import Action, Actions, Send
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.sweep_state import SweepState


class Scheduler:
    """Makes all of a sweep's decisions. It does no input or output itself."""

    def __init__(self, sweep: Sweep, history: SweepHistory, deadline: Deadline) -> None:
        self.state = SweepState(sweep, history, deadline)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Applies one event, and returns the actions that follow. `now` is on the monotonic clock."""
        self.state.now = now
        actions = []
        for action in itertools.chain(_dispatch(self.state, event), planning.advance(self.state)):
            if isinstance(action, Entry):
                # Apply the entry to the history at once, so that the code which yielded it sees its effect.
                self.state.history.apply(action)
                self.state.agenda.note_entry(action)
            actions.append(action)
        return actions


def _dispatch(state: SweepState, event: events.Event) -> Actions:
    """Passes an event to the function that handles its kind, and yields that function's actions."""
    match event:
        case events.NodeReported() if event.node in state.nodes.by_id:
            yield from _on_report(state, state.nodes.by_id[event.node], event)
        case events.AttemptPrepared():
            yield from starting.start_prepared(state, event)
        case events.TransferPrepared() if event.node in state.nodes.by_id:
            yield Send(event.node, event.order)
        case events.Tick():
            yield from stopping.check_deadline(state)
            yield from gpu_health.check_suspects(state)
            yield from starting.start_what_fits(state, event.backend_waits)
            if hopeless := holding_back.hopeless_work(state):
                yield from planning.cancel_call(state, hopeless)
            while searching.add_spare_seed(state):
                yield from planning.advance(state)
                yield from starting.start_what_fits(state, event.backend_waits)
        case events.RunsProposed():
            yield from planning.take_proposal(state, event)
        case events.EntriesRecovered():
            yield from event.entries
        case events.RunsOutdated():
            yield from rereading.ask(state, event.runs)
        case events.RunReread():
            yield from rereading.take_answer(state, event)
        case events.DeletionAsked():
            yield from planning.allow_deletion(state, event)
        case events.SettingSampled():
            yield from searching.take_setting(state, event)
        case events.CancelCall():
            yield from planning.cancel_call(state, event.call)
        case events.NodesPromised():
            state.nodes.gpus_promised = event.gpus_each
        case events.NodeJoined():
            state.nodes.by_id[event.node] = NodeState(event, state.sweep, state.nodes.health)
        case events.NodeLeaving():
            node = state.nodes.by_id[event.node]
            node.leaving = node.leaving or event.reason
            node.was_killed |= event.was_killed
            yield from stopping.stop_runs_on(state, [node], at_once=event.at_once)
        case events.NodeLost():
            for id in (ids := list((node := state.nodes.by_id[event.node]).runs)):
                yield from ending.lose(state, node, id, neighbours=len(ids) - 1)
            state.nodes.remove(node)
        case events.EndingRead() if event.ended.run_id in state.runs.states:
            yield from ending.end(state, event.ended)
        case events.EndingRead():
            yield from ending.end_earlier_attempt(state, event.ended, event.run)
        case events.RunMeasured():
            yield from disk_space.take_measurement(state, event)
        case events.StopSweep():
            yield from stopping.drain(state) if event.drain else stopping.stop_as_asked(state, "request")
        case events.SignalReceived():
            yield from stopping.take_signal(state, event)
        case events.Failed():
            yield from stopping.fail(state, event.error)
        case Message() | EditIgnored():
            yield event


def _on_report(state: SweepState, node: NodeState, report: events.NodeReported) -> Actions:
    """Passes a node's message to the function that handles its kind."""
    match message := report.message:
        case Progress() if message.run_id in node.runs:
            yield from ending.follow_progress(state, node, message)
        case ObjectiveReported() if message.run_id in node.runs:
            yield from early_stopping.take_reports(state, message)
        case GpuStatuses():
            node.statuses = message.by_uuid
            node.leases.take_answer(message)
            node.clear_cache()
        case ResourcesFreed() if message.run_id in node.runs:
            ending.free_resources(state, message)
        case AttemptEnded() if message.run_id in node.runs:
            yield from ending.end(state, message)
        case FoldersSent():
            transfers.record_arrival(state, node, message.run_id)
        case NodeWarning():
            yield Message(f"{node.name}: {message.text}" if node.is_remote else message.text, "warning")
