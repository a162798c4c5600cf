"""What keepers and workers tell their node."""

from msgspec import Struct

from isorun.model.messages import Finish
from isorun.model.outcome import WarningKind


class Forked(Struct, tag=True):
    keeper: int
    worker: int


class NotStarted(Struct, tag=True):
    error: str


class Exited(Struct, tag=True):
    code: int
    peak_host: int | None


class Emptied(Struct, tag=True):
    stragglers: list[str]


class KeeperSignalled(Struct, tag=True):
    pass


class LogNotSaved(Struct, tag=True):
    error: str


FromKeeper = Forked | NotStarted | Exited | Emptied | KeeperSignalled | LogNotSaved


class Declined(Struct, tag=True):
    """Reports that a warm worker cannot be used for a run, and why."""

    why: str
    module: str | None = None  # the module whose import is the cause
    only_for_forks: bool = False


class Imported(Struct, tag=True):
    module: str
    safe: bool  # importing it before the run began would have had the same effect


class LoadedTooEarly(Struct, tag=True):
    """A warm worker has given up its run, because a preloaded module would have loaded differently in that run."""

    module: str


class Began(Struct, tag=True):
    pass


class Finished(Struct, tag=True):
    how: Finish
    exceptions: list[str]
    tracebacks: list[str]
    written: list[str]


class Stepped(Struct, tag=True):
    kind: str


class Probed(Struct, tag=True):
    pass


class WorkerWarning(Struct, tag=True):
    kind: WarningKind
    text: str


class MetricsNotSaved(Struct, tag=True):
    error: str


class FlagsIgnored(Struct, tag=True):
    params: list[str]


class HostPeak(Struct, tag=True):
    size: int


class TorchMemory(Struct, tag=True):
    floor: int
    reserved: int
    peak_allocated: int
    peak_reserved: int


class GpusSeen(Struct, tag=True):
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
