"""Measures one attempt's memory, on its GPUs and on the host."""

from collections import deque

from msgspec import structs

from isorun.model.messages import MemoryContext
from isorun.model.outcome import PeakMemory
from isorun.model.timeline import MemorySample
from isorun.node.gpu.claim import Release
from isorun.node.gpu.tracker import GpuTracker
from isorun.node.memory import host
from isorun.node.process import reports

_MIN_BUSY_SAMPLES = 5


class MemoryMeter:
    """Measures one attempt's host and GPU memory, and keeps the peaks."""

    def __init__(self, gpus: list[GpuTracker], host_cap: int | None) -> None:
        self.tree = host.TreeMemory()
        self.host_bytes: int | None = None
        self.neighbours = self.gpu_neighbours = 0
        self._claims = [(tracker, tracker.claim()) for tracker in gpus]
        self._host_cap = host_cap
        self._oom_kills_before = host.oom_kills()
        self._peak_host = 0
        self._peak_gpu = 0
        self._busy_samples = 0
        self._busy_sum = 0.0
        self._torch: reports.TorchMemory | None = None
        self._reserved_at_sample: int | None = None
        self._floor: int | None = None
        self._outside_torch: int | None = None
        self._fullness: deque[float] = deque(maxlen=3)
        self._note_fullness()  # a run may fail on a full GPU before the first sample

    @property
    def over_cap(self) -> bool:
        """Returns whether the attempt holds more host memory than its `host_memory` allows."""
        return self._host_cap is not None and (self.host_bytes or 0) > self._host_cap

    @property
    def gpu_is_gone(self) -> bool:
        """Returns whether one of the attempt's GPUs is lost for good."""
        return any(tracker.retired for tracker, _ in self._claims)

    @property
    def gpu_is_silent(self) -> bool:
        """Returns whether one of the attempt's GPUs failed to answer NVML's latest query."""
        return any(tracker.lost for tracker, _ in self._claims)

    @property
    def kernel_killed_something(self) -> bool:
        """Returns whether the kernel's OOM killer has killed any process since the attempt started.

        That process need not have been one of the attempt's.
        """
        return host.oom_kills() > self._oom_kills_before

    @property
    def gpu_fullness(self) -> float | None:
        """Returns the highest recent share of memory in use on any of the attempt's GPUs, or None if unknown."""
        total = min((tracker.gpu.total or 0 for tracker, _ in self._claims), default=0)
        reserved = [self._torch.reserved / total] if self._torch and total else []
        return max([*self._fullness, *reserved], default=None)

    def sample(self, keepers: list[int]) -> None:
        """Measures the host and GPU memory of all processes under these keepers, and updates the peaks."""
        self.tree.find(keepers)
        self.sample_host()
        for tracker, claim in self._claims:
            tracker.refresh()
            claim.observe(tracker.now, self.tree.processes.keys())
        self._peak_gpu = max(self._peak_gpu, self._gpu_bytes())
        self._reserved_at_sample = self._torch.reserved if self._torch else None
        if self._gpu_bytes() and (busy := self._claims[0][0].busy()) is not None:
            self._busy_samples += 1
            self._busy_sum += busy
        self._note_fullness()

    def sample_host(self) -> None:
        self.host_bytes = self.tree.size(self._host_cap) or self.host_bytes
        self.record_host_peak(self.host_bytes)

    def record_host_peak(self, size: int | None) -> None:
        self._peak_host = max(self._peak_host, size or 0)

    def record_torch(self, counters: reports.TorchMemory) -> None:
        """Stores the memory figures that torch's allocator has reported from inside the training.

        Where possible, it also works out how much GPU memory the training holds outside torch.
        """
        # Memory outside torch, such as the CUDA context, is NVML's figure minus torch's reserved memory. The two are
        # read at different times, so subtract only if reserved memory was the same before and after NVML's sample.
        if self._torch and self._reserved_at_sample == self._torch.reserved == counters.reserved < self._gpu_bytes():
            self._outside_torch = self._gpu_bytes() - counters.reserved
        self._torch = counters
        self._floor = min(counters.floor, counters.floor if self._floor is None else self._floor)

    def point(self, seconds: float) -> MemorySample:
        """Returns the attempt's current memory use, as a sample for its memory timeline.

        The sample's `tensor_floor` is the least memory that torch had allocated since this method was last called.
        """
        floor = self._floor
        self._floor = None
        return MemorySample(
            seconds=round(seconds, 2),
            gpu=self._gpu_bytes() or None,
            tensor_floor=self._torch.floor if floor is None and self._torch else floor,
            reserved=self._torch.reserved if self._torch else None,
            host=self.host_bytes,
            host_floor=self.host_bytes,
        )

    def sample_at_rest(self, keepers: list[int]) -> None:
        """Takes a last memory sample of a batch probe that has finished its steps.

        Its memory no longer changes, so torch's last counters can be compared with this NVML sample.
        """
        self.sample(keepers)
        if self._torch:
            self.record_torch(self._torch)

    def usage(self) -> PeakMemory:
        """Returns the attempt's peak memory so far."""
        peak = self._peak_gpu
        needed = self._peak_gpu
        if self._torch and self._claims:
            peak = needed = max(peak, self._torch.peak_reserved + (self._outside_torch or 0))
            if self._outside_torch is not None:
                needed = self._torch.peak_allocated + self._outside_torch
        is_measured = self._busy_samples >= _MIN_BUSY_SAMPLES and not self.gpu_neighbours
        busy = round(self._busy_sum / self._busy_samples, 2) if is_measured else None
        return PeakMemory(gpu=peak or None, host=self._peak_host or None, gpu_needed=needed or None, gpu_busy=busy)

    def memory_context(self) -> MemoryContext:
        """Returns the sizes of the host's and the GPUs' memory, and who else was using them.

        Call it after `release` has checked that the attempt's GPU memory was freed, so that whatever is still on a GPU
        is someone else's.
        """
        context = MemoryContext(
            host_total=host.total_memory(),
            shm_total=host.shared_memory(),
            neighbours=self.neighbours,
            gpu_neighbours=self.gpu_neighbours,
        )
        if not self._claims:
            return context
        others = [
            max(claim.others or 0, (tracker.now.used or 0) - tracker.now.unattributed)
            for tracker, claim in self._claims
        ]
        tracker, claim = self._claims[others.index(max(others))]
        return structs.replace(
            context,
            gpu_total=min(tracker.gpu.total or 0 for tracker, _ in self._claims) or None,
            gpu_others=None if claim.others is None else max(others),
            gpu_others_at_start=claim.others_at_start,
            holders=tracker.status().holders,
        )

    def refresh(self) -> None:
        """Reads the state of the attempt's GPUs again."""
        for tracker, _ in self._claims:
            tracker.refresh()

    def release(self) -> Release:
        """Returns whether the attempt's GPU memory was freed: "back", "held", "unclear" or "unknown".

        With several GPUs, it is "back" only if it is back on all of them.
        """
        self.refresh()
        states = {tracker.release(claim) for tracker, claim in self._claims}
        worst_first: tuple[Release, ...] = ("held", "unclear", "unknown")
        return next((state for state in worst_first if state in states), "back")

    def settle(self) -> None:
        """Stops tracking the ended attempt on its GPUs.

        A GPU on which the attempt's memory is still held stays out of use until that memory is freed.
        """
        for tracker, claim in self._claims:
            tracker.settle(claim)

    def _note_fullness(self) -> None:
        """Remembers how full the fullest of the attempt's GPUs is now."""
        if known := [tracker.fullness for tracker, _ in self._claims if tracker.fullness is not None]:
            self._fullness.append(max(known))

    def _gpu_bytes(self) -> int:
        """Returns the most bytes that the attempt holds on any one of its GPUs, or 0 if that is unknown."""
        return max((claim.held or 0 for _, claim in self._claims), default=0)
