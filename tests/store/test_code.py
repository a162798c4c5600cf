"""Which code each attempt ran, and snapshots."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from isorun.store.code.scan import ProjectScanner

from lab import kinds, statuses, until

TRAIN = """
import json, os, sys, time, isorun
from pack import model

def fit(**params):
    loss = model.SCALE * json.load(open("conf/base.json"))["k"] * len(open("data/set.bin").read())
    isorun.log(loss=loss + len(open("../beside.txt").read()))
    open("started.txt", "w").close(), open(os.environ["FLAGS"] + "/started", "w").close()
    while not os.path.exists(os.environ["FLAGS"] + "/go"):
        time.sleep(0.02)

if __name__ == "__main__":
    fit()
"""
PROGRAMS = {
    "function": {"entry": "train.py:fit"},
    "script": {"entry": "train.py"},
    "module": {"entry": "train:fit"},
    "command": {"command": "{python} train.py {flags}"},
    "python -m": {"command": "{python} -m train {flags}"},
}


def git(lab, *words):
    subprocess.run(
        ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words], cwd=lab.dir, check=True
    )


def sweep_with_edits(lab, program, edits, *args, **top):
    """The edits come while the first of three seeds runs."""
    files = {"train.py": TRAIN, "pack/model.py": "SCALE = 1", "conf/base.json": '{"k": 1}', "data/set.bin": "x"}
    for name, text in (files | {"../beside.txt": ""}).items():
        lab.script(text, name)
    flags = lab.dir.parent
    lab.write(
        program | {"seeds": [0, 1, 2]}, env={"FLAGS": str(flags)}, objective={"metric": "loss", "goal": "min"}, **top
    )
    sweep = lab.start(*args)
    until((flags / "started").exists)
    for name, text in edits.items():
        lab.script(text, name)
    (flags / "go").touch()
    assert sweep.wait(60) == 0
    return lab.results()


@pytest.mark.parametrize("program", ["function", "python -m"])
def test_an_edit_between_seeds_is_named_kept_and_not_averaged(lab, program):
    records = sweep_with_edits(lab, PROGRAMS[program], {"pack/model.py": "SCALE = 25"}, "--quiet")
    assert [(one["objective"], kinds(one)) for one in records] == [(1, ["code_changed"]), (25, []), (25, [])]
    assert lab.console().count("code_changed: pack/model.py changed between this run and later ones") == 1
    table = lab.isorun("results", "exp.yaml").stdout
    assert "25 ± 0" in table and "3/3" not in table
    manifest = json.loads((lab.output / f"code/{records[0]['attempts'][0]['code']['fingerprint']}.json").read_text())
    assert (lab.output / "code/files" / manifest["pack/model.py"]).read_text() == "SCALE = 1"


def test_prose_sweep_files_and_new_files_are_no_change(lab):
    lab.script("old", "README.md"), lab.script("experiments: [{entry: a.py}]", "other.yaml")
    edits = {"README.md": "new", "other.yaml": "experiments: [{entry: b.py}]", "plot.py": "", "conf/new.json": "{}"}
    assert [one["warnings"] for one in sweep_with_edits(lab, PROGRAMS["script"], edits)] == [[]] * 3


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


def test_an_edit_that_keeps_size_and_time_is_seen(lab):
    lab.script("K = 1", "helper.py")
    lab.script(
        "import os, subprocess\nstatus = os.stat('helper.py')\n"
        "subprocess.run(['sh', '-c', 'printf K=2+0 > helper.py'])\n"
        "os.utime('helper.py', ns=(status.st_atime_ns, status.st_mtime_ns))"
    )
    lab.write({"entry": "script.py", "grid": {"n": [1, 2]}})
    assert list(map(kinds, lab.sweep())) == [["code_changed"], []]


def test_attempts_with_different_code_are_named_and_the_old_best_is_dropped(lab):
    lab.script("import helper, isorun\nisorun.log(loss=helper.LOSS)\nassert helper.LOSS")
    lab.script("LOSS = 0", "helper.py")
    lab.write({"entry": "script.py"}, objective={"metric": "loss", "goal": "min"})
    lab.sweep(code=1)
    lab.script("LOSS = 0.5", "helper.py")
    (record,) = lab.sweep("--retry-failed")
    assert record["objective"] == 0.5 and "helper.py changed between this run's attempts" in str(record["warnings"])


def test_a_later_start_tells_of_older_runs_once_under_quiet(lab):
    lab.script("", "helper.py")
    said = []
    for runs, helper in [(1, "A = 1"), (2, "A = 22"), (3, "A = 22")]:
        lab.script(helper, "helper.py")
        lab.write({"command": "true {n}", "grid": {"n": list(range(runs))}})
        lab.sweep("--quiet")
        said.append(lab.said.count("code_changed"))
    assert said == [0, 1, 0]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_snapshot_keeps_edits_from_waiting_runs(lab, program):
    edits = {"pack/model.py": "SCALE = 25", "conf/base.json": '{"k": 7}', "train.py": "broken", "data/set.bin": "xx"}
    records = sweep_with_edits(lab, PROGRAMS[program], edits, snapshot=True, start="forkserver", preload=["decimal"])
    assert [(one["objective"], one["warnings"]) for one in records] == [(1, []), (2, []), (2, [])]
    (written,) = lab.output.glob("snapshots/**/started.txt")
    assert f"land there: {written.parent}\n" in lab.console() and not (lab.dir / "started.txt").exists()
    assert not any(path.is_symlink() for path in lab.output.rglob("*"))


def test_starts_with_the_same_code_share_a_snapshot(lab):
    for runs, text in [(1, "A = 1"), (2, "A = 1"), (3, "A = 2")]:
        lab.script(text)
        lab.write({"entry": "script.py", "grid": {"n": list(range(runs))}}, snapshot=True, env={"TOKEN": "s3cret"})
        lab.sweep()
    assert sorted(path.read_text() for path in lab.output.glob("snapshots/**/script.py")) == ["A = 1", "A = 2"]
    assert not any(b"s3cret" in file.read_bytes() for file in lab.output.rglob("*") if file.is_file())


@pytest.mark.parametrize("how", ["editable", "PYTHONPATH"])
def test_an_import_past_the_snapshot_is_said_and_pythonpath_is_not_one(lab, how):
    lab.script("", "src/mine.py")
    lab.script("import mine")
    lab.script(
        f"import sys; sys.path.append({str(lab.dir / 'src')!r})", "../site/sitecustomize.py"
    )  # as a .pth file does
    lab.env["PYTHONPATH"] = str(lab.dir / "src" if how == "PYTHONPATH" else lab.dir.parent / "site")
    lab.write({"entry": "script.py"}, {"name": "b", "command": "{python} script.py"}, snapshot=True)
    entry, _ = lab.sweep("--quiet")
    assert kinds(entry) == ["snapshot_bypassed"] * (how == "editable")
    assert ("commands that import it bypass the snapshot" in lab.said) == (how == "editable")


def test_an_entry_outside_the_workdir_brings_its_own_project(lab):
    lab.script("import helper", "../project/train.py"), lab.script("A = 1", "../project/helper.py")
    lab.write({"entry": "../project/train.py", "grid": {"n": [1]}})
    lab.sweep()
    lab.script("A = 22", "../project/helper.py")
    lab.write({"entry": "../project/train.py", "grid": {"n": [1, 2]}}, snapshot=True)
    assert (
        statuses(records := lab.sweep()) == ["ok"] * 2 and "../project/helper.py" in records[0]["warnings"][0]["text"]
    )


def test_data_environments_and_ignored_files_are_neither_code_nor_walked(lab, monkeypatch):
    code = ["train.py", "conf/model/a.yaml", "src/pack/net.py", "src/pack/data/forced.py"]
    other = ["env/pyvenv.cfg", "env/lib/x.py", "wandb/run/code/train.py", "local.yaml", "build/x.py", ".hidden/x.py"]
    other += [f"src/assets/{n}.png" for n in range(1200)] + [f"labels/{n}.json" for n in range(300)]
    other += [f"images/{kind}/{n}.jpg" for kind in range(40) for n in range(400 if kind < 15 else 1)]
    for path in (lab.dir / name for name in code + other):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (lab.dir / "vocab.json").write_bytes(b" " * 300_000)
    (lab.dir / ".gitignore").write_text("local.yaml\nbuild\ndata\n")
    git(lab, "init", "-q"), git(lab, "add", "-f", "src/pack/data/forced.py")
    scanner, listed, real = ProjectScanner(lab.dir, set()), [], os.scandir
    assert {str(Path(path).relative_to(lab.dir)) for path in scanner.scan()} == {*code, "trainings.py"}
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(Path(folder).name) or real(folder))
    for folder in {above for name in code + other for above in Path(name).parents}:
        os.utime(lab.dir / folder)
    scanner.scan()
    assert sorted(listed) == ["a lab", "conf", "data", "model", "pack", "src"]


def test_a_folder_that_is_not_listed_again_still_shows_every_change(tmp_path):
    (tmp_path / "src").mkdir()
    model, scanner = tmp_path / "src/model.py", ProjectScanner(tmp_path, set())
    model.write_text("1")

    def edit_in_place():
        before = model.stat()
        model.write_text("2")
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))

    for change in (edit_in_place, (tmp_path / "src/new.py").touch, model.unlink):
        until(lambda: all(state.is_settled for state in scanner.scan().values()))
        before = {path: state.version for path, state in scanner.scan().items()}
        change()
        assert {path: state.version for path, state in scanner.scan().items()} != before


def test_a_file_for_each_run_and_exported_results_are_not_code(lab):
    lab.write({"command": ["sh", "-c", "echo $$ > result_{lr}.json"], "grid": {"lr": [0.1, 1e-05, 3]}})
    for _ in range(2):
        assert [one["warnings"] for one in lab.sweep("--fresh")] == [[]] * 3
    for runs in (1, 2, 3):
        lab.write({"entry": "trainings.py:look", "grid": {"n": list(range(runs))}})
        assert [one["warnings"] for one in lab.sweep()] == [[]] * runs
        lab.script(lab.isorun("results", "exp.yaml", "--format", "json").stdout, "results.json")


@pytest.mark.parametrize("folder", ["the project", "{workdir}"])
def test_a_config_that_is_read_past_the_snapshot_is_said(lab, folder):
    lab.script("{}", "conf.json"), lab.script("{}" * 200_000, "data.json")
    lab.script("import sys\nfor word in sys.argv[1:]: open(word.partition('=')[2])")
    start = folder.replace("the project", str(lab.dir))
    params = {"conf": f"{start}/conf.json", "data": f"{lab.dir}/data.json"}
    lab.write(
        {"entry": "script.py"}, {"command": "{python} script.py {flags}"}, defaults={"params": params}, snapshot=True
    )
    entry, _ = lab.sweep()
    assert kinds(entry) == ["snapshot_bypassed"] * (folder == "the project") and "data.json" not in lab.said
    assert ("conf.json by this path bypass the snapshot" in lab.said) == (folder == "the project")


def test_fresh_moves_what_runs_left_in_the_snapshot(lab):
    lab.write({"command": ["sh", "-c", "test ! -e checkpoint && touch checkpoint"]}, snapshot=True)
    assert statuses(lab.sweep() + lab.sweep("--fresh")) == ["ok", "ok"]
