"""Writes the error message for an OOM: the memory needed, the memory available, and what to try."""

import re
from collections.abc import Sequence

from isorun.model.outcome import OomDetails
from isorun.model.units import show_count, show_size
from isorun.policy.memory.recovery import PastAttempt, RetryOptions, is_crowded

_MEMORY = {"gpu": "GPU memory", "host": "host memory", "shm": "shared memory"}
_LIGHTER_MODEL = ("mixed precision", "activation checkpointing", "a smaller model")


def describe_oom(attempt: PastAttempt, oom_details: OomDetails) -> str:
    """Returns a sentence on which memory ran out, how much was needed and available, and who else held it."""
    kind = attempt.verdict.oom or "gpu"
    batch = attempt.settings.batch
    size = oom_details.needed or oom_details.request
    needed = f"at least {show_size(size)}" if size else "an unknown amount"
    holder = {"gpu": "the GPU has", "shm": "/dev/shm has"}.get(kind, "the machine has")
    holder = "`host_memory` allows" if oom_details.capped else holder
    room = f"{holder} {show_size(oom_details.room)}" if oom_details.room else "the room is unknown"
    at_batch = f" at a batch of {batch}" if batch else ""
    return f"out of {_MEMORY[kind]}{at_batch}: it needed {needed}, {room}, and {_describe_other_users(oom_details)}"


def describe_final_oom(history: Sequence[PastAttempt], oom_details: OomDetails, options: RetryOptions) -> str:
    """Returns the error for a run that is not retried after an OOM: the figures, and what to try."""
    attempt = history[-1]
    place = oom_details.place
    said = re.split(r"(?<=[a-z])\. (?=Tried|GPU|If |See |Error code)", attempt.verdict.error or "")[0][:160]
    source = "" if oom_details.capped else f" ({said}; {place})" if place else f" ({said})"
    if larger := _larger_batch_with_same_oom(history, oom_details):
        same = f"a smaller batch changes nothing, as the same allocation failed at {place}, with a batch of {larger}"
        fix = "if that evaluates, give it a smaller batch of its own, and torch.no_grad()"
        return (
            f"{describe_oom(attempt, oom_details)}; {same}; {fix}; or else {_list_suggestions(_LIGHTER_MODEL)} ({said})"
        )
    return f"{describe_oom(attempt, oom_details)}; {_what_to_try(attempt, oom_details, options)}{source}"


def _larger_batch_with_same_oom(history: Sequence[PastAttempt], last: OomDetails) -> int | None:
    """Returns a larger batch size that failed on the same allocation as the last attempt, or None.

    The same allocation means the same number of bytes at the same place in the code.
    """
    if not (last.place and last.request):
        return None
    alike = (
        attempt
        for attempt in history
        if (it := attempt.oom_details) and (it.place, it.request) == (last.place, last.request)
    )
    largest = max((attempt.settings.batch or 0 for attempt in alike), default=0)
    return largest if largest > (history[-1].settings.batch or 0) else None


def _describe_other_users(oom_details: OomDetails) -> str:
    if oom_details.capped:
        return "nobody else counts against that"
    if oom_details.others:
        who = f" ({'; '.join(oom_details.holders)})" if oom_details.holders else ""
        return f"others held {show_size(oom_details.others)}{who}"
    if oom_details.neighbours:
        return f"{show_count(oom_details.neighbours, 'other run')} shared it"
    return "nobody else held any" if oom_details.others == 0 else "no other run of this sweep shared it"


def _what_to_try(attempt: PastAttempt, oom_details: OomDetails, options: RetryOptions) -> str:
    """Returns advice for this OOM, such as "try mixed precision, ... or a smaller model"."""
    kind = attempt.verdict.oom
    steps = ["finding out why its memory grows"] if oom_details.grew else []
    if kind == "gpu" and is_crowded(oom_details):
        steps.append("again when the others have left the GPU")
    if options.sizes is None:
        steps.append("adding `batch` so that isorun can split the batch")
    elif options.sizes.allowed[0] > 1:
        steps.append("a lower `batch.min`")
    if kind == "gpu":
        steps += _LIGHTER_MODEL
    elif kind == "shm":
        steps += ["fewer DataLoader workers", "a larger /dev/shm (in Docker, --shm-size)"]
    else:
        steps += ["a higher `host_memory`"] if oom_details.capped else []
        steps += ["fewer DataLoader workers", "loading less data at once"]
    return _list_suggestions(steps)


def _list_suggestions(steps: Sequence[str]) -> str:
    return f"try {', '.join(steps[:-1])} or {steps[-1]}"
