"""Collects everything that is wrong with a sweep file, so that one reading shows it all."""

import difflib
from collections.abc import Iterable
from typing import NoReturn

from isorun.model.errors import UsageError
from isorun.model.units import show_count

MAX_SHOWN = 200


class Problems:
    """Collects the mistakes in a sweep file with their lines, so that they can all be shown at once."""

    def __init__(self, source: str) -> None:
        self._source = source
        # Used as an ordered set: a mistake under `defaults` is found once per experiment, but should be shown once.
        self._found: dict[tuple[int, str], None] = {}
        self.count = 0

    def place(self, line: int) -> str:
        """Returns `file:line`, or just the file if the line is 0."""
        return f"{self._source}:{line}" if line else self._source

    def add(self, line: int, message: str) -> None:
        """Notes a mistake on a line of the file. Raises UsageError once there are too many to show."""
        self.count += 1
        self._found[line, message] = None
        if len(self._found) > MAX_SHOWN:
            self._raise(f"stopped looking after {MAX_SHOWN} problems")

    def stop(self, line: int, message: str) -> NoReturn:
        """Raises at once, for a problem that leaves the rest of the file unreadable."""
        self.add(line, message)
        self._raise()

    def raise_any(self) -> None:
        """Raises UsageError if any mistake has been found."""
        if self._found:
            self._raise()

    def _raise(self, ending: str = "") -> NoReturn:
        """Raises UsageError with all the mistakes found, in the order of their lines."""
        in_order = sorted(self._found, key=lambda problem: problem[0])
        lines = [f"{self.place(line)}: {message}" for line, message in in_order]
        if len(lines) > 1:
            lines.append(ending or show_count(len(lines), "problem"))
        raise UsageError("\n".join(lines))


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Returns the end of a message: the likely spelling of `word`, or else the given hint."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1)
    if close:
        return f"; did you mean `{by_lower_case[close[0]]}`?"
    return f"; {otherwise}" if otherwise else ""


def listing(names: Iterable[str]) -> str:
    """Returns names as a message lists them, each in backticks."""
    return ", ".join(f"`{name}`" for name in names)


def brief(text: str) -> str:
    """Shortens a user's text for an error message."""
    return text if len(text) <= 60 else text[:57] + "..."
