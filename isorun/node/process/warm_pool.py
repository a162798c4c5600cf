"""Decides which workers to start ahead of their runs, and which libraries each may import."""

import os
import re
import time
from collections.abc import Callable

from msgspec import Struct

from isorun.model.messages import MAX_STANDBYS, NodeWarning, PreloadSpec, ProcessSpec, UpcomingRun
from isorun.model.units import GIB
from isorun.node.gpu.tracker import NodeGpus
from isorun.node.memory import host
from isorun.node.process import reports
from isorun.node.process.environment import SWEEP_MARK, base_environment
from isorun.node.process.orphans import OrphanReaper
from isorun.node.process.standby import ForkServer, StandbyWorker, WorkerKey
from isorun.node.process.tree import ProcessTree, TreeContext

_MEMORY_EACH = GIB  # torch and the usual libraries take about half of this
_CHECK_SECONDS = 0.1
_MAX_DEATHS = 3
_PATH_NAME = re.compile(r"^(PYTHONPATH|LD_LIBRARY_PATH|TMPDIR|(HF|TORCH|TRITON|XDG)\w*(HOME|DIR|CACHE))$")


class _ImportHistory(Struct):
    """About one entry, from its runs so far."""

    has_run: bool = False
    safe: dict[str, bool] = {}  # by library, in the order of import
    deaths: int = 0

    def modules(self, preload_spec: PreloadSpec) -> list[str] | None:
        """None while its runs must start cold."""
        if self.deaths >= _MAX_DEATHS or not (self.has_run or self.safe):
            return None
        # A library that must wait for the run's own settings may be pulled in by any that follows it.
        unsafe = [name for name, safe in self.safe.items() if not safe]
        if preload_spec.modules is not None:
            return None if unsafe else list(preload_spec.modules)
        return list(self.safe)[: list(self.safe).index(unsafe[0])] if unsafe else list(self.safe)


class WarmPool:
    def __init__(
        self,
        gpus: NodeGpus,
        orphans: OrphanReaper,
        trees: TreeContext,
        emit: Callable[[NodeWarning], None],
    ) -> None:
        self._gpus, self._orphans, self._trees, self._emit = gpus, orphans, trees, emit
        self._imports: dict[str, _ImportHistory] = {}
        self._expected: list[WorkerKey] = []
        self._waiting: list[tuple[WorkerKey, StandbyWorker | ForkServer]] = []
        self.wake_at = float("inf")

    def expect(self, upcoming: list[UpcomingRun]) -> None:
        keys = [key for one in upcoming if (key := self._key(one.launch, one.preload_spec))]
        # One fork server serves any number of runs.
        self._expected = [key for at, key in enumerate(keys) if not key.preload_spec.fork or key not in keys[:at]]
        self._check_soon()

    def learn(self, preload_spec: PreloadSpec, report: reports.FromWorker) -> None:
        known = self._known(preload_spec)
        if isinstance(report, reports.Imported):
            known.safe[report.module] = report.safe and known.safe.get(report.module, True)
        elif isinstance(report, reports.Finished):
            known.has_run = True
        elif isinstance(report, reports.Declined):
            self._give_up(preload_spec, report.why)
        else:
            return
        self._check_soon()

    def count_death(self, preload_spec: PreloadSpec) -> None:
        self._known(preload_spec).deaths += 1

    def take(self, launch: ProcessSpec, preload_spec: PreloadSpec) -> ProcessTree | None:
        """A worker for this very launch, even one that is still importing: it is ahead of a cold start."""
        self._discard_unfit()
        key, modules = self._key(launch, preload_spec), self._known(preload_spec).modules(preload_spec)
        if key is None or modules is None:
            return None
        found = next((one for held, one in self._waiting if held == key), None)
        if found is None and (preload_spec.fork or preload_spec.modules):
            found = self._start(key)
        if found is None:
            return None
        self._load_missing(found, modules)
        self._check_soon()
        if isinstance(found, ForkServer):
            return found.fork()
        self._waiting.remove((key, found))
        return found.tree

    def advance(self, now: float, *, keep_fork_servers: bool) -> None:
        """Brings the waiting workers into line with the runs that are expected."""
        if now < self.wake_at:
            return
        self._discard_unfit()
        wanted = [
            key
            for key in self._expected
            if self._modules_for(key) or (key.preload_spec.fork and self._modules_for(key) == [])
        ]
        wanted = wanted[:MAX_STANDBYS]
        short_of_memory = host.memory_available() < _MEMORY_EACH
        for key, one in list(self._waiting):
            if key in wanted and not short_of_memory:
                wanted.remove(key)
                self._load_missing(one, self._modules_for(key) or [])
            elif not (keep_fork_servers and isinstance(one, ForkServer)):
                self._discard(key, one)
        affordable = host.memory_available() // _MEMORY_EACH - 2 - len(self._waiting)
        for key in wanted[: max(0, affordable)]:
            if started := self._start(key):
                self._load_missing(started, self._modules_for(key) or [])
        self.wake_at = now + 1 if self._waiting or self._expected else float("inf")

    def close(self) -> None:
        self._expected = []
        for key, one in list(self._waiting):
            self._discard(key, one)

    def _known(self, preload_spec: PreloadSpec) -> _ImportHistory:
        return self._imports.setdefault(preload_spec.entry, _ImportHistory())

    def _modules_for(self, key: WorkerKey) -> list[str] | None:
        return self._known(key.preload_spec).modules(key.preload_spec)

    def _key(self, launch: ProcessSpec, preload_spec: PreloadSpec) -> WorkerKey | None:
        env = base_environment(launch) | self._gpus.pin(launch.gpus)
        folder = launch.cwd
        # A run's own folder is not there yet. Another will do, unless a library could resolve a path against it.
        if folder.startswith(os.environ[SWEEP_MARK] + os.sep):
            paths = (
                path for name, value in env.items() if value and _PATH_NAME.search(name) for path in value.split(":")
            )
            folder = os.environ[SWEEP_MARK] if all(map(os.path.isabs, paths)) else folder
        return (
            WorkerKey(preload_spec, folder, frozenset((env | {"PWD": folder}).items()))
            if os.path.isdir(folder)
            else None
        )

    def _check_soon(self) -> None:
        """Not at once: the run that has just started should have the processor first."""
        self.wake_at = min(self.wake_at, time.monotonic() + _CHECK_SECONDS)

    def _start(self, key: WorkerKey) -> StandbyWorker | ForkServer | None:
        if len(self._waiting) >= MAX_STANDBYS:
            return None
        try:
            started = (
                ForkServer(key, self._trees, self._orphans.mark_as_ours)
                if key.preload_spec.fork
                else StandbyWorker(key, self._trees)
            )
        except OSError as error:
            self._give_up(key.preload_spec, f"no worker could be started ahead of time: {error}")
            return None
        self._orphans.mark_as_ours(started.pid)
        self._waiting.append((key, started))
        return started

    def _load_missing(self, one: StandbyWorker | ForkServer, modules: list[str]) -> None:
        if missing := [name for name in modules if name not in one.loaded]:
            one.load(missing)
            one.loaded += missing

    def _discard_unfit(self) -> None:
        for key, one in list(self._waiting):
            alive = one.is_alive()
            if any(one.worker in tracker.now.processes for tracker in self._gpus.by_uuid.values()):
                one.problem = "a library that was imported ahead of time took GPU memory"
            if one.problem:
                self._give_up(key.preload_spec, one.problem)
            elif not alive:
                self.count_death(key.preload_spec)
            if one.problem or not alive or not set(one.loaded) <= set(self._modules_for(key) or []):
                self._discard(key, one)

    def _discard(self, key: WorkerKey, one: StandbyWorker | ForkServer) -> None:
        self._waiting.remove((key, one))
        one.close()

    def _give_up(self, preload_spec: PreloadSpec, why: str) -> None:
        known = self._known(preload_spec)
        if known.deaths < _MAX_DEATHS:
            known.deaths = _MAX_DEATHS
            self._emit(NodeWarning(f"runs of {os.path.basename(preload_spec.entry)} start cold: {why}; see `preload`"))
