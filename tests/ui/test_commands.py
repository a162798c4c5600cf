import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lab import ISORUN, ROOT, statuses, until

CURVES = """
import isorun
def fit(curve):
    print("training", curve)
    for step, loss in enumerate(curve):
        isorun.log(loss=float(loss), step=step)
"""


@pytest.fixture
def swept(lab):
    lab.script(CURVES)
    curves = [["nan"], [3, 1, 4], [2, 2], [0, "boom"]]
    lab.write({"entry": "script.py:fit", "grid": {"curve": curves}}, objective={"metric": "loss", "goal": "min"})
    lab.sweep(code=1)
    return lab


def order_in(table):
    return [line.split("curve=")[1].split()[0] for line in table.split("\n\n")[0].splitlines()[1:]]


def test_the_table_ranks_finished_runs_and_explains_failures(swept):
    table = swept.isorun("results", "exp.yaml").stdout
    assert order_in(table) == ["[3,1,4]", "[2,2]", '["nan"]', '[0,"boom"]']
    assert "could not convert string to float" in table and "log: runs/exp/logs/fit-" in table
    assert [record["objective"] for record in swept.results()] == ["NaN", 1, 2, 0]
    swept.file.write_text(swept.file.read_text().replace("goal: min", "goal: min\n  at: last"))
    assert [record["objective"] for record in swept.results()] == ["NaN", 4, 2, 0]


def test_sorting_history_and_csv(swept):
    assert [record["metrics"]["loss"] for record in swept.results("--sort", "-loss")] == [4, 2, 0, "NaN"]
    assert "did you mean `loss`" in swept.isorun("results", "exp.yaml", "--sort", "los", code=2).stderr
    assert [point["metrics"]["loss"] for point in swept.results("--history")[1]["history"]] == [3, 1, 4]
    rows = list(csv.DictReader(io.StringIO(swept.isorun("results", "exp.yaml", "--format", "csv").stdout)))
    assert [(row["status"], row["metrics.loss"]) for row in rows[:2]] == [("ok", "NaN"), ("ok", "4.0")]
    long = list(csv.DictReader(io.StringIO(swept.isorun("results", "exp.yaml", "--format=csv", "--history").stdout)))
    assert [(row["step"], row["value"]) for row in long[1:4]] == [("0", "3.0"), ("1", "1.0"), ("2", "4.0")]


def test_a_best_value_from_buggy_code_does_not_rank_the_fixed_run(lab):
    lab.script("import isorun\ndef fit(): isorun.log(loss=0); 1 / 0")
    lab.write({"entry": "script.py:fit"}, objective={"metric": "loss", "goal": "min"})
    lab.sweep(code=1)
    lab.script("def fit(): return {'loss': 0.9}")
    assert lab.sweep("--retry-failed")[0]["objective"] == 0.9


def test_runs_of_one_name_are_told_apart(lab):
    lab.write({"params": {"n": 1, "k": 0}}, {"params": {"n": 2, "k": 0}}, defaults={"entry": "trainings.py:look"})
    assert "look n=2  pending" in lab.isorun("results", "exp.yaml").stdout


def test_logs_by_id_or_label(swept):
    assert swept.isorun("logs", "exp.yaml", swept.results()[2]["id"][:5]).stdout == "training [2, 2]\n"
    assert swept.isorun("logs", "runs/exp", "fit curve=[2,2]").stdout == "training [2, 2]\n"
    assert "fits 4 runs" in swept.isorun("logs", "exp.yaml", "fit", code=2).stderr


def test_following_a_log_ends_with_the_run(lab):
    lab.script("import isorun, trainings\nprint('a')\ntrainings.wait()\nprint('b')\nexit(isorun.current().attempt % 2)")
    lab.write({"entry": "script.py", "retries": 1})
    sweep = lab.start()
    until(lab.seen)
    follower = subprocess.Popen([*ISORUN, "logs", lab.file, "script", "-f"], env=lab.env, stdout=subprocess.PIPE)
    assert follower.stdout.readline() == b"a\n"
    lab.wake()
    assert (follower.stdout.read(), follower.wait(60), sweep.wait(60)) == (b"b\na\nb\n", 0, 0)


def test_only_selects_runs_and_the_exit_code_follows_it(lab):
    lab.write(
        {"name": "good", "entry": "trainings.py:look", "grid": {"n": [1, 2]}}, {"name": "bad", "command": "false"}
    )
    assert statuses(lab.sweep("--only", "bad", code=1)) == ["pending", "pending", "failed"]
    assert statuses(lab.sweep("--only", "*n=2")) == ["pending", "ok", "failed"]
    assert "did you mean `good`" in lab.isorun("sweep", "exp.yaml", "--only", "godo", code=2).stderr


def test_plan_and_results_write_nothing(lab):
    lab.write({"entry": "trainings.py:look", "params": {"n": 1}})
    (run,) = json.loads(lab.isorun("plan", "exp.yaml", "--format", "json").stdout)
    assert run == {"id": lab.results()[0]["id"], "name": "look", "params": {"n": 1}, "status": "pending"}
    assert "pending" in lab.isorun("results", "exp.yaml").stdout and not lab.output.exists()


def test_users_text_stays_text(lab):
    hostile = ["\x1b[2J[red]", "=cmd()", "../../x"]
    lab.write({"name": "../up", "entry": "trainings.py:look", "grid": {"n": hostile}})
    done = lab.isorun("sweep", "exp.yaml")
    assert "\x1b" not in done.stdout + done.stderr and r"\x1b[2J[red]" in done.stdout
    assert {os.path.dirname(record["dir"]) for record in lab.results()} == {str(lab.output)}
    assert "'=cmd()" in lab.isorun("results", "exp.yaml", "--format", "csv").stdout


def test_a_terminal_gets_the_live_view(lab):
    lab.fake_gpus(8)
    lab.env |= {"TERM": "xterm", "COLUMNS": "120"}
    lab.write({"name": "[bold]x", "entry": "trainings.py:wait", "grid": {"n": [1, 2]}})
    ours, theirs = pty.openpty()
    sweep, screen = lab.start(stderr=theirs), bytearray()
    threading.Thread(
        target=lambda: [screen.extend(data) for data in iter(lambda: os.read(ours, 4096), b"")], daemon=True
    ).start()
    until(lambda: all(text in screen for text in (b"Simulated 8GB", b"[bold]x n=1", b"loss=0.5", b"1 waiting")))
    lab.wake()
    assert sweep.wait(60) == 0


def test_init_writes_a_sweep_that_learns_and_overwrites_nothing(lab):
    lab.isorun("init", "new")
    lab.file = lab.dir / "new/exp.yaml"
    assert lab.sweep("--only", "*hidden=128 lr=0.01*")[-1]["metrics"]["accuracy"] > 0.3
    assert "would be overwritten" in lab.isorun("init", "new", code=2).stderr


def test_from_python_without_a_main_guard(lab):
    lab.script(
        "import isorun, math, sys\n"
        "sweep = {'experiments': [{'entry': 'trainings.py:look', 'grid': {'n': range(2)}}]}\n"
        "records = isorun.sweep(sweep, parallel=2)\n"
        "assert [(r.status, r.metrics['score']) for r in records] == [('ok', 0), ('ok', 1)]\n"
        "assert isinstance(records[0], isorun.Record) and 'torch' not in sys.modules\n"
        "try: isorun.sweep([{'entry': 'trainings.py:look', 'params': {'a': math}}])\n"
        "except isorun.SweepError as error: print(error)\n"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=lab.dir, env=lab.env, text=True)
    assert "[0]['params']['a']" in printed and len(lab.seen()) == 2


def test_from_python_ctrl_c_cleans_up_and_raises(lab):
    lab.write({"entry": "trainings.py:wait"})
    code = "import isorun, signal\nsignal.signal(2, signal.default_int_handler)\n"
    code += "try: isorun.sweep('exp.yaml')\nexcept KeyboardInterrupt: exit(7)"
    caller = subprocess.Popen([sys.executable, "-c", code], cwd=lab.dir, env=lab.env)
    until(lab.seen)
    caller.send_signal(signal.SIGINT)
    assert caller.wait(60) == 7 and not lab.survivors() and statuses(lab.results()) == ["interrupted"]


@pytest.mark.slow
def test_the_digits_example_learns(lab):
    lab.isorun("sweep", ROOT / "configs/exp.yaml", "--output", "out", "--only", "*model=cnn train_size=1200 epochs=3*")
    (record,) = (record for record in lab.results(target="out") if record["status"] == "ok")
    assert record["objective"] > 0.9 and os.listdir(record["dir"]) == ["checkpoint.pt"]


@pytest.mark.slow
def test_the_leak_example_grows_in_loops_and_not_under_isorun(lab):
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/examples/leak_demo.py"], env=lab.env, text=True)
    first, *_, last = ([int(cell) for cell in line.split()[1:]] for line in printed.splitlines()[-4:])
    plain, collected, isolated = (after - before for before, after in zip(first, last, strict=True))
    assert plain >= collected > 300 and abs(isolated) < 100


@pytest.mark.parametrize("command", ["plan exp.yaml", "results exp.yaml --history --format csv", "schema", "--help"])
@pytest.mark.parametrize(("redirect", "code"), [(">/dev/full", 3), (">&-", 0), (">&- 2>&- <&-", 0)])
def test_a_full_or_closed_stdout_gives_no_traceback(lab, command, redirect, code):
    lab.write({"command": "true"})
    done = lab.shell(f'"$@" {command} {redirect}')
    assert done.returncode == code and "Traceback" not in done.stderr
    assert ("the output cannot be written: No space left" in done.stderr) == (code == 3)


@pytest.mark.parametrize("redirect", [">/dev/full 2>&1", ">&- 2>&- <&-"])
def test_a_sweep_needs_no_streams(lab, redirect):
    lab.write({"entry": "trainings.py:look"})
    assert lab.shell(f'"$@" sweep exp.yaml {redirect}').returncode == 0 and statuses(lab.results()) == ["ok"]


@pytest.mark.parametrize("limit", [6, 9, 12, 16, 22, 30])
def test_a_low_file_limit_is_named_and_burns_no_run(lab, limit):
    lab.write({"entry": "trainings.py:look", "grid": {"n": list(range(8))}}, parallel=8)
    done = lab.shell(f'ulimit -n {limit}; "$@" sweep exp.yaml')
    assert done.returncode == 3 and "raise `ulimit -n`" in done.stderr and "Traceback" not in done.stderr
    assert statuses(lab.sweep()) == ["ok"] * 8


@pytest.mark.parametrize("form", ["table", "json", "csv"])
def test_a_history_streams(lab, form):
    lab.write({"command": "true"})
    (record,) = lab.sweep()
    peaks = []
    for points in (1, 100_000):
        Path(record["attempts"][0]["log"]).with_suffix(".metrics.jsonl").write_text('{"loss": 0.5}\n' * points)
        with open(lab.dir / "history", "w") as output:
            process = lab.start(command=[*ISORUN, "results", "exp.yaml", "--history", "--format", form], stdout=output)
        peaks.append(os.wait4(process.pid, 0)[2].ru_maxrss << 10)
        assert (lab.dir / "history").read_text().count("0.5") == points
    assert peaks[1] < peaks[0] + (5 << 20)
