"""One attempt's use of one GPU: how much it holds, and whether that has come back."""

from collections.abc import Callable, Sequence, Set
from typing import Literal

from isorun.model.units import MIB
from isorun.node.gpu.nvml import GpuSnapshot

# Memory within this margin counts as released. It is far below a CUDA context, so no process can hide in it.
SLACK = 64 * MIB
# For each process, the driver keeps a few MiB that it does not attribute to any.
_SLACK_PER_PROCESS = 16 * MIB

Release = Literal["back", "held", "unclear", "unknown"]


class GpuClaim:
    """Tracks the memory that one attempt holds on one GPU.

    In a container NVML may report foreign pids, or none, so a missing pid proves nothing.
    """

    def __init__(
        self, before: GpuSnapshot, exists: Callable[[int], bool], neighbours: Sequence["GpuClaim"] = ()
    ) -> None:
        # A neighbour's memory may be on its way back just now, which must not be taken for the GPU's idle level.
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
        self._maybe_ours |= self._unplaced(now)
        self._saw_sizes |= any(now.processes.values())
        self._saw_unsized |= None in now.processes.values()
        if listed := sum(now.processes.get(pid) or 0 for pid in self._ours):
            self.held = listed
        elif self._shared:
            self.held = None  # new memory on a shared GPU may as well be another run's
        elif now.used is not None:
            unplaced = sum(now.processes[pid] or 0 for pid in self._unplaced(now))
            grown = unplaced + now.unattributed - self._idle
            self.held = grown if grown > SLACK else None
        if now.used is not None:
            self.others = max(0, now.used - (self.held or 0) - max(0, now.unattributed if listed else 0))

    def owns(self, pid: int) -> bool:
        return pid in self._ours or pid in self._maybe_ours

    def release(self, now: GpuSnapshot, *, can_attribute: bool = True) -> Release:
        """Returns whether the attempt's GPU memory is back.

        Call it once all its processes have ended. Without `can_attribute`, memory that belongs to no process may as
        well be a desktop's, or the kernel's.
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
        return "unclear" if self._unplaced(now) and not one_has_left else "back"

    def _unplaced(self, now: GpuSnapshot) -> set[int]:
        """Returns new pids that do not exist in our pid namespace: either the attempt's own, or another container's."""
        if self._ours:
            return set()
        return {pid for pid in now.processes.keys() - self._before.processes.keys() if not self._exists(pid)}
