"""What a training calls: `isorun.log` and `isorun.current`."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isorun.worker.queue import Writer, encode

MAX_ITEMS = 1000

_queue: Writer | None = None
_metrics_path = ""  # kept by a worker, whose training may clear the environment
_metrics_fd = -1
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

    Tensors and NumPy values become plain numbers. Once this returns, the values survive a kill of the run or of isorun.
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
    try:
        _append(encode(point) + b"\n")
    except OSError as error:
        print(f"isorun: metrics were not saved: {error}", file=sys.stderr)
        if _queue:
            _queue.report("MetricsNotSaved", error=error.strerror)


def connect(queue: Writer) -> None:
    global _queue, _metrics_path
    _queue, _metrics_path = queue, os.environ["ISORUN_METRICS"]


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


def _append(line: bytes) -> None:
    """Straight to the file, so that it depends on no other process. It stays open, as closing is slow on NFS."""
    global _metrics_fd
    path = _metrics_path or os.environ.get("ISORUN_METRICS", os.devnull)
    try:  # the training may have closed every descriptor, or the file may have been replaced
        is_open = os.path.samestat(os.fstat(_metrics_fd), os.stat(path))
    except OSError:
        is_open = False
    if not is_open:
        _metrics_fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    while line:
        line = line[os.write(_metrics_fd, line) :]
