"""Which runs are to be done: those that a source proposes, less those that are cancelled or held back."""

from msgspec import structs

from isorun.model.entries import CancelRequested, RunCancelled
from isorun.model.errors import SweepError
from isorun.model.messages import StopAttempt
from isorun.model.notices import EditApplied, EditIgnored, WaitingRunCancelled
from isorun.model.plan import experiments_in
from isorun.scheduler.actions import Actions, Send
from isorun.scheduler.events import RunsProposed
from isorun.scheduler.search_progress import SearchTable
from isorun.scheduler.standings import Standings
from isorun.scheduler.states import (
    AwaitingBatchSize,
    BackingOff,
    Done,
    Finishing,
    HeldBack,
    Probing,
    Queued,
    Running,
    Starting,
)
from isorun.scheduler.sweep_state import SweepState


def take_proposal(state: SweepState, proposal: RunsProposed) -> Actions:
    """Waiting runs become the proposed ones, with their new settings. Running attempts carry on as they are."""
    table, known, is_edit = state.runs, state.history.runs, bool(state.proposal.listed or state.proposal.searches)
    due = [run for run in proposal.runs if run.id not in known or not known[run.id].has_ended]
    proposal = structs.replace(proposal, runs=list(proposal.runs), listed=list(proposal.listed))  # searches add to both
    standings = Standings(state.history, proposal.listed, proposal.objective)
    searches = SearchTable(proposal, state.history, standings)
    try:
        to_come = (progress.search for progress in searches.unfinished())
        state.requests = state.nodes.requests_for(experiments_in(due, to_come))
    except SweepError as error:
        yield EditIgnored(str(error))
        return
    yield from state.history.entries_to_list(proposal.listed, proposal.objective)
    before = table.of_type(Queued, BackingOff, AwaitingBatchSize, HeldBack, Starting)
    for id in reversed(before):  # the end of a queue is the cheap one to take from
        table.move(id, None)
    state.proposal, state.positions = proposal, {run.id: at for at, run in enumerate(proposal.runs)}
    state.standings, state.searches = standings, searches
    state.first_with_digest = {
        (run.experiment.identity_hash, digest): run.id for run in proposal.listed if (digest := known[run.id].digest)
    }
    state.breakers.clear()  # the edit may be the fix
    waiting = [run.id for run in due if isinstance(table.states.get(run.id), Done | None)]
    for id in waiting:
        if isinstance(earlier := before.get(id), BackingOff):
            table.move(id, earlier)
        else:
            state.requeue(id)
    if is_edit:
        yield EditApplied(added=len(waiting - before.keys()), dropped=len(before.keys() - waiting))


def cancel(state: SweepState, id: str) -> Actions:
    history, current = state.history.runs.get(id), state.runs.states.get(id)
    if history is None or history.has_ended:
        return
    if history.status != "running":
        yield RunCancelled(id=id)
        yield WaitingRunCancelled(history.plan)
        if current is not None and not isinstance(current, Probing):
            state.requeue(id)
    elif not history.attempts[-1].cancel_requested:
        yield CancelRequested(id=id)
    if isinstance(current, Probing | Running | Finishing):
        yield Send(current.assignment.node, StopAttempt(id))
