"""Asks for runs' metrics to be read again after an edit of the objective or the metric patterns."""

from isorun.scheduler.actions import Actions, RereadRuns
from isorun.scheduler.events import RunReread
from isorun.scheduler.sweep_state import SweepState
from isorun.study.outdated import OutdatedRun, outdated_runs


def ask_for_all(state: SweepState) -> Actions:
    yield from ask(state, list(outdated_runs(state.agenda.sweep, state.history)))


def ask_if_outdated(state: SweepState, id: str) -> Actions:
    """Has a run's metrics read again if its attempt began under another objective or other patterns."""
    run = state.agenda.runs.get(id)
    if run and state.agenda.is_outdated(run):
        history = state.history
        patterns = run.experiment.patterns
        yield from ask(
            state, [OutdatedRun.of(history, history.runs[id], patterns, state.objective, state.sweep.output)]
        )


def ask(state: SweepState, runs: list[OutdatedRun]) -> Actions:
    """Has these runs' metrics read again, unless that is already under way."""
    new = [outdated for outdated in runs if outdated.run.plan.id not in state.rereading]
    if new and not state.shutdown.has_begun:
        state.rereading.update(outdated.run.plan.id for outdated in new)
        yield RereadRuns(new)


def take_answer(state: SweepState, reread: RunReread) -> Actions:
    """Records a run's metrics as they were read again, unless it has had another attempt since."""
    state.rereading.discard(reread.run_id)
    if len(state.history.runs[reread.run_id].attempts) == reread.attempts:
        yield from reread.entries
    if state.has_agenda and not state.rereading:
        yield from ask_for_all(state)  # the file may have been edited again
        state.agenda.must_be_rebuilt = True
