"""`isorun compare`, the sentence that a sweep ends with, and the keys around seeds."""

import json

import pytest

from isorun.store.seeds import MeanAndDeviation
from isorun.ui.numbers import show_apart

from lab import kinds

LOSS = {"metric": "loss", "goal": "min"}
NOISY = """import random
def fit(true, seed=0, **rest):
    loss = true + random.Random(f"{true} {seed} {rest}").gauss(0, 0.01)
    return {"loss": loss, "acc": 1 - loss, "epoch": 8}
"""


def write(lab, *experiments, **top):
    lab.script(NOISY)
    lab.write(*experiments, **{"defaults": {"entry": "script.py:fit"}, "objective": LOSS, "parallel": 2} | top)


def verdicts(lab, *args, target=None):
    rows = json.loads(lab.printed("compare", "--format", "json", *args, target=target))
    return {row["params"]["true"]: row["verdict"] for row in rows}


def test_an_ablation_in_every_form(lab):
    write(lab, {"name": "a_b", "cases": [{"true": true} for true in (0.5, 0.4, 0.501, 0.6)], "seeds": 5})
    *_, table, _, _, _, sentence = ["", *lab.isorun("sweep", lab.file).stdout.splitlines()]
    assert sentence == "`a_b true=0.4` is better than all 3 others, at 95% confidence." and "epoch" not in table
    first = ["--baseline", "a_b true=0.5"]
    expected = {0.5: "baseline", 0.4: "better", 0.501: "undecided", 0.6: "worse"}
    assert verdicts(lab, *first) == verdicts(lab, *first, "--metric", "acc") == expected
    assert verdicts(lab, *first, "--margin", "0.07", target=lab.output)[0.501] == "same"
    assert r"a\_b true=0.4" in lab.printed("compare", "--format", "latex")
    assert "more seed" in lab.printed("compare", *first, "--format", "markdown")
    assert "fits 4 settings" in lab.isorun("compare", "exp.yaml", "--baseline", "a_b", code=2).stderr
    assert "seed=101" in lab.printed("results", "--runs") and "seed=101" not in lab.printed("results")


def test_last_week_against_this_week(lab):
    for week, true in (("old", 0.5), ("new", 0.3)):
        write(lab, {"params": {"true": true}, "seeds": 4}, output=week)
        lab.sweep()
    assert verdicts(lab, "new", "--baseline", "old", target="old") == {0.5: "baseline", 0.3: "better"}


def test_a_search_is_called_optimistic_until_new_seeds_confirm_it(lab):
    search = {"name": "tune", "search": {"runs": 3, "space": {"true": [0.1, 0.5, 0.9]}}, "seeds": [0]}
    write(lab, search)
    assert "optimistic" in lab.isorun("sweep", lab.file).stdout.splitlines()[-1]
    confirm = {"name": "confirm", "after": {"name": "tune", "top": 2, "inherit": True}}
    write(lab, search, confirm | {"seeds": [0, 1]})
    assert "cannot be told" in lab.isorun("sweep", lab.file).stdout
    assert [row["count"] for row in json.loads(lab.printed("compare", "--format", "json"))] == [1, 1]
    write(lab, search, confirm | {"seeds": 3})
    printed = lab.isorun("sweep", lab.file).stdout
    assert "when chosen" in printed and "optimistic" not in printed and "is better than" in printed.splitlines()[-1]


def test_seeds_that_have_no_effect_are_no_evidence(lab):
    lab.script("def fit(true): return {'loss': true}", "fixed.py")
    write(lab, {"entry": "fixed.py:fit", "grid": {"true": [1, 2]}, "seeds": 5})
    assert "no evidence" in lab.isorun("sweep", lab.file).stdout and verdicts(lab)[2] == "undecided"


def test_a_setting_that_has_lost_a_seed_is_not_called_better_and_one_failure_is_given_once(lab):
    lab.script(
        "import script\ndef fit(true, seed):\n    assert true > 0.2 or seed > 102\n    return script.fit(true, seed)",
        "a.py",
    )
    write(lab, {"entry": "a.py:fit", "grid": {"true": [0.1, 0.5]}, "seeds": 6})
    printed = lab.isorun("sweep", lab.file, code=1).stdout
    assert printed.count("AssertionError") == 1 and "and 1 more run" in printed
    assert verdicts(lab) == {0.5: "baseline", 0.1: "undecided"}


@pytest.mark.parametrize("program", ["script", "config", "function"])
def test_the_program_gets_its_seed_under_its_own_name(lab, program):
    lab.script("rng: {seed: 0}", "base.yaml")
    lab.script(
        "import sys, isorun\nisorun.log(got=open(sys.argv[1]).read() if 'yaml' in sys.argv[1] else sys.argv[1:])"
    )
    lab.script("def fit(rng): return {'got': rng}", "a.py")
    keys, expected = {
        "script": ({"entry": "script.py", "seed_param": "rng.seed"}, ["--rng.seed=7"]),
        "config": ({"entry": "script.py", "seed_param": "rng.seed", "config_file": "base.yaml"}, "rng:\n  seed: 7\n"),
        "function": ({"entry": "a.py:fit", "seed_param": "rng"}, 7),
    }[program]
    lab.write(keys | {"seeds": [7]})
    assert lab.sweep()[0]["metrics"]["got"] == expected


def test_a_window_a_requirement_and_the_parents_best_point_together(lab):
    lab.script(
        "import isorun\ndef fit(losses):\n    for step, loss in enumerate(losses):\n"
        "        isorun.log(step=step, loss=loss)\n    isorun.log(size=len(losses))"
    )
    tune = {"name": "tune", "entry": "script.py:fit", "grid": {"losses": [[0, 9, 9], [9, 2, 4, 9], [1] * 9, [5]]}}
    test = {"after": {"name": "tune", "top": 1}, "command": "echo {parent.best.step}", "metrics": {"at": r"(\d+)"}}
    for window, best, step in ((2, [4.5, 3, 1, 5], 2), (1, [0, 2, 1, 5], 0)):
        lab.write(
            tune, test, objective=LOSS | {"window": window, "require": {"size": {"max": 4}, "seconds": {"max": "1h"}}}
        )
        *tuned, tested = lab.sweep()
        assert [record["objective"] for record in tuned] == best and tested["metrics"] == {"at": step}
        assert list(map(kinds, tuned)) == [[], [], ["requirement_missed"], []]
    lab.write(tune, test | {"command": "echo {parent.best.typo}"}, objective=LOSS)
    assert "{parent.best.typo} has no value" in lab.sweep(code=1)[-1]["error"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"seeds": {"min": 1, "max": 5}}, "`min` of 2 or more"),
        ({"seeds": {"min": 5, "max": 3}}, "below `min`"),
        ({"seeds": {"min": 5}}, "`max` is missing"),
        ({"seeds": 0}, "a count up to 1000"),
        ({"seeds": [-1]}, "a count up to 1000"),
        ({"seeds": 2, "seed_param": "rng", "command": "true"}, "no placeholder passes"),
    ],
)
def test_wrong_seeds_are_explained(lab, keys, said):
    lab.write({"command": "true {flags}"} | keys, objective=LOSS)
    assert said in lab.isorun("plan", lab.file, code=2).stderr


def test_digits_suit_the_spread_and_tell_rows_apart():
    def shown(*pairs):
        return show_apart([MeanAndDeviation(mean, deviation, 3, 0) for mean, deviation in pairs])

    assert shown((408.2, 131.7), (0.98791, 0.00219)) == ["408 ± 130", "0.9879 ± 0.0022"]
    assert shown((0.51234, 0.1), (0.51267, 0.1)) == ["0.512 ± 0.10", "0.513 ± 0.10"]
    assert show_apart([0.999912, 0.999934, None]) == ["0.99991", "0.99993", ""]


def test_a_diverged_seed_or_a_missed_requirement_is_named_and_never_wins(lab):
    lab.script(
        "import script\ndef fit(true, seed):\n"
        "    return {'loss': float('nan')} if (true, seed) == (0.1, 102) else script.fit(true, seed)",
        "a.py",
    )
    grid = {"entry": "a.py:fit", "grid": {"true": [0.1, 0.5]}, "seeds": 5}
    write(lab, grid)
    assert lab.isorun("sweep", lab.file).stdout.endswith("since a seed has failed or diverged.\n")
    assert verdicts(lab) == {0.5: "baseline", 0.1: "undecided"} and "(lost a seed)" in lab.printed("compare")
    assert "--goal" in lab.isorun("compare", lab.file, "--metric", "epoch", code=2).stderr
    write(lab, grid, objective=LOSS | {"require": {"acc": {"min": 2}}})
    assert "No setting meets `require`" in lab.printed("results") and "misses `require`" in lab.printed("compare")


def test_seeds_are_averaged_although_their_parents_best_points_differ(lab):
    lab.script("def fit(true, seed): return {'loss': true + seed / 1000, 'step': seed}", "a.py")
    test = {"name": "test", "after": "tune", "params": {"true": 1, "path": "{parent.dir}/{parent.best.step}.pt"}}
    write(lab, {"name": "tune", "entry": "a.py:fit", "grid": {"true": [1, 2]}, "seeds": 3}, test)
    lab.sweep()
    assert [row["count"] for row in lab.results("--group", "--only", "test")] == [3, 3]


def test_compare_takes_a_races_margin_as_the_sweep_does(lab):
    write(lab, {"cases": [{"true": 0.5}, {"true": 0.5001}], "seeds": {"min": 3, "max": 4, "margin": 5}})
    assert "is within the margin" in lab.isorun("sweep", lab.file).stdout
    assert sorted(verdicts(lab).values()) == ["baseline", "same"]
    assert "same" not in verdicts(lab, "--margin", "0").values()


def test_what_an_edit_did_is_not_credited_to_a_param(lab):
    def write_grid(values, seeds=5, **top):
        lab.write({"entry": "script.py:fit", "grid": {"true": values}, "seeds": seeds}, objective=LOSS, **top)

    lab.script(NOISY)
    write_grid([0.5, 0.9])
    lab.sweep()
    lab.script(NOISY.replace("loss = true", "loss = 1 + true"))
    write_grid([0.5, 0.9, 0.1])  # the best value, which only the edit makes look the worst
    assert "from `fit true=0.1`, since they ran different code." in lab.isorun("sweep", lab.file).stdout
    assert verdicts(lab) == {0.5: "baseline", 0.9: "worse", 0.1: "undecided"}
    assert "runs of the same code" in lab.printed("compare")
    write_grid([0.5, 0.9, 0.1], ignore_changes=["script.py"])
    lab.sweep()
    assert verdicts(lab) == {0.5: "baseline", 0.9: "worse", 0.1: "worse"}


def test_seeds_that_an_edit_split_are_not_said_to_have_failed(lab):
    write(lab, {"grid": {"true": [0.1]}, "seeds": 3})
    lab.sweep()
    lab.script(NOISY + "# edited\nEDITED = True\n")
    lab.write({"entry": "script.py:fit", "grid": {"true": [0.1, 0.5]}, "seeds": 6}, objective=LOSS)
    printed = lab.isorun("sweep", lab.file).stdout + lab.printed("compare")
    assert "since some seeds ran other code or another batch size." in printed and "(3 of its 6 seeds)" in printed
    assert "failed" not in printed and "lost" not in printed
