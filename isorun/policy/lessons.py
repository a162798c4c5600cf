"""What one run's trouble teaches the runs that are alike."""

import hashlib
import json
import math
import re
from collections.abc import Sequence

from msgspec import structs

from isorun.model.outcome import Lesson, Tuning
from isorun.model.plan import Experiment, Params, Run
from isorun.model.units import MIB
from isorun.policy.batch import Sizes
from isorun.policy.recovery import Retry, Tried, is_crowded

_BOOKING_MARGIN = 1.15
_BOOKING_STEP = 128 * MIB

# Matched against the last part of a name, so `optim.lr` and `head_dropout` count.
_NO_BEARING_ON_MEMORY = re.compile(
    r"(.*[._-])?(seed|lr|learning[_-]rate|weight[_-]decay|wd|dropout|drop[_-](rate|path)|momentum|betas?|beta[12]"
    r"|eps|epsilon|warmup([_-](steps|ratio|epochs))?|label[_-]smoothing|max[_-]grad[_-]norm|grad[_-]clip)",
    re.IGNORECASE,
)

_STORED_BATCH_FIELDS = ("param", "accumulate", "effective", "replicas", "min", "max", "find", "steps", "margin")


def group_settings(experiment: Experiment, entry_hash: str | None) -> str:
    """The experiment's part of a group's id. Journals hold those ids, so this spelling must never change."""
    batch = experiment.batch and ", ".join(
        f"{name}={getattr(experiment.batch, name)!r}" for name in _STORED_BATCH_FIELDS
    )
    plain_data = f"{experiment.identity!r}, {entry_hash!r}, {experiment.host_memory}"
    return f"[{plain_data}, {batch and f'Batch({batch})'}, {bool(experiment.gpu_memory)}]"


def group_id(settings: str, run: Run) -> str:
    """The same for runs that need the same memory. New code or limits make a new group, so nothing stale is applied."""
    facts = json.dumps([settings, memory_params(run.experiment, run.params)], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def memory_params(experiment: Experiment, params: Params) -> Params:
    """Runs of one experiment that agree on these are alike."""
    if experiment.memory_by is not None:
        return {name: params.get(name) for name in experiment.memory_by}
    return _bearing_on_memory(params)


def _bearing_on_memory(params: Params) -> Params:
    kept = {name: value for name, value in params.items() if not _NO_BEARING_ON_MEMORY.fullmatch(name)}
    return {name: _bearing_on_memory(value) if isinstance(value, dict) else value for name, value in kept.items()}


def first_tuning(lesson: Lesson, sizes: Sizes | None, hardware: str, found: int | None) -> Tuning:
    batch = (found or sizes.asked) if sizes else None
    if sizes and batch and sizes.total and batch > lesson.ceilings.get(hardware, batch):
        batch = min(batch, sizes.at_most(lesson.ceilings[hardware]))
    total = sizes.total if sizes else None
    return Tuning(batch=batch, total=total, expandable=lesson.expandable)


def learn(lesson: Lesson, history: Sequence[Tried], retry: Retry | None, hardware: str) -> Lesson:
    """From a run's latest attempt. Only steps that leave the experiment as it is are passed on."""
    last = history[-1]
    if last.verdict.status == "ok":
        return _after_success(lesson, history[0].tuning, last.tuning, hardware)
    if last.shortage is None:
        return lesson
    if retry is None:  # no split helped, so none is worth starting from
        return structs.replace(
            lesson, ceilings={kind: size for kind, size in lesson.ceilings.items() if kind != hardware}
        )
    # Whoever outstayed the wait for a clear card is part of the machine. Anyone else was bad luck.
    if last.shortage.grew or (is_crowded(last.shortage) and not (last.tuning.own_card or last.tuning.own_machine)):
        return lesson
    ceilings, batch = lesson.ceilings, retry.tuning.batch
    if retry.tuning.total and batch and batch != last.tuning.batch:
        ceilings = ceilings | {hardware: min(batch, ceilings.get(hardware, batch))}
    return structs.replace(lesson, expandable=lesson.expandable or retry.tuning.expandable, ceilings=ceilings)


def _after_success(lesson: Lesson, first: Tuning, last: Tuning, hardware: str) -> Lesson:
    if last.batch and last.batch != first.batch:  # where another run jumps to, if it runs out of memory itself
        return structs.replace(lesson, fitted=lesson.fitted | {hardware: last.batch})
    return structs.replace(lesson, card_size=max(lesson.card_size, last.card_size))


def after_measuring(lesson: Lesson, peak: int) -> Lesson:
    """Rounded up, so that runs of nearly one size share a queue."""
    booking = math.ceil(peak * _BOOKING_MARGIN / _BOOKING_STEP) * _BOOKING_STEP
    return structs.replace(lesson, booking=max(lesson.booking, booking))
