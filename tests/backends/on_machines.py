"""Sweeps on two machines that cannot see the project. test_machines.py runs these under tests/rig/machines."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from lab import ISORUN, Lab, kinds, name_of, statuses, until

MACHINES, KIND = Path(os.environ["MACHINES"]), os.environ["MACHINES_KIND"]
WHERE = {"hosts": ["n1", "n2"]} if KIND == "ssh" else {"ray": {}}
LOSS = {"metric": "loss", "goal": "min"}
slow, only_ssh = pytest.mark.slow, pytest.mark.skipif(KIND != "ssh", reason="for ssh")
only_ray = pytest.mark.skipif(KIND != "ray", reason="for Ray")

TRAINING = """
import fcntl, os, pathlib, socket, time, fake_gpu, helper, isorun
SHARED = pathlib.Path(os.environ['SHARED'])
def fit(lr, hold=True):
    folder, held = isorun.current().dir, fake_gpu.alloc(100)
    fcntl.flock(alone := open(SHARED / f'{folder.name}.lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)
    resumed = (folder / 'last.pt').exists()
    (folder / 'last.pt').write_text('begun')
    print('data:', open('data/set.txt').read())
    (SHARED / f'{socket.gethostname()}.{lr}.{os.getpid()}.started').touch()
    while hold and not (SHARED / 'go').exists():
        time.sleep(0.05)
    (folder / 'model.pt').write_bytes(bytes([lr]) * 5_000_000)
    inherited = [os.nice(0), open('/proc/self/oom_score_adj').read().strip(), [n for n in os.environ if 'TOKEN' in n]]
    return {'loss': lr * helper.SCALE, 'resumed': resumed, 'inherited': inherited, 'secret': os.path.exists('.env')}
def test(model):
    return {'byte': open(model, 'rb').read()[-1], 'loss': 0}
"""
TUNE = {"name": "tune", "entry": "t.py:fit", "grid": {"lr": [4, 3, 2, 1, 5]}}
TEST = {
    "name": "test",
    "entry": "t.py:test",
    "after": {"name": "tune", "top": 2},
    "params": {"model": "{parent.dir}/model.pt"},
}


@pytest.fixture
def lab(tmp_path):
    lab = Lab(Path(tempfile.mkdtemp(dir=MACHINES / "hidden")))
    for name, text in {
        "t.py": TRAINING,
        "helper.py": "SCALE = 1",
        "data/set.txt": "hello",
        ".env": "x",
        ".gitignore": "data\n.env",
    }.items():
        lab.script(text, name)
    subprocess.run(["git", "init", "-q", lab.dir], check=True)
    lab.env["MY_TOKEN"] = "of the sweep's shell"
    lab.go, lab.started = (tmp_path / "go").touch, lambda: sorted(path.name for path in tmp_path.glob("*.started"))
    env = {"SHARED": str(tmp_path), "LAB_MARK": lab.env["LAB_MARK"], "ISORUN_LOCK_DIR": str(tmp_path)}
    lab.top = WHERE | {"objective": LOSS, "ship": ["data"], "env": env, "node_timeout": 20}
    yield lab
    until(lambda: not lab.survivors() and not copies())


def copies():
    return list(MACHINES.glob("n?/isorun-*/*"))


def machine(name):
    return psutil.Process(int((MACHINES / f"{name}.pid").read_text()))


def start_four(lab, *experiments, **top):
    lab.write(*experiments or [TUNE], **lab.top | top)
    sweep = lab.start()
    until(lambda: len(lab.started()) == 4, 180)
    return sweep


def test_every_gpu_is_used_a_kill_loses_nothing_and_all_comes_back(lab):
    sweep = start_four(lab, TUNE, TEST)
    assert [name[:2] for name in lab.started()] == ["n1", "n1", "n2", "n2"]
    until(lambda: "data: hello" in lab.printed("logs", "tune lr=4"))
    assert all(folder.parent.stat().st_mode & 0o077 == 0 for folder in copies())
    sweep.kill(), sweep.wait()
    until(lambda: not lab.survivors() and not copies())
    lab.go()
    *tuned, first, second = records = lab.sweep()
    assert [record["metrics"]["resumed"] for record in tuned] == [True] * 4 + [False] and not any(
        map(kinds, records[4:])
    )
    assert [Path(record["dir"], "model.pt").stat().st_size for record in tuned] == [5_000_000] * 5
    assert (first["metrics"]["byte"], second["metrics"]["byte"]) == (1, 2)
    assert tuned[0]["metrics"]["inherited"][:2] == [0, "0"] and tuned[0]["metrics"]["inherited"][2] == []
    assert not tuned[0]["metrics"]["secret"] and all(record["attempts"][-1]["released"] for record in records)
    lab.isorun("export", lab.file, "tune lr=1", "--out", "exported")
    assert [path.read_text() for path in lab.dir.glob("exported/**/helper.py")] == ["SCALE = 1"]


@slow
@pytest.mark.parametrize("snapshot", [True, False])
def test_an_edit_reaches_later_runs_only_without_a_snapshot(lab, snapshot):
    sweep = start_four(lab, snapshot=snapshot)
    lab.script("SCALE = 100", "helper.py"), lab.go()
    assert sweep.wait(120) == 0 and lab.results()[-1]["objective"] == (5 if snapshot else 500)


@slow
def test_calls_early_stopping_failures_and_files_left_in_the_project(lab):
    lab.file = lab.dir / "isorun.yaml"
    lab.file.write_text(json.dumps(lab.top))
    lab.script(
        "import sys, time\nlr = int(sys.argv[1][5:])\nassert lr\nopen('model.txt', 'w').write(str(lr))\n"
        "while True: print('loss', lr), time.sleep(0.1)",
        "s.py",
    )
    lab.isorun("run", "--grid", "lr=0,1", "--set", "early_stop.patience=3", "--", sys.executable, "s.py", code=1)
    failed, stopped = lab.results()
    assert "(s.py:3)" in failed["error"] and (stopped["stopped"], stopped["objective"]) == ("patience", 1)
    assert Path(stopped["dir"], "workdir/model.txt").read_text() == "1"


@slow
@pytest.mark.parametrize("program", ["shell", "python"])
def test_a_stage_finds_what_its_parent_wrote_in_the_project(lab, program):
    lab.script("99", "model.bin")
    write = {
        "shell": ["sh", "-c", "echo {lr} > model.bin; echo loss {lr}"],
        "python": ["python", "-c", "open('model.bin', 'w').write('{lr}'); print('loss', {lr})"],
    }[program]
    read = ["python", "-c", "print('loss', open('model.bin').read())"]
    one_at_a_time = (
        {"hosts": ["n1"], "parallel": 1} if KIND == "ssh" else {"ray": {"gpus": 2, "gpus_per_node": 2}, "parallel": 1}
    )
    tune = {"name": "tune", "command": write, "grid": {"lr": [1, 2]}}
    lab.write(tune, **lab.top | one_at_a_time)
    assert [Path(record["dir"], "workdir/model.bin").read_text().strip() for record in lab.sweep()] == ["1", "2"]
    lab.write(tune, {"name": "test", "after": "tune", "command": read}, **lab.top | one_at_a_time)
    assert [record["objective"] for record in lab.sweep()] == [1, 2, 1, 2]


@slow
def test_a_shared_folder_is_not_copied(lab, tmp_path):
    shared = Lab(tmp_path)
    shared.write({"command": "pwd", "grid": {"n": [1]}, "env": {"N": "{n}"}}, **WHERE)
    assert Path(shared.sweep()[0]["attempts"][0]["log"]).read_text().startswith(str(shared.dir))


@slow
def test_doctor_and_a_path_that_nodes_lack(lab):
    lab.write(TUNE, **lab.top)
    said = lab.isorun("doctor", lab.file).stdout
    assert said.count("GPU 1") == 2 and "with torch" in said
    (lab.dir.parent / "set").mkdir()
    lab.write(TUNE | {"params": {"data": f"{lab.dir.parent}/set"}, "entry": "t.py"}, **lab.top)
    assert f"it has no {lab.dir.parent}/set" in lab.isorun("sweep", lab.file, code=3).stderr
    assert "PROBLEM" in lab.isorun("doctor", lab.file, code=1).stdout


@slow
@only_ssh
def test_hosts_that_are_down_or_lack_something_are_left_out_with_the_reason(lab, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    hosts = ["down", {"name": "n1", "python": str(tmp_path / "bare")}, {"name": "n2", "devices": [1]}]
    lab.write(TUNE, **lab.top | {"hosts": hosts}), lab.go()
    assert {(one["node"], *one["gpus"]) for record in lab.sweep() for one in record["attempts"]} == {("n2", 1)}
    assert "Connection refused" in lab.said and "-m pip install msgspec psutil nvidia-ml-py" in lab.said
    lab.write(TUNE | {"name": "here"}, **lab.top | {"hosts": ["local", "down"]})
    lab.fake_gpus(8)
    assert {record["attempts"][0]["node"] for record in lab.sweep()} == {"local"}
    lab.write(TUNE | {"name": "nowhere"}, **lab.top | {"hosts": ["down"]})
    assert "down cannot be reached" in lab.isorun("sweep", lab.file, code=3).stderr


@slow
@only_ray
@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [("RAY_AUTH_TOKEN", "0" * 64, "the cluster's token"), ("RAY_ADDRESS", "127.0.0.2:1", "isorun starts no cluster")],
)
def test_a_cluster_that_cannot_be_joined_is_explained(lab, variable, value, said):
    lab.write(TUNE, **lab.top)
    lab.env[variable] = value
    assert said in lab.isorun("sweep", lab.file, code=3).stderr


@slow
@only_ray
def test_only_the_gpus_that_are_needed_and_allowed_are_held(lab):
    def free():
        code = "import ray; ray.init(); print(ray.available_resources().get('GPU', 0))"
        return float(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout.split()[-1])

    lab.write(
        TUNE | {"grid": {"lr": [1, 2, 3], "hold": [False]}},
        TUNE | {"grid": {"lr": [9]}},
        **lab.top | {"ray": {"gpus": 2}},
    )
    sweep = lab.start()
    until(lambda: statuses(lab.results()) == ["ok"] * 3 + ["running"] and free() == 3, 120)
    lab.go()
    assert sweep.wait(60) == 0 and lab.console().count("joined") == 2 and until(lambda: free() == 4)


@slow
@pytest.mark.parametrize("how", ["silent", "down"])
def test_a_lost_machines_runs_go_on_elsewhere_from_their_checkpoints(lab, how):
    sweep = start_four(lab, node_timeout=10)
    until(lambda: len(list(lab.output.glob("*/last.pt"))) == 4)
    everything = machine("n1").children(recursive=True)
    link = [one for one in everything if "sshd" in name_of(one) or name_of(one).startswith("ray")]
    for process in link if how == "silent" else [machine("n1")]:
        process.send_signal(signal.SIGSTOP if how == "silent" else signal.SIGKILL)
    until(lambda: "leaving" in lab.console()), until(lambda: statuses(lab.results()).count("running") == 2)
    lab.go()
    try:
        assert sweep.wait(240) == 0
    finally:
        if how == "silent":
            machine("n1").kill()
        subprocess.run([MACHINES / "start", "n1"], check=True)
    moved = [record for record in lab.results() if len(record["attempts"]) == 2]
    assert [record["metrics"]["resumed"] for record in moved] == [True, True]
    lab.write(TUNE | {"name": "after"}, **lab.top)  # which clears away what the lost nodes left
    until(lambda: subprocess.run([*ISORUN, "doctor", lab.file], env=lab.env, capture_output=True).returncode == 0)


@slow
def test_a_gpu_trains_while_large_folders_arrive(lab):
    """The run's folder holds a sparse file, which takes no room here and several seconds to send."""
    big = {"name": "big", "command": ["stat", "-c", "loss %s", "{run_dir}/model.pt"]}
    lab.write(big, **lab.top)
    lab.isorun("sweep", lab.file, code=1)
    with open(Path(lab.results()[0]["dir"], "model.pt"), "wb") as model:
        model.truncate(1 << 30)
    one_gpu = {"hosts": [{"name": "n1", "devices": [0]}]} if KIND == "ssh" else {"ray": {"gpus": 1}}
    lab.write(big, {"name": "other", "command": ["echo", "loss 2"]}, **lab.top | one_gpu)
    said = lab.isorun("sweep", lab.file, "--retry-failed").stderr
    big, other = lab.results()
    assert big["objective"] == 1 << 30 and len(big["attempts"]) == 2 and "folders are being copied" in said
    assert other["attempts"][0]["ended"] <= big["attempts"][1]["started"]


@slow
def test_an_edit_that_keeps_the_size_and_time_reaches_the_nodes(lab):
    read = {"name": "read", "command": ["sh", "-c", "cat data/set.txt"]}
    sweep = start_four(lab, TUNE | {"grid": {"lr": [1, 2, 3, 4]}}, read)
    before = (data := lab.dir / "data/set.txt").stat()
    data.write_text(data.read_text().replace("hello", "jelly"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    lab.go()
    assert sweep.wait(120) == 0 and "jelly" in lab.printed("logs", "read")
