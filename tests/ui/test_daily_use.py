"""Stages from end to end, and the commands around a sweep: status, show, debug, tables and clean."""

import csv
import json
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import isorun
from isorun.model.entries import RunCancelled, RunPlanned
from isorun.store.journal import JournalReader, write_journal

from lab import ISORUN, statuses, until

STAGES = """
import isorun
def train(width, seed=0):
    (isorun.current().dir / "model.pt").write_text(str(width))
    return {"grad_norm": 1, "width": 0, "loss": abs(width - 16) + seed / 8, "val_acc": width / 100}
def test(checkpoint):
    return {"score": int(open(checkpoint).read())}
"""
LOSS = {"metric": "loss", "goal": "min"}


def write_stages(lab, widths):
    lab.script(STAGES)
    train = {"name": "a_b|c", "entry": "script.py:train", "grid": {"width": widths}, "seeds": [0, 8]}
    test = {"name": "test", "entry": "script.py:test", "params": {"checkpoint": "{parent.dir}/model.pt"}}
    lab.write(train, test | {"after": {"name": "a_b|c", "top": 1}}, objective=LOSS, parallel=2)


def test_stages_end_in_tables_and_follow_a_new_best(lab):
    write_stages(lab, [8, 20])
    assert "test: 1 run for each run of the best setting of a_b|c; it waits" in lab.isorun("plan", lab.file).stdout
    printed = lab.isorun("sweep", lab.file, "--format", "markdown").stdout
    assert re.sub(" +", " ", printed).endswith("| test | 20 | 2 | 20 ± 0 |\n")
    assert "| a\\_b\\|c | 20 | 2 | 4.50 ± 0.71 | 0.2 ± 0 | 0 ± 0 |" in re.sub(" +", " ", printed)
    latex = lab.printed("results", "--group", "--top", 1, "--format", "latex", "--columns", "name,params.width,loss")
    assert r"a\_b\textbar{}c & 20 & 4.50 $\pm$ 0.71 \\" in re.sub(" +", " ", latex)
    rows = list(csv.DictReader(lab.printed("results", "--group", "--format", "csv", "--sort", "-loss").splitlines()))
    assert (rows[0]["params.width"], rows[0]["objective.mean"], rows[0]["count"]) == ("8", "8.5", "2")
    assert lab.results("--group", "--only", "test")[0]["metrics.score"] == {"mean": 20, "deviation": 0, "count": 2}
    assert "both a param and a metric" in lab.isorun("results", lab.file, "--columns", "width", code=2).stderr

    write_stages(lab, [8, 20, 16])
    assert [record["metrics"]["score"] for record in lab.sweep() if record["parent"]] == [16, 16]
    assert "runs of `test` are superseded" in lab.said
    old = [record for record in isorun.results(lab.output) if record.metrics.get("score") == 20]
    assert [[warning.kind for warning in record.warnings] for record in old] == [["superseded"]] * 2

    *_, parent, _, child = lab.results()
    assert statuses(lab.sweep("--fresh", "--only", parent["id"]))[-2:] == ["ok", "pending"], "its child is stale"
    assert not Path(child["dir"]).exists()


def test_clean_spares_the_best_the_needed_and_what_links_lead_to(lab):
    write_stages(lab, [8, 20, 16])
    lab.sweep("--only", "*width=8*", "--only", "*width=20*")
    assert "Nothing to delete" in lab.isorun("clean", lab.file, "--keep", 0, "--yes").stderr, (
        "a stage has yet to choose"
    )
    folders = [Path(record["dir"]) for record in lab.sweep()]
    lab.script("data", "outside/kept.pt")
    (folders[0] / "link.pt").symlink_to(lab.dir / "outside")
    (folders[0] / "notes.txt").touch()
    (folders[1] / "model.pt").unlink()
    folders[1].rmdir()
    folders[1].symlink_to(lab.dir / "outside")
    assert "link.pt, model.pt, notes.txt" in lab.printed("clean", "--keep", 1) and (folders[0] / "model.pt").exists()
    lab.printed("clean", "--keep", 1, "--files", "*.pt", "--yes")
    left = [sorted(path.name for path in folder.iterdir()) for folder in folders[:6]]
    assert left == [["notes.txt"], ["kept.pt"], [], [], ["model.pt"], ["model.pt"]]
    assert set(statuses(lab.results())) == {"ok"}


def test_a_detached_sweep_is_seen_alive_and_then_dead(lab):
    lab.fake_gpus(16)
    lab.script("import isorun, time\nisorun.log(loss=0.25)\ntime.sleep(600)")
    lab.write({"entry": "script.py", "gpus": 2})
    assert "needs 2 GPUs" in lab.isorun("sweep", lab.file, "--detach", code=2).stderr
    lab.write({"entry": "script.py", "grid": {"n": [1, 2]}})
    pid = int(re.search(r"detached as pid (\d+)", lab.isorun("sweep", lab.file, "--detach").stderr)[1])
    lab.isorun("sweep", lab.file, "--detach", code=4)
    view = until(lambda: "loss=0.25" in (text := lab.printed("status")) and text)
    assert f"running as pid {pid}" in view and "GPU 0" in view and "1 waiting" in view
    assert "started" in (lab.output / "sweep.log").read_text()
    follower = lab.start(command=[*ISORUN, "status", "--follow", "--format", "json"])
    until(lambda: '"running": true' in lab.console())
    psutil.Process(pid).send_signal(signal.SIGKILL)
    assert follower.wait(60) == 0 and f"dead: pid {pid}" in lab.printed("status")
    last = {
        "file": str(lab.file),
        "output": str(lab.output),
        "running": False,
        "counts": {"interrupted": 1, "pending": 1},
    }
    assert json.loads(lab.console().splitlines()[-2]) == last
    assert statuses(json.loads(lab.printed("plan", "--format", "json"))) == ["interrupted", "pending"]


def test_a_reader_takes_only_what_is_new_and_notices_another_journal(tmp_path):
    plans = [RunPlanned(id=id, name="a", params={}, swept=(), dir=id) for id in "xy"]
    write_journal(tmp_path, plans[:1])
    history = (reader := JournalReader(tmp_path)).update()
    write_journal(tmp_path, [plans[0], RunCancelled(id="x")])
    assert reader.update() is history and history.runs["x"].status == "cancelled"
    write_journal(tmp_path, plans[1:])
    assert list(reader.update().runs) == ["y"]


def test_show_gives_a_line_to_paste_the_codes_difference_and_no_secret(lab):
    lab.script("import json, os, sys\nprint(json.dumps([sys.argv[1:], os.environ['MODE']]))\nsys.exit(3)")
    experiment = {"name": "a", "entry": "script.py", "params": {"title": "it's\n$HOME \x1b é"}, "env": {"MODE": "a b"}}
    lab.write(experiment, env={"TOKEN": "hunter2"})
    (record,) = lab.sweep(code=1)
    lab.script((lab.dir / "script.py").read_text().replace("exit(3)", "exit(0)"))
    shown, as_json = lab.printed("show", "a"), lab.printed("show", "a", "--format", "json")
    assert "-sys.exit(3)\n  +sys.exit(0)" in shown and "hunter2" not in shown + as_json and "\x1b" not in shown
    assert lab.shell(shown.splitlines()[-1]).stdout == Path(record["attempts"][0]["log"]).read_text()
    assert json.loads(as_json)["env"] == {"TOKEN": "$TOKEN", "MODE": "a b"}


def test_debug_takes_a_free_gpu_reaches_pdb_and_leaves_nothing(lab, tmp_path):
    lab.fake_gpus(16, 16)
    stranger = lab.stranger(0, 8000)
    lab.script("""import os, subprocess, isorun
def fit(n):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    (isorun.current().dir / "model.pt").touch()
    breakpoint()
    raise SystemExit(n)
""")
    lab.write({"name": "a", "entry": "script.py:fit", "params": {"n": 6}, "seeds": [1]})
    lab.env["TMPDIR"] = str(scratch := tmp_path / "tmp")
    scratch.mkdir()
    done = lab.isorun("debug", lab.file, "a", code=6, input="p os.environ['CUDA_VISIBLE_DEVICES'] * n\nc\n")
    assert "'111111'" in done.stdout and not lab.output.exists() and not list(scratch.iterdir())
    assert [process.pid for process in lab.survivors()] == [stranger.pid]


def test_the_shell_completes_run_ids(lab):
    lab.write({"name": "a", "command": "true"})
    env = lab.env | {"_ISORUN_COMPLETE": "bash_complete", "COMP_WORDS": "isorun show exp.yaml ", "COMP_CWORD": "3"}
    printed = subprocess.check_output([Path(ISORUN[0]).with_name("isorun")], env=env, cwd=lab.dir, text=True)
    assert printed == f"plain,{lab.results()[0]['id'][:8]}\n"


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_stages_work_from_a_login_node(lab, cluster):
    write_stages(lab, [16])
    lab.file.write_text(lab.file.read_text() + "slurm: {gpus_per_node: 0}\n")
    assert [record["metrics"].get("score") for record in lab.sweep()] == [None, None, 16, 16]
