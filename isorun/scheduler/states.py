"""The states of a run, and the transitions between them. Each state has only the fields that are valid in it."""

import math
from types import NoneType

from msgspec import Struct

from isorun.model.gpus import Gpu
from isorun.model.messages import MemoryContext, Progress
from isorun.model.outcome import Status
from isorun.model.plan import Objective, Run
from isorun.policy.memory.batch_probing import BatchProbing, SearchKey
from isorun.policy.memory.growth import GrowthMonitor
from isorun.policy.placement.fitting import ResourceRequest
from isorun.policy.placement.run_queue import Turn
from isorun.scheduler.actions import AttemptPlan
from isorun.study.early_stop import ReportFollower


class Assignment(Struct):
    """The node and GPUs of one attempt or probe, and its latest progress."""

    run: Run  # the run as it was when it got its GPUs; the file may have been edited since
    node: int
    gpus: list[Gpu]
    request: ResourceRequest
    since: float
    growth: GrowthMonitor
    objective: Objective | None
    reports: ReportFollower | None = None  # applies early stopping, once the node has sent the run's curve
    progress: Progress | None = None
    has_started_well: bool = False  # it has run long enough that a failure would not count as immediate

    @property
    def booked(self) -> float:
        """Returns the bytes reserved for the attempt on each of its GPUs, or what it uses if that is more.

        It is infinite for an attempt that does not share its GPUs.
        """
        held = self.progress.memory.gpu if self.progress else None
        return max(self.request.booking or math.inf, held or 0)


class Queued(Struct, frozen=True, gc=False):
    """The run waits in the queue for room on a node."""

    turn: Turn
    request: ResourceRequest
    search: BatchProbing | None = None  # its batch size search, if it waits between two probes
    waits_for_empty_gpu_until: float = -math.inf  # set after an OOM beside another user's process


class BackingOff(Struct, frozen=True):
    """The run has failed, and waits before its retry joins the queue."""

    until: float


class AwaitingBatchSize(Struct, frozen=True):
    """The run waits while another run with the same memory needs searches for the batch size."""

    key: SearchKey


class HeldBack(Struct, frozen=True):
    """The run is held back, since too many runs of its experiment have failed right after starting."""


class AwaitingParents(Struct, frozen=True):
    """A stage's run that cannot start yet because of its parent, the run that it comes `after`.

    Either the parent could still drop out of the `top`, or `isorun clean` has deleted an earlier stage's files that
    this run needs.
    """


class Starting(Struct, frozen=True):
    """The run has its GPUs, and the driver is reading its files. Neither the journal nor the node knows yet."""

    assignment: Assignment
    plan: AttemptPlan
    search: BatchProbing | None


class Probing(Struct, frozen=True):
    """A few steps of the run are running, to see whether a batch size fits."""

    assignment: Assignment
    plan: AttemptPlan
    search: BatchProbing


class Running(Struct, frozen=True):
    """An attempt of the run is on a node."""

    assignment: Assignment


class Finishing(Struct, frozen=True):
    """The run's processes are gone and its GPUs are free, but its node has yet to report the ending."""

    assignment: Assignment


class Lost(Struct, frozen=True):
    """The run's node will never say how the attempt ended, so the driver reads that from the disk."""

    assignment: Assignment
    node_problem: str | None
    node_was_killed: bool
    memory_context: MemoryContext


class Done(Struct, frozen=True, gc=False):
    """The run has ended. It can still run again if the sweep is restarted."""

    status: Status


MaySearch = Queued | Starting | Probing
OnNode = Starting | Probing | Running | Finishing
RunState = Queued | BackingOff | AwaitingBatchSize | HeldBack | AwaitingParents | OnNode | Lost | Done

# NoneType is a run that the scheduler does not have: not yet proposed, or dropped by an edit of the file.
TRANSITIONS: dict[type, set[type]] = {
    NoneType: {Queued, BackingOff, HeldBack, AwaitingParents, Done},
    Queued: {Queued, Starting, AwaitingBatchSize, HeldBack, Done, NoneType},
    BackingOff: {Queued, Done, NoneType},
    AwaitingBatchSize: {Queued, HeldBack, Done, NoneType},
    HeldBack: {Queued, Done, NoneType},
    AwaitingParents: {Done, NoneType},
    Starting: {Running, Probing, Queued, HeldBack, Done, NoneType},
    Probing: {Queued, Done, NoneType},
    Running: {Finishing, Lost, Queued, BackingOff, Done, NoneType},
    Finishing: {Lost, Queued, BackingOff, Done, NoneType},
    Lost: {Queued, BackingOff, Done, NoneType},
    Done: {Queued, Done, NoneType},
}
