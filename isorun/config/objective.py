"""A sweep's `objective`."""

from collections.abc import Callable

from isorun.config.schema import BoundKeys, ObjectiveKeys
from isorun.config.section import Section
from isorun.config.tree import YamlNode
from isorun.model.plan import Objective, Requirement
from isorun.model.units import parse_duration, parse_size

_PARSERS: dict[str, Callable[[str], float]] = {
    "seconds": parse_duration,
    "peak_gpu_bytes": parse_size,
    "peak_host_bytes": parse_size,
}


def read_objective(top: Section) -> Objective | None:
    if not (section := top.section("objective", ObjectiveKeys)):
        return None
    written = section["require"].value if "require" in section else {}
    if not isinstance(written, dict):
        section.refuse("require", section["require"])
        written = {}
    require = tuple(_read_requirement(name, node, section) for name, node in written.items())
    return Objective(section.get("metric"), section.get("goal"), section.get("at"), section.get("window"), require)


def _read_requirement(name: str, node: YamlNode, objective: Section) -> Requirement:
    if not isinstance(node.value, dict) or not node.value:
        objective.problems.add(node.line, f"`{name}` in `require` needs its bounds, as in `{name}: {{max: 10}}`")
        return Requirement(name, None, None)
    section = Section(node, BoundKeys, objective.problems)
    low, high = (_read_bound(section, key, _PARSERS.get(name, _refuse_text)) for key in ("min", "max"))
    if low is not None and high is not None and low > high:
        section.complain("max", f"no run can meet the requirement for `{name}`, whose `max` is below its `min`")
    return Requirement(name, low, high)


def _read_bound(section: Section, key: str, parse: Callable[[str], float]) -> float | None:
    value: float | str | None = section.get(key)
    return section.parsed(key, parse) if isinstance(value, str) else value


def _refuse_text(text: str) -> float:
    """Raises ValueError, for a bound that must be a plain number."""
    raise ValueError(f"{text!r} is not a number; write it in the unit in which the metric is logged")
