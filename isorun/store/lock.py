"""The lock that lets only one sweep at a time use an output folder.

On one host flock is enough, and it is released when its holder dies. On a cluster's file system, other hosts may not
see a flock. So the lock file also holds its owner's host and pid, and is touched every second as a heartbeat.
"""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from pathlib import Path

import msgspec
import psutil

from isorun.model.errors import AlreadyRunning, FatalError, describe_os_error

NAME = "lock"
HEARTBEAT_SECONDS = 1
STALE_SECONDS = 90  # NFS may show an old modification time for a minute
_PATIENCE_SECONDS = 0.3  # retry for this long, since `live_holder` takes the flock for an instant


class LockHolder(msgspec.Struct, frozen=True):
    """The process that is running the sweep in an output folder."""

    host: str
    pid: int


def live_holder(folder: Path) -> LockHolder | None:
    """Returns the process that is running the sweep in this folder, or None if there is none."""
    try:
        with (folder / NAME).open("rb") as file:
            return _living_holder(file.fileno(), _try_flock(file.fileno(), fcntl.LOCK_SH))
    except OSError:
        return None


def dead_holder(folder: Path) -> tuple[LockHolder, float] | None:
    """Returns the sweep that died holding the lock, if any, and the time of its last heartbeat."""
    with contextlib.suppress(OSError), (folder / NAME).open("rb") as file:
        if not _living_holder(file.fileno(), _try_flock(file.fileno(), fcntl.LOCK_SH)) and (
            holder := _read_holder(file.fileno())
        ):
            return holder, os.fstat(file.fileno()).st_mtime
    return None


def _try_flock(fd: int, kind: int) -> bool | None:
    """Tries to lock a file without waiting. Returns whether it did, or None where the file system has no locks."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def _read_holder(fd: int) -> LockHolder | None:
    try:
        return msgspec.json.decode(os.pread(fd, 4096, 0), type=LockHolder)
    except (ValueError, msgspec.DecodeError):
        return None


def _living_holder(fd: int, got_flock: bool | None) -> LockHolder | None:
    """Returns the process that the lock file names if it still seems to be running, or else None.

    `got_flock` is the result of `_try_flock` on that file.
    """
    holder = _read_holder(fd)
    if got_flock is False or holder is None:
        return holder
    beating = time.time() - os.fstat(fd).st_mtime < STALE_SECONDS
    if holder.host != socket.gethostname():
        return holder if beating else None
    return holder if got_flock is None and beating and psutil.pid_exists(holder.pid) else None


class Lock:
    """The lock that lets only one sweep at a time use an output folder."""

    def __init__(self, folder: Path) -> None:
        self.lost = False
        self._path = folder / NAME
        self.me = LockHolder(socket.gethostname(), os.getpid())
        self._released = threading.Event()
        self._checking = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                self._acquire(folder)
            except BaseException:
                os.close(self._fd)
                raise
        except OSError as error:
            raise FatalError(f"the output folder {folder} cannot be written: {describe_os_error(error)}") from None
        self._heartbeat = threading.Thread(target=self._keep_renewing, name="isorun-heartbeat", daemon=True)
        self._heartbeat.start()

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with contextlib.suppress(OSError):
            if not self.lost:
                os.ftruncate(self._fd, 0)
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # closing would not unlock it while a forked child has the descriptor
        os.close(self._fd)

    def _acquire(self, folder: Path) -> None:
        """Takes the output folder's lock. Raises AlreadyRunning if another sweep holds it."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (got_flock := _try_flock(self._fd, fcntl.LOCK_EX)) is False and time.monotonic() < deadline:
            time.sleep(0.02)
        holder = _living_holder(self._fd, got_flock)
        if holder or got_flock is False:
            who = f" (pid {holder.pid} on {holder.host})" if holder else ""
            hint = f"; if it has died, its lock lapses within {STALE_SECONDS} s" if got_flock else ""
            raise AlreadyRunning(f"another isorun{who} is running the sweep in {folder}{hint}")
        os.ftruncate(self._fd, 0)
        os.pwrite(self._fd, msgspec.json.encode(self.me), 0)
        os.fsync(self._fd)

    def check(self) -> bool:
        """Returns whether this process still holds the lock, and updates the heartbeat.

        If a tool such as git has replaced the lock file with a copy, this locks the copy.
        """
        with self._checking:
            try:
                # Open the file anew for each check, since NFS looks for other hosts' changes only when a file is
                # opened.
                with self._path.open("r+b") as file:
                    self.lost |= _read_holder(file.fileno()) != self.me
                    if not self.lost and not os.path.sameopenfile(file.fileno(), self._fd):
                        self._lock_replacement_file(file.fileno())
                os.utime(self._fd)
            except OSError as error:
                self.lost |= isinstance(error, FileNotFoundError | NotADirectoryError)
        return not self.lost

    def _lock_replacement_file(self, fd: int) -> None:
        """Locks the file that has replaced our lock file, and uses it from now on."""
        if _try_flock(fd, fcntl.LOCK_EX) is not False:
            # If another process has locked the new file, the next heartbeat shows who holds it.
            os.dup2(fd, self._fd, inheritable=False)

    def _keep_renewing(self) -> None:
        """Renews the lock at intervals, so that other hosts can see that its holder is alive."""
        while not self._released.wait(HEARTBEAT_SECONDS) and self.check():
            pass
