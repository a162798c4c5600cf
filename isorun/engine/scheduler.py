"""The life of each run of a sweep: queued, perhaps probed, started, judged, and perhaps queued again."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from isorun.engine.attempts import Attempts
from isorun.engine.coach import Coach, hardware_of
from isorun.engine.dispatcher import Addressed, Dispatcher
from isorun.engine.fleet import Fleet
from isorun.engine.nodes import Live, Node
from isorun.engine.probes import Prober
from isorun.engine.watcher import Reporter
from isorun.model.entries import RunCancelled
from isorun.model.messages import AttemptEnded, Gpu, Progress, StartAttempt, StopAttempt
from isorun.model.outcome import BatchSearchResult, Verdict
from isorun.model.plan import Run, Sweep, label
from isorun.model.units import show_count
from isorun.policy import circuit_breaker, placement, resource_requests
from isorun.policy.circuit_breaker import CircuitBreaker
from isorun.policy.placement import ResourceRequest
from isorun.store.journal import Journal


class Scheduler(Dispatcher):
    def __init__(self, sweep: Sweep, runs: list[Run], journal: Journal, fleet: Fleet, reporter: Reporter) -> None:
        super().__init__(sweep, runs, fleet, reporter)
        self.worked_on: set[str] = set()
        self._journal, self._state = journal, journal.state
        self._fuses: dict[str, CircuitBreaker] = defaultdict(
            CircuitBreaker
        )  # by the experiment's identity, which outlasts an edit
        self._held_back: dict[str, list[int]] = {}
        self._coach = Coach(journal)
        self._attempts = Attempts(self._orders, journal, self._coach, reporter)
        self._patient_until: dict[int, float] = {}
        self._probers: dict[int, tuple[Prober, str]] = {}  # by the position of the run that is probed
        self._awaiting_search: dict[tuple[str, str], list[int]] = {}
        self._enqueue_all(range(len(runs)))

    def cancel(self, id: str) -> list[Addressed]:
        state = self._state.runs.get(id)
        if state is None or state.has_ended:
            return []
        running = [live for live in self.live.values() if live.run.id == id]
        for live in running:
            live.cancelled = True
        if state.status != "running":
            self._journal.add(RunCancelled(id=id))
            title = label(state.plan.name, state.plan.params, state.plan.swept)
            self.ended["cancelled"] += len(self._withdraw(lambda run: run.id == id))
            self._reporter.say(f"{'cancelled':<11} {id[:8]} {title}", "warning")
        return [(live.node, StopAttempt(live.order.key)) for live in running]

    def replan(self, due: list[Run], record: Callable[[], None]) -> None:
        """The waiting runs become those that are `due`, with their new settings. Running ones carry on."""
        self._fleet.admit(list(dict.fromkeys(run.experiment for run in due)), len(due))
        record()
        self._held_back.clear()
        self._fuses.clear()  # the edit may be the cure, or may not
        before = {self.runs[position].id for position in self._withdraw(lambda run: True)}
        running = {live.run.id for live in self.live.values()}
        waiting = [run for run in due if run.id not in running]
        self.runs = self.runs + waiting
        self._enqueue_all(range(len(self.runs) - len(waiting), len(self.runs)))
        self.total += len(waiting) - len(before)
        after = {run.id for run in waiting}
        self._reporter.say(f"the file has changed: {len(after - before):,} added, {len(before - after):,} dropped")

    def _enqueue_all(self, positions: Iterable[int]) -> None:
        """Under their experiment's plain demand, which is cheap; each is looked at again when its turn comes."""
        for position in positions:
            self.lanes.add(self._fleet.demands[self.runs[position].experiment], position)

    def _withdraw(self, unwanted: Callable[[Run], bool]) -> list[int]:
        """Takes waiting runs out of the queues. Those that awaited a search look again for who is to do it."""
        for awaiting in self._awaiting_search.values():
            while awaiting:
                self._enqueue(awaiting.pop())
        removed = self.lanes.remove(lambda position: unwanted(self.runs[position]))
        for position in self._probers.keys() & removed:
            self._end_search(position)
        return removed

    def _end_search(self, position: int) -> None:
        run, (_, hardware) = self.runs[position], self._probers.pop(position)
        for waiting in self._awaiting_search.pop((self._coach.group(run), self._coach.search_key(run, hardware)), []):
            self._enqueue(waiting)

    def load(self) -> Counter[ResourceRequest]:
        awaiting = (self.runs[position] for positions in self._awaiting_search.values() for position in positions)
        return super().load() + Counter(self._fleet.demands[run.experiment] for run in awaiting)

    def note_progress(self, progress: Progress) -> None:
        super().note_progress(progress)
        live = self.live[progress.key]
        if not live.order.probe_steps:
            rooms = [gpu.total - live.node.statuses[gpu.uuid].others for gpu in live.gpus if gpu.total]
            self._attempts.watch(live, progress, min(rooms, default=None))

    def note_signal_to_all(self, node: Node, at: float) -> None:
        for live, status in self._attempts.note_signal_to_all(node, at):
            self.ended -= Counter([status])
            self._settle(live)

    def abandon(self, key: str) -> None:
        live = self.forget(key)
        if live.order.probe_steps:
            self._probers[live.position][0].discard()
            self._after_probe(live, None)
        else:
            self._attempts.abandon(live)
            self._settle(live)

    def _demand(self, position: int) -> ResourceRequest:
        run = self.runs[position]
        request, profile = self._fleet.demands[run.experiment], self._coach.profile(run)
        machines = self._fleet.machines
        if position in self._probers:
            return resource_requests.for_probe(request, self._probers[position][1], machines)
        if settings := self._state.runs[run.id].settings:
            patient = time.monotonic() < self._patient_until.get(position, 0)
            return resource_requests.for_retry(request, profile, settings, machines, patient=patient)
        return resource_requests.for_first_attempt(request, profile, machines, self._sweep.busy_above)

    def _card_sizes(self, run: Run) -> list[int]:
        request = self._fleet.demands[run.experiment]
        return sorted({size for machine in self._fleet.machines for size in placement.gpu_sizes(request, machine)})

    def _next_order(self, position: int, node: Node, gpus: list[Gpu]) -> StartAttempt:
        run = self.runs[position]
        if position in self._probers:
            return self._probers[position][0].next_order(node, gpus, expandable=self._coach.profile(run).expandable)
        return self._orders.start(run, self._attempts.setup(run, node, gpus))

    def _launch(self, position: int, node: Node, gpus: list[Gpu], request: ResourceRequest) -> Live | None:
        run, hardware = self.runs[position], hardware_of(gpus)
        if position not in self._probers and self._needs_search(run, gpus):
            search = self._coach.group(run), self._coach.search_key(run, hardware)
            if search in self._awaiting_search:
                self._awaiting_search[search].append(position)
                return None
            self._awaiting_search[search] = []
            self._probers[position] = Prober(self._orders, run, None, self._reporter, run.id), hardware
        if position in self._probers:
            return Live(position, run, self._next_order(position, node, gpus), node, gpus, request)
        self.worked_on.add(run.id)
        return self._attempts.begin(position, run, node, gpus, request)

    def _needs_search(self, run: Run, gpus: list[Gpu]) -> bool:
        experiment = run.experiment
        if not (experiment.batch and experiment.batch.find and (gpus or experiment.host_memory)):
            return False
        return self._state.runs[run.id].settings is None and not self._coach.result(run, hardware_of(gpus))

    def _conclude(self, live: Live, ended: AttemptEnded, verdict: Verdict) -> None:
        if live.order.probe_steps:
            self._conclude_probe(live, ended, verdict)
            return
        gpu_sizes = self._card_sizes(live.run) if verdict.oom else []
        if retry := self._attempts.end(live, ended, verdict, gpu_sizes):
            self._patient_until[live.position] = time.monotonic() + retry.patience
            self._enqueue(live.position)
        elif self._settle(live):
            self._check_fuse(live, verdict, ended.at - live.started)

    def _settle(self, live: Live) -> bool:
        """True if its run is done with. One that only lost its node goes back into the queue, uncharged."""
        status = self._state.runs[live.run.id].status
        if status == "interrupted" and live.node.leaving:
            self._enqueue(live.position)
            return False
        self.ended[status] += 1
        return True

    def _check_fuse(self, live: Live, verdict: Verdict, seconds: float) -> None:
        experiment = live.run.experiment
        # A run that began before the failures and has now succeeded shows that the code can work.
        if verdict.status == "ok" and (released := self._held_back.pop(repr(experiment.identity), None)):
            released = [position for position in released if not self._state.runs[self.runs[position].id].has_ended]
            self._enqueue_all(released)
            self.total += len(released)
            self._reporter.say(
                f"a run of `{experiment.name}` has succeeded, so the rest are no longer held back", "alert"
            )
        if not self._fuses[repr(experiment.identity)].trips(verdict, seconds):
            return
        siblings = (
            self._state.runs[run.id] for run in self._sweep.runs if run.experiment.identity == experiment.identity
        )
        if any(sibling.status == "ok" for sibling in siblings):  # at an earlier start
            return
        positions = self._withdraw(lambda run: run.experiment.identity == experiment.identity)
        self._held_back[repr(experiment.identity)] = positions
        if held := len(positions):
            self.total -= held
            self._reporter.say(
                f"holding back {show_count(held, 'run')} of `{experiment.name}`, as {circuit_breaker.RUNS} failed "
                f"at once with: {verdict.error}. Fix that, then sweep again with --retry-failed",
                "alert",
            )

    def _conclude_probe(self, live: Live, ended: AttemptEnded, verdict: Verdict) -> None:
        prober, hardware = self._probers[live.position]
        if result := prober.take(live, ended, verdict):
            probed_on = min((gpu.total or 0 for gpu in live.gpus), default=0)
            bigger = next((size for size in self._card_sizes(live.run) if size > probed_on), None)
            self._coach.learn_finding(live.run, hardware, result, bigger)
        self._after_probe(live, result)

    def _after_probe(self, live: Live, result: BatchSearchResult | None) -> None:
        if result or live.cancelled:
            self._end_search(live.position)
        if live.cancelled:
            self.ended["cancelled"] += 1
        else:
            self._enqueue(live.position)
