"""`resume`, `config_file` and the placeholders of an attempt."""

import json
import os
from pathlib import Path

import pytest

from isorun.store.checkpoints import newest_matching

from lab import kinds, until

# It saves checkpoints 9 and 10, and waits to be interrupted.
TRAINING = """
import json, os, pickle, sys, time, isorun
run, given = isorun.current(), sys.argv[1:]
print(json.dumps(given), file=open("seen.jsonl", "a"), flush=True)
if given[-1:] != ["--resume=yes"]: isorun.log(size=5)
start = pickle.loads(open(given[-1], "rb").read()) if given else 0
isorun.log(step=start, loss=1.0)
for step in (9, 10) if run.attempt == 1 else ():
    (run.dir / f"step-{step}.pt").write_bytes(pickle.dumps(step))
if run.attempt == 1:
    open("saved", "w")
    time.sleep(600)
"""
RESUME = {"from": "step-*.pt", "args": "--resume {checkpoint}"}


def interrupt(lab, **keys):
    lab.script(TRAINING)
    lab.write({"entry": "script.py", **keys}, objective={"metric": "loss", "goal": "min"})
    sweep = lab.start()
    until((lab.dir / "saved").exists)
    sweep.terminate()
    assert sweep.wait(60) == 143
    return Path(lab.results()[0]["dir"])


@pytest.mark.parametrize("torn, given", [([], [10]), ([10], [10, 9]), ([9, 10], [10, 9, None])])
def test_a_later_attempt_gets_the_newest_checkpoint_that_loads(lab, torn, given):
    folder = interrupt(lab, resume=RESUME)
    for step in torn:
        (folder / f"step-{step}.pt").write_bytes(b"")
    (record,) = lab.sweep()
    paths = [step and f"{folder}/step-{step}.pt" for step in [None, *given]]
    assert lab.seen() == [["--resume", path] if path else [] for path in paths]
    assert [attempt["resumed_from"] for attempt in record["attempts"]] == paths
    assert any("step-9.pt could not be loaded" in one["text"] for one in record["warnings"]) == (None in given)


def test_a_wrong_flag_never_leads_to_starting_over(lab):
    interrupt(lab, resume={"from": "step-*.pt", "args": "--resume=yes"})
    (record,) = lab.sweep(code=1)
    assert len(record["attempts"]) == 2 and "it was resuming from step-10.pt" in record["error"]


def test_starting_over_beside_a_checkpoint_names_resume(lab):
    interrupt(lab)
    (record,) = lab.sweep()
    assert kinds(record) == ["restarted"] and "held step-10.pt, so set `resume`" in record["warnings"][0]["text"]


def test_equal_times_are_told_apart_by_number(tmp_path):
    for step in (900, 1000, 80):
        (tmp_path / f"checkpoint-{step}").mkdir()
        os.utime(tmp_path / f"checkpoint-{step}", ns=(5, 5))
    assert newest_matching(str(tmp_path), "checkpoint-*", ()).path == "checkpoint-1000"
    assert newest_matching(str(tmp_path), "checkpoint-*", [("checkpoint-1000", 5)]).path == "checkpoint-900"
    assert newest_matching(str(tmp_path), "checkpoint-*", [("checkpoint-1000", 4)]).path == "checkpoint-1000"


def test_a_config_file_is_kept_resumes_and_counts_as_code(lab):
    lab.script('{"lr": 0, "out": "", "ckpt": null}', ".hidden/base.json")
    lab.script(
        "import json, sys\nconfig = json.load(open(sys.argv[1]))\nopen(config['out'] + '/last.ckpt', 'w')\n"
        "assert config['ckpt']"
    )
    resume = {"from": "*.ckpt", "params": {"ckpt": "{checkpoint}"}}
    lab.write(
        {
            "entry": "script.py",
            "config_file": ".hidden/base.json",
            "params": {"lr": 1e-5, "out": "{run_dir}"},
            "resume": resume,
        }
    )
    lab.sweep(code=1)
    lab.script('{"lr": 0, "out": "", "ckpt": null, "new": 1}', ".hidden/base.json")
    (record,) = lab.sweep("--retry-failed")
    first, second = (json.loads(Path(attempt["config_file"]).read_text()) for attempt in record["attempts"])
    assert first == {"lr": 1e-5, "out": record["dir"], "ckpt": None}
    assert second == first | {"ckpt": f"{record['dir']}/last.ckpt", "new": 1}
    assert kinds(record) == ["code_changed"] and "base.json" in record["warnings"][0]["text"]


def test_a_base_that_is_spoilt_during_the_sweep_fails_the_run(lab):
    lab.script("n: 0", "base.yaml")
    lab.write(
        {
            "command": ["sh", "-c", "echo 'm: 0' > base.yaml", "{config_file}"],
            "config_file": "base.yaml",
            "grid": {"n": [1, 2]},
        }
    )
    assert "base.yaml has no `n`" in lab.sweep(code=1)[1]["error"]


def test_an_attempts_placeholders_yield_to_params(lab):
    command = "echo {run_id} {experiment} {attempt}"
    lab.write({"name": "a", "command": command}, {"name": "b", "command": command, "params": {"experiment": "mine"}})
    first, second = lab.sweep()
    logs = [Path(record["attempts"][0]["log"]).read_text() for record in (first, second)]
    assert logs == [f"{first['id']} a 1\n", f"{second['id']} mine 1\n"]
