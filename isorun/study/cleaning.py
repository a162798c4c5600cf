"""Which runs' files may still be needed, and so are not for `isorun clean` to delete."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from isorun.model.history import RunHistory, SweepHistory
from isorun.model.metrics import mean_of
from isorun.model.outcome import ENDED_WELL
from isorun.model.plan import Experiment, Run
from isorun.study.agenda import Agenda
from isorun.study.ranking import RankedSetting, Ranking


def needed_for_work(agenda: Agenda, history: SweepHistory) -> set[str]:
    """Returns the ids of the runs whose files unfinished or future work could still read.

    These are unfinished runs, runs that a stage could yet follow, the parents of failed runs and open searches, and the
    ancestors of all these.
    """
    awaited = awaited_names(agenda)
    needed = [run for run in agenda.runs.values() if run.name in awaited or not agenda.has_ended(run)]
    for run in agenda.runs.values():
        if run.parent and history.of(run).status not in ENDED_WELL:
            needed.append(run.parent)
    needed += (
        progress.search.parent for progress in agenda.searches.values() if progress.left and progress.search.parent
    )
    # An edit may have taken a run out of the file while it runs.
    running = {id for id, run in history.runs.items() if run.status == "running"}
    return _with_ancestors(running | {run.id for run in needed}, history)


def awaited_names(agenda: Agenda) -> set[str]:
    """Returns the names of the unfinished experiments that a stage follows, and may yet take parents from."""
    return {stage.after.name for stage in agenda.sweep.stages if agenda.stages.waits(stage)}


def among_the_best(agenda: Agenda, ranking: Ranking, history: SweepHistory, keep: int) -> set[str]:
    """Returns the runs that are or may yet be among their experiment's `keep` best settings, and their ancestors."""
    if not keep:
        return set()
    by_experiment: dict[Experiment, list[Run]] = defaultdict(list)
    for run in agenda.in_order():
        by_experiment[run.experiment].append(run)
    best: set[str] = set()
    unranked: set[str] = set()
    for runs in by_experiment.values():
        rows = ranking.of_settings(map(history.of, runs))
        best.update(run.plan.id for run in _possibly_best(rows, keep, ranking))
        unranked.update(run.plan.id for run in _without_objective(rows))
    return _with_ancestors(best, history) | unranked


def _possibly_best(rows: list[RankedSetting], keep: int, ranking: Ranking) -> Iterator[RunHistory]:
    """Yields the runs of the settings that could end up among the `keep` best.

    A setting with an unfinished seed is always yielded, and does not count towards `keep`.
    """
    places: dict[str, RankedSetting] = {}
    for row in rows:
        setting = row.all_seeds[0].plan.id
        if not all(run.has_ended for run in row.all_seeds):
            yield from row.all_seeds
        elif len(places) < keep or setting in places:
            places.setdefault(setting, row)
            yield from row.all_seeds
        elif _could_rise_above(row, list(places.values())[-1], ranking):
            yield from row.all_seeds


def _could_rise_above(row: RankedSetting, last_kept: RankedSetting, ranking: Ranking) -> bool:
    """Returns whether a setting would beat `last_kept` if its flawed seeds were run again.

    That is so if some of its seeds failed or ran other code, and the mean of its usable values is better.
    """
    if len(row.runs) == len(row.all_seeds) and all(run.status in ENDED_WELL for run in row.all_seeds):
        return False
    outcomes = (outcome for outcome in map(ranking.outcome, row.all_seeds) if outcome.is_sound)
    values = [outcome.value for outcome in outcomes if outcome.value is not None]
    return bool(values) and (last_kept.mean is None or ranking.score(mean_of(values)) < ranking.score(last_kept.mean))


def _without_objective(rows: list[RankedSetting]) -> Iterator[RunHistory]:
    """Yields the finished runs of settings that log no objective, such as one that prepares data.

    Their files are kept, since nothing shows them to be worse than other runs.
    """
    with_value = {row.all_seeds[0].plan.id for row in rows if row.mean is not None}
    for row in rows:
        if row.all_seeds[0].plan.id not in with_value:
            yield from row.finished


def _with_ancestors(ids: Iterable[str], history: SweepHistory) -> set[str]:
    found: set[str] = set()
    for id in ids:
        ancestor: str | None = id
        while ancestor and ancestor not in found:
            found.add(ancestor)
            ancestor = history.runs[ancestor].plan.parent if ancestor in history.runs else None
    return found
