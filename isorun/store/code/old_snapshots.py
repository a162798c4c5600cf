"""Tidies the snapshots in output folders from an older isorun (journal format 2 or earlier).

Runs under `snapshot: true` then ran inside a copy of the project, so the files that they wrote are in that copy.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from isorun.files.archive import CodeArchive
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.notices import Message
from isorun.model.plan import Sweep
from isorun.model.units import show_count
from isorun.worker.files import kinds

_FOLDER = "snapshots"
_DONE = ".isorun-moved"


def move_written_files(sweep: Sweep, history: SweepHistory) -> Iterator[Message]:
    """Moves files that runs wrote in an old snapshot to the project, where runs now look for them.

    Nothing is overwritten.
    """
    if not (sweep.output / _FOLDER).is_dir():
        return
    starts = (attempt.start for run in history.runs.values() for attempt in run.attempts)
    newest_first = sorted((start for start in starts if start.code.is_snapshot), key=lambda start: -start.at)
    for fingerprint in dict.fromkeys(start.code.fingerprint or "" for start in newest_first):
        snapshot = sweep.output / _FOLDER / fingerprint
        if fingerprint and snapshot.is_dir() and not (snapshot / _DONE).exists():
            yield from _move(snapshot, history.code.get(fingerprint, {}), sweep)
            (snapshot / _DONE).touch()


def make_private(output: Path, history: SweepHistory) -> None:
    """Makes the copies of code and configs that an older isorun saved unreadable to other users.

    It also removes the links to the project that a killed sweep left in its snapshots.
    """
    snapshots = [output / _FOLDER / fingerprint for fingerprint in history.code] if (output / _FOLDER).is_dir() else []
    archive = CodeArchive(output).files
    for folder in filter(Path.is_dir, [archive, *snapshots] if history.code else []):
        with contextlib.suppress(OSError):  # the folder may belong to another user
            if not folder.stat().st_mode & 0o077:
                continue
            if folder == archive:
                for run in history.runs.values():
                    _make_configs_private(output, run)
            else:
                for link in filter(Path.is_symlink, list(_paths_in(folder))):
                    link.unlink()
            folder.chmod(0o700)


def _make_configs_private(output: Path, run: RunHistory) -> None:
    for attempt in run.attempts:
        if attempt.start.config_file:
            with contextlib.suppress(FileNotFoundError):
                (output / attempt.start.config_file).chmod(0o600)


def _move(snapshot: Path, manifest: dict[str, str], sweep: Sweep) -> Iterator[Message]:
    """Moves what an older isorun's runs wrote in their snapshot into the project, and overwrites nothing."""
    files = [path for path in _paths_in(snapshot) if path.is_file() and not path.is_symlink()]
    workdir = _copy_of_workdir(snapshot, files, manifest, sweep.workdir)
    moved = 0
    left = []
    for path in files:
        name = os.path.relpath(path, workdir)
        if "__pycache__" in path.parts or manifest.get(name) == kinds.hash_of(kinds.read_code(str(path)) or b""):
            continue
        target = Path(os.path.normpath(sweep.workdir / name))
        try:
            if os.path.lexists(target):
                raise FileExistsError
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
            moved += 1
        except OSError:
            left.append(name)
    if moved:
        yield Message(
            f"moved {show_count(moved, 'file')} that earlier runs wrote from {workdir} to the project", "alert"
        )
    if left:
        names = ", ".join(left[:5]) + (", ..." if len(left) > 5 else "")
        yield Message(f"runs now get the project's own {names}; what earlier runs wrote is still in {workdir}", "alert")


def _copy_of_workdir(snapshot: Path, files: list[Path], manifest: dict[str, str], workdir: Path) -> Path:
    """Returns the folder inside an old snapshot that is the copy of the project's folder.

    The snapshot's top stands for a folder two levels above the project. The project might have been moved or renamed
    since, so the copy is found by the files that it holds.
    """
    inside = [Path(name).parts for name in manifest if not name.startswith("..")]
    for parts in inside[:1]:
        for path in sorted(files, key=lambda path: len(path.parts)):
            folder = path.parents[len(parts) - 1] if path.parts[-len(parts) :] == parts else None
            if folder and all(folder.joinpath(*other).exists() for other in inside[:20]):
                return folder
    tails = (snapshot.joinpath(*workdir.parts[at:]) for at in range(1, len(workdir.parts)))
    return next(filter(Path.is_dir, tails), snapshot)


def _paths_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in [*folders, *files])
