"""Splits a log into the lines that a terminal would have shown, and tells which were drawn over."""

import re
from typing import NamedTuple

from isorun.model.lines import LineBuffer
from isorun.model.output import without_colour

_LONGEST_LINE = 10_000
_CARRIAGE_RETURN_NEWLINE = re.compile(rb"\r{1,2}\n")
_CURSOR_UP = b"\x1b[A"  # tqdm prints this after each update of a nested progress bar


class ScreenLine(NamedTuple):
    """One line of output. It `is_overwritten` if a progress bar then drew over it."""

    raw: bytes
    is_overwritten: bool

    @property
    def text(self) -> str:
        """Returns the line without colour codes, and with its backspaces applied."""
        text = without_colour(self.raw.decode(errors="replace"))
        return _after_backspaces(text) if "\b" in text else text


class Screen:
    """Splits a program's output into lines, as a terminal would show them."""

    def __init__(self) -> None:
        self._buffer = LineBuffer(_LONGEST_LINE)
        self._frame = b""  # the last text that ended in \r, until it is drawn over or a newline follows

    def feed(self, data: bytes, *, last: bool = False) -> list[ScreenLine]:
        """Returns the lines that `data` adds to the screen.

        Text that ends in a carriage return, such as a progress bar's update, is returned at once and marked as
        overwritten. If a newline then leaves it on the screen, it is returned again as an ordinary line.
        """
        pieces = self._buffer.feed(_CARRIAGE_RETURN_NEWLINE.sub(b"\n", data).replace(b"\r", b"\r\n"))
        lines: list[ScreenLine] = []
        for piece in [*pieces, self._buffer.flush()] if last else pieces:
            if piece.endswith(b"\r"):
                if raw := piece[:-1]:
                    self._frame = raw
                    lines.append(ScreenLine(raw, is_overwritten=True))
                continue
            if raw := piece or self._frame:
                lines.append(ScreenLine(raw, is_overwritten=raw.endswith(_CURSOR_UP)))
            self._frame = b""
        return lines


def _after_backspaces(text: str) -> str:
    """Returns the text as a terminal shows it. A backspace only moves the cursor, and what follows it overwrites."""
    shown = ""
    cursor = 0
    for piece in text.split("\b"):
        shown = shown[:cursor] + piece + shown[cursor + len(piece) :]
        cursor = max(0, cursor + len(piece) - 1)
    return shown
