"""Reads metrics out of a run's output, with the experiment's `metrics` patterns."""

import contextlib
import os
import re
import signal
import time
from collections import deque
from types import FrameType
from typing import Any

from msgspec import Struct

from isorun.model.lines import LineBuffer
from isorun.model.output import without_colour

_CHUNK = 256 << 10
_LONGEST_LINE = 10_000
_SLICE_SECONDS = 0.1
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")

# A pattern's cost is counted in ticks of CPU time, so a busy machine skips no more lines than an idle one.
_TICK_SECONDS = 0.005
_TICKS_PER_LINE = 100
_SPARE_TICKS = 400  # once a pattern has spent these on slow lines, it gets only a tick or two for each


class PatternProgress(Struct):
    lines: int = 0
    matched: set[str] = set()
    slow_ticks: dict[str, int] = {}
    too_slow: set[str] = set()


class _TooSlow(Exception):
    pass


class PatternReader:
    """For a process's main thread, since `re` can be interrupted only by a signal."""

    def __init__(self, patterns: dict[str, str], log: int, progress: PatternProgress) -> None:
        self.caught_up = True
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._log, self._progress = log, progress
        self._offset, self._already_read = 0, progress.lines
        self._buffer = LineBuffer(_LONGEST_LINE)
        self._lines: deque[bytes] = deque()
        self._matching: str | None = None
        self._ticks = 0

    def read(self, *, last: bool) -> list[dict[str, Any]]:
        """A point for each new line that matches. A progress bar's frames, ended by \\r, count as lines."""
        has_more = bool(self._lines) or (bool(self._patterns) and self._read_chunk(last=last))
        points, pause_at = [], time.monotonic() + _SLICE_SECONDS
        if self._lines:
            signal.signal(signal.SIGVTALRM, self._tick)
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
            while self._lines and time.monotonic() < pause_at:
                points.append(self._match(without_colour(self._lines.popleft().decode(errors="replace"))))
                self._progress.lines += 1
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        self.caught_up = not has_more and not self._lines
        return list(filter(None, points))

    def _read_chunk(self, *, last: bool) -> bool:
        """True if more may follow at once."""
        data = os.pread(self._log, _CHUNK, self._offset)
        self._offset += len(data)
        lines = self._buffer.feed(data.replace(b"\r", b"\n"))
        lines = list(filter(None, [*lines, self._buffer.flush()] if last and len(data) < _CHUNK else lines))
        self._lines += lines[self._already_read :]
        self._already_read = max(0, self._already_read - len(lines))
        return len(data) == _CHUNK

    def _match(self, line: str) -> dict[str, Any]:
        point = {}
        for name, pattern in self._patterns.items():
            try:
                self._ticks, self._matching = 0, name
                found = list(filter(None, pattern.findall(line)))
                self._matching = None
            except _TooSlow:
                self._progress.too_slow.add(name)
                continue
            if found:
                point[name] = as_value(found[-1])
                self._progress.matched.add(name)
        return point

    def _tick(self, number: int, frame: FrameType | None) -> None:
        self._ticks += 1
        if (name := self._matching) is not None and self._ticks > 1:  # any line can be hit by one tick
            spent = self._progress.slow_ticks[name] = self._progress.slow_ticks.get(name, 0) + 1
            if self._ticks > _TICKS_PER_LINE or spent > _SPARE_TICKS:
                self._matching = None
                raise _TooSlow


def as_value(text: str) -> Any:
    """A number where the text is one, allowing for the punctuation that `\\S+` picks up around it."""
    bare = text.strip().rstrip(",;)]}%").strip("'\"").removesuffix(".")
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(bare.replace(",", "") if _THOUSANDS.fullmatch(bare) else bare)
    return text
