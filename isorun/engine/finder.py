"""`isorun find-batch`: one search for each group of alike runs and kind of GPU, leaving nothing behind."""

import contextlib
import signal
import tempfile
from collections import Counter
from pathlib import Path

from msgspec import Struct, structs

from isorun.engine import signals
from isorun.engine.clock import Deadline
from isorun.engine.coach import Coach, hardware_of
from isorun.engine.dispatcher import Dispatcher
from isorun.engine.fleet import Fleet
from isorun.engine.loop import Loop
from isorun.engine.nodes import Live, Node
from isorun.engine.probes import Prober
from isorun.engine.site import ThisMachine
from isorun.engine.watcher import Reporter
from isorun.model.errors import UsageError
from isorun.model.messages import AttemptEnded, Gpu, StartAttempt
from isorun.model.outcome import BatchSearchResult, Verdict
from isorun.model.plan import FindMode, Run, Sweep
from isorun.policy.placement import ResourceRequest
from isorun.store.journal import Journal
from isorun.store.lock import Lock


class Task(Struct):
    run: Run  # the first of its group
    hardware: str
    request: ResourceRequest
    result: BatchSearchResult | None = None


def find_batches(
    sweep: Sweep, runs: list[Run], mode: FindMode | None, reporter: Reporter
) -> tuple[list[Task], int | None]:
    """The searches that ended, and the signal that stopped the rest, if any."""
    first, runs = runs[0].experiment, [run for run in runs if run.experiment.batch]
    if not runs:
        place = first.places.get("entry") or first.places["command"]
        raise UsageError(f"{place}: say which param is the batch size, with `batch: {{param: batch_size}}`")
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(signals.caught())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="isorun-", ignore_cleanup_errors=True))
        sweep = structs.replace(sweep, output=Path(scratch))
        stack.callback((lock := Lock(sweep.output)).release)
        journal = stack.enter_context(contextlib.closing(Journal(sweep.output)))
        site = stack.enter_context(contextlib.closing(ThisMachine(sweep, reporter)))
        loop = Loop(site, caught, lock, journal, reporter, Deadline())
        tasks: list[Task] = []
        if loop.await_nodes():
            (fleet := site.fleet).admit(list(dict.fromkeys(run.experiment for run in runs)), len(sweep.runs))
            tasks = _tasks(runs, fleet, Coach(journal), on_cluster=bool(sweep.slurm))
            loop.run(_Finder(sweep, tasks, mode, fleet, reporter))
        return [task for task in tasks if task.result], loop.signal or (signal.SIGUSR1 if loop.stopped_early else None)


def _tasks(runs: list[Run], fleet: Fleet, coach: Coach, *, on_cluster: bool) -> list[Task]:
    tasks: dict[tuple[str, str], Task] = {}
    for run in runs:
        experiment, request = run.experiment, fleet.demands[run.experiment]
        if not request.gpus and not experiment.host_memory:
            limit = "set `host_memory`, such as 4GiB, as the limit to search against"
            limit += ", or start this command through srun" * on_cluster
            raise UsageError(f"{experiment.places['batch']}: `{experiment.name}` runs without a GPU here; {limit}")
        kinds = Counter(gpu.kind for gpu in fleet.nodes[0].gpus if request.gpus and request.allows(gpu))
        demands = {kind: structs.replace(request, gpu_kind=kind) for kind in kinds if kinds[kind] >= request.gpus}
        for hardware, narrowed in (demands or {"mixed cards" if kinds else hardware_of([]): request}).items():
            tasks.setdefault((coach.group(run), coach.search_key(run, hardware)), Task(run, hardware, narrowed))
    return list(tasks.values())


class _Finder(Dispatcher):
    def __init__(
        self, sweep: Sweep, tasks: list[Task], mode: FindMode | None, fleet: Fleet, reporter: Reporter
    ) -> None:
        super().__init__(sweep, [task.run for task in tasks], fleet, reporter)
        self._tasks = tasks
        self._probers = [Prober(self._orders, task.run, mode, reporter, str(at)) for at, task in enumerate(tasks)]
        for position in range(len(tasks)):
            self._enqueue(position)

    def _demand(self, position: int) -> ResourceRequest:
        return self._tasks[position].request

    def _launch(self, position: int, node: Node, gpus: list[Gpu], request: ResourceRequest) -> Live:
        return Live(position, self.runs[position], self._next_order(position, node, gpus), node, gpus, request)

    def _next_order(self, position: int, node: Node, gpus: list[Gpu]) -> StartAttempt:
        return self._probers[position].next_order(node, gpus)

    def _conclude(self, live: Live, ended: AttemptEnded, verdict: Verdict) -> None:
        task = self._tasks[live.position]
        task.result = self._probers[live.position].take(live, ended, verdict)
        if task.result:
            self.ended["done"] += 1
        else:
            self._enqueue(live.position)
