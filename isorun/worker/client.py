"""What a training calls: `isorun.log` and `isorun.current`."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isorun.worker.queue import METRICS, Writer, encode

MAX_ITEMS = 1000

_queue: Writer | None = None
_dropped: set[str] = set()
_after_log: list[Callable[[], None]] = []


class CurrentRun(NamedTuple):
    dir: Path
    params: dict[str, Any]
    attempt: int
    probing: bool


def current() -> CurrentRun | None:
    """The run that this process is part of, or None outside a sweep."""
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

    Tensors and NumPy values become plain numbers. Once this returns, the values survive a kill of the run.
    """
    if _queue is None and "ISORUN_METRICS" not in os.environ:
        return
    record(metrics or {}, more)
    for callback in _after_log:
        callback()


def record(*mappings: Mapping[str, Any]) -> None:
    point: dict[str, Any] = {}
    for values in mappings:
        _gather(values, "", point)
    if not point:
        return
    point["_time"] = round(time.time(), 3)
    body = encode(point)
    if not (_queue and _queue.put(METRICS, body)):
        _append(body)


def connect(queue: Writer) -> None:
    global _queue
    _queue = queue


def after_each_log(callback: Callable[[], None]) -> None:
    _after_log.append(callback)


def warn(kind: str, text: str) -> None:
    print(f"isorun: {text}", file=sys.stderr)
    if _queue:
        _queue.report("WorkerWarning", kind=kind, text=text)


def plain(value: Any) -> Any:
    """The value as strict JSON data. Raises TypeError where it has no such form."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple) and len(value) <= MAX_ITEMS:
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


def _gather(values: Mapping[Any, Any], prefix: str, point: dict[str, Any]) -> None:
    for key, value in values.items():
        name = f"{prefix}{key}"
        try:
            point[name] = plain(value)
        except TypeError:
            if isinstance(value, Mapping) and prefix.count("/") < 20:
                _gather(value, f"{name}/", point)
            elif name not in _dropped:
                _dropped.add(name)
                warn("dropped_value", f"the metric {name} is a {type(value).__name__}, not plain data, and was dropped")


def _append(body: bytes) -> None:
    """For processes that have no queue: a command, or a child that a worker spawned."""
    try:
        with open(os.environ["ISORUN_METRICS"], "ab", buffering=0) as file:
            file.write(body + b"\n")
    except (OSError, KeyError) as error:
        print(f"isorun: metrics were not saved: {error}", file=sys.stderr)
