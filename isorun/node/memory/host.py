"""Host memory: what a process tree holds, and whether the kernel has killed anything for want of it."""

import contextlib
import functools
import os
import re
import shutil
import time
from pathlib import Path

import psutil

from isorun.worker import procs

_CGROUPS = Path("/sys/fs/cgroup")
_CORE_USE_SECONDS = 0.5
_IDLE_CORE = 0.8


class TreeMemory:
    """Measures a process tree's host memory.

    Adding up each process's RSS is fast, but counts shared pages more than once. So now and then it reads the slower
    PSS, which splits those pages fairly, and subtracts the difference from later RSS sums.
    """

    def __init__(self) -> None:
        self.processes: dict[int, psutil.Process] = {}
        self._counted_twice = 0
        self._corrected_at_size = 0
        self._next_correction = 0.0

    def find(self, keepers: list[int]) -> None:
        """Updates `self.processes` to hold all descendants of the keepers with these pids."""
        known = self.processes
        self.processes = {}
        for pid in (pid for keeper in keepers for pid in _descendants(keeper)):
            with contextlib.suppress(psutil.Error):
                self.processes[pid] = known.get(pid) or psutil.Process(pid)
        if self.processes.keys() != known.keys():
            self._corrected_at_size = 0
        # Keep processes seen earlier that are still alive. Outside Linux, one whose parent has exited is no longer
        # below the keeper, but still belongs to the run.
        self.processes |= {
            pid: process for pid, process in known.items() if pid not in self.processes and process.is_running()
        }

    def size(self, cap: int | None) -> int | None:
        """Returns the processes' host memory in bytes, or None if it is not known just now.

        It is unknown from when their total RSS changes by over 2% until PSS is next read. `cap` is the run's
        `host_memory` limit. A figure above `cap` always comes from a fresh PSS reading, so no run is stopped for pages
        that were counted twice.
        """
        resident = self._sum_memory("memory_info", "rss")
        if len(self.processes) < 2 or not resident:
            return resident or None
        moved = abs(resident - self._corrected_at_size) > resident / 50
        over_cap = cap is not None and resident - self._counted_twice > cap
        began = time.monotonic()
        if over_cap or (began >= self._next_correction and (moved or (cap and resident > cap))):
            shared_fairly = self._sum_memory("memory_full_info", "pss")
            self._counted_twice = resident - shared_fairly
            self._corrected_at_size = resident
            self._next_correction = began + (time.monotonic() - began) * (20 if cap else 100)
            return shared_fairly or None
        return None if moved else resident - self._counted_twice

    def _sum_memory(self, query: str, field: str) -> int:
        """Returns the sum over all processes of one `field`, such as "pss", from the psutil method `query`.

        RSS is used where the platform lacks that field.
        """
        total = 0
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                info = getattr(process, query)()
                total += getattr(info, field, info.rss)
        return total


def _descendants(pid: int) -> list[int]:
    """Returns the pids of a process's children, their children, and so on."""
    if procs.LISTS_CHILDREN:
        found = procs.children(pid)
        for member in found:  # the list grows during the loop
            found += procs.children(member)
        return found
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def counts_oom_kills() -> bool:
    """Returns whether the kernel provides a count of the processes that its OOM killer has killed."""
    return _oom_counter_file() is not None


def oom_kills() -> int:
    """Returns how many processes the kernel's OOM killer has killed so far.

    The count is our cgroup's if that keeps one, or else the whole machine's.
    """
    return _oom_kills_in(counter) or 0 if (counter := _oom_counter_file()) else 0


@functools.cache
def total_memory() -> int:
    """Returns the machine's memory in bytes, or a container's or Slurm job's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for path in _cgroup_files(v1="memory.limit_in_bytes", v2="memory.max"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def memory_available() -> int:
    """Returns the bytes that are free to use, on the machine and within our cgroup's limit."""
    memory = psutil.virtual_memory()
    if total_memory() < memory.total:
        for path in _cgroup_files(v1="memory.stat", v2="memory.stat"):
            with contextlib.suppress(OSError):
                if anonymous := re.search(r"^(?:anon|total_rss) (\d+)$", path.read_text(), re.MULTILINE):
                    return min(memory.available, total_memory() - int(anonymous[1]))
    return memory.available


def cores() -> int:
    """Returns how many cores this process may use. Like torch, it does not count hyperthreads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class CoreUse:
    """How busy the cores that this process may use have been lately."""

    def __init__(self) -> None:
        self._measured_at = time.monotonic()
        self._has_idle_core = False
        psutil.cpu_percent(percpu=True)

    def has_idle_core(self) -> bool:
        """Returns whether the usable cores' recent idle time adds up to nearly one whole core, or more."""
        if time.monotonic() >= self._measured_at + _CORE_USE_SECONDS:
            percents = psutil.cpu_percent(percpu=True)  # each core's use since the last call
            allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(percents))
            idle = sum(1 - percent / 100 for core, percent in enumerate(percents) if core in allowed)
            self._measured_at = time.monotonic()
            self._has_idle_core = idle >= _IDLE_CORE
        return self._has_idle_core


def shared_memory() -> int | None:
    """Returns the size of /dev/shm in bytes, or None if there is none."""
    try:
        return shutil.disk_usage("/dev/shm").total
    except OSError:
        return None


@functools.cache
def _oom_counter_file() -> Path | None:
    """Returns the file in which the kernel counts the processes that it has killed for lack of memory."""
    candidates = [*_cgroup_files(v1="memory.oom_control", v2="memory.events"), Path("/proc/vmstat")]
    return next((path for path in candidates if _oom_kills_in(path) is not None), None)


def _cgroup_files(v1: str, v2: str) -> list[Path]:
    """Returns the paths of one memory control file in this process's cgroup, and then in each ancestor.

    `v1` and `v2` are the file's names under the two versions of cgroups.
    """
    files: list[Path] = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                if "memory" in controllers.split(","):
                    files.append(_CGROUPS / "memory" / folder / v1)
                elif not controllers:
                    files.append(_CGROUPS / folder / v2)
    return files


def _oom_kills_in(path: Path) -> int | None:
    try:
        match = re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None
