"""Decides which workers to start ahead of their runs, and which libraries each may import."""

import os
import re
import time
from collections.abc import Callable

from isorun.model.messages import MAX_STANDBYS, NodeWarning, PreloadSpec, ProcessSpec, UpcomingRun
from isorun.model.units import GIB
from isorun.node.gpu.tracker import NodeGpus
from isorun.node.memory import host
from isorun.node.process import reports
from isorun.node.process.environment import SWEEP_MARK, base_environment
from isorun.node.process.import_history import ImportHistory
from isorun.node.process.interpreter import Interpreter
from isorun.node.process.orphans import OrphanReaper
from isorun.node.process.standby import ForkServer, StandbyWorker, WorkerKey
from isorun.node.process.tree import ProcessTree, TreeContext

_MEMORY_EACH = GIB  # host memory to allow for each warm worker; torch and the usual libraries take about half
_CHECK_SECONDS = 0.1
_PATH_NAME = re.compile(r"^(PYTHONPATH|LD_LIBRARY_PATH|TMPDIR|(HF|TORCH|TRITON|XDG)\w*(HOME|DIR|CACHE))$")


class WarmPool:
    """The workers that import libraries ahead of time, so that runs start quickly."""

    def __init__(
        self,
        gpus: NodeGpus,
        orphans: OrphanReaper,
        trees: TreeContext,
        emit: Callable[[NodeWarning], None],
    ) -> None:
        self._gpus = gpus
        self._orphans = orphans
        self._trees = trees
        self._emit = emit
        self._imports: dict[PreloadSpec, ImportHistory] = {}
        self._expected: list[WorkerKey] = []
        self._waiting: list[tuple[WorkerKey, StandbyWorker | ForkServer]] = []  # the most recently used comes last
        self._cores = host.CoreUse()
        self.wake_at = float("inf")

    def expect(self, upcoming: list[UpcomingRun]) -> None:
        """Notes which runs will probably start next, so that workers are prepared for them."""
        self._expected = [key for run in upcoming if (key := self._worker_key(run.launch, run.preload_spec))]
        self._check_soon()

    def learn(self, preload_spec: PreloadSpec, report: reports.FromWorker) -> None:
        """Updates what is known about a training script's imports, from a message that its worker sent."""
        known = self._history_of(preload_spec)
        if isinstance(report, reports.Imported):
            known.note_import(report.module, is_safe=report.safe)
        elif isinstance(report, reports.LoadedTooEarly):
            known.note_too_early(report.module)
        elif isinstance(report, reports.Finished):
            known.has_run = True
        elif isinstance(report, reports.Declined):
            self._note_problem(preload_spec, report)
        else:
            return
        self._check_soon()

    def count_start(self, preload_spec: PreloadSpec, *, has_worked: bool) -> None:
        """Records whether a warm worker got as far as starting the run's code.

        After several failures in a row, that script's runs start cold.
        """
        known = self._history_of(preload_spec)
        known.deaths = 0 if has_worked else known.deaths + 1

    def take(self, launch: ProcessSpec, preload_spec: PreloadSpec) -> ProcessTree | None:
        """Returns a warm worker for this launch, or None if the run must start cold.

        The worker may still be importing its libraries, which is no slower than a cold start.
        """
        self._discard_unfit()
        key = self._worker_key(launch, preload_spec)
        known = self._history_of(preload_spec)
        if key is None or known.modules is None:
            return None
        found = next((standby for held, standby in self._waiting if held == key), None)
        if not (found := found or self._start(key)):
            return None
        self._preload_missing_modules(key, found)
        self._check_soon()
        self._waiting.remove((key, found))
        if isinstance(found, ForkServer):
            self._waiting.append((key, found))
            return found.fork()
        return found.tree

    def advance(self, now: float, running: int) -> None:
        """Starts and ends warm workers to match the runs that are expected next.

        `running` is the number of attempts that are running on this node.
        """
        if now < self.wake_at:
            return
        self._discard_unfit()
        wanted = self._wanted_workers()
        has_idle_core = self._cores.has_idle_core()
        short_of_memory = host.memory_available() < _MEMORY_EACH
        # Keep the most recently used fork servers, one for each running attempt, since a retry may need them.
        in_use = [
            standby for _, standby in reversed(self._waiting) if isinstance(standby, ForkServer) and standby.has_forked
        ][:running]
        for key, standby in list(self._waiting):
            if key in wanted and not short_of_memory:
                wanted.remove(key)
                if has_idle_core or key.preload_spec.start != "auto":
                    self._preload_missing_modules(key, standby)
            elif standby not in in_use:
                self._discard(key, standby)
        # Start new warm workers only if a core is idle, or the user chose a start method. Otherwise their imports would
        # slow the running trainings by more than they save the next run.
        wanted = [key for key in wanted if has_idle_core or key.preload_spec.start != "auto"]
        affordable = host.memory_available() // _MEMORY_EACH - 2 - len(self._waiting)
        for key in wanted[: max(0, affordable)]:
            if started := self._start(key):
                self._preload_missing_modules(key, started)
        self.wake_at = now + 1 if self._waiting or self._expected else float("inf")

    def close(self) -> None:
        self._expected = []
        for key, standby in list(self._waiting):
            self._discard(key, standby)

    def _history_of(self, preload_spec: PreloadSpec) -> ImportHistory:
        """Returns what earlier runs of this entry have shown about its imports."""
        if preload_spec not in self._imports:
            self._imports[preload_spec] = ImportHistory(preload_spec)
        return self._imports[preload_spec]

    def _wanted_workers(self) -> list[WorkerKey]:
        """Returns the settings of each warm worker that the expected runs need, up to `MAX_STANDBYS`."""
        wanted: list[WorkerKey] = []
        for key in self._expected:
            known = self._history_of(key.preload_spec)
            # A warm worker that can fork serves every run with the same `WorkerKey`, so list that key only once.
            if known.modules is not None and not (known.may_fork and key in wanted):
                wanted.append(key)
        return wanted[:MAX_STANDBYS]

    def _worker_key(self, launch: ProcessSpec, preload_spec: PreloadSpec) -> WorkerKey | None:
        """Returns the settings that a warm worker must have to serve this run, or None if none can."""
        env = base_environment(launch) | self._gpus.pin(launch.gpus)
        folder = launch.cwd
        # A run's own folder may not exist yet, so a worker for a run that works there is started in the output folder.
        # That is not done if a variable such as PYTHONPATH holds a relative path, which would then point to the wrong
        # place.
        if folder.startswith(os.environ[SWEEP_MARK] + os.sep):
            paths = (
                path for name, value in env.items() if value and _PATH_NAME.search(name) for path in value.split(":")
            )
            folder = os.environ[SWEEP_MARK] if all(map(os.path.isabs, paths)) else folder
        return (
            WorkerKey(preload_spec, Interpreter.of(launch), folder, frozenset((env | {"PWD": folder}).items()))
            if os.path.isdir(folder)
            else None
        )

    def _check_soon(self) -> None:
        """Schedules the next `advance` after a short delay, so that a run that has just started gets the CPU."""
        self.wake_at = min(self.wake_at, time.monotonic() + _CHECK_SECONDS)

    def _start(self, key: WorkerKey) -> StandbyWorker | ForkServer | None:
        """Starts a fork server or a standby worker for coming runs, and returns it.

        Returns None if `MAX_STANDBYS` of them are already waiting, or if the process cannot be started.
        """
        if len(self._waiting) >= MAX_STANDBYS:
            return None
        try:
            started = (
                ForkServer(key, self._trees, self._orphans.mark_as_ours)
                if self._history_of(key.preload_spec).may_fork
                else StandbyWorker(key, self._trees)
            )
        except OSError as error:
            self._note_problem(key.preload_spec, reports.Declined(f"no worker could be started ahead of time: {error}"))
            return None
        self._orphans.mark_as_ours(started.pid)
        self._waiting.append((key, started))
        return started

    def _preload_missing_modules(self, key: WorkerKey, standby: StandbyWorker | ForkServer) -> None:
        known = self._history_of(key.preload_spec)
        leading = known.leading[len(standby.leading) :]
        if (missing := [name for name in known.modules or () if name not in standby.loaded]) or leading:
            standby.load(leading, missing)
            standby.leading, standby.loaded = standby.leading + leading, standby.loaded + missing

    def _discard_unfit(self) -> None:
        """Ends the waiting workers that have died, used a GPU or imported the wrong modules."""
        for key, standby in list(self._waiting):
            alive = standby.is_alive()
            known = self._history_of(key.preload_spec)
            if any(standby.worker in tracker.now.processes for tracker in self._gpus.by_uuid.values()):
                standby.problem = reports.Declined("a library that was imported ahead of time took GPU memory")
            if standby.problem:
                self._note_problem(key.preload_spec, standby.problem)
            # Count this worker's death. Skip a fork server that has already forked, since the run that gets its next
            # worker will count a failed start.
            elif not alive and not (isinstance(standby, ForkServer) and standby.has_forked):
                self.count_start(key.preload_spec, has_worked=False)
            is_allowed = (
                known.modules is not None and {*standby.loaded} <= {*known.modules} and standby.leading == known.leading
            )
            if standby.problem or not alive or not is_allowed or isinstance(standby, ForkServer) != known.may_fork:
                self._discard(key, standby)

    def _discard(self, key: WorkerKey, standby: StandbyWorker | ForkServer) -> None:
        self._waiting.remove((key, standby))
        standby.close()

    def _note_problem(self, preload_spec: PreloadSpec, problem: reports.Declined) -> None:
        """Records why a script's warm worker was unusable, and warns the user if that changes how runs start."""
        if outcome := self._history_of(preload_spec).note_problem(problem):
            entry = os.path.basename(preload_spec.entry)
            self._emit(NodeWarning(f"runs of {entry} {outcome}: {problem.why}; see `preload`"))
