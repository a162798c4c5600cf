"""Builds srun's command-line options, for a step of the current job or for a new job."""

import math
import os
import re
from collections.abc import Collection, Sequence

from isorun.model.machines import SlurmConfig

_GPU_COUNTS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")


def for_step(node: str, gpus: int) -> list[str]:
    """Returns srun's options for using all the CPUs and GPUs that this job has on one node.

    It uses --gpus, which works whichever option the job itself used to request its GPUs.
    """
    job = os.environ["SLURM_JOB_ID"]
    return [f"--jobid={job}", f"--nodelist={node}", "--overlap", "--whole", *([f"--gpus={gpus}"] if gpus else [])]


def for_job(wanted: SlurmConfig, gpus: int, excluded: Collection[str]) -> list[str]:
    """Returns srun's options for a new job.

    srun keeps only the last of a repeated option, so the --gres and --exclude added here repeat the user's own values.
    """
    options = [f"--partition={wanted.partition}"] if wanted.partition else []
    options += [f"--time={math.ceil(wanted.time / 60)}"] if wanted.time else []
    # With `gres: false` Slurm does not reserve GPUs, so take the whole machine to keep other jobs off them.
    options += [] if wanted.gres or not gpus else ["--exclusive"]
    options += wanted.options
    if wanted.gres and gpus and gpus_asked_in(wanted.options) is None:
        options.append(f"--gres={','.join([*_items(wanted.options, '--gres'), f'gpu:{gpus}'])}")
    if excluded:
        options.append(f"--exclude={','.join([*_items(wanted.options, '--exclude', '-x'), *sorted(excluded)])}")
    return options


def gpus_asked_in(options: Sequence[str]) -> int | None:
    """Returns how many GPUs these srun options request, or None if they do not mention GPUs."""
    as_gres = [item for item in _items(options, "--gres") if re.match(r"gpu(:|$)", item)]
    counts = [item.rpartition(":")[2] for item in as_gres or _items(options, *_GPU_COUNTS)]
    return sum(int(count) if count.isdecimal() else 1 for count in counts) if counts else None


def _items(options: Sequence[str], *names: str) -> list[str]:
    """Returns the value of the last option with one of these names, split at its commas."""
    value = ""
    for word, following in zip(options, [*options[1:], ""], strict=False):
        name, _, attached = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if name in names:
            value = attached or following
    return value.split(",") if value else []
