"""All that the scheduler knows. Backends and the live view read it; only the scheduler changes it."""

import math
from collections import Counter, defaultdict

from msgspec import structs

from isorun.model.errors import SweepError
from isorun.model.history import SweepHistory
from isorun.model.notices import WaitReason
from isorun.model.plan import Experiment, Objective, Run, Sweep
from isorun.policy.endings.circuit_breaker import CircuitBreaker
from isorun.policy.endings.deadline import Deadline
from isorun.policy.memory.batch_probing import BatchProbing
from isorun.policy.placement.feasibility import Requests
from isorun.policy.placement.fitting import ResourceRequest
from isorun.policy.placement.run_queue import Turn
from isorun.scheduler.memory import MemoryProfiles
from isorun.scheduler.nodes import NodePool, NodeState
from isorun.scheduler.run_table import RunTable
from isorun.scheduler.states import (
    AwaitingBatchSize,
    AwaitingParents,
    BackingOff,
    Done,
    Finishing,
    Lost,
    Probing,
    Queued,
    Running,
    Starting,
)
from isorun.study.agenda import Agenda


class Shutdown:
    """Why and since when a sweep is ending before its work is done."""

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.signal: int | None = None
        self.error: SweepError | None = None
        self.was_asked = False  # a time limit, `isorun stop` or SIGUSR1 asked the sweep to end
        self.stopping_since = math.inf
        self.has_killed = False

    @property
    def has_begun(self) -> bool:
        """Returns whether the sweep has stopped starting runs."""
        return self.was_asked or self.stopping_since < math.inf


class DiskUse:
    """What runs have shown about the room on the disks. Experiments are known by their identity."""

    def __init__(self) -> None:
        self.sizes: dict[str, list[int]] = defaultdict(list)  # folder sizes of each experiment's finished runs
        self.next_measurement = -math.inf
        self.has_warned = False
        # An experiment → its first run to get a "no space" error although the disk seemed to have room.
        self.first_space_error: dict[str, str] = {}


class SweepState:
    def __init__(self, sweep: Sweep, history: SweepHistory, deadline: Deadline) -> None:
        self.sweep = sweep
        self.history = history
        self.now = -math.inf
        self.nodes = NodePool(sweep)
        self.runs = RunTable(self.nodes.by_id)
        self.profiles = MemoryProfiles(history)
        self.shutdown = Shutdown(deadline)
        self.disk = DiskUse()
        self.agenda = Agenda(structs.replace(sweep, runs=[], searches=[], stages=[]), history)
        self.has_agenda = False  # False until the file's runs have been proposed
        self.selected: list[Run] = []  # the agenda's runs that `--only` picks, in the order in which to start them
        self.positions: dict[str, int] = {}  # each run's index in `selected`
        # The ids of the runs whose metrics are being reread, after an edit of the objective or the metric patterns.
        self.rereading: set[str] = set()
        self.cancelled: set[str] = set()  # the ids of the runs cancelled since this isorun process started
        self.requests: Requests = {}  # each experiment's resource request, before it is adjusted for OOMs
        self.breakers: dict[str, CircuitBreaker] = defaultdict(CircuitBreaker)
        # Finds runs with identical results. It maps (experiment, hash of the logged values) to the first run that
        # logged them.
        self.first_with_digest: dict[tuple[str, str], str] = {}
        self.wait_reasons: list[WaitReason] = []
        # The kinds of routine wait reasons already shown; each is shown only once.
        self.announced_waits: set[str] = set()
        self.objective_checked: set[Experiment] = set()
        self.worked_on: set[str] = set()
        self.busy_seconds = 0.0
        self.ooms_that_killed_nodes = 0

    @property
    def objective(self) -> Objective | None:
        """Returns the objective, as last edited."""
        return self.agenda.sweep.objective

    def proposed(self, id: str) -> Run | None:
        """Returns a run as the sweep file now defines it, or None if it is removed or not in `--only`."""
        return self.selected[self.positions[id]] if id in self.positions else None

    def requeue(
        self, id: str, search: BatchProbing | None = None, waits_for_empty_gpu_until: float = -math.inf
    ) -> None:
        """Queues a run for its next attempt.

        It is marked as done instead if it has ended, dropped if it has left the sweep file, or held for its parent.
        """
        if (history := self.history.runs[id]).has_ended:
            self.runs.move(id, Done(history.status))
        elif not (run := self.proposed(id)):
            self.runs.move(id, None)
        elif self.agenda.holds(run) or run.experiment not in self.requests:
            if id in self.runs.states:
                self.runs.move(id, None)
            self.runs.move(id, AwaitingParents())
        else:
            # Drop a batch size search that began before an edit of the sweep file, since the edit may have changed what
            # fits.
            search = search if search and search.run is run else None
            # Queue the run with the experiment's plain request. That is adjusted for past OOMs once the run is first in
            # its queue.
            turn = Turn(history.failures if history.settings else 0, self.positions[id])
            self.runs.move(id, Queued(turn, self.requests[run.experiment], search, waits_for_empty_gpu_until))

    @property
    def in_progress(self) -> int:
        """Returns how many runs have got their GPUs and have not been recorded as ended."""
        return self.runs.count(Starting, Probing, Running, Finishing, Lost)

    @property
    def waiting(self) -> int:
        """Returns how many runs are waiting to start, without those that are held back or wait for a parent."""
        return self.runs.count(Queued, BackingOff, AwaitingBatchSize)

    @property
    def is_idle(self) -> bool:
        """Returns whether no run is in progress, and no waiting run is going to start."""
        if self.now >= self.shutdown.deadline.give_up:
            # Stop waiting for killed attempts; the journal has no end for them, so a restart checks whether they are
            # alive.
            return True
        return not self.in_progress and (self.shutdown.has_begun or not (self.waiting or self.rereading))

    @property
    def is_serial(self) -> bool:
        """Returns whether the user has asked for one run at a time, under which a search is reproducible."""
        jobs = self.sweep.slurm.nodes if self.sweep.slurm and self.nodes.gpus_promised is not None else 1
        return (
            self.sweep.parallel == 1
            and not (self.sweep.ray and self.nodes.gpus_promised is not None)
            and max(jobs, len(self.nodes.by_id)) == 1
        )

    @property
    def has_runs_to_start(self) -> bool:
        return bool(self.runs.queue) or bool(self.runs_to_propose())

    def runs_to_propose(self) -> dict[Experiment, int]:
        """Returns how many more runs each experiment's searches will propose, omitting held-back experiments."""
        return {
            experiment: count
            for experiment, count in self.agenda.open_searches.runs_left.items()
            if experiment in self.requests and not self.breakers[experiment.identity_hash].is_tripped
        }

    @property
    def is_stranded(self) -> bool:
        """Returns whether runs are queued, none is running, and no node has the GPUs for any waiting run."""
        return bool(self.runs.queue) and not self.in_progress and not any(map(self.has_use_for, self.nodes.usable))

    @property
    def runs_in_all(self) -> int:
        """Returns the number of runs in the sweep, counting those that searches have yet to propose."""
        return len(self.agenda.runs) + self.agenda.open_searches.runs_left.total()

    def max_runs_at_once(self, node: NodeState) -> int:
        """Returns the most runs of this sweep that could be on a node at the same time."""
        sweep = self.sweep
        widths = {request.gpus for request in self.requests.values()}
        shares = sweep.per_gpu if any(experiment.gpu_memory for experiment in self.requests) else 1
        on_gpus = len(node.gpus) * shares // min(widths - {0}) if widths - {0} else 0
        room = on_gpus + ((sweep.parallel or 1) if 0 in widths else 0)
        return max(1, min(room, sweep.parallel or room, self.runs_in_all))

    def has_use_for(self, node: NodeState) -> bool:
        """Returns whether a node has runs, or has the GPUs for a run that is waiting or still to be proposed."""
        to_come = [self.requests[experiment] for experiment in self.runs_to_propose()]
        to_come += self._requests_of(BackingOff)
        return bool(node.runs) or any(map(node.could_run, [*self.runs.queue.requests(), *to_come]))

    def next_in_line(self, request: ResourceRequest) -> Run:
        return self.selected[self.runs.queue.head(request).position]

    def workload(self) -> Counter[ResourceRequest]:
        """Counts the running and coming runs by resource request, to tell how many nodes are needed.

        Runs that must run one at a time, because they write the same file, count as one.
        """
        load = Counter(self.runs.queue.counts())
        load.update(placed.assignment.request for node in self.nodes.by_id.values() for placed in node.runs.values())
        load.update(lost.assignment.request for lost in self.runs.of_type(Lost).values())
        load.update([*self._requests_of(AwaitingBatchSize), *self._requests_of(BackingOff)])
        for experiment, count in self.runs_to_propose().items():
            load[self.requests[experiment]] += 1 if experiment.identity_hash in self.history.taking_turns else count
        return Counter({request: 1 if request.line else count for request, count in load.items()})

    def _requests_of(self, kind: type[AwaitingBatchSize | BackingOff]) -> list[ResourceRequest]:
        """Returns the experiment's resource request for each run that is in the state `kind`."""
        return [self.requests[self.selected[self.positions[id]].experiment] for id in self.runs.of_type(kind)]
