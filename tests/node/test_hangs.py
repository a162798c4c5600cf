"""Runs that hang: where they are, and when they are ended."""

from pathlib import Path

import pytest

from lab import kinds, statuses, until

DEADLOCK = """
import ctypes, os, isorun
def wait_for_ever():
    ctypes.PyDLL(None).system(b"exec sleep 600")  # it keeps the GIL
def fit():
    print("started")
    if isorun.current().attempt == 1:
        wait_for_ever()
"""


def log_of(run):
    return Path(run["attempts"][0]["log"]).read_text()


@pytest.mark.parametrize(("limit", "start"), [("timeout", "forkserver"), ("stall_timeout", "spawn")])
def test_a_limit_names_the_place_even_in_a_deadlock(lab, limit, start):
    lab.script(DEADLOCK, "träin.py")
    lab.write({"entry": "träin.py:fit", limit: 2, "grace": 1}, start=start)
    (run,) = lab.sweep(code=1)
    assert run["status"] == "timeout" and run["error"].endswith(f"(`{limit}`); it was at träin.py:4, in wait_for_ever")
    assert "line 8 in fit" in log_of(run)


def test_a_dump_does_not_crash_a_run_whose_threads_are_busy(lab):
    lab.script(
        "import copy, os, signal, threading, time\n"
        "def work():\n"
        "    while not done: copy.deepcopy([[[[{'a': [1]}] * 3] * 3] * 3])\n"
        "done, threads = False, [threading.Thread(target=work) for _ in range(3)]\n"
        "[thread.start() for thread in threads]\n"
        "for _ in range(40): os.system(f'kill -URG {os.getpid()}')\n"
        "done = True\n"
    )
    lab.write({"entry": "script.py"})
    assert "line 3 in work" in log_of(lab.sweep()[0])


def test_each_rank_and_forked_child_shows_its_stack(lab):
    lab.script(
        "import os, time\n"
        "def load(): time.sleep(600)\n"
        "def barrier(): time.sleep(600)\n"
        "if os.environ['RANK'] == '1': barrier()\n"
        "os.wait() if os.fork() else load()\n"
    )
    lab.write({"entry": "script.py", "ranks": 2, "stall_timeout": 2})
    (run,) = lab.sweep(code=1)
    places = [
        "rank 0 was at script.py:5",
        "rank 1 was at script.py:3, in barrier",
        "process was at script.py:2, in load",
    ]
    assert all(place in run["error"] for place in places), run["error"]


def test_a_rank_that_raises_during_the_stack_dump_is_not_the_cause(lab):
    lab.script(
        "import os, time, isorun\n"
        "log = next((isorun.current().dir.parent / 'logs').glob('*.log'))\n"
        "while os.environ['RANK'] == '0' or 'Python stack' not in log.read_text(): time.sleep(0.002)\n"
        "raise RuntimeError('CUDA out of memory')\n"
    )
    lab.write({"entry": "script.py", "ranks": 2, "timeout": 1})
    (run,) = lab.sweep(code=1)
    assert (run["status"], run["attempts"][0]["exit_code"]) == ("timeout", -15) and "out of memory" in log_of(run)


def test_printing_or_logging_is_a_sign_of_life(lab):
    loop = "for i in 1 2 3 4 5 6 7 8 9 10; do {}; sleep 0.5; done"
    signs = {"prints": "echo $i", "logs": 'echo "{{\\"i\\": $i}}" >> "$ISORUN_METRICS"', "silent": ":"}
    commands = ({"name": name, "command": ["sh", "-c", loop.format(sign)]} for name, sign in signs.items())
    lab.write(*commands, defaults={"stall_timeout": 3}, parallel=3)
    assert statuses(lab.sweep(code=1)) == ["ok", "ok", "timeout"]


def test_a_stall_is_told_at_once_under_quiet_and_forgotten_if_the_run_goes_on(lab):
    lab.script("import isorun.policy.endings.silence as silence\nsilence.STALL_SECONDS = 2", "short/sitecustomize.py")
    lab.env["PYTHONPATH"] = str(lab.dir / "short")
    lab.script("import os, time\nwhile not os.path.exists('wake'): time.sleep(0.1)\n")
    lab.write({"entry": "script.py"})
    sweep = lab.start("--quiet")
    until(lambda: "logged nothing for" in lab.console())
    assert "it was at script.py:2" in lab.console() and kinds(lab.results()[0]) == ["stalled"]
    lab.wake()
    assert sweep.wait(60) == 0 and lab.console().count("logged nothing") == 1 and not kinds(lab.results()[0])


@pytest.mark.parametrize(
    ("other_rank", "warned"),
    [
        ("time.sleep(600)", ["exit_timeout"]),
        ("signal.signal(15, lambda *_: sys.exit(3)); time.sleep(600)", ["exit_timeout"]),
        ("[(print(n), time.sleep(0.5)) for n in range(10)]", []),
        ("sum(1 for _ in iter(lambda: time.monotonic() < until, False))", []),
    ],
)
def test_after_rank_0_only_idle_ranks_are_stopped(lab, other_rank, warned):
    lab.script(
        f"import os, signal, sys, time\nuntil = time.monotonic() + 5\nif os.environ['RANK'] == '1': {other_rank}"
    )
    lab.write({"entry": "script.py", "ranks": 2, "exit_timeout": 2})
    (run,) = lab.sweep()
    assert kinds(run) == warned and all("rank 1 was at script.py:3" in one["text"] for one in run["warnings"])


@pytest.mark.parametrize("program", [{"entry": "script.py"}, {"command": "{python} script.py"}])
@pytest.mark.parametrize(("line", "error"), [("assert False", "AssertionError"), ("ctypes.string_at(0)", "SIGSEGV")])
def test_a_failure_names_the_users_line(lab, program, line, error):
    lab.script(f"import ctypes, resource\nresource.setrlimit(4, (0, 0))\ndef check():\n    {line}\ncheck()\n")
    lab.write(program, snapshot=True, env={"PYTHONFAULTHANDLER": "1"})
    (run,) = lab.sweep(code=1)
    assert error in run["error"] and run["error"].endswith("(script.py:4, in check)")
