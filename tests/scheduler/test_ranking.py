"""Stages, searches, early stopping, the live view and `clean` all go by the ranking that tables show."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isorun.model.notices import ParentCleaned, ParentsChosen
from isorun.model.outcome import CodeInfo
from isorun.scheduler import events
from isorun.scheduler.snapshot import take_snapshot
from isorun.study import cleaning
from isorun.study.agenda import Agenda
from isorun.study.ranking import Ranking

from curves import curve
from simulation import Simulation, check_against_a_reader, sweep_of

TUNE = {"name": "tune", "grid": {"x": [1, 2]}}
TEST = {"name": "test", "after": {"name": "tune", "top": 1}, "params": {"x": "{parent.params.x}"}}
NEEDS_MODEL = {"params": {"model": "{parent.dir}/model.pt"}}


def begin(*experiments, gpus=1, **top):
    sim = Simulation(sweep_of(*experiments, **top))
    sim.restart(*[16] * gpus)
    return sim


def running(sim):
    return next(iter(sim.alive))


def finish(sim, *curves):
    for values in curves:
        sim.finish(running(sim), *values)


def started(sim):
    check_against_a_reader(sim)
    return [plan.run.label for _, plan in sim.alive.values()]


def rows(sim, name="tune"):
    runs = [run for run in sim.replay().all_runs() if run.plan.name == name]
    return [
        (row.runs[0].plan.params["x"], row.rank) for row in Ranking(sim.replay(), sim.sweep.objective).of_settings(runs)
    ]


def kept(sim, keep):
    history = sim.replay()
    agenda = Agenda(sim.sweep, history)
    ids = cleaning.needed_for_work(agenda, history) | cleaning.among_the_best(
        agenda, agenda.standings.ranking, history, keep
    )
    return [run.label for run in agenda.in_order() if run.id in ids]


def test_neither_a_stage_nor_a_target_nor_the_live_view_goes_by_values_that_were_redone():
    search = {"runs": 2, "target": 0.2, "space": {"x": [1, 2]}, "first": [{"x": 1}]}
    sim = begin({"name": "tune", "search": search}, TEST)
    sim.report(running(sim), *curve(0.9, 0.7, 0.1))
    sim.restart(16)
    finish(sim, curve(0.5, first=2))
    assert take_snapshot(sim.state).best.value == 0.5
    finish(sim, [0.3])
    assert started(sim) == ["test x=2"] and take_snapshot(sim.state).best.label == "tune x=2"


def test_a_stage_ignores_the_values_of_code_that_has_been_mended():
    sim = Simulation(sweep_of(TUNE, TEST))
    sim.code, sim.code_files = CodeInfo(fingerprint="old"), {"model.py": "1"}
    sim.restart(16)
    sim.report(running(sim), *curve(0.01))
    sim.code, sim.code_files = CodeInfo(fingerprint="new"), {"model.py": "2"}
    sim.restart(16)
    finish(sim, curve(0.5, first=1), [0.3])
    assert started(sim) == ["test x=2"]


@pytest.mark.parametrize("under_watch", [False, True])
def test_a_stage_follows_an_edit_of_the_objective(under_watch):
    sim = begin(TUNE, TEST)
    finish(sim, [{"loss": 1, "f1": 0.1}, {"loss": 1, "f1": 0.9}], [{"loss": 2, "f1": 0.8}], [])
    edited = sweep_of(TUNE, TEST, objective={"metric": "f1", "goal": "max", "at": "mean"})
    if under_watch:
        sim.propose(edited)
        sim.settle()
    else:
        sim.sweep = edited
        sim.restart(16)
    assert started(sim) == ["test x=2"]


def test_a_diverged_seed_puts_its_setting_behind_the_whole_ones():
    sim = begin(TUNE | {"seeds": [0, 1]}, TEST)
    finish(sim, [0.1], [0.1, "NaN"], [0.5], [0.5])
    assert rows(sim) == [(2, 1), (1, 2)] and started(sim) == ["test x=2 seed=0"]


@pytest.mark.parametrize("how", ["failed", "ok"])
def test_a_lucky_seed_does_not_beat_a_whole_setting(how):
    sim = begin(TUNE | {"seeds": [0, 1]}, TEST)
    sim.end(running(sim), how)
    sim.settle()
    finish(sim, [0.1], [0.5], [0.5])
    assert started(sim) == ["test x=2 seed=0"]


def test_equal_means_share_a_rank_and_a_top_that_cuts_through_them_says_so():
    sim = begin({"name": "tune", "grid": {"x": [1, 2, 3]}, "seeds": [0, 1]}, TEST)
    finish(sim, [0.9], [0.9], [0.1], [0.2], [0.15], [0.15])
    (chosen,) = (notice for notice in sim.notices if isinstance(notice, ParentsChosen))
    assert rows(sim) == [(2, 1), (3, 1), (1, 3)]
    assert [[plan.params["x"] for plan in plans] for plans in (chosen.settings, chosen.tied)] == [[2], [3]]


@pytest.mark.parametrize("at", ["last", "mean"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_no_run_is_stopped_for_one_that_ranks_below_it(at, gpus):
    sim = begin(TUNE | {"early_stop": {"behind": 1}}, gpus=gpus, objective={"metric": "loss", "goal": "min", "at": at})
    sim.report(first := running(sim), 0.1, 0.1)
    if gpus == 1:
        sim.finish(first, 2.0, 2.0)
    sim.report(list(sim.alive)[-1], 0.5, 0.45, 0.4)
    assert not sim.stops


@pytest.mark.parametrize("how", ["stopped early", "timeout"])
def test_a_run_that_did_not_finish_stops_no_other(how):
    sim = begin({"grid": {"x": [1, 2, 3]}, "early_stop": {"behind": 1}}, gpus=3)
    leader, second, third = sim.alive
    sim.report(leader, 1, 1)
    sim.report(second, 2, *[2] * (how != "timeout"))
    sim.end(second, how)
    sim.end(leader, "failed")
    sim.report(third, 3, 3)
    assert third not in [stop.run_id for stop in sim.stops]


CURVES = st.lists(st.sampled_from([1, 2, 3, 4, 5, "NaN"]), min_size=1, max_size=6)


@settings(max_examples=150)
@given(
    st.lists(CURVES, min_size=6, max_size=6),
    st.sampled_from([False, True, {"behind": 1}, {"patience": 2}]),
    st.sampled_from(["best", "last"]),
    st.integers(1, 3),
    st.data(),
)
def test_interrupting_a_run_changes_no_decision(curves, rules, at, top, data):
    def play(*, interrupts):
        tune = {"name": "tune", "grid": {"x": [0, 1, 2]}, "seeds": [0, 1], "early_stop": rules}
        sim = begin(
            tune, TEST | {"after": {"name": "tune", "top": top}}, objective={"metric": "loss", "goal": "min", "at": at}
        )
        for run, losses in zip(sim.sweep.runs, curves, strict=True):
            epoch = 0
            while epoch < len(losses) and not sim.stops:
                sim.report(run.id, {"epoch": epoch, "loss": losses[epoch]})
                epoch += 1
                if interrupts and not sim.stops and data.draw(st.integers(0, 3)) == 3:
                    sim.restart(16)
                    epoch = data.draw(st.integers(max(0, epoch - 2), epoch))
            sim.end(run.id, "stopped early" if sim.stops else "ok")
            sim.stops.clear()
            sim.settle()
        check_against_a_reader(sim)
        history, ranking = sim.replay(), sim.state.agenda.standings.ranking
        runs = [history.runs[run.id] for run in sim.sweep.runs]
        fates = [(run.status, run.attempts[-1].stopped_by, repr(ranking.outcome(run).value)) for run in runs]
        return fates, rows(sim), list(sim.state.agenda.runs)

    assert play(interrupts=True) == play(interrupts=False)


def test_a_run_that_waits_to_resume_still_leads():
    sim = begin(TUNE | {"early_stop": {"behind": 1}}, gpus=2)
    leader, other = sim.alive
    sim.report(leader, *curve(1, 1))
    sim.restart(16, 16)
    sim.report(other, 5, 5)
    assert [stop.run_id for stop in sim.stops] == [other]


def test_only_picks_a_stages_run_by_its_label_even_if_it_did_not_exist_at_the_start():
    sim = Simulation(sweep_of(TUNE, TEST | {"after": "tune"}))
    sim.restart(16, only=["*x=2"])
    finish(sim, [1])
    assert started(sim) == ["test x=2"]


def test_fresh_and_retry_failed_reopen_a_stages_choice():
    sim = begin(TUNE, TEST)
    sim.end(running(sim), "failed")
    sim.settle()
    finish(sim, [0.5], [])
    sim.restart(16, retry_failed=True)
    finish(sim, [0.1])
    assert started(sim) == ["test x=1"]
    finish(sim, [])
    sim.restart(16, fresh=True)
    finish(sim, [0.9], [0.5])
    assert started(sim) == ["test x=2"] and len(sim.replay().runs[running(sim)].attempts) == 1


def test_many_stages_that_share_names_are_read_and_run_once_each():
    later = [
        {"name": f"s{n}", "after": {"name": f"s{n - 1}", "top": 1, "inherit": n % 2 == 0}, "params": {"v": v}}
        for n in range(1, 40)
        for v in (1, 2)
    ]
    sim = begin({"name": "s0", "grid": {"x": [1, 2]}}, *later)
    assert len(sim.sweep.stages) == len(later)
    while sim.alive:
        finish(sim, [len(sim.journal)])
    assert len(sim.replay().runs) == 80


def test_clean_keeps_each_setting_that_may_still_be_among_the_best():
    sim = begin({"name": "tune", "grid": {"x": [1, 2, 3, 4]}, "seeds": [0, 1]}, gpus=2)
    slow = running(sim)
    for values in ([0.1], [0.5], [0.5], [0.9], [0.9], [0.2]):
        sim.finish(list(sim.alive)[-1], *values)
    sim.end(list(sim.alive)[-1], "failed")
    assert kept(sim, 1) == [f"tune x={x} seed={seed}" for x in (1, 2, 4) for seed in (0, 1)]
    sim.finish(slow, 0.1)
    assert kept(sim, 1) == ["tune x=1 seed=0", "tune x=1 seed=1"]


def test_clean_keeps_what_has_no_objective_and_the_best_of_each_experiment_without_a_name():
    sim = begin({"params": {"x": "prepare"}}, {"grid": {"x": [1, 2]}}, {"grid": {"x": [3, 4]}})
    finish(sim, [], [1], [2], [3], [4])
    assert kept(sim, 1) == ["train", "train x=1", "train x=3"] and not kept(sim, 0)


@pytest.mark.parametrize(
    ("keys", "deleted", "may_run"),
    [
        (NEEDS_MODEL, "model.pt", False),
        (NEEDS_MODEL, "optimizer.pt", True),
        ({"command": "eval --in={parent.dir}"}, "optimizer.pt", False),
        ({"command": "eval {parent.params.out}/model.pt"}, "out", False),
        ({"env": {"FROM": "{parent.id}"}}, "model.pt", False),
        (NEEDS_MODEL | {"search": {"runs": 1, "space": {"y": [1, 2]}}}, "model.pt", False),
        ({"after": {"name": "tune", "inherit": True}, "seeds": [7]}, "out", True),
    ],
)
def test_a_stage_never_runs_on_files_that_clean_has_deleted(keys, deleted, may_run):
    tune = {"name": "tune", "params": {"out": "{run_dir}/out"}}
    sim = begin(tune)
    sim.finish(parent := running(sim), 1)
    sim.handle(events.DeletionAsked({parent: [deleted]}))
    sim.sweep = sweep_of(tune, {"name": "test", "after": "tune"} | keys)
    sim.restart(16)
    assert bool(sim.alive) == may_run != any(isinstance(notice, ParentCleaned) for notice in sim.notices)
    if not may_run:
        assert sim.state.is_idle
        sim.restart(16, fresh=True)
        finish(sim, [1])
        assert started(sim)


def test_a_running_sweep_does_not_let_clean_delete_what_it_needs():
    sim = begin(TUNE, TEST | NEEDS_MODEL)
    first = running(sim)
    finish(sim, [1])
    assert not sim.handle(events.DeletionAsked({first: ["model.pt"]}))
    second = running(sim)
    finish(sim, [2])
    assert [entry.id for entry in sim.handle(events.DeletionAsked({first: ["model.pt"], second: ["model.pt"]}))] == [
        second
    ]


def test_a_better_setting_that_timed_out_or_ran_other_code_is_kept_and_named():
    sim = Simulation(sweep_of({"name": "tune", "grid": {"x": [1, 2, 3]}, "seeds": [0, 1]}, TEST))
    sim.code, sim.code_files = CodeInfo(fingerprint="old"), {"model.py": "1"}
    sim.restart(16)
    sim.code, sim.code_files = CodeInfo(fingerprint="new"), {"model.py": "2"}
    finish(sim, [0.1], [0.1], [0.8], [0.8])
    for _ in range(2):
        sim.report(running(sim), 0.2)
        sim.end(running(sim), "timeout")
        sim.settle()
    finish(sim, [], [])
    (chosen,) = (notice for notice in sim.notices if isinstance(notice, ParentsChosen))
    assert {plan.params["x"] for plan in chosen.passed_over} == {1} and len(kept(sim, 1)) == 8
