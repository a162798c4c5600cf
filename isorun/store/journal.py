"""Reads and writes the journal, the append-only file of JSON lines from which all results come.

Each entry is synced to disk before isorun acts on it.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from isorun.model.entries import FORMAT, Entry, Header
from isorun.model.errors import FatalError, LockLost, UsageError, describe_os_error
from isorun.model.history import SweepHistory
from isorun.store.lock import Lock

NAME = "journal.jsonl"
RESCUED = "journal.rescued.jsonl"

_decode = msgspec.json.Decoder(Entry).decode
_encode_lines = msgspec.json.Encoder().encode_lines
_HEADER = _encode_lines([Header(format=FORMAT)])


def replay(folder: Path) -> SweepHistory:
    """Reads an output folder's journal, and returns the sweep's history."""
    return JournalReader(folder).update()


def write_journal(folder: Path, entries: Iterable[Entry]) -> None:
    """Writes a whole journal at once, in a folder that nobody else uses yet."""
    _replace_file(folder / NAME, _HEADER + _encode_lines(entries))


class JournalReader:
    """Reads a journal, safely while another process appends. Each update reads only what is new."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._start_over()

    def update(self) -> SweepHistory:
        """Reads the lines that were added to the journal since the last call, and returns the history."""
        try:
            with self._path.open("rb") as file:
                file.seek(self.size - len(self._last_line))
                # If the last line that we read is no longer there, the file was replaced or cut back after a failed
                # write.
                if file.read(len(self._last_line)) != self._last_line:
                    self._start_over()
                    file.seek(0)
                # A last line without a newline was cut off by a crash, and was never acted on.
                for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                    self._apply_line(line)
        except FileNotFoundError:
            self._start_over()
        except OSError as error:
            raise FatalError(f"the journal cannot be read: {describe_os_error(error)}") from None
        if self._has_text and not self._has_entries:
            raise UsageError(f"{self._path}:1: this is not an isorun journal; choose another `output` folder")
        return self._history

    def _start_over(self) -> None:
        """Forgets all that has been read, so that the journal is read again from its first line."""
        self.size = 0  # the total bytes of the complete lines read so far
        self.header = b""  # empty if the first line is not a header
        self._history = SweepHistory()
        self._count = 0
        self._last_line = b""
        self._has_entries = self._has_text = False

    def _apply_line(self, line: bytes) -> None:
        self.size, self._count, self._last_line = self.size + len(line), self._count + 1, line
        try:
            entry, self._has_entries = _decode(line), True
            if isinstance(entry, Header):
                _check_format(entry, f"{self._path}:{self._count}")
                self.header = line if self._count == 1 else self.header
            self._history.apply(entry)
        except (ValueError, LookupError, msgspec.DecodeError):
            self._history.damaged_lines += [self._count] if line.strip() else []
            self._has_text |= bool(line.strip(b"\0 \r\n"))


def _check_format(header: Header, place: str) -> None:
    if header.format > FORMAT:
        raise UsageError(f"{place}: a newer isorun wrote this (format {header.format}); upgrade isorun to open it")


class Journal:
    """Writes the journal. It takes the output folder's lock, and holds it until `close`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / NAME
        self._unwritten: list[Entry] = []
        self._rescued_size = 0
        with contextlib.ExitStack() as undo:
            self.lock = Lock(folder)
            undo.callback(self.lock.release)
            self.history = (reader := JournalReader(folder)).update()
            self._size, self._header = reader.size, reader.header
            try:
                self._fd = self._open()
                undo.callback(os.close, self._fd)
                if os.fstat(self._fd).st_size > self._size:
                    os.ftruncate(self._fd, self._size)
            except OSError as error:
                raise self._unwritable_error(error) from None
            self.close = undo.pop_all().close

    def add(self, entry: Entry) -> None:
        """Applies an entry to the history, and queues it to be written."""
        self.history.apply(entry)
        self.append(entry)

    def append(self, entry: Entry) -> None:
        """Queues an entry for the next commit. Unlike `add`, it leaves `history` for the caller to update."""
        self._unwritten.append(entry)

    def commit(self) -> None:
        """Writes all of the added entries, or none: after a failure they wait for the next commit.

        Even with nothing to write, it checks that no other program has changed, replaced or deleted the journal, and
        that the lock is still ours.
        """
        try:
            if os.fstat(self._fd).st_size != self._size:
                raise FatalError(f"another program has changed {self._path}; `isorun results` shows what is left")
            if self._unwritten and not self.lock.lost:
                self._write()
            self._reopen_if_replaced()
        except OSError as error:
            raise self._unwritable_error(error) from None
        if self.lock.lost:
            raise LockLost("the output folder or its lock was removed, or another isorun has taken it over; stopping")

    def _write(self) -> None:
        """Appends the queued entries and syncs them to disk.

        If that fails, the file is truncated to its earlier size.
        """
        if self._header != _HEADER:
            self._upgrade()
        data = _encode_lines(self._unwritten)
        try:
            written = 0
            while written < len(data):
                written += os.write(self._fd, memoryview(data)[written:])
            os.fsync(self._fd)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise
        self._size += len(data)
        self._unwritten.clear()

    def _upgrade(self) -> None:
        """Upgrades the journal to the current format.

        Every format keeps the entries of those before it, so only the header changes.
        """
        self._reopen_if_replaced()
        self._rewrite_and_reopen(_HEADER + self._contents()[len(self._header) :])
        self._header = _HEADER
        _sync_folder(self.folder.parent)  # the output folder itself may be new

    def _reopen_if_replaced(self) -> None:
        """Makes sure that our open file is still the one at the journal's path.

        If git or rsync has put a copy there, our writes would go to a deleted file, so this replaces the copy with our
        contents and reopens it. If the journal is gone or has other contents, this saves our contents as `RESCUED` and
        raises FatalError.
        """
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                return
            if (ours := self._contents()).startswith(self._path.read_bytes()) and self.lock.check():
                self._rewrite_and_reopen(ours)
                return
        if not self.folder.is_dir():
            raise LockLost(f"the output folder {self.folder} was removed while the sweep ran; stopping")
        # Save our contents under another name, not at the journal's path. `git stash` may have removed the journal, and
        # a new file there would make `git stash pop` fail.
        if self._rescued_size != self._size:
            _replace_file(self.folder / RESCUED, self._contents())
            self._rescued_size = self._size
        raise FatalError(
            f"{self._path} was deleted or replaced while the sweep ran. "
            f"Its results are in {RESCUED} beside it; rename that to {NAME} to continue from them"
        )

    def _rewrite_and_reopen(self, contents: bytes) -> None:
        _replace_file(self._path, contents, mode=os.fstat(self._fd).st_mode)
        os.dup2(fd := self._open(), self._fd, inheritable=False)
        os.close(fd)
        self._size = len(contents)

    def _contents(self) -> bytes:
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            return file.read()

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)

    def _unwritable_error(self, error: OSError) -> FatalError:
        """Returns the error with which the sweep ends when the journal cannot be written."""
        return FatalError(f"{self._path} cannot be written: {describe_os_error(error)}")


def _replace_file(path: Path, contents: bytes, mode: int | None = None) -> None:
    """Replaces a file's contents so that a crash leaves either the old file or the new one."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if mode:
            with contextlib.suppress(OSError):  # not every file system has modes
                partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
