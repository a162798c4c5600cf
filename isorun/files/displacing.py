"""Moves files that a run must not start from into `displaced/` in the output folder.

Symbolic links are deleted instead. No other file is.
"""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from isorun.model.file_use import FileSettings, family_of
from isorun.worker.files import contents, kinds, ledger
from isorun.worker.files.ledger import Ledger

FOLDER = "displaced"


def displace_run_folder(output: Path, run_dir: str, attempt: int) -> None:
    """Moves a run's folder aside, after an attempt was discarded for using another run's file.

    That attempt's checkpoints may be based on the other run's weights, so the next attempt must not resume from them.
    """
    if (output / run_dir).is_dir() and any((output / run_dir).iterdir()):
        (output / FOLDER).mkdir(mode=0o700, exist_ok=True)
        os.rename(output / run_dir, _unused_path(output / FOLDER / f"{run_dir}.{attempt}"))


def displace_others_files(settings: FileSettings, families: Collection[str]) -> None:
    """Moves the files that other runs wrote, and that match `families`, into `displaced/`.

    A family is a path with `#` for each number, such as `ckpt-#.pt`. If a family is inside a checkpoint's folder, all
    the files that other runs wrote in that folder move too.
    """
    folders = {os.path.dirname(family) for family in families}
    folders = {folder for folder in folders if kinds.looks_like_checkpoint(os.path.basename(folder))}
    ours = {*settings.earlier_attempts, *settings.ancestors}
    for location in Path(settings.ledgers).glob("*"):
        book = Ledger(str(location))
        lines = book.lines(only_latest=True)
        if not (write := ledger.last_write(lines)) or write["by"] in ours:
            continue
        path = write["path"]
        relative = os.path.relpath(path, settings.workdir)
        family = family_of(relative)
        state = ledger.state_of(path)
        if family not in families and os.path.dirname(family) not in folders:
            continue
        if state and not ledger.was_changed_since(lines, state) and not any("is_meant" in line for line in lines):
            digest = contents.digest(path)
            _move(
                path,
                Path(settings.output, FOLDER),
                Path(write["run"], *(part for part in Path(relative).parts if part != "..")),
            )
            book.delete()
            book.append({"by": settings.attempt, "displaced": digest, "run": write["run"]})
            if os.path.dirname(family) in folders and "#" in os.path.basename(os.path.dirname(family)):
                # Remove the folder if it is now empty, or a script might try to resume from an empty checkpoint-500.
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.dirname(path))


def _move(path: str, folder: Path, name: Path) -> None:
    """Moves a file to `folder/name`, without overwriting one that is there."""
    # Delete a link rather than move it, so that the output folder gets no link to a place outside it.
    if os.path.islink(path):
        os.unlink(path)
        return
    folder.mkdir(mode=0o700, exist_ok=True)
    target = folder / name
    if os.path.lexists(target):  # an earlier attempt has already moved a file of this name
        target.rename(_unused_path(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, target)


def _unused_path(path: Path) -> Path:
    while os.path.lexists(path):
        path = path.with_name(f"{path.name}_")
    return path
