"""What the scheduler does about runs that replace each other's files."""

from isorun.model.file_use import Clash, FileUse, Overwrite
from isorun.model.notices import RunWarned

from simulation import Simulation, sweep_of

WROTE = FileUse(fingerprint="f", written=["model.pt"])


def begin(*experiments, gpus=(16, 16)):
    sim = Simulation(sweep_of(*experiments))
    sim.join(*gpus), sim.propose(), sim.settle()
    return sim, [run.id for run in sim.sweep.runs]


def end(sim, id, use=WROTE, loss=1):
    sim.report(id, loss)
    sim.end(id, "ok", file_use=use)
    sim.settle()


def clash(other, kind="replaced", **more):
    return FileUse(fingerprint="f", written=["model.pt"], clashes=[Clash(kind, "model.pt", other, **more)])


def warned(sim):
    return [notice.warning.text for notice in sim.notices if isinstance(notice, RunWarned)]


def test_a_clash_uses_no_retry_counts_for_nothing_and_makes_the_rest_take_turns():
    sim, (a, b, c, d) = begin({"grid": {"n": [1, 2, 3, 4]}})
    end(sim, a, clash(b), loss=0.1)
    assert set(sim.alive) == {b} and sim.state.agenda.best_run.find() is None
    order = []
    while sim.alive:
        (id,) = sim.alive
        order.append(id), end(sim, id, loss=5)
    assert order == [b, a, c, d] and sim.statuses() == ["ok"] * 4 and sim.state.agenda.best_run.find()[0] == 5
    assert len(warned(sim)) == 1


def test_other_experiments_use_the_gpus_meanwhile_and_a_restart_remembers():
    sim, (a, b, c, x, y) = begin({"grid": {"n": [1, 2, 3]}}, {"name": "other", "grid": {"n": [1, 2]}})
    end(sim, a, clash(b)), end(sim, b), end(sim, a)
    assert set(sim.alive) == {c, x}
    sim.restart(16, 16, 16)
    assert set(sim.alive) == {c, x, y}
    assert sum(sim.state.workload().values()) == 3


def test_runs_go_in_parallel_again_once_the_script_is_mended():
    sim, (a, b, c, d) = begin({"grid": {"n": [1, 2, 3, 4]}})
    end(sim, a, clash(b)), end(sim, b), end(sim, a, FileUse(fingerprint="g"))
    assert set(sim.alive) == {c, d}


def test_a_run_that_reads_back_what_it_overwrote_is_reason_enough():
    sim, (a, b, c, _) = begin({"grid": {"n": [1, 2, 3, 4]}})
    end(sim, b, FileUse(fingerprint="f", written=["model.pt"], overwrites=[Overwrite("model.pt", a, True)]))
    end(sim, a)
    assert set(sim.alive) == {c} and sim.statuses()[:2] == ["ok", "ok"]


def test_a_doubtful_clash_is_repeated_in_silence_and_slows_nothing_afterwards():
    sim, (a, b, c, d) = begin({"grid": {"n": [1, 2, 3, 4]}})
    end(sim, a, clash(b, is_proven=False)), end(sim, b)
    assert set(sim.alive) == {a}
    end(sim, a)
    assert set(sim.alive) == {c, d} and not warned(sim)


def test_a_run_that_had_ended_cannot_have_been_writing():
    sim, (a, b) = begin({"grid": {"n": [1, 2]}})
    end(sim, a), end(sim, b, clash(a, is_proven=False, unless_ended_by=1e9 + 50))
    assert sim.statuses() == ["ok", "ok"]


def test_a_file_that_changes_even_for_a_run_on_its_own_fails_it():
    sim, (a,) = begin({"params": {"n": 1}})
    for _ in range(4):
        end(sim, a, clash(None, is_proven=False))
    verdict = sim.state.history.runs[a].attempts[-1].end.verdict
    assert verdict.status == "failed" and "model.pt" in verdict.error and "{run_dir}" in verdict.error
