"""The runs of the experiments that come `after` another. They follow from the file and the journal."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from msgspec import structs

from isorun.model.history import SweepHistory
from isorun.model.plan import Experiment, Params, Run, Search, Stage, Sweep, as_text, canonical, map_texts, without_seed
from isorun.policy.search_settings import is_allowed, proposals_by_search, runs_of, with_proposed_runs

# `{parent.parent.dir}` is the folder of the parent's parent.
PARENT_PLACEHOLDER = re.compile(r"(?<![${])\{((?:parent\.)+)([^{}]*)\}")


def with_later_runs(sweep: Sweep, history: SweepHistory) -> Sweep:
    """The file's runs, and those that its searches and stages have made so far."""
    sweep = with_proposed_runs(sweep, history)
    if not sweep.stages:
        return sweep
    runs, searches = with_stage_runs(sweep.runs, sweep.searches, sweep.stages, history)
    return structs.replace(sweep, runs=runs, searches=searches)


def with_stage_runs(
    runs: Sequence[Run], searches: Sequence[Search], stages: Sequence[Stage], history: SweepHistory
) -> tuple[list[Run], list[Search]]:
    """In place of any that stages had made before."""
    listed = {run.id: run for run in runs if not run.parent}
    all_searches = [search for search in searches if not search.parent]
    for stage in stages:
        parents = _parents(stage, [run for run in listed.values() if run.experiment is stage.follows], history)
        found = [search for parent in parents for search in searches_after(stage, parent)]
        proposed = proposals_by_search(found, history).items() if found else ()
        new = [run for parent in parents for run in runs_after(stage, parent)]
        new += (run for search, settings in proposed for one in settings for run in runs_of(search, one.params))
        listed |= {run.id: run for run in new if run.id not in listed}
        all_searches += found
    return list(listed.values()), all_searches


def runs_after(stage: Stage, parent: Run) -> list[Run]:
    points = (_params_after(stage, parent, point) for point in stage.points)
    return [
        Run.of(stage.experiment, one, parent) for one in points if is_allowed(stage.experiment, stage.excludes, one)
    ]


def searches_after(stage: Stage, parent: Run) -> list[Search]:
    return [
        structs.replace(one, fixed=_params_after(stage, parent, one.fixed), parent=parent) for one in stage.searches
    ]


def setting_of(run: Run) -> Hashable:
    """The same for runs that differ only in their seeds, or in their parents' seeds."""
    params = canonical(without_seed(run.params))
    return run.experiment.identity_hash, params, run.parent and setting_of(run.parent)


def parent_key(experiment: Experiment, parent: Run) -> Hashable:
    """The same for parents of which only one is followed."""
    return setting_of(parent) if experiment.after and experiment.after.once_per_setting else parent.id


def _parents(stage: Stage, candidates: list[Run], history: SweepHistory) -> list[Run]:
    finished = {run.id: run for run in candidates if run.id in history.runs and history.runs[run.id].status == "ok"}
    if top := stage.after.top:
        best = (id for setting in history.rankings.get(stage.after.name, [])[:top] for id in setting)
        finished = {id: finished[id] for id in best if id in finished}
    if not stage.after.once_per_setting:
        return list(finished.values())
    by_setting = defaultdict(list)
    for run in finished.values():
        by_setting[setting_of(run)].append(run)
    # One that has been followed stays the parent, even if an earlier seed finishes later.
    identity = stage.experiment.identity_hash
    followed = {run.plan.parent for run in history.runs.values() if run.plan.experiment == identity}
    return [next((run for run in seeds if run.id in followed), seeds[0]) for seeds in by_setting.values()]


def _params_after(stage: Stage, parent: Run, own: Params) -> Params:
    own = dict(map_texts(own, lambda text: _with_parent_params(text, parent)))
    if not stage.after.inherit:
        return own
    kept = {name: value for name, value in parent.params.items() if name != "seed" or not stage.after.once_per_setting}
    return dict(_merged(map_texts(kept, seen_from_child), own))


def seen_from_child(text: str) -> str:
    """What a run calls its parent is its child's `parent.parent`."""
    return PARENT_PLACEHOLDER.sub(lambda one: f"{{parent.{one[0][1:]}", text)


def _with_parent_params(text: str, parent: Run) -> Any:
    """Folders and ids stay placeholders, so that a run's id does not depend on where the output lies."""

    def value_of(placeholder: re.Match[str]) -> Any:
        if not placeholder[2].startswith("params."):
            return placeholder[0]
        return ancestor_params(parent, placeholder[1].count(".")).get(placeholder[2].removeprefix("params."))

    if whole := PARENT_PLACEHOLDER.fullmatch(text):
        return value_of(whole)
    return PARENT_PLACEHOLDER.sub(lambda one: as_text(value_of(one)), text)


def ancestor_params(parent: Run, generations: int) -> Params:
    """With their placeholders as the child of `parent` would write them."""
    params = parent.params if generations == 1 or not parent.parent else ancestor_params(parent.parent, generations - 1)
    return dict(map_texts(params, lambda text: seen_from_child(text).replace("{run_dir}", "{parent.dir}")))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from texts_in(item)


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {name: _merged(base.get(name), value) for name, value in over.items()}
