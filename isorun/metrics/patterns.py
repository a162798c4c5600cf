"""Reads metrics out of a run's output, with the experiment's `metrics` patterns."""

import contextlib
import os
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from msgspec import Struct

from isorun.metrics.numbers import find_value
from isorun.metrics.screen import Screen, ScreenLine
from isorun.model.metrics import FROM_LOG, LINE, OVERWRITTEN, PRINTED, SOURCE
from isorun.model.outcome import AttemptWarning
from isorun.model.patterns import as_written, fallback_in

_CHUNK = 256 << 10
_SLICE_SECONDS = 0.1

# A pattern that takes too long on a line is interrupted, and that line is skipped. A timer ticks at this interval of
# CPU time, not wall time, so that a busy machine skips no more lines than an idle one.
_TICK_SECONDS = 0.005
_TICKS_PER_LINE = 100
# The total ticks that one pattern may spend on slow lines. After that, it skips every line that takes two ticks.
_SPARE_TICKS = 400


class PatternProgress(Struct):
    """How far a log has been searched for metrics, and which patterns have matched or were too slow."""

    lines: int = 0  # lines read so far, not counting a progress bar's overwritten frames
    matched: set[str] = set()
    slow_ticks: dict[str, int] = {}
    too_slow: set[str] = set()


class _TooSlow(Exception):
    """A pattern has taken too long on one line of the log."""


class PatternReader:
    """Finds metrics in a run's log with regular expressions, as the log grows."""

    def __init__(self, patterns: dict[str, str], log: int, progress: PatternProgress) -> None:
        self.caught_up = True
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._fallback = fallback_in(patterns)
        self._log = log
        self._progress = progress
        self._offset = 0
        self._already_read = progress.lines
        self._screen = Screen()
        self._lines: deque[ScreenLine] = deque()
        self._matching: str | None = None
        self._ticks = 0

    def read(self, *, last: bool) -> list[dict[str, Any]]:
        """Returns the points that the patterns find in the log's new lines.

        One call does a limited amount of work, and sets `caught_up` if nothing is left. `last` means that the log is
        complete, so a final line without a newline is read too.
        """
        has_more = bool(self._lines) or (bool(self._patterns) and self._read_chunk(last=last))
        points = []
        pause_at = time.monotonic() + _SLICE_SECONDS
        with self._counting_ticks() if self._lines else contextlib.nullcontext():
            while self._lines and time.monotonic() < pause_at:
                point = self._match_line((line := self._lines.popleft()).text)
                objective = point.pop(self._fallback or "", None)
                if objective is not None and not line.is_overwritten:
                    points.append({self._fallback or "": objective, SOURCE: PRINTED, LINE: self._progress.lines})
                if point:
                    source = OVERWRITTEN if line.is_overwritten else FROM_LOG
                    points.append(point | {SOURCE: source, LINE: self._progress.lines})
                self._progress.lines += not line.is_overwritten
        self.caught_up = not has_more and not self._lines
        return points

    def note_logged(self, point: dict[str, Any]) -> None:
        """Drops the objective's default pattern if `point` holds the objective.

        `point` is one that the run logged directly, rather than printed, so the objective need no longer be looked for
        in printed text.
        """
        if self._fallback in point:
            self._patterns.pop(self._fallback or "", None)

    @contextlib.contextmanager
    def _counting_ticks(self) -> Iterator[None]:
        """Starts a timer that can interrupt a slow pattern.

        `re` can be interrupted only by a signal, and so only in the main thread.
        """
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, self._on_timer_tick))
                undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
            yield

    def _read_chunk(self, *, last: bool) -> bool:
        """Reads the next chunk of the log, and queues its lines for matching.

        Returns whether the chunk was full, in which case more may be waiting.
        """
        data = os.pread(self._log, _CHUNK, self._offset)
        self._offset += len(data)
        for line in self._screen.feed(data, last=last and len(data) < _CHUNK):
            if self._already_read:
                self._already_read -= not line.is_overwritten
            else:
                self._lines.append(line)
        return len(data) == _CHUNK

    def _match_line(self, line: str) -> dict[str, Any]:
        """Returns the value that each pattern finds in a line, by metric name.

        A pattern that takes too long on the line is skipped, and recorded as too slow.
        """
        point = {}
        for name, pattern in self._patterns.items():
            try:
                self._ticks, self._matching = 0, name
                value = find_value(pattern, line)
                self._matching = None
            except _TooSlow:
                self._progress.too_slow.add(name)
                continue
            if value is not None:
                point[name] = value
                self._progress.matched.add(name)
        return point

    def _on_timer_tick(self, number: int, frame: FrameType | None) -> None:
        """Interrupts a regular expression that has been running for too long. It is a signal handler."""
        self._ticks += 1
        # Even a fast match can be hit by one tick, so count a line as slow only from its second tick.
        if (name := self._matching) is not None and self._ticks > 1:
            spent = self._progress.slow_ticks[name] = self._progress.slow_ticks.get(name, 0) + 1
            if self._ticks > _TICKS_PER_LINE or spent > _SPARE_TICKS:
                self._matching = None
                raise _TooSlow


def pattern_warnings(patterns: dict[str, str], progress: PatternProgress, *, is_complete: bool) -> list[AttemptWarning]:
    """Returns warnings about patterns that were too slow, or that matched no line.

    A pattern without a match is warned of only if `is_complete`, which means that the run ended well and all of its log
    has been read.
    """
    fix = r"begin it with literal text, as in 'loss (\S+)', and nest no repeats"
    slow = (
        f"the pattern for {name} was too slow for some lines, and skipped them; {fix}"
        for name in sorted(progress.too_slow)
    )
    warnings = [AttemptWarning("slow_pattern", text) for text in slow]
    if is_complete and (unmatched := ", ".join(sorted(as_written(patterns).keys() - progress.matched))):
        text = f"no line of its output gave a value for {unmatched}; correct `metrics`, and the log is read again"
        warnings.append(AttemptWarning("unread_metrics", text))
    return warnings
