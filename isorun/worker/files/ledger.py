"""Which runs have written a file outside their own folders, in order.

Each such file has a ledger of JSON lines in the output folder, which all runs append to. A line has `by`, the attempt
that adds it, and is one of these:

    a write      `at`, `path`, `run`, `experiment`, `replaced` (the digest of what was there) and more
    `left`       the file's size and time, once a save or the whole attempt was over
    `is_meant`   it has been seen to be a table that runs extend, or a cache that they make alike
    `displaced`  the digest of a version that was moved away, and its `run`. All earlier lines are then gone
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
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def last_write(lines: list[Line]) -> Line | None:
    return next((line for line in reversed(lines) if "at" in line), None)


def was_changed_since(lines: list[Line], state: list[int] | None) -> bool:
    """Returns whether something other than a run has changed the file, since the last run to write it left it."""
    write = last_write(lines)
    for line in reversed(lines):
        if line is write:
            break
        if write and "left" in line and line["by"] == write["by"]:
            return bool(line["left"] != state)
    return False


class Ledger:
    def __init__(self, location: str) -> None:
        self.location = location

    @classmethod
    def of(cls, folder: str, path: str) -> Ledger:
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

    def append(self, line: Line) -> None:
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
