"""Metrics as a file of JSON lines, and the summary of such a file."""

import bisect
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from isorun.model.plan import Objective

# The keys of a point that are no metrics.
TIME = "_time"
SOURCE = "_isorun_source"  # FROM_LOG or, for a progress bar's frame, OVERWRITTEN where a pattern found it; FROM_TRACKER
NOTE = "_isorun_note"  # what a Trainer says of itself: "resumed_mid_epoch" or "trainer_resumed"

FROM_LOG, OVERWRITTEN, FROM_TRACKER = "log", "frame", "tracker"
COUNTERS = ("fold", "epoch", "step", "global_step", "iter", "iteration")  # the outermost loop first
MAX_NAMES = 10_000

Counts = dict[str, float]  # values of `COUNTERS`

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


def is_at_or_after(one: Counts, other: Counts) -> bool | None:
    """None if they have no counter in common."""
    shared = [name for name in COUNTERS if name in one and name in other]
    return [one[name] for name in shared] >= [other[name] for name in shared] if shared else None


def counts_in(point: dict[str, Any]) -> Counts:
    return {name: count for name in COUNTERS if name in point and type(count := point[name]) in (int, float)}


class Curve:
    """An objective's best finite value after each report. A report is one logged value, and the first is number 1."""

    def __init__(self, sign: int) -> None:
        self.sign, self.count = sign, 0
        self.improvements: list[tuple[int, float]] = []  # a report, and its value

    @property
    def best(self) -> float | None:
        return self.improvements[-1][1] if self.improvements else None

    @property
    def score(self) -> float:
        """Lower is better, whatever the goal."""
        return self.sign * self.improvements[-1][1] if self.improvements else math.inf

    def best_after(self, report: int) -> float | None:
        known = bisect.bisect_right(self.improvements, (report, math.inf))
        return self.improvements[known - 1][1] if known else None

    def add(self, value: float) -> None:
        self.count += 1
        self._offer(self.count, value)

    def extend(self, improvements: Iterable[tuple[int, float]], count: int) -> None:
        """By the first `count` reports of a later attempt."""
        for report, value in improvements:
            if report <= count:
                self._offer(self.count + report, value)
        self.count += count

    def _offer(self, report: int, value: float) -> None:
        if -math.inf < self.sign * value < self.score:
            kept = self.improvements
            if len(kept) > 1 and kept[-1][0] * 100 < kept[-2][0] * 101:
                kept.pop()  # one for each 1% of the reports, so that a million of them leave about a thousand
            kept.append((report, value))


class ObjectiveSummary(Struct, frozen=True):
    metric: str
    goal: str
    best: dict[str, Any] | None  # every metric's value where this one was best
    first: Any
    mean: Any
    count: int
    averaged: int  # how many of those are in `mean`
    improvements: list[tuple[int, float]] = []  # of its `Curve`
    first_at: Counts = {}  # at its first report, and at its last
    last_at: Counts = {}
    non_numbers: int = 0  # values that were logged under its name


class MetricSummary(Struct, omit_defaults=True):
    """Each metric's last, lowest and highest value, spelled as strict JSON."""

    last: dict[str, Any] = {}
    low: dict[str, Any] = {}
    high: dict[str, Any] = {}
    objective: ObjectiveSummary | None = None  # for the objective that the sweep had at the time
    digest: str | None = None  # of all its results, if another training could not match them by chance
    notes: list[str] = []
    first_counts: Counts = {}

    def is_for(self, objective: Objective | None) -> bool:
        """Whether it holds all that there is to know of this objective."""
        known = self.objective
        return not (objective and self.last) or bool(
            known and (known.metric, known.goal) == (objective.metric, objective.goal)
        )

    def widen(self, name: str, value: Any) -> None:
        amount = number(value)
        if amount is None or math.isnan(amount):
            return
        if amount <= float(self.low.get(name, math.inf)):
            self.low[name] = value
        if amount >= float(self.high.get(name, -math.inf)):
            self.high[name] = value
