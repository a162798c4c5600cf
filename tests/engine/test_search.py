"""Searches, through the real command."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from lab import command_of, most_at_once, statuses, until

BOWL = """
import decimal, math, time, isorun, trainings
def fit(lr, stay=False, **rest):
    trainings.see(lr=lr, **rest)
    for step in range(4):
        isorun.log(loss=(math.log10(lr) + 3) ** 2 + 1 / (step + 1), step=step)
        time.sleep(0.03)
    if stay:
        trainings.wait_for_wake()
"""
LOWEST_LOSS = {"metric": "loss", "goal": "min"}
LR = {"lr": {"min": 1e-6, "max": 1.0, "log": True}}


def write(lab, runs, space=LR, top=(), method="bayes", **keys):
    lab.script(BOWL)
    search = {"runs": runs, "space": space, "method": method}
    lab.write({"name": "tune", "entry": "script.py:fit", "search": search, **keys}, objective=LOWEST_LOSS, **dict(top))


def ids(records):
    return [record["id"] for record in records]


def sampler_of(sweep):
    found = [one for one in psutil.Process(sweep.pid).children() if "optuna_models" in " ".join(command_of(one))]
    return found[0] if found else None


def test_a_search_that_is_killed_and_extended_proposes_what_an_unbroken_one_does(lab):
    write(lab, 12, top={"parallel": 1}, early_stop=True)
    sweep = lab.start()
    until(lambda: len(lab.seen()) >= 10)
    sweep.kill()
    until(lambda: not lab.survivors())
    lab.sweep()
    write(lab, 14, top={"parallel": 1}, early_stop=True)
    resumed = lab.sweep()
    assert len(lab.seen()) <= 15 and ids(lab.results(target=lab.output)) == ids(resumed)
    assert ids(json.loads(lab.isorun("plan", "exp.yaml", "--format", "json").stdout)) == ids(resumed)
    assert ids(lab.sweep("--fresh")) == ids(resumed) and len(lab.seen()) >= 28
    lab.sweep()
    assert "has tried 14 settings; raise `runs` to go on" in lab.said and "nothing to do" in lab.said


def test_the_table_ends_with_the_best_setting_and_that_runs_as_pasted(lab):
    write(lab, 6, method="random", early_stop=True, params={"note": "1e-5"})
    table = lab.isorun("sweep", "exp.yaml").stdout
    best = min(lab.results(), key=lambda record: record["objective"])
    assert f"in run {best['id'][:8]}\nparams:\n" in table and "of the training: " in table
    pasted = "".join(f"  {line}\n" for line in table[table.index("# The best") :].splitlines())
    lab.script(f"- name: tune\n  entry: script.py:fit\n{pasted}", "best.yaml")
    assert ids(json.loads(lab.isorun("plan", "best.yaml", "--format", "json").stdout)) == [best["id"]]
    assert yaml.safe_load(pasted) == {"params": best["params"]}


def test_searches_that_shared_a_name_and_a_folder_each_have_their_own_best_setting(lab):
    for version, width in (("a", 1), ("b", 1), ("c", 1), ("c", 2)):
        write(lab, 2, version=version, params={"width": width})
        lab.sweep()
    write(lab, 3, LR | {"depth": [1, 2]}, version="c", params={"width": 2})  # the last one, continued
    folder = Path(lab.sweep()[0]["dir"]).parent
    titles = re.findall(r"# The best setting of (.*):", lab.isorun("results", str(folder)).stdout)
    assert sorted(titles) == [*["tune width=1 (no longer in the file)"] * 3, "tune width=2"]


def test_plan_describes_the_space_and_starts_nothing(lab):
    write(lab, 5, LR | {"opt": ["adam", "sgd"], "m": {"min": 1, "max": 10, "step": 2, "when": {"opt": "sgd"}}})
    shown = lab.isorun("plan", "exp.yaml").stdout
    assert "m: a whole number from 1 to 9 in steps of 2, when opt is sgd" in shown and shown.count("for example") == 3
    assert not lab.output.exists() and f"lr={lab.sweep()[0]['params']['lr']} " in shown


def test_plan_doubts_an_objective_that_is_nearly_the_name_of_a_pattern(lab):
    experiment = {"command": "echo", "metrics": {"val_loss": r"loss (\S+)"}, "early_stop": True}
    for metric, is_doubted in (("val_los", True), ("val_loss", False), ("reward", False)):
        lab.write(experiment, objective={"metric": metric, "goal": "min"})
        assert ("did you mean `val_loss`?" in lab.isorun("plan", "exp.yaml").stdout) == is_doubted


def test_a_drained_search_says_that_work_remains_and_only_picks_it_by_name(lab):
    write(lab, 3, params={"stay": True})
    sweep = lab.start()
    until(lab.seen)
    lab.isorun("stop", "exp.yaml", "--drain")
    lab.wake()
    assert sweep.wait(60) == 75 and statuses(lab.results()) == ["ok"]
    assert len(lab.sweep("--fresh", "--only", lab.results()[0]["id"])) == 1 and len(lab.seen()) == 2
    assert len(lab.sweep("--only", "tune")) == 3


def test_an_edit_under_watch_changes_the_space(lab):
    write(lab, 2, params={"stay": True})
    sweep = lab.start("--watch")
    until(lab.seen)
    write(lab, 9, {"lr": [2.0, 3.0]}, params={"stay": True})
    until(lambda: "the file has changed" in lab.console())
    lab.wake()
    assert sweep.wait(60) == 0 and sorted(seen["lr"] for seen in lab.seen()[1:]) == [2, 3]
    assert "has used up its space" in lab.console() and len(lab.results()) == 3


def test_the_sampler_stays_out_of_the_sweeps_process_and_a_grid_has_none(lab):
    call = "import isorun, sys; isorun.sweep('exp.yaml'); assert not {'torch', 'optuna', 'numpy'} & {*sys.modules}"
    write(lab, 10)
    subprocess.run([sys.executable, "-c", call], cwd=lab.dir, env=lab.env, check=True, timeout=200)
    assert statuses(lab.results()) == ["ok"] * 10 and not lab.survivors()
    lab.write({"entry": "trainings.py:wait", "early_stop": True}, objective=LOWEST_LOSS)
    sweep = lab.start()
    until(lambda: len(lab.seen()) > 10)
    assert not sampler_of(sweep)


def test_a_frozen_sampler_holds_up_no_stop_and_a_killed_one_is_replaced(lab):
    write(lab, 10)
    sweep = lab.start()
    until(lambda: sampler_of(sweep)).send_signal(signal.SIGSTOP)
    until(lambda: statuses(lab.results()) == ["ok"] * 8)
    sweep.terminate()
    assert sweep.wait(30) == 128 + signal.SIGTERM and until(lambda: not lab.survivors())
    sweep = lab.start()
    until(lambda: sampler_of(sweep)).kill()
    assert sweep.wait(120) == 0 and len(lab.results()) == 10 and "at random" not in lab.console()


def test_a_broken_library_leaves_a_random_search(lab):
    lab.script("raise ImportError('half installed')", "site/optuna.py")
    lab.env["PYTHONPATH"] = str(lab.dir / "site")
    write(lab, 11)
    assert len(lab.sweep("--quiet")) == 11 and lab.said.count("goes on at random") == 1 and "half installed" in lab.said


def test_runs_of_a_search_start_warm(lab):
    write(lab, 4, top={"preload": ["decimal"], "start": "spawn"}, params={"stay": True})
    sweep = lab.start()
    until(lab.seen)
    workers = until(lambda: [one for one in lab.survivors() if "isorun.worker.main" in command_of(one)][1:])
    lab.wake()
    assert sweep.wait(60) == 0 and lab.seen()[1]["pid"] in [worker.pid for worker in workers]


def test_a_search_packs_a_gpu_by_what_its_other_runs_needed(lab):
    lab.fake_gpus(16)
    search = {"runs": 10, "method": "random", "space": {"mib": {"min": 1000, "max": 2000}, "gamma": LR["lr"]}}
    lab.script("import isorun, trainings\ndef fit(**params): trainings.hold(seconds=1, **params); return {'loss': 1}")
    lab.write({"entry": "script.py:fit", "search": search, "gpu_memory": "auto"}, objective=LOWEST_LOSS)
    assert {len(record["attempts"]) for record in lab.sweep()} == {1} and most_at_once(lab.seen()) >= 3


def test_a_setting_that_the_estimate_missed_is_retried_alone(lab):
    lab.fake_gpus(16)
    first = [{"n": n} for n in (10, 20, 11, 19, 15, 16)]
    lab.script("""
import time, trainings
def fit(n):
    while n == 16 and '"n": 15' not in (trainings.HERE / "seen.jsonl").read_text():  # 15 must have its memory first
        time.sleep(0.02)
    try:
        trainings.hold(15_500 if n == 16 else 1000, stay=n == 15, n=n)
    finally:
        if n == 16:
            (trainings.HERE / "wake").touch()
    return {"loss": n}
""")
    search = {"runs": 6, "first": first, "space": {"n": {"min": 10, "max": 20}}}
    lab.write({"entry": "script.py:fit", "search": search, "gpu_memory": "auto"}, objective=LOWEST_LOSS)
    assert statuses(lab.sweep()[-1]["attempts"]) == ["oom", "ok"]
