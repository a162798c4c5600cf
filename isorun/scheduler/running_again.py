"""Decides which ended runs run again, under `--retry-failed`, `--fresh` or a repeated `isorun run`."""

from isorun.model.entries import ExperimentCancelled, RunPlanned, RunRequeued, RunsReset
from isorun.model.history import SweepHistory
from isorun.model.notices import OutputMovedAside
from isorun.model.outcome import ENDED_WELL
from isorun.model.plan import Experiment, Run, experiments_in
from isorun.scheduler.actions import Actions, MoveOutputAside
from isorun.scheduler.events import RunsProposed, StartOver
from isorun.scheduler.memory import EMPTY_PROFILE
from isorun.scheduler.sweep_state import SweepState
from isorun.study.agenda import Agenda
from isorun.study.search_settings import proposals_by_search


def experiments_to_run(agenda: Agenda, history: SweepHistory, proposal: RunsProposed) -> list[Experiment]:
    """Returns the experiments that might still have runs to do, and so need nodes."""
    due = _due_runs(agenda, history, proposal)
    searches = [progress.search for progress in agenda.picked_searches() if progress.left or proposal.start_over]
    resumed = _resumed_experiments(agenda, history, proposal)
    searches += [
        progress.search for progress in agenda.picked_searches() if progress.search.experiment.identity_hash in resumed
    ]
    if not (due or searches or resumed):
        return []
    reopens_stages = proposal.start_over or any(map(agenda.has_ended, due))
    racing = [run for run in agenda.runs.values() if run.experiment.race and agenda.is_picked(run)]
    return experiments_in(
        due,
        racing,
        searches,
        agenda.picked_stages() if reopens_stages else agenda.waiting_stages(),
    )


def asks_again(agenda: Agenda, history: SweepHistory, proposal: RunsProposed) -> bool:
    """Returns whether `--retry-failed`, `--fresh` or an `isorun run` call may restart ended work."""
    if proposal.retry_failed or proposal.start_over or _resumed_experiments(agenda, history, proposal):
        return True
    return bool(proposal.calls) and any(map(agenda.has_ended, _due_runs(agenda, history, proposal)))


def requeue_or_reset(state: SweepState, agenda: Agenda, proposal: RunsProposed) -> Actions:
    """Queues ended runs again for `--retry-failed` or an `isorun run` call, or resets them for `--fresh`.

    A run that was cancelled while this process ran stays cancelled, unless a later `isorun run` asks for it.
    """
    for identity in _resumed_experiments(agenda, state.history, proposal):
        yield ExperimentCancelled(experiment=identity, is_undone=True)
    due = [run for run in _due_runs(agenda, state.history, proposal) if run.id not in state.cancelled or proposal.calls]
    anew = due if proposal.start_over else list(filter(agenda.has_ended, due))
    for run in anew:  # forget the memory settings too, since they may be what went wrong
        yield from state.profiles.update(run, EMPTY_PROFILE)
    if proposal.start_over:
        yield from _reset_runs(state, agenda, anew, proposal.start_over)
    for run in filter(agenda.has_ended, anew):
        yield RunRequeued(id=run.id, reason="asked for again")


def _resumed_experiments(agenda: Agenda, history: SweepHistory, proposal: RunsProposed) -> set[str]:
    """Returns the identities of the cancelled searches and races that are to go on."""
    wanted = {identity for call in proposal.calls for identity in call.open_ended}
    if history.cancelled_experiments and (proposal.retry_failed or proposal.start_over):
        searches = (progress.search for progress in agenda.picked_searches())
        wanted.update(experiment.identity_hash for experiment in experiments_in(agenda.picked_runs(), searches))
    return wanted & history.cancelled_experiments


def _due_runs(agenda: Agenda, history: SweepHistory, proposal: RunsProposed) -> list[Run]:
    """Returns the selected runs that have not ended, and those that the user has asked to repeat."""

    def is_due(run: Run) -> bool:
        if proposal.start_over or not agenda.has_ended(run):
            return True
        status = history.runs[run.id].status
        calls = [call for call in proposal.calls if call.includes(run.id, run.experiment.identity_hash)]
        if proposal.retry_failed or any(call.retry_failed for call in calls):
            return status not in ENDED_WELL
        return bool(calls) and status == "cancelled"

    return [run for run in agenda.runs.values() if is_due(run) and agenda.is_picked(run)]


def _reset_runs(state: SweepState, agenda: Agenda, runs: list[Run], start_over: StartOver) -> Actions:
    """Starts these runs over for `--fresh`, with their children in later stages, and moves their output aside."""
    history = state.history
    ids = []
    for run in runs:
        known = history.of(run)
        if known.attempts or known.plan.dir in start_over.folders:
            ids.append(run.id)
            if run.id not in history.runs:
                yield RunPlanned.of(run)
    # Reset later stages' runs too, since they were made from the old output.
    ids += (id for id in history.descendants(ids) if history.runs[id].attempts)
    owned = proposals_by_search([progress.search for progress in agenda.picked_searches()], history)
    settings = dict.fromkeys(proposed.id for proposals in owned.values() for proposed in proposals)
    parents = set(ids)
    settings |= dict.fromkeys(proposed.id for proposed in history.all_proposals() if proposed.parent in parents)
    if ids or settings:
        yield RunsReset(ids=ids, aside=start_over.aside, moved=False, settings=list(settings))
        yield MoveOutputAside()
        yield OutputMovedAside(len(ids), f"{state.sweep.output}/{start_over.aside}")
