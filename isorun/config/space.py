"""An experiment's params, grid, cases, seeds and excludes, and the combinations that they make."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

from isorun.config.problems import brief, suggest
from isorun.config.section import Section
from isorun.config.tree import YamlNode
from isorun.model.plan import Params, as_text


class Space:
    def __init__(self, section: Section) -> None:
        self._section = section
        self.fixed: Params = self._data("params") or {}
        self.cases: list[Params] = self._data("cases") or [{}]
        self.axes = self._read_axes()
        self.swept = tuple(dict.fromkeys(itertools.chain(*self.cases, self.axes)))
        self.names = tuple(dict.fromkeys([*self.fixed, *self.swept]))
        self.has_dotted_names = any("." in name for name in self.names)
        in_every_case = {name for name in self.cases[0] if all(name in case for case in self.cases)}
        self.in_every_run = {*self.fixed, *self.axes, *in_every_case}

    @property
    def size(self) -> int:
        """How many combinations there are before `exclude`."""
        return len(self.cases) * math.prod(map(len, self.axes.values()))

    @property
    def weight(self) -> int:
        """Roughly how many characters the params of all combinations take."""
        grid = self._section["grid"].children if "grid" in self._section else []
        lists = [*grid, *([self._section["cases"]] if "cases" in self._section else [])]
        fixed = self._section["params"].weight if self.fixed else 0
        return self.size * (fixed + sum(node.weight // max(1, len(node.children)) for node in lists))

    def values(self, name: str) -> list[Any]:
        return self.axes.get(name) or [case.get(name, self.fixed.get(name)) for case in self.cases]

    def combinations(self) -> Iterator[Params]:
        excludes = self._read_excludes()
        matched: set[int] = set()
        for case, point in itertools.product(self.cases, itertools.product(*self.axes.values())):
            params = self.fixed | case | dict(zip(self.axes, point, strict=True))
            matches = {
                id(node)
                for names, by_values in excludes.items()
                if (node := by_values.get(tuple(_comparable(params.get(name)) for name in names)))
            }
            matched |= matches
            if not matches:
                yield params
        for node in (node for by_values in excludes.values() for node in by_values.values()):
            if id(node) not in matched:
                self._section.problems.add(node.line, f"this `exclude` matches no run{self._why_unmatched(node)}")

    def _data(self, key: str) -> Any:
        return self._section[key].data(key, self._section.problems) if key in self._section else None

    def _read_axes(self) -> dict[str, list[Any]]:
        section, axes = self._section, {}
        for name, node in (section["grid"].value if "grid" in section else {}).items():
            if node.value is None and node.text:  # an explicit null takes a default's axis away
                continue
            axes[name] = node.data(name, section.problems)
            if not isinstance(node.value, list) or not node.value:
                message = f"`{name}` in `grid` must be a list of values, such as [1, 2], not {node.describe()}"
                section.problems.add(node.line, f"{message}; a single value goes under `params`")
                axes[name] = [None]
        if "seeds" in section:
            if "seed" in axes:
                section.complain("seeds", "`seeds` sets the param `seed`, which `grid` sweeps too; keep one of them")
            axes["seed"] = section.get("seeds")
        for name in sorted(axes.keys() & set().union(*self.cases)):
            section.complain("cases", f"`{name}` is set by `cases` and swept as well; keep one of them")
        return axes

    def _read_excludes(self) -> dict[tuple[str, ...], dict[Hashable, YamlNode]]:
        """Grouped by the params that they name, so that many excludes cost no more than one."""
        excludes: dict[tuple[str, ...], dict[Hashable, YamlNode]] = {}
        for node in self._section["exclude"].children if "exclude" in self._section else []:
            pattern = node.data("exclude", self._section.problems)
            if unknown := [name for name in pattern if name not in self.names]:
                hint = suggest(unknown[0], self.names)
                self._section.problems.add(node.line, f"`exclude` names `{unknown[0]}`, which is not a param{hint}")
            else:
                excludes.setdefault(tuple(pattern), {})[tuple(map(_comparable, pattern.values()))] = node
        return excludes

    def _why_unmatched(self, exclude: YamlNode) -> str:
        for name, value in exclude.plain().items():
            taken = self.values(name)
            if _comparable(value) not in map(_comparable, taken):
                return f": `{name}` is never {brief(as_text(value))}, only {brief(as_text(taken))}"
        return ": no run has these values together; correct or remove it"


def _comparable(value: Any) -> Hashable:
    """Equal where the author would say so: 1 matches 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    return (bool, value) if isinstance(value, bool) else value
