"""`isorun run` and `isorun wait`, as a person at a terminal or a script uses them."""

import json
import os
import re
import shutil
import signal
import sys

import pytest

from isorun.store import lock

from lab import ISORUN, ROOT, kinds, statuses, until

SCRIPT = """
import argparse, json, os, time, helper
parser = argparse.ArgumentParser()
parser.add_argument('--lr', type=float, default=1), parser.add_argument('--seed', type=int, default=0)
parser.add_argument('--hold', action='store_true'), parser.add_argument('--batch-size', type=int, default=0)
args = parser.parse_args()
while args.hold and not os.path.exists('wake'):
    time.sleep(0.02)
extra = json.load(open('extra.json')) + float(os.environ.get('EXTRA', 0))
print(f'Val Loss: {helper.SCALE * args.lr + args.batch_size + extra + args.seed % 7 / 1000}')
"""
TRAIN = ["--", sys.executable, "train.py"]


@pytest.fixture
def lab(lab):
    lab.file, lab.output = lab.dir / "isorun.yaml", lab.dir / "runs/isorun"
    lab.script(SCRIPT, "train.py"), lab.script("SCALE = 1", "helper.py"), lab.script("0", "extra.json")
    yield lab
    if lock.live_holder(lab.output):
        lab.isorun("stop")
    until(lambda: not lab.survivors())


def call(lab, *words, code=0):
    return json.loads(lab.isorun("run", "--format", "json", "--min", "val_loss", *words, code=code).stdout)


def values(records):
    return [record["objective"] for record in records]


def start_call(lab, *words):
    return lab.start(command=[*ISORUN, "run", "--min", "val_loss", *words])


def running(lab):
    return (lab.output / "journal.jsonl").exists() and [
        record for record in lab.results() if record["status"] == "running"
    ]


def test_only_an_edit_of_code_that_runs_use_makes_new_runs(lab):
    first = call(lab, "--grid", "lr=1,2", *TRAIN)
    lab.script("# a new file", "plot.py")
    assert call(lab, "--grid", "lr=1,2", *TRAIN) == first and values(first) == [1, 2]
    (lab.dir / "plot.py").unlink()
    assert call(lab, "--grid", "lr=2,3", *TRAIN)[0] == first[1]
    lab.script("SCALE = 10", "helper.py")
    (edited,) = call(lab, "--grid", "lr=1", *TRAIN)
    assert "train version=2 lr=1 " in lab.printed("results") and not any(map(kinds, lab.results()))
    assert "-SCALE = 1\n  +SCALE = 10" in lab.isorun("show", edited["id"]).stdout
    lab.script("SCALE = 1", "helper.py")
    assert call(lab, "--grid", "lr=1,2", *TRAIN) == first and len(lab.results()) == 4


def test_queued_calls_keep_their_code_and_variables_and_private_files_leave_no_copy(lab):
    lab.env["EXTRA"] = "100"
    call(lab, "--detach", *TRAIN, "--hold")
    del lab.env["EXTRA"]
    (
        lab.script("SCALE = 2  # a secret", "helper.py"),
        (lab.dir / "helper.py").chmod(0o600),
        lab.script("10", "extra.json"),
    )
    call(lab, "--detach", *TRAIN)
    lab.env["EXTRA"] = "1000"
    call(lab, "--detach", *TRAIN, "--lr", "2")
    (lab.dir / "helper.py").unlink(), (lab.dir / "train.py").unlink(), lab.script("20", "extra.json")
    lab.isorun("wait", "--timeout", "0.2", code=75)
    lab.wake()
    assert values(json.loads(lab.isorun("wait", "--format", "json").stdout)) == [101, 12, 1014]
    until(lambda: not lock.live_holder(lab.output))
    kept = [path.read_bytes() for path in lab.output.rglob("*") if path.is_file()]
    assert not any(b"a secret" in text or b'EXTRA":' in text for text in kept)


@pytest.mark.parametrize("more", [["--grid", "lr=2,3"], ["--search", "lr=2.0:3.0", "--runs", "3"]])
def test_ctrl_c_cancels_only_its_own_runs_and_the_same_call_goes_on(lab, more):
    lab.file.write_text("parallel: 2")
    first = start_call(lab, *TRAIN, "--hold")
    until(lambda: running(lab))
    second = start_call(lab, *more, *TRAIN, "--hold", "--batch-size", "10")
    until(lambda: len(running(lab)) == 2)
    second.send_signal(signal.SIGINT)
    assert second.wait(60) == 130
    until(lambda: len(running(lab)) == 1)
    lab.wake()
    assert first.wait(60) == 0 and set(statuses(lab.results()[1:])) == {"cancelled"}
    again = call(lab, *more, *TRAIN, "--hold", "--batch-size", "10")
    assert statuses(again) == ["ok"] * (2 if "--grid" in more else 3)


def test_runs_outlive_their_caller_and_a_caller_outlives_the_sweep(lab):
    first = start_call(lab, *TRAIN, "--hold")
    until(lambda: running(lab))
    first.terminate(), first.wait()
    second = start_call(lab, *TRAIN, "--lr", "2")
    until(lambda: lab.output.joinpath("journal.jsonl").read_text().count('"planned"') == 2)
    os.kill(lock.live_holder(lab.output).pid, signal.SIGKILL)
    until(lambda: len(lab.results()[0]["attempts"]) == 2)
    lab.wake()
    assert second.wait(60) == 0 and values(lab.results()) == [1, 2]


@pytest.mark.parametrize("ending", [False, True])
def test_a_call_joins_a_plain_sweep_or_follows_one_that_drains(lab, ending):
    lab.write({"entry": "train.py", "args": "--hold"}, parallel=2)
    sweep = lab.start()
    until(lambda: running(lab))
    if ending:
        lab.isorun("stop", "--drain")
    (queued,) = call(lab, "--detach", *TRAIN, "--lr", "5")
    if ending:
        lab.wake()
    assert values(json.loads(lab.isorun("wait", queued["id"], "--format", "json").stdout)) == [5]
    lab.wake()
    assert sweep.wait(60) == 0


def test_a_wrong_call_changes_nothing_even_if_only_the_machine_shows_it(lab):
    assert "did you mean `train.py`" in lab.isorun("run", "--", sys.executable, "trian.py", code=2).stderr
    assert not lab.file.exists() and not lab.output.exists()
    lab.fake_gpus(8)
    lab.isorun("run", "--set", "gpus=2", *TRAIN, code=2)
    assert not lab.file.exists()
    call(lab, "--detach", *TRAIN, "--hold")
    before = lab.file.read_text()
    assert "GPU" in lab.isorun("run", "--set", "gpus=2", *TRAIN, code=2).stderr and lab.file.read_text() == before


def test_a_refused_flag_gives_the_option_that_cures_it_and_delays_no_later_call(lab):
    grid = ["--grid", "batch_size=1,2,3,4,5,6,7", "--grid", "lr=10"]
    failed = call(lab, *grid, *TRAIN, "--lr", "{lr}", code=1)
    (cure,) = re.findall("try `(.*)`", failed[0]["error"])
    assert "cancelled" in statuses(failed)
    assert values(call(lab, *grid, *cure.split(), *TRAIN, "--lr", "{lr}")) == list(range(11, 18))
    assert statuses(lab.results()[:7]) == statuses(failed)


def test_modules_hydra_and_torchrun(lab):
    lab.script(
        "import hydra\n@hydra.main(version_base=None, config_path='.', config_name='c')\n"
        "def main(c): print('val_loss', c.lr)\nmain()",
        "h.py",
    )
    lab.script("lr: 0", "c.yaml")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]
    for command in ([sys.executable, "h.py"], [sys.executable, "-m", "h", "{overrides}"], torchrun):
        assert values(call(lab, "--grid", "lr=3", "--", *command)) == [3]


def test_a_clone_without_the_output_runs_only_the_code_that_was_meant(lab):
    call(lab, *TRAIN)
    until(lambda: not lock.live_holder(lab.output))
    shutil.rmtree(lab.output)
    assert values(lab.sweep()) == [1]
    shutil.rmtree(lab.output), lab.script("SCALE = 2", "helper.py")
    assert "delete its `code` line" in lab.sweep(code=1)[0]["error"]


def test_the_page_for_scripts_works_as_written(lab):
    lab.stand_in("isorun", f'#!/bin/sh\nexec {sys.executable} -m isorun "$@"')
    lab.stand_in("python", f'#!/bin/sh\nexec {sys.executable} "$@"')
    commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/agents.md").read_text()))
    done = lab.shell(f"set -e\n{commands}")
    assert done.returncode == 0 and '"verdict":"worse"' in done.stdout.replace(" ", ""), done.stderr


def test_another_time_or_an_edited_shell_file_makes_another_run(lab):
    lab.script(". ./vars.sh; while test $1 = 1 -a ! -e wake; do sleep 0.1; done; echo val_loss $K", "go.sh")
    lab.script("K=1", "vars.sh")
    call(lab, "--detach", "--grid", "n=1,2", "--", "sh", "go.sh", "{n}")
    until(lambda: running(lab))
    lab.script("K=2", "vars.sh"), lab.wake()
    assert values(call(lab, "--grid", "n=1,2", "--", "sh", "go.sh", "{n}")) == [2, 2]
    assert "vars.sh has been edited since the call" in lab.results()[1]["error"]
    short, long = (call(lab, "--set", f"early_stop.time={time}", *TRAIN)[0]["id"] for time in ("1h", "2h"))
    assert short != long


TEXT_READER = """
import os, sys, time, numpy
sys.stdout.reconfigure(encoding='utf-8')
while not os.path.exists('wake'):
    time.sleep(0.02)
print('val_loss', sum(float(numpy.loadtxt(name, usecols=0)) for name in sys.argv if name.endswith('.txt')))
"""


def test_queued_calls_keep_their_text_configs_and_no_text_file_is_archived(lab):
    (
        lab.script(TEXT_READER, "train.py"),
        lab.script("10 a_secret", "lego.txt"),
        lab.script("100 a_secret", "configs/a.txt"),
    )
    words = ["--detach", *TRAIN, "--config", "lego.txt", "configs/a.txt"]
    call(lab, *words)
    lab.script("20 a_secret", "lego.txt"), call(lab, *words)
    lab.script("200 a_secret", "configs/a.txt"), lab.script("a log", "train_log.txt"), call(lab, *words)
    lab.script("a longer log", "train_log.txt"), call(lab, *words)
    lab.script("30", "lego.txt"), lab.script("300", "configs/a.txt"), lab.wake()
    records = json.loads(lab.isorun("wait", "--format", "json").stdout)
    assert values(records) == [110, 120, 220] and not any(map(kinds, records))
    until(lambda: not lock.live_holder(lab.output))
    assert not any(b"a_secret" in path.read_bytes() for path in lab.output.rglob("*") if path.is_file())


def test_a_text_file_that_may_be_data_is_read_as_it_is_and_an_edit_is_told(lab):
    lab.script(TEXT_READER, "train.py"), lab.script("1", "large.txt")
    call(lab, "--detach", *TRAIN, "large.txt")
    lab.script("2", "large.txt"), lab.wake()
    call(lab, *TRAIN, "large.txt")
    assert [(record["objective"], kinds(record)) for record in lab.results()] == [(2, ["code_changed"]), (2, [])]


def test_a_text_file_that_a_shell_step_writes_is_never_stale(lab):
    lab.script("0", "split.txt"), lab.script("echo $1 > split.txt", "prep.sh")
    lab.script("import os, sys\nos.system(f'sh prep.sh {sys.argv[1]}')\nprint('val_loss', open('split.txt').read())")
    assert values(call(lab, "--grid", "fold=1,2", "--", sys.executable, "script.py", "{fold}")) == [1, 2]


def test_a_config_that_an_earlier_call_writes_reaches_a_later_one_and_makes_no_version(lab):
    lab.script(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nopen('extra.json', 'w').write('7')\n"
        "while not os.path.exists('wake'): time.sleep(0.02)",
        "prep.py",
    )
    prepare = ["--detach", "--", sys.executable, "prep.py"]
    call(lab, *prepare)
    lab.script("SCALE = 2", "helper.py"), call(lab, "--detach", *TRAIN), lab.script("SCALE = 1", "helper.py")
    lab.script("", "go"), until(lambda: (lab.dir / "extra.json").read_text() == "7")
    call(lab, *prepare), lab.wake()
    assert values(json.loads(lab.isorun("wait", "--format", "json").stdout)) == [None, 9]
