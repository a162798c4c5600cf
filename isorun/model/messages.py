"""All that a sweep and a node say to each other. It is plain data, so any byte stream can carry it."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from isorun.model.file_use import FileSettings, FileUse, KnownCode
from isorun.model.machines import DeviceId
from isorun.model.metrics import CurveSummary, MetricsFile, MetricSummary
from isorun.model.outcome import AttemptWarning, PeakMemory
from isorun.model.plan import Objective, StartMethod
from isorun.model.timeline import MemorySample
from isorun.model.units import show_size

SSH, RAY = "ssh", "ray"  # used in place of a Slurm job id
MAX_STANDBYS = 8  # the most warm workers that a node keeps ready

StopReason = Literal[
    "stop", "timeout", "stall_timeout", "exit_timeout", "host_memory", "lost_keeper", "probed", "early_stop"
]
Finish = Literal["returned", "exited", "raised", "terminated"]
GpuState = Literal[
    "ready",
    "leased",  # another sweep holds it
    "stuck",  # an ended run's memory has not come back
    "lost",
    "prohibited",  # its compute mode forbids all use
    # The node never reports the next two; the scheduler adds them.
    "suspect",
    "faulty",
]


class Gpu(Struct, frozen=True):
    """A GPU, or one MIG instance of a GPU."""

    index: int
    uuid: str
    name: str
    total: int | None  # usable memory in bytes. A GPU with none of its own uses the host's

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def kind(self) -> str:
        return f"{self.name}, {show_size(self.total or 0)}"

    def is_among(self, devices: Iterable[DeviceId] | None) -> bool:
        return devices is None or any(map(self.answers_to, devices))

    def answers_to(self, device: DeviceId) -> bool:
        return self.index == device if isinstance(device, int) else self.uuid.lower().startswith(device.lower())


def hardware_of(gpus: Sequence[Gpu]) -> str:
    """Returns a name for this kind of GPU, going by the smallest of several. Journals hold these names."""
    smallest = min(gpus, key=lambda gpu: gpu.total or 0, default=None)
    return smallest.kind if smallest else "CPU"


class GpuStatus(Struct, frozen=True):
    """One GPU, now."""

    state: GpuState = "ready"
    exclusive: bool = False  # its compute mode allows one process
    exclusive_holder: str | None = None  # the other user's process that holds a GPU in exclusive mode
    used: int | None = None
    others: int = 0  # the part of `used` that is not this sweep's
    holders: tuple[str, ...] = ()  # descriptions of the other users' processes
    caller: int = 0  # the part of `others` that the sweep's own process holds, as a notebook may


class ProcessSpec(Struct, frozen=True):
    """All that is fixed when a process starts."""

    command: list[str] | None  # None for a Python worker
    cwd: str
    env: dict[str, str]  # added to the node's own environment
    gpus: list[str]
    python: str | None = None  # the worker's interpreter, or None for the node's own
    unset: tuple[str, ...] = ()  # variables to remove from the node's environment


class PreloadSpec(Struct, frozen=True):
    """How an entry's workers may be started ahead of time."""

    entry: str
    leading: tuple[str, ...]  # what the entry imports before it does anything else
    # Modules to import after the leading ones. None means those that the entry was seen to use.
    modules: tuple[str, ...] | None
    start: StartMethod


class PythonEntry(Struct, frozen=True):
    """What a Python worker runs."""

    target: str
    function: str
    args: list[str]
    workdir: str
    import_path: list[str]  # the caller's sys.path, for a pickled function


class HookSettings(Struct, frozen=True):
    """For isorun's code inside a training, be that an entry or a Python that a command starts."""

    seed: int | None
    probe_steps: int | None


class RunPaths(Struct, frozen=True):
    """Absolute paths of an attempt's files."""

    run_dir: str
    log: str
    metrics: str
    params: str
    ending: str  # where the node keeps `AttemptEnded` until the journal has it
    wandb_config: str | None  # the file for the params, in W&B's format
    trainer_stop: str | None  # a Trainer makes this file, and stops once the node has written to it
    config_file: str | None


class Limits(Struct, frozen=True):
    timeout: float | None = None
    stall_timeout: float | None = None
    grace: float = 0
    exit_timeout: float = 0
    release_timeout: float = 0
    host_memory: int | None = None


class StartAttempt(Struct, frozen=True, tag=True):
    run_id: str
    attempt: int
    problem: str | None  # if set, the attempt fails with this message instead of starting
    params_json: str
    wandb_config_json: str
    config_text: str
    param_names: list[str]
    objective: Objective | None
    sends_reports: bool  # whether to send each value of the objective to the sweep
    workdir: str
    launch: ProcessSpec
    entry: PythonEntry | None
    hooks: HookSettings
    files: RunPaths
    limits: Limits
    ranks: int | None
    patterns: dict[str, str]
    preload_spec: PreloadSpec | None
    watch: FileSettings | None = None
    known_code: KnownCode = KnownCode()
    # The metrics files of all the run's attempts, this one's last. A probe has none.
    curve_files: list[MetricsFile] = []
    displaces: list[str] = []  # other runs' files to move out of the way, on a node with its own copy of the project


class StopAttempt(Struct, frozen=True, tag=True):
    run_id: str
    at_once: bool = False


class StopEarly(Struct, frozen=True, tag=True):
    run_id: str
    ask_trainer: bool  # ask the run's Trainer to stop, if it has one, rather than send a signal


class UpcomingRun(Struct, frozen=True):
    launch: ProcessSpec
    preload_spec: PreloadSpec


class ExpectRuns(Struct, frozen=True, tag=True):
    """The runs that will probably start next, in place of those named before."""

    upcoming: list[UpcomingRun]


class LeaseGpus(Struct, frozen=True, tag=True):
    """The GPUs to hold against other sweeps, in place of those named before."""

    serial: int
    gpus: list[str]


class Heartbeat(Struct, frozen=True, tag=True):
    """A remote node sends these and the sweep returns them. Without one back in time, the node ends its runs."""

    sent: float  # on the node's own clock, so that a delayed heartbeat gives the node no extra time


ToNode = StartAttempt | StopAttempt | StopEarly | ExpectRuns | LeaseGpus | Heartbeat


class JobGranted(Struct, frozen=True, tag=True):
    """Slurm has started something on a node. It may yet turn out that isorun cannot run there."""

    node: str
    job: str


class NodeReady(Struct, frozen=True, tag=True):
    node: str
    gpus: list[Gpu]
    statuses: dict[str, GpuStatus]
    host_total: int
    cores: int
    driver_fault: str | None
    why_no_gpu: str
    warnings: list[str]
    seconds_left: float | None = None  # until the node's own Slurm job ends
    python: str = ""  # the node's interpreter and its torch version
    sharers: int = 1  # how many nodes may be sharing its machine's cores


class GpuStatuses(Struct, frozen=True, tag=True):
    by_uuid: dict[str, GpuStatus]
    lease_serial: int  # of the last `LeaseGpus` that the node has seen
    leased: list[str]


class NodeWarning(Struct, frozen=True, tag=True):
    text: str


class Progress(Struct, frozen=True, tag=True):
    run_id: str
    metrics: dict[str, Any]  # a few of the latest values
    memory: MemorySample
    warnings: list[AttemptWarning] = []
    points: int = 0  # how many points it has logged so far
    seconds: float = 0  # since the user's code began
    trend: list[float] = []  # a sample of the objective's values, for the small curve in `status`


class ObjectiveReported(Struct, frozen=True, tag=True):
    """More of a run's curve. Unlike `Progress` it is never dropped, and it comes before the attempt's ending."""

    run_id: str
    values: list[tuple[int, float | str]]  # (report number, value) pairs, with NaN and infinity as text
    starts_anew: bool  # the values replace all earlier ones, as when a resumed attempt has gone back
    inherited: int  # how many of the curve's reports earlier attempts have made


class MemoryContext(Struct, frozen=True):
    """The memory around an attempt as it ended, in bytes."""

    gpu_total: int | None = None
    gpu_others: int | None = None
    gpu_others_at_start: int | None = None
    holders: tuple[str, ...] = ()
    host_total: int | None = None
    shm_total: int | None = None
    neighbours: int = 0  # the most other attempts that ran on its node at the same time
    gpu_neighbours: int = 0  # the most other attempts that shared its GPUs


class FullDisk(Struct, frozen=True):
    volume: str  # the disk's mount point
    free: int
    is_certain: bool
    words: str = ""  # the run's own error message


class ResourcesFreed(Struct, frozen=True, tag=True):
    """An attempt that seems to have gone well has left its GPUs. Its `AttemptEnded` takes a little longer."""

    run_id: str
    is_certain: bool = False  # the attempt has surely ended, and only its files are still on their way


class AttemptEnded(Struct, frozen=True, tag=True, kw_only=True):
    """The evidence about an attempt whose processes are gone. A policy turns it into a status."""

    run_id: str
    seconds: float | None = None  # until the worker ended, on the node's monotonic clock
    exit_code: int | None = None  # minus the signal's number, if one killed it
    limits: Limits = Limits()
    must_return: bool = False  # True for a function entry, whose exit code 0 proves nothing if it never returned
    hardware: str = "CPU"
    may_expand: bool = False  # the user's allocator settings allow isorun to turn on expandable segments
    stop_reason: StopReason | None = None
    trainer_has_stopped: bool = False  # its Trainer stopped early, as it was asked to
    finish: Finish | None = None  # how the worker said that the code ended
    exceptions: list[str] = []  # "Type: message", from the one raised last back to its first cause
    tracebacks: list[str] = []  # the stack frames of each exception
    workdir: str = ""
    stack_summary: str = ""  # where its processes were when a time limit ended it
    start_error: str | None = None
    log_tail: str = ""
    kernel_oom_kill: bool = False
    full_disk: FullDisk | None = None
    log_is_read: bool = True  # the metric patterns have read the log to its end
    file_use: FileUse = FileUse()
    probe_saw: list[str] = []  # the kinds of step that a batch probe has taken
    gpu_lost: bool = False
    suspect_gpus: list[str] = []  # GPUs to blame if the error is the hardware's. Empty if it could be any
    gpu_fullness: float | None = None  # the share of GPU memory in use near the end, from 0 to 1
    released: bool | None = None
    usage: PeakMemory = PeakMemory()
    memory_context: MemoryContext = MemoryContext()
    metrics: MetricSummary = field(default_factory=MetricSummary)
    curve: CurveSummary | None = None
    warnings: list[AttemptWarning] = []

    @property
    def ran_to_end(self) -> bool:
        return self.exit_code == 0 and not self.stop_reason and not self.trainer_has_stopped

    @classmethod
    def never_started(cls, run_id: str) -> "AttemptEnded":
        """Returns the ending of an attempt that could not start, through no fault of the run."""
        return cls(run_id=run_id, seconds=0, stop_reason="stop")


class NodeSignalled(Struct, frozen=True, tag=True):
    """The node got a signal of its own, so the runs probably did too."""

    number: int


class NodeFault(Struct, frozen=True, tag=True):
    """The node cannot do its work."""

    error: str


class NodeGone(Struct, frozen=True, tag=True):
    """Nothing runs on the node any more, and no more will be heard from it."""


FromNode = (
    JobGranted
    | NodeReady
    | Heartbeat
    | GpuStatuses
    | NodeWarning
    | Progress
    | ObjectiveReported
    | ResourcesFreed
    | AttemptEnded
    | NodeSignalled
    | NodeFault
    | NodeGone
)
