"""Receives run folders from nodes that do not share the output folder.

It also keeps marker files that show which attempts might still be running on those nodes.
"""

import contextlib
import os
import shutil
import time
import uuid
from pathlib import Path

from isorun.store.folder import remove_scratch

FOLDER = ".isorun-incoming"
_KILL_SECONDS = 30.0


def new_folder(output: Path) -> Path:
    """Creates an empty folder, in which a run's folder is put together as it comes back from a node."""
    (folder := output / FOLDER / uuid.uuid4().hex).mkdir(parents=True)
    return folder


def reuse(old: Path, new: Path) -> None:
    """Hard-links or copies an unchanged file from a run's old folder into the one being fetched."""
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError:  # a file system without hard links
        shutil.copy2(old, new, follow_symlinks=False)


def put_in_place(staging: Path, run_dir: Path) -> None:
    """Replaces a run's folder with the one fetched from a node.

    If this is killed half way, `tidy` brings the old folder back.
    """
    old = staging.with_name(f"{run_dir.name}.old")
    remove_scratch(old)
    with contextlib.suppress(FileNotFoundError):
        run_dir.rename(old)
    staging.rename(run_dir)
    remove_scratch(old)


def sign_of_life(output: Path, run_id: str) -> Path:
    """Returns the path of the marker file for a run's attempt on a remote node.

    The file is touched for as long as the node is heard from, and deleted once the attempt is known to be dead.
    """
    return output / FOLDER / f"{run_id}.alive"


def may_be_alive(output: Path, timeout: float) -> bool:
    """Returns whether an attempt left by an earlier isorun process might still be active.

    Its node needs up to `timeout` seconds to notice that the sweep is gone, and more to kill the attempt. An attempt
    whose folder is being fetched counts too.
    """
    for path in (output / FOLDER).glob("*.alive"):
        with contextlib.suppress(OSError):
            if time.time() < path.stat().st_mtime + timeout + min(timeout, _KILL_SECONDS):
                return True
    return False


def tidy(output: Path) -> None:
    """Deletes unfinished downloads, and restores a run's folder if a kill interrupted its replacement."""
    for old in (output / FOLDER).glob("*.old"):
        if not (output / old.stem).exists():
            old.rename(output / old.stem)
    remove_scratch(output / FOLDER)
