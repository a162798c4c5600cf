"""Has a subprocess read earlier runs' metrics again, and turns its answers into scheduler events.

This is needed after the objective or a `metrics` pattern is edited. The subprocess runs store/rereading.py.
"""

import contextlib
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from isorun import boot
from isorun.background import BackgroundThread
from isorun.model.errors import FatalError
from isorun.scheduler.events import Event, Failed, RunReread
from isorun.store.rereading import Answer
from isorun.study.outdated import OutdatedRun


class Rereader:
    """Reads runs' metrics again in another process, after the objective or a pattern has been edited."""

    def __init__(self, output: Path, on_answer: Callable[[], None]) -> None:
        """`on_answer` is called, on a background thread, each time `take_events` has a new event."""
        self._command = [sys.executable, boot.__file__, "isorun.store.rereading", str(output), str(os.getpid())]
        self._on_answer = on_answer
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._thread: BackgroundThread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def submit(self, runs: list[OutdatedRun]) -> None:
        """Starts reading these runs' metrics again, in the background."""
        question = msgspec.json.encode(runs)  # encode now, since the main thread goes on changing the runs' histories
        self._thread = self._thread or BackgroundThread("reread")
        self._thread.submit(lambda: self._ask_and_report(question, len(runs)))

    def take_events(self) -> Iterator[Event]:
        while not self._events.empty():
            yield self._events.get()

    def close(self) -> None:
        self._is_closed = True
        if self._process:
            self._process.kill()
        if self._thread:
            self._thread.close()

    def _ask_and_report(self, question: bytes, count: int) -> None:
        """Has the helper process read the runs' metrics, and queues an event for each run.

        `question` is the JSON list of `count` runs. If some are not read, it queues a `Failed` event.
        """
        error: str | None = "the process that read them died"
        try:
            for answer in self._ask_helper_process(question):
                if answer.error:
                    error = answer.error
                    break
                count -= 1
                self._queue_event(RunReread(answer.run_id, answer.attempts, answer.entries))
        except OSError as raised:
            error = raised.strerror
        if count:
            self._queue_event(Failed(FatalError(f"the metrics of earlier runs could not be read again: {error}")))

    def _ask_helper_process(self, question: bytes) -> Iterator[Answer]:
        """Sends the runs to a new helper process, and yields its answer for each."""
        if self._is_closed:
            return
        with subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            self._process = process
            assert process.stdin and process.stdout
            process.stdin.write(question)
            process.stdin.close()
            for line in process.stdout:
                with contextlib.suppress(msgspec.DecodeError):  # skip lines that a Python start-up hook has printed
                    yield msgspec.json.decode(line, type=Answer)

    def _queue_event(self, event: Event) -> None:
        self._events.put(event)
        self._on_answer()
