"""Parses a YAML file into `YamlNode`s, with limits on size, depth and what aliases expand to."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from isorun.config.problems import Problems, brief, suggest
from isorun.config.tree import MAX_DEPTH, YamlNode, bare, check_depth, collection, string

MAX_BYTES = 10 * 2**20

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_TAGGED_TYPES = {"int": int, "float": float, "bool": bool, "null": type(None)}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_SYNTAX_HINTS = [
    (re.compile(r"^ *\t|-\t"), "YAML does not allow a tab here; indent with spaces"),
    (re.compile(r"^```"), "remove this Markdown fence"),
    (re.compile(r"\{\w+\}"), "a value that starts with a placeholder, or has one inside [ ] or { }, needs quotes"),
    (re.compile(r'"[^"]*\\'), "a backslash is an escape inside double quotes; use single quotes"),
    (re.compile(r": [^{\[]*: "), "a value that holds `: ` needs quotes"),
]


def read_tree(path: Path, problems: Problems) -> YamlNode:
    return parse_tree(_decode(_read(path, problems), problems), problems)


def parse_tree(text: str, problems: Problems) -> YamlNode:
    try:
        return _Composer(yaml.parse(text, LOADER), problems).document()
    except yaml.MarkedYAMLError as error:
        line, message = _explain_yaml_error(error, text.split("\n"))
        if "nesting depth" in message:  # libyaml can hit its own depth limit first; report isorun's limit instead
            check_depth(MAX_DEPTH + 1, line, problems)
        problems.stop(line, message)


def _read(path: Path, problems: Problems) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        neighbours = [other.name for other in path.parent.glob("*.y*ml")]
        problems.stop(0, "no such file" + suggest(path.name, neighbours, "`isorun run` or `isorun init` writes one"))
    except OSError as error:
        problems.stop(0, f"cannot be read as a sweep file: {error.strerror}")
    if len(raw) > MAX_BYTES:
        problems.stop(0, "is past the limit of 10 MB for a sweep file; pass data to runs by its path")
    return raw


def _decode(raw: bytes, problems: Problems) -> str:
    """Returns a sweep file's bytes as text with Unix line endings."""
    try:  # json's detector works here, since YAML too allows UTF-8, UTF-16 and UTF-32
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    except UnicodeDecodeError as error:
        problems.stop(raw.count(b"\n", 0, error.start) + 1, "this line is not UTF-8 text; save the file as UTF-8")
    if control := _CONTROL_CHARACTER.search(text):
        problems.stop(text.count("\n", 0, control.start()) + 1, f"remove the control character {control[0]!r}")
    return text


def _explain_yaml_error(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """Returns the line number of a YAML syntax error, and a message with a hint on how to fix it."""
    marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
    message = f"this is not valid YAML: {error.problem}"
    if len(set(marks)) == 2:
        message += f" ({error.context} that starts on line {marks[1] + 1})"
    if marks:
        for near in range(marks[0], max(-1, marks[0] - 3), -1):
            if "\u00a0" in lines[near]:
                # Search the lines above too, since YAML reports a no-break space only on a later line.
                return near + 1, f"{message}; replace the no-break space in this line with an ordinary one"
    hints = (hint for pattern, hint in _SYNTAX_HINTS if marks and pattern.search(lines[marks[0]][:1000]))
    return marks[0] + 1 if marks else 0, f"{message}; {next(hints, 'check the indentation, brackets and quotes')}"


class _Composer:
    """Builds the tree from PyYAML's events, so that a file too deep or too large is refused early."""

    def __init__(self, events: Iterator[yaml.Event], problems: Problems) -> None:
        self._events = events
        self._problems = problems
        self._anchors: dict[str, YamlNode] = {}

    def document(self) -> YamlNode:
        """Returns the tree of the file's one YAML document."""
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        filled = (node for _ in starts if (node := self._read_node(next(self._events), 0)).value is not None)
        root = next(filled, None) or self._problems.stop(1, "the file is empty; `isorun init` writes an example")
        if second := next(filled, None):
            self._problems.stop(second.line, "a second YAML document starts here; remove the `---` above it")
        return root

    def _read_node(self, event: yaml.Event, depth: int) -> YamlNode:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            name = event.anchor or ""
            return self._anchors.get(name) or self._problems.stop(
                line,
                f"no anchor `&{name}` is defined above" + suggest(name, self._anchors, "quote text that starts with *"),
            )
        tag = (getattr(event, "tag", None) or "").replace(_TAG, "!!")
        if isinstance(event, yaml.ScalarEvent):
            node = self._read_scalar(event, tag, line)
        else:
            check_depth(depth + 1, line, self._problems)
            if tag not in ("", "!!map", "!!seq"):
                self._refuse(tag, line)
            items = self._items(depth + 1)
            value = self._read_mapping(items) if isinstance(event, yaml.MappingStartEvent) else list(items)
            node = collection(value, line, self._problems)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _items(self, depth: int) -> Iterator[YamlNode]:
        """Yields the items of the list or mapping that the parser is in, up to its end."""
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._read_node(event, depth)

    def _read_scalar(self, event: yaml.ScalarEvent, tag: str, line: int) -> YamlNode:
        if "\0" in event.value:
            self._problems.add(line, "text cannot hold a NUL character; remove the \\0")
        if tag in ("!", "!!str") or (event.style and not tag):
            return string(event.value, line)
        node = bare(event.value, line)
        if tag == "!!float" and type(node.value) is int and abs(node.value) < 1e308:
            node.value = float(node.value)
        if tag and type(node.value) is not _TAGGED_TYPES.get(tag[2:]):
            self._refuse(tag, line)
        return node

    def _refuse(self, tag: str, line: int) -> None:
        """Reports a YAML tag that is not allowed, such as `!!python/object`."""
        self._problems.add(line, f"the tag `{brief(tag)}` is not allowed here; a sweep file holds plain data only")

    def _read_mapping(self, items: Iterator[YamlNode]) -> dict[str, YamlNode]:
        own: dict[str, YamlNode] = {}
        inherited: dict[str, YamlNode] = {}
        for key, value in zip(items, items, strict=True):
            name = key.text
            if isinstance(key.value, dict | list):
                self._problems.add(key.line, "a key must be text; a value that starts with a placeholder needs quotes")
            elif name == "<<":
                inherited = self._read_merge_key(value) | inherited
            elif name in own:
                self._problems.add(key.line, f"`{name}` is already set on line {own[name].line}; keep one of them")
            else:
                if value.value is None and not value.text and re.search(r"[:=]|^[0-9]+(e-?[0-9]+)?$", name):
                    hint = "write `name: value` with a space after the colon, and numbers with a decimal point"
                    self._problems.add(key.line, f"`{brief(name)}` reads as a name with no value; {hint}")
                # Give the value its key's line for error messages. The value itself can start a line lower, or be an
                # alias of one far above.
                own[name] = YamlNode(value.value, key.line, value.text, value.doubt, value.weight, value.depth)
        return inherited | own

    def _read_merge_key(self, value: YamlNode) -> dict[str, YamlNode]:
        """Returns the items that YAML's `<<` key merges in. Of several mappings, the earlier one wins."""
        merged: dict[str, YamlNode] = {}
        for source in value.value if isinstance(value.value, list) else [value]:
            if isinstance(source.value, dict):
                merged = source.value | merged
            else:
                self._problems.add(source.line, "`<<` takes a mapping, or a list of them")
        return merged
