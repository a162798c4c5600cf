"""Finds the number that a pattern was meant to capture in a line."""

import contextlib
import re
from typing import Any

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_THOUSANDS_AFTER_A_LABEL = re.compile(rf"(?<=[ =:]){_THOUSANDS.pattern}(?!,?\.?\d)")
# Matches one number as torch, NumPy, JAX or TensorFlow prints it, such as `tensor(0.31, device='cuda:0')`. The text
# after the number is optional, since a user's `\S+` captures only `tensor(0.31,`.
_WRAPPED = re.compile(
    r"(?:[\w.]*(?:[Tt]ensor|[Aa]rray|float|int|Float|Decimal)\w*\()?(?P<open>\[*)'?"
    r"(?P<number>[^\s,()\[\]']+)'?(?P<close>\]*)(?:\)|,(?: \w+=.*)?)?[,;.)}]*"
)
# Numbers such as 1e-05, nan and inf, of which a user's pattern such as `([\d.]+)` matches only a part, or nothing.
_UNUSUAL = re.compile(r"(?<![\w.])(?:\d+\.?\d*[eE][-+]\d+|\d+\.\d+[eE]\d+|nan|NaN|inf|Inf)(?!\w)")


def find_value(pattern: re.Pattern[str], line: str) -> Any:
    """Returns the value from the pattern's last match in the line, or None."""
    unusual = [number.span() for number in _UNUSUAL.finditer(line)]
    span = _span_of_last_capture(pattern, line)
    if span is None and unusual:
        # Replace each unusual number with a plain one of the same length (`nan` with `0.0`) and match again. The match
        # shows which of them the pattern was meant to capture.
        plain = _UNUSUAL.sub(lambda number: "0.".ljust(len(number[0]), "0"), line)
        span = _span_of_last_capture(pattern, plain)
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
    """Returns the number in a captured text, such as `0.31,` or `tensor(0.31)`, or else the text itself."""
    bare = text.strip().rstrip(",;)]}%").strip("'\"").removesuffix(".")
    wrapped = _WRAPPED.fullmatch(text.strip()) if "(" in text or "[" in text else None
    # With unbalanced brackets, as in `[0.3,`, the number is only the first of a list, so do not unwrap it.
    if wrapped and len(wrapped["open"]) == len(wrapped["close"]):
        bare = wrapped["number"]
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(bare.replace(",", "") if _THOUSANDS.fullmatch(bare) else bare)
    return text


def _span_of_last_capture(pattern: re.Pattern[str], line: str) -> tuple[int, int] | None:
    """Returns the (start, end) of what a pattern's group captures at its last match in a line, or None."""
    if not (matches := [match for match in pattern.finditer(line) if match[1]]):
        return None
    start, end = (last := matches[-1]).span(1)
    # `([\d.]+)` captures only the 3 of 3,123.45, so extend the capture to the whole number. But not if the pattern
    # itself goes on past the comma: then the comma separates values.
    whole = _THOUSANDS_AFTER_A_LABEL.match(line, start) if end == last.end() and line[end : end + 1] == "," else None
    return whole.span() if whole else (start, end)
