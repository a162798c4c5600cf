"""Finds the volume on which a run ran out of space. Most errors name no path, and the partial file is often gone."""

import contextlib
import itertools
import json
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence

import psutil

from isorun import disk
from isorun.model.messages import AttemptEnded, FullDisk, StartAttempt
from isorun.model.units import GIB
from isorun.policy.verdict import disk_error

_FULL = 64 << 10
_LOW, _LOW_SHARE = GIB, 0.05
_MOST_PATHS = 200
_PATH = re.compile(r"""'([^']+)'|"([^"]+)"|(?<![\w.])(/[^\s:;,]+)""")


def find_full_disk(order: StartAttempt, ended: AttemptEnded, written: Sequence[str]) -> FullDisk | None:
    """For an attempt that failed. `written` holds the paths that it last wrote to, the newest first."""
    if (output := disk.volume_of(order.files.log)) and output[1] < _FULL:  # it could not even print its error
        return FullDisk(*output[:2], is_certain=True)
    if not (error := disk_error(ended)):
        return None
    is_quota = "quota" in error.lower()  # which no figure of the volume's shows
    named = [os.path.join(order.launch.cwd, "".join(found)) for found in _PATH.findall(error)]
    paths = [path for path in named if os.path.isdir(os.path.dirname(path))][-1:]
    paths = paths or ([*written, order.files.run_dir][:1] if is_quota else [*written, *_likely_paths(order)])
    if not (volumes := list(filter(None, map(disk.volume_of, dict.fromkeys(paths))))):
        return None
    mount, free, total = min(volumes, key=lambda volume: volume[1])
    # A command's log may only quote such an error, so there the disk itself must look short of space.
    return FullDisk(mount, free, is_certain=bool(ended.exceptions) or is_quota or free < max(_LOW, total * _LOW_SHARE))


def _likely_paths(order: StartAttempt) -> Iterator[str]:
    cwd, env = order.launch.cwd, ChainMap(order.launch.env, os.environ)
    yield from (order.files.run_dir, cwd, env.get("TMPDIR", "/tmp"), os.path.expanduser("~/.cache"))
    arguments = order.launch.command[1:] if order.launch.command else order.entry.args if order.entry else []
    words = [*arguments, *order.launch.env.values(), *map(str, json.loads(order.params_json).values())]
    paths = [os.path.join(cwd, word.rpartition("=")[2]) for word in words[:_MOST_PATHS]]
    with contextlib.suppress(OSError), os.scandir(cwd) as entries:
        paths += [entry.path for entry in itertools.islice(entries, _MOST_PATHS) if entry.is_symlink()]
    paths += [one.mountpoint for one in psutil.disk_partitions(all=True) if one.mountpoint.startswith(f"{cwd}/")]
    # A data set on a read-only volume has no free space either.
    yield from (path for path in paths if os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK))
