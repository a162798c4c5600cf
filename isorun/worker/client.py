"""What a training calls: `isorun.log` and `isorun.current`."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isorun.worker.appending import AppendingFile
from isorun.worker.queue import Writer, encode

MAX_ITEMS = 1000
# Keys that isorun adds to a logged line of metrics, for its own use. They must match those in model/metrics.py.
SOURCE = "_isorun_source"
NOTE = "_isorun_note"
RANK = "_isorun_rank"
RANKS = "_isorun_ranks"
EVENTS_FILE = "_isorun_events"
_MARKS = {SOURCE, RANK}

_queue: Writer | None = None
_metrics: AppendingFile | None = None
_dropped: set[str] = set()
_after_log: list[Callable[[], None]] = []


class CurrentRun(NamedTuple):
    """What `isorun.current()` tells a training about its own run."""

    dir: Path
    params: dict[str, Any]
    attempt: int
    probing: bool


def current() -> CurrentRun | None:
    """Returns the run that this process is part of, or None outside a sweep."""
    if "ISORUN_PARAMS" not in os.environ:
        return None
    return CurrentRun(
        dir=Path(os.environ["ISORUN_RUN_DIR"]),
        params=json.loads(Path(os.environ["ISORUN_PARAMS"]).read_bytes()),
        attempt=int(os.environ["ISORUN_ATTEMPT"]),
        probing=os.environ["ISORUN_PROBING"] == "1",
    )


def log(metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Record metrics: `log(loss=0.3, step=7)` or `log({"val/acc": 0.9})`. Outside a sweep it does nothing.

    Tensors and NumPy values become plain numbers. Once this returns, the values survive a kill of the run or of isorun.
    """
    if _queue is None and "ISORUN_METRICS" not in os.environ:
        return
    record(metrics or {}, more, from_this_rank())
    for callback in _after_log:
        callback()


def rank() -> int:
    """Returns this process's global rank in distributed training, which is 0 in a single process."""
    if group := _process_group():
        return int(group.get_rank())
    return _number_in("RANK" if "RANK" in os.environ else "LOCAL_RANK")


def world_size() -> int:
    group = _process_group()
    return int(group.get_world_size()) if group else _number_in("WORLD_SIZE") or 1


def _process_group() -> Any:
    """Returns the `torch.distributed` module if its process group is initialized, or else None."""
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if hasattr(distributed, "is_initialized") and distributed.is_initialized() else None


def _number_in(variable: str) -> int:
    """Returns the whole number in an environment variable, or 0 if it has none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def from_this_rank() -> dict[str, int]:
    """Returns `{RANK: rank}` to add to a logged line, or {} if there is only one rank.

    With this tag, the reader merges the values that several ranks log for one step.
    """
    return {RANK: rank()} if world_size() > 1 else {}


def announce_ranks() -> None:
    """Tells the metrics reader the number of ranks, since each rank can print the same metrics."""
    if (ranks := world_size()) > 1:
        record({RANKS: ranks})


def record(*mappings: Mapping[str, Any]) -> None:
    """Merges the mappings into one line of metrics, and appends it to the run's metrics file.

    Nothing is written if the line would hold only isorun's `SOURCE` and `RANK` tags.
    """
    point: dict[str, Any] = {}
    for values in mappings:
        _add_values(values, "", point)
    if point.keys() <= _MARKS:
        return
    point["_time"] = round(time.time(), 3)
    global _metrics
    try:
        _metrics = _metrics or AppendingFile(os.environ.get("ISORUN_METRICS", os.devnull))
        _metrics.append(encode(point) + b"\n")
    except OSError as error:
        # Tell the node that the disk is full, since the next run would fail to write too.
        if _queue and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _queue.report("MetricsNotSaved", error=error.strerror)
        warn("dropped_value", f"some metrics were not saved: {error.strerror}")


def connect(queue: Writer) -> None:
    """Sets the queue for reports to the node, and opens the metrics file.

    The file is opened now because the training could later run out of file descriptors, or clear the variable that
    holds the path.
    """
    global _queue, _metrics
    _queue = queue
    with contextlib.suppress(OSError):  # if this fails, each `log` call tries again, and warns
        _metrics = AppendingFile(os.environ["ISORUN_METRICS"])


def after_each_log(callback: Callable[[], None]) -> None:
    """Registers a function to be called after each `isorun.log` call."""
    _after_log.append(callback)


def warn(kind: str, text: str) -> None:
    """Prints a warning to the run's log, and has it added to the run's record."""
    print(f"isorun: {text}", file=sys.stderr)
    if _queue:
        _queue.report("WorkerWarning", kind=kind, text=text)


def plain(value: Any) -> Any:
    """Returns the value as strict JSON data. Raises TypeError where it has no such form."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, (list, tuple)) and len(value) <= MAX_ITEMS:
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    try:
        size = math.prod(getattr(value, "shape", ()))
        if hasattr(value, "tolist") and size <= MAX_ITEMS:
            return plain(value.item() if size == 1 else value.tolist())
        return plain(float(value))
    except Exception as error:  # whatever a library raises, a metric must not end the training
        raise TypeError from error


def _add_values(values: Mapping[Any, Any], prefix: str, point: dict[str, Any]) -> None:
    """Adds logged values to a point as plain data. Nested names are joined with `/`."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        try:
            point[name] = plain(value)
        except TypeError:
            if isinstance(value, Mapping) and prefix.count("/") < 20:
                _add_values(value, f"{name}/", point)
            elif name not in _dropped:
                _dropped.add(name)
                warn("dropped_value", f"the metric {name} is a {type(value).__name__}, not plain data, and was dropped")
