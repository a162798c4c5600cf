"""Remote calls, which get an answer, and one-way notes, over one byte stream. It is thread-safe."""

import contextlib
import itertools
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

import msgspec

GREETING = b"\x1eisorun-channel\n"  # marks the start of the stream, after whatever a login script prints

_HEADER = struct.Struct("<I")
_LARGEST_FRAME = 256 << 20
_MAX_CALLS_AT_ONCE = 64


class LinkLost(Exception):
    """The stream to the other side has ended."""


class NodeError(Exception):
    """A call has failed on the other side."""


class Channel:
    """One end of the stream between the sweep's machine and a node, for remote calls and one-way messages."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.heard_at = time.monotonic()
        self._incoming = incoming
        self._outgoing = outgoing
        self._writing = threading.Lock()
        self._numbers = itertools.count(1)
        self._awaited: dict[int, Future[Any]] = {}
        self._is_closed = False

    def note(self, name: str, *args: Any) -> None:
        """Sends a one-way message. These are handled in order, and get no answer."""
        self._send(0, name, args)

    def start_call(self, name: str, *args: Any) -> "Future[Any]":
        """Calls a function on the other side without waiting. The future gets its result."""
        number = next(self._numbers)
        future = self._awaited[number] = Future[Any]()
        self._send(number, name, args)
        if self._is_closed and self._awaited.pop(number, None) is not None:
            future.set_exception(LinkLost())
        return future

    def call(self, name: str, *args: Any) -> Any:
        """Calls a function on the other side, and waits for its result."""
        return self.start_call(name, *args).result()

    def serve(self, notes: dict[str, Callable[..., object]], calls: dict[str, Callable[..., object]]) -> None:
        """Handles the other side's messages until the stream ends.

        `notes` maps the names of one-way messages to their handlers, and `calls` maps names to functions whose results
        are sent back. The other side can run only these functions.
        """
        pool = ThreadPoolExecutor(_MAX_CALLS_AT_ONCE)
        try:
            while frame := self._receive():
                number, name, args = frame
                self.heard_at = time.monotonic()
                if not number:
                    notes[name](*args)
                elif name == "result":
                    self._awaited.pop(number).set_result(args[0])
                elif name == "error":
                    self._awaited.pop(number).set_exception(NodeError(args[0]))
                else:
                    pool.submit(self._run_call_and_reply, number, calls[name], args)
        finally:
            self._is_closed = True
            pool.shutdown(wait=False, cancel_futures=True)
            while self._awaited:
                self._awaited.popitem()[1].set_exception(LinkLost())

    def _run_call_and_reply(self, number: int, function: Callable[..., object], args: list[Any]) -> None:
        try:
            self._send(number, "result", [function(*args)])
        except Exception as error:
            self._send(number, "error", [str(error) if isinstance(error, OSError) else repr(error)])

    def _send(self, number: int, name: str, args: Any) -> None:
        """Sends one message. `number` pairs a call with its answer, and is 0 for a one-way message."""
        frame = msgspec.msgpack.encode([number, name, args])
        with self._writing, contextlib.suppress(OSError, ValueError):  # a broken link is noticed on the reading side
            self._outgoing.write(_HEADER.pack(len(frame)) + frame)
            self._outgoing.flush()

    def _receive(self) -> tuple[int, str, list[Any]] | None:
        """Returns the next message as (call number, name, arguments), or None if the stream has ended or is broken."""
        with contextlib.suppress(OSError, struct.error, msgspec.DecodeError):
            (size,) = _HEADER.unpack(self._incoming.read(_HEADER.size))
            if size <= _LARGEST_FRAME:
                return msgspec.msgpack.decode(self._incoming.read(size), type=tuple[int, str, list[Any]])
        return None
