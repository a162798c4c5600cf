"""Which GPUs an inherited CUDA_VISIBLE_DEVICES allows."""

from collections.abc import Mapping, Sequence

from isorun.model.gpus import Gpu


def hides_all(inherited: str | None) -> bool:
    """Returns whether CUDA_VISIBLE_DEVICES hides every GPU, as an empty value, -1 and Slurm's NoDevFiles do."""
    if inherited is None:
        return False
    first = inherited.split(",")[0].strip()
    return not (first.isdecimal() or first.startswith(("GPU-", "MIG-")))


def allowed(inherited: str | None, gpus: Sequence[Gpu], aliases: Mapping[str, Sequence[str]]) -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES, whose value is `inherited`, allows.

    As in CUDA, the first entry that matches no GPU, or several, ends the list: `0,x,1` allows only GPU 0.

    `aliases` maps a MIG instance's UUID to its other names: its GPU's UUID, and the form that old drivers use.
    """
    if inherited is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for word in (word.strip() for word in inherited.split(",")):
        if word.isdecimal():
            named = [gpu for gpu in gpus if gpu.index == int(word)]
        elif word.startswith(("GPU-", "MIG-")) and word[4:]:
            names = {gpu: (gpu.uuid, *aliases.get(gpu.uuid, ())) for gpu in gpus}
            named = [gpu for gpu in gpus if any(name.lower().startswith(word.lower()) for name in names[gpu])]
        else:
            break
        if len({gpu.index for gpu in named}) != 1:
            break
        chosen += [gpu for gpu in named if gpu not in chosen]
    return chosen
