"""The figures of an OOM, from the library's message and from what the node measured."""

import re

from msgspec import structs

from isorun.model.messages import AttemptEnded
from isorun.model.outcome import OomDetails, Verdict
from isorun.policy.endings.verdict import place_of_oom

_SIZE = r"([\d,]+(?:\.\d+)?) ?(bytes|[KMGTPE]i?B)"
_REQUEST = re.compile(rf"(?i)(?:allocate|allocating|allocation of|buffer of size) {_SIZE}")
_TOTAL = re.compile(rf"total capac\w+ of {_SIZE}|{_SIZE} total capacity")
_FREE = re.compile(rf"{_SIZE} (?:is )?free")
_PROCESS = re.compile(rf"this process has {_SIZE}")
_ALLOCATED = re.compile(rf"{_SIZE} (?:is allocated by PyTorch|already allocated)")
_UNALLOCATED = re.compile(rf"{_SIZE} (?:is reserved by PyTorch but unallocated|cached)")
_RESERVED = re.compile(rf"{_SIZE} reserved in total")


def measure(ended: AttemptEnded, verdict: Verdict) -> OomDetails:
    """Returns the figures of an out-of-memory error, such as how much was asked for, and its place in the code."""
    return structs.replace(_read_figures(ended, verdict), place=place_of_oom(ended))


def _read_figures(ended: AttemptEnded, verdict: Verdict) -> OomDetails:
    """Returns the sizes involved in an OOM, from its error message and the node's measurements."""
    message = verdict.error or ""
    context = ended.memory_context
    request = _parse_size(_REQUEST, message)
    if verdict.oom == "gpu":
        return _gpu_oom_details(ended, message, request)
    if verdict.oom == "shm":
        return OomDetails(request=request, room=context.shm_total, neighbours=context.neighbours)
    capped = ended.stop_reason == "host_memory"
    return OomDetails(
        request=request,
        needed=((ended.usage.host or 0) + (request or 0)) or None,
        room=ended.limits.host_memory if capped else context.host_total,
        neighbours=0 if capped else context.neighbours,
        capped=capped,
    )


def _gpu_oom_details(ended: AttemptEnded, message: str, request: int | None) -> OomDetails:
    context = ended.memory_context
    total, free, process = (_parse_size(pattern, message) for pattern in (_TOTAL, _FREE, _PROCESS))
    room = context.gpu_total or total
    allocated = _parse_size(_ALLOCATED, message)
    unallocated = _parse_size(_UNALLOCATED, message)
    if allocated is not None and (reserved := _parse_size(_RESERVED, message)):
        unallocated = reserved - allocated
    others = context.gpu_others
    # torch's message gives the figures at the moment of the OOM, which the node's samples can miss.
    if total and free is not None and process:
        others = max(others or 0, total - free - process)
    # If the message does not say what this process held, take the GPU's total minus free memory and other users'
    # memory. Skip this if the sweep's other runs share the GPU: they can start or end between two samples, so their
    # memory is unknown.
    if not process and room and free is not None and not context.gpu_neighbours:
        process = max(0, room - free - (others or 0))
    needed = max(0, (process or 0) - (unallocated or 0)) + (request or 0)
    return OomDetails(
        request=request,
        needed=needed or ended.usage.gpu,
        room=room,
        others=others,
        others_at_start=context.gpu_others_at_start,
        holders=context.holders,
        neighbours=context.gpu_neighbours,
        allocated=allocated,
        unusable=(unallocated + (free or 0)) if unallocated else None,
    )


def _parse_size(pattern: re.Pattern[str], message: str) -> int | None:
    if not (match := pattern.search(message)):
        return None
    amount, unit = filter(None, match.groups())
    digits = amount.replace(",", "")[:30] or "0"
    return min(round(float(digits) * 1024 ** "BKMGTPE".index(unit[0].upper())), 2**62)
