"""An ending is recorded once and for good, whichever of isorun's processes dies, and whenever."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from lab import kinds, node_of, statuses, until

ENDS_AS_TOLD = """
import trainings
def fit(how):
    trainings.wait()
    assert how == "ok"
    return {"score": 1}
"""


def test_runs_that_ended_while_the_sweep_was_suspended_are_recorded_at_the_next_start(lab):
    lab.script(ENDS_AS_TOLD)
    lab.write({"entry": "script.py:fit", "grid": {"how": ["ok", "badly"]}}, parallel=2, notify="touch told")
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 2)
    node = node_of(lab.seen()[0])
    sweep.send_signal(signal.SIGSTOP)
    lab.wake()
    until(lambda: len(list(lab.output.glob("logs/*.ending.json"))) == 2)
    node.kill()
    sweep.kill()
    sweep.wait()
    good, bad = lab.sweep("--quiet", code=1)
    assert (good["status"], good["metrics"]) == ("ok", {"loss": 0.5, "score": 1})
    assert bad["error"] == "AssertionError (script.py:5, in fit)"
    assert len(lab.seen()) == 2 and good["seconds"] > 0 and not list(lab.output.glob("logs/*.ending.json"))
    assert "AssertionError" in lab.said and (lab.dir / "told").exists()


def test_metrics_are_kept_although_the_node_never_saw_them(lab):
    lab.script("import isorun, trainings, time\ntrainings.wait()\nisorun.log(late=1)\ntrainings.see()\ntime.sleep(600)")
    lab.write({"entry": "script.py"})
    sweep = lab.start()
    (node := node_of(until(lab.seen)[0])).suspend()
    lab.wake()
    until(lambda: len(lab.seen()) == 2)
    node.kill()
    assert sweep.wait(60) == 3 and lab.results()[0]["metrics"] == {"loss": 0.5, "late": 1}


def test_an_acknowledged_cancel_survives_a_kill(lab):
    lab.script("import signal, trainings\nsignal.signal(15, signal.SIG_IGN)\ntrainings.wait()")
    lab.write({"name": "a", "entry": "script.py", "grace": 600})
    sweep = lab.start()
    until(lab.seen)
    lab.isorun("stop", "exp.yaml", "a")
    sweep.kill()
    sweep.wait()
    assert statuses(lab.results()) == statuses(lab.sweep(code=1)) == ["cancelled"] and len(lab.seen()) == 1


@pytest.mark.parametrize("renames", range(6))
def test_fresh_is_safe_at_any_moment_of_death(lab, renames):
    lab.write({"entry": "trainings.py:fail_until", "params": {"attempt": 1}})
    (old,) = lab.sweep()
    lab.script(
        "import itertools, os, sys\nfrom isorun.ui.cli import main\ncount = itertools.count()\n"
        f"sys.addaudithook(lambda event, _: event == 'os.rename' and next(count) == {renames} and os._exit(9))\n"
        "main(['sweep', 'exp.yaml', '--fresh'])"
    )
    assert lab.start(command=[sys.executable, "script.py"]).wait(60) in (9, 0)
    (new,) = lab.sweep()
    (moved,) = lab.results(target=next((lab.output / "aside").iterdir()))
    assert moved["attempts"][0]["started"] == old["attempts"][0]["started"] != new["attempts"][0]["started"]
    assert [Path(record["dir"], "visits.txt").read_text() for record in (moved, new)] == ["1 ", "1 "]
    assert [len(lab.results("--history", target=Path(one["dir"]).parent)[0]["history"]) for one in (moved, new)] == [
        1,
        1,
    ]


def start_three(lab):
    """Returns once one run is ok and the next is running."""
    lab.write({"entry": "trainings.py:look"}, {"entry": "trainings.py:wait", "grid": {"n": [1, 2]}})
    sweep = lab.start()
    until(lambda: len(lab.seen()) == 2)
    return sweep


def test_a_folder_that_is_replaced_by_its_copy_is_carried_on_with(lab):
    sweep = start_three(lab)
    for file in [file for file in lab.output.rglob("*") if file.is_file()]:
        os.rename(shutil.copy(file, lab.dir / "copy"), file)
    until(lambda: lab.results()[1]["status"] == "running")  # once the new lock file is held
    assert "another isorun" in lab.isorun("sweep", "exp.yaml", code=4).stderr
    lab.wake()
    assert sweep.wait(60) == 0 and statuses(records := lab.results()) == ["ok"] * 3
    assert list(map(kinds, records)) == [[], ["log_erased"], []]


def test_a_deleted_journal_is_rescued(lab):
    sweep = start_three(lab)
    (lab.output / "journal.jsonl").unlink()
    assert sweep.wait(60) == 3 and "was deleted or replaced while the sweep ran" in lab.console()
    (lab.output / "journal.rescued.jsonl").rename(lab.output / "journal.jsonl")
    assert statuses(lab.results()) == ["ok", "interrupted", "pending"]


@pytest.mark.parametrize(
    ("harm", "code", "says"),
    [
        (lambda output: (output / "journal.jsonl").write_text(""), 3, "another program has changed"),
        (lambda output: (output / "lock").unlink(), 4, "its lock was removed"),
        (lambda output: output.rename(output.with_name("stashed")), 4, "was removed"),
    ],
    ids=["an emptied journal", "a deleted lock", "a stashed folder"],
)
def test_other_harm_to_the_folder_stops_the_sweep(lab, harm, code, says):
    sweep = start_three(lab)
    harm(lab.output)
    assert sweep.wait(60) == code and says in lab.console() and not lab.survivors()


def test_ok_is_not_printed_for_what_the_journal_could_not_take(lab):
    lab.write({"entry": "trainings.py:wait"})
    sweep = lab.start()
    until(lab.seen)
    size = (lab.output / "journal.jsonl").stat().st_size
    node_of(lab.seen()[0]).parent().rlimit(psutil.RLIMIT_FSIZE, (size, size))
    lab.wake()
    assert sweep.wait(60) == 3 and " ok " not in lab.console()
    assert statuses(lab.sweep()) == ["ok"] and len(lab.seen()) == 1


def test_a_run_whose_folder_cannot_be_made_fails_alone(lab):
    lab.write({"command": "true", "cwd": "{run_dir}/{prompt}", "grid": {"prompt": ["x" * 300, "short"]}})
    bad, good = lab.sweep(code=1)
    assert (bad["status"], good["status"]) == ("failed", "ok") and "File name too long" in bad["error"]
    assert "File name too long" in lab.isorun("logs", "exp.yaml", bad["id"]).stdout


def test_a_duration_ignores_a_change_of_the_wall_clock(lab):
    lab.script(
        "import os, time\nreal = time.time\ntime.time = lambda: real() + 86400 * os.path.exists('wake')",
        "site/sitecustomize.py",
    )
    lab.env["PYTHONPATH"] = str(lab.dir / "site")
    lab.write({"command": "touch wake"})
    assert 0 <= lab.sweep()[0]["seconds"] < 3600


@pytest.mark.parametrize(
    "harm",
    [
        "resource.setrlimit(resource.RLIMIT_NOFILE, (1, 1))",
        "shutil.rmtree(os.path.dirname(os.environ['ISORUN_METRICS']))",
        "os.environ.clear()",
    ],
)
def test_a_training_that_can_open_nothing_still_logs(lab, harm):
    lab.script(f"import isorun, os, resource, shutil, time\ntime.sleep(1)\n{harm}\nisorun.log(kept=1)")
    lab.write({"entry": "script.py"})
    assert lab.sweep()[0]["metrics"] == {"kept": 1}


def test_a_cancel_while_the_node_comes_up_stands(lab):
    lab.write({"name": "a", "entry": "trainings.py:look"}, {"name": "b", "command": "true"})
    lab.sweep("--only", "b")
    lab.script(
        "import os, sys, time\nwhile 'isorun.backends.node_main' in sys.orig_argv and not os.path.exists('wake'):\n"
        "    open('up', 'w').close(); time.sleep(0.05)",
        "site/sitecustomize.py",
    )
    lab.env["PYTHONPATH"] = str(lab.dir / "site")
    sweep = lab.start()
    until((lab.dir / "up").exists)
    lab.isorun("stop", "exp.yaml", "a")
    lab.wake()
    assert sweep.wait(60) == 1 and statuses(lab.results()) == ["cancelled", "ok"]


def test_too_many_ranks_for_the_file_limit_fail_alone(lab):
    lab.write({"command": "true", "ranks": 40}, {"name": "small", "command": "true"})
    assert lab.shell('ulimit -n 40; "$@" sweep exp.yaml').returncode == 1
    assert statuses(records := lab.results()) == ["failed", "ok"] and "raise `ulimit -n`" in records[0]["error"]
