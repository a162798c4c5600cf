"""Formats numbers for tables, with digits that suit their deviation and tell the rows apart."""

import math
from collections.abc import Sequence
from typing import Any

from isorun.store.seeds import MeanAndDeviation
from isorun.ui.text import short

_MAX_EXTRA_DIGITS = 5
_ROWS_TO_TELL_APART = 10


def show_number(value: Any, extra_digits: int = 0) -> str:
    """Returns a number, or a mean with its deviation, as text such as `0.0065 ± 0.0022`.

    A mean for which some runs had no value ends with the count of those that did, as in `(n=3)`.
    """
    if not isinstance(value, MeanAndDeviation):
        return short(value, 4 + extra_digits)
    if value.deviation:
        mean = with_decimals(value.mean, decimals_for(value.deviation) + extra_digits)
        text = f"{mean} ± {with_decimals(_to_two_digits(value.deviation), decimals_for(value.deviation))}"
    else:
        text = short(value.mean, 4 + extra_digits) + (" ± 0" if value.deviation == 0 else "")
    return text + (f" (n={value.averaged})" if value.lacking else "")


def show_apart(values: Sequence[Any]) -> list[str]:
    """Formats a column of numbers with enough digits that the first few rows look equal only if they are."""
    first = [value for value in values[:_ROWS_TO_TELL_APART] if value is not None]
    exact = {
        f"{mean:.12g}" if isinstance(mean := getattr(value, "mean", value), float) else str(mean) for value in first
    }
    for extra in range(_MAX_EXTRA_DIGITS + 1):
        if len({_bare_number(show_number(value, extra)) for value in first}) >= len(exact):
            break
    return [show_number(value, extra) for value in values]


def decimals_for(spread: float) -> int:
    """Returns how many decimals show two significant digits of a spread."""
    return max(0, 1 - math.floor(math.log10(_to_two_digits(spread)))) if 0 < spread < math.inf else 0


def with_decimals(value: float, decimals: int) -> str:
    """Returns a number with this many decimals, or in short form if it is huge, tiny or not finite."""
    if not math.isfinite(value) or abs(value) >= 1e12 or (decimals > 8 and abs(value) < 1e-4):
        return short(value)
    return f"{value:.{min(decimals, 12)}f}"


def _to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _bare_number(text: str) -> str:
    """Returns a cell's number without its `± deviation` and trailing zeros, so that 0.50 equals 0.5."""
    mean = text.partition(" ")[0]
    return mean.rstrip("0").rstrip(".") if "." in mean and "e" not in mean else mean
