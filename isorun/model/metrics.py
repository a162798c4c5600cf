"""Metrics as a file of JSON lines, and the summary of such a file."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

# A point is one line of a metrics file. The keys below are bookkeeping, not metrics. worker/client.py cannot import
# this module, and has its own copy of them.
TIME = "_time"
SOURCE = "_isorun_source"  # where the point came from, such as W&B. study/names.py lists the sources
NOTE = "_isorun_note"  # a Trainer's note that it resumed: "resumed", "resumed_mid_epoch" or "trainer_resumed"
RANK = "_isorun_rank"  # the rank that logged the point, in a run with several ranks
RANKS = "_isorun_ranks"  # how many ranks write to the run's log
LINE = "_isorun_line"  # the number of the log's line in which a pattern found the point
EVENTS_FILE = "_isorun_events"  # the path of a TensorBoard file that the run writes
EVENT_END = "_isorun_event_end"  # where the point's event ends, as an offset in the latest `EVENTS_FILE` named
NOT_METRICS = frozenset({TIME, SOURCE, NOTE, RANK, RANKS, LINE, EVENTS_FILE, EVENT_END})

FROM_LOG = "log"  # source: one of the user's `metrics` patterns
PRINTED = "printed"  # source: the objective, found in the printed output by its name
OVERWRITTEN = "frame"  # source: a frame of a progress bar that was then drawn over
FROM_TENSORBOARD = "tensorboard"  # source: a TensorBoard file. The full value is `tensorboard:<the writer's folder>`

# The metrics that count progress, from the outermost loop to the innermost.
COUNTERS = ("fold", "epoch", "step", "global_step", "iter", "iteration")
OUTER_COUNTERS = COUNTERS[:2]
MAX_NAMES = 10_000

Point = dict[str, Any]
Position = dict[str, float]  # values of `COUNTERS`

_decode_flat = msgspec.json.Decoder(dict[str, int | float | str | bool | None]).decode
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def strict(value: Any) -> Any:
    """Returns the value with each NaN and infinity replaced by a string, since strict JSON has neither."""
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
        if b"\\u" in line:  # replace any lone surrogate, such as \ud83d, which JSON can parse but UTF-8 cannot encode
            point = json.loads(json.dumps(point, ensure_ascii=False).encode(errors="replace"))
        return dict(_flatten(point, "")) if isinstance(point, dict) else None
    except (ValueError, RecursionError):
        return None


def _flatten(point: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields (name, value) pairs, with nested names joined: `{"val": {"loss": 1}}` gives `val/loss`."""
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
    """Returns the `epoch`, `step` and other counters that a point holds."""
    return {name: count for name in COUNTERS if name in point and type(count := point[name]) in (int, float)}


class CurveSummary(Struct, frozen=True, omit_defaults=True):
    """What the journal keeps of a run's objective values, over all its attempts.

    NaN and infinity are stored as strings, as `strict` gives them.
    """

    # The inputs that this summary was computed from. If any of them changes, the metrics files are read again.
    metric: str | None = None
    goal: str | None = None
    window: int = 1
    attempts: int = 1
    other_code: list[int] = []  # the indexes of the attempts whose code differs from the last attempt's

    first_attempt: int = 0  # the index of the attempt where the curve starts: the latest that trained from scratch
    count: int = 0  # how many reports the curve has
    best: dict[str, Any] | None = None  # each metric's value at the position where the objective was best
    # Metrics that were not logged at the step where the objective was best, only at other steps.
    elsewhere: list[str] = []
    mean: Any = None
    last: Any = None  # the objective's last value after smoothing, if it has a `window`
    improvements: list[tuple[int, float]] = []  # (report number, value) for each new best
    non_numbers: int = 0  # values under the objective's name that are no numbers
    # True if a resumed attempt might have logged some values a second time, and the run logs no step or epoch that
    # would show which values are repeats.
    may_repeat: bool = False


class MetricSummary(Struct, omit_defaults=True):
    """Each metric's last, lowest and highest value in one attempt. NaN and infinity are stored as strings."""

    last: dict[str, Any] = {}
    low: dict[str, Any] = {}
    high: dict[str, Any] = {}
    # A summary of this attempt's objective curve, which only journals of format 2 have.
    objective: CurveSummary | None = None
    # A hash of the attempt's logged results, to detect runs with identical results. None if too few distinct values
    # were logged to tell two trainings apart.
    digest: str | None = None
    notes: list[str] = []


class MetricsFile(Struct, frozen=True):
    """One attempt's metrics file, with what is needed to join it to those of the run's other attempts."""

    path: str
    ran_final_code: bool = True
    ran_to_end: bool = False  # the attempt finished, so it was not cut off between two metrics of its last step
    changes: dict[str, Any] = {}  # params that OOM recovery has changed
    is_discarded: bool = False
