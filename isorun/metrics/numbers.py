"""Finds the number that a pattern was meant to capture in a line."""

import contextlib
import re
from typing import Any

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_THOUSANDS_AFTER_A_LABEL = re.compile(rf"(?<=[ =:]){_THOUSANDS.pattern}(?!,?\.?\d)")
# How torch, NumPy, JAX and TensorFlow print one number. `\S+` stops at the space before `device=` or `dtype=`.
_WRAPPED = re.compile(
    r"(?:[\w.]*(?:[Tt]ensor|[Aa]rray|float|int|Float|Decimal)\w*\()?(?P<open>\[*)'?"
    r"(?P<number>[^\s,()\[\]']+)'?(?P<close>\]*)(?:\)|,(?: \w+=.*)?)?[,;.)}]*"
)
# Numbers of which a pattern such as `([\d.]+)` matches only a part, or nothing.
_UNUSUAL = re.compile(r"(?<![\w.])(?:\d+\.?\d*[eE][-+]\d+|\d+\.\d+[eE]\d+|nan|NaN|inf|Inf)(?!\w)")


def find_value(pattern: re.Pattern[str], line: str) -> Any:
    """Returns the value from the pattern's last match in the line, or None."""
    unusual = [number.span() for number in _UNUSUAL.finditer(line)]
    span = _last_capture(pattern, line)
    if span is None and unusual:
        # With plain numbers of the same lengths in their places, a match tells which of them the pattern is for.
        plain = _UNUSUAL.sub(lambda number: "0.".ljust(len(number[0]), "0"), line)
        span = _last_capture(pattern, plain)
        span = span if span and any(start < span[1] and span[0] < end for start, end in unusual) else None
    if span is None:
        return None
    start, end = span
    for number_start, number_end in unusual:
        if number_start < end and start < number_end:
            start, end = min(start, number_start), max(end, number_end)
    if line[start - 1 : start] == "-" and line[: start - 1].endswith((" ", "=", ":", "(")):
        start -= 1  # the pattern skipped a minus sign
    return as_value(line[start:end])


def as_value(text: str) -> Any:
    r"""Returns a number where the text is one, allowing for the punctuation and the wrappers that `\S+` picks up."""
    bare = text.strip().rstrip(",;)]}%").strip("'\"").removesuffix(".")
    wrapped = _WRAPPED.fullmatch(text.strip()) if "(" in text or "[" in text else None
    # Unbalanced brackets mean that the number is the first of a list.
    if wrapped and len(wrapped["open"]) == len(wrapped["close"]):
        bare = wrapped["number"]
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(bare.replace(",", "") if _THOUSANDS.fullmatch(bare) else bare)
    return text


def _last_capture(pattern: re.Pattern[str], line: str) -> tuple[int, int] | None:
    if not (matches := [match for match in pattern.finditer(line) if match[1]]):
        return None
    start, end = (last := matches[-1]).span(1)
    # `([\d.]+)` stops at the comma of 3,123.45. A pattern that goes on past that comma reads a list.
    whole = _THOUSANDS_AFTER_A_LABEL.match(line, start) if end == last.end() and line[end : end + 1] == "," else None
    return whole.span() if whole else (start, end)
