"""Keeps a small file for each of this user's recent sweeps on this machine.

`isorun status` reads these files when it is given no argument.
"""

import contextlib
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from isorun.store import lock

_KEPT_SECONDS = 7 * 86400


class RecentSweep(msgspec.Struct, frozen=True):
    """A sweep that was started on this machine, which `isorun status` lists."""

    file: str | None
    output: str


@contextlib.contextmanager
def noted(file: Path | None, output: Path, *, stays: bool) -> Iterator[None]:
    """Lists this sweep, while it runs, among those that `isorun status` shows with no argument.

    It stays listed afterwards if it is killed, or if `stays` is set, as for a detached sweep. In both cases the user
    has not seen how it ended.
    """
    path = _folder() / f"{hashlib.sha256(os.fsencode(output)).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError):  # a home that is read-only must not keep a sweep from running
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(RecentSweep(str(file) if file else None, str(output))))
        for old in (other for other, sweep in _recorded_sweeps() if not _is_recent(sweep)):
            old.unlink()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if not stays:
                path.unlink()


def recent_sweeps() -> list[RecentSweep]:
    return sorted((sweep for _, sweep in _recorded_sweeps() if _is_recent(sweep)), key=lambda sweep: sweep.output)


def _folder() -> Path:
    """Returns the folder that lists recent sweeps.

    There is one for each host, since a cluster's machines share a home.
    """
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "isorun", socket.gethostname())


def _recorded_sweeps() -> Iterator[tuple[Path, RecentSweep]]:
    """Yields each file that records a started sweep, with that sweep."""
    for path in _folder().glob("*.json"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            yield path, msgspec.json.decode(path.read_bytes(), type=RecentSweep)


def _is_recent(sweep: RecentSweep) -> bool:
    """Returns whether the sweep has run in the last week, judging by its lock file's modification time."""
    try:
        return time.time() < os.stat(Path(sweep.output, lock.NAME)).st_mtime + _KEPT_SECONDS
    except OSError:
        return False
