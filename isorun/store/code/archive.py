"""Keeps each version of a project's code in the output folder, and tells how two versions differ.

`code/<fingerprint>.json` maps each file's path, relative to the workdir, to its hash. `code/files/<hash>` is the file.
"""

import contextlib
import difflib
import functools
import hashlib
import json
import os
from collections.abc import Container, Iterator
from pathlib import Path

Manifest = dict[str, str]


def hash_of(contents: bytes) -> str:
    """The same whichever line endings a checkout has."""
    return hashlib.sha256(contents.replace(b"\r\n", b"\n")).hexdigest()[:16]


class CodeArchive:
    def __init__(self, output: Path) -> None:
        self._folder = output / "code"
        self.manifest = functools.cache(self._read_manifest)

    def add_file(self, contents: bytes, mode: int) -> str:
        self._write_once(f"files/{(name := hash_of(contents))}", contents, mode & 0o666)  # a secret stays as private
        return name

    def file(self, hash: str) -> bytes:
        return (self._folder / "files" / hash).read_bytes()

    def add_manifest(self, manifest: Manifest) -> str:
        text = json.dumps(manifest, sort_keys=True, indent=0).encode()
        self._write_once(f"{(fingerprint := hash_of(text))}.json", text, 0o666)
        return fingerprint

    def diff(self, fingerprint: str, workdir: Path, left_out: Container[str]) -> Iterator[str]:
        """From that version to the files as they are now, as a unified diff's lines."""
        for path, hash in sorted(self.manifest(fingerprint).items()):
            with contextlib.suppress(OSError):
                if path not in left_out and hash_of(now := (workdir / path).read_bytes()) != hash:
                    old, new = (contents.decode(errors="replace").splitlines() for contents in (self.file(hash), now))
                    yield from difflib.unified_diff(old, new, f"{path} (as it ran)", path, n=2, lineterm="")

    def _read_manifest(self, fingerprint: str) -> Manifest:
        try:
            return dict(json.loads((self._folder / f"{fingerprint}.json").read_bytes()))
        except (OSError, ValueError):
            return {}

    def _write_once(self, name: str, contents: bytes, mode: int) -> None:
        path = f"{self._folder}/{name}"
        if os.path.exists(path):
            return
        with contextlib.suppress(OSError):  # the journal's own write reports a full disk
            if not os.path.isdir(files := f"{self._folder}/files"):
                self._folder.mkdir(exist_ok=True)  # never the output folder, which may have been removed
                os.mkdir(files)
            with open(os.open(f"{path}.partial", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(contents)
            os.replace(f"{path}.partial", path)
