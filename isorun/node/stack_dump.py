"""Has a run's Python processes write their stacks to its log, one after another so that they do not mix."""

import contextlib
import math
import time
from collections.abc import Sequence

import psutil

from isorun.node.files import AttemptFiles
from isorun.policy.endings import stacks
from isorun.worker import procs
from isorun.worker.stacks import ALL_THREADS, MAIN_THREAD

POLL_SECONDS = 0.02

_MAX_CHILDREN = 16
_SECONDS_EACH, _SECONDS_IN_ALL = 0.5, 10.0  # a process that is stuck in a driver never answers
_MAX_PLACES = 3


class StackDump:
    """Collects the Python stacks of an attempt's processes. It signals each in turn to write its stack to the log."""

    def __init__(
        self, workers: dict[int, str], tree: Sequence[psutil.Process], files: AttemptFiles, workdir: str
    ) -> None:
        """Prepares to get the Python stacks of the workers and their children, such as a DataLoader's.

        `workers` maps each worker's pid to its name in messages, such as "rank 0". `tree` holds all of the attempt's
        processes.
        """
        self._files = files
        self._workdir = workdir
        self._names = workers
        able = [
            process
            for process in tree
            if procs.catches(process.pid, MAIN_THREAD) and "python" in procs.program(process.pid)
        ]
        children = [process for process in able if process.pid not in workers][:_MAX_CHILDREN]
        self._to_ask = [*(process for process in able if process.pid in workers), *children]
        self._give_up_at = time.monotonic() + _SECONDS_IN_ALL
        self._asked: psutil.Process | None = None
        self._signals: list[int] = []  # signals that have yet to be sent to the process being asked
        self._answer_due = -math.inf
        self._start = 0
        self._size = 0
        self._places: dict[str, int] = {}  # place in the code → the first process that was there

    @property
    def description(self) -> str:
        """Returns where each process was, as text to append to a sentence.

        It is empty if none was in the user's code.
        """
        places = list(self._places.items())[:_MAX_PLACES]
        return "".join(f"; {self._names.get(pid, 'a child process')} was at {place}" for place, pid in places)

    def advance(self, now: float) -> bool:
        """Asks the next process for its stack. Returns True once all have answered, or are no longer waited for."""
        if self._asked:
            before = self._size
            self._size = self._files.log_size
            if not self._start < before == self._size and now < self._answer_due:
                return False
            frames = stacks.frames_in_dump(self._files.log_tail(self._start))
            if not frames and self._signals:
                if now >= self._answer_due:
                    self._send_next_signal(self._asked, now)
                return False
            if place := stacks.users_place(frames, self._workdir):
                self._places.setdefault(place, self._asked.pid)
        if not self._to_ask or now >= self._give_up_at:
            return True
        self._asked = self._to_ask.pop(0)
        self._signals = [ALL_THREADS, MAIN_THREAD]
        self._files.note(f"the Python stack of process {self._asked.pid}:")
        self._start = self._size = self._files.log_size
        self._send_next_signal(self._asked, now)
        return False

    def _send_next_signal(self, process: psutil.Process, now: float) -> None:
        self._answer_due = now + _SECONDS_EACH
        with contextlib.suppress(psutil.Error):
            process.send_signal(self._signals.pop(0))
