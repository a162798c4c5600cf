"""The settings of a search: which ones its space holds, and which of the journal's proposals are its own."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from isorun.model.axis import Axis, comparable
from isorun.model.entries import SettingProposed
from isorun.model.history import SweepHistory
from isorun.model.params import Params, canonical
from isorun.model.plan import Experiment, Run, Search

_MAX_EXCLUDED = 100_000  # after this many excluded settings in a row, the space counts as used up


def setting_at(search: Search, positions: Sequence[float], given: Params | None = None) -> Params:
    """Returns the setting that has these coordinates in the search space.

    `positions` holds one coordinate for each searched param. A param that is in `given` takes its value from `given`
    instead.
    """
    setting = dict(search.fixed)
    for axis, position in zip(search.axes, positions, strict=True):
        if axis.applies_to(setting):
            setting[axis.name] = given[axis.name] if given and axis.name in given else axis.value_at(position)
    return setting


def matches(params: Params, partial: Params) -> bool:
    """Returns whether the params have all the values that `partial` gives."""
    return all(comparable(params.get(name)) == comparable(value) for name, value in partial.items())


def runs_of(search: Search, setting: Params) -> list[Run]:
    """Returns a setting's runs, one for each seed.

    It leaves out runs that match `exclude`, and those for which the experiment's `batch` rules allow no batch size.
    """
    seeded = [setting | {"seed": seed} for seed in search.seeds] or [setting]
    kept = (params for params in seeded if is_allowed(search.experiment, search.excludes, params))
    return [Run.of(search.experiment, params, search.parent) for params in kept]


def is_allowed(experiment: Experiment, excludes: Sequence[Params], params: Params) -> bool:
    """Returns whether no `exclude` matches these params, and the rules under `batch` allow a size for them."""
    if batch := experiment.batch:
        sizes = (params.get(name) for name in (batch.param, batch.accumulate or batch.param))
        if not all(type(size) is int for size in sizes) or not batch.allowed(params):
            return False
    return not any(matches(params, exclude) for exclude in excludes)


def is_new(search: Search, setting: Params, taken: Container[str]) -> bool:
    """Returns whether a setting has runs, and none of their ids is in `taken`."""
    runs = runs_of(search, setting)
    return bool(runs) and not any(run.id in taken for run in runs)


def new_settings(search: Search, taken: Container[str]) -> Iterator[Params]:
    """Yields every setting that has not been tried, in a fixed order."""
    excluded = 0
    for setting in _all_settings_from(search, search.fixed, search.axes):
        excluded = 0 if (runs := runs_of(search, setting)) else excluded + 1
        if excluded > _MAX_EXCLUDED:
            return
        if runs and not any(run.id in taken for run in runs):
            yield setting


def count_left(search: Search, tried: int, taken: Container[str]) -> int:
    """Returns how many more settings a search will try, unless it ends early.

    That is what remains of its `runs` budget after `tried` settings, or fewer if its space runs out. `taken` holds the
    ids of the runs that exist already.
    """
    wanted = max(0, search.runs - tried)
    at_least = math.prod(axis.size for axis in search.axes if not axis.when)
    if at_least > 2 * search.runs and not search.excludes:  # a large space without excludes need not be counted
        return wanted
    return sum(1 for _ in itertools.islice(new_settings(search, taken), wanted))


def _all_settings_from(search: Search, setting: Params, axes: Sequence[Axis]) -> Iterator[Params]:
    """Yields `setting` extended with each combination of values of `axes`, the params still to choose.

    A partial setting that already matches an `exclude` is not extended.
    """
    open_names = {"seed", *(axis.name for axis in axes)}
    if any(open_names.isdisjoint(exclude) and matches(setting, exclude) for exclude in search.excludes if axes):
        return
    if not axes:
        yield setting
    elif not axes[0].applies_to(setting):
        yield from _all_settings_from(search, setting, axes[1:])
    else:
        for value in axes[0].values():
            yield from _all_settings_from(search, setting | {axes[0].name: value}, axes[1:])


def _varying_names(experiment: Experiment, searched: Sequence[str]) -> set[str]:
    """Returns the params to ignore when matching a proposal in the journal to its search.

    These are the params that the experiment searches now, plus those in `searched` that no grid now sweeps. `searched`
    names the params that were searched when the proposal was made, as the user may since have moved one between
    `params` and `space`.
    """
    return {*experiment.searched, *(name for name in searched if name not in experiment.swept)}


def fixed_part(params: Params, free: Container[str]) -> str:
    """Returns the params that a search does not vary, as text that can be compared."""
    return canonical({name: value for name, value in params.items() if name not in free})


def proposals_by_search(searches: Sequence[Search], history: SweepHistory) -> dict[Search, list[SettingProposed]]:
    """Returns the journal's proposals that belong to each search.

    They have its experiment, parent and fixed params. A proposal whose runs are all pending or interrupted is left out
    if it is outside the current `space`.
    """
    by_identity: dict[tuple[str, str | None], list[Search]] = defaultdict(list)
    for search in searches:
        by_identity[search.experiment.identity_hash, search.parent.id if search.parent else None].append(search)

    @functools.cache
    def by_fixed_params(
        identity: tuple[str, str | None], searched: tuple[str, ...]
    ) -> list[tuple[set[str], dict[str, Search]]]:
        """Returns each such experiment's varying params, and its searches keyed by the other params."""
        tables = []
        for experiment, siblings in itertools.groupby(by_identity[identity], key=lambda search: search.experiment):
            varying = _varying_names(experiment, searched)
            tables.append((varying, {fixed_part(search.fixed, varying): search for search in siblings}))
        return tables

    def owner_of(proposed: SettingProposed) -> Search | None:
        tables = reversed(by_fixed_params((proposed.experiment, proposed.parent), proposed.searched))
        return next(filter(None, (table.get(fixed_part(proposed.params, varying)) for varying, table in tables)), None)

    owned: dict[Search, list[SettingProposed]] = {search: [] for search in searches}
    for identity in list(by_identity):
        for proposed in history.proposals.get(identity, {}).values():
            if (owner := owner_of(proposed)) and (
                not _is_waiting_to_run(proposed, history) or _is_in_search_space(owner, proposed.params)
            ):
                owned[owner].append(proposed)
    return owned


def _is_waiting_to_run(proposed: SettingProposed, history: SweepHistory) -> bool:
    return all(history.runs[id].status in ("pending", "interrupted") for id in proposed.runs if id in history.runs)


def _is_in_search_space(search: Search, setting: Params) -> bool:
    active = [axis for axis in search.axes if axis.applies_to(setting)]
    given = {axis.name: setting[axis.name] for axis in active if axis.name in setting and setting[axis.name] in axis}
    return len(given) == len(active) and canonical(search.fixed | given) == canonical(setting)
