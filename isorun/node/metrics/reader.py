"""The metrics reader: a helper process that reads the metrics of one attempt at a time.

It is separate from the node so that a slow regular expression or disk cannot block the node. For the same reason it
also reads the list of files that the attempt opened, and checks for a full disk.
"""

import math
import select
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from msgspec import Struct

from isorun.files.use import read_log
from isorun.metrics.files import read_points
from isorun.model.file_use import FileUse
from isorun.model.messages import FullDisk, ObjectiveReported, RunPaths
from isorun.model.metrics import CurveSummary, MetricsFile, MetricSummary, Point
from isorun.model.plan import Objective
from isorun.node.full_disk import DiskSuspicion, find_full_disk
from isorun.node.metrics.collector import Bookmark, MetricsCollector
from isorun.node.streams import MessageReader, MessageWriter
from isorun.study.reporting import CurveReporter
from isorun.study.summary import RunMetrics

_POLL_SECONDS = 0.1
_POLL_SECONDS_FOR_REPORTS = 0.015
_SECONDS_AFTER_NODE = 2.0  # if the node dies, the lines that are already in the log still become metrics
_LATEST = 12
_TREND_POINTS = 20
_POINTS_BETWEEN_SIGNS_OF_LIFE = 5000


class Follow(Struct, tag=True):
    """Tells a reader process to begin reading this attempt's metrics."""

    run_id: str
    paths: RunPaths
    curve_files: list[MetricsFile]
    files_log: str | None
    patterns: dict[str, str]
    objective: Objective | None
    sends_reports: bool
    param_names: list[str]
    bookmark: Bookmark


class Finish(Struct, tag=True):
    """Tells a reader process that the attempt has ended.

    The reader then reads what is left, and sends `Finished`. With `skip_log` it reads only the metrics file, and not
    the log or TensorBoard's files.
    """

    skip_log: bool
    ran_to_end: bool
    has_failed: bool
    disk_suspicion: DiskSuspicion | None


class Busy(Struct, tag=True):
    """Tells the node that its metrics reader is working through a long file, and has not hung."""


class Update(Struct, tag=True):
    """A running attempt's latest metrics, and how far the reader has got."""

    latest: dict[str, Any]
    trend: list[float]
    points: int
    bookmark: Bookmark


class Finished(Struct, tag=True):
    """A reader's last message about an attempt, with all its metrics and the files that it used."""

    summary: MetricSummary
    curve: CurveSummary | None
    file_use: FileUse
    points: int = 0
    bad_lines: int = 0
    bookmark: Bookmark | None = None
    skipped_log: bool = False
    outlived_its_log: bool = False
    full_disk: FullDisk | None = None


ToReader = Follow | Finish
FromReader = Update | Busy | ObjectiveReported | Finished


class MetricsReader:
    """The main loop of a reader process."""

    def __init__(self, fd: int) -> None:
        self._inbox = MessageReader[ToReader](fd, ToReader)
        self._outbox = MessageWriter(fd)
        self._orders: list[ToReader] = []

    def serve(self) -> None:
        """Reads the metrics of one attempt after another, until the node closes the connection."""
        while self._orders or not self._inbox.closed:
            if not self._orders:
                self._wait(None)
            elif isinstance(order := self._orders.pop(0), Follow):
                self._follow_attempt(order)

    def _follow_attempt(self, order: Follow) -> None:
        """Reads one attempt's metrics as they are written, and reports them, until the attempt has ended."""
        bookmark = order.bookmark
        run = RunMetrics(order.objective, self._read_points)
        *earlier, own = order.curve_files or [MetricsFile(order.paths.metrics)]
        for file in earlier:
            run.read_attempt(file)
        bookmark.patterns.matched |= run.matched_by_patterns()
        attempt = run.begin_attempt(own, set(order.param_names))
        collector = MetricsCollector(order.paths, order.patterns, attempt, bookmark)
        reporter = CurveReporter(order.run_id, len(earlier))
        points_reported = None
        updated_at = (0, bookmark.patterns.lines)
        leave_at = math.inf
        while time.monotonic() < leave_at:
            finishes = [later for later in self._orders if isinstance(later, Finish)]
            last = bool(self._orders) or self._inbox.closed
            skip_log = any(finish.skip_log for finish in finishes)
            caught_up = collector.read(last=last, only_own_file=skip_log)
            if order.sends_reports and order.objective and collector.points != points_reported:
                points_reported = collector.points
                for news in reporter.news(run.curve(order.objective.metric)):
                    self._outbox.send(news)
            if caught_up and last:
                self._finish_attempt(order, run, collector, finishes)
                return
            progress = (collector.points, bookmark.patterns.lines)
            # The update also shows that the reader is alive.
            if (progress != updated_at or not caught_up) and not self._outbox.backlog:
                trend = attempt.trend(order.objective.metric, _TREND_POINTS) if order.objective else []
                self._outbox.send(Update(attempt.latest(_LATEST), trend, collector.points, bookmark))
                updated_at = progress
            self._wait(0 if not caught_up else _POLL_SECONDS_FOR_REPORTS if order.sends_reports else _POLL_SECONDS)
            if self._inbox.closed:
                leave_at = min(leave_at, time.monotonic() + _SECONDS_AFTER_NODE)

    def _finish_attempt(
        self, order: Follow, run: RunMetrics, collector: MetricsCollector, finishes: list[Finish]
    ) -> None:
        """Closes the attempt's files, and sends the node `Finished` with the final metrics.

        It sends nothing if `finishes` is empty, which means that the node is gone.
        """
        outlived_its_log = collector.outlived_its_log
        collector.close()
        if not finishes:  # the node is gone
            return
        if finishes[-1].ran_to_end:
            run.mark_as_run_to_end()
        suspicions = (finish.disk_suspicion for finish in finishes if finish.disk_suspicion)
        self._outbox.send(
            Finished(
                summary=run.attempts[-1].summary(),
                curve=run.summary(),
                file_use=self._read_file_use(order.files_log, has_failed=finishes[-1].has_failed),
                points=collector.points,
                bad_lines=collector.bad_lines,
                bookmark=order.bookmark,
                skipped_log=any(finish.skip_log for finish in finishes),
                outlived_its_log=outlived_its_log,
                full_disk=next(map(find_full_disk, suspicions), None),
            )
        )

    def _read_file_use(self, log: str | None, *, has_failed: bool) -> FileUse:
        """Reads the log of which files the attempt opened.

        That can involve comparing large checkpoints, so it sends `Busy` meanwhile, or the node would kill this reader
        as hung.
        """
        if not log:
            return FileUse()
        with futures.ThreadPoolExecutor(1) as thread:
            reading = thread.submit(read_log, log, has_failed=has_failed)
            while not futures.wait([reading], _POLL_SECONDS).done:
                self._outbox.send(Busy())
        return reading.result()

    def _read_points(self, path: str) -> Iterator[Point]:
        """Yields a file's points, and sends signs of life so that the node does not take this reader to be stuck."""
        for count, point in enumerate(read_points(path), 1):
            if count % _POINTS_BETWEEN_SIGNS_OF_LIFE == 0:
                self._outbox.send(Busy())
            yield point

    def _wait(self, seconds: float | None) -> None:
        """Waits up to `seconds` for the node's orders, and sends any messages that are still queued."""
        poll = select.poll()
        poll.register(self._inbox.fd, select.POLLIN | (select.POLLOUT if self._outbox.backlog else 0))
        if poll.poll(None if seconds is None else seconds * 1000):
            self._outbox.flush()
            self._orders += self._inbox.receive()
