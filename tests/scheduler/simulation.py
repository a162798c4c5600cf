"""Plays the driver and the nodes for a scheduler, with no process, clock, disk or GPU."""

import math
from collections import Counter, defaultdict

import msgspec

from isorun.config.load import load
from isorun.model import messages
from isorun.model.call import Call
from isorun.model.entries import AttemptConcluded, AttemptStarted, CurveSummarized, Entry, LogReread, OutputMoved
from isorun.model.file_use import Clash, FileUse
from isorun.model.gpus import Gpu, GpuStatus, hardware_of
from isorun.model.history import SweepHistory
from isorun.model.messages import AttemptEnded, GpuStatuses, LeaseGpus, StartAttempt, StopAttempt, StopEarly
from isorun.model.metrics import MetricsFile
from isorun.model.notices import Notice, RunEnded
from isorun.model.outcome import CodeInfo, PeakMemory
from isorun.model.patterns import patterns_hash
from isorun.model.units import GIB
from isorun.policy.endings.deadline import Deadline
from isorun.scheduler import actions, events, searching, states
from isorun.scheduler.scheduler import Scheduler
from isorun.sources.search.question import Trial
from isorun.sources.search.sampler import propose
from isorun.study.agenda import Agenda
from isorun.study.code_versions import metrics_files
from isorun.study.outdated import needs_rereading, outdated_runs
from isorun.study.ranking import Ranking
from isorun.study.reporting import CurveReporter
from isorun.study.summary import RunMetrics

ENDINGS = {
    "ok": {"exit_code": 0, "finish": "returned", "usage": PeakMemory(gpu=3 * GIB, gpu_needed=3 * GIB, host=GIB)},
    "failed": {"exit_code": 1, "finish": "raised", "exceptions": ["ValueError: a bug"]},
    "oom": {"exit_code": 1, "finish": "raised", "exceptions": ["RuntimeError: CUDA out of memory"]},
    "host oom": {"exit_code": 1, "finish": "raised", "exceptions": ["MemoryError"]},
    "timeout": {"exit_code": -15, "stop_reason": "timeout"},
    "lost gpu": {"exit_code": 1, "gpu_lost": True},
    "odd": {"exit_code": 1, "finish": "raised", "exceptions": ["RuntimeError: CUDA error: unknown error"]},
    "stopped": {"exit_code": -15, "stop_reason": "stop"},
    "stopped early": {"exit_code": -15, "stop_reason": "early_stop"},
}
for kind in ("replaced", "inherited", "lost"):
    ENDINGS[kind] = ENDINGS["ok"] | {"file_use": FileUse(clashes=[Clash(kind, "model.pt", None)])}


def sweep_of(*experiments, **top):
    usual = {"defaults": {"command": "train {flags}"}, "objective": {"metric": "loss", "goal": "min"}}
    return load(usual | {"experiments": list(experiments), **top}, check_code=False)


class Simulation:
    def __init__(self, sweep):
        self.sweep, self.now = sweep, 0.0
        self.journal, self.notices, self.to_measure = [], [], []
        self.next_node, self.code, self.code_files = 0, CodeInfo(), {}
        self.files = defaultdict(list)  # the path of a metrics file → its points
        self.start()

    def start(self):
        """As after a kill: only the journal is left."""
        self.scheduler = Scheduler(self.sweep, self.replay(), Deadline())
        self.state = self.scheduler.state
        self.to_prepare, self.to_read, self.leases, self.stops = [], [], {}, []
        self.alive = {}  # run id → its node and plan, for every process tree on a node
        self.unreported = {}  # the same, once the tree is gone
        self.readers, self.to_reread, self.only = {}, [], ()
        self.copying = {}  # run id → the node to which its folders are on their way

    def restart(self, *gib, how="stopped", settle=True, **options):
        """With the events of engine/session.py, in its order. `how` is how the attempts that were left open ended."""
        self.start()
        history = self.state.history
        listed = Agenda(self.sweep, history).runs
        for id in [id for id, run in history.runs.items() if run.status == "running"]:
            self.handle(events.EndingRead(self._ending_on_disk(id, how), listed.get(id)))
        self.handle(events.RunsOutdated(list(outdated_runs(self.sweep, history))))
        self.reread()
        self.join(*gib)
        self.propose(**options)
        if settle:
            self.settle()

    def replay(self):
        history = SweepHistory()
        for line in self.journal:
            history.apply(msgspec.json.decode(line, type=Entry))
        return history

    def handle(self, event):
        taken = self.scheduler.handle(event, self.now)
        for action in taken:
            self._carry_out(action, event)
        validate(self.state)
        return taken

    def _carry_out(self, action, event):
        if isinstance(action, Entry):
            self._check_entry(action)
            self.journal.append(msgspec.json.encode(action))
        elif isinstance(action, Notice):
            assert not isinstance(action, RunEnded) or msgspec.json.encode(action.ending) in self.journal
            self.notices.append(action)
        elif isinstance(action, actions.PrepareAttempt):
            self.to_prepare.append(action.plan)
        elif isinstance(action, actions.PrepareTransfer):
            assert action.plan.run.id not in self.copying, "two transfers could write to one folder"
            self.copying[action.plan.run.id] = action.node
        elif isinstance(action, actions.MeasureRun):
            self.to_measure.append(action)
        elif isinstance(action, actions.ReadEnding):
            self.to_read.append(action.start.id)
        elif isinstance(action, actions.RereadRuns):
            self.to_reread += action.runs
        elif isinstance(action, actions.MoveOutputAside):
            self.state.history.apply(OutputMoved())
            self.journal.append(msgspec.json.encode(OutputMoved()))
        elif isinstance(action, actions.Send) and isinstance(action.order, LeaseGpus):
            self.leases[action.node] = action.order
        elif isinstance(action, actions.Send) and isinstance(action.order, StopAttempt | StopEarly):
            self.stops.append(action.order)
        elif isinstance(action, actions.Send):
            self._check_start(action.node, event.plan)
            self.alive[event.plan.run.id] = action.node, event.plan
            self._start_reader(action.order, event)

    def _start_reader(self, order, prepared):
        """As node/metrics/reader.py does."""
        run = self._read(order.curve_files[:-1], prepared.plan.objective)
        path = f"{self.sweep.output}/{prepared.metrics}"
        self.files[path] = []
        run.begin_attempt(MetricsFile(path))
        self.readers[order.run_id] = run, path, CurveReporter(order.run_id, len(order.curve_files[:-1]))

    def _read(self, files, objective):
        run = RunMetrics(objective, self.files.__getitem__)
        for file in files:
            run.read_attempt(file)
        return run

    def _ending_on_disk(self, id, how):
        history = self.state.history
        run = self._read(metrics_files(history, history.runs[id], self.sweep.output), self.sweep.objective)
        return AttemptEnded(run_id=id, metrics=run.attempts[-1].summary(), curve=run.summary(), **ENDINGS[how])

    def reread(self):
        while self.to_reread:
            run, patterns, objective, files = msgspec.structs.astuple(self.to_reread.pop(0))
            id, hash = run.plan.id, patterns_hash(patterns)
            entries = [
                LogReread(id=id, log=attempt.start.log, patterns_hash=hash, metrics=attempt.metrics, warnings=[])
                for attempt in run.attempts
                if needs_rereading(attempt, patterns)
            ]
            entries.append(CurveSummarized(id=id, curve=self._read(files, objective).summary()))
            self.handle(events.RunReread(id, len(files), entries))

    def _check_entry(self, entry):
        if isinstance(entry, AttemptStarted | AttemptConcluded):
            before = self.replay().runs[entry.id]
            assert (before.status == "running") == isinstance(entry, AttemptConcluded), "an ending is final"
            assert not before.has_ended

    def _check_start(self, node, plan):
        id = plan.run.id
        assert id not in self.alive and id not in self.unreported, "two attempts of one run"
        assert not self.state.shutdown.stopping_since < math.inf and not self.state.nodes.by_id[node].leaving
        assert self.state.proposed(id) is plan.run, "it has left the file, or has old settings"
        assert not self.state.agenda.holds(plan.run), "its parent is not chosen, or has lost its files"
        assert id not in self.copying or not self.state.nodes.by_id[node].ready.has_own_disk, "its folder may change"
        turns = self.state.history.taking_turns
        if plan.run.experiment.identity_hash in turns:  # one that got its place before the clash may still start
            placed = self.state.runs.states[id].assignment
            others = [self.state.runs.states[other].assignment for other in self.alive | self.unreported]
            assert not placed.request.line or not any(other.request.line == placed.request.line for other in others)
        assert plan.probe_steps or self.replay().runs[id].status == "running", "the journal comes first"

    def propose(self, sweep=None, *, only=None, retry_failed=False, fresh=False):
        self.sweep, self.only = sweep or self.sweep, self.only if only is None else tuple(only)
        start_over = events.StartOver("aside/1", frozenset()) if fresh else None
        return self.handle(events.RunsProposed(self.sweep, self.only, retry_failed, start_over))

    def sample(self):
        """The event for a search's next setting, if one is wanted."""
        if progress := searching.next_to_propose(self.state):
            trials = [Trial(setting, None) for setting, _ in progress.settings]
            return events.SettingSampled(progress.search, propose(progress.search, trials, self.state.agenda.runs))
        return None

    def report(self, id, *values):
        """Each value is a loss, or a whole point."""
        node, plan = self.alive.get(id) or self.unreported[id]
        run, path, reporter = self.readers[id]
        for value in values:
            self.files[path].append(point := value if isinstance(value, dict) else {"loss": value})
            run.attempts[-1].add(point)
        for news in reporter.news(run.curve(plan.objective.metric)) if plan.objective else ():
            self.handle(events.NodeReported(node, news))

    def cancel(self, id):
        self.handle(events.CancelCall(Call(frozenset([id]))))

    def finish(self, id, *values):
        self.report(id, *values)
        self.end(id, "ok")
        self.settle()

    def join(self, *gib, has_own_disk=False):
        node, self.next_node = self.next_node, self.next_node + 1
        gpus = [Gpu(index, f"GPU-{node}-{index}", "simulated", size * GIB) for index, size in enumerate(gib)]
        ready = messages.NodeReady(f"n{node}", gpus, {gpu.uuid: GpuStatus() for gpu in gpus}, 64 * GIB, 8, None, "", [])
        self.handle(events.NodeJoined(node, msgspec.structs.replace(ready, has_own_disk=has_own_disk), job=str(node)))
        return node

    def lose(self, node, *, was_killed=False):
        for attempts in (self.alive, self.unreported):
            for id in [id for id, (where, _) in attempts.items() if where == node]:
                del attempts[id]
        self.leases.pop(node, None)
        self.copying = {id: where for id, where in self.copying.items() if where != node}
        self.handle(events.NodeLeaving(node, "it failed", was_killed=was_killed))
        self.handle(events.NodeLost(node))

    def deliver_folders(self, id):
        self.handle(events.NodeReported(self.copying.pop(id), messages.FoldersSent(id)))

    def grant_lease(self, node):
        lease, statuses = self.leases.pop(node), self.state.nodes.by_id[node].statuses
        self.handle(events.NodeReported(node, GpuStatuses(statuses, lease.serial, lease.gpus)))

    def prepare(self):
        plan = self.to_prepare.pop(0)
        required = sum(field.required for field in msgspec.structs.fields(StartAttempt))
        order = StartAttempt(plan.run.id, plan.number, *[None] * (required - 2))
        log, metrics = (f"{plan.run_dir}.{plan.number}.{kind}" for kind in ("log", "metrics.jsonl"))
        at, hash = 1e9 + self.now, patterns_hash(plan.run.experiment.patterns)
        self.handle(
            events.AttemptPrepared(plan, order, at, log, metrics, self.code, None, hash, code_files=self.code_files)
        )

    def free_resources(self, id):
        node, _ = self.unreported[id] = self.alive.pop(id)
        self.handle(events.NodeReported(node, messages.ResourcesFreed(id)))

    def end(self, id, how, seconds=1.0, **more):
        node, plan = self.alive.pop(id, None) or self.unreported.pop(id)
        context = messages.MemoryContext(gpu_total=plan.gpus[0].total if plan.gpus else None, gpu_others=0)
        facts = {"hardware": hardware_of(plan.gpus), "memory_context": context, **ENDINGS[how], **more}
        run, _, _ = self.readers[id]
        if how == "ok":
            run.mark_as_run_to_end()
        facts |= {"metrics": run.attempts[-1].summary(), "curve": run.summary()}
        self.handle(events.NodeReported(node, AttemptEnded(run_id=id, seconds=seconds, **facts)))

    def read_ending(self, how):
        self.handle(events.EndingRead(self._ending_on_disk(self.to_read.pop(0), how)))

    def settle(self):
        """Starts everything that can start."""
        self.reread()
        self.handle(events.Tick())
        while self.leases or self.to_prepare or (sampled := self.sample()):
            if self.leases:
                self.grant_lease(next(iter(self.leases)))
            else:
                self.prepare() if self.to_prepare else self.handle(sampled)
            self.handle(events.Tick())

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def statuses(self):
        return [self.state.history.runs[run.id].status for run in self.sweep.runs]


def check_against_a_reader(sim):
    """The agenda that the scheduler has kept up to date is the one that the journal gives, and follows the ranking."""
    if sim.state.rereading:
        return
    history, kept = sim.replay(), sim.state.agenda
    fresh = Agenda(sim.sweep, history, kept.selection, dict(kept.standings.running))
    assert [run.id for run in fresh.in_order()] == [run.id for run in kept.in_order()]
    assert not [news for news in fresh.advance() if isinstance(news, Entry)], "the journal lacks a choice"
    assert fresh.open_searches.runs_left == kept.open_searches.runs_left
    assert (fresh.waiting_stages(), fresh.best_run.find()) == (kept.waiting_stages(), kept.best_run.find())
    for stage in (stage for stage in sim.sweep.stages if stage.after.top and not kept.stages.waits(stage)):
        # In the journal's order, as for an output folder without its file.
        runs = [
            run for run in history.all_runs() if run.plan.id in history.listed and run.plan.name == stage.after.name
        ]
        rows = [row for row in Ranking(history, sim.sweep.objective).of_settings(runs) if row.rank][: stage.after.top]
        best = {
            run.plan.id for row in rows for run in row.finished if kept.runs[run.plan.id].experiment in stage.follows
        }
        made = [*kept.runs.values(), *(progress.search for progress in kept.searches.values())]
        parents = {child.parent.id for child in made if child.experiment is stage.experiment}
        assert (parents <= best and bool(parents) == bool(best)) if stage.after.once_per_setting else parents == best


def validate(state):
    """The invariants, which hold after every event."""
    table, history = state.runs, state.history
    _validate_indexes(state)
    for id, current in table.states.items():
        is_open = isinstance(current, states.Running | states.Finishing | states.Lost)
        assert is_open == (history.runs[id].status == "running")
        if isinstance(current, states.Done):
            assert current.status == history.runs[id].status
        elif not is_open and not isinstance(current, states.Probing):
            assert state.proposed(id) and not history.runs[id].has_ended
    assert all(id in table.states or history.runs[id].has_ended for id in state.positions), "a run was forgotten"
    assert len({run.id for run in state.selected}) == len(state.selected), "a setting was repeated"
    assert not state.has_agenda or history.listed.keys() == state.agenda.runs.keys()
    assert all(len(one.settings) + one.left <= one.search.runs for one in state.agenda.searches.values() if one.left)
    for node in state.nodes.by_id.values():
        assert len(node.machine.running) <= (state.sweep.parallel or math.inf)
        for gpu in node.gpus:
            bookings = [one.request.booking for one in node.assignments if gpu in one.gpus]
            assert len(bookings) < 2 or (all(bookings) and sum(bookings) <= gpu.total), "a GPU is overbooked"


def _validate_indexes(state):
    table = state.runs
    queued = {id: one for id, one in table.states.items() if isinstance(one, states.Queued)}
    assert table.of_type(states.Queued) == queued
    in_lines = [(request, at) for request in table.queue.requests() for at in table.queue.first(request, len(queued))]
    assert Counter(in_lines) == Counter((one.request, one.turn) for one in queued.values())
    assert all(one.turn.position == state.positions[id] for id, one in queued.items())
    assert table.done == Counter(one.status for one in table.states.values() if isinstance(one, states.Done))
    placed = {(one.assignment.node, id) for id, one in table.states.items() if isinstance(one, states.OnNode)}
    assert placed == {(node.id, id) for node in state.nodes.by_id.values() for id in node.runs}
    searches = [one.search.key for one in table.states.values() if isinstance(one, states.MaySearch) and one.search]
    assert sorted(searches) == sorted(table.searches), "a group is searched twice"
