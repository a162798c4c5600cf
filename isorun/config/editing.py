"""Adds to a sweep file's text, and leaves all else as the user wrote it."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from isorun.config.problems import Problems
from isorun.config.reader import LOADER, read_tree
from isorun.config.writer import as_yaml
from isorun.model.errors import UsageError

_HEADER = "# `isorun run` adds to this file, and keeps your edits. `isorun sweep` runs what has not ended yet.\n"
_LINES = re.compile("[^\n\x85\u2028\u2029]*[\n\x85\u2028\u2029]")  # splits lines as YAML does


class SweepText:
    """The text of a sweep file, which can be added to without changing its comments or layout."""

    def __init__(self, file: Path) -> None:
        self._file = Path(os.path.realpath(file))
        self._original = self._file.read_bytes() if self._file.is_file() else None
        self._saved: bytes | None = None
        self._encoding = json.detect_encoding(self._original or b"")
        try:
            text = (self._original or b"").decode(self._encoding)
            self._newline = "\r\n" if "\r\n" in text else "\n"
            text = re.sub("\r\n?", "\n", text).rstrip("\x1a")
            self.text = (text.removesuffix("\n") + "\n") if text.strip() else _HEADER
            self._root = yaml.compose(self.text, LOADER)
        except (UnicodeError, yaml.YAMLError) as error:
            read_tree(file, Problems(str(file)))  # raises with a message that names the cause
            raise UsageError(f"{file}: {error}") from None
        if isinstance(self._root, yaml.CollectionNode) and not self._root.value:  # `{}` or `[]`
            self.text = _HEADER
            self._root = None
        if self._root is None or not self._root.value:
            self.text += "experiments:\n"
            self._root = yaml.compose(self.text, LOADER)
        self._name = str(file)
        self._edits: list[tuple[int, int, str]] = []  # (start, end, new text) for each span to replace
        self._line_starts = [0, *(line.end() for line in _LINES.finditer(self.text))]

    def set_objective(self, metric: str, goal: str) -> None:
        """Sets the objective's metric and goal, and keeps its other keys."""
        if not isinstance(self._root, yaml.MappingNode):
            raise UsageError(f"{self._name}:1: a bare list has no objective; put `experiments:` above it")
        written = _value_of_key(self._root, "objective")
        if written:
            for key, value in (("metric", metric), ("goal", goal)):
                if not (node := _value_of_key(written, key)):
                    raise UsageError(f"{self._name}: `objective` needs `metric` and `goal`; complete it, or delete it")
                self._edits.append(
                    (self._offset_of(node.start_mark), self._offset_of(node.end_mark), _in_one_line(value))
                )
        if not written:
            first = self._root.value[0][0].start_mark
            end = ", " if self._root.flow_style else "\n" + " " * first.column
            added = f"objective: {_in_one_line({'metric': metric, 'goal': goal})}{end}"
            self._edits.append((self._offset_of(first), self._offset_of(first), added))

    def add_experiment(self, keys: dict[str, Any]) -> None:
        listed = _value_of_key(self._root, "experiments") if isinstance(self._root, yaml.MappingNode) else self._root
        if isinstance(listed, yaml.SequenceNode) and listed.flow_style:
            at = self._offset_of(listed.value[-1].end_mark) if listed.value else self._offset_of(listed.end_mark) - 1
            self._edits.append((at, at, (", " if listed.value else "") + json.dumps(keys, ensure_ascii=False)))
        elif isinstance(listed, yaml.SequenceNode):
            indent = self._indent_of(listed)
            at = self._before_comments(listed.end_mark.line, indent)
            self._edits.append((at, at, "\n" + _as_list_item(keys, indent)))
        elif isinstance(listed, yaml.ScalarNode) and not listed.value:
            at = self._line_starts[listed.start_mark.line + 1]
            self._edits.append((at, at, _as_list_item(keys, 2)))
        elif listed is None and isinstance(self._root, yaml.MappingNode) and self._root.flow_style:
            at = self._offset_of(self._root.start_mark) + 1
            self._edits.append((at, at, f'"experiments": [{json.dumps(keys, ensure_ascii=False)}], '))
        elif listed is None:
            self._edits.append((len(self.text), len(self.text), "experiments:\n" + _as_list_item(keys, 2)))
        else:
            line = listed.start_mark.line + 1
            raise UsageError(f"{self._name}:{line}: `experiments` must be a list, with `- ` before each one")

    def edited(self) -> str:
        """Returns the file's text with the edits made so far."""
        text = self.text
        for start, end, new in sorted(self._edits, reverse=True):
            text = text[:start] + new + text[end:]
        return text

    def save(self) -> None:
        """Writes the edits to the file, in the encoding and line endings that it had."""
        if self._edits:
            self._saved = self.edited().replace("\n", self._newline).encode(self._encoding)
            self._write(self._saved)

    def undo(self) -> None:
        """Puts the file back as it was, unless the user has saved it since."""
        if self._saved is None or self._file.read_bytes() != self._saved:
            return
        if self._original is None:
            self._file.unlink()
        else:
            self._write(self._original)

    def _write(self, contents: bytes) -> None:
        """Replaces the file in one step, so that a crash cannot leave it half written."""
        partial = self._file.with_name(f".{self._file.name}.partial")
        try:
            partial.touch()
            if self._original is not None:
                shutil.copymode(self._file, partial)
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._file)
        finally:
            partial.unlink(missing_ok=True)

    def _offset_of(self, mark: yaml.Mark) -> int:
        return self._line_starts[mark.line] + mark.column

    def _indent_of(self, listed: yaml.SequenceNode) -> int:
        """Returns the column of a YAML list's dashes.

        PyYAML's `start_mark` will not do, since it points to the `&name` if the list has one.
        """
        dash = re.compile(r"(?m)^ *(?=-\s)").search(self.text, self._line_starts[listed.start_mark.line])
        return len(dash[0]) if dash else listed.start_mark.column

    def _before_comments(self, line: int, indent: int) -> int:
        """Returns the offset in the text at which to append to a YAML list.

        `line` is that of the key after the list. The offset is above any blank lines and comments that lead up to that
        key.
        """
        belongs_to_next = re.compile(rf"\s*$|\s{{0,{max(0, indent - 1)}}}#")
        starts = self._line_starts
        while line < len(starts) - 1 and belongs_to_next.match(self.text[starts[line - 1] : starts[line]]):
            line -= 1
        return starts[line]


def _value_of_key(mapping: yaml.Node | None, name: str) -> yaml.Node | None:
    """Returns the value under a key of a YAML mapping, or None."""
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == name), None)


def _in_one_line(value: Any) -> str:
    """Returns a value as YAML in flow style, such as `{metric: loss, goal: min}`."""
    return as_yaml({"x": [value]}, flow=True).removeprefix("{x: [").removesuffix("]}")


def _as_list_item(keys: dict[str, Any], indent: int) -> str:
    """Returns an experiment's keys as the text of one item in a YAML list."""
    lines = []
    for key, value in keys.items():
        is_short = isinstance(value, dict | list) and len(_in_one_line(value)) < 100
        lines += (
            [f"{key}: {_in_one_line(value)}"]
            if is_short
            else as_yaml({key: value}, compact=isinstance(value, dict | list)).split("\n")
        )
    return "".join(f"{' ' * indent}{'  ' if at else '- '}{line}\n" for at, line in enumerate(lines))
