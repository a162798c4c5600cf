"""Any order of events keeps the scheduler's invariants, and every run still comes to an end."""

import itertools
import signal

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from isorun.model.messages import Progress
from isorun.model.outcome import CodeInfo
from isorun.model.timeline import MemorySample
from isorun.scheduler import events, states
from isorun.scheduler.snapshot import take_snapshot

from simulation import ENDINGS, Simulation, check_against_a_reader, sweep_of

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
    "raced": {"grid": {"n": [1, 2, 3]}, "seeds": {"min": 2, "max": 4}},
    "patient": {
        "search": {"runs": 4, "patience": 1, "space": {"n": {"min": 1, "max": 9}}},
        "seeds": {"min": 2, "max": 3},
    },
    "used up": {"search": {"runs": 9, "space": {"n": [1, 2]}}, "seeds": [0, 1], "gpu_memory": "auto"},
}
# Each follows the file's first experiment, or the stage before it.
STAGES = {
    "each": {"after": {}, "params": {"model": "{parent.dir}/model.pt"}},
    "best": {"after": {"top": 1}, "params": {"model": "{parent.dir}/model.pt"}},
    "confirm": {"after": {"top": 2, "inherit": True}, "seeds": [5, 6]},
    "race": {"after": {"top": 2, "inherit": True}, "seeds": {"min": 2, "max": 3}},
    "at best": {"after": {}, "params": {"was": "{parent.best.loss}"}},
    "refine": {"after": {"top": 1}, "search": {"runs": 2, "space": {"m": [1, 2, 3]}}},
}
FILES = st.tuples(
    st.dictionaries(st.sampled_from(list(EXPERIMENTS)), st.integers(0, 2), min_size=1, max_size=3),
    st.lists(st.sampled_from(list(STAGES)), max_size=2, unique=True),
    st.sampled_from([{}, {"goal": "max"}, {"at": "last"}, {"window": 2}, {"require": {"loss": {"min": 2}}}]),
)
STARTS = st.sampled_from([{}, {}, {"retry_failed": True}, {"fresh": True}, {"fresh": True, "only": ["*=1*"]}])
NODES = st.sampled_from([(16, 16), (16, 40), (16, 16, 16)])
HOW = st.sampled_from(["ok", "failed", "odd", *ENDINGS])


def sweep_from(file, parallel=None):
    retries_by_name, stages, objective = file
    experiments = [EXPERIMENTS[name] | {"name": name, "retries": count} for name, count in retries_by_name.items()]
    for follows, name in itertools.pairwise([experiments[0]["name"], *stages]):
        experiments.append(STAGES[name] | {"name": name, "after": STAGES[name]["after"] | {"name": follows}})
    return sweep_of(*experiments, parallel=parallel, objective={"metric": "loss", "goal": "min"} | objective)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(file=FILES, gpus=NODES, parallel=st.none() | st.integers(1, 3), has_own_disk=st.booleans())
    def begin(self, file, gpus, parallel, has_own_disk):
        self.file, self.parallel = file, parallel
        self.sim = Simulation(sweep_from(file, parallel))
        self.sim.join(*gpus, has_own_disk=has_own_disk)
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

    @precondition(lambda self: self.sim.state.agenda.searches)
    @rule(then=st.sampled_from(["nothing", "an edit", "an ending"]))
    def sample_while_something_happens(self, then):
        sampled = self.sim.sample()
        if then == "an edit":
            self.edit_the_file(self.file)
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
                id = self._pick(data, among)
                self.sim.report(id, *data.draw(st.lists(st.sampled_from([1, 2, 3]), max_size=1)))
                self.sim.end(id, how)
                self.sim.settle() if times > 1 else then_tick and self.tick(0)

    @precondition(lambda self: self.sim.to_read)
    @rule(how=HOW)
    def read_an_ending(self, how):
        self.sim.read_ending(how)

    @precondition(lambda self: len(self.sim.state.nodes.by_id) < 3)
    @rule(gpus=NODES, has_own_disk=st.booleans())
    def add_a_node(self, gpus, has_own_disk):
        self.sim.join(*gpus, has_own_disk=has_own_disk)

    @precondition(lambda self: self.sim.copying)
    @rule(data=st.data())
    def deliver_folders(self, data):
        self.sim.deliver_folders(self._pick(data, self.sim.copying))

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
        self.sim.cancel(id)
        run = self.sim.replay().runs[id]
        assert run.has_ended or run.attempts[-1].cancel_requested, "a kill would undo the cancel"

    @rule(file=FILES)
    def edit_the_file(self, file):
        self.file = file
        self.sim.propose(sweep_from(file, self.parallel))

    @rule(version=st.sampled_from("ab"))
    def edit_the_code(self, version):
        self.sim.code, self.sim.code_files = CodeInfo(fingerprint=version), {"model.py": version}

    @precondition(lambda self: self.sim.to_reread)
    @rule()
    def reread(self):
        self.sim.reread()

    @precondition(lambda self: self.sim.state.history.runs)
    @rule(data=st.data())
    def clean(self, data):
        self.sim.handle(events.DeletionAsked({self._pick(data, self.sim.state.history.runs): ["model.pt"]}))

    @invariant()
    def the_scheduler_and_any_reader_agree(self):
        check_against_a_reader(self.sim)

    @rule(stop=st.sampled_from([events.StopSweep(drain=True), events.SignalReceived(signal.SIGTERM)]), how=HOW)
    def stop_and_start_again(self, stop, how):
        """No node answers, as if all were frozen."""
        self.sim.handle(stop)
        for _ in range(2):
            self.tick(100)
        assert self.sim.state.is_idle or stop == events.StopSweep(drain=True)
        self.kill_and_start_again(how, {})

    @rule(how=HOW, options=STARTS)
    def kill_and_start_again(self, how, options):
        self.sim.restart(16, 16, how=how, settle=False, **options)

    def teardown(self):
        if not (sim := getattr(self, "sim", None)):
            return
        for _ in range(2000):
            sim.wait(300)
            if sim.state.is_idle:
                break
            if sim.copying:
                sim.deliver_folders(next(iter(sim.copying)))
                continue
            if sim.state.is_stranded:
                sim.join(16, 16)
                continue
            sim.read_ending("ok") if sim.to_read else sim.end(next(iter(sim.alive | sim.unreported)), "ok")
        for id, current in sim.state.runs.states.items():
            assert isinstance(current, states.Done | states.HeldBack) or sim.state.agenda.holds(sim.state.proposed(id))
        assert not sim.state.runs_to_propose()
        check_against_a_reader(sim)
        assert sim.replay().runs == sim.state.history.runs and sim.replay().profiles == sim.state.history.profiles


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=40)
