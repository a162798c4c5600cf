"""An attempt's code is the files and packages that it used."""

import json
import subprocess
import sys

import pytest
from edits import PROGRAMS, git, sweep_with_edits

from lab import kinds, statuses

LOSS = {"metric": "loss", "goal": "min"}


@pytest.mark.parametrize("program", ["function", "python -m"])
def test_an_edit_between_seeds_is_named_kept_and_not_averaged(lab, program):
    records = sweep_with_edits(lab, PROGRAMS[program], {"pack/model.py": "SCALE = 25"}, "--quiet")
    assert [(one["objective"], kinds(one)) for one in records] == [(1, ["code_changed"]), (25, []), (25, [])]
    assert lab.console().count("code_changed: pack/model.py changed between this run and later ones") == 1
    table = lab.isorun("results", "exp.yaml").stdout
    assert "25 ± 0" in table and "3/3" not in table
    manifest = json.loads((lab.output / f"code/{records[0]['attempts'][0]['code']['fingerprint']}.json").read_text())
    assert (lab.output / "code/files" / manifest["pack/model.py"]).read_text() == "SCALE = 1"


def test_an_edit_of_what_no_run_uses_is_no_change(lab):
    lab.script("old", "plot.py"), lab.script("{}", "conf/other.json")
    edits = {"plot.py": "new", "conf/other.json": "[]", "other.yaml": "experiments: [{entry: b.py}]"}
    assert [one["warnings"] for one in sweep_with_edits(lab, PROGRAMS["script"], edits)] == [[]] * 3


@pytest.mark.parametrize(("program", "file"), [("script", "conf/base.json"), ("shell script", "bin/job.sh")])
def test_an_edit_of_what_runs_read_counts_even_if_git_ignores_it(lab, program, file):
    lab.script("conf\n*.sh", ".gitignore"), git(lab, "init", "-q")
    edits = {"conf/base.json": '{"k": 2}', "bin/job.sh": 'exec "$1" train.py'}
    first, *later = sweep_with_edits(lab, PROGRAMS[program], {file: edits[file]})
    assert f"{file} changed" in first["warnings"][0]["text"] and not any(map(kinds, later))


@pytest.mark.parametrize("program", ["function", "command"])
def test_what_runs_write_is_not_code(lab, program):
    lab.script(
        "import os, sys\ndef fit(n):\n    os.makedirs('out', exist_ok=True)\n"
        "    for name in ('result.json', 'out/config.yaml', 'generated.py'):\n"
        "        open('partial', 'w').write(f'n = {n}'); os.replace('partial', name)\n"
        "if __name__ == '__main__': fit(sys.argv[1])",
        "train.py",
    )
    lab.script("{}", "result.json")
    lab.write(PROGRAMS[program] | {"grid": {"n": [1, 2, 3]}})
    assert [one["warnings"] for one in lab.sweep()] == [[]] * 3
    lab.write(PROGRAMS[program] | {"grid": {"n": [1, 2, 3, 4]}})
    assert [one["warnings"] for one in lab.sweep()] == [[]] * 4


def test_attempts_with_different_code_are_named_and_the_old_best_is_dropped(lab):
    lab.script("import helper, isorun\nisorun.log(loss=helper.LOSS)\nassert helper.LOSS")
    lab.script("LOSS = 0", "helper.py")
    lab.write({"entry": "script.py"}, objective={"metric": "loss", "goal": "min"})
    lab.sweep(code=1)
    lab.script("LOSS = 0.5", "helper.py")
    (record,) = lab.sweep("--retry-failed")
    assert record["objective"] == 0.5 and "helper.py changed between this run's attempts" in str(record["warnings"])


def test_a_later_start_tells_of_older_runs_once_under_quiet(lab):
    lab.script("import helper")
    said = []
    for runs, helper in [(1, "A = 1"), (2, "A = 22"), (3, "A = 22")]:
        lab.script(helper, "helper.py")
        lab.write({"entry": "script.py", "grid": {"n": list(range(runs))}})
        lab.sweep("--quiet")
        said.append(lab.said.count("code_changed"))
    assert said == [0, 1, 0]


def test_an_entry_outside_the_workdir_brings_its_own_project(lab):
    lab.script("import helper", "../project/train.py"), lab.script("A = 1", "../project/helper.py")
    lab.write({"entry": "../project/train.py", "grid": {"n": [1]}})
    lab.sweep()
    lab.script("A = 22", "../project/helper.py")
    lab.write({"entry": "../project/train.py", "grid": {"n": [1, 2]}}, snapshot=True)
    assert (
        statuses(records := lab.sweep()) == ["ok"] * 2 and "../project/helper.py" in records[0]["warnings"][0]["text"]
    )


def test_a_file_for_each_run_and_exported_results_are_not_code(lab):
    lab.write({"command": ["sh", "-c", "echo $$ > result_{lr}.json"], "grid": {"lr": [0.1, 1e-05, 3]}})
    for _ in range(2):
        assert [one["warnings"] for one in lab.sweep("--fresh")] == [[]] * 3
    for runs in (1, 2, 3):
        lab.write({"entry": "trainings.py:look", "grid": {"n": list(range(runs))}})
        assert [one["warnings"] for one in lab.sweep()] == [[]] * runs
        lab.script(lab.isorun("results", "exp.yaml", "--format", "json").stdout, "results.json")


def test_a_data_set_of_json_files_is_not_code(lab):
    lab.script("{}", "conf.json")
    lab.script("import glob\nopen('conf.json')\nfor path in sorted(glob.glob('labels/*')): open(path).close()")
    for number in range(400):
        lab.script("{}", f"labels/{number:03}.json")
    lab.write({"entry": "script.py"})
    (record,) = lab.sweep()
    used = json.loads((lab.output / f"code/{record['attempts'][0]['code']['fingerprint']}.json").read_text())
    assert {"script.py", "conf.json"} <= used.keys() and len(used) < 15


def test_versions_are_labelled_and_do_not_warn_about_each_other(lab):
    for version in (1, "wide"):
        lab.script(f"def fit(lr): return {{'loss': lr}}  # {version}")
        experiment = {"entry": "script.py:fit", "grid": {"lr": [1, 2]}}
        lab.write(*(experiment | {"version": name} for name in dict.fromkeys([1, version])), objective=LOSS)
        records = lab.sweep()
    assert [(record["version"], record["warnings"]) for record in records] == [
        (1, []),
        (1, []),
        ("wide", []),
        ("wide", []),
    ]
    for target in (lab.file, lab.output):
        assert "fit version=wide lr=2" in lab.printed("results", target=target)
    assert [record["id"] for record in lab.results("--only", "fit version=wide lr=2")] == [records[3]["id"]]
    assert records[0]["id"] in lab.printed("show", "fit version=1 lr=1")


def install(lab, name, version):
    if not (lab.dir.parent / name).exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.dir.parent / name], check=True)
    site = next((lab.dir.parent / name).glob("lib/python*/site-packages"))
    for package, module in (("Fast_Kernels", "kernels"), ("unused", "unused")):
        info = site / f"{package}-{version}.dist-info"
        next(site.glob(f"{package}-*"), info).mkdir(exist_ok=True)
        next(site.glob(f"{package}-*")).rename(info)
        (info / "RECORD").write_text(f"{module}.py,,\n"), (site / f"{module}.py").write_text("")


@pytest.mark.parametrize("program", [{"entry": "script.py"}, {"command": "{python} script.py"}])
def test_an_upgrade_is_a_change_until_it_is_ignored(lab, program):
    lab.script("import importlib, random, isorun\nimportlib.import_module('kernels')\nisorun.log(loss=random.random())")
    for version, seeds in (("1.0", [0, 1]), ("2.0", [0, 1, 2, 3])):
        install(lab, "env", version)
        lab.write(experiment := program | {"python": "../env", "seeds": seeds}, objective=LOSS)
        records = lab.sweep()
    assert list(map(kinds, records)) == [["environment_changed"]] * 2 + [[]] * 2
    assert "fast-kernels (1.0 to 2.0) changed" in records[0]["warnings"][0]["text"]
    assert (
        records[0]["attempts"][0]["packages"].keys() == {"python", "fast-kernels"} and len(lab.results("--group")) == 2
    )
    lab.write(experiment, objective=LOSS, ignore_changes=["Fast_Kernels"])
    assert not any(map(kinds, lab.results())) and len(lab.results("--group")) == 1
    assert len(lab.sweep()[0]["attempts"]) == 1 and len(lab.results("--group", target=lab.output)) == 1


def test_experiments_with_their_own_pythons_are_meant_to_differ(lab):
    lab.script("import kernels"), install(lab, "old", "1.0"), install(lab, "new", "2.0")
    lab.write(*({"name": name, "entry": "script.py", "python": f"../{name}"} for name in ("old", "new")))
    assert [record["warnings"] for record in lab.sweep()] == [[], []]


@pytest.mark.parametrize("names", [["pack/model.py", "./train.py"], ["pack", "*.py"]])
def test_an_ignored_file_splits_no_seeds(lab, names):
    edits = {"pack/model.py": "SCALE = 1.0 + __import__('random').random()"}
    records = sweep_with_edits(lab, PROGRAMS["script"], edits, ignore_changes=names)
    lab.script("", "train.py")
    assert not any(map(kinds, records + lab.results())) and len(lab.results("--group")) == 1
