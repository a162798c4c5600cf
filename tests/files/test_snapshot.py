"""A snapshot keeps edits of code and config from runs, and changes nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from edits import PROGRAMS, git, sweep_with_edits

from isorun.store.code.project import files_to_keep

from lab import statuses

EDITS = {"pack/model.py": "SCALE = 25", "conf/base.json": '{"k": 7}', "train.py": "broken", "bin/job.sh": "exit 1"}


@pytest.mark.parametrize("how", ["edited", "deleted"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_snapshot_keeps_edits_from_waiting_runs_but_not_new_data(lab, program, how):
    edits = (EDITS if how == "edited" else dict.fromkeys(EDITS)) | {"data/set.bin": "xx"}
    records = sweep_with_edits(lab, PROGRAMS[program], edits, snapshot=True, start="forkserver", preload=["decimal"])
    assert [(one["objective"], one["warnings"]) for one in records] == [(1, []), (2, []), (2, [])]
    assert (lab.dir / "started.txt").exists() and not (lab.output / ".isorun-snapshot").exists()


@pytest.mark.parametrize("program", [{"entry": "script.py"}, {"command": "{python} script.py"}])
def test_an_edit_during_a_run_reaches_no_late_import_source_line_or_spawned_worker(lab, program):
    lab.script("def kernel():\n    return 'as it was'\n", "src/late.py")
    lab.script(
        f"""
import inspect, multiprocessing, subprocess, sys, isorun
sys.path.append({str(lab.dir / "src")!r})  # as an editable install does

def in_worker():
    import late
    return late.kernel()

if __name__ == "__main__":
    subprocess.run("echo broken | tee src/late.py script.py", shell=True)
    import late
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        isorun.log(worker=pool.apply(in_worker), source=inspect.getsource(late.kernel), file=late.__file__)
"""
    )
    lab.write(program, snapshot=True)
    source, file = "def kernel():\n    return 'as it was'\n", str(lab.dir / "src/late.py")
    assert lab.sweep()[0]["metrics"] == {"worker": "as it was", "source": source, "file": file}


def test_what_runs_write_is_as_by_hand_over_several_starts(lab):
    lab.script('"old"', "vocab.json"), lab.script("[]", "results.json"), lab.script("{}", "out/stale.json")
    lab.script(
        """
import json, os, pathlib, shutil
def prepare():
    shutil.rmtree("out"), os.mkdir("out"), pathlib.Path("vocab.json").write_text('"new"')
def fit(n):
    rows = json.load(open("results.json"))
    pathlib.Path("results.json").write_text(json.dumps([*rows, n]))
    return {"vocab": json.load(open("vocab.json")), "out": os.listdir("out")}
"""
    )
    for values in ([1], [1, 2, 3]):
        fit = {"entry": "script.py:fit", "after": "prepare", "grid": {"n": values}}
        lab.write({"entry": "script.py:prepare"}, fit, snapshot=True)
        records = lab.sweep()
    assert [(record["metrics"], record["warnings"]) for record in records[1:]] == [
        ({"vocab": "new", "out": []}, [])
    ] * 3
    assert json.loads((lab.dir / "results.json").read_text()) == [1, 2, 3]


REWRITES = {
    "compiled code": ("vocab.json", "c = ctypes.CDLL(None); c.write(c.creat(b'vocab.json', 420), b'%d' % n, 1)"),
    "a child": ("conf.yaml", "os.system(f'echo {n} > conf.yaml')"),
    "deleted": ("conf.json", "os.path.exists('conf.json') and os.remove('conf.json')"),
    "its folder deleted": ("out/conf.json", "shutil.rmtree('out', ignore_errors=True)"),
}


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("how", REWRITES)
def test_a_run_reads_what_it_has_changed_itself(lab, how, snapshot):
    file, change = REWRITES[how]
    lab.script("9", file)
    reading = f"try: return {{'n': int(open({file!r}).read())}}\n    except OSError: return {{'n': n}}"
    lab.script(f"import ctypes, os, shutil\ndef fit(n):\n    {change}\n    {reading}")
    lab.write({"entry": "script.py:fit", "grid": {"n": [1, 2]}}, snapshot=snapshot)
    assert [(record["metrics"]["n"], record["warnings"]) for record in lab.sweep()] == [(1, []), (2, [])]


def test_a_shell_script_may_write_the_config_of_its_python(lab):
    lab.script("9", "conf.yaml"), lab.script("import isorun\nisorun.log(n=int(open('conf.yaml').read()))")
    lab.script('echo $2 > conf.yaml; "$1" script.py', "job.sh")
    lab.write({"command": "sh job.sh {python} {n}", "grid": {"n": [1, 2]}}, snapshot=True)
    assert [(record["metrics"]["n"], record["warnings"]) for record in lab.sweep()] == [(1, []), (2, [])]


@pytest.mark.parametrize("has_git", [True, False])
def test_data_environments_and_output_are_not_kept(lab, has_git):
    code = ["train.py", "conf/model/a.yaml", "src/pack/net.py", "local.yaml", "trainings.py"]
    other = [
        "env/pyvenv.cfg",
        "env/lib/x.py",
        "wandb/run/code/train.py",
        ".hidden/x.py",
        "old/journal.jsonl",
        "old/a.json",
    ]
    other += [f"labels/{n}.json" for n in range(300)]
    for name in code + other:
        lab.script("", name)
    if has_git:
        lab.script("local.yaml\n", ".gitignore"), git(lab, "init", "-q"), git(lab, "add", "train.py")
    assert {str(path.relative_to(lab.dir)) for path in files_to_keep(lab.dir)} == set(code)


def test_a_sweep_of_format_2_finds_what_its_runs_wrote_in_the_snapshot(lab):
    shutil.copytree(Path(__file__).with_name("format_2_snapshot"), lab.dir, dirs_exist_ok=True)
    (left,) = lab.output.glob("snapshots/**/tokens.txt")
    (left.parent / ".env").symlink_to(lab.dir / "trainings.py")  # as after a kill
    lab.file.write_text(lab.file.read_text().replace("[1]", "[1, 2]"))
    records = lab.sweep()
    assert statuses(records) == ["ok"] * 3 and records[2]["metrics"] == {"read": "prepared"}
    assert [record["warnings"] for record in records] == [[]] * 3
    assert not any(path.is_symlink() for path in lab.output.rglob("*"))
