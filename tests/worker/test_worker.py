"""A worker behaves like `python train.py`, and whatever it does, its ending is told truly."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import isorun
from isorun.model.lines import LineBuffer
from isorun.worker import queue

from lab import kinds, statuses, until


def fit(lab, body, code=0, **keys):
    header = "import atexit, os, signal, sys, threading, time, isorun\nfrom trainings import *\ndef fit():\n"
    lab.script(header + "".join(f"    {line}\n" for line in body.strip("\n").splitlines()))
    lab.write({"entry": "script.py:fit", **keys})
    (record,) = lab.sweep(code=code)
    assert not lab.survivors()
    return record


def log_of(record):
    return Path(record["attempts"][-1]["log"]).read_text()


@pytest.mark.parametrize(
    "body, error",
    [
        ("raise KeyError('x')", "KeyError: 'x'"),
        ("raise ValueError('\\udc80 bytes')", "ValueError: ? bytes"),
        ("sys.exit('no data')", "exited with code 1; last output: no data"),
        ("os._exit(0)", "the process exited with code 0 before the function returned"),
        ("import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV"),
        ("os.killpg(0, signal.SIGKILL)", "was killed by SIGKILL"),
        ("signal.signal(15, lambda *_: sys.exit()); os.kill(os.getpid(), 15)", "ended early on a SIGTERM"),
        ("signal.signal(15, lambda *_: None); os.kill(os.getpid(), 15)", "ended early on a SIGTERM"),
    ],
)
def test_failures_keep_their_metrics_and_name_their_cause(lab, body, error):
    record = fit(lab, f"isorun.log(loss=0.5)\n{body}", code=1)
    assert (record["status"], record["metrics"]) == ("failed", {"loss": 0.5})
    assert record["error"].startswith(error)


def test_a_traceback_starts_in_the_users_code(lab):
    assert "isorun/worker" not in log_of(fit(lab, "1 / 0", code=1))


@pytest.mark.parametrize("leave", ["raise ValueError('wrapped') from None", "sys.exit(1)"])
def test_a_real_allocator_failure_is_found_behind_another_exception(lab, leave):
    record = fit(lab, f"import torch\ntry: torch.empty(2**60, dtype=torch.uint8)\nexcept RuntimeError: {leave}", code=1)
    assert (record["status"], record["oom"]) == ("oom", "host")


def test_a_timeout_gives_grace_to_save(lab):
    body = "signal.signal(15, lambda *_: (isorun.log(saved=1), sys.exit()))\ntime.sleep(600)"
    record = fit(lab, body, code=1, timeout=2, grace=60)
    assert (record["status"], record["metrics"]) == ("timeout", {"saved": 1})


@pytest.mark.parametrize("line", ["{}; true", "{} 2>&1 | tee out.txt", "trap 'echo bye' TERM; {}; true"])
def test_sigterm_passes_a_wrapper_script(lab, line):
    handler = "signal.signal(15, lambda *_: (time.sleep(0.5), print('saving'), isorun.log(saved=1), sys.exit()))"
    lab.script(f"import isorun, signal, sys, time\n{handler}\ntime.sleep(600)")
    lab.write({"command": ["bash", "-c", line.format('"$0" script.py'), "{python}"], "timeout": 3, "grace": 60})
    (record,) = lab.sweep(code=1)
    assert record["metrics"] == {"saved": 1} and "saving" in log_of(record)


def test_a_command_finds_its_script_from_a_folder_of_its_own(lab):
    lab.script("import isorun, os, sys\nisorun.log(cwd=os.getcwd(), workdir=sys.argv[1])")
    lab.write({"command": "{python} script.py {workdir}", "cwd": "{run_dir}/work"})
    (record,) = lab.sweep()
    assert record["metrics"] == {"cwd": f"{record['dir']}/work", "workdir": str(lab.dir)}


def test_files_that_a_script_overwrites_are_noticed(lab):
    report = """echo '{"loss": 0.%s}' > "$ISORUN_METRICS"\n"""
    lab.script(f"echo first\n{report % 9}sleep 2\n{report % 1}echo last > /dev/stderr", "run.sh")
    lab.write({"command": "sh run.sh"})
    (record,) = lab.sweep()
    assert (record["metrics"], kinds(record)) == ({"loss": 0.1}, [])


def test_a_thread_that_never_ends_costs_neither_the_result_nor_the_exit_hooks(lab):
    body = "threading.Thread(target=time.sleep, args=[600]).start()\natexit.register(see, hook=1)\nreturn 4"
    record = fit(lab, body, exit_timeout=0.5)
    assert (record["metrics"], kinds(record), len(lab.seen())) == ({"result": 4}, ["exit_timeout"], 1)


def test_nothing_is_lost_at_exit(lab):
    body = """
import ctypes
HELD.append(open("python.txt", "w")); HELD[-1].write("kept")
libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
class Saver:
    def __del__(self, write=os.write, fd=os.open("del.txt", os.O_CREAT | os.O_WRONLY)): write(fd, b"kept")
HELD.append(Saver())
threading.Timer(0.5, Path("thread.txt").write_text, ["kept"]).start()
atexit.register(isorun.log, at_exit=1)
"""
    assert fit(lab, body)["metrics"] == {"at_exit": 1}
    assert {(lab.dir / f"{name}.txt").read_text() for name in ("python", "c", "del", "thread")} == {"kept"}


def test_the_cap_counts_children_but_not_shared_pages_twice(lab):
    forks = "for _ in range(4):\n    if not os.fork(): {}; time.sleep(2); os._exit(0)\ntime.sleep(2.5)"
    shared = fit(lab, "HELD.append(b'x' * (150 << 20))\n" + forks.format("pass"), host_memory="400MiB")
    assert 150 << 20 < shared["peak_host_bytes"] < 400 << 20
    own = fit(lab, forks.format("HELD.append(b'x' * (150 << 20))"), code=1, host_memory="400MiB", version=2)
    assert (own["status"], own["oom"]) == ("oom", "host")


def test_a_peak_between_samples_is_recorded(lab):
    assert fit(lab, "b'x' * (200 << 20)")["peak_host_bytes"] > 200 << 20


def test_values_become_plain_data(lab):
    body = """
import numpy, torch
isorun.log({"val": {"acc": numpy.float32(0.5)}}, loss=torch.ones(1, requires_grad=True), each=torch.arange(2))
isorun.log(big=torch.ones(5000), model=torch.nn.ReLU(), note="text", bad=-float("inf"))
"""
    record = fit(lab, body)
    assert record["metrics"] == {"val/acc": 0.5, "loss": 1.0, "each": [0, 1], "note": "text", "bad": "-Infinity"}
    assert kinds(record) == ["dropped_value"] * 2


def test_forks_and_threads_log_at_once_without_loss(lab):
    body = """
def chatter(name):
    for step in range(20): isorun.log({name: step, "padding": "x" * 100_000})
import multiprocessing
writers = [multiprocessing.get_context("fork").Process(target=chatter, args=[f"p{n}"]) for n in range(2)]
writers += [threading.Thread(target=chatter, args=[f"t{n}"]) for n in range(2)]
[writer.start() for writer in writers]; [writer.join() for writer in writers]
"""
    fit(lab, body)
    assert len(lab.results("--history")[0]["history"]) == 80


def test_a_script_is_main_and_can_spawn(lab):
    lab.script("VALUE = 3", "sub/helper.py")
    lab.script(
        "import helper, isorun, multiprocessing, sys\n"
        "def child(): isorun.log(child=isorun.current().params['n'])\n"
        "if __name__ == '__main__':\n"
        "    isorun.log(argv=sys.argv[1:], helper=helper.VALUE, start=multiprocessing.get_start_method(True))\n"
        "    process = multiprocessing.get_context('spawn').Process(target=child)\n"
        "    process.start(); process.join(); sys.exit(0)\n",
        "sub/main.py",
    )
    lab.write({"entry": "sub/main.py", "params": {"n": 7}})
    (record,) = lab.sweep()
    assert record["metrics"] == {"argv": ["--n=7"], "helper": 3, "start": None, "child": 7}
    assert record["warnings"] == []


def test_entries_by_module_and_by_config(lab):
    lab.script("def fit(config): return config\ndef unseeded(): return 1", "pack/mod.py")
    lab.write({"entry": "pack.mod:fit", "params": {"a": 1}}, {"entry": "pack.mod:unseeded", "seeds": [3]})
    assert [record["metrics"] for record in lab.sweep()] == [{"a": 1}, {"result": 1}]


def test_seeds_reach_libraries_that_a_script_imports_later(lab):
    lab.script(
        "import isorun, numpy, random, torch\nisorun.log(a=random.random(), b=numpy.random.rand(), c=torch.rand(1))"
    )
    lab.write(
        {"entry": "script.py", "args": "", "seeds": [1, 2]}, {"name": "again", "entry": "script.py", "seeds": [1]}
    )
    one, two, again = (record["metrics"] for record in lab.sweep())
    assert one == again and all(one[name] != two[name] for name in "abc")


def test_a_run_gets_its_folder_and_variables(lab):
    experiment = {"entry": "trainings.py:look", "params": {"n": 1}, "cwd": "{run_dir}", "env": {"TAG": "n={n}"}}
    lab.write(experiment, env={"TOKEN": "s3cret{"})
    (record,) = lab.sweep()
    (seen,) = lab.seen()
    assert seen["cwd"] == record["dir"] == seen["env"]["ISORUN_RUN_DIR"] and not seen["torch"]
    assert [seen["env"][name] for name in ("TAG", "TOKEN", "ISORUN_ATTEMPT")] == ["n=1", "s3cret{", "1"]
    assert not any(b"s3cret" in file.read_bytes() for file in lab.output.rglob("*") if file.is_file())


def test_any_program_can_report_metrics(lab):
    lines = 'cat "$0" > got.json; printf \'%s\\n%s\\n%s\' "$1" "oops" "$2" >> "$ISORUN_METRICS"'
    words = ["sh", "-c", lines, "{params_file}", '{{"a": NaN}}', '{{"b": {{"c": 2}}}}']
    lab.write({"command": words, "params": {"k": [1]}})
    (record,) = lab.sweep()
    assert (record["metrics"], kinds(record)) == ({"a": "NaN", "b/c": 2}, ["dropped_value"])
    assert json.loads((lab.dir / "got.json").read_text()) == {"k": [1]}


def test_a_program_that_cannot_start_fails_alone(lab):
    lab.write({"command": "{program}", "grid": {"program": ["no-such-program", "true"]}})
    records = lab.sweep(code=1)
    assert statuses(records) == ["failed", "ok"] and "could not start no-such-program" in records[0]["error"]
    until(lambda: not lab.survivors())


def test_outside_a_sweep_nothing_happens():
    assert isorun.log(loss=object()) is None and isorun.current() is None


@given(st.lists(st.tuples(st.text(), st.none() | st.integers(0, 8))), st.integers(1, 30))
def test_half_a_message_harms_no_other(messages, chunk):
    stream, whole = b"", []
    for text, cut in messages:
        body = queue.encode({"text": text})
        framed = len(body).to_bytes(4, "big") + b"\x1e" + body + b"\n"
        stream += framed[:cut]
        whole += [body] if cut is None else []
    buffer = LineBuffer()
    lines = [line for at in range(0, len(stream), chunk) for line in buffer.feed(stream[at : at + chunk])]
    assert list(filter(None, map(queue.body_of, lines))) == whole
