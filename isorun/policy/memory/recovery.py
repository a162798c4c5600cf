"""Whether a run gets another attempt, and the one thing that changes for it. The least invasive step comes first."""

from collections.abc import Sequence

from msgspec import Struct, structs

from isorun.model.outcome import MemorySettings, OomDetails, Verdict
from isorun.model.units import MIB, show_size
from isorun.policy.memory import allocator
from isorun.policy.memory.batch import BatchSizes

MAX_OOMS = 8

# Seconds that a retry waits for other users' processes to leave a GPU. The wait is short if they were there before the
# attempt began, since those, such as a desktop, might never leave.
WAIT_FOR_EARLIER_USERS = 60.0
WAIT_FOR_LATER_USERS = 1800.0

# The most times that a run may lose its GPU, so that a flaky GPU cannot cause endless retries. It is more than the
# number of GPUs in a machine.
_MAX_LOST_GPUS = 16
_FIRST_BACKOFF = 5.0
_LONGEST_BACKOFF = 300.0
_CAREFUL_HALVINGS = 2
_FRAGMENTED_SHARE = 0.05


class PastAttempt(Struct, frozen=True):
    """What an earlier attempt of a run tried, and how it ended."""

    settings: MemorySettings
    verdict: Verdict
    oom_details: OomDetails | None

    @property
    def refused_to_expand(self) -> bool:
        """Returns whether the attempt ended because torch rejected the `expandable_segments` option."""
        return self.verdict.status == "interrupted" and allocator.is_refusal(self.verdict.error)


class RetryOptions(Struct, frozen=True):
    """What isorun may change for a run's next attempt."""

    retries: int = 0
    sizes: BatchSizes | None = None
    gpu_sizes: Sequence[int] = ()  # memory sizes of the GPUs that the run could have, in rising order
    may_expand: bool = False  # whether the user's PYTORCH_CUDA_ALLOC_CONF lets isorun turn on expandable segments
    known_to_fit: int | None = None  # a batch size with which another run that needs the same memory has finished


class Retry(Struct, frozen=True):
    """The decision to try a run again: with which memory settings, why, and after what wait."""

    settings: MemorySettings
    reason: str
    patience: float = 0  # seconds to wait for other users to leave a GPU
    backoff: float = 0  # seconds to wait before the retry joins the queue


def crowd_threshold(gpu_size: int) -> int:
    """Returns how much of a GPU other processes may hold before they are blamed for an OOM."""
    return max(300 * MIB, gpu_size // 40)


def is_crowded(oom_details: OomDetails) -> bool:
    """Returns whether another run shared the memory that ran out, or other users held a notable part of it."""
    return bool(oom_details.neighbours) or (oom_details.others or 0) > crowd_threshold(oom_details.room or 0)


def others_have_grown(others: int | None, others_at_start: int | None, gpu_size: int | None) -> bool:
    """Returns whether other users' GPU memory grew enough during an attempt to be blamed for its OOM."""
    return (others or 0) - (others_at_start or 0) > crowd_threshold(gpu_size or 0)


def next_step(history: Sequence[PastAttempt], options: RetryOptions) -> Retry | None:
    """Returns how to retry a run, or None to give up.

    `history` holds the run's attempts since the user last started or retried it, the newest last.
    """
    last = history[-1]
    if last.verdict.is_discarded:  # not the run's fault, so it uses up no retry
        return Retry(last.settings, last.verdict.error or "") if last.verdict.status == "interrupted" else None
    if any(attempt.refused_to_expand for attempt in history):
        history = [attempt for attempt in history if not attempt.refused_to_expand]
        options = structs.replace(options, may_expand=False)
    if last.refused_to_expand:
        has_run_out = bool(history and history[-1].oom_details)
        without = Retry(structs.replace(last.settings, expandable=False), "this torch refuses expandable_segments")
        return (next_step(history, options) if has_run_out else None) or without
    if last.verdict.bad_checkpoint:
        return Retry(last.settings, "its checkpoint could not be loaded")
    if last.verdict.uses_a_retry:
        failures = sum(attempt.verdict.uses_a_retry for attempt in history)
        after = "a timeout" if last.verdict.status == "timeout" else "a failure"
        reason = f"retry {failures} of {options.retries}, after {after}"
        backoff = min(_FIRST_BACKOFF * 2 ** min(failures - 1, 10), _LONGEST_BACKOFF)
        return Retry(last.settings, reason, backoff=backoff) if failures <= options.retries else None
    if last.verdict.gpu_lost:  # not the run's fault, so it uses up no retry
        losses = sum(attempt.verdict.gpu_lost for attempt in history)
        return Retry(last.settings, last.verdict.error or "") if losses < _MAX_LOST_GPUS else None
    ooms = [attempt for attempt in history if attempt.oom_details]
    if not last.oom_details or len(ooms) >= MAX_OOMS:
        return None
    if last.verdict.oom == "gpu":
        gentler = (
            _gpu_to_itself(ooms, last.oom_details)
            or _expandable_segments(last.settings, last.oom_details, options)
            or _bigger_gpu(last.settings, last.oom_details, options)
        )
    else:
        gentler = _machine_to_itself(last.settings, last.oom_details)
    # Save the last allowed attempt for the smallest batch size, so that a run gives up only if no size fits.
    smaller = _smaller_batch(ooms, last.oom_details, options)
    return smaller if smaller and (not gentler or len(ooms) == MAX_OOMS - 1) else gentler


def _gpu_to_itself(ooms: Sequence[PastAttempt], oom_details: OomDetails) -> Retry | None:
    """Returns a retry that waits for a GPU without other runs and users, if they may have caused the OOM."""
    settings = ooms[-1].settings
    if not is_crowded(oom_details) or (oom_details.needed or 0) > (oom_details.room or 0):
        return None
    others_grew = others_have_grown(oom_details.others, oom_details.others_at_start, oom_details.room)
    if sum(attempt.settings.own_gpu for attempt in ooms) > (1 if others_grew else 0):
        return None
    who = (
        "another run of this sweep"
        if oom_details.neighbours
        else f"others who held {show_size(oom_details.others or 0)}"
    )
    patience = WAIT_FOR_LATER_USERS if others_grew and not oom_details.neighbours else WAIT_FOR_EARLIER_USERS
    reason = f"it shared its GPU with {who}; the same again, after waiting for a clear GPU"
    return Retry(structs.replace(settings, own_gpu=True), reason, patience)


def _machine_to_itself(settings: MemorySettings, oom_details: OomDetails) -> Retry | None:
    """Returns a retry without other runs on the machine, if they may have caused the OOM."""
    if settings.own_machine or not oom_details.neighbours or (oom_details.request or 0) > (oom_details.room or 0):
        return None
    reason = "it shared the machine's memory with other runs; the same again, with none beside it"
    return Retry(structs.replace(settings, own_machine=True), reason)


def _expandable_segments(settings: MemorySettings, oom_details: OomDetails, options: RetryOptions) -> Retry | None:
    """Returns a retry with torch's `expandable_segments`, if fragmented memory caused the OOM."""
    unusable = oom_details.unusable or 0
    room = oom_details.room or 0
    if (
        settings.expandable
        or not options.may_expand
        or unusable < max(oom_details.request or 0, room * _FRAGMENTED_SHARE, 1)
    ):
        return None
    reason = f"{show_size(unusable)} lay unused in fragments; the same again, with expandable_segments:True"
    return Retry(structs.replace(settings, expandable=True), reason)


def _bigger_gpu(settings: MemorySettings, oom_details: OomDetails, options: RetryOptions) -> Retry | None:
    """Returns a retry on a GPU with more memory, if the run may use one."""
    room = oom_details.room or 0
    bigger = [size for size in options.gpu_sizes if size > max(room * 1.02, settings.gpu_size)]
    if not room or not bigger:
        return None
    enough = [size for size in bigger if size >= (oom_details.needed or 0)]
    size = enough[0] if enough and not settings.gpu_size else bigger[-1]
    reason = f"a GPU of {show_size(room)} was too small; the same again, on one of {show_size(size)}"
    return Retry(structs.replace(settings, gpu_size=size), reason)


def _smaller_batch(ooms: Sequence[PastAttempt], oom_details: OomDetails, options: RetryOptions) -> Retry | None:
    """Returns a retry with a smaller batch, if `batch` allows one."""
    last = ooms[-1]
    sizes = options.sizes
    batch = last.settings.batch
    if not sizes or not batch or batch <= sizes.allowed[0]:
        return None
    larger = [attempt.oom_details for attempt in ooms if (attempt.settings.batch or 0) > batch and attempt.oom_details]
    attempts_left = MAX_OOMS - len(ooms)
    if attempts_left == 1 or (larger and _oom_is_independent_of_batch(larger[-1], oom_details)):
        aim: float = 0
    elif options.known_to_fit and options.known_to_fit < batch:
        aim = options.known_to_fit
    else:
        # Halve the batch the first two times, since a size that fits is probably near. After that, divide by more if
        # that is needed to reach the smallest size in the attempts that are left.
        even_steps = (batch / sizes.allowed[0]) ** (1 / attempts_left)
        aim = batch / (2 if len(larger) < _CAREFUL_HALVINGS else max(2, even_steps)) + 1e-6
        if oom_details.needed and oom_details.room:
            # A batch half as large needs at least half the memory, which bounds the size that could fit.
            aim = min(aim, batch * oom_details.room / oom_details.needed)
    size = sizes.at_most(aim)
    kept = "which keeps the effective batch" if sizes.total else "which changes the effective batch"
    reason = f"a batch of {batch} ran out of {last.verdict.oom} memory; now {sizes.describe(size)}, {kept}"
    return Retry(structs.replace(last.settings, batch=size), reason)


def _oom_is_independent_of_batch(before: OomDetails, now: OomDetails) -> bool:
    """Returns whether two OOMs at different batch sizes show that the batch is not the cause.

    Both must have asked for the same number of bytes. Also, that request must exceed the whole memory, or the same
    amount must have been allocated already.
    """
    if not now.request or now.request != before.request:
        return False
    return now.request > (now.room or now.request) or (now.allocated is not None and now.allocated == before.allocated)
