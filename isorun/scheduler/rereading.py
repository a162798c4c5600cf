"""Asks for runs' metrics to be read again after an edit of the objective or the metric patterns."""

from isorun.scheduler.actions import Actions, RereadRuns
from isorun.scheduler.events import RunReread
from isorun.scheduler.sweep_state import SweepState
from isorun.study.outdated import OutdatedRun, outdated_runs


def ask_for_all(state: SweepState) -> Actions:
    """Asks the driver to reread the metrics of all runs last read under another objective or patterns."""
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
    """Asks the driver to reread these runs' metrics from their files, unless it is already doing so."""
    new = [outdated for outdated in runs if outdated.run.plan.id not in state.rereading]
    if new and not state.shutdown.has_begun:
        state.rereading.update(outdated.run.plan.id for outdated in new)
        yield RereadRuns(new)


def take_answer(state: SweepState, reread: RunReread) -> Actions:
    """Records a run's reread metrics, unless the run has started another attempt in the meantime.

    After the last awaited answer, it has the sweep's list of runs rebuilt.
    """
    state.rereading.discard(reread.run_id)
    if len(state.history.runs[reread.run_id].attempts) == reread.attempts:
        yield from reread.entries
    if state.has_agenda and not state.rereading:
        yield from ask_for_all(state)  # the file may have been edited again
        state.agenda.must_be_rebuilt = True
