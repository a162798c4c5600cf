"""Any order of events keeps the scheduler's invariants, and every run still comes to an end."""

import signal

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from isorun.model.messages import AttemptEnded, Progress
from isorun.model.timeline import MemorySample
from isorun.policy.stages import with_later_runs
from isorun.scheduler import events, states
from isorun.scheduler.snapshot import take_snapshot

from simulation import ENDINGS, Simulation, sweep_of

SPLITS = {"params": {"b": 8, "accum": 1}, "batch": {"param": "b", "accumulate": "accum"}}
EXPERIMENTS = {
    "plain": {"grid": {"n": [1, 2, 3, 4, 5, 6]}},
    "cpu": {"gpus": 0, "grid": {"n": [1, 2]}},
    "wide": {"gpus": 2, "params": {"n": 1}},
    "packed": {"gpu_memory": "6GiB", "grid": {"n": [1, 2, 3]}},
    "measured": {"gpu_memory": "auto", "grid": {"lr": [1, 2, 3]}},
    "splits": SPLITS | {"grid": {"lr": [1, 2]}},
    "probed": {"params": {"b": 8}, "grid": {"lr": [1, 2, 3]}, "batch": {"param": "b", "find": "power", "max": 16}},
    "stopped": {"grid": {"n": [1, 2, 3]}, "early_stop": {"behind": 1, "patience": 2}},
    "searched": {"search": {"runs": 4, "target": 0, "space": {"n": {"min": 1, "max": 9}}}, "early_stop": True},
    "used up": {"search": {"runs": 9, "space": {"n": [1, 2]}}, "seeds": [0, 1], "gpu_memory": "auto"},
}
FILES = st.dictionaries(st.sampled_from(list(EXPERIMENTS)), st.integers(0, 2), min_size=1, max_size=3)
NODES = st.sampled_from([(16, 16), (16, 40), (16, 16, 16)])
HOW = st.sampled_from(["ok", "failed", "odd", *ENDINGS])


def sweep_from(retries_by_name, parallel=None):
    experiments = (EXPERIMENTS[name] | {"name": name, "retries": count} for name, count in retries_by_name.items())
    return sweep_of(*experiments, parallel=parallel)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(file=FILES, gpus=NODES, parallel=st.none() | st.integers(1, 3))
    def begin(self, file, gpus, parallel):
        self.parallel = parallel
        self.sim = Simulation(sweep_from(file, parallel))
        self.sim.join(*gpus)
        self.sim.propose()
        self.sim.settle()

    def _pick(self, data, among):
        return data.draw(st.sampled_from(sorted(among)))

    @rule(seconds=st.sampled_from([0, 0.1, 3, 100]))
    def tick(self, seconds):
        self.sim.now += seconds
        self.sim.handle(events.Tick())
        assert take_snapshot(self.sim.state).total >= self.sim.state.runs.done.total()

    @rule()
    def start_what_fits(self):
        self.sim.settle()

    @precondition(lambda self: self.sim.leases)
    @rule(data=st.data())
    def grant_a_lease(self, data):
        self.sim.grant_lease(self._pick(data, self.sim.leases))

    @precondition(lambda self: self.sim.to_prepare)
    @rule()
    def prepare(self):
        self.sim.prepare()

    @precondition(lambda self: self.sim.alive)
    @rule(data=st.data(), gib=st.integers(0, 20))
    def report_progress(self, data, gib):
        id = self._pick(data, self.sim.alive)
        progress = Progress(id, {"loss": 1}, MemorySample(self.sim.now, gpu=gib << 30))
        self.sim.handle(events.NodeReported(self.sim.alive[id][0], progress))

    @precondition(lambda self: self.sim.alive or self.sim.unreported)
    @rule(data=st.data(), values=st.lists(st.sampled_from([0, 1, 2, "NaN"]), min_size=1, max_size=4))
    def report_the_objective(self, data, values):
        self.sim.report(self._pick(data, self.sim.alive | self.sim.unreported), *values)

    @precondition(lambda self: self.sim.state.searches.by_search)
    @rule(then=st.sampled_from(["nothing", "an edit", "an ending"]))
    def sample_while_something_happens(self, then):
        sampled = self.sim.sample()
        if then == "an edit":
            self.sim.propose(
                sweep_from({search.experiment.name: 0 for search in self.sim.sweep.searches}, self.parallel)
            )
        elif then == "an ending" and self.sim.alive:
            self.sim.end(next(iter(self.sim.alive)), "failed")
        self.sim.handle(sampled or events.Tick())

    @precondition(lambda self: self.sim.alive)
    @rule(data=st.data())
    def free_resources(self, data):
        self.sim.free_resources(self._pick(data, self.sim.alive))

    @precondition(lambda self: self.sim.alive or self.sim.unreported)
    @rule(data=st.data(), how=HOW, times=st.integers(1, 5), then_tick=st.booleans())
    def end_attempts(self, data, how, times, then_tick):
        for _ in range(times):
            if among := self.sim.alive | self.sim.unreported:
                self.sim.end(self._pick(data, among), how)
                self.sim.settle() if times > 1 else then_tick and self.tick(0)

    @precondition(lambda self: self.sim.to_read)
    @rule(how=HOW)
    def read_an_ending(self, how):
        self.sim.read_ending(how)

    @precondition(lambda self: len(self.sim.state.nodes.by_id) < 3)
    @rule(gpus=NODES)
    def add_a_node(self, gpus):
        self.sim.join(*gpus)

    @precondition(lambda self: len(self.sim.state.nodes.usable) > 1)
    @rule(data=st.data(), at_once=st.booleans())
    def dismiss_a_node(self, data, at_once):
        node = self._pick(data, (node.id for node in self.sim.state.nodes.usable))
        self.sim.handle(events.NodeLeaving(node, "it was preempted", at_once))

    @precondition(lambda self: len(self.sim.state.nodes.by_id) > 1)
    @rule(data=st.data())
    def lose_a_node(self, data):
        self.sim.lose(self._pick(data, self.sim.state.nodes.by_id))
        if not self.sim.state.nodes.usable:
            self.sim.join(16, 16)

    @precondition(lambda self: self.sim.state.history.runs)
    @rule(data=st.data())
    def cancel(self, data):
        id = self._pick(data, self.sim.state.history.runs)
        self.sim.handle(events.CancelRun(id))
        run = self.sim.replay().runs[id]
        assert run.has_ended or run.attempts[-1].cancel_requested, "a kill would undo the cancel"

    @rule(file=FILES)
    def edit_the_file(self, file):
        self.sim.propose(sweep_from(file, self.parallel))

    @rule(stop=st.sampled_from([events.StopSweep(drain=True), events.SignalReceived(signal.SIGTERM)]), how=HOW)
    def stop_and_start_again(self, stop, how):
        """No node answers, as if all were frozen."""
        self.sim.handle(stop)
        for _ in range(2):
            self.tick(100)
        assert self.sim.state.is_idle or stop == events.StopSweep(drain=True)
        self.kill_and_start_again(how)

    @rule(how=HOW)
    def kill_and_start_again(self, how):
        sim = self.sim
        sim.start()
        runs = {run.id: run for run in with_later_runs(sim.sweep, sim.state.history).runs}
        for id in [id for id, run in sim.state.history.runs.items() if run.status == "running"]:
            sim.handle(events.EndingRead(AttemptEnded(run_id=id, **ENDINGS[how]), runs.get(id)))
        sim.join(16, 16)
        sim.propose()

    def teardown(self):
        if not (sim := getattr(self, "sim", None)):
            return
        for _ in range(200):
            sim.wait(300)
            if sim.state.is_idle:
                break
            if sim.state.is_stranded:
                sim.join(16, 16)
                continue
            sim.read_ending("ok") if sim.to_read else sim.end(next(iter(sim.alive | sim.unreported)), "ok")
        assert all(isinstance(one, states.Done | states.HeldBack) for one in sim.state.runs.states.values())
        assert not any(sim.state.open_searches())
        assert sim.replay().runs == sim.state.history.runs and sim.replay().profiles == sim.state.history.profiles


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=40)
