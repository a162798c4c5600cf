"""How much room files take, and how much their disk has left."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MAX_FILES = 2000  # stop counting here, so that a folder with a data set in it costs no more than a moment


class Volume(NamedTuple):
    """A mounted disk, with its free and total bytes."""

    mount: str
    free: int
    total: int


def size_of(path: str) -> int:
    """Returns the bytes that a file or a folder takes. For a very large folder, a lower bound."""
    size = 0
    for file in itertools.islice(_paths_under(path), _MAX_FILES):
        with contextlib.suppress(OSError):
            size += os.lstat(file).st_blocks * 512
    return size


def volume_of(path: str) -> Volume | None:
    """Returns the disk that holds this path, or would hold it."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        real = Path(path).resolve()
        mount = next(folder for folder in (real, *real.parents) if os.path.ismount(folder))
        usage = shutil.disk_usage(next(folder for folder in (real, *real.parents) if folder.exists()))
        return Volume(str(mount), usage.free, usage.total) if usage.total else None
    return None


def _paths_under(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name) for name in names)
