"""Lists, inspects, signals and reaps processes. Most of this needs Linux's /proc or `prctl`."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from resource import struct_rusage

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_SEND_SIGNAL = 424  # this system call has the same number on every architecture
_prctl = getattr(ctypes.CDLL(None), "prctl", None) if sys.platform == "linux" else None

LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def _set_process_option(option: int, value: int) -> bool:
    return _prctl is not None and _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0


def adopt_orphans() -> bool:
    """Makes descendants that lose their parent become this process's children.

    Returns False where that is not supported.
    """
    return _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int, by: int = signal.SIGKILL) -> None:
    """Has the kernel signal this process when its parent dies. It exits now if that has already happened."""
    _set_process_option(_PR_SET_PDEATHSIG, by)
    if os.getppid() != parent:  # the parent died before the request was made
        os._exit(1)


def resume_when_orphaned() -> None:
    """Has the kernel wake this process when its parent dies, so that it can clean up even if it was suspended."""
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGCONT)


def children(pid: int) -> list[int]:
    """Returns the pids of a process's direct children."""
    if not LISTS_CHILDREN:
        return [
            int(other) for other in _list_folder("/proc") if other.isdigit() and _stat(int(other))[1:2] == [str(pid)]
        ]
    threads = _list_folder(f"/proc/{pid}/task")
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def command_line(pid: int) -> str:
    """Returns a process's command line, which is empty if it is already exiting."""
    return _read(f"/proc/{pid}/cmdline").replace("\0", " ").strip()


def name(pid: int) -> str:
    """Returns a process's name, as `ps` shows it."""
    return _read(f"/proc/{pid}/comm").strip()


def reap() -> Iterator[tuple[int, int, struct_rusage]]:
    """Yields the (pid, exit code, usage) of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.wait4(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1]), ended[2]


def send(pid: int, number: int) -> None:
    """Sends a signal to one of this process's own children.

    That cannot hit another program, since a child's pid is not reused until this process reaps it.
    """
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def send_below(parent: int, pid: int, number: int) -> bool:
    """Sends a signal to `pid` if it is a child of `parent`, and returns whether it did.

    The signal goes through a file descriptor for the process, so it cannot hit a new process that reuses the pid.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        # An open /proc/PID folder works as that descriptor. The raw system call is used because conda's Python lacks
        # `signal.pidfd_send_signal`.
        stack.callback(os.close, held := os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))
        if pid in children(parent):
            return bool(ctypes.CDLL(None).syscall(_PIDFD_SEND_SIGNAL, held, number, None, 0) == 0)
    return False


def program(pid: int) -> str:
    """Returns the name of a process's executable, which for a script is its interpreter's."""
    return os.path.basename(_read_link(f"/proc/{pid}/exe"))


def is_self_launched_rank(pid: int) -> bool:
    """Returns whether a process is a rank that the training launched itself, as Lightning does.

    Such a rank has LOCAL_RANK set, but not the TORCHELASTIC_RUN_ID that isorun gives to the ranks that it starts.
    """
    variables = "\0" + _read(f"/proc/{pid}/environ")
    return "\0LOCAL_RANK=" in variables and "\0TORCHELASTIC_RUN_ID=isorun-" not in variables


def catches(pid: int, number: int) -> bool:
    """Returns whether a process has a handler for this signal."""
    mask = _read(f"/proc/{pid}/status").partition("SigCgt:")[2].partition("\n")[0]
    return bool(int(mask or "0", 16) >> (number - 1) & 1)


def open_and_mapped_files(pid: int) -> set[str]:
    mapped = {line[line.index("/") :] for line in _read(f"/proc/{pid}/maps").splitlines() if "/" in line}
    return mapped | open_files(pid)


def open_files(pid: int) -> set[str]:
    return {_read_link(f"/proc/{pid}/fd/{fd}") for fd in _list_folder(f"/proc/{pid}/fd")} - {""}


def own_data_files() -> set[str]:
    """Returns the files that this process has open, except devices."""
    return {path for path in open_files(os.getpid()) if not path.startswith(("/dev/", "/proc/"))}


def reads_a_pipe(pid: int) -> bool:
    return _read_link(f"/proc/{pid}/fd/0").startswith("pipe:")


def close_all_but(kept: set[int]) -> None:
    """Closes all file descriptors except stdin, stdout, stderr and those in `kept`."""
    # Listing the open descriptors needs a free one. If none is free, try every number up to the limit, which must then
    # be low.
    for fd in map(int, _list_folder("/proc/self/fd") or _list_folder("/dev/fd") or range(os.sysconf("SC_OPEN_MAX"))):
        if fd > 2 and fd not in kept:
            with contextlib.suppress(OSError):
                os.close(fd)


def _stat(pid: int) -> list[str]:
    """Returns the fields of /proc/PID/stat that follow the process's name."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read_link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _list_folder(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
