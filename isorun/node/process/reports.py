"""What keepers and workers tell their node."""

from msgspec import Struct

from isorun.model.messages import Finish
from isorun.model.outcome import WarningKind


class Forked(Struct, tag=True):
    """The keeper has started its worker. Both fields are pids."""

    keeper: int
    worker: int


class NotStarted(Struct, tag=True):
    """The run's program could not be started."""

    error: str


class Exited(Struct, tag=True):
    """The worker's process has exited. Processes that it started may still be alive."""

    code: int
    peak_host: int | None


class Emptied(Struct, tag=True):
    """All the training's processes are gone. `stragglers` names those that had to be killed."""

    stragglers: list[str]


class KeeperSignalled(Struct, tag=True):
    """The keeper has received a stop signal from outside isorun."""


class LogNotSaved(Struct, tag=True):
    """The keeper could not write the training's output to its log."""

    error: str


FromKeeper = Forked | NotStarted | Exited | Emptied | KeeperSignalled | LogNotSaved


class Declined(Struct, tag=True):
    """Reports that a warm worker cannot be used for a run, and why."""

    why: str
    module: str | None = None  # the module whose import is the cause
    only_for_forks: bool = False


class Imported(Struct, tag=True):
    """The training has imported this module."""

    module: str
    safe: bool  # importing it before the run began would have had the same effect


class LoadedTooEarly(Struct, tag=True):
    """A warm worker has abandoned its run, which restarts cold, because preloading `module` was unsafe.

    For example, the script set OMP_NUM_THREADS before its own import of that module.
    """

    module: str


class Began(Struct, tag=True):
    """The user's code is about to run."""


class Finished(Struct, tag=True):
    """The user's code has returned, raised or exited. Its process may still be alive."""

    how: Finish
    exceptions: list[str]
    tracebacks: list[str]
    written: list[str]


class Stepped(Struct, tag=True):
    """A batch probe has taken its first step of this kind: "optimizer", or "log" for `isorun.log`."""

    kind: str


class Probed(Struct, tag=True):
    """A batch probe has done all its steps, and can be ended."""


class WorkerWarning(Struct, tag=True):
    kind: WarningKind
    text: str


class MetricsNotSaved(Struct, tag=True):
    """The worker could not write to the metrics file, because the disk is full or over its quota."""

    error: str


class FlagsIgnored(Struct, tag=True):
    """The script's argparse has left the flags of these params unparsed."""

    params: list[str]


class HostPeak(Struct, tag=True):
    """The most host memory that the worker has held, in bytes."""

    size: int


class TorchMemory(Struct, tag=True):
    """The figures of torch's CUDA allocator, in bytes.

    `floor` is the least allocated memory that was seen since the previous such message.
    """

    floor: int
    reserved: int
    peak_allocated: int
    peak_reserved: int


class GpusSeen(Struct, tag=True):
    """The GPUs that torch can see in the training."""

    uuids: list[str]


FromWorker = (
    Declined
    | Imported
    | LoadedTooEarly
    | Began
    | Finished
    | Stepped
    | Probed
    | WorkerWarning
    | MetricsNotSaved
    | FlagsIgnored
    | HostPeak
    | TorchMemory
    | GpusSeen
)
