"""All that a sweep and a node say to each other. It is plain data, so any byte stream can carry it."""

from typing import Any, Literal

from msgspec import Struct, field

from isorun.model.file_use import FileSettings, FileUse, KnownCode
from isorun.model.gpus import Gpu, GpuStatus
from isorun.model.metrics import CurveSummary, MetricsFile, MetricSummary
from isorun.model.outcome import AttemptWarning, PeakMemory
from isorun.model.plan import Objective, StartMethod
from isorun.model.timeline import MemorySample

SSH, RAY = "ssh", "ray"  # the value of a node's or attempt's `job` on these backends, where a Slurm node has its job id
MAX_STANDBYS = 8  # the most warm workers that a node keeps ready

StopReason = Literal[
    "stop", "timeout", "stall_timeout", "exit_timeout", "host_memory", "lost_keeper", "probed", "early_stop"
]
Finish = Literal["returned", "exited", "raised", "terminated"]


class ProcessSpec(Struct, frozen=True):
    """The command, folder, environment and GPUs with which to start a process."""

    command: list[str] | None  # None for a Python worker
    cwd: str
    env: dict[str, str]  # added to the node's own environment
    gpus: list[str]
    python: str | None = None  # the worker's interpreter, or None for the node's own
    unset: tuple[str, ...] = ()  # variables to remove from the node's environment


class PreloadSpec(Struct, frozen=True):
    """How to start a worker for an `entry` before its run is due, and which modules it imports meanwhile."""

    entry: str
    leading: tuple[str, ...]  # what the entry imports before it does anything else
    # Modules to import after those in `leading`. None means the modules that the entry was seen to use.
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
    """Settings for the hooks that isorun installs in a training, for both `entry` and `command`."""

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
    # isorun's hook in a Lightning or transformers Trainer creates this file, and stops the training once the node
    # writes to it.
    trainer_stop: str | None
    config_file: str | None


class Limits(Struct, frozen=True):
    """An attempt's time limits, in seconds, and its cap on host memory, in bytes."""

    timeout: float | None = None
    stall_timeout: float | None = None
    grace: float = 0
    exit_timeout: float = 0
    release_timeout: float = 0
    host_memory: int | None = None


class StartAttempt(Struct, frozen=True, tag=True):
    """Tells a node to start an attempt, and gives it all that it needs for that."""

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
    # Path patterns of other runs' files to move away before the attempt starts, if the node has its own copy of the
    # project.
    displaces: list[str] = []


class SendFolders(Struct, frozen=True, tag=True):
    """Asks that an attempt's folders be copied to a node without a shared disk. It does not start the attempt."""

    attempt: StartAttempt


class StopAttempt(Struct, frozen=True, tag=True):
    """Tells a node to stop an attempt with SIGTERM, then SIGKILL after its `grace` period.

    With `at_once`, the attempt gets only SIGKILL.
    """

    run_id: str
    at_once: bool = False


class StopEarly(Struct, frozen=True, tag=True):
    """Tells a node to stop an attempt, because an early-stopping rule has decided so."""

    run_id: str
    ask_trainer: bool  # ask the run's Trainer to stop, if it has one, rather than send a signal


class UpcomingRun(Struct, frozen=True):
    """A run that will probably start soon, for which a worker can import libraries now."""

    launch: ProcessSpec
    preload_spec: PreloadSpec


class ExpectRuns(Struct, frozen=True, tag=True):
    """Tells a node which runs will probably start next, so that it can prepare warm workers.

    It replaces the previous `ExpectRuns`.
    """

    upcoming: list[UpcomingRun]


class LeaseGpus(Struct, frozen=True, tag=True):
    """Tells a node which GPUs to lock, so that other sweeps stay off them. It unlocks all the others."""

    serial: int
    gpus: list[str]


class Heartbeat(Struct, frozen=True, tag=True):
    """A remote node sends these, and the sweep echoes them. If no echo comes in time, the node ends its runs."""

    sent: float  # on the node's own clock, so that a delayed heartbeat gives the node no extra time


ToNode = StartAttempt | SendFolders | StopAttempt | StopEarly | ExpectRuns | LeaseGpus | Heartbeat


class JobGranted(Struct, frozen=True, tag=True):
    """Slurm has started a job on a node. isorun may still fail to start there."""

    node: str
    job: str


class NodeReady(Struct, frozen=True, tag=True):
    """A node's first message, which describes its machine and its GPUs."""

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
    sharers: int = 1  # how many isorun nodes could be running on this machine at once, and so share its cores
    has_own_disk: bool = False  # the node cannot see the output folder, so runs' files are copied to the node and back


class FoldersSent(Struct, frozen=True, tag=True):
    """The answer to `SendFolders`."""

    run_id: str


class GpuStatuses(Struct, frozen=True, tag=True):
    """The state of each of a node's GPUs, and which of them it has leased."""

    by_uuid: dict[str, GpuStatus]
    lease_serial: int  # the `serial` of the last `LeaseGpus` order that the node has seen
    leased: list[str]


class NodeWarning(Struct, frozen=True, tag=True):
    text: str


class Progress(Struct, frozen=True, tag=True):
    """A running attempt's latest metrics and memory use. A node sends one about every second."""

    run_id: str
    metrics: dict[str, Any]  # a few of the latest values
    memory: MemorySample
    warnings: list[AttemptWarning] = []
    points: int = 0  # how many points it has logged so far
    seconds: float = 0  # the seconds since the user's code began
    trend: list[float] = []  # a sample of the objective's values, for the small curve in `status`


class ObjectiveReported(Struct, frozen=True, tag=True):
    """New values of a running attempt's objective.

    Unlike `Progress`, this message is never dropped, and it always arrives before `AttemptEnded`.
    """

    run_id: str
    values: list[tuple[int, float | str]]  # (report number, value) pairs, with NaN and infinity as text
    starts_anew: bool  # the values replace all those sent before, as when an attempt resumes from an earlier step
    inherited: int  # how many of the curve's values come from the run's earlier attempts


class MemoryContext(Struct, frozen=True):
    """The machine's memory, and who else was using it, when an attempt ended. Sizes are in bytes."""

    gpu_total: int | None = None
    gpu_others: int | None = None
    gpu_others_at_start: int | None = None
    holders: tuple[str, ...] = ()
    host_total: int | None = None
    shm_total: int | None = None
    neighbours: int = 0  # the most other attempts that ran on its node at the same time
    gpu_neighbours: int = 0  # the most other attempts that shared its GPUs


class FullDisk(Struct, frozen=True):
    """A disk that has, or may have, ended an attempt by running out of space."""

    volume: str  # the disk's mount point
    free: int
    is_certain: bool
    words: str = ""  # the run's own error message


class ResourcesFreed(Struct, frozen=True, tag=True):
    """An attempt that seems to have succeeded has freed its GPUs, so that the next run can start.

    Its `AttemptEnded` follows a little later.
    """

    run_id: str
    # The attempt has surely ended, and the sweep is only waiting for its files from a remote node.
    is_certain: bool = False


class AttemptEnded(Struct, frozen=True, tag=True, kw_only=True):
    """The evidence about an attempt whose processes are gone. A policy turns it into a status."""

    run_id: str
    seconds: float | None = None  # the seconds from the attempt's start until its worker ended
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
    stack_summary: str = ""  # where in the code its processes were when a time limit ended it, from their stack dumps
    start_error: str | None = None
    log_tail: str = ""
    kernel_oom_kill: bool = False
    full_disk: FullDisk | None = None
    log_is_read: bool = True  # the metric patterns have read the log to its end
    file_use: FileUse = FileUse()
    probe_saw: list[str] = []  # the kinds of step that a probe has taken: "optimizer", or "log" for `isorun.log`
    gpu_lost: bool = False
    # The GPUs to blame if this turns out to be a hardware error. Empty if none of its GPUs stands out.
    suspect_gpus: list[str] = []
    gpu_fullness: float | None = None  # the share of GPU memory in use near the end, from 0 to 1
    released: bool | None = None
    usage: PeakMemory = PeakMemory()
    memory_context: MemoryContext = MemoryContext()
    metrics: MetricSummary = field(default_factory=MetricSummary)
    curve: CurveSummary | None = None
    warnings: list[AttemptWarning] = []

    @property
    def ran_to_end(self) -> bool:
        """Returns whether the attempt exited with code 0, without isorun having stopped it."""
        return self.exit_code == 0 and not self.stop_reason and not self.trainer_has_stopped

    @classmethod
    def never_started(cls, run_id: str) -> "AttemptEnded":
        """Returns the ending of an attempt that could not start, through no fault of the run."""
        return cls(run_id=run_id, seconds=0, stop_reason="stop")


class NodeSignalled(Struct, frozen=True, tag=True):
    """The node's process received a stop signal, so its runs probably received it too."""

    number: int


class NodeFault(Struct, frozen=True, tag=True):
    """The node cannot do its work."""

    error: str


class NodeGone(Struct, frozen=True, tag=True):
    """Nothing runs on the node any more, and no more will be heard from it."""


FromNode = (
    JobGranted
    | NodeReady
    | FoldersSent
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
