"""What a run needs now: its experiment's request, narrowed by its own OOMs and by its group's memory profile."""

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
    """Returns the request, adjusted to the memory that other runs of its group have needed."""

    # The profile's GPU size is only a guess, so it is no reason to wait for a GPU that others are using.
    def is_open(slot: GpuSlot) -> bool:
        return slot.status.state == "ready" and slot.used_by_others <= busy_above.of(slot.gpu.total or 0)

    return _at_least(_booked(request, profile, machines), profile.gpu_size, machines, is_open)


def for_retry(
    request: ResourceRequest,
    profile: MemoryProfile,
    settings: MemorySettings,
    machines: Sequence[Machine],
    *,
    patient: bool,
) -> ResourceRequest:
    """Returns the request, adjusted to what OOM recovery has decided for this run."""
    request = structs.replace(request, booking=None) if settings.own_gpu else _booked(request, profile, machines)
    request = _at_least(request, settings.gpu_size, machines, is_usable)
    return structs.replace(request, wants_empty_gpu=patient, own_machine=settings.own_machine)


def for_probe(request: ResourceRequest, gpu_kind: str, machines: Sequence[Machine]) -> ResourceRequest:
    """Returns the request for a batch probe.

    It stays on the kind of GPU that its search began on, unless too few are left.
    """
    narrowed = structs.replace(request, gpu_kind=gpu_kind)
    return narrowed if request.gpus and _anywhere(narrowed, machines, is_usable) else request


def _at_least(
    request: ResourceRequest, gpu_size: int, machines: Sequence[Machine], counts: Callable[[GpuSlot], bool]
) -> ResourceRequest:
    if gpu_size <= request.gpu_size or not request.gpus:
        return request
    narrowed = structs.replace(request, gpu_size=gpu_size)
    return narrowed if _anywhere(narrowed, machines, counts) else request


def _booked(request: ResourceRequest, profile: MemoryProfile, machines: Sequence[Machine]) -> ResourceRequest:
    """Returns the request with its measured memory booked.

    If that is more than any GPU has, the run takes whole GPUs.
    """
    if not (profile.booking or profile.estimate) or not request.gpus:
        return request
    booking = max(profile.booking or profile.estimate, request.booking or 0)
    booked = structs.replace(request, booking=booking, gpu_size=math.ceil(booking / _NEARLY_WHOLE))
    return booked if _anywhere(booked, machines, is_usable) else structs.replace(request, booking=None)


def _anywhere(request: ResourceRequest, machines: Sequence[Machine], counts: Callable[[GpuSlot], bool]) -> bool:
    return any(has_gpus_for(request, machine, counts) for machine in machines)
