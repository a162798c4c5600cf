"""File operations for both the sweep's machine and the node, and copying between them in chunks."""

import contextlib
import hashlib
import os
import shutil
import stat
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from isorun.backends.transfer.channel import Channel

T = TypeVar("T")

CHUNK = 1 << 20
# Files and heartbeats share one stream. These limits keep a heartbeat from waiting behind much file data.
_CHUNKS_IN_FLIGHT = 2
_FILES_IN_FLIGHT = 4


class FileInfo(NamedTuple):
    """What is compared and restored when a file, folder or link is copied."""

    kind: str  # "file", "folder" or "link"
    size: int = 0
    # The modification time, in nanoseconds. Copies keep this time, since `resume` picks the newest checkpoint.
    modified: int = 0
    mode: int = 0
    target: str = ""  # where a link points
    digest: str = ""  # a hash of the contents. Only code has one, since hashing checkpoints would take too long


Listing = dict[str, FileInfo]  # by path within a folder


def info_of(path: str) -> FileInfo | None:
    """Returns a path's kind, size and time, or None if it is gone or is something like a socket."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return FileInfo("link", target=os.readlink(path))
        if stat.S_ISDIR(status.st_mode):
            return FileInfo("folder")
        if stat.S_ISREG(status.st_mode):
            return FileInfo("file", status.st_size, status.st_mtime_ns, status.st_mode & 0o777)
    return None


def list_folder(folder: str) -> Listing:
    """Lists everything under a folder, without following links."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if info := info_of(path):
                found[os.path.relpath(path, folder)] = info
    return found


def read_piece(path: str, offset: int, size: int) -> bytes:
    """Returns up to `size` bytes of a file, starting at `offset`."""
    with open(path, "rb") as file:
        return os.pread(file.fileno(), size, offset)


def digest_of(path: str) -> str | None:
    digest = hashlib.sha256()
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        while piece := file.read(CHUNK):
            digest.update(piece)
        return digest.hexdigest()
    return None


class DigestCache:
    """Hashes files, and caches each hash until its file changes."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[tuple[int, ...], str]] = {}  # path → (the file's state, its hash)

    def added_to(self, folder: str, listing: Listing) -> Listing:
        """Returns the listing of `folder`, with the `digest` of each file filled in."""
        return {
            name: info._replace(digest=self._digest(f"{folder}/{name}")) if info.kind == "file" else info
            for name, info in listing.items()
        }

    def _digest(self, path: str) -> str:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return ""
        # Tools such as `cp -p` set the modification time back, but none can set the change time.
        state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if path not in self._known or self._known[path][0] != state:
            self._known[path] = state, digest_of(path) or ""
        return self._known[path][1]


def write_piece(path: str, offset: int, data: bytes) -> None:
    """Writes `data` into a file at `offset`, creating the file and its folder if need be."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        file.seek(offset)
        file.write(data)


def put_in_place(path: str, partial: str, described: Iterable[Any]) -> None:
    """Creates a folder, link or file at `path`, given the fields of its `FileInfo` in `described`.

    For a file, the contents are already in the temporary file `partial`, which gets its mode and time and is renamed to
    `path`.
    """
    info = FileInfo(*described)
    old = info_of(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if old and (old.kind == "folder") != (info.kind == "folder"):
        remove(path)
    if info.kind == "folder":
        os.makedirs(path, exist_ok=True)
        return
    if info.kind == "link":
        os.symlink(info.target, partial)
    else:
        os.chmod(partial, info.mode & 0o777 | 0o400)
        os.utime(partial, ns=(info.modified, info.modified))
    os.replace(partial, path)


def remove(path: str) -> None:
    """Deletes a file, a link or a whole folder, if it exists."""
    if (info := info_of(path)) and info.kind == "folder":
        shutil.rmtree(path, ignore_errors=True)
    elif info:
        os.unlink(path)


def is_same(first: FileInfo | None, second: FileInfo | None) -> bool:
    """Returns whether two files have the same kind, size and time, allowing for file systems that keep only seconds."""
    if not (first and second):
        return False
    is_coarse = first.modified % 10**9 == 0 or second.modified % 10**9 == 0
    is_same_time = abs(first.modified - second.modified) < (10**9 if is_coarse else 1000)
    return is_same_time and (first.kind, first.size, first.target) == (second.kind, second.size, second.target)


def is_plain_path(name: str) -> bool:
    """Returns whether a name from the node stays inside its folder."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def encoded(listing: Listing) -> list[Any]:
    """Returns a listing in a form for msgpack. Names become bytes, since they need not be UTF-8."""
    return [(os.fsencode(name), *info[:4], os.fsencode(info.target), info.digest) for name, info in listing.items()]


def decoded(rows: list[Any]) -> Listing:
    """Turns the result of `encoded` back into a listing."""
    return {
        os.fsdecode(row[0]): FileInfo(
            str(row[1]), int(row[2]), int(row[3]), int(row[4]), os.fsdecode(row[5]), str(row[6])
        )
        for row in rows
    }


class NodeFiles:
    """Lists, reads, deletes and copies a node's files from the sweep's machine, through remote calls."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turns = threading.Semaphore(_FILES_IN_FLIGHT)

    def list(self, folder: str) -> Listing:
        return decoded(self._channel.call("list", os.fsencode(folder)))

    def read(self, path: str, offset: int, size: int) -> bytes:
        return bytes(self._channel.call("read", os.fsencode(path), offset, size))

    def remove(self, path: str) -> None:
        self._channel.call("remove", os.fsencode(path))

    def upload(self, ours: str, theirs: str, info: FileInfo, check: Callable[[], None]) -> None:
        """Copies the local file `ours` to the path `theirs` on the node.

        `check` is called between chunks, and can raise to abort the copy.
        """
        partial = os.fsencode(_partial_beside(theirs))
        is_there = info.digest and self._channel.call("copy_known", info.digest, partial)
        if info.kind == "file" and not is_there:
            pieces = range(0, max(1, info.size), CHUNK)
            for _ in self._call_for_each_chunk(pieces, lambda at: ("write", partial, at, read_piece(ours, at, CHUNK))):
                check()
        self._channel.call("put_in_place", os.fsencode(theirs), partial, encoded({"": info}))

    def download(self, theirs: str, ours: str, info: FileInfo) -> None:
        """Copies a file from the node, taking no more than its listed size."""
        partial = _partial_beside(ours)
        pieces = range(0, max(1, info.size), CHUNK)
        for at, data in self._call_for_each_chunk(pieces, lambda at: ("read", os.fsencode(theirs), at, CHUNK)):
            write_piece(partial, at, data[: info.size - at])
        put_in_place(ours, partial, info)

    def _call_for_each_chunk(
        self, offsets: range, call_for: Callable[[int], tuple[Any, ...]]
    ) -> Iterator[tuple[int, Any]]:
        """Makes one remote call for each chunk of a file, and yields (offset, answer).

        Only a few files are copied at once. Each gives up its slot after a few chunks, so that a small file need not
        wait for large ones to finish.
        """
        for first in range(0, len(offsets), _CHUNKS_IN_FLIGHT):
            with self._turns:
                calls: deque[tuple[int, Future[Any]]] = deque()
                for at in offsets[first : first + _CHUNKS_IN_FLIGHT]:
                    calls.append((at, self._channel.start_call(*call_for(at))))
                answers = [(at, call.result()) for at, call in calls]
            yield from answers


def for_each(items: Iterable[T], function: Callable[[T], object]) -> None:
    """Calls `function` on several items at once, since each call waits for the network. Raises the first error."""
    with ThreadPoolExecutor(2 * _FILES_IN_FLIGHT) as pool:
        for _ in pool.map(function, items):
            pass


def _partial_beside(path: str) -> str:
    """Returns a temporary name in the same folder, under which a file is written until it is complete."""
    return os.path.join(os.path.dirname(path), f".isorun-{uuid.uuid4().hex}.partial")
