"""Gets what a training prints into its log.

The training gets a pipe and not the log file, since `echo text > /dev/stderr` opens the stream again, which would empty
a file.
"""

from __future__ import annotations

import os
import select
import sys
import tempfile
import threading
from collections.abc import Callable

_CHUNK = 1 << 20  # no less than a pipe holds, so that one read empties it


def hold_back() -> int:
    """Sends this process's output to a temporary file, until `release`. Returns the pipe that it went to before.

    A warm worker does this while it imports libraries, since it has no run and no log yet.
    """
    pipe = os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    return pipe


def release(pipe: int) -> None:
    """Sends this process's output to `pipe`, starting with what was held back."""
    sys.stdout.flush()
    with open(pipe, "wb") as file:
        file.write(os.pread(1, _CHUNK, 0))
        os.dup2(pipe, 1)
        os.dup2(pipe, 2)


class OutputCopier:
    """Copies from the pipe to the log. It runs in the keeper, on a thread, so that a slow disk delays no signal."""

    def __init__(self, pipe: int, log: int, on_error: Callable[[OSError], None]) -> None:
        """Starts copying from `pipe` to `log`. `on_error` is called for the first write that fails."""
        self._pipe = pipe
        self._log = log
        self._on_error = on_error
        self._has_failed = False
        self._finish_asked, self._ask_to_finish = os.pipe()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Copies what is still in the pipe, and stops.

        It does not wait for the pipe to close, since the training may have passed it to a service such as sshd.
        """
        os.close(self._ask_to_finish)
        self._thread.join()

    def _copy(self) -> None:
        """Copies from the pipe to the log until the pipe closes or `finish` is called."""
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        poll.register(self._finish_asked, select.POLLIN)
        while True:
            must_finish = self._finish_asked in dict(poll.poll())
            # Poll again, since the last output may have come just before the request to finish.
            if self._pipe in dict(poll.poll(0)):
                if not (data := os.read(self._pipe, _CHUNK)):
                    return
                self._write(data)
            if must_finish:
                return

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._log, data) :]
        except OSError as error:  # go on emptying the pipe, so that the training can still save and exit
            if not self._has_failed:
                self._has_failed = True
                self._on_error(error)
