"""Gathers one attempt's metrics in its metrics file (ISORUN_METRICS).

The training can write to that file itself. Values found in its printed output and in TensorBoard's files are appended
to it here.
"""

import contextlib
import os
import time
from collections import deque
from typing import Any

from msgspec import Struct, field

from isorun.metrics.patterns import PatternProgress, PatternReader
from isorun.model.lines import LineBuffer
from isorun.model.messages import RunPaths
from isorun.model.metrics import (
    FROM_LOG,
    LINE,
    NOT_METRICS,
    PRINTED,
    SOURCE,
    TIME,
    number,
    parse_point,
    strict,
)
from isorun.node.metrics.tensorboard import TensorBoardProgress, TensorBoardReader
from isorun.study import names
from isorun.study.attempt_metrics import AttemptMetrics
from isorun.worker import queue

_CHUNK = 256 << 10
_RECHECKED = 4096
_POINTS_OF_LIFE = 3


class Bookmark(Struct):
    """How far the log and TensorBoard's files have been read. Another reader can carry on from it."""

    patterns: PatternProgress = field(default_factory=PatternProgress)
    tensorboard: TensorBoardProgress = field(default_factory=TensorBoardProgress)


class MetricsCollector:
    """Reads an attempt's metrics file, and adds to it what its log and TensorBoard's files hold."""

    def __init__(self, paths: RunPaths, patterns: dict[str, str], attempt: AttemptMetrics, bookmark: Bookmark) -> None:
        self._attempt = attempt
        self._own_times: deque[Any] = deque(maxlen=_POINTS_OF_LIFE)
        self.points = self.bad_lines = self._next_line = 0
        self._path = paths.metrics
        self._offset = 0
        self._last_read = b""
        self._buffer = LineBuffer()
        self._log, self._metrics = os.open(paths.log, os.O_RDONLY), self._open()
        self._patterns = PatternReader(patterns, self._log, bookmark.patterns)
        self._tensorboard = TensorBoardReader(paths.run_dir, os.stat(paths.params).st_mtime, bookmark.tensorboard)

    def read(self, *, last: bool, only_own_file: bool) -> bool:
        """Reads a limited amount of new metrics.

        Returns True once there is nothing more to read. `last` means that the attempt has ended. With `only_own_file`,
        only the metrics file is read, and the log and TensorBoard's files are skipped.
        """
        if not (is_done := self._read_metrics_file()) or only_own_file:
            return is_done
        # Skip log lines whose points are already in the metrics file. A previous reader process may have appended them,
        # and been killed before it told the node how far it had read.
        matched = [point for point in self._patterns.read(last=last) if point[LINE] >= self._next_line]
        found = [{TIME: round(time.time(), 3)} | point for point in matched]
        found += self._tensorboard.read(last=last)
        data = b"".join(queue.encode(strict(point)) + b"\n" for point in found)
        while data:
            data = data[os.write(self._metrics, data) :]
        return (not found or self._read_metrics_file()) and self._patterns.caught_up and self._tensorboard.caught_up

    @property
    def outlived_its_log(self) -> bool:
        """Returns whether the run wrote at least three points to its metrics file after it last printed.

        If so, it survived any error that its log ends with.
        """
        printed_at = os.fstat(self._log).st_mtime
        return sum((number(at) or 0) > printed_at for at in self._own_times) == _POINTS_OF_LIFE

    def close(self) -> None:
        self._add_line(self._buffer.flush())
        os.close(self._log)
        os.close(self._metrics)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND)

    def _read_metrics_file(self) -> bool:
        """Reads the next chunk of the metrics file and records its points. Returns True at the file's end."""
        if os.pread(self._metrics, len(self._last_read), self._offset - len(self._last_read)) != self._last_read:
            # The file was rewritten with `>`, so read it from the start.
            self._offset, self._last_read, self._buffer = 0, b"", LineBuffer()
        data = os.pread(self._metrics, _CHUNK, self._offset)
        self._offset += len(data)
        self._last_read = (self._last_read + data[-_RECHECKED:])[-_RECHECKED:]
        for line in self._buffer.feed(data):
            self._add_line(line)
        return len(data) < _CHUNK and not self._reopen_if_replaced()

    def _reopen_if_replaced(self) -> bool:
        """Reopens the metrics file if its path now leads to a different file, and returns whether it did."""
        with contextlib.suppress(FileNotFoundError):
            if not os.path.samestat(os.stat(self._path), os.fstat(self._metrics)):
                old, self._metrics = self._metrics, self._open()
                os.close(old)
                return True
        return False

    def _add_line(self, line: bytes) -> None:
        """Records the point on one line of the metrics file, or counts the line as bad if it is not JSON."""
        if (point := parse_point(line)) is None:
            self.bad_lines += bool(line.strip())
            return
        self._attempt.add(point)
        self._tensorboard.note_point(point)
        if point.keys() <= NOT_METRICS:
            return
        self.points += 1
        if point.get(SOURCE) in (FROM_LOG, PRINTED) and type(line_number := point.get(LINE)) is int:
            self._next_line = line_number + 1
        source = names.source_of(point)
        if source != PRINTED:
            self._patterns.note_logged(point)
        if source not in (FROM_LOG, PRINTED) and not names.is_tensorboard(source):
            self._own_times.append(point.get(TIME))
