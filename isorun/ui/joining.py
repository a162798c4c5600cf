"""Gets the runs of an `isorun run` into a sweep: the one that is running, or a new one in the background."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from isorun.config.load import load
from isorun.engine.session import SweepOptions
from isorun.model.call import Call
from isorun.model.errors import AlreadyRunning, FatalError, SweepError, UsageError
from isorun.model.plan import Sweep
from isorun.sources.sweep_file import WatchedFile, version_of
from isorun.store import lock, requests
from isorun.store.requests import Answer
from isorun.ui.detach import LOG, leave_terminal
from isorun.ui.run import run_and_report
from isorun.ui.terminal.progress import Terminal

_POLL_SECONDS = 0.1


def join(file: str, sweep: Sweep, call: Call) -> Answer:
    """Hands the runs of an `isorun run` to the running sweep, or starts a sweep in the background.

    Returns the sweep's answer once the runs are in the journal. The exception is the answer "later": the running sweep
    takes no more runs, so a background process will start them when that sweep has ended. Raises UsageError if the
    sweep refuses the runs, and FatalError if it fails for another reason.
    """
    answer = _ask_running_sweep(sweep.output, call)
    if not answer or answer.outcome == "later":
        started = _start_in_background(file, sweep, call, is_answered=bool(answer))
        answer = answer or started
    if answer.outcome == "refused":
        raise UsageError(answer.text)
    if answer.outcome == "failed":
        raise FatalError(answer.text)
    return answer


def _ask_running_sweep(output: Path, call: Call) -> Answer | None:
    """Asks the running sweep to take a call's runs. Returns its answer, or None if no sweep answers."""
    holder = lock.live_holder(output)
    return requests.send(output, requests.Request(holder, "join", call)) if holder else None


def _start_in_background(file: str, sweep: Sweep, call: Call, *, is_answered: bool) -> Answer:
    """Forks a background process that gets a call's runs started, and returns that process's answer.

    `is_answered` means that the running sweep has already answered "later", so the process answers at once.
    """
    theirs, ours = os.pipe()
    sys.stdout.flush()
    if not (child := os.fork()):
        if os.fork():  # fork twice, so that the caller has no child to reap
            os._exit(0)
        os.close(theirs)
        _Background(file, sweep, call, ours).serve(is_answered=is_answered)
    os.close(ours)
    os.waitpid(child, 0)
    with open(theirs, "rb") as pipe:
        line = pipe.readline()
    died = Answer("failed", f"the sweep ended as it started; see {sweep.output / LOG}")
    return msgspec.json.decode(line, type=Answer) if line else died


class _Background:
    """The background process of an `isorun run`, which runs the sweep.

    If another process is already running the sweep, the new runs are handed to that process instead.
    """

    def __init__(self, file: str, sweep: Sweep, call: Call, pipe: int) -> None:
        self._file = os.path.abspath(file)
        self._output = sweep.output
        self._call = call
        # The sweep as `isorun run` loaded it. It is set to None once `isorun run` has been answered, so that a sweep
        # which starts later reads the file afresh.
        self._sweep: Sweep | None = sweep
        self._pipe: int | None = pipe

    def serve(self, *, is_answered: bool) -> NoReturn:
        """Runs the sweep or hands the new runs to a running sweep, answers `isorun run`, and exits.

        With `is_answered`, it answers "later" at once, so that `isorun run` does not wait for the start.
        """
        try:
            leave_terminal(self._output)
            if is_answered:
                self._answer(Answer("later"))
            while not self._try_once():
                time.sleep(_POLL_SECONDS)
        except SweepError as error:
            print(error, file=sys.stderr)
            self._answer(Answer("refused" if isinstance(error, UsageError) else "failed", str(error)))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

    def _try_once(self) -> bool:
        """Hands the call's runs to a running sweep, or else runs the sweep in this process.

        Returns False if it must be tried again: the other sweep ended without taking the runs, or another process took
        the lock first.
        """
        if holder := lock.live_holder(self._output):
            answer = _ask_running_sweep(self._output, self._call)
            if answer:
                self._answer(answer)
            while answer and answer.outcome == "later" and lock.live_holder(self._output) == holder:
                time.sleep(_POLL_SECONDS)
            return bool(answer and answer.outcome != "later")
        watched = WatchedFile(self._file, version_of(self._file))
        options = SweepOptions(watch=watched, on_detach=lambda: self._answer(Answer()), calls=(self._call,))
        try:
            with Terminal(plain=True) as terminal:
                summary = run_and_report(self._sweep or load(self._file), options, terminal)
        except AlreadyRunning as error:
            return type(error) is not AlreadyRunning
        if summary.outcome.error:
            raise summary.outcome.error
        self._answer(Answer())
        return True

    def _answer(self, answer: Answer) -> None:
        """Tells the `isorun run` that started this process how the start went. Only the first answer is sent."""
        if self._pipe is not None:
            with contextlib.suppress(OSError), open(self._pipe, "wb") as pipe:
                pipe.write(msgspec.json.encode(answer) + b"\n")
        self._pipe = self._sweep = None
