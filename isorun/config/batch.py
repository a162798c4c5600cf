"""An experiment's `batch` and `memory_by`."""

from isorun.config.problems import brief, suggest
from isorun.config.schema import BatchKeys
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.model.params import Params, as_text
from isorun.model.plan import BatchConfig

_LARGEST = 2**24


def read_batch(experiment: Section, space: Space) -> BatchConfig | None:
    before = experiment.problems.count
    section = experiment.section("batch", BatchKeys)
    if section is None:
        return None
    if "param" not in section:  # `param` may come from `defaults`, so the schema cannot require it
        section.complain("param", "`batch` needs `param`, the name of the param that holds the batch size")
        return None
    values = {name: section.get(name) for name in BatchKeys.__struct_fields__}
    values["replicas"] = values["replicas"] or experiment.get("ranks") or 1
    batch = BatchConfig(**values)
    for key in ("param", "accumulate"):
        if key in section:
            _check_param(section, key, space)
    if batch.accumulate == batch.param:
        section.complain("accumulate", "`accumulate` must name another param than `param`: the accumulation steps")
    if batch.min > batch.max:
        section.complain("min", f"`min` is above `max`, which is {batch.max}")
    if batch.effective and not batch.accumulate:
        section.complain("effective", "`effective` needs `accumulate`, the param that makes up the difference")
    elif batch.effective and batch.effective % batch.replicas:
        section.complain("effective", f"`effective` must be a multiple of the {batch.replicas} replicas")
    _check_not_overridden(section, batch, space)
    return batch if experiment.problems.count == before else None


def check_sizes(experiment: Section, batch: BatchConfig, params: Params) -> None:
    """Reports a mistake if no batch size from `min` to `max` divides the total batch per replica.

    A replica is one process of a data-parallel training.
    """
    if not batch.allowed(params):
        total = batch.per_replica(params)
        hint = "widen `min` and `max`"
        experiment.complain("batch", f"no batch size from {batch.min} to {batch.max} divides {total}; {hint}")


def read_memory_by(experiment: Section, space: Space) -> tuple[str, ...] | None:
    """Returns the params that `memory_by` says decide a run's memory use, or None if it is not set.

    Reports each name that is not a param.
    """
    names = experiment.get("memory_by")
    for name in names or ():
        if name not in space.names:
            hint = suggest(name, space.names)
            experiment.complain("memory_by", f"`memory_by` names `{name}`, which is not a param{hint}")
    return None if names is None else tuple(names)


def _check_param(section: Section, key: str, space: Space) -> None:
    """Checks that the param which `batch` names under this key exists and holds whole numbers."""
    name = section.get(key)
    if name not in space.in_every_run:
        hint = suggest(name, set(space.names) - {name}, f"add `{name}: {1 if key == 'accumulate' else 32}` to `params`")
        section.complain(key, f"`{key}` names `{name}`, which is not a param of every run{hint}")
    elif wrong := [value for value in space.values(name) if type(value) is not int or not 0 < value <= _LARGEST]:
        section.complain(
            key, f"`{name}` must be a whole number from 1 to {_LARGEST}, not {brief(as_text(wrong[:1])[1:-1])}"
        )


def _check_not_overridden(section: Section, batch: BatchConfig, space: Space) -> None:
    """Reports a swept param that `find` or `effective` would overwrite.

    isorun sets that param itself, so the runs would be the same training under different labels.
    """
    set_by_isorun = {}
    if batch.find and (batch.effective or not batch.accumulate):
        set_by_isorun[batch.param] = "find"
    if batch.effective and batch.accumulate and batch.param not in space.swept:
        set_by_isorun[batch.accumulate] = "effective"
    for name, key in set_by_isorun.items():
        if name in space.swept and len(set(map(as_text, space.values(name)))) > 1:
            section.complain(key, f"`{key}` decides `{name}`, so sweeping it changes nothing; keep one of them")
