"""Reads GPUs through NVML, which takes no CUDA context and so no memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, Literal

import psutil
import pynvml
from msgspec import Struct

from isorun.model.gpus import Gpu
from isorun.node.memory import host

ComputeMode = Literal["shared", "exclusive", "prohibited"]

_MAX_PIDS = 1 << 22  # the highest pid that Linux allows
_MODES: dict[int | None, ComputeMode] = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}
# Matches Grace superchips such as the GH200. Linux manages their GPU memory as a NUMA node, so memory can still show as
# used after its process has ended.
_NUMA_GPU = re.compile(r"\bG[HB]\d00\b")
_WSL_DEVICE = "/dev/dxg"


class DriverFault(Exception):
    """A driver is present, but does not work."""


class GpuLost(Exception):
    """A GPU no longer answers NVML."""

    def __init__(self, *, for_good: bool) -> None:
        self.for_good = for_good  # True if the GPU fell off the bus. Any other error could be temporary


class GpuSnapshot(Struct, frozen=True):
    """One GPU's memory use and processes at one moment. A size of None means unknown, not zero."""

    used: int | None
    processes: dict[int, int | None]
    mode: ComputeMode = "shared"
    graphics: frozenset[int] = frozenset()  # pids of the processes that only draw, such as a display server

    @property
    def unattributed(self) -> int:
        """Returns the GPU memory that belongs to no listed process, such as that of one which has just ended."""
        return (self.used or 0) - sum(size or 0 for size in self.processes.values())


class NvmlDevice:
    """One GPU or MIG instance, as NVIDIA's management library (NVML) shows it."""

    def __init__(self, handle: Any, index: int, aliases: tuple[str, ...] = ()) -> None:
        self._handle = handle
        self.aliases = aliases
        # Prefer version 2 of NVML's memory query, since version 1 counts the driver's reserved memory as used. Choose
        # once, so that all readings are comparable.
        self._version = pynvml.nvmlMemory_v2 if _query_if_supported(self._memory, pynvml.nvmlMemory_v2) else None
        memory = _query_if_supported(self._memory, self._version)
        uuid = _text(pynvml.nvmlDeviceGetUUID(handle))
        name = _text(_query_if_supported(pynvml.nvmlDeviceGetName, handle) or "GPU")
        # A GPU that reports no memory of its own, such as a GB10, uses the host's RAM.
        self.uses_host_memory = not memory and not uuid.startswith("MIG-")
        self.keeps_pages = bool(_NUMA_GPU.search(name))
        self.is_under_wsl = os.path.exists(_WSL_DEVICE)
        own = memory and memory.total - getattr(memory, "reserved", 0)
        self.gpu = Gpu(index, uuid, name, total=host.total_memory() if self.uses_host_memory else own)

    def snapshot(self) -> GpuSnapshot:
        """Returns the GPU's used memory, processes and compute mode. Raises GpuLost if it does not answer."""
        try:
            # Total use and the process lists come from separate calls, so read again if the total changed in between.
            for _ in range(3):
                used = self._used()
                graphics = self._processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses)
                compute = self._processes(pynvml.nvmlDeviceGetComputeRunningProcesses)
                if used == self._used():
                    break
            mode = None if self.gpu.is_mig else _query_if_supported(pynvml.nvmlDeviceGetComputeMode, self._handle)
        except pynvml.NVMLError as error:
            raise GpuLost(for_good=error.value == pynvml.NVML_ERROR_GPU_IS_LOST) from error
        return GpuSnapshot(used, graphics | compute, _MODES.get(mode, "shared"), frozenset(graphics.keys() - compute))

    def busy(self) -> float | None:
        """Returns the GPU's utilization, from 0 to 1, or None for a MIG instance."""
        with contextlib.suppress(pynvml.NVMLError):
            return min(1.0, int(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu) / 100)
        return None

    def ecc_errors(self) -> int:
        """Returns the number of uncorrected ECC errors since the driver was loaded."""
        with contextlib.suppress(pynvml.NVMLError):
            kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
            return int(pynvml.nvmlDeviceGetTotalEccErrors(self._handle, kind, pynvml.NVML_VOLATILE_ECC))
        return 0

    def _memory(self, version: int | None) -> Any:
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle, version)

    def _used(self) -> int | None:
        """Returns the bytes in use on this GPU, or None if it does not report that."""
        memory = _query_if_supported(self._memory, self._version)
        return int(memory.used) if memory else None

    def _processes(self, query: Any) -> dict[int, int | None]:
        """Returns each process's GPU memory, by pid.

        Some drivers report garbage sizes, so one that exceeds the GPU's total memory becomes None.
        """
        sizes = {process.pid: process.usedGpuMemory for process in _query_if_supported(query, self._handle) or []}
        return {pid: None if (size or 0) > (self.gpu.total or size or 0) else size for pid, size in sizes.items()}


def process_of(pid: int) -> psutil.Process | None:
    """Returns the process for a pid from NVML, or None if that pid is from another namespace or is garbage."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid) if 0 < pid <= _MAX_PIDS else None
    return None


def find_devices() -> tuple[list[NvmlDevice], bool]:
    """Returns every usable GPU, and whether CUDA numbers them as NVML does."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not os.path.exists("/dev/nvidiactl"):
            return [], True
        raise DriverFault(str(error)) from error
    devices: list[NvmlDevice] = []
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # skip a GPU that is lost, or that a cgroup keeps from us
            devices += _devices_of(pynvml.nvmlDeviceGetHandleByIndex(index), index)
    if count and not devices:
        raise DriverFault(f"it lists {count} GPU(s), but none answers")
    return devices, len(devices) == count and not any(device.gpu.is_mig for device in devices)


def driver_version() -> str:
    """Returns the driver's version and the newest CUDA that it supports. Call `find_devices` first."""
    cuda = _query_if_supported(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    version = _text(_query_if_supported(pynvml.nvmlSystemGetDriverVersion) or "of unknown version")
    return f"{version}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}" if cuda else version


def _devices_of(handle: Any, index: int) -> Iterator[NvmlDevice]:
    """Yields a GPU or, if it is split by MIG, each of its instances."""
    mode = _query_if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield NvmlDevice(handle, index)
        return
    whole_gpu = _text(pynvml.nvmlDeviceGetUUID(handle))
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if instance := _query_if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot):
            ids = pynvml.nvmlDeviceGetGpuInstanceId(instance), pynvml.nvmlDeviceGetComputeInstanceId(instance)
            yield NvmlDevice(instance, index, aliases=(whole_gpu, f"MIG-{whole_gpu}/{ids[0]}/{ids[1]}"))


_UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


def _query_if_supported(query: Any, *args: Any) -> Any:
    """Makes an NVML query. Returns None if this driver or GPU does not support it."""
    try:
        return query(*args)
    except pynvml.NVMLError as error:
        if error.value in _UNAVAILABLE:
            return None
        raise


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
