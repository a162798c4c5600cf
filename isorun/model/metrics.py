"""Metrics as a file of JSON lines, and the summary of such a file."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

# A point is one line of a metrics file. The keys below are not metrics. worker/client.py repeats them.
TIME = "_time"
SOURCE = "_isorun_source"  # where the point came from, such as W&B. study/names.py lists the sources
NOTE = "_isorun_note"  # a Trainer's note that it resumed: "resumed", "resumed_mid_epoch" or "trainer_resumed"
RANK = "_isorun_rank"  # which of several ranks logged it
RANKS = "_isorun_ranks"  # how many ranks write to the run's log
LINE = "_isorun_line"  # the number of the log's line in which a pattern found the point
EVENTS_FILE = "_isorun_events"  # the path of a TensorBoard file that the run writes
NOT_METRICS = frozenset({TIME, SOURCE, NOTE, RANK, RANKS, LINE, EVENTS_FILE})

FROM_LOG = "log"  # source: one of the user's `metrics` patterns
PRINTED = "printed"  # source: the objective, found in the printed output by its name
OVERWRITTEN = "frame"  # source: a frame of a progress bar that was then drawn over
FROM_TENSORBOARD = "tensorboard"  # source: followed by a colon and the writer's folder

# The metrics that count progress, from the outermost loop to the innermost.
COUNTERS = ("fold", "epoch", "step", "global_step", "iter", "iteration")
OUTER_COUNTERS = COUNTERS[:2]
MAX_NAMES = 10_000

Point = dict[str, Any]
Position = dict[str, float]  # values of `COUNTERS`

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
    """Turns the text that `strict` wrote for NaN and infinity back into floats."""
    if isinstance(value, dict):
        return {key: from_strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_strict(item) for item in value]
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def parse_point(line: bytes) -> Point | None:
    """Parses one line of a metrics file, joining nested names with `/`.

    Returns None for a broken line, as any program may have written it.
    """
    try:
        return _decode_flat(line)
    except (ValueError, msgspec.DecodeError):
        pass  # the line has nested values, or is not strict JSON
    try:
        point = json.loads(line.decode(errors="replace"))
        if b"\\u" in line:  # half a surrogate pair can be read, but never written again
            point = json.loads(json.dumps(point, ensure_ascii=False).encode(errors="replace"))
        return dict(_flatten(point, "")) if isinstance(point, dict) else None
    except (ValueError, RecursionError):
        return None


def _flatten(point: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in point.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, strict(value)


def number(value: Any) -> float | None:
    """Returns the value as a number, or None if it is not one."""
    if type(value) is float or (type(value) is int and abs(value) < 1e308):
        return value
    return _NOT_FINITE.get(value) if isinstance(value, str) else None


def mean_of(values: Sequence[float]) -> float:
    """Returns the mean, which is NaN or infinite if a value is."""
    try:
        return statistics.fmean(values)
    except (ValueError, OverflowError):  # opposite infinities, or a sum past the largest float
        return sum(values) / len(values)


def counters_in(point: Point) -> Position:
    return {name: count for name in COUNTERS if name in point and type(count := point[name]) in (int, float)}


class CurveSummary(Struct, frozen=True, omit_defaults=True):
    """What the journal keeps of a run's curve, over all its attempts. Values are spelled as strict JSON."""

    # What the summary was made for. When any of these changes, the metrics files are read again.
    metric: str | None = None
    goal: str | None = None
    window: int = 1
    attempts: int = 1
    other_code: list[int] = []  # the indexes of attempts that ran other code than the last one

    first_attempt: int = 0  # the index of the last attempt that began the training anew
    count: int = 0  # how many reports the curve has
    best: dict[str, Any] | None = None  # each metric's value at the position where the objective was best
    elsewhere: list[str] = []  # metrics that were logged only at other steps than the best
    mean: Any = None
    last: Any = None  # the last windowed value, if the objective has a `window`
    improvements: list[tuple[int, float]] = []  # (report number, value) for each new best
    non_numbers: int = 0  # values under the objective's name that are no numbers
    may_repeat: bool = False  # the curve joins attempts that may overlap, with no counter to tell


class MetricSummary(Struct, omit_defaults=True):
    """Each metric's last, lowest and highest value in one attempt, spelled as strict JSON."""

    last: dict[str, Any] = {}
    low: dict[str, Any] = {}
    high: dict[str, Any] = {}
    objective: CurveSummary | None = None  # only format 2 has this, and it covers just this attempt
    digest: str | None = None  # a hash of all its results, unless another training could match them by chance
    notes: list[str] = []


class MetricsFile(Struct, frozen=True):
    """One attempt's part of a run's curve."""

    path: str
    ran_final_code: bool = True
    ran_to_end: bool = False  # the attempt finished, so its last round of metrics is complete
    changes: dict[str, Any] = {}  # params that OOM recovery has changed
    is_discarded: bool = False
