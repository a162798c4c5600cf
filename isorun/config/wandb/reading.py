"""Reads the parts of a W&B sweep file, and notes each thing that has no exact equivalent."""

import math
from collections.abc import Collection
from typing import Any

import yaml

from isorun.config.params import path_placeholders_in
from isorun.config.problems import Problems, brief, suggest
from isorun.config.tree import YamlNode


class Reading:
    """Reads values from a W&B sweep file, and collects notes on what has no exact equivalent."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.notes: list[tuple[int, str]] = []

    def note(self, node: YamlNode, text: str) -> None:
        """Adds a note for the user about this line of the W&B file."""
        self.notes.append((node.line, text))

    def keys(self, node: YamlNode | None, title: str, known: Collection[str] | None = None) -> dict[str, YamlNode]:
        """Returns a mapping's items, without those that are null, except under the key `value`.

        A key that is not in `known` gets a note and not an error, since many working W&B files have such keys. `title`
        names the mapping in messages.
        """
        if node is None or node.value is None:
            return {}
        if not isinstance(node.value, dict):
            self.problems.stop(node.line, f"{title} must be a mapping, not {node.describe()}")
        for name, child in node.value.items():
            if known is not None and name not in known and child.value is not None:
                self.note(child, f"`{brief(name)}` in {title} has no equivalent, and is left out{suggest(name, known)}")
        return {name: child for name, child in node.value.items() if child.value is not None or name == "value"}

    def value(self, node: YamlNode) -> Any:
        """Returns a node's value. As in W&B, which reads YAML 1.1, `yes` is True and `010` is 8."""
        if isinstance(node.value, dict):
            return {name: self.value(child) for name, child in node.value.items()}
        if isinstance(node.value, list):
            return [self.value(child) for child in node.value]
        value = yaml.safe_load(node.text) if node.doubt else node.value
        if isinstance(value, float) and not math.isfinite(value):
            self.note(node, f"{node.text} is passed as the text {value}, since params are JSON data")
            return str(value)
        for placeholder in path_placeholders_in(node.text):
            self.note(node, f"{placeholder} is filled in with a folder's path, where W&B passed it as text")
        return value

    def number(self, keys: dict[str, YamlNode], name: str, owner: YamlNode, default: float | None = None) -> float:
        """Returns the number under the key `name`, or the default. Anything else stops the import with an error."""
        if name not in keys and default is not None:
            return default
        node = keys.get(name, YamlNode(None, owner.line))
        if type(node.value) not in (int, float) or abs(node.value) > 1e300:
            self.problems.stop(node.line, f"`{name}` must be a number, not {node.describe()}")
        number: float = node.value
        return number
