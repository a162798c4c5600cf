"""Tracks the progress of each experiment that a stage names in `after`."""

from collections.abc import Sequence

from isorun.model.plan import Run, Stage
from isorun.study.choice import FinalRanking
from isorun.study.search_progress import SearchProgress


class Followed:
    """Tracks the unfinished work of an experiment that one or more stages follow with `after`.

    Experiments that share a name are tracked together. `is_complete` is set once none of their results can change.
    """

    def __init__(self, name: str, turn: int) -> None:
        # `turn` is this experiment's place in the order of processing, which puts each experiment before the stages
        # that follow it.
        self.name, self.turn = name, turn
        self.stages: list[Stage] = []
        self.runs: list[Run] = []
        self.unsettled: set[str] = set()  # runs that have not ended, or whose metrics must be read again
        self.searching: set[SearchProgress] = set()
        self.waits_for: set[str] = set()  # unfinished experiments whose runs may yet add runs to this one
        self.newly_ok: list[Run] = []
        # Runs and searches of later stages, made for the parents that `top` chose earlier. They wait until this
        # experiment is complete and `top` has chosen again.
        self.held: list[Run | SearchProgress] = []
        self.has_earlier_choice = False
        self.is_complete = False
        self.choice: FinalRanking | None = None


def followed_names(all_stages: Sequence[Stage]) -> dict[str, Followed]:
    """Returns, for each name that `after` mentions, the stages that follow it.

    The stages must be in the order in which they run.
    """
    followed: dict[str, Followed] = {}
    for stage in all_stages:
        if stage.after.name not in followed:
            followed[stage.after.name] = Followed(stage.after.name, len(followed))
        followed[stage.after.name].stages.append(stage)
    for stage in all_stages:
        if stage.experiment.name in followed:
            followed[stage.experiment.name].waits_for.add(stage.after.name)
    return followed
