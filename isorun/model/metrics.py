"""Metrics as a file of JSON lines, and the summary of such a file."""

import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

# The keys of a point that are no metrics.
TIME = "_time"
SOURCE = "_isorun_source"  # set where a pattern found it: FROM_LOG, or OVERWRITTEN for a progress bar's frame
NOTE = "_isorun_note"  # what a Trainer says of itself: "resumed_mid_epoch" or "trainer_resumed"

FROM_LOG, OVERWRITTEN = "log", "frame"
COUNTERS = ("fold", "step", "global_step", "iter", "iteration", "epoch")
MAX_NAMES = 10_000

_decode_flat = msgspec.json.Decoder(dict[str, int | float | str | bool | None]).decode
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def strict(value: Any) -> Any:
    """Writes NaN and infinity as text, since strict JSON has neither."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list) else value


def from_strict(value: Any) -> Any:
    """The reverse of `strict`."""
    if isinstance(value, dict):
        return {key: from_strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_strict(item) for item in value]
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def parse_point(line: bytes) -> dict[str, Any] | None:
    """One line of a metrics file, with nested names joined by `/`. Any program may have written it."""
    try:
        return _decode_flat(line)
    except (ValueError, msgspec.DecodeError):
        pass  # nested, or not strict JSON
    try:
        point = json.loads(line.decode(errors="replace"))
        if b"\\u" in line:  # half a surrogate pair can be read, but never written again
            point = json.loads(json.dumps(point, ensure_ascii=False).encode(errors="replace"))
        return dict(_flat(point, "")) if isinstance(point, dict) else None
    except (ValueError, RecursionError):
        return None


def _flat(point: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in point.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield prefix + name, strict(value)


def number(value: Any) -> float | None:
    """The value as a number, or None if it is not one."""
    if type(value) is float or (type(value) is int and abs(value) < 1e308):
        return value
    return _NOT_FINITE.get(value) if isinstance(value, str) else None


class ObjectiveSummary(Struct, frozen=True):
    metric: str
    goal: str
    best: dict[str, Any] | None  # every metric's value where this one was best
    first: Any
    mean: Any
    count: int


class MetricSummary(Struct, omit_defaults=True):
    """Each metric's last, lowest and highest value, spelled as strict JSON."""

    last: dict[str, Any] = {}
    low: dict[str, Any] = {}
    high: dict[str, Any] = {}
    objective: ObjectiveSummary | None = None  # for the objective that the sweep had at the time
    digest: str | None = None  # of all its results, if another training could not match them by chance
    notes: list[str] = []

    def widen(self, name: str, value: Any) -> None:
        amount = number(value)
        if amount is None or math.isnan(amount):
            return
        if amount <= float(self.low.get(name, math.inf)):
            self.low[name] = value
        if amount >= float(self.high.get(name, -math.inf)):
            self.high[name] = value
