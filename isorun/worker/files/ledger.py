"""Ledgers: for each file outside the runs' own folders, which runs have written it, in order.

A ledger is a file of JSON lines in the output folder, which all runs append to. Every line has `by`, the attempt that
added it. Its other keys show which of four kinds it is.

`at`: a write, with `path`, `run`, `experiment`, `replaced` (the digest of the overwritten version) and more.

`left`: the file's size and modification time after a save, or when the attempt ended.

`is_meant`: the file is meant to be shared. It is a table that each run adds to, or a cache that runs write with the
same contents.

`displaced`: the file was moved out of a new run's way. This holds its digest, and `run` says who wrote it. The ledger's
earlier lines are deleted.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from typing import Any

Line = dict[str, Any]

_TAIL_BYTES = 8192
_LONGEST_NAME = 100


def names_in(folder: str) -> set[str]:
    """Returns the base names of the files that some run has written, and which therefore have a ledger."""
    with contextlib.suppress(OSError):
        return {name.partition("-")[2] for name in os.listdir(folder)}
    return set()


def state_of(path: str) -> list[int] | None:
    """Returns a file's size and modification time, or None if it does not exist."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def last_write(lines: list[Line]) -> Line | None:
    """Returns the latest of a ledger's lines that records a write, or None if there is none."""
    return next((line for line in reversed(lines) if "at" in line), None)


def was_changed_since(lines: list[Line], state: list[int] | None) -> bool:
    """Returns whether something other than a run has changed the file since a run last wrote it.

    `state` is the file's present size and modification time. It is compared with the state that the last writer
    recorded in the ledger under `left`. If the writer recorded none, the result is False.
    """
    write = last_write(lines)
    for line in reversed(lines):
        if line is write:
            break
        if write and "left" in line and line["by"] == write["by"]:
            return bool(line["left"] != state)
    return False


class Ledger:
    """The record of which runs have written one file."""

    def __init__(self, location: str) -> None:
        self.location = location

    @classmethod
    def of(cls, folder: str, path: str) -> Ledger:
        """Returns the ledger of the file at `path`. `folder` holds all of a sweep's ledgers."""
        name = os.fsdecode(os.fsencode(os.path.basename(path))[:_LONGEST_NAME])
        return cls(f"{folder}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}-{name}")

    def lines(self, *, only_latest: bool = False) -> list[Line]:
        """Returns the ledger's entries in order, or with `only_latest` just the last few."""
        try:
            with open(os.open(self.location, os.O_RDONLY), "rb") as file:
                if only_latest:
                    file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                texts = file.read().splitlines()
        except OSError:
            return []
        lines = []
        for text in texts:
            with contextlib.suppress(ValueError):  # skip a line that the seek or a kill has cut off
                if isinstance(line := json.loads(text), dict) and "by" in line:
                    lines.append(line)
        return lines

    def is_written_by_runs(self) -> bool:
        """Returns whether any run has written the file."""
        return bool(self.lines(only_latest=True))

    def append(self, line: Line) -> None:
        """Adds a line to the record of who wrote this file. Several runs can do so at once."""
        fd = os.open(self.location, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            with contextlib.suppress(OSError):  # on NFS, appending alone is not atomic
                fcntl.lockf(fd, fcntl.LOCK_EX)
            os.write(fd, json.dumps(line).encode() + b"\n")
        finally:
            os.close(fd)

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.location)
