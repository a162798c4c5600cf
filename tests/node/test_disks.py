"""Disks that fill up, and files that are left in /dev/shm."""

import json

import pytest

from lab import kinds, statuses

SWEEP = '"$@" sweep exp.yaml; echo "exit $?" >&2; "$@" results exp.yaml --format json'
SAVES = {
    "python": "with tempfile.NamedTemporaryFile(dir='vol') as file: file.write(bytes(3 << 20)); file.flush(); "
    "os.link(file.name, path)",
    "torch": "import torch; torch.save(torch.ones(3 << 18), path)",
    "numpy": "import numpy; numpy.save(path, numpy.ones(3 << 17))",
    "mapped": "import numpy; numpy.memmap(path, 'u1', 'w+', shape=3 << 20)[:] = 1",
    "quoted": "os.system(f'head -c 3M /dev/zero > {path}') and sys.exit('Os { message: \"No space left on device\" }')",
}


@pytest.mark.parametrize(
    ("library", "program"),
    [*((name, {"entry": "script.py"}) for name in SAVES), ("python", {"command": "{python} script.py {flags}"})],
)
def test_a_full_volume_stops_the_sweep_and_fails_no_run(lab, library, program):
    lab.script(f"import os, sys, tempfile\npath = 'vol/' + sys.argv[1][-1]\n{SAVES[library]}")
    lab.write(program | {"grid": {"n": [1, 2, 3, 4]}})
    done = lab.on_tmpfs("vol", "8m", SWEEP)
    assert statuses(json.loads(done.stdout[done.stdout.index("[\n") :])) == ["ok", "ok", "interrupted", "pending"]
    assert f"the disk at {lab.dir}/vol is full" in done.stderr and "exit 3" in done.stderr


def test_a_quota_stops_the_sweep_and_the_next_start_continues(lab):
    lab.script("import os\nif not os.path.exists('wake'): raise OSError(122, os.strerror(122), '/dev/shm/../x')")
    lab.write({"entry": "script.py", "grid": {"n": [1, 2]}})
    assert statuses(lab.sweep(code=3)) == ["interrupted", "pending"] and "the disk at /dev is full" in lab.said
    lab.wake()
    assert statuses(lab.sweep()) == ["ok", "ok"]


def test_the_first_runs_sizes_warn_under_quiet(lab):
    save = ["sh", "-c", 'head -c 3M /dev/zero > "$0/model" && sleep 1', "{run_dir}", "{n}"]
    lab.write({"command": save, "grid": {"n": list(range(9))}})
    said = lab.on_tmpfs("runs", "8m", '"$@" sweep exp.yaml --quiet').stderr
    assert said.count("make room now") == 1 and said.index("make room now") < said.index("is full")


LEAVES = """
import mmap, os, time
def segment(name, mib):
    with open(f"/dev/shm/{name}", "w+b") as file:
        file.write(bytes(mib << 20))
        file.flush()
        return mmap.mmap(file.fileno(), 0)
kept = [segment(name, 1) for name in ("nccl-Ab12Cd", f"torch_{os.getpid()}_77_0")] + [segment("nccl-my-data", 3)]
open("ready", "w")
while not os.path.exists("wake"): time.sleep(0.05)
time.sleep(0.5)
"""


@pytest.mark.parametrize("ending", ["raise ValueError", "os.kill(os.getpid(), 9)"])
def test_only_a_dead_runs_own_library_segments_are_deleted(lab, ending):
    lab.script(LEAVES + ending)
    lab.write({"entry": "script.py"})
    others = "until [ -e ready ]; do sleep 0.05; done; touch /dev/shm/{nccl-Others,torch_1_2_3} wake"
    done = lab.on_tmpfs("/dev/shm", "64m", f'({others}) & "$@" sweep exp.yaml >&2; LC_ALL=C ls /dev/shm')
    assert done.stdout.split() == ["nccl-Others", "nccl-my-data", "torch_1_2_3"]
    (run,) = lab.results()
    assert kinds(run) == ["shm_left"] and run["warnings"][0]["text"].startswith("3 MiB")


@pytest.mark.parametrize("ending", ["raise ValueError", "time.sleep(600)"])
def test_torch_and_multiprocessing_leave_nothing(lab, ending):
    lab.script(
        "import time, torch\n"
        "from multiprocessing.shared_memory import SharedMemory\n"
        "fork = {'multiprocessing_context': 'fork'}\n"
        "torch.multiprocessing.set_sharing_strategy('file_system')\n"
        "batches = iter(torch.utils.data.DataLoader(torch.ones(50, 100000), 2, num_workers=1, **fork))\n"
        f"kept = next(batches), SharedMemory(create=True, size=2 << 20)\nopen('ready', 'w')\n{ending}"
    )
    lab.write({"entry": "script.py"})
    stop = "until [ -e ready ]; do sleep 0.05; done; sleep 1; kill $!; wait"
    assert not lab.on_tmpfs("/dev/shm", "64m", f'"$@" sweep exp.yaml >&2 & {stop}; ls /dev/shm').stdout
    assert "shm_left" not in kinds(lab.results()[0])
