"""The node's side of the metrics readers. Each attempt borrows one, and one that dies or hangs is replaced."""

import contextlib
import gc
import math
import os
import selectors
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec import structs

from isorun.files.use import read_log
from isorun.metrics.files import read_points
from isorun.metrics.patterns import pattern_warnings
from isorun.model.file_use import FileUse
from isorun.model.messages import AttemptEnded, ObjectiveReported, StartAttempt
from isorun.model.metrics import MetricsFile
from isorun.model.outcome import AttemptWarning
from isorun.model.units import show_count
from isorun.node.full_disk import DiskSuspicion
from isorun.node.metrics import reader
from isorun.node.metrics.collector import Bookmark
from isorun.node.process.orphans import OrphanReaper
from isorun.node.streams import MessageReader, MessageWriter
from isorun.study.summary import RunMetrics
from isorun.worker import procs

_MAX_READERS_PER_ATTEMPT = 6
_SILENT_SECONDS = 30.0
_SILENT_SECONDS_WHEN_STOPPING = 1.0


class _ReaderProcess:
    """The node's connection to one metrics reader process."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self.on_message: Callable[[reader.FromReader], None] = lambda message: None
        self._selector = selector
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.pid = os.fork() or _become_reader(theirs.fileno())
        self._inbox = MessageReader[reader.FromReader](self._socket.fileno(), reader.FromReader)
        self.outbox = MessageWriter(self._socket.fileno())
        selector.register(self._socket, selectors.EVENT_READ, self._read)

    @property
    def is_alive(self) -> bool:
        return self._socket.fileno() >= 0

    def kill(self) -> None:
        if self.is_alive:
            # Kill the reader only if it is still our child, since otherwise its pid may now belong to another process.
            if self.pid in procs.children(os.getpid()):
                procs.send(self.pid, signal.SIGKILL)
            self._close()

    def _read(self) -> None:
        if self.is_alive:
            for message in self._inbox.receive():
                self.on_message(message)
        if self._inbox.closed and self.is_alive:
            self._close()

    def _close(self) -> None:
        self._selector.unregister(self._socket)
        self._socket.close()


def _become_reader(fd: int) -> NoReturn:
    """Turns a fork of the node into a metrics reader. It never returns."""
    try:
        # Keep the garbage collector away from objects inherited from the node. Collecting a file object would close its
        # descriptor, whose number this process may have reused.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        procs.resume_when_orphaned()
        procs.close_all_but({fd})
        with contextlib.suppress(OSError):  # if this fails, the node starts another reader
            reader.MetricsReader(fd).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class ReaderPool:
    """Keeps idle metrics reader processes for reuse, so that an attempt need not start a new one."""

    def __init__(self, selector: selectors.BaseSelector, orphans: OrphanReaper) -> None:
        self._selector = selector
        self._orphans = orphans
        self._idle: list[_ReaderProcess] = []

    def take(self) -> _ReaderProcess:
        """Returns an idle reader process, or starts one."""
        self._idle = [reader for reader in self._idle if reader.is_alive]
        process = self._idle.pop() if self._idle else _ReaderProcess(self._selector)
        self._orphans.mark_as_ours(process.pid)
        return process

    def give_back(self, process: _ReaderProcess) -> None:
        self._idle.append(process)

    def close(self) -> None:
        for process in self._idle:
            process.kill()


class MetricsFeed:
    """One attempt's metrics, as far as its reader has reported them."""

    def __init__(self, order: StartAttempt, pool: ReaderPool, emit: Callable[[ObjectiveReported], None]) -> None:
        self.latest: dict[str, Any] = {}
        self.trend: list[float] = []
        self.points = 0
        self.bookmark = Bookmark()
        self.result: reader.Finished | None = None
        # Paths that may be on a full disk; the reader checks them after the attempt ends.
        self.disk_suspicion: DiskSuspicion | None = None
        self._order = order
        self._pool = pool
        self._emit = emit
        self._finish: reader.Finish | None = None
        self._readers_used = 0
        self._last_heard = math.inf
        self._process = self._start_reader()

    def finish(self, ended: AttemptEnded, *, skip_log: bool) -> None:
        """Asks the reader to read what is left, now that the attempt has ended."""
        if not self.result and not (self._finish and self._finish.skip_log == skip_log):
            self._finish = reader.Finish(skip_log, ended.ran_to_end, ended.exit_code != 0, self.disk_suspicion)
            self._last_heard = time.monotonic()
            if self._process.is_alive:
                self._process.outbox.send(self._finish)

    def advance(self, now: float) -> None:
        """Replaces the attempt's metrics reader if it has died, or has hung since the attempt ended.

        If too many readers have failed, it reads the ended attempt's metrics file in the node itself.
        """
        if self.result:
            return
        patience = _SILENT_SECONDS_WHEN_STOPPING if self._finish and self._finish.skip_log else _SILENT_SECONDS
        if self._finish and now > self._last_heard + patience:
            self._process.kill()
            # Skip the full-disk check from now on, since it may be what made the reader hang.
            self.disk_suspicion = None
            self._finish = structs.replace(self._finish, disk_suspicion=None)
        if self._process.is_alive:
            self._process.outbox.flush()
        elif self._readers_used < _MAX_READERS_PER_ATTEMPT:
            with contextlib.suppress(OSError):
                self._process = self._start_reader()
        elif self._finish:
            # Every reader that this attempt is allowed has died or hung. Read the metrics file in the node itself,
            # although that blocks its loop, rather than lose the results.
            attempt = RunMetrics(self._order.objective, read_points).read_attempt(
                MetricsFile(self._order.files.metrics)
            )
            watch = self._order.watch
            file_use = read_log(watch.log, has_failed=self._finish.has_failed) if watch else FileUse()
            self.result = reader.Finished(attempt.summary(), None, file_use, self.points, skipped_log=True)

    def abandon(self) -> None:
        """Kills the reader, for an attempt that could not start."""
        self._process.kill()

    @property
    def log_is_read(self) -> bool:
        """Returns whether the reader has finished, and has read the attempt's log to its end."""
        return bool(self.result and not self.result.skipped_log)

    def warnings(self, *, ended_well: bool = False) -> list[AttemptWarning]:
        """Returns the warnings about the metrics that have been read so far."""
        is_complete = ended_well and self.log_is_read
        warnings = pattern_warnings(self._order.patterns, self.bookmark.patterns, is_complete=is_complete)
        if self.result and self.result.bad_lines:
            text = f"skipped {show_count(self.result.bad_lines, 'line')} of ISORUN_METRICS: no JSON object"
            warnings.append(AttemptWarning("dropped_value", text))
        return warnings

    def warnings_if_unfinished(self) -> list[AttemptWarning]:
        """Returns an `unread_metrics` warning if the log or TensorBoard's files may hold unread metrics."""
        if self.log_is_read or not (self._order.patterns or self.bookmark.tensorboard.offsets):
            return []
        text = "its output was not read to the end, so later values may be missing; the next start reads its log"
        return [AttemptWarning("unread_metrics", text)]

    def _start_reader(self) -> _ReaderProcess:
        self._readers_used += 1
        process = self._pool.take()
        order = self._order
        process.on_message = self._handle_message
        self._last_heard = time.monotonic()
        process.outbox.send(
            reader.Follow(
                order.run_id,
                order.files,
                order.curve_files,
                order.watch.log if order.watch else None,
                order.patterns,
                order.objective,
                order.sends_reports,
                order.param_names,
                self.bookmark,
            )
        )
        if self._finish:
            process.outbox.send(self._finish)
        return process

    def _handle_message(self, message: reader.FromReader) -> None:
        self._last_heard = time.monotonic()
        if isinstance(message, reader.Busy):
            return
        if isinstance(message, ObjectiveReported):
            self._emit(message)
            return
        self.points, self.bookmark = message.points, message.bookmark or self.bookmark
        if isinstance(message, reader.Update):
            self.latest = message.latest
            self.trend = message.trend
        else:
            self.result = message
            self._pool.give_back(self._process)
