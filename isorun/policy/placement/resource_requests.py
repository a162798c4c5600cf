"""Works out what resources a run asks for at its next attempt.

It starts from the experiment's request, and adjusts that for the run's own OOMs and for the memory that similar runs
have needed.
"""

import math
from collections.abc import Callable, Sequence

from msgspec import structs

from isorun.model.outcome import MemoryProfile, MemorySettings
from isorun.model.plan import MemoryAmount
from isorun.policy.placement.fitting import GpuSlot, Machine, ResourceRequest, has_gpus_for, is_usable

_NEARLY_WHOLE = 0.8


def for_first_attempt(
    request: ResourceRequest, profile: MemoryProfile, machines: Sequence[Machine], busy_above: MemoryAmount
) -> ResourceRequest:
    """Returns the request, adjusted to the memory that similar runs have needed."""

    # Similar runs needed a GPU of `profile.gpu_size`, but this one might not. So ask for that size only if such a GPU
    # is ready and not busy with other users.
    def is_open(slot: GpuSlot) -> bool:
        return slot.status.state == "ready" and slot.used_by_others <= busy_above.of(slot.gpu.total or 0)

    return _with_min_gpu_size(_with_memory_booking(request, profile, machines), profile.gpu_size, machines, is_open)


def for_retry(
    request: ResourceRequest,
    profile: MemoryProfile,
    settings: MemorySettings,
    machines: Sequence[Machine],
    *,
    patient: bool,
) -> ResourceRequest:
    """Returns the request, adjusted to what OOM recovery has decided for this run.

    With `patient`, the run waits for a GPU on which other users hold almost no memory.
    """
    request = (
        structs.replace(request, booking=None) if settings.own_gpu else _with_memory_booking(request, profile, machines)
    )
    request = _with_min_gpu_size(request, settings.gpu_size, machines, is_usable)
    return structs.replace(request, wants_empty_gpu=patient, own_machine=settings.own_machine)


def for_probe(request: ResourceRequest, gpu_kind: str, machines: Sequence[Machine]) -> ResourceRequest:
    """Returns the request for a batch probe, limited to GPUs of `gpu_kind`.

    That is the kind on which the batch search began. The limit is dropped if no machine has enough usable GPUs of that
    kind.
    """
    narrowed = structs.replace(request, gpu_kind=gpu_kind)
    return narrowed if request.gpus and _some_machine_has_gpus_for(narrowed, machines, is_usable) else request


def _with_min_gpu_size(
    request: ResourceRequest, gpu_size: int, machines: Sequence[Machine], counts: Callable[[GpuSlot], bool]
) -> ResourceRequest:
    """Returns the request, limited to GPUs with at least `gpu_size` bytes of memory.

    The request is unchanged if no machine has enough such GPUs among those that `counts` accepts.
    """
    if gpu_size <= request.gpu_size or not request.gpus:
        return request
    narrowed = structs.replace(request, gpu_size=gpu_size)
    return narrowed if _some_machine_has_gpus_for(narrowed, machines, counts) else request


def _with_memory_booking(
    request: ResourceRequest, profile: MemoryProfile, machines: Sequence[Machine]
) -> ResourceRequest:
    """Returns the request, set to reserve the GPU memory measured or estimated for similar runs.

    If that amount is over 80% of the memory of every usable GPU, the run takes whole GPUs instead of sharing.
    """
    if not (profile.booking or profile.estimate) or not request.gpus:
        return request
    booking = max(profile.booking or profile.estimate, request.booking or 0)
    booked = structs.replace(request, booking=booking, gpu_size=math.ceil(booking / _NEARLY_WHOLE))
    return booked if _some_machine_has_gpus_for(booked, machines, is_usable) else structs.replace(request, booking=None)


def _some_machine_has_gpus_for(
    request: ResourceRequest, machines: Sequence[Machine], counts: Callable[[GpuSlot], bool]
) -> bool:
    """Returns whether some machine has enough GPUs for the request, among those that `counts` accepts."""
    return any(has_gpus_for(request, machine, counts) for machine in machines)
