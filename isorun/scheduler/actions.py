"""All that the scheduler can ask for. Journal entries are synced first; only then are orders sent and notices shown."""

from collections.abc import Iterator

from msgspec import Struct

from isorun.model.entries import AttemptStarted, Entry
from isorun.model.messages import Gpu, ToNode
from isorun.model.metrics import MetricsFile
from isorun.model.notices import Notice
from isorun.model.outcome import MemorySettings
from isorun.model.plan import Objective, Params, Run
from isorun.model.timeline import MemorySample
from isorun.study.outdated import OutdatedRun

PROBE_FOLDER = ".isorun-probes"  # this folder gets deleted, so its name is one that no user would choose


class FilePlan(Struct, frozen=True):
    """What the journal knows about the files that an attempt will meet."""

    used_before: list[str] = []  # the code files that the run's earlier attempts used
    earlier_attempts: list[str] = []  # each as `attempt_name` gives it
    ancestors: list[str] = []  # the attempts of its parent, its parent's parent, and so on
    follows_discarded: bool = False
    inherited: list[str] = []  # other runs' files that this run would start from, if they were left in place


class AttemptPlan(Struct, frozen=True):
    """What sets one attempt or probe of a run apart."""

    run: Run
    run_dir: str
    number: int  # the attempt's number, or a later one if this one's log exists
    gpus: list[Gpu]
    settings: MemorySettings
    changes: Params
    threads: int | None  # OMP_NUM_THREADS for each process, if several share the node's cores
    objective: Objective | None
    probe_steps: int | None = None
    skipped_checkpoints: list[tuple[str, int]] = []
    files: FilePlan = FilePlan()


class PrepareAttempt(Struct, frozen=True):
    """Asks the driver to read from the disk what an attempt needs to start."""

    plan: AttemptPlan


class ReadEnding(Struct, frozen=True):
    """Asks the driver to find out how an attempt ended, when its node never reported that."""

    start: AttemptStarted
    metrics: list[MetricsFile]  # of all the run's attempts


class RereadRuns(Struct, frozen=True):
    """Asks the driver to read runs' logs or metrics files again, for other patterns or another objective."""

    runs: list[OutdatedRun]


class MoveOutputAside(Struct, frozen=True):
    """Asks the driver to move the folders of the runs that `--fresh` has reset."""


class RemoveProbeFiles(Struct, frozen=True):
    run_dir: str


class TidyAttemptFiles(Struct, frozen=True):
    """Asks the driver to save an attempt's memory timeline, and delete the node's copy of its ending."""

    start: AttemptStarted
    timeline: list[MemorySample]


class MeasureRun(Struct, frozen=True):
    """Find out how much room a finished run's files take, and how much is left."""

    experiment: str  # the experiment's identity hash
    dir: str
    log: str


class Send(Struct, frozen=True):
    node: int
    order: ToNode


class WarmUp(Struct, frozen=True):
    """Tell a node which attempts will probably start next."""

    node: int
    plans: list[AttemptPlan]


Action = (
    Entry
    | Notice
    | PrepareAttempt
    | ReadEnding
    | RereadRuns
    | MoveOutputAside
    | RemoveProbeFiles
    | TidyAttemptFiles
    | MeasureRun
    | Send
    | WarmUp
)
Actions = Iterator[Action]
