"""Reads the scalars that a run writes to TensorBoard under its folder."""

import contextlib
import importlib
import itertools
import os
import struct
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec import Struct

from isorun.model.metrics import FROM_TENSORBOARD, SOURCE, TIME

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0  # between searches for new files
_MOST_FOLDERS = 2000
_MOST_EVENTS = 5000  # at a time, so that the reader stays responsive
_LARGEST_SCALAR_EVENT = 1 << 16
# A record is its length, a checksum, the event and another checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


class TensorBoardProgress(Struct):
    offsets: dict[str, int] = {}
    reader_missing: bool = False


class TensorBoardReader:
    def __init__(self, run_dir: str, started_at: float, progress: TensorBoardProgress) -> None:
        """`started_at` is on the file system's clock. Files that have not changed since are earlier attempts'."""
        self.caught_up = True
        self._run_dir, self._progress, self._offsets = run_dir, progress, progress.offsets
        for path in self._search():
            if (status := os.stat(path)).st_mtime <= started_at:
                self._offsets.setdefault(path, status.st_size)
        self._pause, self._next_search = _SHORTEST_PAUSE, time.monotonic() + _SHORTEST_PAUSE

    def read(self, *, last: bool) -> list[dict[str, Any]]:
        """Returns a point for each new event that holds a scalar."""
        if last or time.monotonic() > self._next_search:
            self._pause = min(self._pause * 1.25, _LONGEST_PAUSE)
            self._next_search = time.monotonic() + self._pause
            self._offsets.update(dict.fromkeys(self._search(), 0) | self._offsets)
        events = list(itertools.islice(self._new_events(), _MOST_EVENTS))
        self.caught_up = len(events) < _MOST_EVENTS
        return [point for folder, event in events if (point := _point(folder, event))]

    def _search(self) -> list[str]:
        folders = itertools.islice(os.walk(self._run_dir), _MOST_FOLDERS)
        paths = (os.path.join(folder, name) for folder, _, names in folders for name in names if ".tfevents." in name)
        return sorted(filter(os.path.isfile, paths))

    def _new_events(self) -> Iterator[tuple[str, Any]]:
        if not self._offsets or self._progress.reader_missing:
            return
        try:
            event_type = importlib.import_module("tensorboard.compat.proto.event_pb2").Event
        except Exception:
            self._progress.reader_missing = True
            return
        for path in self._offsets:
            folder = os.path.relpath(os.path.dirname(path), self._run_dir)
            with contextlib.suppress(OSError), open(path, "rb") as file:
                for record in self._records(path, file):
                    with contextlib.suppress(Exception):  # a damaged record
                        yield folder, event_type.FromString(record)

    def _records(self, path: str, file: BinaryIO) -> Iterator[bytes]:
        size = os.fstat(file.fileno()).st_size
        while self._offsets[path] + _HEADER.size <= size:
            file.seek(self._offsets[path])
            length, _ = _HEADER.unpack(file.read(_HEADER.size))
            if (end := file.tell() + length + _FOOTER) > size:
                return  # still being written
            self._offsets[path] = end
            yield file.read(length) if length < _LARGEST_SCALAR_EVENT else b""


def _point(folder: str, event: Any) -> dict[str, Any]:
    # Lightning writes a placeholder of -1 under this tag.
    scalars = {value.tag: _scalar(value) for value in event.summary.value if value.tag != "hp_metric"}
    point: dict[str, Any] = {tag: number for tag, number in scalars.items() if number is not None}
    if not point:
        return {}
    return point | {"step": event.step, TIME: round(event.wall_time, 3), SOURCE: f"{FROM_TENSORBOARD}:{folder}"}


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.tensor_shape.dim:
        return None
    if len(tensor.tensor_content) == 4 and tensor.dtype == 1:  # DT_FLOAT
        return float(struct.unpack("<f", tensor.tensor_content)[0])
    return next(itertools.chain(tensor.float_val, tensor.double_val), None)
