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
from isorun.scheduler.stage_progress import StageTable
from isorun.scheduler.standings import Standings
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
    Starting,
)
from isorun.scheduler.sweep_state import SweepState


def take_proposal(state: SweepState, proposal: RunsProposed, *, is_from_file: bool = True) -> Actions:
    """Waiting runs become the proposed ones, with their new settings. Running attempts carry on as they are."""
    table, known = state.runs, state.history.runs
    is_edit = is_from_file and bool(state.proposal.listed or state.proposal.searches)
    due = [run for run in proposal.runs if run.id not in known or not known[run.id].has_ended]
    proposal = structs.replace(proposal, runs=list(proposal.runs), listed=list(proposal.listed))  # both will grow
    standings = Standings(state.history, proposal.listed, proposal.objective)
    searches = SearchTable(proposal, state.history, standings)
    if not is_from_file:
        searches.keep_endings(state.searches)
    stages = StageTable(proposal, state.history, standings, searches)
    try:
        if is_from_file:  # otherwise a stage has made the runs, and was among those that were waiting
            to_come = (progress.search for progress in searches.unfinished())
            state.requests = state.nodes.requests_for(experiments_in(due, to_come, stages.waiting()))
    except SweepError as error:
        yield EditIgnored(str(error))
        return
    yield from state.history.entries_to_list(proposal.listed, proposal.objective)
    before = table.of_type(Queued, BackingOff, AwaitingBatchSize, HeldBack, AwaitingParents, Starting)
    for id in reversed(before):  # the end of a queue is the cheap one to take from
        table.move(id, None)
    state.proposal, state.positions = proposal, {run.id: at for at, run in enumerate(proposal.runs)}
    state.standings, state.searches, state.stages = standings, searches, stages
    state.first_with_digest = {
        (run.experiment.identity_hash, digest): run.id for run in proposal.listed if (digest := known[run.id].digest)
    }
    if is_from_file:
        state.breakers.clear()  # the edit may be the fix
    waiting = {run.id: run for run in due if isinstance(table.states.get(run.id), Done | None)}
    for id, run in waiting.items():
        if stages.holds(run.experiment):
            table.move(id, AwaitingParents())
        elif isinstance(earlier := before.get(id), BackingOff) or (isinstance(earlier, HeldBack) and not is_from_file):
            table.move(id, earlier)
        else:
            state.requeue(id)
    if is_edit:
        yield EditApplied(added=len(waiting.keys() - before.keys()), dropped=len(before.keys() - waiting.keys()))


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
