"""An attempt's files, as its node writes and reads them."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from isorun.model.messages import StartAttempt
from isorun.model.metrics import TIME, MetricSummary, parse_point, strict
from isorun.model.outcome import AttemptWarning
from isorun.model.units import show_count
from isorun.node.metrics.patterns import PatternReader
from isorun.node.metrics.tensorboard import TensorBoardReader
from isorun.worker import queue

LOG_TAIL_BYTES = 256 << 10
_CHUNK = 256 << 10
_MAX_LINE = 64 << 20
_LATEST = 12
_RECHECKED = 4096


class AttemptFiles:
    """The queue's metrics and a program's own lines meet in one file, and the summary is read from there."""

    def __init__(self, order: StartAttempt) -> None:
        paths, cwd = order.files, order.launch.cwd
        self.summary = MetricSummary()
        self.latest: dict[str, Any] = {}
        self.points = 0
        self._log_was_erased = False
        self._bad_lines = 0
        self._offset = 0
        self._unfinished = self._last_read = b""
        self._log_start = b""
        for folder in (cwd if cwd.startswith(paths.run_dir + os.sep) else paths.run_dir, os.path.dirname(paths.log)):
            os.makedirs(folder, exist_ok=True)
        Path(paths.params).write_text(json.dumps(order.params))
        flags = os.O_CREAT | os.O_APPEND | os.O_RDWR | os.O_TRUNC
        self.log = os.open(paths.log, flags, 0o666)
        self._metrics = os.open(paths.metrics, flags, 0o666)
        self._patterns = PatternReader(order.patterns, self.log)
        self._tensorboard = TensorBoardReader(paths.run_dir)

    def append_metrics(self, points: list[bytes]) -> None:
        data = b"\n".join(points) + b"\n"
        while data:
            data = data[os.write(self._metrics, data) :]

    def read_metrics(self, *, last: bool = False) -> bool:
        """Takes in a bounded piece of what is new, from every source. True once there is nothing more."""
        if not self._read_own_file():
            return False
        found = [{TIME: round(time.time(), 3)} | point for point in self._patterns.read(last=last)]
        if found := found + self._tensorboard.read(self.summary.last, last=last):
            with contextlib.suppress(OSError):  # the journal's own write reports a full disk
                self.append_metrics([queue.encode(strict(point)) for point in found])
        return self._read_own_file() and self._patterns.caught_up and self._tensorboard.caught_up

    def warnings(self, *, ended_well: bool) -> list[AttemptWarning]:
        warnings = []
        if self._log_was_erased:
            warnings.append(
                AttemptWarning("log_erased", "the run emptied its own log; write `>&2` in place of `> /dev/stderr`")
            )
        if self._bad_lines:
            text = f"skipped {show_count(self._bad_lines, 'line')} of ISORUN_METRICS: no JSON object"
            warnings.append(AttemptWarning("dropped_value", text))
        if self._patterns.unmatched and ended_well:
            names = ", ".join(sorted(self._patterns.unmatched))
            warnings.append(AttemptWarning("unread_metrics", f"no line of its output matched the pattern for {names}"))
        if self._tensorboard.reader_missing and not self.points:
            warnings.append(
                AttemptWarning("unread_metrics", "it wrote TensorBoard files; `pip install tensorboard` to read them")
            )
        return warnings

    def _read_own_file(self) -> bool:
        if os.pread(self._metrics, len(self._last_read), self._offset - len(self._last_read)) != self._last_read:
            self._offset, self._unfinished, self._last_read = 0, b"", b""  # rewritten with `>`, not appended to
        data = os.pread(self._metrics, _CHUNK, self._offset)
        self._offset += len(data)
        self._last_read = (self._last_read + data[-_RECHECKED:])[-_RECHECKED:]
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest if len(rest) < _MAX_LINE else b""
        for line in lines:
            self._take(line)
        return len(data) < _CHUNK

    def check_log(self) -> None:
        """`echo > /dev/stderr` opens the log anew, and that empties it."""
        start = os.pread(self.log, 256, 0)
        self._log_was_erased |= not start.startswith(self._log_start)
        self._log_start = start

    def log_tail(self) -> str:
        start = max(0, os.fstat(self.log).st_size - LOG_TAIL_BYTES)
        return os.pread(self.log, LOG_TAIL_BYTES, start).decode(errors="replace")

    def close(self) -> None:
        self._take(self._unfinished)
        os.close(self.log)
        os.close(self._metrics)

    def _take(self, line: bytes) -> None:
        if (point := parse_point(line)) is None:
            self._bad_lines += bool(line.strip())
            return
        self.points += 1
        self.summary.add(point)
        for name, value in point.items():
            if name != TIME and (name in self.latest or len(self.latest) < _LATEST):
                self.latest[name] = value
