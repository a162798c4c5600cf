"""The `space` of a search: a list of choices or a range for each param, and when each applies."""

import graphlib
from collections.abc import Mapping
from typing import Any

from isorun.config.problems import Problems, brief, listing, suggest
from isorun.config.schema import AxisKeys
from isorun.config.section import Section
from isorun.config.tree import YamlNode, bare
from isorun.model.axis import Axis, Choice, Range, comparable, is_number
from isorun.model.params import as_text

_LARGEST_BOUND = 1e300
_FORMS = "a list of choices, such as [adam, sgd], or a range, such as {min: 1e-5, max: 1e-1, log: true}"


def read_axes(space: YamlNode, others: Mapping[str, list[Any]], problems: Problems) -> dict[str, Axis]:
    """Reads a search space, and returns each param's range or choices by name.

    A param with a `when` condition comes after the params that the condition names. `others` holds the values of the
    params that are not searched.
    """
    nodes = {name: node for name, node in space.value.items() if node.value is not None or not node.text}
    # `nodes` omits params that are set to null. An experiment writes `lr: null` to remove `lr` from the search space
    # that it gets from the sweep file's `defaults`.
    axes = {name: _read_axis(name, node, problems) for name, node in nodes.items()}
    for name, axis in axes.items():
        for problem in filter(None, (_why_condition_is_never_met(axis, other, axes, others) for other in axis.when)):
            problems.add(nodes[name].line, f"`when` of `{name}` {problem}")
    try:
        graph = graphlib.TopologicalSorter({name: list(axis.when) for name, axis in axes.items()})
        return {name: axes[name] for name in graph.static_order() if name in axes}
    except graphlib.CycleError as error:
        circle = dict.fromkeys(error.args[1])
        problems.add(space.line, f"the `when` of {listing(circle)} goes round in a circle; remove one")
        return axes


def _read_axis(name: str, node: YamlNode, problems: Problems) -> Axis:
    """Reads one param's range or choices.

    An invalid one becomes a single choice, so that the rest of the file can still be checked.
    """
    before = problems.count
    axis: Axis | None = None
    if isinstance(node.value, list) and node.value:
        axis = _read_choice(name, node, {}, problems)
    elif not isinstance(node.value, dict):
        hint = "a single value goes under `params`"
        problems.add(node.line, f"`{name}` in `space` must be {_FORMS}, not {node.describe()}; {hint}")
    elif "distribution" in node.value:
        problems.add(node.line, f"`{name}` must be {_FORMS}; `isorun import FILE` converts a W&B sweep file")
    elif {"low", "high"} & node.value.keys():
        problems.add(node.line, f"`{name}`: the bounds of a range are called `min` and `max`")
    else:
        section = Section(node, AxisKeys, problems)
        when = section["when"].data("when", problems) if "when" in section else {}
        when = {other: values if isinstance(values, list) else [values] for other, values in when.items()}
        if "values" in section and any(key in section for key in ("min", "max", "log", "step")):
            problems.add(node.line, f"`{name}` has both `values` and a range; keep one of them")
        elif "values" in section:
            axis = _read_choice(name, section["values"], when, problems)
        elif problems.count == before:
            axis = _read_range(name, section, when)
    return axis or Choice(name=name, choices=[1])


def _read_choice(name: str, node: YamlNode, when: dict[str, list[Any]], problems: Problems) -> Choice:
    choices = node.data(name, problems)
    seen = set()
    words = node.children[0].text.split()
    if len(choices) == 1 and len(words) > 1 and all(is_number(bare(word, node.line).value) for word in words):
        problems.add(node.line, f"`{name}` has one choice, which is text; put commas between its numbers")
    for choice in choices:
        if comparable(choice) in seen:
            problems.add(node.line, f"`{name}` lists {brief(as_text(choice))} twice; remove one")
        seen.add(comparable(choice))
    return Choice(name=name, when=when, choices=sorted(choices) if all(map(is_number, choices)) else choices)


def _read_range(name: str, section: Section, when: dict[str, list[Any]]) -> Range | None:
    low, high, step, log = map(section.get, ("min", "max", "step", "log"))
    if problem := _why_range_is_invalid(low, high, step, log=log):
        section.complain("min", f"`{name}`: {problem}")
        return None
    if all(type(number) is int for number in (low, high, step or 1)):
        return Range(name=name, when=when, low=low, high=high, log=log, step=step or 1)
    return Range(name=name, when=when, low=float(low), high=float(high), log=log, step=step and float(step))


def _why_range_is_invalid(low: float | None, high: float | None, step: float | None, *, log: bool) -> str | None:
    if low is None or high is None:
        return f"`{'min' if low is None else 'max'}` is missing; write {_FORMS}"
    if max(abs(low), abs(high)) > _LARGEST_BOUND:
        return f"a bound may be at most {_LARGEST_BOUND:g} in size"
    if low >= high:
        return "`min` must be below `max`" + ("; a single value goes under `params`" if low == high else "")
    if log and low <= 0:
        return "with `log`, `min` must be above 0. The bounds are real values, such as 1e-5, and not exponents"
    if (type(low), type(high), low, high, step) == (int, int, 0, 1, None):
        return "{min: 0, max: 1} is ambiguous; write {min: 0.0, max: 1.0} for any number between them, or [0, 1]"
    if step and step > high - low:
        return "`step` is wider than the range; lower it"
    return None


def _why_condition_is_never_met(
    axis: Axis, name: str, axes: Mapping[str, Axis], others: Mapping[str, list[Any]]
) -> str | None:
    """Returns why the `when` of `axis` can never match the param `name`, or None if it can."""
    if name not in axes and name not in others:
        return f"names `{name}`, which is not a param{suggest(name, [*axes, *others])}"
    if not axis.when[name]:
        return f"lists no value of `{name}`; add one"
    other = axes.get(name) or Choice(name=name, choices=others[name])
    if isinstance(other, Range) and not other.step:
        return f"names `{name}`, which takes too many values ever to match; give that a list or a `step`"
    # For a param that is not searched, report only a likely typo: a value in `when` that differs from an existing one
    # just in upper and lower case. The user may give the param any other value later.
    spellings = {as_text(value).lower() for value in others.get(name, [])}
    missing = (value for value in axis.when[name] if value is not None and value not in other)
    unknown = [value for value in missing if name in axes or as_text(value).lower() in spellings]
    return f"waits for a value that `{name}` never has: {brief(as_text(unknown[0]))}" if unknown else None
