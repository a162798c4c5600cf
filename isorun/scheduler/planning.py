"""Queues the runs of a new or edited sweep file, and those that searches and stages add later.

The `Agenda` says which runs should exist. This module also cancels runs.
"""

from isorun.model.call import Call
from isorun.model.entries import (
    CancelRequested,
    ExperimentCancelled,
    FilesDeleted,
    RunCancelled,
    RunPlanned,
    RunsAdded,
    SettingsRanked,
)
from isorun.model.errors import SweepError
from isorun.model.messages import StopAttempt
from isorun.model.notices import EditApplied, EditIgnored, WaitingRunCancelled
from isorun.model.plan import Experiment, Run, Sweep
from isorun.scheduler import rereading, running_again, stopping
from isorun.scheduler.actions import Actions, Send
from isorun.scheduler.events import DeletionAsked, RunsProposed
from isorun.scheduler.states import (
    AwaitingBatchSize,
    AwaitingParents,
    BackingOff,
    Done,
    Finishing,
    HeldBack,
    Probing,
    Queued,
    Running,
    RunState,
    Starting,
)
from isorun.scheduler.sweep_state import SweepState
from isorun.study import cleaning
from isorun.study.agenda import Agenda
from isorun.study.selection import Selection
from isorun.study.stage_progress import News


def take_proposal(state: SweepState, proposal: RunsProposed) -> Actions:
    """Applies a new or edited sweep file: waiting runs are replaced by its runs, and running attempts carry on."""
    selection = Selection(proposal.only)
    is_edit = state.has_agenda
    yield from state.history.entries_to_ignore(proposal.sweep.ignore_changes)
    agenda = _new_agenda(state, proposal.sweep, selection)
    try:
        state.requests = state.nodes.requests_for(running_again.experiments_to_run(agenda, state.history, proposal))
    except SweepError as error:
        yield EditIgnored(str(error))
        return
    if running_again.asks_again(agenda, state.history, proposal):
        yield from running_again.requeue_or_reset(state, agenda, proposal)
        agenda = _new_agenda(state, proposal.sweep, selection)
    if not proposal.calls or any(call.retry_failed for call in proposal.calls):
        state.breakers.clear()  # release held-back runs, since the edit might have fixed their error
    before = set(_runs_not_on_a_node(state))
    yield from _switch_to_agenda(state, agenda, keeps_held_back=bool(state.breakers))
    yield from rereading.ask_for_all(state)
    if is_edit:
        after = set(_runs_not_on_a_node(state))
        yield EditApplied(added=len(after - before), dropped=len(before - after))


def advance(state: SweepState) -> Actions:
    """Queues the runs that have become due: a stage's runs, or more seeds under `seeds: {min, max}`.

    Call it after every event, so that the sweep never looks finished while such a run is due.
    """
    while state.has_agenda:
        agenda = state.agenda
        news = agenda.advance()
        if not (news or agenda.must_be_rebuilt):
            break
        yield from _record_and_queue_agenda_news(state, news)
        if agenda.must_be_rebuilt:
            yield from _switch_to_agenda(
                state, _new_agenda(state, agenda.sweep, agenda.selection), keeps_held_back=True
            )
    for experiment in list(state.agenda.open_searches.runs_left):
        yield from _ensure_resource_request(state, experiment)


def _cancel_run(state: SweepState, id: str) -> Actions:
    history = state.history.runs.get(id)
    current = state.runs.states.get(id)
    if history is None or history.has_ended:
        return
    state.cancelled.add(id)
    if history.status != "running":
        yield RunCancelled(id=id)
        yield WaitingRunCancelled(history.plan)
        if current is not None and not isinstance(current, Probing):
            state.requeue(id)
    elif not history.attempts[-1].cancel_requested:
        yield CancelRequested(id=id)
    if isinstance(current, Probing | Running | Finishing):
        yield Send(current.assignment.node, StopAttempt(id))


def cancel_call(state: SweepState, call: Call) -> Actions:
    """Cancels the runs that `call` names, and ends its searches."""
    for identity in call.open_ended - state.history.cancelled_experiments:
        yield ExperimentCancelled(experiment=identity)
    for id, run in list(state.history.runs.items()):
        if call.includes(id, run.plan.experiment):
            yield from _cancel_run(state, id)


def allow_deletion(state: SweepState, asked: DeletionAsked) -> Actions:
    """Lets `isorun clean` delete the files that this sweep does not need now."""
    if not state.has_agenda:  # the sweep is still starting, and may be about to repeat ended runs
        return
    needed = cleaning.needed_for_work(state.agenda, state.history)
    for id, paths in asked.paths.items():
        if id not in needed and id in state.history.runs and state.history.runs[id].has_ended:
            yield FilesDeleted(id=id, paths=paths)


def _new_agenda(state: SweepState, sweep: Sweep, selection: Selection) -> Agenda:
    if sweep.objective != state.objective:  # running attempts go on reporting the old objective
        return Agenda(sweep, state.history, selection)
    return Agenda(sweep, state.history, selection, state.agenda.standings.running)


def _runs_not_on_a_node(state: SweepState) -> dict[str, RunState]:
    """Returns the states of the runs that have not reached a node, by id."""
    return state.runs.of_type(Queued, BackingOff, AwaitingBatchSize, HeldBack, AwaitingParents, Starting)


def _switch_to_agenda(state: SweepState, agenda: Agenda, *, keeps_held_back: bool) -> Actions:
    """Makes `agenda` the sweep's list of runs, as after an edit of the file, and rebuilds the queue.

    With `keeps_held_back`, runs that were held back after their experiment's repeated failures stay held back.
    """
    listed = agenda.in_order()
    news = agenda.advance()
    state.agenda = agenda
    state.has_agenda = True
    yield from state.history.entries_to_list(listed, state.objective)
    yield from _record_and_queue_agenda_news(state, news)
    before = _runs_not_on_a_node(state)
    for id in reversed(before):  # removing from the end of a queue is cheapest
        state.runs.move(id, None)
    state.selected = list(filter(agenda.is_picked, listed))
    state.positions = {run.id: at for at, run in enumerate(state.selected)}
    digests = ((run, state.history.runs[run.id].digest) for run in listed)
    state.first_with_digest = {(run.experiment.identity_hash, digest): run.id for run, digest in digests if digest}
    for run in state.selected:
        earlier = before.get(run.id)
        stays = isinstance(earlier, BackingOff) or (isinstance(earlier, HeldBack) and keeps_held_back)
        if stays and not agenda.holds(run):
            state.runs.move(run.id, earlier)
        elif not agenda.has_ended(run):
            yield from _enqueue(state, run)


def _record_and_queue_agenda_news(state: SweepState, news: list[News]) -> Actions:
    """Queues the runs that `Agenda.advance` has returned, and records the new ones in the journal.

    The journal entries and notices in `news` are passed on.
    """
    runs = [item for item in news if isinstance(item, Run)]
    if unlisted := [run for run in runs if run.id not in state.history.listed]:
        yield from map(RunPlanned.of, unlisted)
        yield RunsAdded(ids=[run.id for run in unlisted])
    yield from (item for item in news if not isinstance(item, Run))
    # If ranked settings are tied, record the list of runs in the journal. Its order breaks ties, and `isorun results`
    # must break them in the same way.
    ranked = {item.name for item in news if isinstance(item, SettingsRanked)}
    if ranked and any(choice.has_ties for choice in state.agenda.stages.choices() if choice.name in ranked):
        yield from state.history.entries_to_list(state.agenda.in_order(), state.objective)
    for run in filter(state.agenda.is_picked, runs):
        if run.id not in state.positions:
            state.positions[run.id] = len(state.selected)
            state.selected.append(run)
        yield from _enqueue(state, run)


def _enqueue(state: SweepState, run: Run) -> Actions:
    """Puts a run in the queue, unless it is there already or is running."""
    current = state.runs.states.get(run.id)
    # The run is already waiting, or is still running from before an edit of the file.
    if not isinstance(current, Done | AwaitingParents | None):
        return
    if not state.agenda.has_ended(run):
        yield from _ensure_resource_request(state, run.experiment)
    if isinstance(current, AwaitingParents):
        state.runs.move(run.id, None)
    state.requeue(run.id)


def _ensure_resource_request(state: SweepState, experiment: Experiment) -> Actions:
    """Works out a missing resource request for an experiment, and fails the sweep if no node can meet it.

    Most requests are worked out when the file is loaded. A request is missing if, say, `--only` picks a stage's run by
    a label that did not exist at that time.
    """
    if experiment not in state.requests and not state.shutdown.error:
        try:
            state.requests |= state.nodes.requests_for([experiment])
        except SweepError as error:
            yield from stopping.fail(state, error)
