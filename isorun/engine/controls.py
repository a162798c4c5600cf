"""What reaches a running sweep from outside: `isorun stop`, and edits of its file under --watch."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from isorun.engine.loop import Loop
from isorun.engine.scheduler import Scheduler
from isorun.engine.watcher import Reporter
from isorun.model.errors import SweepError
from isorun.store import stop_requests
from isorun.store.lock import Lock

_POLL_SECONDS = 0.25


class Controls:
    def __init__(self, output: Path, lock: Lock, loop: Loop, scheduler: Scheduler, reporter: Reporter) -> None:
        self._output, self._lock, self._loop, self._scheduler, self._reporter = output, lock, loop, scheduler, reporter
        self._next_poll = -math.inf
        self._watched: tuple[str, Callable[[], None]] | None = None
        self._taken_up: object = None
        self._last_seen: object = None

    def watch(self, file: str, version: object, take_up: Callable[[], None]) -> None:
        self._watched, self._taken_up, self._last_seen = (file, take_up), version, version

    def poll(self, about_to_end: bool) -> None:
        if time.monotonic() < self._next_poll and not about_to_end:
            return
        self._next_poll = time.monotonic() + _POLL_SECONDS
        for request in stop_requests.take(self._output, self._lock.me):
            if request.what == "cancel":
                self._loop.send(self._scheduler.cancel(request.run or ""))
            elif request.what == "drain":
                self._loop.drain()
            else:
                self._loop.wind_up("asked to stop")
        if self._watched and not self._loop.is_closing:
            self._look_at_file(*self._watched, about_to_end)

    def _look_at_file(self, file: str, take_up: Callable[[], None], about_to_end: bool) -> None:
        before, self._last_seen = self._last_seen, version_of(file)
        if self._last_seen == self._taken_up or (self._last_seen != before and not about_to_end):
            return  # unchanged, or perhaps still being saved
        self._taken_up = self._last_seen
        try:
            take_up()
        except SweepError as error:
            for line in ["the edit is ignored, and the sweep goes on as it was:", *str(error).splitlines()]:
                self._reporter.say(line, "alert")


def version_of(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
