"""What the next start of a sweep would do, for commands that only read."""

from collections.abc import Sequence
from typing import NamedTuple

from isorun.model.history import SweepHistory
from isorun.model.plan import Stage, Sweep
from isorun.policy.stages import with_later_runs
from isorun.scheduler.events import RunsProposed
from isorun.scheduler.search_progress import SearchProgress, SearchTable
from isorun.scheduler.stage_progress import StageTable, take_due_rankings
from isorun.scheduler.standings import Standings
from isorun.sources.sweep_file import select


class WorkLeft(NamedTuple):
    proposal: RunsProposed  # with the runs that have ended
    searches: list[SearchProgress]  # that have settings left to propose
    stages: list[Stage]  # that may get more parents


def apply_due_rankings(sweep: Sweep, history: SweepHistory, only: Sequence[str] = ()) -> RunsProposed:
    """After an edit, a stage's `top` may choose other runs. `history` gets that choice, but the journal does not."""
    return take_due_rankings(select(with_later_runs(sweep, history), only), history)[0]


def work_left(sweep: Sweep, history: SweepHistory, only: Sequence[str] = ()) -> WorkLeft:
    """It applies the rankings that are due to `history`."""
    proposal = apply_due_rankings(sweep, history, only)
    searches = SearchTable(proposal, history, Standings(history, [], sweep.objective))
    stages = StageTable.of(proposal, history).waiting() if proposal.stages else []
    return WorkLeft(proposal, list(searches.unfinished()), stages)
