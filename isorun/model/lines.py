"""Splits a stream that arrives in pieces into lines."""

LONGEST_LINE = 64 << 20


class LineBuffer:
    """Splits bytes into lines as they arrive, and holds back an unfinished one."""

    def __init__(self, longest: int = LONGEST_LINE) -> None:
        """`longest` limits a line's length. Of a longer line, only the end is kept."""
        self._longest = longest
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that `data` completes, without their newlines."""
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = self.flush() + lines[0]
        self._unfinished += rest
        del self._unfinished[: -self._longest]
        return [line[-self._longest :] for line in lines]

    def flush(self) -> bytes:
        """Returns the line that has no newline yet, and empties the buffer."""
        rest = bytes(self._unfinished)
        self._unfinished = bytearray()
        return rest
