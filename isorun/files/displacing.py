"""Moves files out of a run's way, into `displaced/` in the output folder. Only links are deleted."""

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
    """Moves a discarded attempt's folder aside.

    What it saved may come from another run's weights, so the next must not resume from it.
    """
    if (output / run_dir).is_dir() and any((output / run_dir).iterdir()):
        (output / FOLDER).mkdir(mode=0o700, exist_ok=True)
        os.rename(output / run_dir, _unused_path(output / FOLDER / f"{run_dir}.{attempt}"))


def displace_others_files(settings: FileSettings, families: Collection[str]) -> None:
    """Moves away the files that other runs left at these paths, together with the rest of each checkpoint's folder."""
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
                with contextlib.suppress(OSError):  # a script may take an empty checkpoint-500 for a checkpoint
                    os.rmdir(os.path.dirname(path))


def _move(path: str, folder: Path, name: Path) -> None:
    if os.path.islink(path):  # delete a link, since the output folder must not lead elsewhere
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
