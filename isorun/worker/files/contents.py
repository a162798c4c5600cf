"""Hashes files and the words in them, to tell whether a new version equals or extends an older one."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import zlib

_LARGEST_TABLE = 4 << 20
_SAMPLED_WORDS = 200


def digest(path: str) -> list[int | str] | None:
    """Returns a file's size and a hash of its contents. For a symlink, the target path stands in for both.

    Returns None for anything else, such as a folder or a missing file.
    """
    try:
        if stat.S_ISLNK((status := os.lstat(path)).st_mode):
            return digest_of_link(os.readlink(path))
        if not stat.S_ISREG(status.st_mode):
            return None
        return [status.st_size, _hash_of_archive(path) or _hash_of_bytes(path)]
    except OSError:
        return None


def digest_of_link(leads_to: str) -> list[int | str]:
    """Returns the length and text of a symlink's target, in place of a file's size and hash."""
    return [len(leads_to), leads_to]


def is_same(first: list[int | str] | None, second: list[int | str] | None) -> bool:
    """Returns whether two digests show the same contents. It is False if either is missing."""
    return bool(first and second and first[1] == second[1])


def word_hashes_in(path: str) -> set[int] | None:
    """Returns a hash of each word and number in a small file, such as a table of results. None for a large one."""
    with contextlib.suppress(OSError, ValueError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if len(contents := file.read(_LARGEST_TABLE + 1) or b"") > _LARGEST_TABLE:
            return None
        if contents.startswith(b"\x80"):  # a pickle, whose values are listed and never loaded
            import pickletools

            values = (value for code, value, _ in pickletools.genops(contents) if code.name != "FRAME")
            return {zlib.crc32(ascii(value).encode()) for value in values}
        return set(map(zlib.crc32, re.findall(rb"[\w.+-]+", contents)))
    return None


def sample_of_words(path: str) -> list[int] | None:
    """Returns the smallest few hashes of a file's words, or None if it is large or unreadable.

    They show later whether a rewritten file has kept its old contents, as a growing table of results does.
    """
    words = word_hashes_in(path)
    return None if words is None else sorted(words)[:_SAMPLED_WORDS]


def _hash_of_archive(path: str) -> str | None:
    """Returns a hash made from the checksums stored in a ZIP or gzip file, or None for other files.

    torch and NumPy save ZIP files. Hashing their bytes would not do, since two saves of the same data differ in names
    and timestamps.
    """
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        # gzip: use the checksum and size in its last 8 bytes, since its header has a timestamp.
        if (start := file.read(4)).startswith(b"\x1f\x8b"):
            file.seek(max(0, os.fstat(file.fileno()).st_size - 8))
            return file.read().hex()
        if start != b"PK\x03\x04":
            return None
        import zipfile

        try:
            parts = [part for part in zipfile.ZipFile(file).infolist() if "serialization_id" not in part.filename]
        except (zipfile.BadZipFile, ValueError):
            return None
    if not all(part.CRC or not part.file_size for part in parts):  # torch has an option to save without checksums
        return None
    listed = [(part.filename.partition("/")[2] or part.filename, part.CRC, part.file_size) for part in parts]
    return hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]


def _hash_of_bytes(path: str) -> str:
    hashed = hashlib.sha256()
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        while chunk := file.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()[:16]
