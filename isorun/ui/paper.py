"""Writes tables as Markdown and LaTeX, with special characters in the cells escaped."""

import re
from collections.abc import Callable, Iterator

from isorun.ui.columns import Grid
from isorun.ui.terminal.tables import aligned
from isorun.ui.text import printable

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's \\, LaTeX would read `[` and `*` as options.
    | {character: f"{{{character}}}" for character in "[*`'"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def markdown(grid: Grid) -> Iterator[str]:
    """Returns the lines of a table in Markdown, with users' text escaped."""
    right, (header, *rows) = _escaped(grid, lambda text: _MARKDOWN.sub(r"\\\g<0>", text))
    rule = ["-" * max(2, len(title) - 1) + (":" if at in right else "-") for at, title in enumerate(header)]
    return (f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def latex(grid: Grid) -> Iterator[str]:
    """Yields the lines of a LaTeX `tabular` that needs no package."""
    right, (header, *rows) = _escaped(grid, lambda text: re.sub("-(?=-)", "-{}", text.translate(_LATEX)))
    yield rf"\begin{{tabular}}{{{''.join('r' if at in right else 'l' for at in range(len(header)))}}}"
    yield from (r"\hline", " & ".join(header) + r" \\", r"\hline")
    yield from (" & ".join(row) + r" \\" for row in rows)
    yield from (r"\hline", r"\end{tabular}")


def _escaped(grid: Grid, escape: Callable[[str], str]) -> tuple[list[int], list[list[str]]]:
    """Returns the indexes of the number columns, and all rows with their cells escaped and padded.

    The first row holds the titles.
    """
    rows = [grid.titles, *grid.rows]
    right = grid.number_columns
    return right, list(aligned(lambda: ([escape(printable(cell)) for cell in row] for row in rows), right))


WRITERS = {"markdown": markdown, "latex": latex}
