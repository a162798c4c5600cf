"""Reads the scalars that a run writes to TensorBoard."""

import contextlib
import itertools
import os
import struct
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec import Struct

from isorun.metrics.events import Event, parse_event
from isorun.model.metrics import EVENT_END, EVENTS_FILE, FROM_TENSORBOARD, SOURCE, TIME

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0  # the seconds between two searches for new event files
_MAX_FOLDERS = 2000
_MAX_EVENTS = 5000  # the most events to read in one call, so that the reader stays responsive
_LARGEST_SCALAR_EVENT = 1 << 16
# A record is its length, a checksum, the event and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER = 4


class TensorBoardProgress(Struct):
    """How many bytes of each event file have been read, by its path."""

    offsets: dict[str, int] = {}


class TensorBoardReader:
    """Follows the TensorBoard event files of one attempt."""

    def __init__(self, run_dir: str, started_at: float, progress: TensorBoardProgress) -> None:
        """Prepares to read the event files under `run_dir`, skipping what earlier attempts wrote.

        `started_at` is the attempt's start, as a file modification time. In a file that has not changed since then,
        only events added later are read.
        """
        self.caught_up = True
        self._run_dir = os.path.realpath(run_dir)
        self._offsets = progress.offsets
        self._last_named = ""
        for path in self._search():
            if (status := os.stat(path)).st_mtime <= started_at:
                self._offsets.setdefault(path, status.st_size)
        self._pause = _SHORTEST_PAUSE
        self._next_search = time.monotonic() + _SHORTEST_PAUSE

    def read(self, *, last: bool) -> list[dict[str, Any]]:
        """Returns a point for each new event that holds a scalar.

        Each event file's points are preceded by an extra point that gives the file's path. `last` means that the
        attempt has ended, and forces a search for new event files.
        """
        if last or time.monotonic() > self._next_search:
            self._pause = min(self._pause * 1.25, _LONGEST_PAUSE)
            self._next_search = time.monotonic() + self._pause
            self._offsets.update(dict.fromkeys(self._search(), 0) | self._offsets)
        events = list(itertools.islice(self._new_events(), _MAX_EVENTS))
        self.caught_up = len(events) < _MAX_EVENTS
        points: list[dict[str, Any]] = []
        for path, in_file in itertools.groupby(events, key=lambda found: found[0]):
            folder = os.path.relpath(os.path.dirname(path), self._run_dir)
            found = [_event_as_point(folder, event, end) for _, event, end in in_file if event]
            if any(found):
                points += [{EVENTS_FILE: path}, *filter(None, found)]
        return points

    def note_point(self, point: dict[str, Any]) -> None:
        """Learns from a line of the metrics file which event files to follow, and how far they have been read.

        The run announces each event file that it writes, even outside its own folder. The offsets keep this reader from
        repeating the points of a previous reader process, which was killed before it told the node how far it had read.
        """
        if isinstance(path := point.get(EVENTS_FILE), str):
            self._offsets.setdefault(path, 0)
            self._last_named = path
        elif type(end := point.get(EVENT_END)) is int and self._last_named:
            self._offsets[self._last_named] = max(self._offsets[self._last_named], end)

    def _search(self) -> list[str]:
        """Returns the paths of the TensorBoard event files in the run's folder.

        This finds those that no Python code announced in the metrics file. Symbolic links are skipped, since W&B makes
        links to the same files.
        """
        folders = itertools.islice(os.walk(self._run_dir), _MAX_FOLDERS)
        paths = (os.path.join(folder, name) for folder, _, names in folders for name in names if ".tfevents." in name)
        return sorted(path for path in paths if os.path.isfile(path) and not os.path.islink(path))

    def _new_events(self) -> Iterator[tuple[str, Event | None, int]]:
        """Yields each unread event, with its file's path and the offset at which it ends."""
        for path in self._offsets:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                for record in self._read_records(path, file):
                    yield path, parse_event(record), self._offsets[path]

    def _read_records(self, path: str, file: BinaryIO) -> Iterator[bytes]:
        """Yields the bytes of each unread event in a file, and advances the file's stored offset.

        An event that is too large to be a scalar is yielded as empty bytes.
        """
        size = os.fstat(file.fileno()).st_size
        while self._offsets[path] + _HEADER.size <= size:
            file.seek(self._offsets[path])
            length, _ = _HEADER.unpack(file.read(_HEADER.size))
            if (end := file.tell() + length + _FOOTER) > size:
                return  # the event is still being written
            self._offsets[path] = end
            yield file.read(length) if length < _LARGEST_SCALAR_EVENT else b""


def _event_as_point(folder: str, event: Event, end: int) -> dict[str, Any]:
    """Returns an event's scalars as a line of metrics, or {} if it has none.

    `folder` holds the event file, and `end` is the offset at which the event ends in that file.
    """
    # Leave out `hp_metric`, since Lightning writes a placeholder of -1 under that tag.
    scalars = {tag: number for tag, number in event.scalars.items() if tag != "hp_metric"}
    if not scalars:
        return {}
    return {
        **scalars,
        "step": event.step,
        TIME: round(event.time, 3),
        SOURCE: f"{FROM_TENSORBOARD}:{folder}",
        EVENT_END: end,
    }
