"""A folder with a sweep file, driven through the real command."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

import fake_gpu

ROOT = Path(__file__).parents[2]
ISORUN = [sys.executable, "-m", "isorun"]

# Nearly every test asks for its results, and importing isorun each time would take a sixth of the suite's time.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["isorun.ui.cli", "psutil", "pytest"])


def _run_command(args, folder, env, output):
    from isorun.ui.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(output, os.O_WRONLY), 1)
    main(args)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)
    return value


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def command_of(process):
    """Empty for a process that has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def name_of(process):
    """Empty for a process that has ended since it was listed."""
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def node_of(seen):
    """The node's process above a training. Keepers are its forks, and have its command line."""
    return [one for one in psutil.Process(seen["pid"]).parents() if "isorun.backends.node_main" in one.cmdline()][-1]


def readers_of(node):
    forks, readers = (one for one in node.children() if command_of(one) == node.cmdline()), []
    for one in forks:
        with contextlib.suppress(ProcessLookupError):
            readers += [one] if os.getsid(one.pid) == node.pid else []
    return readers


def waiting_in_a_shell(sequel):
    return {"command": ["sh", "-c", f"\"$0\" -c 'import trainings; trainings.wait()' {sequel}", "{python}"]}


def signal_deepest_first(seen, number):
    """As Slurm does on a busy machine: the training, and its node only once that has seen the run end."""
    training = psutil.Process(seen["pid"])
    keeper, node = [process for process in training.parents() if "isorun.backends.node_main" in process.cmdline()][:2]
    training.send_signal(number)
    until(lambda: is_dead(keeper))
    time.sleep(0.3)
    node.send_signal(number)


def kinds(record):
    return [warning["kind"] for warning in record["warnings"]]


def statuses(records):
    return [record["status"] for record in records]


def most_at_once(spans):
    return max(sum(other["start"] <= span["start"] < other["end"] for other in spans) for span in spans)


class Lab:
    def __init__(self, root):
        self.dir = root / "a lab"
        self.dir.mkdir()
        self.file = self.dir / "exp.yaml"
        self.output = self.dir / "runs/exp"
        self.cards = root / "cards"
        shutil.copy(Path(__file__).with_name("trainings.py"), self.dir)
        unwanted = ("PYTHONUNBUFFERED", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS", "PYTORCH_CUDA_ALLOC_CONF")
        self.env = {name: value for name, value in os.environ.items() if name not in unwanted}
        self.env = {name: value for name, value in self.env.items() if name == "SLURM_CONF" or "SLURM" not in name}
        self.env |= {"LAB_MARK": uuid.uuid4().hex, "CUDA_VISIBLE_DEVICES": "", "ISORUN_LOCK_DIR": str(root)}
        self.env["XDG_STATE_HOME"] = str(root / "state")
        self.env["OMP_WAIT_POLICY"] = "passive"  # torch's idle threads would spin on cores that other tests need

    def fake_gpus(self, *gib, **options):
        del self.env["CUDA_VISIBLE_DEVICES"]
        self.env |= fake_gpu.install(self.cards, gib, **options)

    def driver_state(self, files):
        for name, value in files.items():
            (self.cards / name).write_text(str(value))

    def on_tmpfs(self, folder, size, script):
        """As `shell`, with a small file system at `folder` that only the script sees."""
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("it needs leave to make a mount namespace")
        (self.dir / folder).mkdir(exist_ok=True, parents=True)
        return self.shell(f"mount -t tmpfs -o size={size} none {folder} || exit\n{script}", "unshare", "--mount")

    def sweep_offline(self):
        """For trackers, which call outside hosts by default."""
        offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if not shutil.which("unshare") or subprocess.run([*offline, "true"], capture_output=True).returncode:
            pytest.skip("a tracker is run only in a network namespace of its own, which takes root")
        assert self.start(command=[*offline, *ISORUN, "sweep", self.file]).wait(240) == 0
        return self.results("--history")

    def write(self, *experiments, **top):
        self.file.write_text(yaml.safe_dump({**top, "experiments": list(experiments)}, sort_keys=False))

    def script(self, text, name="script.py"):
        (self.dir / name).parent.mkdir(exist_ok=True, parents=True)
        (self.dir / name).write_text(text)
        # Python trusts its bytecode after an edit of the same size in the same second.
        Path(importlib.util.cache_from_source(self.dir / name)).unlink(missing_ok=True)

    def stand_in(self, program, text):
        """Comes before the real one on PATH."""
        self.script(text, f"bin/{program}")
        (self.dir / "bin" / program).chmod(0o755)
        self.env["PATH"] = f"{self.dir / 'bin'}:{self.env['PATH']}"

    def isorun(self, *args, code=0, **options):
        command = [*ISORUN, *map(str, args)]
        done = subprocess.run(
            command, env=self.env, cwd=self.dir, capture_output=True, text=True, timeout=240, **options
        )
        assert done.returncode == code and "Traceback (most" not in done.stderr, done.stdout + done.stderr
        return done

    def shell(self, script, *wrapper):
        """In it, "$@" is isorun."""
        command = [*wrapper, "bash", "-c", script, "bash", *ISORUN]
        return subprocess.run(command, env=self.env, cwd=self.dir, capture_output=True, text=True, timeout=240)

    def sweep(self, *args, code=0):
        self.said = self.isorun("sweep", self.file, *args, code=code).stderr
        return self.results()

    def results(self, *args, target=None):
        text = self.printed("results", "--format", "json", *args, target=target)
        return json.loads(text, parse_constant=lambda word: 1 / 0)

    def printed(self, command, *args, target=None):
        """The stdout of a command that starts no run, and succeeds."""
        words = list(map(str, [command, target or self.file, *args]))
        with tempfile.NamedTemporaryFile() as printed:
            (process := _FORKS.Process(target=_run_command, args=(words, self.dir, self.env, printed.name))).start()
            process.join(240)
            process.kill()
            assert process.exitcode == 0
            return printed.read().decode()

    def start(self, *args, file=None, command=None, **options):
        with open(self.dir / "console.txt", "a") as console:
            command = command or [*ISORUN, "sweep", file or self.file, *args]
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            return subprocess.Popen(command, env=self.env, cwd=self.dir, **streams | options)

    def console(self):
        return (self.dir / "console.txt").read_text()

    def seen(self):
        """What the trainings saw for themselves."""
        path = self.dir / "seen.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def wake(self):
        (self.dir / "wake").touch()

    def stranger(self, card, mib):
        code = f"import fake_gpu, time; held = fake_gpu.alloc({mib}); print(flush=True); time.sleep(600)"
        env = self.env | {"CUDA_VISIBLE_DEVICES": fake_gpu.uuid(card)}
        process = subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE)
        assert process.stdout.readline()
        return process

    def survivors(self):
        """Every living process that descends from this lab."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("LAB_MARK") == self.env["LAB_MARK"]:
                    found.append(process)
        return found
