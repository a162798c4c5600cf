"""A process that reads one attempt's metrics at a time, so that no slow pattern or disk holds up the node.

For the same reason, it is also the one that looks for a full disk after a failure.
"""

import math
import select
import time
from typing import Any

from msgspec import Struct

from isorun.metrics.summarizer import Summarizer
from isorun.model.messages import FullDisk, RunPaths
from isorun.model.metrics import MetricSummary
from isorun.model.plan import Objective
from isorun.node.full_disk import DiskSuspicion, find_full_disk
from isorun.node.metrics.collector import Bookmark, MetricsCollector
from isorun.node.streams import MessageReader, MessageWriter

_POLL_SECONDS, _POLL_SECONDS_FOR_REPORTS = 0.1, 0.015
_SECONDS_AFTER_NODE = 2.0  # if the node dies, the lines that are already in the log still become metrics


class Follow(Struct, tag=True):
    paths: RunPaths
    patterns: dict[str, str]
    objective: Objective | None
    sends_reports: bool
    param_names: list[str]
    bookmark: Bookmark


class Finish(Struct, tag=True):
    """The attempt has ended: read what is left."""

    skip_log: bool
    disk_suspicion: DiskSuspicion | None


class Update(Struct, tag=True):
    latest: dict[str, Any]
    points: int
    bookmark: Bookmark


class Reports(Struct, tag=True):
    """New values of the objective. A reader that replaces another begins again from the first."""

    earlier: int  # how many came before these
    values: list[float | str]


class Finished(Struct, tag=True):
    summary: MetricSummary
    points: int = 0
    bad_lines: int = 0
    bookmark: Bookmark | None = None
    skipped_log: bool = False
    outlived_its_log: bool = False
    full_disk: FullDisk | None = None


ToReader = Follow | Finish
FromReader = Update | Reports | Finished


class MetricsReader:
    def __init__(self, fd: int) -> None:
        self._inbox, self._outbox = MessageReader[ToReader](fd, ToReader), MessageWriter(fd)
        self._orders: list[ToReader] = []

    def serve(self) -> None:
        while self._orders or not self._inbox.closed:
            if not self._orders:
                self._wait(None)
            elif isinstance(order := self._orders.pop(0), Follow):
                self._follow(order)

    def _follow(self, order: Follow) -> None:
        reports, bookmark = Reports(0, []), order.bookmark
        on_report = reports.values.append if order.sends_reports else None
        summarizer = Summarizer(order.objective, set(order.param_names), on_report)
        collector = MetricsCollector(order.paths, order.patterns, summarizer, bookmark)
        reported, leave_at = (0, bookmark.patterns.lines), math.inf
        while time.monotonic() < leave_at:
            last = bool(self._orders) or self._inbox.closed
            skip_log = any(isinstance(one, Finish) and one.skip_log for one in self._orders)
            caught_up = collector.read(last=last, only_own_file=skip_log)
            if caught_up and last:
                outlived, summary = collector.outlived_its_log, collector.close()
                self._send_reports(reports)
                suspicions = (one.disk_suspicion for one in self._orders if isinstance(one, Finish))
                full_disk = next(map(find_full_disk, filter(None, suspicions)), None)
                self._outbox.send(
                    Finished(summary, collector.points, collector.bad_lines, bookmark, skip_log, outlived, full_disk)
                )
                return
            self._send_reports(reports)
            progress = (collector.points, bookmark.patterns.lines)
            if (progress != reported or not caught_up) and not self._outbox.backlog:  # also a sign of life
                self._outbox.send(Update(collector.latest, collector.points, bookmark))
                reported = progress
            self._wait(0 if not caught_up else _POLL_SECONDS_FOR_REPORTS if order.sends_reports else _POLL_SECONDS)
            if self._inbox.closed:
                leave_at = min(leave_at, time.monotonic() + _SECONDS_AFTER_NODE)

    def _send_reports(self, reports: Reports) -> None:
        if reports.values:
            self._outbox.send(reports)
            reports.earlier += len(reports.values)
            reports.values.clear()

    def _wait(self, seconds: float | None) -> None:
        poll = select.poll()
        poll.register(self._inbox.fd, select.POLLIN | (select.POLLOUT if self._outbox.backlog else 0))
        if poll.poll(None if seconds is None else seconds * 1000):
            self._outbox.flush()
            self._orders += self._inbox.receive()
