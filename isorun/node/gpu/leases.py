"""Sweeps on one machine lease its GPUs from each other, across users. A lease is a flock, so a kill ends it."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterable

# Not under TMPDIR, which differs between users and between Slurm jobs.
DEFAULT_FOLDER = "/tmp/isorun-leases"


class GpuLeases:
    def __init__(self, uuids: Iterable[str], node: str) -> None:
        self.held: set[str] = set()
        self.problem: str | None = None
        self._folder = os.environ.get("ISORUN_LOCK_DIR") or DEFAULT_FOLDER
        self._files: dict[str, int] = {}
        # One host can be several Slurm nodes. Each then has leases of its own, and Slurm assigns the GPUs.
        self._prefix = "" if node.split(".")[0] == socket.gethostname().split(".")[0] else f"{node}-"
        if "ISORUN_RUN_DIR" in os.environ:
            return  # a sweep inside a run works under that run's lease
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
        try:
            if uuid in self._files:
                fcntl.flock(self._files[uuid], operation | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # a file system without locks grants every lease
        return True

    def _open(self, uuid: str) -> int:
        """Opens a GPU's lease file.

        It is only ever read, so another user's file will do, and a planted link can do no harm.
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
