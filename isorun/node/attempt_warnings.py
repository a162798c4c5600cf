"""Collects the warnings about what a running attempt does: its worker's own, ignored flags, and the wrong GPU."""

from collections.abc import Set

from isorun.model.outcome import AttemptWarning
from isorun.node.gpu.use import GpuUse

_MAX_WARNINGS = 20


class AttemptWarnings:
    """The warnings that one attempt has earned so far."""

    def __init__(self, given_gpus: list[str], gpu_use: GpuUse) -> None:
        """`given_gpus` are the UUIDs of the attempt's GPUs."""
        self.so_far: list[AttemptWarning] = []
        self.ignored_params: list[str] = []  # the params whose flags the script's argparse has left unparsed
        self._given_gpus = given_gpus
        self._gpu_use = gpu_use

    def add(self, warning: AttemptWarning) -> None:
        """Adds a warning from the worker, unless it is a repeat or there are already too many."""
        if len(self.so_far) < _MAX_WARNINGS and warning not in self.so_far:
            self.so_far.append(warning)

    def check_pinning(self, seen: list[str]) -> None:
        """Warns if torch has seen a GPU that this run was not given. `seen` are the UUIDs that torch lists."""
        given = self._given_gpus
        if all(uuid.startswith("GPU-") for uuid in given) and {f"GPU-{uuid}" for uuid in seen} - set(given):
            self._warn_of_wrong_gpu("torch saw a GPU")

    def check_gpu_use(self, pids: Set[int]) -> None:
        """Notes which GPUs the attempt's processes use, and warns if the run was not given one of them."""
        if others := self._gpu_use.observe(pids):
            self._warn_of_wrong_gpu(f"it used GPU {others[0].index}, a GPU")

    def about_flags(self) -> list[AttemptWarning]:
        """Returns a warning if the script's argparse has ignored the flag of a param."""
        flags = ", ".join(f"--{name}" for name in self.ignored_params)
        text = f"the script's argparse left {flags} unparsed; name the param as the script spells its flag"
        return [AttemptWarning("no_effect", text)] if flags else []

    def about_unused_gpus(self, seconds: float) -> list[AttemptWarning]:
        """Returns a warning if the attempt has left a GPU unused for its `seconds`, unless it used the wrong one."""
        return [] if self._is_on_wrong_gpu else list(self._gpu_use.unused_warnings(seconds))

    @property
    def _is_on_wrong_gpu(self) -> bool:
        return any(warning.kind == "wrong_gpu" for warning in self.so_far)

    def _warn_of_wrong_gpu(self, what: str) -> None:
        if not self._is_on_wrong_gpu:
            text = f"{what} that this run was not given; remove the code that sets CUDA_VISIBLE_DEVICES"
            self.so_far.append(AttemptWarning("wrong_gpu", text))
