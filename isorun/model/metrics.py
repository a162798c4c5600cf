"""Metrics as a file of JSON lines, and the summary of such a file."""

import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

TIME = "_time"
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


class MetricSummary(Struct, omit_defaults=True):
    """Each metric's last, lowest and highest value, spelled as strict JSON."""

    last: dict[str, Any] = {}
    low: dict[str, Any] = {}
    high: dict[str, Any] = {}

    def add(self, point: dict[str, Any]) -> None:
        for name, value in point.items():
            if name != TIME and (name in self.last or len(self.last) < MAX_NAMES):
                self.last[name] = value
                self._widen(name, value)

    def extend(self, later: "MetricSummary") -> None:
        self.last |= later.last
        for extremes in (later.low, later.high):
            for name, value in extremes.items():
                self._widen(name, value)

    def _widen(self, name: str, value: Any) -> None:
        amount = number(value)
        if amount is None or math.isnan(amount):
            return
        if amount <= float(self.low.get(name, math.inf)):
            self.low[name] = value
        if amount >= float(self.high.get(name, -math.inf)):
            self.high[name] = value
