"""Tracks how much memory one attempt holds on one GPU, and whether it is freed when the attempt ends."""

from collections.abc import Callable, Sequence, Set
from typing import Literal

from isorun.model.units import MIB
from isorun.node.gpu.nvml import GpuSnapshot

# Up to this much leftover memory counts as released. A CUDA context is far larger, so a surviving process is still
# noticed.
SLACK = 64 * MIB
# For each process on the GPU, the driver uses a few more MiB that NVML lists under no process.
_SLACK_PER_PROCESS = 16 * MIB

Release = Literal["back", "held", "unclear", "unknown"]


class GpuClaim:
    """Tracks the memory that one attempt holds on one GPU.

    Inside a container, NVML may list the host's pids, or none. So the attempt can hold memory even though none of its
    pids is listed.
    """

    def __init__(
        self, before: GpuSnapshot, exists: Callable[[int], bool], neighbours: Sequence["GpuClaim"] = ()
    ) -> None:
        # `_idle` is the GPU memory that belongs to no process, which is what should be left after this run. Take the
        # lowest value seen by this run and the others now on the GPU, since the figure is too high for a moment while a
        # run exits.
        self._idle: int = min([before.unattributed, *(claim._idle for claim in neighbours)])
        self._shared = bool(neighbours)
        self._saw_sizes = False
        self._saw_unsized = None in before.processes.values()
        for claim in neighbours:
            claim._shared = True
        self._before = before
        self._exists = exists
        self._ours: set[int] = set()
        self._maybe_ours: set[int] = set()
        self.held: int | None = None
        self.others_at_start = before.used
        self.others = before.used

    def observe(self, now: GpuSnapshot, our_pids: Set[int]) -> None:
        """Updates which of the GPU's processes are the attempt's, and how much they hold."""
        self._ours |= our_pids & now.processes.keys()
        self._maybe_ours |= self._new_pids_outside_namespace(now)
        self._saw_sizes |= any(now.processes.values())
        self._saw_unsized |= None in now.processes.values()
        if listed := sum(now.processes.get(pid) or 0 for pid in self._ours):
            self.held = listed
        elif self._shared:
            self.held = None  # on a shared GPU a rise could be another run's, so this attempt's use is unknown
        elif now.used is not None:
            unplaced = sum(now.processes[pid] or 0 for pid in self._new_pids_outside_namespace(now))
            grown = unplaced + now.unattributed - self._idle
            self.held = grown if grown > SLACK else None
        if now.used is not None:
            self.others = max(0, now.used - (self.held or 0) - max(0, now.unattributed if listed else 0))

    def owns(self, pid: int) -> bool:
        """Returns whether a process on the GPU is, or may be, one of this attempt's."""
        return pid in self._ours or pid in self._maybe_ours

    def release(self, now: GpuSnapshot, *, can_attribute: bool = True) -> Release:
        """Returns whether the attempt's GPU memory is "back" or still "held". Call it after its processes end.

        "unclear" means that some memory remains which might be someone else's, and "unknown" that NVML gives no figure.
        Pass `can_attribute=False` where memory that belongs to no process can be the desktop's or the kernel's, as
        under WSL.
        """
        if now.used is None:
            return "unknown"
        if self._ours & now.processes.keys():
            return "held"
        if now.unattributed > self._idle + SLACK + _SLACK_PER_PROCESS * len(now.processes):
            # If NVML gives no size for each process, another run's memory cannot be told from ours.
            is_unsized = self._saw_unsized or None in now.processes.values() or (self._shared and not self._saw_sizes)
            return "held" if can_attribute and not is_unsized else "unclear"
        one_has_left = bool(self._maybe_ours - now.processes.keys())
        return "unclear" if self._new_pids_outside_namespace(now) and not one_has_left else "back"

    def _new_pids_outside_namespace(self, now: GpuSnapshot) -> set[int]:
        """Returns the pids that are new on the GPU since the attempt began, and not in our pid namespace.

        In a container, each is either the attempt's process under its host pid, or another container's process. The set
        is empty once NVML has listed one of the attempt's own pids.
        """
        if self._ours:
            return set()
        return {pid for pid in now.processes.keys() - self._before.processes.keys() if not self._exists(pid)}
