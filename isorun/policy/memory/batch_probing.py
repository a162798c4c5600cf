"""One search for a batch size: which probe comes next, and what each one shows."""

from msgspec import structs

from isorun.model.messages import AttemptEnded
from isorun.model.outcome import BatchSearchResult, ProbeResult, Verdict
from isorun.model.params import Params
from isorun.model.plan import Run
from isorun.policy.memory.batch import BatchSizes
from isorun.policy.memory.batch_search import BatchSizeSearch
from isorun.policy.memory.recovery import others_have_grown

# Identifies a batch size search. The first item is the id of a group of runs that need the same memory, and the second
# names the search within that group, mainly by the type of GPU.
SearchKey = tuple[str, str]

_MAX_REPEATS = 3


class BatchProbing:
    """One run's search for the largest batch size that fits, by a series of short probes."""

    def __init__(self, run: Run, key: SearchKey, hardware: str) -> None:
        batch = run.experiment.batch
        assert batch
        self.run = run
        self.key = key
        self.hardware = hardware
        self.steps = batch.steps
        self.result: BatchSearchResult | None = None
        self._sizes = BatchSizes(batch, run.params)
        self._search = BatchSizeSearch(batch.find or "fit", self._sizes.allowed, self._sizes.asked, batch.margin)
        self._repeats = 0
        self._steps_seen: set[str] = set()

    def next_changes(self) -> Params:
        """Returns the params to change for the next probe."""
        return self._sizes.changes(self._next_size, probing=True)

    def take(self, ended: AttemptEnded, verdict: Verdict) -> tuple[Verdict, ProbeResult | None]:
        """Records how a probe ended, and returns its verdict (perhaps corrected) and its result.

        The result is None if the probe must be repeated, because other processes may have caused its OOM. Sets
        `self.result` once the search is over.
        """
        context = ended.memory_context
        search = self._search
        others_grew = others_have_grown(context.gpu_others, context.gpu_others_at_start, context.gpu_total)
        if verdict.oom == "gpu" and (context.gpu_neighbours or others_grew) and self._repeats < _MAX_REPEATS:
            self._repeats += 1
            return verdict, None
        # Fail a probe that exits without taking the training steps that earlier probes took. With `drop_last`, a batch
        # larger than the data set yields no batches, and so would seem to fit.
        is_command = self.run.experiment.program.kind == "command"
        steps = {"log"} if is_command and ended.metrics.last else set(ended.probe_saw)
        if verdict.status == "ok" and not ended.stop_reason and not self._steps_seen <= steps:
            verdict = Verdict("failed", error="it took no step, as smaller batches did; is the data set too small?")
        self._steps_seen.update(steps)
        search.probes.append(probe := self._probe_result(ended, verdict))
        so_far = BatchSearchResult(search.best, len(search.probes) + self._repeats)
        # Once some batch size has worked, any failure is taken to mean that the batch is too large. Before that, a
        # failure other than an OOM is a bug, and no size will help.
        if verdict.status not in ("ok", "oom") and not search.best:
            self.result = structs.replace(so_far, error=verdict.error)
        elif not search.next_size():
            self.result = so_far
        return verdict, probe

    @property
    def _next_size(self) -> int:
        size = self._search.next_size()
        assert size
        return size

    def _probe_result(self, ended: AttemptEnded, verdict: Verdict) -> ProbeResult:
        """Returns whether the probed batch size fitted, with the bytes that it used and those available."""
        size = self._next_size
        cap = ended.limits.host_memory
        context = ended.memory_context
        usage = ended.usage
        # A peak above `host_memory` counts as not fitting, even if it was too brief for the node to stop this probe.
        if verdict.status != "ok" or (cap and (usage.host or 0) > cap):
            return ProbeResult(size, fits=False)
        if self.hardware == "CPU":
            return ProbeResult(size, True, usage.host, cap)
        if isinstance(booking := self.run.experiment.gpu_memory, int):  # the batch must fit within `gpu_memory`
            return ProbeResult(size, (usage.gpu or 0) <= booking, usage.gpu, booking)
        room = context.gpu_total and context.gpu_total - (context.gpu_others_at_start or 0)
        return ProbeResult(size, True, usage.gpu_needed, room)
