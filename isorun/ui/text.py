"""Makes users' text safe to print, and numbers short enough to read."""

import os
import re
from typing import Any

from isorun.model.metrics import strict
from isorun.model.params import as_text

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Shows control characters instead of letting the terminal obey them."""
    return (
        text if text.isprintable() else _CONTROL.sub(lambda control: control[0].encode("unicode_escape").decode(), text)
    )


def short(value: Any, digits: int = 4) -> str:
    """Returns a value as short text: a number to a few digits, and long text cut off."""
    if isinstance(value, float) and isinstance(strict(value), float):
        return f"{value:.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:.{digits}g}"
    text = "" if value is None else as_text(strict(value))
    return text if len(text) <= 40 else text[:37] + "..."


def near_path(path: str) -> str:
    """Returns a path relative to the current folder, if it lies below that."""
    try:
        return path.removeprefix(os.getcwd().rstrip("/") + "/") if os.getcwd() != "/" else path
    except OSError:
        return path


def show_status(status: str, kind: str | None) -> str:
    """Returns a status with its detail, such as `oom (gpu)` or `pruned (behind)`."""
    return f"{status} ({kind})" if kind else status
