"""Which Python runs an experiment, and the command prefix that activates its conda environment."""

import functools
import json
import os
import sys
from typing import NamedTuple

from isorun.model.messages import ProcessSpec
from isorun.worker import activate

_PINNING = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class Interpreter(NamedTuple):
    """The Python that a run uses. `activation` goes before a command to activate its conda environment."""

    path: str
    activation: tuple[str, ...]  # the words that go before a command to activate a conda environment

    @classmethod
    def of(cls, launch: ProcessSpec) -> "Interpreter":
        """Returns the Python that a run uses, with the command that activates its conda environment if it has one."""
        if not launch.python:
            return cls(sys.executable, ())
        prefix = os.path.dirname(os.path.dirname(launch.python))
        if not _is_conda(prefix) or os.environ.get("CONDA_PREFIX") == prefix:
            return cls(launch.python, ())
        kept = json.dumps([*launch.env, *_PINNING])
        return cls(launch.python, (sys.executable, "-I", "-S", activate.__file__, prefix, kept))


@functools.cache
def _is_conda(prefix: str) -> bool:
    return os.path.isdir(os.path.join(prefix, "conda-meta"))
