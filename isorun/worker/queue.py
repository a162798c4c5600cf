"""The queue of reports from a worker to its node: a multiprocessing pipe that carries JSON.

`multiprocessing.Queue` is unsafe when a training is killed: its feeder thread loses the last messages, and its lock can
stay held. Its pickles could also carry a tensor into the long-lived node.

Here a message is written before `report` returns, and the kernel releases the lock if its holder dies. Each message has
a start and an end marker, so a half-written one does not corrupt the next.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_START = b"\x1e"  # starts each message, as in RFC 7464; JSON text never holds this byte
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode(message: dict[str, Any]) -> bytes:
    """Returns a message as compact JSON, in UTF-8."""
    return _encode(message).encode(errors="replace")


class Writer:
    """Sends a worker's reports to its node. It is safe to share between threads and with forked children."""

    def __init__(self, connection: Connection[Any, Any]) -> None:
        self._connection = connection
        self._identity = os.fstat(connection.fileno()).st_ino
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def report(self, event: str, **facts: Any) -> None:
        """Sends the node one message. `event` names a class of node/process/reports.py, and `facts` are its fields."""
        fd = self._connection.fileno()
        with contextlib.suppress(OSError), self._lock:  # the node may be gone
            # Check that this is still our pipe: the training could have closed the descriptor, and opened a file with
            # the same number.
            if os.fstat(fd).st_ino == self._identity:
                _lock_out_other_processes(fd, fcntl.LOCK_EX)
                try:
                    self._connection.send_bytes(_START + encode({"type": event, **facts}) + b"\n")
                finally:
                    _lock_out_other_processes(fd, fcntl.LOCK_UN)

    def _renew_lock(self) -> None:
        """Makes a new lock. A forked child needs one, since another thread may have held the old one."""
        self._lock = threading.RLock()  # reentrant, because a signal handler may log


def _lock_out_other_processes(fd: int, operation: int) -> None:
    """Takes or releases the pipe's lock between processes, as `operation` says, if pipes can be locked."""
    with contextlib.suppress(OSError):  # only Linux locks pipes
        fcntl.lockf(fd, operation)


def body_of(line: bytes) -> bytes | None:
    """Returns the last JSON message in a line read from the pipe, or None if it is incomplete."""
    _, marked, body = line.rpartition(_START)
    return body if marked and body.startswith(b"{") and body.endswith(b"}") else None
