"""An experiment's params, grid, cases, seeds, excludes and searched params, and the combinations that they make."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any

from isorun.config.axes import read_axes
from isorun.config.problems import brief, suggest
from isorun.config.schema import SearchKeys
from isorun.config.section import Section
from isorun.config.seeds import read_seeds
from isorun.config.tree import YamlNode
from isorun.model.axis import Axis, Choice, comparable
from isorun.model.params import Params, as_text


class Space:
    """An experiment's params and the values that each takes, from `params`, `grid`, `cases` and `search`."""

    def __init__(self, section: Section, parent: "Space | None" = None, *, inherits: bool = False) -> None:
        self._section = section
        self.parent = parent
        self._inherited = parent.names if parent and inherits else ()
        self.fixed: Params = self._plain_value_of("params") or {}
        self.cases: list[Params] = self._plain_value_of("cases") or [{}]
        self.depth: int = parent.depth + 1 if parent else 0
        self.seeds = read_seeds(section, self.depth, parent.used_seeds() if parent else ())
        self.axes = self._read_axes()
        self.search = section.section("search", SearchKeys)
        self.searched = self._read_searched()
        seed = ["seed"] if "seeds" in section else []
        in_grid = (name for name in self.axes if name not in seed)
        self.swept = tuple(dict.fromkeys(itertools.chain(*self.cases, in_grid, self.searched, seed)))
        self.own_names = tuple(dict.fromkeys([*self.fixed, *self.swept]))
        self.names: tuple[str, ...] = tuple(dict.fromkeys([*self._inherited, *self.own_names]))
        self.has_dotted_names = any("." in name for name in self.names)
        in_every_case = {name for name in self.cases[0] if all(name in case for case in self.cases)}
        unconditional = (name for name, axis in self.searched.items() if not axis.when)
        self.in_every_run = {*self.fixed, *self.axes, *in_every_case, *unconditional}
        self.in_every_run |= parent.in_every_run if parent and inherits else set()
        self.is_seeded: bool = bool(seed) or bool(
            parent and inherits and parent.is_seeded and "seed" not in self.own_names
        )

    @property
    def seed_param(self) -> str:
        """Returns the name of the param that passes the seed.

        It is "" for `seed_param: false`. No param is then passed, but isorun still seeds random, NumPy and torch.
        """
        written = self._section.get("seed_param")
        return "seed" if written is True else written or ""

    @property
    def size(self) -> int:
        """Returns the number of runs, before `exclude` drops any.

        A race counts with its largest number of seeds, and a search without `runs` as one setting.
        """
        settings: int = (self.search and self.search.get("runs")) or 1
        points = math.prod(len(values) for name, values in self.axes.items() if name != "seed")
        return len(self.cases) * points * settings * len(self.seeds.values or self.axes.get("seed", [0]))

    @property
    def excludes(self) -> tuple[Params, ...]:
        return tuple(self._section.get("exclude") or ())

    @property
    def weight(self) -> int:
        """Returns roughly how many characters the params of all combinations take."""
        grid = self._section["grid"].children if "grid" in self._section else []
        lists = [*grid, *([self._section["cases"]] if "cases" in self._section else [])]
        fixed = self._section["params"].weight if self.fixed else 0
        return self.size * (fixed + sum(node.weight // max(1, len(node.children)) for node in lists))

    def values(self, name: str) -> list[Any]:
        """Returns the values that a param can take, or the bounds of its range."""
        if axis := self.searched.get(name):
            return axis.choices if isinstance(axis, Choice) else [axis.low, axis.high]
        return self._listed_values(name)

    def used_seeds(self) -> list[Any]:
        """Returns the seeds of this experiment and of all the experiments before it in the chain of `after`."""
        names = (name for name in ("seed", self.seed_param) if name in self.names)
        own = [*self.seeds.values, *(value for name in names for value in self.values(name))]
        return own + (self.parent.used_seeds() if self.parent else [])

    def line_of(self, param: str) -> int:
        """Returns the line of the sweep file that sets a param, or else the experiment's first line."""
        section = self._section
        holders = [section[key] for key in ("grid", "params") if key in section]
        holders += section["cases"].children if "cases" in section else []
        holders += [self.search["space"]] if self.search and self.searched else []
        return next((holder.value[param].line for holder in holders if param in holder.value), section.line)

    def _listed_values(self, name: str) -> list[Any]:
        """Returns a param's values from `grid`, `seeds`, `cases` or `params`, or those that it inherits."""
        if self.parent and name in self._inherited and name not in {*self.fixed, *self.axes, *self.cases[0]}:
            return self.parent.values(name)
        written = self.axes.get(name) or [case.get(name, self.fixed.get(name)) for case in self.cases]
        return [meant for value in written for meant in self._expand_parent_param(value)] if self.parent else written

    def _expand_parent_param(self, value: Any) -> list[Any]:
        """Returns the parent's values of NAME if `value` is `{parent.params.NAME}`, or else `[value]`."""
        whole = isinstance(value, str) and re.fullmatch(r"\{parent\.params\.([^{}]*)\}", value)
        return self.parent.values(whole[1]) if whole and self.parent and whole[1] in self.parent.names else [value]

    def combinations(self, *, seeded: bool = True) -> Iterator[Params]:
        """Yields the params of each combination of `grid`, `cases` and seeds that `exclude` does not drop.

        With `seeded=False`, `seeds` is left out. It also reports any `exclude` that matches no run. Searched and
        inherited params have no value yet, so an `exclude` that names such a param is applied only when the runs are
        made.
        """
        later = {*self.searched, *(["seed"] if "seeds" in self._section and not seeded else [])}
        later |= {*self._inherited} - {*self.own_names}
        axes = {name: values for name, values in self.axes.items() if name not in later}
        excludes = self._read_excludes()
        for names in [names for names in excludes if not later.isdisjoint(names)]:
            for exclude in excludes.pop(names).values():
                if why := self._why_unmatched(exclude):
                    self._section.problems.add(exclude.line, f"this `exclude` matches no run{why}")
        matched: set[int] = set()
        for case, point in itertools.product(self.cases, itertools.product(*axes.values())):
            params = self.fixed | case | dict(zip(axes, point, strict=True))
            matches = {
                id(node)
                for names, by_values in excludes.items()
                if (node := by_values.get(tuple(comparable(params.get(name)) for name in names)))
            }
            matched |= matches
            if not matches:
                yield params
        for node in (node for by_values in excludes.values() for node in by_values.values()):
            if id(node) not in matched:
                why = self._why_unmatched(node) or ": no run has these values together; correct or remove it"
                self._section.problems.add(node.line, f"this `exclude` matches no run{why}")

    def _plain_value_of(self, key: str) -> Any:
        """Returns the plain value under a key of the experiment, or None if it has no such key."""
        return self._section[key].data(key, self._section.problems) if key in self._section else None

    def _read_axes(self) -> dict[str, list[Any]]:
        """Returns {param: list of values} for `grid`, plus `seed` if the experiment has `seeds`."""
        section = self._section
        axes = {}
        for name, node in (section["grid"].value if "grid" in section else {}).items():
            if node.value is None and node.text:  # an explicit null removes a grid param that `defaults` has
                continue
            axes[name] = node.data(name, section.problems)
            if not isinstance(node.value, list) or not node.value:
                message = f"`{name}` in `grid` must be a list of values, such as [1, 2], not {node.describe()}"
                section.problems.add(node.line, f"{message}; a single value goes under `params`")
                axes[name] = [None]
        if "seeds" in section:
            if "seed" in axes:
                section.complain("seeds", "`seeds` sets the param `seed`, which `grid` sweeps too; keep one of them")
            axes["seed"] = list(self.seeds.at_first)
        for name in sorted(axes.keys() & set().union(*self.cases)):
            section.complain("cases", f"`{name}` is set by `cases` and swept as well; keep one of them")
        return axes

    def _read_searched(self) -> dict[str, Axis]:
        """Checks the `search` key, and returns the range or the choices of each param in its `space`."""
        if not (search := self.search):
            return {}
        # Check here that `runs` and `space` are given. The schema cannot require them, since they may come from
        # `defaults`.
        written = self._section["search"].value
        if all(key not in written or written[key].value is None for key in ("runs", "time")):
            search.complain("runs", "`search` needs `runs`, the number of settings to try, or a `time`")
        if "space" not in search or not isinstance(search["space"].value, dict):
            search.refuse("space", written.get("space", YamlNode(None, search.line)))
            return {}
        others = {
            name: self._listed_values(name)
            for name in itertools.chain(self._inherited, self.fixed, *self.cases, self.axes)
        }
        axes = read_axes(search["space"], others, search.problems)
        if not axes:
            search.complain("space", "`space` names no param; add one, or write `search: null`")
        for name in sorted(axes.keys() & {*self.axes, *itertools.chain(*self.cases)}):
            search.complain(
                "space", f"`{name}` is searched, and set by `grid`, `cases` or `seeds` too; keep one of them"
            )
        return axes

    def _read_excludes(self) -> dict[tuple[str, ...], dict[Hashable, YamlNode]]:
        """Returns the items of `exclude` as {param names: {their values: the item's node}}.

        A run then needs one lookup for each set of names, however many items there are.
        """
        excludes: dict[tuple[str, ...], dict[Hashable, YamlNode]] = {}
        if "exclude" in self._section:
            for node in self._section["exclude"].children:
                pattern = node.data("exclude", self._section.problems)
                if unknown := [name for name in pattern if name not in self.names]:
                    hint = suggest(unknown[0], self.names)
                    self._section.problems.add(node.line, f"`exclude` names `{unknown[0]}`, which is not a param{hint}")
                else:
                    excludes.setdefault(tuple(pattern), {})[tuple(map(comparable, pattern.values()))] = node
        return excludes

    def _why_unmatched(self, exclude: YamlNode) -> str:
        """Returns why an item of `exclude` matches no run, as text to append to the error.

        Returns "" if each of its values is possible on its own.
        """
        for name, value in exclude.plain().items():
            taken = self.values(name)
            axis = self.searched.get(name)
            is_possible = (value in axis or bool(axis.when)) if axis else comparable(value) in map(comparable, taken)
            if not is_possible:
                return f": `{name}` is never {brief(as_text(value))}, only {brief(as_text(taken))}"
        return ""
