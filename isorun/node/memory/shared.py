"""What an attempt leaves in /dev/shm. Those files are host memory, and stay until something deletes them."""

import contextlib
import fcntl
import os
import re
import signal
from collections.abc import Iterable, Set

from isorun import disk
from isorun.model.outcome import AttemptWarning
from isorun.model.units import MIB, show_size
from isorun.worker import procs

FOLDER = "/dev/shm"

# The files that torch and NCCL create, which are safe to delete. Those of `multiprocessing` are not listed: only its
# resource tracker knows which the user meant to keep, so the keeper waits for that tracker to clean up.
_LIBRARY_SEGMENT = re.compile(r"torch_\d+_\d+(_\d+)?|nccl-([A-Za-z0-9]{6}|shm-(send|recv)-[0-9a-f-]+)")
_CREATOR = re.compile(r"torch_(\d+)_")
_WORTH_A_WARNING = MIB


class SharedSegments:
    """Tracks the files that an attempt creates in /dev/shm, so that they can be cleaned up when it ends.

    A file counts as the attempt's if it appeared after the attempt started, and one of the attempt's processes had it
    open or has its pid in the file's name.
    """

    def __init__(self, reported: set[str]) -> None:
        """Notes which files are in /dev/shm before the attempt starts.

        `reported` holds the names of the files that have already been warned about. All attempts on a node share that
        set, so that each file gets only one warning.
        """
        self._before = self._known = _shm_names()
        self._ours: set[str] = set()
        self._pids: set[int] = set()
        self._reported = reported

    def observe(self, pids: Set[int]) -> None:
        """Notes the new files in /dev/shm that these processes have open."""
        self._pids |= pids
        known = self._known
        self._known = _shm_names()
        # List the processes' open files only if a new file is not torch's. torch creates files for every batch, and
        # their names already hold the creator's pid.
        if any(not _CREATOR.match(name) for name in self._known - known):
            self.add(path for pid in pids for path in procs.open_and_mapped_files(pid))

    def add(self, paths: Iterable[str]) -> None:
        """Marks the files in /dev/shm among these paths as this attempt's own."""
        self._ours.update(path.split("/")[3] for path in paths if path.startswith(f"{FOLDER}/"))

    def clean_up(self, workers: Set[int], *, has_neighbours: bool) -> list[AttemptWarning]:
        """Deletes the torch and NCCL files that the attempt left in /dev/shm.

        Returns a warning if its other leftover files there take up 1 MiB or more. Call it once the attempt's processes
        are gone. `workers` are the pids of its workers, and `has_neighbours` says whether other runs shared the
        machine.
        """
        left: dict[str, int] = {}
        for name in _shm_names() - self._before - self._reported:
            creator = _CREATOR.match(name)
            path = f"{FOLDER}/{name}"
            is_ours = int(creator[1]) in {*self._pids, *workers} if creator else name in self._ours
            may_be_ours = is_ours or not (creator or has_neighbours)
            if not (may_be_ours and _is_abandoned(path)):
                continue
            if is_ours and _LIBRARY_SEGMENT.fullmatch(name):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            else:
                left[name] = disk.size_of(path)
        if (size := sum(left.values())) < _WORTH_A_WARNING:
            return []
        self._reported.update(left)
        names = ", ".join(sorted(left, key=lambda name: -left[name])[:3]).encode(errors="replace").decode()
        text = f"{show_size(size)} that appeared in {FOLDER} while it ran are still there, and take up memory: {names}"
        return [AttemptWarning("shm_left", f"{text}; delete them unless they are needed")]


def _shm_names() -> set[str]:
    try:
        return set(os.listdir(FOLDER))
    except OSError:
        return set()


def _is_abandoned(path: str) -> bool:
    """Returns whether a file belongs to this user and no process has it open or mapped.

    This sees processes in other containers too. For a folder, only the owner is checked.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
        if os.path.isfile(path):
            # Have the kernel send the harmless SIGURG instead of SIGIO, which would kill this process. The signal comes
            # if another process opens the file while we hold the kernel file lease (`F_SETLEASE`) taken below.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            # This raises OSError if the file is open anywhere else, since the kernel then refuses a write lease.
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        return os.fstat(fd).st_uid == os.getuid()
    return False
