"""A sweep file as a tree in which every value remembers its line and its spelling."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from isorun.config.problems import Problems, brief

MAX_DEPTH = 50
MAX_WEIGHT = 25_000_000

_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)")
_DIGITS = r"[0-9](?:_?[0-9])*"
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_LEADING_ZERO = re.compile(r"([-+]?)0+([0-9]+)")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+[eE][-+]?[0-9]+|-?0,0[0-9]+")
_PLACEHOLDER = re.compile(r"run_dir|workdir|checkpoint|parent\.[\w.]+")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_OLD_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class YamlNode(Struct, gc=False):
    """A value from the sweep file, with its line and the text as it was typed."""

    value: Any  # a scalar, a list of nodes, or a dict of nodes
    line: int
    text: str = ""  # a scalar as it was typed
    doubt: str = ""  # if the text is ambiguous, such as `yes`, the reason to show the user
    weight: int = 4  # roughly its length in characters once every alias is written out
    depth: int = 0
    function: Callable[..., Any] | None = None  # set if `entry` is a function that was passed from Python

    @property
    def children(self) -> list["YamlNode"]:
        """Returns a list's items or a mapping's values. A plain value has none."""
        if isinstance(self.value, dict):
            return list(self.value.values())
        return self.value if isinstance(self.value, list) else []

    def plain(self) -> Any:
        """Returns the node as plain Python data, without checking it."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def data(self, name: str, problems: Problems) -> Any:
        """Returns the node as plain Python data, and reports any value that is ambiguous."""
        if isinstance(self.value, dict):
            if len(self.value) == 1 and _PLACEHOLDER.fullmatch(key := next(iter(self.value))) and self._has_no_values():
                problems.add(self.line, f'YAML reads `{name}: {{{key}}}` as a mapping; write "{{{key}}}" in quotes')
            return {key: child.data(key, problems) for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.data(name, problems) for child in self.value]
        if self.doubt:
            problems.add(self.line, f"`{name}: {brief(self.text)}` {self.doubt}")
        return self.value

    def _has_no_values(self) -> bool:
        """Returns whether a mapping has only keys, as in `{a}`, but not `{a: null}` or a dict from Python."""
        return all(child.line and child.value is None and not child.text for child in self.children)

    def describe(self) -> str:
        """Returns this value as an error message should name it, such as `'abc'` or `an empty list`."""
        if isinstance(self.value, dict | list):
            kind = "mapping" if isinstance(self.value, dict) else "list"
            return f"this {kind}" if self.value else f"an empty {kind}"
        return "nothing" if self.value is None else repr(brief(self.text))


def string(text: str, line: int) -> YamlNode:
    """Returns a YAML node that holds this text as a string."""
    return YamlNode(text, line, text, weight=4 + len(text))


def bare(text: str, line: int) -> YamlNode:
    """Returns the node for an unquoted scalar, read more carefully than PyYAML would.

    `1e-5` is a number. Ambiguous text, such as `yes` or `010`, stays text, and the node's `doubt` holds the message for
    the user.
    """
    node = string(text, line)
    word = text.lower()
    if word in _WORDS:
        node.value = _WORDS[word]
    elif word in _OLD_BOOLEANS:
        node.doubt = f'is ambiguous; write {_OLD_BOOLEANS[word]} for the boolean or "{text}" for the text'
    elif len(text) > 1000:
        pass
    elif _INTEGER.fullmatch(text):
        node.value = int(text, 0)
    elif padded := _LEADING_ZERO.fullmatch(text):
        node.doubt = f'is ambiguous; write {padded[1]}{padded[2]} for the number or "{text}" for the text'
    elif _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        node.value = float(text)
    elif _FLOAT.fullmatch(text) or _NOT_FINITE.fullmatch(text):
        node.doubt = 'is not JSON data; write a finite number, or "inf" in quotes and convert it with float()'
    elif _DECIMAL_COMMA.fullmatch(text):
        node.doubt = f'is ambiguous; write {text.replace(",", ".")} for the number or "{text}" for the text'
    elif text[0] in "\u201c\u201d\u201e\u2018\u2019":
        node.doubt = "starts with a curly quote, which YAML takes as part of the text; use straight quotes"
    elif text[0] in "\u2212\u2013" and _FLOAT.fullmatch(text[1:]):
        node.doubt = f"starts with a typographic dash; write -{text[1:]}"
    elif text != text.strip():
        node.doubt = "begins or ends with a no-break space; remove it, or put the text in quotes"
    return node


def collection(value: list[YamlNode] | dict[str, YamlNode], line: int, problems: Problems) -> YamlNode:
    """Returns the node for a list or a mapping, and checks its size and depth."""
    node = YamlNode(value, line)
    children = node.children
    node.weight += sum(child.weight for child in children) + (sum(map(len, value)) if isinstance(value, dict) else 0)
    node.depth = 1 + max((child.depth for child in children), default=0)
    check_depth(node.depth, line, problems)
    if node.weight > MAX_WEIGHT:
        problems.stop(line, f"with its aliases written out, this is past the limit of {MAX_WEIGHT // 10**6} MB")
    return node


def check_depth(depth: int, line: int, problems: Problems) -> None:
    if depth > MAX_DEPTH:
        problems.stop(line, f"this is nested past the limit of {MAX_DEPTH} levels")


def merge(base: YamlNode, over: YamlNode, problems: Problems) -> YamlNode:
    """Returns `over` laid on `base`. Mappings merge, and everything else is replaced."""
    if not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    merged = dict(base.value)
    for key, node in over.value.items():
        merged[key] = merge(merged[key], node, problems) if key in merged else node
    return collection(merged, over.line, problems)


def from_python(value: object, problems: Problems, path: str = "", depth: int = 0) -> YamlNode:
    """Returns the tree of a sweep that was handed over as Python objects."""
    check_depth(depth, 0, problems)
    if isinstance(value, Mapping):
        pairs = {str(key): from_python(item, problems, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}
        return collection(pairs, 0, problems)
    if callable(value) and path.endswith("['entry']") and "['params']" not in path:
        return YamlNode("a function", 0, "a function", function=value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        items = []
        weight = 0
        for index, item in enumerate(value):
            items.append(from_python(item, problems, f"{path}[{index}]", depth + 1))
            if (weight := weight + items[-1].weight) > MAX_WEIGHT:
                break  # stop early; `collection` below reports that the value is too large
        return collection(items, 0, problems)
    if isinstance(value, str | os.PathLike):
        return string(os.fspath(value), 0)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return bare(str(value).lower() if value is not None else "", 0)
    problems.add(0, f"{path} is {brief(repr(value))}, which is not JSON data")
    return string("", 0)
