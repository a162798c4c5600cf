"""Reads metrics out of a run's output, with the experiment's `metrics` patterns."""

import contextlib
import os
import re
from typing import Any

from isorun.model.output import without_colour

_CHUNK = 256 << 10
_LONGEST_LINE = 10_000
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


class PatternReader:
    def __init__(self, patterns: dict[str, str], log: int) -> None:
        self.unmatched = set(patterns)
        self.caught_up = True
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._log = log
        self._offset = 0
        self._unfinished = b""

    def read(self, *, last: bool) -> list[dict[str, Any]]:
        """A point for each new line that matches. A progress bar's frames, ended by \\r, count as lines."""
        data = os.pread(self._log, _CHUNK, self._offset) if self._patterns else b""
        self._offset += len(data)
        self.caught_up = len(data) < _CHUNK
        lines = re.split(rb"[\r\n]", self._unfinished + data)
        self._unfinished = b"" if last and self.caught_up else lines.pop()[-_LONGEST_LINE:]
        texts = (without_colour(line[-_LONGEST_LINE:].decode(errors="replace")) for line in lines if line)
        return [point for text in texts if (point := self._match(text))]

    def _match(self, line: str) -> dict[str, Any]:
        point = {}
        for name, pattern in self._patterns.items():
            if found := list(filter(None, pattern.findall(line))):
                point[name] = as_value(found[-1])
                self.unmatched.discard(name)
        return point


def as_value(text: str) -> Any:
    """A number where the text is one, allowing for the punctuation that `\\S+` picks up around it."""
    bare = text.strip().rstrip(",;)]}%").strip("'\"").removesuffix(".")
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(bare.replace(",", "") if _THOUSANDS.fullmatch(bare) else bare)
    return text
