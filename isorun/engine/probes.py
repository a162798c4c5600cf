"""One search for a batch size: each probe is a fresh process in a scratch folder."""

from isorun.engine.nodes import Live, Node
from isorun.engine.orders import Orders, Setup
from isorun.engine.watcher import Reporter
from isorun.model.messages import AttemptEnded, Gpu, StartAttempt
from isorun.model.outcome import BatchSearchResult, Verdict
from isorun.model.plan import FindMode, Run
from isorun.model.units import show_count, show_size
from isorun.policy.batch import BatchSizes
from isorun.policy.batch_search import BatchSizeSearch, ProbeResult
from isorun.policy.recovery import others_have_grown
from isorun.store import folder

_MAX_REPEATS = 3


class Prober:
    def __init__(self, orders: Orders, run: Run, mode: FindMode | None, reporter: Reporter, name: str) -> None:
        """`name` is unique among the searches that run at once."""
        assert run.experiment.batch
        self._orders, self._run, self._batch, self._reporter = orders, run, run.experiment.batch, reporter
        self._scratch = f"{folder.SCRATCH}/{name}"
        self._sizes = BatchSizes(self._batch, run.params)
        self._search = BatchSizeSearch(
            mode or self._batch.find or "fit", self._sizes.allowed, self._sizes.asked, self._batch.margin
        )
        self._repeats = 0
        self._steps_seen: set[str] = set()

    def next_order(self, node: Node, gpus: list[Gpu], *, expandable: bool = False) -> StartAttempt:
        size = self._search.next_size()
        assert size
        run_dir, changes = f"{self._scratch}/run", self._sizes.changes(size, probing=True)
        setup = Setup(1, run_dir, folder.probe_paths(run_dir), node, gpus, changes, expandable, self._batch.steps)
        return self._orders.start(self._run, setup)

    def discard(self) -> None:
        """What the last probe left, which the next must not find."""
        folder.remove_scratch(self._orders.sweep.output / self._scratch)

    def take(self, live: Live, ended: AttemptEnded, verdict: Verdict) -> BatchSearchResult | None:
        """The finding, once the search is over."""
        self.discard()
        if verdict.status == "interrupted":
            return None
        context = ended.memory_context
        crowded = live.card_neighbours or others_have_grown(
            context.gpu_others, context.gpu_others_at_start, context.gpu_total
        )
        if verdict.oom == "gpu" and crowded and self._repeats < _MAX_REPEATS:
            self._repeats += 1
            self._reporter.say(f"{'probed':<11} {live.run.label} on {live.place}: crowded out, so it is tried again")
            return None
        # A batch beyond the size of the data set, with `drop_last`, fits only because nothing is trained.
        if verdict.status == "ok" and not ended.stop_reason and not self._steps_seen <= set(ended.probe_saw):
            verdict = Verdict("failed", error="it took no step, as smaller batches did; is the data set too small?")
        self._steps_seen.update(ended.probe_saw)
        search, probe = self._search, self._measure(live, ended, verdict)
        search.probes.append(probe)
        probes = len(search.probes) + self._repeats
        outcome = "does not fit" if verdict.status in ("ok", "oom") else f"failed: {verdict.error}"
        outcome = f"fits{f' in {show_size(probe.used)}' if probe.used else ''}" if probe.fits else outcome
        self._reporter.say(f"{'probed':<11} {live.run.label} on {live.place}: a batch of {probe.size} {outcome}")
        # Above a size that works, any failure marks the limit. Before that, it is a bug and no size will help.
        if verdict.status not in ("ok", "oom") and not search.best:
            return BatchSearchResult(None, probes, verdict.error)
        if search.next_size():
            return None
        found = f"a batch of {search.best}" if search.best else "no batch that fits"
        self._reporter.say(f"{'found':<11} {found} for {live.run.label}, in {show_count(probes, 'probe')}")
        return BatchSearchResult(search.best, probes)

    def _measure(self, live: Live, ended: AttemptEnded, verdict: Verdict) -> ProbeResult:
        size, cap, context = live.order.params[self._batch.param], live.order.limits.host_memory, ended.memory_context
        # A peak between two polls of the cap went unpunished this time, but would not for long.
        if verdict.status != "ok" or (cap and (ended.usage.host or 0) > cap):
            return ProbeResult(size, fits=False)
        if not live.gpus:
            return ProbeResult(size, True, ended.usage.host, cap)
        if isinstance(booking := self._run.experiment.gpu_memory, int):  # it must stay within what it books
            return ProbeResult(size, (ended.usage.gpu or 0) <= booking, ended.usage.gpu, booking)
        room = context.gpu_total and context.gpu_total - (context.gpu_others_at_start or 0)
        return ProbeResult(size, True, ended.usage.gpu_needed, room)
