"""The events that the scheduler handles. A `node` field is the number that the backend gave that node."""

from msgspec import Struct

from isorun.model.call import Call
from isorun.model.entries import Entry
from isorun.model.errors import SweepError
from isorun.model.messages import AttemptEnded, FromNode, NodeReady, SendFolders, StartAttempt
from isorun.model.notices import EditIgnored, Message, WaitReason
from isorun.model.outcome import Checkpoint, CodeInfo, MemoryProfile
from isorun.model.params import Params
from isorun.model.plan import Run, Search, Sweep
from isorun.scheduler.actions import AttemptPlan
from isorun.study.outdated import OutdatedRun


class Tick(Struct, frozen=True):
    """Tells the scheduler to check the time limit and start the runs that fit.

    The driver sends one after each batch of other events.
    """

    backend_waits: list[WaitReason] = []


class StartOver(Struct, frozen=True):
    """The user has passed `--fresh`."""

    aside: str  # where the old output goes, relative to the output folder
    folders: frozenset[str]  # the names of the files and folders in the output folder


class RunsProposed(Struct, frozen=True):
    """A sweep file has been loaded, and replaces any earlier version of it."""

    sweep: Sweep
    only: tuple[str, ...] = ()
    retry_failed: bool = False
    start_over: StartOver | None = None
    calls: tuple[Call, ...] = ()  # `isorun run` calls, whose runs are wanted even if they were cancelled before


class EntriesRecovered(Struct, frozen=True):
    """Entries that a journal from an older isorun lacks, rebuilt from the files in the output folder."""

    entries: list[Entry]


class RunsOutdated(Struct, frozen=True):
    """Lists runs whose metrics must be reread, as after an edit of the objective or the metric patterns.

    It comes before the sweep file's runs are queued, since these results decide which runs the sweep still needs.
    """

    runs: list[OutdatedRun]


class RunReread(Struct, frozen=True):
    """The answer to `RereadRuns` for one run: the journal entries made by rereading its metrics."""

    run_id: str
    attempts: int  # how many attempts the run had when the reading was asked for
    entries: list[Entry]


class SettingSampled(Struct, frozen=True):
    """A search has chosen the params to try next."""

    search: Search
    setting: Params | None  # None if the search space is used up
    profile: MemoryProfile = MemoryProfile()  # the memory need, estimated from the search's other runs


class NodesPromised(Struct, frozen=True):
    """The backend will ask for nodes only once runs are waiting, and each will have `gpus_each` GPUs."""

    gpus_each: int


class NodeJoined(Struct, frozen=True):
    """A node is ready for runs."""

    node: int
    ready: NodeReady
    job: str | None = None  # the Slurm job's id, or SSH or RAY. None for the local node
    held_by_caller: dict[str, int] = {}  # bytes by GPU, held by the notebook that runs the sweep


class NodeReported(Struct, frozen=True):
    """A node has sent a message."""

    node: int
    message: FromNode


class NodeLeaving(Struct, frozen=True):
    """A node takes no more runs, and those that it has must stop."""

    node: int
    reason: str
    at_once: bool = False
    # The node's process got SIGKILL. Slurm can kill all that srun has started when one process runs out of RAM.
    was_killed: bool = False


class NodeLost(Struct, frozen=True):
    """Nothing runs on a node any more, and it will report nothing more."""

    node: int


class AttemptPrepared(Struct, frozen=True):
    """The answer to `PrepareAttempt`: the order that starts an attempt, and facts for the journal.

    Its paths are relative to the output folder.
    """

    plan: AttemptPlan
    order: StartAttempt
    at: float  # the start time, in Unix seconds
    log: str
    metrics: str
    code: CodeInfo
    code_file: str | None
    patterns_hash: str
    checkpoint: Checkpoint | None = None
    config_file: str | None = None
    code_files: dict[str, str] = {}  # path → hash


class TransferPrepared(Struct, frozen=True):
    """The answer to `PrepareTransfer`: the order that copies a waiting run's folders to a node."""

    node: int
    order: SendFolders


class EndingRead(Struct, frozen=True):
    """How an attempt ended, as read from the disk.

    It answers `ReadEnding`, or describes an attempt whose end an earlier isorun process never recorded.
    """

    ended: AttemptEnded
    # Set only for an attempt of an earlier isorun process, if its run is still in the sweep file.
    run: Run | None = None


class RunMeasured(Struct, frozen=True):
    """The answer to `MeasureRun`: the size of a run's files and the free space on their disk, in bytes."""

    experiment: str
    size: int
    volume: str
    free: int


class CancelCall(Struct, frozen=True):
    """Runs are cancelled, by `isorun stop RUN` or by Ctrl-C on an `isorun run`."""

    call: Call


class DeletionAsked(Struct, frozen=True):
    """`isorun clean` asks the running sweep which files it can delete.

    The sweep approves a run's files by recording `FilesDeleted` in the journal.
    """

    paths: dict[str, list[str]]  # the paths to delete, by run id


class StopSweep(Struct, frozen=True):
    """The user has run `isorun stop`."""

    drain: bool = False  # let the running runs finish


class SignalReceived(Struct, frozen=True):
    number: int
    by_node: bool = False


class Failed(Struct, frozen=True):
    """An error has occurred that ends the sweep."""

    error: SweepError


Event = (
    Tick
    | RunsProposed
    | EntriesRecovered
    | RunsOutdated
    | RunReread
    | SettingSampled
    | NodesPromised
    | NodeJoined
    | NodeReported
    | NodeLeaving
    | NodeLost
    | AttemptPrepared
    | TransferPrepared
    | EndingRead
    | RunMeasured
    | CancelCall
    | DeletionAsked
    | StopSweep
    | SignalReceived
    | Failed
    # The scheduler passes these two notices on unchanged, so that they are shown in order with its own notices.
    | Message
    | EditIgnored
)
