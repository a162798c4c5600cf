"""An export repeats a run, in another folder and after the project has moved on."""

import pytest
from edits import git

TRAIN = """
import json, random, sys, yaml, isorun
sys.path.insert(0, "..")
import model
def fit(lr, out=None):
    isorun.log(loss=lr * model.WIDTH * json.load(open("conf.json")) + random.random())
if __name__ == "__main__":
    fit(yaml.safe_load(open(sys.argv[1]))["lr"] if sys.argv[1].endswith(".yaml") else float(sys.argv[1]))
"""
PROGRAMS = {
    "function": {"entry": "train.py:fit", "params": {"out": "{run_dir}/a b"}},
    "config": {"entry": "train.py", "config_file": "base.yaml"},
    "command": {"command": ["{python}", "train.py", "{lr}", "{{literal}} <b>"], "early_stop": {"patience": 3}},
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_export_gives_the_same_number(lab, program):
    files = {
        "model.py": "WIDTH = 3",
        "sub/train.py": TRAIN,
        "sub/conf.json": "5",
        "sub/base.yaml": "lr: 9",
        "plot.py": "",
    }
    for name, text in files.items():
        lab.script(text, name)
    git(lab, "init", "-q")
    experiment = PROGRAMS[program] | {"grid": {"lr": [1e-05, 2]}, "seeds": [7], "version": "a"}
    lab.write(experiment, workdir="sub", output=str(lab.output), objective={"metric": "loss", "goal": "min"})
    record, _ = lab.sweep()
    for name in files:
        lab.script("gone", name)
    lab.printed("export", record["id"], "--out", out := lab.dir.parent / "handed over")
    assert "pyyaml==" in (out / "requirements.txt").read_text() and not (out / "plot.py").exists()
    assert "isorun sweep sub/repeat.yaml" in (out / "README.md").read_text()
    lab.isorun("sweep", out / "sub/repeat.yaml")
    assert [again["objective"] for again in lab.results(target=out / "sub/repeat.yaml")] == [record["objective"]]
    assert "not empty" in lab.isorun("export", "exp.yaml", record["id"], "--out", out, code=2).stderr
