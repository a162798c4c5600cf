"""Saves the project's code as it was when `isorun run` was called, and reads it back.

An experiment's `code` key holds the fingerprint of that version. Files are stored in the archive under their hashes. A
file that git ignores, or that other users cannot read, might hold a secret, so its copy is private and is deleted once
no waiting run needs it.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import msgspec

from isorun.files.archive import FOLDER, CodeArchive, Manifest, fingerprint_of
from isorun.model.errors import FatalError, UsageError
from isorun.model.history import SweepHistory
from isorun.model.plan import Sweep
from isorun.store import lock
from isorun.store.code import git, project
from isorun.store.folder import LEDGERS, PRIVATE_CODE, remove_scratch
from isorun.worker.files import kinds
from isorun.worker.files.ledger import Ledger


class CodeAtCall:
    """The project's code as it is when `isorun run` is called."""

    def __init__(self, sweep: Sweep, history: SweepHistory) -> None:
        """Reads the project's code files, and writes nothing yet."""
        self._sweep = sweep
        self._history = history
        self._contents, is_partial = project.read_files(sweep, history.run_outputs)
        if is_partial:
            limit = f"{project.MAX_FILES:,} code and config files"
            raise UsageError(f"{sweep.workdir} has over {limit}; call from the project's own folder")
        self.manifest = {
            self._relative_to_workdir(path): kinds.hash_of(contents) for path, contents in self._contents.items()
        }
        self.fingerprint = fingerprint_of(self.manifest)

    def equals(self, earlier: Manifest) -> bool:
        """Returns whether the code is the same as the version `earlier`, apart from files that runs write.

        An added or removed file counts as a change.
        """
        changed = {path for path, _ in self.manifest.items() ^ earlier.items()} - self._history.run_outputs
        return bool(earlier) and all(map(self._seems_written_by_a_run, changed))

    def agrees_on(self, earlier: Manifest, paths: Collection[str]) -> bool:
        """Returns whether these files are the same as in an earlier version, apart from those that runs write."""
        counted = (path for path in paths if path not in self._history.run_outputs)
        return bool(earlier) and all(self.manifest.get(path) == earlier.get(path) for path in counted)

    def save(self, umask: int) -> None:
        """Copies the code into the output folder. Files that may hold secrets go to a folder that is deleted later."""
        output = self._sweep.output
        workdir = self._sweep.workdir
        output.mkdir(parents=True, exist_ok=True)
        (output / lock.NAME).touch()  # the lock file marks the folder as isorun's
        (archive := CodeArchive(output)).create()
        ignored = git.ignored(workdir, (name for name in self.manifest if not name.startswith("..")))
        for path, contents in self._contents.items():
            name = self._relative_to_workdir(path)
            folder = archive.files
            if name in ignored or kinds.is_private(str(path), str(workdir), umask):
                (folder := output / PRIVATE_CODE).mkdir(mode=0o700, exist_ok=True)
            kinds.save_once(copy := f"{folder}/{self.manifest[name]}", contents)
            if not os.path.exists(copy):
                raise FatalError(f"the code cannot be kept in {folder}; is its disk full?")
        archive.add_manifest(self.manifest)
        git_state = msgspec.json.encode(git.commit_and_dirty(workdir))
        kinds.save_once(f"{output}/{FOLDER}/{self.fingerprint}.git", git_state)

    def _seems_written_by_a_run(self, name: str) -> bool:
        """Returns whether a run has probably written this file, judging by the ledger and the file's name.

        The journal lists a run's output files only once its attempt has ended.
        """
        path = os.path.normpath(self._sweep.workdir / name)
        book = Ledger.of(f"{self._sweep.output}/{LEDGERS}", path)
        return book.is_written_by_runs() or (kinds.may_be_data(name) and kinds.looks_like_results(name))

    def _relative_to_workdir(self, path: Path) -> str:
        return os.path.relpath(path, self._sweep.workdir)


def git_state_of(output: Path, fingerprint: str) -> tuple[str | None, bool | None]:
    """Returns the commit, and whether the files differed from it, when this code was first kept."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        saved = (output / FOLDER / f"{fingerprint}.git").read_bytes()
        return msgspec.json.decode(saved, type=tuple[str | None, bool | None])
    return None, None


def read_saved_code(sweep: Sweep, fingerprint: str) -> dict[Path, bytes]:
    """Returns the contents of each file of a saved version of the code.

    Raises LookupError if the copies are gone and today's files differ.
    """
    archive = CodeArchive(sweep.output)
    if not (manifest := archive.manifest(fingerprint)):  # the copy is missing, as in a new clone of the project
        today = CodeAtCall(sweep, SweepHistory())
        if today.fingerprint != fingerprint:
            raise LookupError("it")
        manifest = today.manifest
    files = {}
    for name, hash in manifest.items():
        path = Path(os.path.normpath(sweep.workdir / name))
        contents = archive.file(hash)
        with contextlib.suppress(OSError):
            contents = contents if contents is not None else (sweep.output / PRIVATE_CODE / hash).read_bytes()
        if contents is None and kinds.hash_of(todays := kinds.read_code(str(path)) or b"") == hash:
            contents = todays
        if contents is not None:
            files[path] = contents
        # A source file that cannot be restored is an error. A config is not, since it might differ only in a renewed
        # API key.
        elif name.endswith(kinds.SOURCE_SUFFIXES):
            raise LookupError(name)
    return files


def forget_private_files(output: Path) -> None:
    """Deletes the saved copies of code files that might hold secrets."""
    remove_scratch(output / PRIVATE_CODE)
