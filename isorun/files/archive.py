"""Keeps copies of the code that runs have used, in the output folder, readable only by its owner.

`code/<fingerprint>.json` is a manifest: it maps each file's path, relative to the workdir, to its hash. The fingerprint
is the manifest's own hash. `code/files/<hash>` is a copy of the file, unless `kinds.is_private` says that the file is
private.
"""

import contextlib
import json
import os
from pathlib import Path

from isorun.worker.files import kinds

FOLDER = "code"
Manifest = dict[str, str]


def current_umask() -> int:
    """Returns the umask. Reading it means changing it briefly, so call this before any thread writes files."""
    os.umask(umask := os.umask(0o077))
    return umask


def fingerprint_of(manifest: Manifest) -> str:
    return kinds.hash_of(_as_json(manifest))


def _as_json(manifest: Manifest) -> bytes:
    return json.dumps(manifest, sort_keys=True, indent=0).encode()


class CodeArchive:
    """The copies of the code that runs have used, in the output folder's `code/`."""

    def __init__(self, output: Path) -> None:
        self._folder = output / FOLDER
        self.files = self._folder / "files"

    def create(self) -> None:
        """Creates the archive's folders, which only their owner can read."""
        # Do not create the output folder itself, which the user may have removed.
        for folder in (self._folder, self.files):
            folder.mkdir(mode=0o700, exist_ok=True)

    def add_file(self, path: str, contents: bytes, workdir: Path, umask: int) -> str:
        """Copies a file into the archive, unless it is private or has been deleted.

        Returns the hash of `contents` either way.
        """
        name = kinds.hash_of(contents)
        if kinds.may_archive(path, str(workdir), umask):
            kinds.save_once(f"{self.files}/{name}", contents)
        return name

    def file(self, hash: str) -> bytes | None:
        """Returns the contents of the archived file with this hash, or None if there is none."""
        with contextlib.suppress(OSError):
            return (self.files / hash).read_bytes()
        return None

    def add_manifest(self, manifest: Manifest) -> str:
        """Saves a {path: hash} listing of code, and returns its fingerprint."""
        fingerprint = fingerprint_of(manifest)
        kinds.save_once(f"{self._folder}/{fingerprint}.json", _as_json(manifest))
        return fingerprint

    def manifest(self, fingerprint: str) -> Manifest:
        """Returns the {path: hash} of the code with this fingerprint. It is empty if that is not in the archive."""
        try:
            return dict(json.loads((self._folder / f"{fingerprint}.json").read_bytes()))
        except (OSError, ValueError):
            return {}
