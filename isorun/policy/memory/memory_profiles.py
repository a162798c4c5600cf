"""Applies what one run has shown about its memory needs to the other runs of its memory group.

A memory group is runs that differ only in params that do not affect memory, such as `lr`. Its profile holds what has
been learned about it.
"""

import hashlib
import json
import math
import re
from collections.abc import Sequence

from msgspec import structs

from isorun.model.outcome import ENDED_WELL, MemoryProfile, MemorySettings
from isorun.model.params import Params
from isorun.model.plan import Experiment, Run
from isorun.model.units import MIB
from isorun.policy.memory.batch import BatchSizes
from isorun.policy.memory.recovery import PastAttempt, Retry, is_crowded

_BOOKING_MARGIN = 1.15
_BOOKING_STEP = 128 * MIB

# Names of params that do not affect memory use. Only the end of a name must match, so `optim.lr` and `head_dropout`
# count.
_IRRELEVANT_TO_MEMORY = re.compile(
    r"(.*[._-])?(seed|lr|learning[_-]rate|weight[_-]decay|wd|dropout|drop[_-](rate|path)|momentum|betas?|beta[12]"
    r"|eps|epsilon|warmup([_-](steps|ratio|epochs))?|label[_-]smoothing|max[_-]grad[_-]norm|grad[_-]clip)",
    re.IGNORECASE,
)

_BATCH_FIELDS = ("param", "accumulate", "effective", "replicas", "min", "max", "find", "steps", "margin")


def group_id(run: Run) -> str:
    """Returns an id shared by runs that need the same memory.

    Editing the script or its memory settings gives a new id, so what was learned before the edit is not reused.

    Journals hold these ids, so the format of the text that is hashed must never change.
    """
    experiment = run.experiment
    batch = experiment.batch and ", ".join(f"{name}={getattr(experiment.batch, name)!r}" for name in _BATCH_FIELDS)
    plain_data = f"{experiment.identity!r}, {experiment.entry_hash!r}, {experiment.host_memory}"
    settings = f"[{plain_data}, {batch and f'Batch({batch})'}, {bool(experiment.gpu_memory)}]"
    facts = json.dumps([settings, memory_params(experiment, run.params)], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def memory_params(experiment: Experiment, params: Params) -> Params:
    """Returns the params that decide memory use. Runs that agree on them are taken to need the same."""
    if experiment.memory_by is not None:
        return {name: params.get(name) for name in experiment.memory_by}
    return _relevant_to_memory(params)


def _relevant_to_memory(params: Params) -> Params:
    kept = {name: value for name, value in params.items() if not _IRRELEVANT_TO_MEMORY.fullmatch(name)}
    return {name: _relevant_to_memory(value) if isinstance(value, dict) else value for name, value in kept.items()}


def first_settings(
    profile: MemoryProfile, sizes: BatchSizes | None, hardware: str, found: int | None
) -> MemorySettings:
    """Returns the batch size and allocator setting for a run's first attempt.

    `profile` is what has been learned from runs that need the same memory. `found` is the batch size that probes found,
    if there was a search.
    """
    batch = (found or sizes.asked) if sizes else None
    if sizes and batch and sizes.total and batch > profile.ceilings.get(hardware, batch):
        batch = min(batch, sizes.at_most(profile.ceilings[hardware]))
    total = sizes.total if sizes else None
    return MemorySettings(batch=batch, total=total, expandable=profile.expandable)


def learn(profile: MemoryProfile, history: Sequence[PastAttempt], retry: Retry | None, hardware: str) -> MemoryProfile:
    """Returns `profile`, updated from a run's latest attempt and the retry chosen for it.

    The profile is shared by all runs that need the same memory. They start with a smaller batch only if gradient
    accumulation keeps their effective batch the same.
    """
    last = history[-1]
    if last.verdict.status in ENDED_WELL:
        return _after_success(profile, history[0].settings, last.settings, hardware)
    if last.refused_to_expand:  # torch refused expandable segments, so the retry is really for the OOM before that
        profile = structs.replace(profile, expandable=False, cannot_expand=True)
        return learn(profile, history[:-1], retry, hardware) if history[:-1] else profile
    if last.oom_details is None:
        return profile
    # isorun gave up on this run, so smaller batches did not help; drop the group's limit on the batch size.
    if retry is None:
        return structs.replace(
            profile, ceilings={kind: size for kind, size in profile.ceilings.items() if kind != hardware}
        )
    # Learn nothing from an OOM that was caused by a leak, or by other processes' memory. But do learn if the retry had
    # already waited for those processes to leave, since they are then there to stay.
    if last.oom_details.grew or (
        is_crowded(last.oom_details) and not (last.settings.own_gpu or last.settings.own_machine)
    ):
        return profile
    ceilings = profile.ceilings
    batch = retry.settings.batch
    if retry.settings.total and batch and batch != last.settings.batch:
        ceilings = ceilings | {hardware: min(batch, ceilings.get(hardware, batch))}
    return structs.replace(profile, expandable=profile.expandable or retry.settings.expandable, ceilings=ceilings)


def _after_success(profile: MemoryProfile, first: MemorySettings, last: MemorySettings, hardware: str) -> MemoryProfile:
    """Returns the profile, updated with the batch size or GPU size with which a run has finished."""
    if last.batch and last.batch != first.batch:
        # Remember this batch size, so that the group's other runs try it after an OOM.
        return structs.replace(profile, fitted=profile.fitted | {hardware: last.batch})
    return structs.replace(profile, gpu_size=max(profile.gpu_size, last.gpu_size))


def after_measuring(profile: MemoryProfile, peak: int) -> MemoryProfile:
    """Returns the profile, with enough GPU memory booked for a run that had this peak."""
    return structs.replace(profile, booking=max(profile.booking, booking_for(peak)))


def booking_for(peak: int) -> int:
    """Returns the GPU memory to reserve for a run with this measured peak, plus a margin.

    It is rounded up to 128 MiB, so that runs of nearly the same size make equal requests and wait in one queue.
    """
    return math.ceil(peak * _BOOKING_MARGIN / _BOOKING_STEP) * _BOOKING_STEP
