"""Makes the runs of `isorun find-batch`, which only probe batch sizes and do not train.

There is one for each kind of GPU and each group of runs that need the same memory.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct, structs

from isorun.model.errors import UsageError
from isorun.model.gpus import Gpu, hardware_of
from isorun.model.machines import DeviceId
from isorun.model.notices import BatchSearchEnded, Notice
from isorun.model.outcome import BatchSearchResult
from isorun.model.plan import FindMode, Run
from isorun.policy.placement.fitting import ResourceRequest
from isorun.scheduler.events import Event, RunsProposed
from isorun.scheduler.sweep_state import SweepState
from isorun.sources.source import RunSource


class BatchSearch(Struct):
    """One search of `isorun find-batch`: the run that it probes, the kind of GPU, and the result."""

    run: Run  # the first of the runs that need the same memory, and so share this search
    hardware: str
    result: BatchSearchResult | None = None


class BatchSearchSource(RunSource):
    """Proposes the probes of `isorun find-batch`, and collects their results."""

    def __init__(self, runs: list[Run], mode: FindMode | None, state: SweepState) -> None:
        requests = state.nodes.requests_for(run.experiment for run in runs)
        seen = set()
        self.searches: dict[str, BatchSearch] = {}
        self._sweep = state.sweep
        self._unproposed: list[Run] = []
        for run in runs:
            experiment = run.experiment
            request = requests[run.experiment]
            assert experiment.batch
            if not request.gpus and not experiment.host_memory:
                limit = "set `host_memory`, such as 4GiB, as the limit to search against"
                if state.sweep.slurm:
                    limit += ", or start this command through srun"
                raise UsageError(f"{experiment.places['batch']}: `{experiment.name}` runs without a GPU here; {limit}")
            for hardware, devices in _kinds_of_gpu(request, state.nodes.usable[0].gpus):
                if (key := state.profiles.search_key(run, hardware)) not in seen:
                    seen.add(key)
                    batch = structs.replace(experiment.batch, find=mode or experiment.batch.find or "fit")
                    narrowed = structs.replace(experiment, batch=batch, devices=devices)
                    id = f"{run.id}-{len(seen)}"
                    self._unproposed.append(Run(id, narrowed, run.params, probe_only=True))
                    self.searches[id] = BatchSearch(run, hardware)

    def poll(self) -> list[Event]:
        """Returns one event that proposes all the runs to probe. Later polls return nothing."""
        runs = self._unproposed
        self._unproposed = []
        return (
            [RunsProposed(structs.replace(self._sweep, runs=runs, searches=[], stages=[], objective=None))]
            if runs
            else []
        )

    def is_exhausted(self) -> bool:
        return not self._unproposed

    def hear(self, notice: Notice) -> None:
        """Keeps the result when a search for a batch size has ended."""
        if isinstance(notice, BatchSearchEnded):
            self.searches[notice.run.id].result = notice.result


def _kinds_of_gpu(request: ResourceRequest, gpus: list[Gpu]) -> Iterator[tuple[str, tuple[DeviceId, ...] | None]]:
    """Yields the name and UUIDs of each kind of GPU of which there are enough for the run.

    If there is no such kind, it yields one pair with the request's own `devices`, for mixed GPUs or for no GPU.
    """
    by_kind = defaultdict(list)
    for gpu in filter(request.allows, gpus if request.gpus else []):
        by_kind[gpu.kind].append(gpu.uuid)
    enough = [(kind, tuple(uuids)) for kind, uuids in by_kind.items() if len(uuids) >= request.gpus]
    yield from enough
    if not enough:
        yield "mixed cards" if by_kind else hardware_of([]), request.devices
