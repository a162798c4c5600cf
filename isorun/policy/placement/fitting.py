"""Which waiting run goes on which GPUs, and why the others wait."""

import math
from collections.abc import Callable, Container, Sequence

from msgspec import Struct

from isorun.model.gpus import Gpu, GpuStatus
from isorun.model.machines import DeviceId
from isorun.model.notices import WaitReason
from isorun.model.plan import MemoryAmount
from isorun.model.units import show_count, show_size
from isorun.policy.memory.recovery import crowd_threshold

_OUT_OF_USE = {"lost": "no longer answers", "faulty": "is faulty", "prohibited": "is in Prohibited compute mode"}


class FolderLocation(Struct, frozen=True):
    """Which node has been sent the folders that a waiting run needs, and whether they have arrived.

    An example is the folder with its parent run's checkpoints.
    """

    node: int | None  # None if they have not been sent yet
    has_arrived: bool


class ResourceRequest(Struct, frozen=True):
    """What a run needs. Runs with equal requests queue behind each other."""

    gpus: int
    devices: tuple[DeviceId, ...] | None = None
    booking: int | None = None  # bytes to reserve on each GPU; None takes the GPUs whole
    host_memory: int = 0
    wants_empty_gpu: bool = False  # wait for a GPU on which other users hold almost no memory (see `crowd_threshold`)
    own_machine: bool = False
    gpu_size: int = 0  # the least memory that its GPUs must have
    gpu_kind: str | None = None
    # Set for runs that write the same file and so must run one at a time; it gives them a queue of their own.
    line: str | None = None
    folders: FolderLocation | None = None  # set if a node without a shared disk must be sent folders first

    def allows(self, gpu: Gpu) -> bool:
        """Returns whether a run with this request may use this GPU, whatever is running on it now."""
        return (
            gpu.is_among(self.devices)
            and (self.gpus < 2 or not gpu.is_mig)  # a process can use only one MIG instance
            and (self.booking or 0) <= (gpu.total or math.inf)
            and self.gpu_size <= (gpu.total or 0)
            and (self.gpu_kind is None or self.gpu_kind == gpu.kind)
        )


class GpuSlot(Struct, frozen=True):
    """One GPU, with what this sweep and others have on it now."""

    gpu: Gpu
    status: GpuStatus
    runs: int = 0  # how many of this sweep's attempts are on the GPU
    # The bytes that those attempts have booked, or hold if that is more; infinite if one has the whole GPU.
    booked: float = 0
    # Bytes held by the process that started this sweep, such as a notebook; waiting would not free them.
    caller: int = 0

    @property
    def used_by_others(self) -> int:
        """Returns the bytes held by processes outside this sweep, apart from the process that started it."""
        return self.status.others - self.caller

    @property
    def room(self) -> float:
        """Returns how many bytes of this GPU another run could book."""
        # Subtract the memory that is actually in use, if that exceeds `others` plus our bookings. In a container,
        # another user's process can be mistaken for ours, and is then missing from `others`.
        return (self.gpu.total or 0) - max(self.status.others + self.booked, self.status.used or 0)


class Machine(Struct, frozen=True):
    """A node's GPUs, running runs and limits: all that placing a run on it depends on."""

    slots: list[GpuSlot]
    running: Sequence[ResourceRequest]
    host_total: int
    parallel: int | None
    per_gpu: int
    busy_above: MemoryAmount


class Placement(Struct, frozen=True):
    """The GPUs on which a waiting run could start now."""

    request: ResourceRequest
    gpus: list[Gpu]
    sharing_with: int  # how many runs it would share its GPUs with, or, without GPUs, its machine
    competing: int  # how many waiting requests these GPUs could serve


def place(
    waiting: Sequence[ResourceRequest], machine: Machine, waiting_elsewhere: Container[ResourceRequest] = ()
) -> Placement | None:
    """Returns the next request that can start on this machine, with its GPUs, or None.

    `waiting` holds each distinct request once, with the longest wait first. A later request can go first, but cannot
    take the GPUs or memory that an earlier one is waiting for. Otherwise small runs could keep a large one waiting for
    ever.

    Requests in `waiting_elsewhere` have GPUs kept for them on another machine. They start here if they fit now, but
    nothing is kept for them here.
    """
    if _machine_is_full(machine):
        return None
    held: set[str] = set()
    host_held = cpu_held = False
    for request in waiting:
        obtainable = _gpus_that_can_become_free(request, machine)
        if len(obtainable) < request.gpus:
            continue
        if request.own_machine and machine.running:
            if request in waiting_elsewhere:
                continue
            return None
        usable = [slot for slot in obtainable if slot.gpu.uuid not in held and _fits(request, slot, machine)]
        short_of_ram = _lacks_host_memory(request, machine)
        short_of_cpu = _cpu_is_taken(request, machine) or (cpu_held and not request.gpus)
        host_allows = not (short_of_ram or (host_held and request.host_memory) or short_of_cpu)
        if host_allows and len(usable) >= request.gpus:
            usable.sort(key=lambda slot: _preference(request, slot, waiting))
            return _placement(request, usable[: request.gpus], waiting, machine)
        if request not in waiting_elsewhere:
            host_held |= short_of_ram
            cpu_held |= not request.gpus and not machine.parallel
            held |= {slot.gpu.uuid for slot in _soonest_free_gpus(request, obtainable, machine)}
    return None


def runs_ahead(request: ResourceRequest, machine: Machine) -> float:
    """Returns the most runs that must end on this machine before `request` can start.

    It is infinite if the request could not start even after they had all ended.
    """
    if len(obtainable := _gpus_that_can_become_free(request, machine)) < request.gpus:
        return math.inf
    if request.own_machine or _lacks_host_memory(request, machine):
        return len(machine.running)
    return sum(
        slot.runs for slot in _soonest_free_gpus(request, obtainable, machine) if not _fits(request, slot, machine)
    )


def gpus_being_gathered(waiting: Sequence[ResourceRequest], machine: Machine) -> list[Gpu]:
    """Returns the GPUs that the first waiting multi-GPU run will use once all of them are free.

    Other sweeps must not take one of them in the meantime.
    """
    if not _machine_is_full(machine):
        for request in waiting:
            if 1 < request.gpus <= len(obtainable := _gpus_that_can_become_free(request, machine)):
                return [slot.gpu for slot in _soonest_free_gpus(request, obtainable, machine)]
    return []


def explain(request: ResourceRequest, machine: Machine) -> list[WaitReason]:
    """Returns why a run with this request, which `place` passed over, is waiting."""
    if machine.parallel and len(machine.running) >= machine.parallel:
        return [
            WaitReason("parallel", f"`parallel` allows {show_count(machine.parallel, 'run')} at once", routine=True)
        ]
    if _machine_is_full(machine) or (request.own_machine and machine.running):
        return [WaitReason("alone", "a run that ran out of host memory gets the machine to itself", routine=True)]
    if _lacks_host_memory(request, machine):
        total = show_size(machine.host_total)
        return [
            WaitReason(
                "ram", f"the machine's {total} are booked; lower `host_memory` to run more at once", routine=True
            )
        ]
    if _cpu_is_taken(request, machine):
        return [WaitReason("cpu", "runs without a GPU go one at a time; raise `parallel` for more", routine=True)]
    slots = [slot for slot in machine.slots if request.allows(slot.gpu)]
    if obstacles := [wait for slot in slots if (wait := _obstacle(slot, request, machine))]:
        return obstacles
    if request.booking and (unsized := [slot.gpu for slot in slots if not slot.gpu.total]):
        return [WaitReason("unsized", f"GPU {unsized[0].index} does not say how large it is, so runs cannot share it")]
    more = "`gpu_memory` lets runs share a GPU" if request.booking is None else "see `gpu_memory` and `per_gpu`"
    return [WaitReason("turn", f"earlier runs come first{f'; {more}' if request.gpus else ''}", routine=True)]


def gpu_sizes(request: ResourceRequest, machine: Machine) -> list[int]:
    """Returns the GPU memory sizes that the run could ask for on this machine, smallest first.

    A size counts if at least `request.gpus` GPUs are that large. With GPUs of 24, 24 and 80 GiB, a two-GPU run gets
    only 24.
    """
    sizes = sorted(slot.gpu.total or 0 for slot in _gpus_that_can_become_free(request, machine))
    return sorted(set(sizes[: max(0, len(sizes) - request.gpus + 1)]))


def is_usable(slot: GpuSlot) -> bool:
    return slot.status.state not in _OUT_OF_USE


def why_out_of_use(machine: Machine) -> list[str]:
    return [f"GPU {slot.gpu.index} {_OUT_OF_USE[slot.status.state]}" for slot in machine.slots if not is_usable(slot)]


def has_gpus_for(request: ResourceRequest, machine: Machine, counts: Callable[[GpuSlot], bool] = is_usable) -> bool:
    """Returns whether the machine has enough GPUs that suit this request.

    Only GPUs that pass the test `counts` are counted. By default that is any GPU in working order, even a busy one.
    """
    return sum(request.allows(slot.gpu) and counts(slot) for slot in machine.slots) >= request.gpus


def _machine_is_full(machine: Machine) -> bool:
    """Returns whether `parallel` runs are already running, or one that needs the machine to itself."""
    return len(machine.running) >= (machine.parallel or math.inf) or any(
        running.own_machine for running in machine.running
    )


def _cpu_is_taken(request: ResourceRequest, machine: Machine) -> bool:
    """Returns whether a run without a GPU must wait for another such run.

    They go one at a time unless `parallel` is set.
    """
    return not request.gpus and not machine.parallel and any(not running.gpus for running in machine.running)


def _lacks_host_memory(request: ResourceRequest, machine: Machine) -> bool:
    """Returns whether this run's `host_memory`, plus that of the running runs, exceeds the machine's.

    If no running run has a `host_memory`, this one can start however large its own is.
    """
    booked = sum(running.host_memory for running in machine.running)
    return bool(request.host_memory and booked) and booked + request.host_memory > machine.host_total


def _fits(request: ResourceRequest, slot: GpuSlot, machine: Machine) -> bool:
    """Returns whether the request fits on this GPU beside this sweep's runs there.

    Other users' processes on a GPU with none of our runs are checked by `_obstacle`.
    """
    if not slot.runs:
        return True
    shareable = not slot.status.exclusive and slot.runs < machine.per_gpu
    return shareable and request.booking is not None and request.booking <= slot.room


def _soonest_free_gpus(request: ResourceRequest, obtainable: list[GpuSlot], machine: Machine) -> list[GpuSlot]:
    """Returns the `request.gpus` GPUs likely to have room soonest.

    Those with room now come first, and then those with the fewest runs.
    """
    return sorted(obtainable, key=lambda slot: (not _fits(request, slot, machine), slot.runs))[: request.gpus]


def _placement(
    request: ResourceRequest, slots: list[GpuSlot], waiting: Sequence[ResourceRequest], machine: Machine
) -> Placement:
    return Placement(
        request,
        gpus=sorted((slot.gpu for slot in slots), key=lambda gpu: gpu.index),
        sharing_with=max((slot.runs for slot in slots), default=len(machine.running)),
        competing=max((_count_competing_requests(slot, waiting) for slot in slots), default=0),
    )


def _count_competing_requests(slot: GpuSlot, waiting: Sequence[ResourceRequest]) -> int:
    """Returns how many of the waiting requests could use this GPU."""
    return sum(bool(other.gpus) and other.allows(slot.gpu) for other in waiting)


def _preference(request: ResourceRequest, slot: GpuSlot, waiting: Sequence[ResourceRequest]) -> tuple[float, ...]:
    """Returns a sort key that prefers the GPUs which the fewest other waiting runs can use."""
    competing = _count_competing_requests(slot, waiting)
    if request.booking is None:
        return (competing,)
    # If a larger run is waiting, pick the GPU with the least room that is enough, which leaves the emptier GPUs for
    # that run. Otherwise pick the GPU with the fewest runs, where this one trains fastest.
    larger_waits = any(other.gpus and (other.booking or math.inf) > request.booking for other in waiting)
    return (competing, slot.room) if larger_waits else (competing, slot.runs, slot.room)


def _gpus_that_can_become_free(request: ResourceRequest, machine: Machine) -> list[GpuSlot]:
    """Returns GPUs that have room, or will when this sweep's runs on them end."""
    return [slot for slot in machine.slots if request.allows(slot.gpu) and not _obstacle(slot, request, machine)]


def _obstacle(slot: GpuSlot, request: ResourceRequest, machine: Machine) -> WaitReason | None:
    """Returns why a GPU cannot take this request even when this sweep's runs end, or None."""
    gpu = slot.gpu
    status = slot.status
    name = f"GPU {gpu.index}"
    kind = f"{gpu.uuid} {status.state}"
    if status.state == "lost":
        return WaitReason(
            kind, f"{name} no longer answers and is out of use; see `nvidia-smi` and the kernel's log", broken=True
        )
    if status.state in _OUT_OF_USE:
        return WaitReason(kind, f"{name} {_OUT_OF_USE[status.state]}, and is left out", routine=True)
    if status.state == "suspect":
        return WaitReason(kind, f"{name} is paused while a run that failed on it is tried on another", routine=True)
    if status.state == "stuck":
        held = f"an ended run's memory has not come back ({show_size(status.used or 0)} in use)"
        return WaitReason(
            kind, f"{name} is out of use until it drains: {held}; start the sweep again to judge it afresh", broken=True
        )
    if status.state == "leased":
        return WaitReason(kind, f"{name} is leased by another sweep; a different ISORUN_LOCK_DIR would ignore that")
    # Skip the checks for other users if we have a run here: as it starts or ends, its memory can look like theirs.
    if not gpu.total or slot.runs:
        return None
    if status.exclusive_holder:
        return WaitReason(kind, f"{name} is in exclusive compute mode, and {status.exclusive_holder} has it")
    if request.booking is not None:
        if request.booking <= slot.room:
            return None
        return WaitReason(
            kind,
            f"{name} has no room for {show_size(request.booking)} while {_describe_holders(slot)}. Lower `gpu_memory`",
        )
    if slot.used_by_others > machine.busy_above.of(gpu.total):
        return WaitReason(
            kind, f"{name} is left alone while {_describe_holders(slot)}. Raise `busy_above` to use it anyway"
        )
    if request.wants_empty_gpu and slot.used_by_others > crowd_threshold(gpu.total):
        return WaitReason(
            f"{kind} crowded",
            f"a run that was crowded out waits a while for {name}, where {_describe_holders(slot)}",
        )
    return None


def _describe_holders(slot: GpuSlot) -> str:
    who = f": {'; '.join(slot.status.holders)}" if slot.status.holders else ""
    return f"others hold {show_size(slot.status.others)} of its {show_size(slot.gpu.total or 0)}{who}"
