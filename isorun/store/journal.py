"""The record of truth: an append-only file of JSON lines, synced before anything that it records is done."""

import contextlib
import os
from pathlib import Path

import msgspec

from isorun.model.entries import FORMAT, Entry, Header
from isorun.model.errors import FatalError, UsageError
from isorun.model.history import SweepHistory

NAME = "journal.jsonl"

_decode = msgspec.json.Decoder(Entry).decode
_encode = msgspec.json.Encoder().encode


def replay(folder: Path) -> tuple[SweepHistory, int]:
    """The state, and how many bytes of the file are whole lines. Safe while another process appends."""
    path, state, whole = folder / NAME, SweepHistory(), 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                whole += len(line)
                if number == 1:
                    _check_header(line, path)
                try:
                    state.apply(_decode(line))
                except (ValueError, LookupError, msgspec.DecodeError):
                    state.damaged_lines += [number] if line.strip() else []
    except FileNotFoundError:
        pass
    except OSError as error:
        raise FatalError(f"{path} cannot be read: {error.strerror}") from None
    return state, whole


def _check_header(line: bytes, path: Path) -> None:
    try:
        version = msgspec.json.decode(line, type=Header).format
    except (ValueError, msgspec.DecodeError):
        raise UsageError(f"{path}:1: this is not an isorun journal; choose another `output` folder") from None
    if version > FORMAT:
        raise UsageError(f"{path}:1: a newer isorun wrote this (format {version}); upgrade isorun to open it")


class Journal:
    """For the one process that holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self.state, self._size = replay(folder)
        self._unwritten: list[bytes] = [] if self._size else [_encode(Header(format=FORMAT))]
        try:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            if os.fstat(self._fd).st_size > self._size:
                os.ftruncate(self._fd, self._size)  # a torn last line: what it began to say was never acted on
        except OSError as error:
            raise self._unwritable(error) from None
        if not self._size:
            _sync_folder(folder)
            _sync_folder(folder.parent)

    def add(self, entry: Entry) -> None:
        self.state.apply(entry)
        self._unwritten.append(_encode(entry))

    def commit(self) -> None:
        """All of the added entries, or none: after a failure they wait for the next commit."""
        if not self._unwritten:
            return
        data = b"\n".join(self._unwritten) + b"\n"
        try:
            written = 0
            while written < len(data):
                written += os.write(self._fd, memoryview(data)[written:])
            os.fsync(self._fd)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise self._unwritable(error) from None
        self._size += len(data)
        self._unwritten.clear()

    def close(self) -> None:
        os.close(self._fd)

    def _unwritable(self, error: OSError) -> FatalError:
        return FatalError(f"{self._path} cannot be written: {error.strerror}")


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
