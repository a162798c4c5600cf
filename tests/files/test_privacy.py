"""Nothing private is copied, shown or exported, and no file of the user's is lost to the output folder."""

import os
import stat
from pathlib import Path

import pytest

from lab import until

SECRET = "made-up-token"


def holders(folder, *, only_exposed=False):
    found = []
    for parent, folders, files in os.walk(folder):
        if only_exposed and not os.stat(parent).st_mode & stat.S_IXOTH:
            folders.clear()
            continue
        paths = (Path(parent, name) for name in files)
        readable = (path for path in paths if not only_exposed or path.stat().st_mode & stat.S_IROTH)
        found += (path for path in readable if SECRET.encode() in path.read_bytes())
    return found


def write_private_project(lab, more=""):
    lab.script(f'"{SECRET}"', "private/key.json"), (lab.dir / "private").chmod(0o700)
    lab.script(f"lr: 1\ntoken: {SECRET}\n", "base.yaml"), (lab.dir / "base.yaml").chmod(0o600)
    lab.script(f"env: {{TOKEN: {SECRET}}}\nexperiments: [{{entry: a.py}}]", "other.yaml")
    lab.script(f"open('private/key.json').read(), open('other.yaml').read()\n{more}")
    experiment = {"entry": "script.py", "config_file": "base.yaml", "params": {"lr": 2}, "env": {"KEY": SECRET}}
    lab.write(experiment, snapshot=True, env={"TOKEN": SECRET})


def test_after_a_kill_no_copy_is_exposed_and_nothing_leads_out(lab):
    write_private_project(lab, "import trainings; trainings.wait()")
    sweep = lab.start()
    until(lab.seen)
    sweep.kill(), sweep.wait()
    assert not holders(lab.output, only_exposed=True) and not holders(lab.output / "code")
    assert not any(path.is_symlink() for path in lab.output.rglob("*"))


def test_show_and_export_only_name_a_private_file(lab):
    write_private_project(lab)
    (record,) = lab.sweep()
    lab.script(f'"{SECRET} 2"', "private/key.json")
    assert "private/key.json has changed" in (shown := lab.printed("show", record["id"])).partition("Command")[0]
    assert SECRET not in shown.partition("Command")[0]
    lab.printed("export", record["id"], "--out", out := lab.dir.parent / "out")
    assert not holders(out)
    assert all(name in (out / "README.md").read_text() for name in ("base.yaml", "private/key.json", "TOKEN", "KEY"))


def test_a_file_that_has_been_made_private_since_is_not_shown(lab):
    lab.script(f'"{SECRET}"', "key.json"), lab.script("open('key.json')")
    lab.write({"entry": "script.py"})
    lab.sweep()
    lab.script('"new"', "key.json"), (lab.dir / "key.json").chmod(0o600)
    lab.printed("export", "script", "--out", out := lab.dir.parent / "out")
    assert SECRET not in lab.printed("show", "script") and not holders(out)


@pytest.mark.parametrize("name", ["status.json", "lock", "code/mine.py", "aside/mine", "notify.log"])
def test_a_folder_with_a_name_that_isorun_needs_is_refused(lab, name):
    lab.script("mine", f"results/{name}")
    lab.write({"command": "true"}, output="results")
    said = lab.isorun("sweep", "exp.yaml", code=2).stderr
    assert "exp.yaml:1: " in said and name.partition("/")[0] in said
    assert [path.read_text() for path in (lab.dir / "results").rglob("*") if path.is_file()] == ["mine"]


def test_other_files_in_the_output_folder_stay(lab):
    mine = ["results/snapshots/1000.pt", "results/logs/train.log", "results/report.html"]
    for name in mine:
        lab.script("mine", name)
    lab.write({"command": "true"}, output="results", snapshot=True)
    lab.sweep(), lab.sweep("--fresh"), lab.isorun("report", "exp.yaml", code=2)
    assert [(lab.dir / name).read_text() for name in mine] == ["mine"] * 3
