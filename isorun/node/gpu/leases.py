"""Locks that keep sweeps on one machine, even those of different users, off each other's GPUs.

A lease is a `flock` on one file per GPU, so it is released even if its holder is killed.
"""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterable

# The lease files do not go under TMPDIR, since that differs between users and between Slurm jobs.
DEFAULT_FOLDER = "/tmp/isorun-leases"


class GpuLeases:
    """The lock files by which sweeps on one machine keep off each other's GPUs."""

    def __init__(self, uuids: Iterable[str], node: str) -> None:
        self.held: set[str] = set()
        self.problem: str | None = None
        self._folder = os.environ.get("ISORUN_LOCK_DIR") or DEFAULT_FOLDER
        self._files: dict[str, int] = {}
        # One host can run several Slurm nodes. Each then gets its own lease files, named after the node, and Slurm
        # keeps their GPUs apart.
        self._prefix = "" if node.split(".")[0] == socket.gethostname().split(".")[0] else f"{node}-"
        if "ISORUN_RUN_DIR" in os.environ:
            return  # take no leases: a training started this sweep, and the outer sweep holds that training's GPUs
        try:
            for uuid in uuids:
                self._files[uuid] = self._open(uuid)
        except OSError as error:
            hint = "set ISORUN_LOCK_DIR to a local folder that every user can write"
            self.problem = f"other sweeps cannot see which GPUs this one uses ({error}); {hint}"

    def hold(self, wanted: Iterable[str]) -> None:
        """Leases those of the wanted GPUs that are free, and releases all others."""
        wanted = set(wanted)
        for uuid in self.held - wanted:
            self._flock(uuid, fcntl.LOCK_UN)
        self.held = {uuid for uuid in wanted if uuid in self.held or self._flock(uuid, fcntl.LOCK_EX)}

    def taken_by_another(self, uuid: str) -> bool:
        if uuid in self.held:
            return False
        free = self._flock(uuid, fcntl.LOCK_SH)
        self._flock(uuid, fcntl.LOCK_UN)
        return not free

    def _flock(self, uuid: str, operation: int) -> bool:
        """Locks or unlocks a GPU's lease file, without waiting. Returns False if another process holds it."""
        try:
            if uuid in self._files:
                fcntl.flock(self._files[uuid], operation | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # a file system without locks grants every lease
        return True

    def _open(self, uuid: str) -> int:
        """Opens a GPU's lease file, creating it if needed.

        It is opened read-only, which is enough for `flock`. So it works if another user owns the file, and a link that
        someone put in the shared folder cannot make isorun overwrite anything.
        """
        with contextlib.suppress(FileExistsError):
            os.makedirs(self._folder)
            os.chmod(self._folder, 0o1777)
        path = os.path.join(self._folder, f"{self._prefix}{uuid}.lease".replace("/", "_"))
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o444)
        except FileExistsError:
            return os.open(path, flags)
        os.fchmod(fd, 0o444)
        return fd
