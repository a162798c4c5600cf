"""Starts the process in which Optuna runs (optuna_models.py), and asks it for points to try."""

import contextlib
import os
import select
import subprocess
import sys

import msgspec

from isorun import boot
from isorun.node.streams import MarkedMessageReader
from isorun.sources.search.optuna_models import Answer, Question

_COMMAND = [sys.executable, boot.__file__, "isorun.sources.search.optuna_models"]
# Optuna gets no GPU and one thread: its matrices are small, and the trainings need the cores.
_VARIABLES = {"CUDA_VISIBLE_DEVICES": ""} | {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")}
_LONGEST_ANSWER_SECONDS = 300  # the first answer includes importing torch, perhaps from a network file system


class SamplerFailed(Exception):
    """Optuna's process has died, or has not answered."""


class ModelProcess:
    """The process in which Optuna runs.

    It ends when the sweep does, since its input then closes, and is restarted if it dies.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def start(self) -> subprocess.Popen[bytes]:
        """Returns the process in which Optuna runs, and starts it if it is not running."""
        if self._is_closed:  # another thread has closed it meanwhile
            raise SamplerFailed("the sweep is over")
        if not self._process or self._process.poll() is not None:
            self._process = subprocess.Popen(
                _COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _VARIABLES,
                start_new_session=True,
            )
        return self._process

    def ask(self, question: Question) -> list[float]:
        """Asks Optuna's process what to try next, and returns its answer: one coordinate for each param.

        Raises `SamplerFailed` if the process dies, hangs or answers with an error.
        """
        process = self.start()
        assert process.stdin and process.stdout
        inbox = MarkedMessageReader[Answer](process.stdout.fileno(), Answer)
        answers = list[Answer]()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(question) + b"\n")
            process.stdin.flush()
        (poll := select.poll()).register(inbox.fd, select.POLLIN)
        while not (answers or inbox.closed) and poll.poll(_LONGEST_ANSWER_SECONDS * 1000):
            answers = inbox.receive()
        if not answers:
            self._kill()
            raise SamplerFailed("its process died or hung")
        if isinstance(answers[0], str):
            raise SamplerFailed(answers[0])
        return answers[0]

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    def _kill(self) -> None:
        if process := self._process:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
