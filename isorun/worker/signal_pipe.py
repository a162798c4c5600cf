"""Turns signals into something that a loop can wait on."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


class SignalPipe:
    """A pipe that gets the number of each signal that has a Python handler."""

    def __init__(self) -> None:
        self.fd, self._write_end = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._write_end, False)
        self._earlier_pipe: int | None = None
        self._earlier_handlers: dict[int, signal._HANDLER] = {}

    def listen(self, catching: Iterable[int] = ()) -> None:
        """Starts writing the numbers of arriving signals to the pipe. Call it on the main thread.

        Each signal in `catching` gets an empty handler, so that it reaches the pipe and has no other effect.
        """
        self._earlier_pipe = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        self._earlier_handlers = {number: signal.signal(number, lambda *_: None) for number in catching}

    def take(self) -> list[int]:
        """Returns the numbers of the signals that have arrived since the last call."""
        try:
            return list(os.read(self.fd, 1 << 16))
        except OSError:
            return []

    def close(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self._earlier_pipe is not None:
            signal.set_wakeup_fd(self._earlier_pipe)
        os.close(self.fd)
        os.close(self._write_end)


def stop_signals_not_ignored() -> list[int]:
    """Returns the stop signals to catch. One that is ignored, as SIGHUP is under nohup, must stay ignored."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
