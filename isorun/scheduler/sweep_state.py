"""All that the scheduler knows. Backends and the live view read it; only the scheduler changes it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from isorun.model.errors import SweepError
from isorun.model.history import SweepHistory
from isorun.model.metrics import Curve
from isorun.model.notices import WaitReason
from isorun.model.plan import Experiment, Run, Sweep
from isorun.policy.batch_probing import BatchProbing
from isorun.policy.circuit_breaker import CircuitBreaker
from isorun.policy.deadline import Deadline
from isorun.policy.feasibility import Requests
from isorun.policy.placement import ResourceRequest
from isorun.policy.run_queue import Turn
from isorun.scheduler.events import RunsProposed
from isorun.scheduler.memory import MemoryProfiles
from isorun.scheduler.nodes import NodePool, NodeState
from isorun.scheduler.run_table import RunTable
from isorun.scheduler.search_progress import SearchProgress, SearchTable
from isorun.scheduler.stage_progress import StageTable
from isorun.scheduler.standings import Standings
from isorun.scheduler.states import (
    AwaitingBatchSize,
    BackingOff,
    Done,
    Finishing,
    Lost,
    Probing,
    Queued,
    Running,
    Starting,
)


class Shutdown:
    """Why and since when a sweep is ending before its work is done."""

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.signal: int | None = None
        self.error: SweepError | None = None
        self.was_asked = False  # by a time limit, `isorun stop` or SIGUSR1
        self.stopping_since = math.inf
        self.has_killed = False

    @property
    def has_begun(self) -> bool:
        """No more runs will start."""
        return self.was_asked or self.stopping_since < math.inf


class DiskUse:
    """What runs have shown about the room on the disks. Experiments are known by their identity."""

    def __init__(self) -> None:
        self.sizes: dict[str, list[int]] = defaultdict(list)  # of an experiment's finished runs
        self.next_measurement = -math.inf
        self.has_warned = False
        self.first_space_error: dict[str, str] = {}  # an experiment → its first run to fail for space on a roomy disk


class SweepState:
    def __init__(self, sweep: Sweep, history: SweepHistory, deadline: Deadline) -> None:
        self.sweep, self.history = sweep, history
        self.now = -math.inf
        self.nodes = NodePool(sweep)
        self.runs = RunTable(self.nodes.by_id)
        self.profiles = MemoryProfiles(history)
        self.shutdown = Shutdown(deadline)
        self.disk = DiskUse()
        self.proposal = RunsProposed([], [])
        self.standings = Standings(history, [], None)
        self.searches = SearchTable(self.proposal, history, self.standings)
        self.stages = StageTable(self.proposal, history, self.standings, self.searches)
        self.positions: dict[str, int] = {}  # in `proposal.runs`
        self.requests: Requests = {}  # before any OOM has narrowed them
        self.breakers: dict[str, CircuitBreaker] = defaultdict(CircuitBreaker)
        self.first_with_digest: dict[tuple[str, str], str] = {}  # an experiment and logged values → a run's id
        self.wait_reasons: list[WaitReason] = []
        self.announced_waits: set[str] = set()  # the kinds of routine ones, which are announced only once
        self.objective_checked: set[Experiment] = set()
        self.worked_on: set[str] = set()
        self.busy_seconds = 0.0
        self.ooms_that_killed_nodes = 0

    def proposed(self, id: str) -> Run | None:
        """With its latest settings. None if it has left the file."""
        return self.proposal.runs[self.positions[id]] if id in self.positions else None

    def add_run(self, run: Run, *, is_selected: bool = True) -> None:
        """One that a search or a stage has just made."""
        self.proposal.listed.append(run)
        self.standings.add(run)
        self.stages.add(run)
        if not is_selected:
            return
        self.positions[run.id] = len(self.proposal.runs)
        self.proposal.runs.append(run)
        if run.id not in self.runs.states:  # otherwise an edit of the file has left it running
            self.requeue(run.id)

    def requeue(
        self, id: str, search: BatchProbing | None = None, waits_for_empty_gpu_until: float = -math.inf
    ) -> None:
        """For a run between attempts. It joins the queue, unless it has ended or left the file."""
        if (history := self.history.runs[id]).has_ended:
            self.runs.move(id, Done(history.status))
        elif run := self.proposed(id):
            search = search if search and search.run is run else None  # an edit may have changed what fits
            # The plain request is cheap, and is narrowed when the run's turn comes.
            turn = Turn(history.failures if history.settings else 0, self.positions[id])
            self.runs.move(id, Queued(turn, self.requests[run.experiment], search, waits_for_empty_gpu_until))
        else:
            self.runs.move(id, None)

    @property
    def in_progress(self) -> int:
        return self.runs.count(Starting, Probing, Running, Finishing, Lost)

    @property
    def waiting(self) -> int:
        return self.runs.count(Queued, BackingOff, AwaitingBatchSize)

    @property
    def is_idle(self) -> bool:
        """Nothing runs, and nothing that has been proposed is going to."""
        if self.now >= self.shutdown.deadline.give_up:
            return True  # an attempt that may be alive stays open in the journal, for the next start to make sure
        return not self.in_progress and (self.shutdown.has_begun or not self.waiting)

    @property
    def is_serial(self) -> bool:
        """The user has asked for one run at a time, under which a search is reproducible."""
        jobs = self.sweep.slurm.nodes if self.sweep.slurm and self.nodes.gpus_promised is not None else 1
        return self.sweep.parallel == 1 and max(jobs, len(self.nodes.by_id)) == 1

    @property
    def has_runs_to_start(self) -> bool:
        return bool(self.runs.queue) or any(self.open_searches())

    def open_searches(self) -> Iterator[SearchProgress]:
        """Those that will propose more."""
        for progress in self.searches.unfinished():
            experiment = progress.search.experiment
            if not (self.breakers[experiment.identity_hash].is_tripped or self.stages.holds(experiment)):
                yield progress

    def running_curves(self) -> dict[str, Curve]:
        """Of the open attempts that have reported the objective, and have not diverged."""
        curves = {}
        for id, current in self.runs.of_type(Running, Finishing).items():
            assert isinstance(current, Running | Finishing)
            stop, assignment = self.history.runs[id].attempts[-1].early_stop, current.assignment
            is_sound = assignment.objective == self.proposal.objective and not (stop and stop.rule == "diverged")
            if is_sound and assignment.reports.curve.improvements:
                curves[id] = assignment.reports.curve
        return curves

    @property
    def is_stranded(self) -> bool:
        """Runs wait, none is running, and no node could ever start one."""
        return bool(self.runs.queue) and not self.in_progress and not any(map(self.has_use_for, self.nodes.usable))

    def has_use_for(self, node: NodeState) -> bool:
        to_come = [self.requests[progress.search.experiment] for progress in self.open_searches()]
        to_come += self._requests_of(BackingOff)
        return bool(node.runs) or any(map(node.could_run, [*self.runs.queue.requests(), *to_come]))

    def next_in_line(self, request: ResourceRequest) -> Run:
        return self.proposal.runs[self.runs.queue.head(request).position]

    def workload(self) -> Counter[ResourceRequest]:
        """Of every run that is running or has yet to."""
        load = Counter(self.runs.queue.counts())
        load.update(one.assignment.request for node in self.nodes.by_id.values() for one in node.runs.values())
        load.update(one.assignment.request for one in self.runs.of_type(Lost).values())
        load.update([*self._requests_of(AwaitingBatchSize), *self._requests_of(BackingOff)])
        for progress in self.open_searches():
            load[self.requests[progress.search.experiment]] += progress.runs_left
        return load

    def _requests_of(self, kind: type[AwaitingBatchSize | BackingOff]) -> list[ResourceRequest]:
        return [self.requests[self.proposal.runs[self.positions[id]].experiment] for id in self.runs.of_type(kind)]
