"""Finds the checkpoints that earlier attempts have left in a run's folder."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Container, Iterable, Iterator

from isorun.model.outcome import Checkpoint

_USUAL_NAME = re.compile(r"(?i).*\.(pt|pth|ckpt|safetensors|keras|pth\.tar)|(checkpoint|ckpt)[-_]?\d+")
_MAX_LOOKED_AT = 2000


def newest_matching(run_dir: str, pattern: str, skipped: Container[tuple[str, int]]) -> Checkpoint | None:
    """Returns the newest checkpoint that matches the pattern and is not in `skipped`.

    `skipped` holds (path, modification time) pairs, so a skipped file can be chosen again once it has been rewritten.
    """
    found = _newest_first(run_dir, glob.glob(pattern, root_dir=run_dir, recursive=True))
    left = [candidate for candidate in found if candidate not in skipped]
    return Checkpoint(*left[0], is_passed=True, has_older=len(left) > 1) if left else None


def newest_by_name(run_dir: str) -> Checkpoint | None:
    """Returns the newest file that is named like a checkpoint, for a run with no `resume.from`."""
    paths = itertools.islice(_walk(run_dir), _MAX_LOOKED_AT)
    found = _newest_first(run_dir, (path for path in paths if _USUAL_NAME.fullmatch(os.path.basename(path))))
    return Checkpoint(*found[0]) if found else None


def _walk(run_dir: str) -> Iterator[str]:
    """Yields the relative paths in a run's folder, without entering folders that are named like checkpoints."""
    for folder, folders, files in os.walk(run_dir):
        yield from (os.path.relpath(os.path.join(folder, name), run_dir) for name in [*folders, *files])
        folders[:] = [name for name in folders if not _USUAL_NAME.fullmatch(name)]


def _newest_first(run_dir: str, paths: Iterable[str]) -> list[tuple[str, int]]:
    """Returns (path, modification time) pairs, the newest first.

    Where a coarse clock or a copy has made times equal, the higher number in the name is the newer.
    """
    dated = []
    for path in paths:
        with contextlib.suppress(OSError, UnicodeError):  # a dead link, or a name that the journal could not hold
            dated.append((os.path.normpath(path.encode().decode()), os.stat(os.path.join(run_dir, path)).st_mtime_ns))
    return sorted(
        dated, key=lambda dated_path: (dated_path[1], [*map(int, re.findall(r"\d+", dated_path[0]))]), reverse=True
    )
