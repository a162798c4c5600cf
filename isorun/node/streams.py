"""Lines of JSON over file descriptors, in a way that never blocks either side."""

import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from isorun.model.lines import LineBuffer

T = TypeVar("T")

_CHUNK = 1 << 16
MARK = b"\x1eisorun "

_MAX_NOISE = 100
_decoder_for = functools.cache(msgspec.json.Decoder)


def _read_ready(fd: int) -> bytes | None:
    """Returns what has arrived, or None at the end of the stream."""
    try:
        return os.read(fd, _CHUNK) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


class LineReader:
    """Reads whole lines from a file descriptor, without blocking."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.closed = False
        self._buffer = LineBuffer()

    def lines(self) -> list[bytes]:
        """Returns the complete lines that have arrived. Call it when the descriptor is readable."""
        data = _read_ready(self.fd)
        self.closed = data is None
        return self._buffer.feed(data or b"")


class MessageReader(LineReader, Generic[T]):
    """Reads messages, one JSON object on each line."""

    def __init__(self, fd: int, messages: Any) -> None:
        super().__init__(fd)
        self._decode: Callable[[bytes], T] = _decoder_for(messages).decode

    def receive(self) -> list[T]:
        return [self._decode(line) for line in self.lines() if line]


class MarkedMessageReader(MessageReader[T]):
    """Reads messages that start with MARK, from a stream that login scripts and start-up hooks may print to too."""

    def __init__(self, fd: int, messages: Any) -> None:
        super().__init__(fd, messages)
        self.noise: deque[str] = deque(maxlen=_MAX_NOISE)
        self.garbled = False  # a message was lost, so nothing after it can be trusted

    def receive(self) -> list[T]:
        """Returns the messages that have arrived. Other text, such as a login script's, is kept in `noise`."""
        messages = []
        for line in self.lines():
            noise, marked, message = line.partition(MARK)
            if noise.strip():
                self.noise.append(noise.decode(errors="replace").strip())
            try:
                messages += [self._decode(message)] if marked and not self.garbled else []
            except (ValueError, msgspec.DecodeError):
                self.garbled = True
        return messages


class MessageWriter:
    """Writes messages as JSON lines. What the stream cannot take now is queued, so it never blocks."""

    def __init__(self, fd: int, mark: bytes = b"") -> None:
        self.fd = fd
        self.backlog = bytearray()
        self._mark = mark
        os.set_blocking(fd, False)

    def send(self, message: object) -> None:
        self.backlog += self._mark + msgspec.json.encode(message) + b"\n"
        self.flush()

    def flush(self) -> None:
        """Writes as much of the queued messages as the stream takes without blocking."""
        try:
            while self.backlog:
                del self.backlog[: os.write(self.fd, self.backlog)]
        except BlockingIOError:
            pass
        except OSError:  # the other side is gone, which the reading end will notice
            self.backlog.clear()
