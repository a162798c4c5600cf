"""The actions that the scheduler returns for the driver to carry out.

The driver first syncs the journal entries to disk, and only then sends orders to nodes and shows notices to the user.
"""

from collections.abc import Iterator

from msgspec import Struct

from isorun.model.entries import AttemptStarted, Entry
from isorun.model.gpus import Gpu
from isorun.model.messages import ToNode
from isorun.model.metrics import MetricsFile
from isorun.model.notices import Notice
from isorun.model.outcome import MemorySettings
from isorun.model.params import Params
from isorun.model.plan import Objective, Run
from isorun.model.timeline import MemorySample
from isorun.study.outdated import OutdatedRun

PROBE_FOLDER = ".isorun-probes"  # this folder gets deleted, so its name is one that no user would choose


class FilePlan(Struct, frozen=True):
    """What a new attempt needs to know about the files of earlier attempts and of other runs."""

    used_before: list[str] = []  # the code files that the run's earlier attempts used
    earlier_attempts: list[str] = []  # the names of the run's earlier attempts, as `attempt_name` gives them
    ancestors: list[str] = []  # the names of the attempts of the run's parent, its parent's parent, and so on
    follows_discarded: bool = False
    # Patterns of files that other runs left and this run would load; they are moved away before it starts.
    inherited: list[str] = []


class AttemptPlan(Struct, frozen=True):
    """How to start one attempt or probe of a run: its folder, GPUs, memory settings and changed params."""

    run: Run
    run_dir: str
    number: int  # the attempt's number; the driver raises it if a log with this number already exists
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


class PrepareTransfer(Struct, frozen=True):
    """Asks the driver for the order that copies a waiting run's folders to a node. The plan has no GPUs yet."""

    node: int
    plan: AttemptPlan


class ReadEnding(Struct, frozen=True):
    """Asks the driver to find out how an attempt ended, when its node never reported that."""

    start: AttemptStarted
    metrics: list[MetricsFile]  # the metrics files of all the run's attempts


class RereadRuns(Struct, frozen=True):
    """Asks the driver to read runs' metrics again, after an edit of the objective or the metric patterns."""

    runs: list[OutdatedRun]


class MoveOutputAside(Struct, frozen=True):
    """Asks the driver to move the folders of the runs that `--fresh` has reset into `aside/`."""


class RemoveProbeFiles(Struct, frozen=True):
    """Asks the driver to delete a batch probe's scratch folder."""

    run_dir: str


class TidyAttemptFiles(Struct, frozen=True):
    """Asks the driver to save an attempt's memory timeline, and to delete its ending file.

    The node saved that file to say how the attempt ended, which the journal now records.
    """

    start: AttemptStarted
    timeline: list[MemorySample]


class MeasureRun(Struct, frozen=True):
    """Asks the driver to measure a finished run's folder and log, and the free space on their disk."""

    experiment: str  # the experiment's identity hash
    dir: str
    log: str


class Send(Struct, frozen=True):
    """Asks the driver to send an order to a node."""

    node: int
    order: ToNode


class WarmUp(Struct, frozen=True):
    """Tells a node which attempts will probably start next, so that it can import their libraries early."""

    node: int
    plans: list[AttemptPlan]


Action = (
    Entry
    | Notice
    | PrepareAttempt
    | PrepareTransfer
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
