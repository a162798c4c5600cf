"""Saves what the live view shows in the output folder, where `isorun status` reads it from any host."""

import contextlib
import functools
import os
from concurrent import futures
from pathlib import Path

import msgspec

from isorun.background import BackgroundThread
from isorun.scheduler.snapshot import StatusSnapshot, take_snapshot
from isorun.scheduler.sweep_state import SweepState
from isorun.store.lock import LockHolder

NAME = "status.json"
_EVERY_SECONDS = 1.0
_LAST_SECONDS = 1.0


class SavedStatus(msgspec.Struct, frozen=True):
    """The contents of status.json: which process runs the sweep, and its live view."""

    holder: LockHolder  # the sweep process that wrote this, so that a file left by a killed sweep can be ignored
    snapshot: StatusSnapshot


class StatusWriter:
    """Saves the sweep's status on a background thread, so that a slow disk does not hold up the sweep.

    While one write is still under way, further updates are skipped.
    """

    def __init__(self, output: Path, holder: LockHolder) -> None:
        self._path = output / NAME
        self._holder = holder
        self._due_at = 0.0
        self._thread = BackgroundThread("status")
        self._last = self._thread.submit(lambda: None)

    def update(self, state: SweepState) -> None:
        """Saves the sweep's state for `isorun status` in the background, if that is due."""
        if state.now >= self._due_at and self._last.done():
            self._due_at = state.now + _EVERY_SECONDS
            contents = msgspec.json.encode(SavedStatus(self._holder, take_snapshot(state)))
            self._last = self._thread.submit(functools.partial(self._write, contents))

    def close(self) -> None:
        with contextlib.suppress(OSError, futures.TimeoutError):
            self._thread.submit(self._path.unlink).result(_LAST_SECONDS)
        self._thread.close()

    def _write(self, contents: bytes) -> None:
        partial = self._path.with_suffix(".partial")
        # A full disk can be ignored here, since the next write to the journal reports it.
        with contextlib.suppress(OSError):
            try:
                partial.write_bytes(contents)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)


def read_status(output: Path, holder: LockHolder) -> tuple[StatusSnapshot, float] | None:
    """Returns a running sweep's status and when it was saved, or None while that sweep is still starting."""
    with contextlib.suppress(OSError, msgspec.DecodeError), (output / NAME).open("rb") as file:
        if (saved := msgspec.json.decode(file.read(), type=SavedStatus)).holder == holder:
            return saved.snapshot, os.fstat(file.fileno()).st_mtime
    return None
