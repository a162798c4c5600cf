"""No pattern, terminal, git or frozen process holds up a sweep."""

import os
import pty
import signal
import termios

import psutil
import pytest

from lab import is_dead, kinds, node_of, readers_of, statuses, until

EXPONENTIAL = r"(?:\w+\s?)+: (\S+)"
SLOW_LINE = "loading_pretrained_weights_from_the_checkpoint_folder_now"


def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    return reader, writer


def test_a_slow_pattern_is_cut_off_and_still_reads_the_lines_that_it_is_for(lab):
    script = f"for n in $(seq 200); do echo {SLOW_LINE}; echo loss: 0.$n; done; sleep 600"
    slow = {"name": "slow", "command": ["sh", "-c", script], "metrics": {"loss": EXPONENTIAL}}
    lab.write(slow, {"command": "sleep 600"}, defaults={"timeout": 2, "grace": 1}, parallel=2)
    first, second = lab.sweep(code=1)
    assert statuses([first, second]) == ["timeout"] * 2
    assert (first["metrics"], kinds(first)) == ({"loss": 0.2}, ["slow_pattern"])
    assert len(lab.results("--history")[0]["history"]) == 200 and lab.said.count("was too slow") == 1


def test_an_ordinary_pattern_on_a_long_log_skips_nothing(lab):
    lab.script("for step in range(50_000): print(f'epoch 1 step {step} of many: {1 / (step + 1)} loss, all is well')")
    lab.write({"entry": "script.py", "metrics": {"loss": r"(\S+) loss"}})
    (record,) = lab.sweep()
    assert (record["metrics"], record["warnings"]) == ({"loss": 1 / 50_000}, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_finished_run_stays_finished_while_its_log_is_being_read(lab, number):
    lab.script(f"import trainings\nprint('loss: 1', *['{SLOW_LINE}'] * 300, 'loss: 2', sep='\\n')\ntrainings.see()")
    lab.write({"name": "a", "entry": "script.py", "metrics": {"loss": EXPONENTIAL}, "grace": 0})
    sweep = lab.start()
    until(lambda: list(lab.output.glob("logs/*.ending.json")))
    sweep.send_signal(number)
    sweep.wait(60)
    (record,) = lab.sweep()
    assert (record["status"], record["metrics"], len(lab.seen())) == ("ok", {"loss": 2}, 1)
    assert kinds(record) == ["slow_pattern"]


def test_a_reader_that_is_killed_is_replaced_without_loss_or_repeats(lab):
    lab.script("import isorun, trainings\nprint('x 1')\ntrainings.wait()\nprint('x 2')\nisorun.log(loss=0.25)")
    lab.write({"entry": "script.py", "metrics": {"x": r"x (\d)"}})
    sweep = lab.start()
    (reader,) = readers_of(node_of(until(lab.seen)[0]))
    until(lambda: "x" in lab.results()[0]["metrics"])
    reader.kill()
    lab.wake()
    assert sweep.wait(60) == 0
    (record,) = lab.results("--history")
    assert (record["metrics"], record["warnings"], len(record["history"])) == ({"x": 2, "loss": 0.25}, [], 4)


def test_an_unread_pipe_stops_neither_the_runs_nor_the_notification(lab):
    lab.write({"entry": "trainings.py:look", "grid": {"n": [1, 2, 3]}}, notify="touch told")
    reader, writer = full_pipe()
    sweep = lab.start(stdout=writer, stderr=writer)
    os.close(writer)
    until((lab.dir / "told").exists)
    assert statuses(lab.results()) == ["ok"] * 3 and sweep.poll() is None
    with open(reader, "rb") as output:
        assert output.read().endswith(b"3 runs: 3 ok\n") and sweep.wait(60) == 0


def test_sigterm_ends_a_sweep_whose_terminal_is_paused(lab):
    lab.write({"entry": "trainings.py:wait"})
    lab.env["TERM"] = "xterm"
    outer, terminal = pty.openpty()
    termios.tcflow(terminal, termios.TCOOFF)  # as Ctrl-S does
    sweep = lab.start(stdout=terminal, stderr=terminal)
    until(lab.seen)
    sweep.terminate()
    assert sweep.wait(60) == 143 and statuses(lab.results()) == ["interrupted"]
    os.close(outer), os.close(terminal)


def test_a_time_limit_ends_a_sweep_whose_early_error_nobody_reads(lab):
    lab.write({"entry": "trainings.py:look"})
    reader, writer = full_pipe()
    assert lab.start("--devices", "5", "--time-limit", "4s", stdout=writer, stderr=writer).wait(60) in (2, 75)
    os.close(reader), os.close(writer)


def test_a_hung_git_delays_no_stop(lab):
    lab.stand_in("git", "#!/bin/sh\ntouch asked; while [ ! -e wake ]; do sleep 0.05; done")
    lab.write({"entry": "trainings.py:look"})
    sweep = lab.start()
    until((lab.dir / "asked").exists)
    sweep.terminate()
    assert sweep.wait(60) == 143 and statuses(lab.results()) == ["pending"]


@pytest.fixture
def hung_driver(lab):
    """Returns a sweep whose node is stuck inside NVML, where not even SIGCONT reaches it, and that node's run."""
    lab.script(
        "import os, sys, time\n"
        "if 'isorun.backends.node_main' in sys.orig_argv:\n"
        "    import pynvml\n"
        "    real = pynvml.nvmlDeviceGetMemoryInfo\n"
        "    def hang(*args):\n"
        "        if os.path.exists('hang'): open('hung', 'w'); time.sleep(600)\n"
        "        return real(*args)\n"
        "    pynvml.nvmlDeviceGetMemoryInfo = hang\n",
        "site/sitecustomize.py",
    )
    lab.fake_gpus(16)
    lab.env["PYTHONPATH"] += f":{lab.dir / 'site'}"
    lab.write({"entry": "trainings.py:litter", "params": {"stay": True}, "grace": 0.5})
    sweep = lab.start()
    keeper = psutil.Process(until(lab.seen)[0]["parent"])
    until(lambda: len(keeper.children(recursive=True)) == 5)
    tree = keeper.children(recursive=True)
    (lab.dir / "hang").touch()
    until((lab.dir / "hung").exists)
    return sweep, tree


def test_runs_die_with_the_sweep_although_their_node_hangs(hung_driver):
    sweep, tree = hung_driver
    sweep.kill()
    assert until(lambda: all(map(is_dead, tree)))


def test_sigterm_ends_a_sweep_whose_node_hangs(lab, hung_driver):
    sweep, _ = hung_driver
    sweep.terminate()
    assert sweep.wait(60) == 143 and statuses(lab.results()) == ["interrupted"]
    until(lambda: not lab.survivors())


def test_suspended_processes_clean_up_when_the_sweep_is_killed(lab):
    lab.write({"entry": "trainings.py:litter", "params": {"stay": True}})
    sweep = lab.start()
    node = node_of(until(lab.seen)[0])
    for process in [node, *node.children()]:
        process.suspend()
    sweep.kill()
    assert until(lambda: not lab.survivors())
