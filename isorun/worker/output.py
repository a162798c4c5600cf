"""Copies what a training prints into its log. It runs in the keeper, on a thread of its own.

The training gets a pipe and not the log file, since `echo text > /dev/stderr` opens the stream again, which would empty
a file. The thread keeps a slow disk from delaying the keeper's signals.
"""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable

_CHUNK = 1 << 20  # no less than a pipe holds, so that one read empties it


class OutputCopier:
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
