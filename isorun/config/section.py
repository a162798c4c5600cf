"""One mapping of a sweep file, checked against its keys in the schema."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec

from isorun.config.problems import Problems, brief, listing, suggest
from isorun.config.schema import EarlyStopKeys, ExperimentKeys, SearchKeys, SweepKeys
from isorun.config.tree import YamlNode

T = TypeVar("T")


class _Key(NamedTuple):
    """What the schema says about one key. `shape` describes its values for error messages."""

    type: Any
    shape: str
    default: Any


@functools.cache
def _keys(schema: type[msgspec.Struct]) -> dict[str, _Key]:
    """Returns the type, description and default of each key that a schema allows, by the key's name."""
    return {
        field.encode_name: _Key(field.type, _description_of_values(field.type), field.default)
        for field in msgspec.structs.fields(schema)
    }


def _description_of_values(annotation: Any) -> str:
    """Returns the schema's description of a key's values, such as "a whole number, 1 or more"."""
    return next(str(meta.extra["shape"]) for meta in get_args(annotation)[1:] if meta.extra)


def _holds_sections(annotation: Any) -> bool:
    """Returns whether a key of this type can hold a nested mapping with its own schema, as `batch` does."""
    return hasattr(annotation, "__struct_fields__") or any(map(_holds_sections, get_args(annotation)))


def _choices(annotation: Any) -> list[str]:
    """Returns the strings that a type such as `Literal["min", "max"]` allows."""
    return (
        [annotation]
        if isinstance(annotation, str)
        else [choice for arg in get_args(annotation) for choice in _choices(arg)]
    )


class Section:
    """One mapping of a sweep file, such as an experiment or its `batch`.

    Each key is checked separately, so that all mistakes are reported. A key with a wrong value is then treated as
    absent.
    """

    def __init__(self, node: YamlNode, schema: type[msgspec.Struct], problems: Problems) -> None:
        self.line = node.line
        self.problems = problems
        self._keys = _keys(schema)
        self._nodes: dict[str, YamlNode] = {
            name: value for name, value in node.value.items() if self._check_key(name, value)
        }
        for name, key in self._keys.items():
            if key.default is msgspec.NODEFAULT and name not in node.value:
                problems.add(node.line, f"`{name}` is missing; it must be {key.shape}")

    def __contains__(self, name: str) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> YamlNode:
        return self._nodes[name]

    def get(self, name: str) -> Any:
        """Returns a key's value, or its default if the file does not give it."""
        return self[name].plain() if name in self else self._keys[name].default

    def parsed(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Returns a key's value as `parse` reads it. If it is absent, or `parse` refuses it, returns None."""
        if name in self:
            try:
                return parse(self[name].text)
            except ValueError as error:
                self.complain(name, f"`{name}`: {error}")
        return None

    def parsed_or_default(self, name: str, parse: Callable[[str], T]) -> T:
        value = self.parsed(name, parse)
        return parse(self._keys[name].default) if value is None else value

    def section(self, name: str, schema: type[msgspec.Struct]) -> "Section | None":
        """Returns the mapping under a key, or None if there is none."""
        if name in self and not isinstance(self[name].value, dict):
            self.refuse(name, self[name])
        elif name in self:
            return Section(self[name], schema, self.problems)
        return None

    def fits(self, name: str) -> bool:
        """Returns whether a key's value matches the schema, and reports it if not.

        Use it for a key such as `seeds`, which `__init__` does not check since it can also hold a mapping.
        """
        return self._check_value(name, self[name])

    def places(self) -> dict[str, str]:
        """Returns the `file:line` of each key, for later error messages."""
        return {name: self.problems.place(node.line) for name, node in self._nodes.items()}

    def complain(self, name: str, message: str) -> None:
        """Reports a mistake on the line of this key."""
        self.problems.add(self[name].line if name in self else self.line, message)

    def refuse(self, name: str, node: YamlNode, hint: str = "") -> None:
        """Reports that a key's value is of the wrong kind, and says what it must be."""
        self.problems.add(node.line, f"`{name}` must be {self._keys[name].shape}, not {node.describe()}{hint}")

    def _check_key(self, name: str, node: YamlNode) -> bool:
        """Returns whether to keep a key, and reports it if it is unknown or its value is wrong.

        Keys that start with `x-`, and optional keys set to null, are dropped silently.
        """
        if name.startswith("x-"):
            return False
        if name not in self._keys:
            self.problems.add(node.line, f"unknown key `{brief(name)}`{self._hint_for(name)}")
            return False
        key = self._keys[name]
        if node.value is None and key.default is not msgspec.NODEFAULT:
            return False
        if _holds_sections(key.type):
            return True  # a nested mapping is checked later, when it becomes a Section of its own
        return self._check_value(name, node)

    def _check_value(self, name: str, node: YamlNode) -> bool:
        """Returns whether a key's value matches the schema, and reports it if not."""
        key = self._keys[name]
        try:
            msgspec.convert(node.plain(), key.type)
        except msgspec.ValidationError:
            likely = [choice for choice in _choices(key.type) if node.text[:3].lower() == choice[:3]]
            self.refuse(name, node, f"; did you mean `{likely[0]}`?" if likely else "")
            return False
        return True

    def _hint_for(self, name: str) -> str:
        """Returns advice for an unknown key: where it belongs, or what was probably meant."""
        at_top = self._keys is _keys(SweepKeys)
        in_experiment = self._keys is _keys(ExperimentKeys)
        if at_top and name in _keys(ExperimentKeys):
            return "; it belongs in an experiment, or under `defaults`"
        if in_experiment and name in _keys(SweepKeys):
            return "; it belongs at the top of the file"
        if self._keys in (_keys(SearchKeys), _keys(EarlyStopKeys)) and name in _keys(ExperimentKeys):
            return "; it belongs in the experiment itself, one level up"
        homes = {"`search`": SearchKeys, "`early_stop`": EarlyStopKeys}
        under = " or ".join(key for key, schema in homes.items() if name in _keys(schema))
        if in_experiment and under and name != "seed":  # a stray `seed` more likely means `seeds`
            return f"; it belongs under {under}, or under `params` if it is the training's own"
        known = (
            "a training's own settings go under `params`" if in_experiment else f"the keys are {listing(self._keys)}"
        )
        return suggest(name, self._keys, known)
