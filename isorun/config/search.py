"""An experiment's `search` and `early_stop`."""

import itertools
from collections.abc import Iterator, Sequence

from isorun.config import values
from isorun.config.problems import Problems, brief, suggest
from isorun.config.schema import EarlyStopKeys
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.tree import YamlNode
from isorun.model.axis import Choice
from isorun.model.params import Params, as_text
from isorun.model.plan import MAX_TIMED_SETTINGS, EarlyStopRules, Experiment, Search
from isorun.study import search_settings

_USUAL_RULES = EarlyStopRules(behind=3, patience=None, min_delta=0, warmup=1)


def read_early_stop(experiment: Section) -> EarlyStopRules | None:
    if "early_stop" in experiment and isinstance(experiment["early_stop"].value, bool):
        return _USUAL_RULES if experiment["early_stop"].value else None
    if not (section := experiment.section("early_stop", EarlyStopKeys)):
        return None
    if "min_delta" in section and "patience" not in experiment["early_stop"].value:
        section.complain("min_delta", "`min_delta` is for `patience`; add that, or remove it")
    behind, patience, min_delta, warmup = map(section.get, ("behind", "patience", "min_delta", "warmup"))
    return EarlyStopRules(behind, patience, min_delta, warmup, section.parsed("time", values.time_limit))


def read_searches(space: Space, experiment: Experiment, listed_after: int) -> Iterator[Search]:
    """Yields one search for each combination of the experiment's `grid` and `cases`.

    `listed_after` is how many of the sweep file's fixed runs are listed before these searches.
    """
    section = space.search
    assert section
    seeds = space.seeds.at_first
    first = section["first"].children if "first" in section else []
    settings = tuple(_read_first(node, space, section.problems) for node in first)
    for fixed in space.combinations(seeded=False):
        search = Search(
            experiment=experiment,
            fixed=fixed,
            seeds=seeds,
            axes=tuple(space.searched.values()),
            excludes=space.excludes,
            runs=section.get("runs") or (MAX_TIMED_SETTINGS if "time" in section else 1),
            seconds=section.parsed("time", values.time_limit),
            method=section.get("method"),
            seed=section.get("seed"),
            first=settings,
            target=section.get("target"),
            patience=section.get("patience"),
            listed_after=listed_after,
        )
        if not experiment.after and next(search_settings.new_settings(search, ()), None) is None:
            section.complain("space", f"`exclude` or `batch` rules out every setting of `{search.label}`; narrow it")
        yield search


def _read_first(node: YamlNode, space: Space, problems: Problems) -> Params:
    """Returns one setting from `search.first`, the list of settings to try before any other.

    It reports values that `space` does not allow. The search chooses any params that the setting leaves out.
    """
    setting: Params = node.data("first", problems)
    for name, value in setting.items():
        if (axis := space.searched.get(name)) is None:
            problems.add(node.line, f"`first` names `{name}`, which is not in `space`{suggest(name, space.searched)}")
        elif value not in axis:
            fix = "widen `space`, or run that setting as an experiment of its own"
            problems.add(node.line, f"`first` has `{name}: {brief(as_text(value))}`, which `space` lacks; {fix}")
        elif axis.when.keys() & space.searched.keys() - setting.keys() or (
            axis.when.keys() <= setting.keys() and not axis.applies_to(setting)
        ):
            problems.add(node.line, f"`first` sets `{name}`, but not so that its `when` holds; add or correct that")
        elif isinstance(axis, Choice):
            # Use the value as `space` lists it, such as 1 where `first` has 1.0, or the same setting would get two run
            # ids.
            setting[name] = axis.choices[axis.index(value) or 0]
    return setting


def is_same_search(first: Search, second: Search) -> bool:
    """Returns whether two searches have the same identity and fixed params.

    A param that either of them searches is not compared.
    """
    if first.experiment.identity_hash != second.experiment.identity_hash:
        return False
    free = {*first.experiment.searched, *second.experiment.searched}
    return search_settings.fixed_part(first.fixed, free) == search_settings.fixed_part(second.fixed, free)


def check_searches_differ(searches: Sequence[Search], problems: Problems, lines: dict[Experiment, int]) -> None:
    """Refuses two searches with the same experiment and fixed params, which the journal could not tell apart."""
    for experiment, other in itertools.combinations(lines, 2):
        if experiment.identity_hash == other.identity_hash:
            ours, theirs = ([search for search in searches if search.experiment is it] for it in (experiment, other))
            free = {*experiment.searched, *other.searched}
            taken = {search_settings.fixed_part(search.fixed, free) for search in ours}
            if any(search_settings.fixed_part(search.fixed, free) in taken for search in theirs):
                problems.add(lines[other], f"the search `{other.name}` is listed twice; tell them apart with `name`")
