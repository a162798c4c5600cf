"""Checks that an attempt uses the GPUs that it was given, and no others.

Where NVML (NVIDIA's monitoring library) cannot tell which process holds memory, nothing is reported.
"""

from collections.abc import Sequence, Set

import psutil

from isorun.model.gpus import Gpu
from isorun.model.outcome import AttemptWarning
from isorun.node.gpu.claim import SLACK
from isorun.node.gpu.tracker import GpuTracker

# A run with fewer seconds or samples than these gets no `gpu_unused` warning: it could have used its GPU between two
# samples, and leaving a GPU idle so briefly costs little.
_MIN_SECONDS = 2.0
_MIN_SAMPLES = 10


class GpuUse:
    """Notices if an attempt leaves a GPU that it was given unused, or uses one that it was not given."""

    def __init__(self, given: Sequence[GpuTracker], on_machine: Sequence[GpuTracker]) -> None:
        self.torch_has_started = False
        self._others = [tracker for tracker in on_machine if tracker not in given]
        self._at_start = {tracker: tracker.now for tracker in on_machine}
        self._unused = list(given)
        self._is_single = len(given) == 1
        self._samples = 0

    def observe(self, our_pids: Set[int]) -> list[Gpu]:
        """Notes which GPUs the attempt is using now, and returns those that it was not given."""
        self._samples += 1
        self._unused = [tracker for tracker in self._unused if not self._may_be_using(tracker, our_pids)]
        return [tracker.gpu for tracker in self._others if self._new_pids(tracker) & our_pids]

    def unused_warnings(self, seconds: float) -> list[AttemptWarning]:
        """Returns the `gpu_unused` warning, if the attempt surely left a GPU unused."""
        is_certain = seconds >= _MIN_SECONDS and self._samples >= _MIN_SAMPLES
        if not self._unused or not is_certain or (self.torch_has_started and self._is_single):
            return []
        if self._is_single:
            text = (
                "it never used its GPU; check that torch is a CUDA build and the model is moved there, or set `gpus: 0`"
            )
        else:
            text = (
                f"it never used {len(self._unused)} of its GPUs; check that it trains on all of them, or lower `gpus`"
            )
        return [AttemptWarning("gpu_unused", text)]

    def _new_pids(self, tracker: GpuTracker) -> set[int]:
        """Returns the pids that have appeared on a GPU since the attempt began.

        Older pids are left out: in a container NVML may list the host's pids, and one of those can equal a pid of the
        attempt by chance.
        """
        return tracker.now.processes.keys() - self._at_start[tracker].processes.keys()

    def _may_be_using(self, tracker: GpuTracker, our_pids: Set[int]) -> bool:
        """Returns whether the attempt may be using this GPU. It is also True if NVML cannot tell."""
        now = tracker.now
        new = self._new_pids(tracker)
        if now.used is None or not all(now.processes.values()):
            return True
        has_grown = now.unattributed > self._at_start[tracker].unattributed + SLACK
        return has_grown or bool(now.processes.keys() & our_pids) or not new <= set(psutil.pids() if new else ())
