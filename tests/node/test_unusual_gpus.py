"""GPUs that are broken, or whose driver says something unusual."""

import shutil
import subprocess
import sys

import pytest

import fake_gpu
from lab import most_at_once, statuses

HOLD = """
import json, os, time, fake_gpu
def fit(n, mib=1000, unlisted=0, seconds=0.6):
    start, held = time.time(), fake_gpu.alloc(mib) if mib else None
    with open(os.environ["FAKE_GPU_DIR"] + "/gpu0/unlisted_mib", "w") as file:
        file.write(str(unlisted * n))
    time.sleep(seconds)
    with open("seen.jsonl", "a") as file:
        print(json.dumps({"start": start, "end": time.time()}), file=file)
"""


def holding(lab, gpus, state, params=(), count=2, **keys):
    lab.fake_gpus(*gpus)
    lab.driver_state(state)
    lab.script(HOLD)
    lab.write({"entry": "script.py:fit", "params": dict(params), "grid": {"n": list(range(1, count + 1))}, **keys})


def gpus_of(records):
    return [[attempt["gpus"] for attempt in run["attempts"]] for run in records]


def test_the_drivers_error_count_tells_which_of_a_runs_gpus_is_broken(lab):
    lab.fake_gpus(8, 8, 8)
    lab.driver_state({"gpu1/ecc_errors": 2})
    lab.script("import fake_gpu\nif 1 in fake_gpu.visible(): raise RuntimeError('CUDA error: uncorrectable ECC error')")
    lab.write({"entry": "script.py", "gpus": 2, "grid": {"n": [1, 2]}})
    assert gpus_of(lab.sweep("--quiet")) == [[[0, 1], [0, 2]], [[0, 2]]]
    assert lab.said.count("GPU 1 is out of use") == 1


def test_a_gpu_that_fails_every_run_in_its_own_words_costs_none(lab):
    lab.fake_gpus(8, 8)
    lab.script("import fake_gpu, os, time\nif fake_gpu.visible() == [0]: os._exit(7)\ntime.sleep(1.5)")
    lab.write({"entry": "script.py", "grid": {"n": list(range(6))}})
    assert statuses(lab.sweep()) == ["ok"] * 6 and "GPU 0 is out of use" in lab.said


def test_a_prohibited_gpu_is_left_out(lab):
    holding(lab, (8, 8), {"gpu0/compute_mode": 2})
    assert gpus_of(lab.sweep()) == [[[1]], [[1]]] and "GPU 0 is in Prohibited compute mode" in lab.said
    lab.sweep("--fresh", "--devices", 0, code=3)
    assert "no GPU is left for the waiting runs: GPU 0 is in Prohibited" in lab.said


@pytest.mark.parametrize("state", [{"gpu0/compute_mode": 3, "gpu0/graphics_mib": 4}, {"pid_offset": 4_000_000_000}])
def test_a_display_server_or_garbage_pids_are_not_in_the_way(lab, state):
    holding(lab, (8,), state)
    assert statuses(lab.sweep()) == ["ok", "ok"]


def test_an_mps_server_does_not_block_exclusive_mode(lab):
    holding(lab, (8,), {}, {"mib": 0})
    server = shutil.copy(shutil.which("sleep"), lab.dir / "nvidia-cuda-mps-server")
    code = "import fake_gpu, os, sys; fake_gpu.alloc(1); os.set_inheritable(fake_gpu._contexts[0].fd, True); "
    code += "print(flush=True); os.execv(sys.argv[1], [sys.argv[1], '600'])"
    env = lab.env | {"CUDA_VISIBLE_DEVICES": fake_gpu.uuid(0)}
    with subprocess.Popen([sys.executable, "-c", code, server], env=env, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        lab.driver_state({"gpu0/compute_mode": 3})
        try:
            assert statuses(lab.sweep("--time-limit", 60)) == ["ok", "ok"]
        finally:
            process.kill()


@pytest.mark.parametrize(("state", "mib"), [({"wddm": 1}, 150), ({"numa": 1}, 4000)], ids=["WSL", "GH200"])
def test_memory_that_cannot_be_attributed_holds_up_nothing(lab, state, mib):
    holding(lab, (16,), state, {"unlisted": mib, "seconds": 1.5})
    lab.file.write_text(f"release_timeout: 1\n{lab.file.read_text()}")
    assert [(run["status"], run["attempts"][0]["released"]) for run in lab.sweep()] == [("ok", None)] * 2


def test_a_gpu_without_a_memory_figure_is_shared_by_the_hosts_memory(lab):
    holding(lab, (8,), {"unified": 1}, {"mib": 0, "seconds": 3}, gpu_memory="100MiB")
    assert statuses(lab.sweep()) == ["ok", "ok"] and most_at_once(lab.seen()) == 2
