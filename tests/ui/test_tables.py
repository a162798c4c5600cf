"""A table's means, order and best rows agree with what it shows, and with what stages and `clean` take for the best."""

import csv
import json
import re
from pathlib import Path

import pytest

from lab import kinds, statuses, until

LOSS = {"metric": "loss", "goal": "min"}
# By its best values x=1 wins, and by its last ones x=2.
CURVES = """
import isorun
def fit(x, seed):
    (isorun.current().dir / "model.pt").touch()
    isorun.log(step=1, loss=x + seed / 8, acc=1 - x / 8)
    isorun.log(step=2, loss=10 - x, acc=x / 8)
    if seed:
        isorun.log(extra=seed)
"""
TUNE = {"name": "tune", "entry": "script.py:fit", "grid": {"x": [1, 2]}, "seeds": [0, 1, 2]}
TEST = {"name": "test", "after": {"name": "tune", "top": 1}, "command": "ls {parent.dir}/model.pt"}


def squeezed(text):
    return re.sub(" +", " ", text)


def models(lab):
    return [Path(record["dir"], "model.pt").exists() for record in lab.results("--only", "tune")]


def test_means_and_order_are_those_of_the_values_shown(lab):
    lab.script(CURVES)
    lab.write(TUNE, objective=LOSS, parallel=2)
    lab.sweep()
    assert "tune x=1 3 1.12 ± 0.12 0.875 ± 0 1.50 ± 0.71 (n=2)" in squeezed(lab.printed("results", "--top", 2))
    assert lab.results("--group")[0]["metrics.extra"] == {"mean": 1.5, "deviation": pytest.approx(0.5**0.5), "count": 2}
    for key in ("loss", "-acc"):
        assert "tune x=1 seed=0 ok 1 0.875" in squeezed(lab.printed("results", "--runs", "--sort", key).splitlines()[1])
        assert lab.results("--group", "--sort", key, "--top", 1)[0]["params.x"] == 1
        assert lab.results("--sort", key)[0]["params"]["x"] == 2, "records have the last values"


def test_each_stage_has_its_own_table_and_follows_an_edit_of_the_goal(lab):
    lab.script(CURVES)
    lab.write(TUNE, TEST, objective=LOSS, parallel=2)
    lab.sweep()
    tune, test = squeezed(lab.printed("results", "--group", "--top", 1, "--format", "markdown")).split("\n\n")
    assert "| tune | 1 | 3 |" in tune and test.endswith("| test | 1 | 3 |\n") and "| tune | 2 |" not in tune
    assert lab.isorun("results", lab.file, "--only", "test").stderr == ""
    rows = list(csv.DictReader(lab.printed("results", "--only", "test", "--format", "csv").splitlines()))
    assert [(row["parent.x"], row["parent.seed"]) for row in rows] == [("1", "0"), ("1", "1"), ("1", "2")]

    lab.write(TUNE | {"grid": {"x": [2]}}, TEST, objective=LOSS)
    assert [record["status"] for record in lab.results("--only", "test")] == ["pending"] * 3
    assert "stopped with work left" in lab.printed("status")
    assert "give its output folder" in lab.isorun("show", lab.file, rows[0]["id"][:6], code=2).stderr


def test_a_tie_and_a_value_from_another_position_show_as_what_they_are(lab):
    lab.script("""import isorun
def fit(x):
    for step, loss in enumerate([3, min(x, 2) // 2, 3]):
        isorun.log(step=step, loss=loss, **({} if step == 1 else {"acc": 70 + step}))
    return {"tested": 55}
""")
    lab.write(
        {"name": "tune", "entry": "script.py:fit", "grid": {"x": [0, 1, 2]}}, TEST | {"command": "true"}, objective=LOSS
    )
    table = squeezed(lab.isorun("sweep", lab.file).stdout)
    assert [row.split()[0] for row in table.splitlines()[1:4]] == ["1", "1", "3"]
    assert "takes tune x=0, which is listed first, and leaves out tune x=1" in table
    row = lab.results("--columns", "acc,tested", "--only", "tune")[0]
    assert (row["metrics.acc"], row["metrics.tested"]) == (None, 55)


def test_a_stage_that_needs_cleaned_files_says_how_to_make_them_again(lab):
    lab.script(CURVES + "    import trainings; x == 3 and trainings.wait_for_wake()\n")
    tune = TUNE | {"grid": {"x": [1, 2, 3]}, "seeds": [0]}
    lab.write(tune, objective=LOSS)
    sweep = lab.start()
    until(lambda: statuses(lab.results()) == ["ok", "ok", "running"] and all(models(lab)))
    lab.printed("clean", "--keep", 1, "--yes")
    lab.wake()
    assert sweep.wait(60) == 0 and models(lab) == [True, False, True]
    lab.write(tune, TEST | {"after": {"name": "tune", "top": 2}}, objective=LOSS)
    _, cleaned, _, first, second = lab.sweep(code=1)
    assert (first["status"], second["status"], kinds(second)) == ("ok", "pending", ["parent_cleaned"])
    assert f"--fresh --only {cleaned['id'][:8]}" in lab.said
    lab.sweep("--fresh", "--only", cleaned["id"][:8])
    assert set(statuses(lab.sweep())) == {"ok"}


def test_only_picks_the_same_runs_for_a_file_its_folder_and_the_plan(lab):
    lab.script("def fit(model, lr): return {'loss': lr}")
    search = {"runs": 2, "method": "random", "space": {"lr": {"min": 0.1, "max": 0.9}}}
    lab.write(
        {"name": "tune", "entry": "script.py:fit", "grid": {"model": ["a", "b"]}, "search": search}, objective=LOSS
    )
    lab.sweep()
    only = ["--only", "tune model=a"]
    lists = [
        lab.results(*only),
        lab.results(*only, target=lab.output),
        json.loads(lab.printed("plan", *only, "--format", "json")),
    ]
    assert [[run["params"]["model"] for run in runs] for runs in lists] == [["a", "a"]] * 3


def test_clean_keeps_all_seeds_of_the_best_its_ancestors_and_what_the_file_names(lab):
    lab.script(CURVES)
    tune = TUNE | {"grid": {"x": [1, 2, 3, 4]}, "seeds": [0]}
    lab.write(tune, objective=LOSS, parallel=2)
    named = lab.sweep()[2]["dir"]
    lab.script(CURVES + "def tune_further(x): return {'loss': -x}\n")
    further = {"name": "further", "after": "tune", "entry": "script.py:tune_further"}
    further["params"] = {"x": "{parent.params.x}"}
    lab.write(tune | {"seeds": [0, 1]}, further, objective=LOSS, parallel=2, env={"BASE": f"{named}/model.pt"})
    lab.sweep()
    lab.printed("clean", "--keep", 1, "--yes")
    assert models(lab) == [True, True, False, False, True, False, True, True]


def test_work_that_is_not_yet_a_run_is_counted_as_left(lab):
    lab.script("def fit(x): return {'loss': x}")
    search = {"runs": 1, "method": "random", "space": {"x": {"min": 0, "max": 99}}}
    lab.write({"entry": "script.py:fit", "search": search}, objective=LOSS)
    lab.sweep()
    assert "every run so far has ended" in lab.printed("status")
    lab.write({"entry": "script.py:fit", "search": search | {"runs": 3}}, objective=LOSS)
    assert "stopped with work left" in lab.printed("status")
    assert "0 to run, 2 for searches to propose" in lab.isorun("plan", lab.file).stderr


def test_a_stage_that_has_no_parent_to_choose_fails_the_sweep(lab):
    lab.script(CURVES)
    lab.write(TUNE | {"seeds": [0]}, TEST, objective=LOSS | {"metric": "los"})
    lab.sweep(code=1)
    assert "did you mean `loss`" in lab.said and "--retry-failed" not in lab.said
    assert "no run of tune finished with an objective" in lab.printed("status")


def test_a_run_whose_files_are_not_written_yet_is_shown_with_debug(lab):
    lab.write({"name": "a", "command": "cat {params_file}"})
    assert json.loads(lab.printed("show", "a", "--format", "json"))["argv"][3] == "debug"
