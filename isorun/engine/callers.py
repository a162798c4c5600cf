"""The environment variables of an `isorun run` call that joins a sweep which is already running.

That call's runs must get the variables of its shell, and not those of the sweep's process.
"""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

# Not taken from the joining call: these describe its terminal or login, or choose GPUs and nodes, which the sweep has
# already chosen.
_NOT_FOR_RUNS = re.compile(
    r"_|SHLVL|(OLD)?PWD|TERM.*|COLORTERM|COLUMNS|LINES|TMUX.*|STY|WINDOW(ID)?|GPG_TTY|(SSH|XDG_SESSION|VSCODE|SLURM)_.*"
    r"|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|ISORUN_.*"
)


class CallersVariables(Struct, frozen=True):
    """The environment variables in which an `isorun run` call differs from the sweep.

    They may hold API keys, and so are never saved.
    """

    differing: dict[str, str] = {}
    lacking: tuple[str, ...] = ()

    @classmethod
    def of(cls, theirs: Mapping[str, str]) -> "CallersVariables":
        """Returns how the environment of an `isorun run` call differs from that of this process."""
        names = sorted(name for name in {*theirs, *os.environ} if not _NOT_FOR_RUNS.fullmatch(name))
        differing = {name: theirs[name] for name in names if name in theirs and theirs[name] != os.environ.get(name)}
        return cls(differing, tuple(name for name in names if name not in theirs))
