"""Reports torch's GPU memory counters and the peak RAM from inside the training's process.

These include short peaks that the node would miss by sampling from outside.
"""

import atexit
import contextlib
import itertools
import sys
import threading
from typing import Any

from isorun.worker.hooks import when_imported
from isorun.worker.queue import Writer

# Allocated memory swings with every step, so it is sampled often to find its lowest level.
_LOOK_SECONDS = 0.05
_LOOKS_PER_REPORT = 5


class MemoryCounters:
    """Reports the figures of torch's CUDA allocator to the node, from inside the training."""

    def __init__(self, queue: Writer) -> None:
        self._queue = queue
        self._stopped = threading.Event()
        self._has_reported_gpus = False
        self._floor = sys.maxsize

    def follow_torch(self) -> None:
        """Starts sampling once the training has imported torch."""
        when_imported("torch", lambda _: self._start())

    def report_end(self) -> None:
        """Reports the final peaks of GPU and host memory."""
        self._read_torch(report=True)
        with contextlib.suppress(OSError), open("/proc/self/status") as status:
            for line in status:
                if line.startswith("VmHWM:"):
                    self._queue.report("HostPeak", size=int(line.split()[1]) * 1024)

    def _start(self) -> None:
        thread = threading.Thread(target=self._sample_until_stopped, name="isorun-counters", daemon=True)
        thread.start()
        # Stop and join the thread at exit: if it is inside a torch call as Python shuts down, the process aborts.
        atexit.register(thread.join, 1)
        atexit.register(self._stopped.set)

    def _sample_until_stopped(self) -> None:
        for look in itertools.count(1):
            if self._stopped.wait(_LOOK_SECONDS):
                return
            self._read_torch(report=look % _LOOKS_PER_REPORT == 0)

    def _read_torch(self, *, report: bool) -> None:
        """Samples torch's memory counters, for the GPU with the highest peak of reserved memory.

        With `report`, it sends the node the counters, and the lowest allocated memory since the previous message. The
        first time, it also sends the UUIDs of the GPUs that torch sees.
        """
        cuda: Any = sys.modules.get("torch.cuda")
        with contextlib.suppress(Exception):  # after a CUDA fault, any call may raise
            if not (cuda and cuda.is_initialized()):
                return
            devices = [cuda.memory_stats_as_nested_dict(device) for device in range(cuda.device_count())]
            fullest = max(filter(None, devices), key=lambda stats: stats["reserved_bytes"]["all"]["peak"])
            allocated, reserved = fullest["allocated_bytes"]["all"], fullest["reserved_bytes"]["all"]
            self._floor = min(self._floor, allocated["current"])
            if not report:
                return
            self._queue.report(
                "TorchMemory",
                floor=self._floor,
                reserved=reserved["current"],
                peak_allocated=allocated["peak"],
                peak_reserved=reserved["peak"],
            )
            self._floor = sys.maxsize
            if not self._has_reported_gpus:
                self._has_reported_gpus = True
                uuids = [str(cuda.get_device_properties(device).uuid) for device in range(cuda.device_count())]
                self._queue.report("GpusSeen", uuids=uuids)
