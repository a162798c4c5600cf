"""Finds the disk on which a run ran out of space.

This takes guessing: most such errors name no path, and the half-written file has often been deleted.
"""

import contextlib
import itertools
import json
import os
import re
import signal
from collections import ChainMap
from collections.abc import Iterator, Sequence

import psutil
from msgspec import Struct

from isorun import disk
from isorun.model.messages import AttemptEnded, FullDisk, StartAttempt
from isorun.model.units import GIB
from isorun.policy.endings.machine_faults import find_disk_error
from isorun.policy.endings.verdict import disk_error

_FULL = 64 << 10
_LOW = GIB
_LOW_SHARE = 0.05
_MAX_PATHS = 200
_BUS_ERROR = (-signal.SIGBUS, 128 + signal.SIGBUS)
_PATH = re.compile(r"""'([^']+)'|"([^"]+)"|(?<![\w.])(/[^\s:;,]+)""")


class DiskSuspicion(Struct, frozen=True):
    """A failure that a full disk may have caused."""

    order: StartAttempt
    # The run's error message. None if it died of SIGBUS, as a write to a memory-mapped file on a full disk does.
    error: str | None
    # True if the run's Python code raised the error, False if it was found in a log.
    was_raised: bool
    written: list[str]  # the paths that the run last wrote to, the newest first


def full_output_disk(order: StartAttempt, log_error: str | None) -> FullDisk | None:
    """Returns the output folder's disk if it is full, or else None.

    `log_error` is why a write to the run's log failed, if one did. It reveals a used-up quota, which does not show in
    the disk's free space. The run's own error is not needed, since it cannot be logged on a full disk.
    """
    if not (volume := disk.volume_of(order.files.log)):
        return None
    if log_error and find_disk_error(log_error):
        return FullDisk(volume.mount, volume.free, is_certain=True, words=log_error)
    return FullDisk(volume.mount, volume.free, is_certain=True) if volume.free < _FULL else None


def suspect_disk(order: StartAttempt, ended: AttemptEnded, written: list[str]) -> DiskSuspicion | None:
    """Returns the clues for `find_full_disk` if an attempt's failure looks like a full disk, or None."""
    error = disk_error(ended)
    is_suspect = error or ended.exit_code in _BUS_ERROR
    return DiskSuspicion(order, error, bool(ended.exceptions), written) if is_suspect else None


def find_full_disk(suspicion: DiskSuspicion) -> FullDisk | None:
    """Returns the disk whose lack of space ended a run, if any.

    This can hang if one of the run's paths is on a mount that does not respond, such as a dead NFS server's.
    """
    order = suspicion.order
    error = suspicion.error
    written = suspicion.written
    if not error:
        volume = _fullest_disk([*written, *_likely_paths(order)])
        return FullDisk(volume.mount, volume.free, is_certain=True) if volume and volume.free < _FULL else None
    is_quota = "quota" in error.lower()  # a quota does not show in the disk's free space
    quoted = ("".join(found) for found in _PATH.findall(error))
    named = [os.path.join(order.launch.cwd, text) for text in quoted if not find_disk_error(text)]
    paths = [path for path in named if os.path.isdir(os.path.dirname(path))][-1:]
    paths = paths or ([*written, order.files.run_dir][:1] if is_quota else [*written, *_likely_paths(order)])
    if not (volume := _fullest_disk(paths)):
        return None
    # An error that was found in a log might be just text that the program printed. Be certain of it only if it is about
    # a quota, or the disk really is low on space.
    is_short = volume.free < max(_LOW, volume.total * _LOW_SHARE)
    return FullDisk(volume.mount, volume.free, suspicion.was_raised or is_quota or is_short, error)


def _fullest_disk(paths: Sequence[str]) -> disk.Volume | None:
    """Returns the disk with the least free space among those that these paths are on."""
    return min(filter(None, map(disk.volume_of, dict.fromkeys(paths))), key=lambda volume: volume.free, default=None)


def _likely_paths(order: StartAttempt) -> Iterator[str]:
    """Yields the paths that the run may have written to, going by its folders, arguments and variables."""
    cwd = order.launch.cwd
    env = ChainMap(order.launch.env, os.environ)
    yield from (order.files.run_dir, cwd, env.get("TMPDIR", "/tmp"), os.path.expanduser("~/.cache"))
    arguments = order.launch.command[1:] if order.launch.command else order.entry.args if order.entry else []
    words = [*arguments, *order.launch.env.values(), *map(str, json.loads(order.params_json).values())]
    paths = [os.path.join(cwd, word.rpartition("=")[2]) for word in words[:_MAX_PATHS]]
    with contextlib.suppress(OSError), os.scandir(cwd) as entries:
        paths += [entry.path for entry in itertools.islice(entries, _MAX_PATHS) if entry.is_symlink()]
    paths += [
        partition.mountpoint
        for partition in psutil.disk_partitions(all=True)
        if partition.mountpoint.startswith(f"{cwd}/")
    ]
    # Skip paths that cannot be written: a read-only volume, such as a data set's, also shows no free space.
    yield from (path for path in paths if os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK))
