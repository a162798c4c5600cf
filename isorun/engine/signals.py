"""Turns the signals that stop a sweep into something its loop can wait on."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator

from isorun.node.streams import read_ready
from isorun.worker.keeper import STOP_SIGNALS


class Signals:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def is_pending(self) -> bool:
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return bool(poll.poll(0))

    def take(self) -> list[int]:
        return list(read_ready(self.fd) or b"")


@contextlib.contextmanager
def caught() -> Iterator[Signals]:
    """A signal that is ignored, as SIGHUP is under nohup, stays ignored."""
    heard, told = os.pipe()
    with contextlib.ExitStack() as undo:
        for fd in (heard, told):
            os.set_blocking(fd, False)
            undo.callback(os.close, fd)

        def tell(number: int, _frame: object) -> None:
            with contextlib.suppress(BlockingIOError):
                os.write(told, bytes([number]))

        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, number, before)
                signal.signal(number, tell)
        yield Signals(heard)
