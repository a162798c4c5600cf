"""The GPUs that this node may use: their state, and how a run is pinned to them."""

import contextlib
import os

import psutil

from isorun.model.gpus import GpuState, GpuStatus
from isorun.model.units import show_size
from isorun.node.gpu import visible
from isorun.node.gpu.claim import GpuClaim, Release
from isorun.node.gpu.leases import GpuLeases
from isorun.node.gpu.nvml import DriverFault, GpuLost, GpuSnapshot, NvmlDevice, find_devices, process_of
from isorun.node.host_info import HostInfo
from isorun.node.memory.host import memory_available

# NVIDIA's MPS server does not count as occupying a GPU in exclusive mode. It is the one process on the GPU, but lets
# other processes use the GPU through it.
_MPS_SERVER = "nvidia-cuda-mps"


class GpuTracker:
    """Follows one GPU's memory and processes, and which of them belong to this sweep's attempts."""

    def __init__(self, device: NvmlDevice) -> None:
        self.gpu = device.gpu
        self.lost = False
        self.retired = False
        self.now = GpuSnapshot(None, {})
        self._device = device
        self._claims: list[GpuClaim] = []
        self._overdue: list[GpuClaim] = []
        self.refresh()

    def refresh(self) -> None:
        """Reads the GPU's state from NVML again, and checks whether ended runs' memory has come back since."""
        if self.retired:
            return
        try:
            self.now, self.lost = self._device.snapshot(), False
        except GpuLost as loss:
            self.now, self.lost, self.retired = GpuSnapshot(None, {}), True, loss.for_good
        self._overdue = [claim for claim in self._overdue if self.release(claim) in ("held", "unknown")]

    def claim(self) -> GpuClaim:
        """Starts tracking a new attempt's memory on this GPU, and returns the object that tracks it."""
        self.refresh()
        self._claims.append(GpuClaim(self.now, lambda pid: process_of(pid) is not None, self._claims))
        return self._claims[-1]

    def release(self, claim: GpuClaim) -> Release:
        """Returns the state of an ended attempt's memory on this GPU: "back", "held", "unclear" or "unknown"."""
        return claim.release(self.now, can_attribute=not (self._device.keeps_pages or self._device.is_under_wsl))

    def busy(self) -> float | None:
        """Returns the GPU's utilization, or None if that is unknown."""
        return None if self.lost else self._device.busy()

    def has_ecc_errors(self) -> bool:
        return self._device.ecc_errors() > 0

    def settle(self, claim: GpuClaim) -> None:
        """Ends an attempt's use of the GPU.

        If the attempt's memory is still held, the GPU gets no more runs until that memory is freed.
        """
        self._claims.remove(claim)
        if self.release(claim) == "held":
            self._overdue.append(claim)

    @property
    def claimed(self) -> bool:
        """Returns whether one of this sweep's attempts is on the GPU."""
        return bool(self._claims)

    @property
    def fullness(self) -> float | None:
        """Returns the share of the GPU's memory that is in use, from 0 to 1, or None if that is unknown."""
        return self.now.used / self.gpu.total if self.now.used is not None and self.gpu.total else None

    def status(self, *, leased: bool = False) -> GpuStatus:
        """Returns the GPU's state for the scheduler, with how much memory other programs hold on it."""
        other_pids = [pid for pid in self.now.processes if not any(claim.owns(pid) for claim in self._claims)]
        other_pids.sort(key=lambda pid: -(self.now.processes[pid] or 0))
        listed_as_ours = sum(size or 0 for pid, size in self.now.processes.items() if pid not in other_pids)
        ours = max(listed_as_ours, sum(claim.held or 0 for claim in self._claims))
        used = self.now.used
        listed = sum(size or 0 for size in self.now.processes.values())
        # On a GPU such as the GH200, count only the listed processes. The rest is cached pages, which the driver frees
        # when a run needs them.
        used = listed if self._device.keeps_pages and used is not None else used
        others = max(0, (listed if used is None else used) - ours)
        if self._device.uses_host_memory:
            used = (self.gpu.total or 0) - memory_available()
        is_exclusive = self.now.mode == "exclusive"
        computing = [pid for pid in other_pids if pid not in self.now.graphics] if is_exclusive else []
        in_the_way = (text for pid in computing if _MPS_SERVER not in (text := _describe(pid, self.now.processes[pid])))
        return GpuStatus(
            state=self._state(leased=leased),
            caller=self.now.processes.get(os.getppid()) or 0,
            exclusive=is_exclusive,
            exclusive_holder=next(in_the_way, None),
            used=used,
            others=others,
            holders=tuple(_describe(pid, self.now.processes[pid]) for pid in other_pids[:3]),
        )

    def _state(self, *, leased: bool) -> GpuState:
        if self.lost or self.now.mode == "prohibited":
            return "lost" if self.lost else "prohibited"
        return "stuck" if self._overdue else "leased" if leased else "ready"


def _describe(pid: int, size: int | None) -> str:
    """Returns a process as messages name it, such as `pid 12 (python, root) with 2.0 GiB`."""
    who = f"pid {pid}"
    if process := process_of(pid):
        with contextlib.suppress(psutil.Error):
            who += f" ({process.name()}, {process.username()})"
    return who.encode(errors="replace").decode() + (f" with {show_size(size)}" if size else "")


class NodeGpus:
    """The GPUs that a node may use."""

    def __init__(self, host: HostInfo) -> None:
        inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.driver_fault: str | None = None
        self.warnings: list[str] = []
        self.why_none = host.why_no_gpu_is_ours or "no NVIDIA GPU was found"
        devices: list[NvmlDevice] = []
        indices_agree = True
        try:
            if not visible.hides_all(inherited) and not host.why_no_gpu_is_ours:
                devices, indices_agree = find_devices()
        except DriverFault as fault:
            self.driver_fault = str(fault)
        if inherited is not None and (devices or visible.hides_all(inherited)):
            self.why_none = f"CUDA_VISIBLE_DEVICES={inherited!r} allows no GPU"

        by_gpu = {device.gpu: device for device in devices}
        allowed = visible.allowed(inherited, list(by_gpu), {device.gpu.uuid: device.aliases for device in devices})
        self.by_uuid = {gpu.uuid: GpuTracker(by_gpu[gpu]) for gpu in allowed}
        # All the machine's GPUs, even those outside CUDA_VISIBLE_DEVICES, since a script that sets that variable itself
        # can reach them.
        self.on_machine = [self.by_uuid.get(device.gpu.uuid) or GpuTracker(device) for device in devices]
        self.leases = GpuLeases(self.by_uuid, host.name)
        self.warnings += filter(None, [self.leases.problem])
        # If CUDA_VISIBLE_DEVICES held UUIDs, pin runs by UUID too, since a cluster's scheduler can renumber GPUs.
        self._pin_by_index = indices_agree and not any(form in (inherited or "") for form in ("GPU-", "MIG-"))
        mixed = len({gpu.name for gpu in by_gpu}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        if inherited and self._pin_by_index and mixed and 0 < len(allowed) < len(devices):
            self.warnings.append(f"CUDA_VISIBLE_DEVICES={inherited} is read in nvidia-smi's order, not fastest first")

    def pin(self, uuids: list[str]) -> dict[str, str]:
        """Returns the variables that pin a run to these GPUs.

        It uses indices where they can be trusted, since some libraries crash on a UUID.
        """
        by_index = self._pin_by_index and not any(tracker.lost for tracker in self.by_uuid.values())
        names = [str(self.by_uuid[uuid].gpu.index) if by_index else uuid for uuid in uuids]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)} | ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if uuids else {})

    def statuses(self) -> dict[str, GpuStatus]:
        return {
            uuid: tracker.status(leased=self.leases.taken_by_another(uuid)) for uuid, tracker in self.by_uuid.items()
        }
