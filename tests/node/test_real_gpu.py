"""`pytest -m gpu`: what only a real GPU and a CUDA build of torch can show. They need one idle GPU."""

import json
import math
import os
import subprocess
import sys

import pynvml
import pytest

from lab import kinds, most_at_once, statuses, until

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

GIB = 1 << 30
TRAININGS = """
import os, signal, time, torch, isorun
from trainings import HELD, see, wait_for_wake

def take(size):
    return torch.ones(int(size), dtype=torch.uint8, device="cuda")

def identify():
    return {"count": torch.cuda.device_count(), "uuid": f"GPU-{torch.cuda.get_device_properties(0).uuid}"}

def fill(share, stay=False):
    cycle = [take(torch.cuda.mem_get_info()[1] * share)]
    cycle.append(cycle)
    HELD.append(cycle)
    see()
    if stay:
        wait_for_wake()

def spike():
    take(1)
    time.sleep(2)
    take(2 << 30)
    torch.cuda.empty_cache()

class Slow(torch.utils.data.Dataset):
    def __len__(self): return 100
    def __getitem__(self, index):
        if index: time.sleep(600)
        return index

def orphan(share):
    fill(share)
    batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=2, multiprocessing_context="fork"))
    next(batches)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="session")
def card():
    """NVML's handle for the first GPU that torch sees."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        pytest.skip("needs an NVIDIA GPU")
    code = "import torch; print(torch.cuda.get_device_properties(0).uuid)"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if asked.returncode:
        pytest.skip("needs a CUDA build of torch")
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{asked.stdout.strip()}")


@pytest.fixture
def lab(lab, card):
    lab.env["CUDA_VISIBLE_DEVICES"] = str(pynvml.nvmlDeviceGetIndex(card))
    lab.script(TRAININGS)
    return lab


def used(card):
    return pynvml.nvmlDeviceGetMemoryInfo(card).used


def releases(records):
    return [attempt["released"] for record in records for attempt in record["attempts"]]


@pytest.mark.parametrize("by_uuid", [False, True])
def test_a_run_sees_exactly_its_card(lab, card, by_uuid):
    uuid = pynvml.nvmlDeviceGetUUID(card)
    if by_uuid:
        lab.env["CUDA_VISIBLE_DEVICES"] = uuid
    lab.write({"entry": "script.py:identify"})
    (record,) = lab.sweep()
    assert (record["metrics"], record["warnings"]) == ({"count": 1, "uuid": uuid}, [])


def test_a_true_cuda_oom_is_its_own_status(lab):
    as_command = {"name": "c", "command": ["{python}", "-c", "import script; script.fill(1.5)"]}
    lab.write({"entry": "script.py:fill", "params": {"share": 1.5}}, as_command)
    assert [(record["status"], record["oom"]) for record in lab.sweep(code=1)] == [("oom", "gpu")] * 2


def test_a_device_side_assert_retires_no_gpu(lab):
    lab.script("import torch\ntorch.ones(2, device='cuda')[torch.tensor([5], device='cuda')].item()", "bug.py")
    lab.write({"entry": "bug.py", "grid": {"n": [1, 2, 3]}}, {"entry": "script.py:identify"})
    records = lab.sweep(code=1)
    assert statuses(records) == ["failed"] * 3 + ["ok"] and "(bug.py:2)" in records[0]["error"]


def test_a_run_that_waits_for_a_kernel_shows_its_stack(lab):
    lab.script("import torch\ntorch.cuda._sleep(10**12)\ntorch.cuda.synchronize()", "spins.py")
    lab.write({"entry": "spins.py", "stall_timeout": 30, "grace": 1})
    (record,) = lab.sweep(code=1)
    assert record["error"].endswith("it was at spins.py:3") and releases([record]) == [True]


def test_leaked_memory_comes_back(lab, card):
    before = used(card)
    lab.write({"entry": "script.py:fill", "grid": {"share": [0.7, 0.8]}})
    records = lab.sweep()
    assert releases(records) == [True, True] and used(card) - before < 64 << 20
    assert 0.8 < records[1]["peak_gpu_bytes"] / pynvml.nvmlDeviceGetMemoryInfo(card).total < 0.95


def test_a_peak_too_brief_for_sampling_is_recorded(lab):
    lab.write({"entry": "script.py:spike"})
    assert 2 * GIB < lab.sweep()[0]["peak_gpu_bytes"] < 4 * GIB


def test_an_orphaned_dataloader_worker_does_not_keep_the_card(lab, card):
    before = used(card)
    subprocess.run([sys.executable, "-c", "import script; script.orphan(0.6)"], cwd=lab.dir, env=lab.env)
    assert used(card) > before + GIB, "without isorun, the orphans hold the dead trainer's memory"
    for orphan in lab.survivors():
        orphan.kill()
    until(lambda: used(card) < before + GIB)

    lab.write({"entry": "script.py:orphan"}, {"entry": "script.py:fill"}, defaults={"params": {"share": 0.6}})
    records = lab.sweep(code=1)
    assert statuses(records) == ["failed", "ok"] and releases(records) == [True, True]
    assert kinds(records[0]) == ["stragglers"] and not lab.survivors()


def test_a_killed_sweep_frees_the_card(lab, card):
    before = used(card)
    lab.write({"entry": "script.py:fill", "params": {"share": 0.5, "stay": True}})
    sweep = lab.start(start_new_session=True)
    until(lab.seen)
    assert used(card) > before + GIB
    os.killpg(sweep.pid, 9)
    until(lambda: used(card) < before + (64 << 20) and not lab.survivors())


WIDE = """
import time, torch, isorun

def fit(batch_size, grad_accum, limit):
    '''The GPU holds about `limit` samples of this model's activations.'''
    rows = int(torch.cuda.mem_get_info()[1] / limit / (8 * 4 * 1024))
    model = torch.nn.Sequential(*(layer for _ in range(3) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())))
    optimizer = torch.optim.Adam(model.cuda().parameters())
    for step in range(3):
        optimizer.zero_grad()
        for _ in range(grad_accum):
            model(torch.ones(batch_size * rows, 1024, device="cuda")).mean().backward()
        optimizer.step()

def fragment():
    piece = torch.cuda.mem_get_info()[0] // 21
    kept = []
    for _ in range(20):  # leaves a small tensor in each large block
        torch.empty(piece, dtype=torch.uint8, device="cuda")
        kept.append(torch.empty(piece * 6 // 10, dtype=torch.uint8, device="cuda"))
    torch.empty(piece * 4, dtype=torch.uint8, device="cuda")

def grow(how):
    kept = []
    for step in range(1, 61):
        size = {"leak": 100, "ratchet": 100 * (step // 4 + 1), "steady": 100}[how] << 20
        activations = torch.ones(size, dtype=torch.uint8, device="cuda")
        kept += [activations] if how == "leak" else []
        time.sleep(0.08)
        del activations
        isorun.log(step=step)
        time.sleep(0.12)
"""


def wide(batch_size, **batch):
    params = {"batch_size": batch_size, "grad_accum": 1, "limit": 100}
    return {"entry": "wide.py:fit", "params": params, "batch": {"param": "batch_size", **batch}}


def test_a_true_oom_is_recovered_with_the_same_effective_batch(lab):
    lab.script(WIDE, "wide.py")
    lab.write(wide(256, accumulate="grad_accum"))
    (record,) = lab.sweep()
    assert record["attempts"][0]["oom"] == "gpu" and kinds(record) == ["batch_split"]
    assert record["used"] == {"batch_size": 64, "grad_accum": 4, "limit": 100}


def test_true_fragmentation_is_cured_by_expandable_segments(lab):
    lab.script(WIDE, "wide.py")
    lab.write({"entry": "wide.py:fragment"})
    first, second = lab.sweep()[0]["attempts"]
    assert first["oom"] == "gpu" and "expandable_segments" in second["reason"]


def test_fit_comes_close_to_the_true_limit_in_five_probes(lab):
    lab.script(WIDE, "wide.py")
    lab.write(wide(2))
    (found,) = json.loads(lab.isorun("find-batch", "exp.yaml", "--format", "json").stdout)
    assert found["probes"] <= 5
    lab.write(wide(math.ceil(found["batch_size"] / 0.85)) | {"batch": None})
    lab.start().wait(200)  # expandable segments may then make it fit
    assert lab.results()[0]["attempts"][0]["oom"] == "gpu"


def test_torchs_counters_tell_a_leak_from_a_ratchet(lab):
    lab.script(WIDE, "wide.py")
    lab.write({"entry": "wide.py:grow", "grid": {"how": ["leak", "ratchet", "steady"]}})
    leak, ratchet, steady = ([one["text"] for one in record["warnings"]] for record in lab.sweep())
    assert "keeps tensors" in leak[0] and "only the peaks rise" in ratchet[0] and steady == []


WARM = """
import sys, time
WARM = "torch" in sys.modules
import torch
from trainings import see

def fit(lr, seconds=0):
    start = time.time()
    held = torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
    torch.optim.Adam([torch.ones(1, requires_grad=True)])
    time.sleep(seconds)
    see(start=start, end=time.time())
    return {"warm": WARM, "draw": torch.rand(1, device="cuda")}

def reduce():
    torch.distributed.init_process_group("nccl")
    torch.distributed.all_reduce(total := torch.ones(1, device="cuda"))
    torch.distributed.destroy_process_group()
    return total
"""


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_warm_workers_can_use_cuda_and_give_it_back(lab, start):
    lab.script(WARM, "warm.py")
    lab.write({"entry": "warm.py:fit", "grid": {"lr": [1, 2, 3]}}, start=start)
    records = lab.sweep()
    assert [record["metrics"]["warm"] for record in records] == [False, True, True] and all(releases(records))
    assert len({record["metrics"]["draw"] for record in records}) == 3


def test_measured_runs_share_a_real_card(lab):
    lab.script(WARM, "warm.py")
    lab.write({"entry": "warm.py:fit", "grid": {"lr": [1, 2, 3, 4]}, "params": {"seconds": 4}, "gpu_memory": "auto"})
    records = lab.sweep()
    assert most_at_once(lab.seen()) == 3 and all(releases(records))
    assert all(2 * GIB < record["peak_gpu_bytes"] < 3.5 * GIB for record in records)


def test_the_doctor_sees_the_memory_come_back(lab):
    printed = lab.isorun("doctor").stdout
    assert printed.count("on the GPU; its child was killed; memory is back") == 2 and "the memory came back" in printed


def test_a_caller_that_holds_the_card_can_still_sweep(lab):
    call = (
        "import isorun, script; script.fill(0.4); assert isorun.sweep([{'entry': script.identify}])[0].status == 'ok'"
    )
    done = subprocess.run(
        [sys.executable, "-c", call], cwd=lab.dir, env=lab.env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "this process holds" in done.stderr, done.stderr


def test_a_rank_can_start_nccl(lab):
    lab.script(WARM, "warm.py")
    lab.write({"entry": "warm.py:reduce", "ranks": 1})
    assert lab.sweep()[0]["metrics"] == {"result": 1.0}


SEARCHED = """
import time, torch, isorun
from trainings import see

def fit(mib):
    start, held = time.time(), torch.ones(mib << 20, dtype=torch.uint8, device="cuda")
    time.sleep(4)
    see(start=start, end=time.time())
    isorun.log(loss=1), isorun.log(loss=float("nan")), time.sleep(600)
"""


def test_a_search_packs_a_real_gpu_and_its_pruned_runs_give_their_memory_back(lab):
    lab.script(SEARCHED, "searched.py")
    search = {"runs": 6, "space": {"mib": {"min": 500, "max": 1000}}}
    experiment = {"entry": "searched.py:fit", "search": search, "early_stop": True, "gpu_memory": "auto"}
    lab.write(experiment, objective={"metric": "loss", "goal": "min"})
    records = lab.sweep()
    assert statuses(records) == ["pruned"] * 6 and releases(records) == [True] * 6 and most_at_once(lab.seen()) > 1


def test_debug_runs_on_the_gpu_and_its_memory_comes_back(lab, card):
    before = used(card)
    lab.script(TRAININGS + "\ndef pause():\n    fill(0.1)\n    breakpoint()\n    pass\n")
    lab.write({"name": "a", "entry": "script.py:pause"})
    assert pynvml.nvmlDeviceGetUUID(card) in lab.isorun("debug", lab.file, "a", input="p identify()\nc\n").stdout
    until(lambda: used(card) < before + GIB // 8)
