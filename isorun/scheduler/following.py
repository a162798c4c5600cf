"""Gives the stages their runs, as the runs before them end."""

from isorun.model.entries import RunPlanned, RunsAdded
from isorun.model.plan import Run, Stage
from isorun.policy.stages import runs_after
from isorun.scheduler import planning
from isorun.scheduler.actions import Actions
from isorun.scheduler.stage_progress import relisted, take_ranking
from isorun.scheduler.sweep_state import SweepState


def advance(state: SweepState) -> Actions:
    """After every event, so that a sweep never looks finished while a stage is due."""
    has_new_searches = False
    while finished := state.runs.take_newly_ok():  # a new run may have finished in an earlier start
        for parent in filter(None, map(state.proposed, finished)):
            for stage in state.stages.next_after(parent):
                has_new_searches |= bool(stage.searches)
                yield from _add_runs(state, stage, parent)
    if has_new_searches:
        yield from planning.take_proposal(state, relisted(state.proposal, state.history), is_from_file=False)
    while ranking := state.stages.due_ranking():
        yield from take_ranking(ranking, state.proposal, state.history)
        yield from planning.take_proposal(state, relisted(state.proposal, state.history), is_from_file=False)


def _add_runs(state: SweepState, stage: Stage, parent: Run) -> Actions:
    runs = [run for run in runs_after(stage, parent) if run.id not in state.positions]
    yield from map(RunPlanned.of, runs)
    yield from [RunsAdded(ids=[run.id for run in runs])] if runs else []
    for run in runs:
        state.add_run(run, is_selected=stage.experiment in state.proposal.followed)
