"""OOM recovery, the finder and growth, end to end. A 16 GiB GPU holds 147 samples of trainings.train."""

import json
import subprocess
import sys

import pytest
import yaml

from lab import ROOT, kinds, statuses, until

SPLIT = {"param": "batch_size", "accumulate": "grad_accum"}


def training(batch=SPLIT, grid=None, **params):
    return {"entry": "trainings.py:train", "params": {"grad_accum": 1, **params}, "batch": batch, "grid": grid}


@pytest.fixture
def card(lab):
    lab.fake_gpus(16)
    return lab


def batches(lab):
    return [(one["batch"], one["accum"]) for one in lab.seen()]


def test_a_late_oom_is_split_and_resumes(card):
    card.write(training(batch_size=128, steps=6, spike_at=4))
    (record,) = card.sweep()
    assert batches(card) == [(128, 1), (64, 2)] and card.seen()[1]["first"] == 4
    assert [attempt["params"]["batch_size"] for attempt in record["attempts"]] == [128, 64]
    assert kinds(record) == ["batch_split"] and "keeps the effective batch" in record["attempts"][1]["reason"]


def test_a_changed_batch_shows_in_every_table_and_is_never_inherited(card):
    card.write(training({"param": "batch_size"}, {"lr": [1, 2]}, batch_size=1024))
    assert [kinds(record) for record in card.sweep()] == [["batch_changed"]] * 2
    assert [batch for batch, _ in batches(card)] == [1024, 512, 256, 84, 1024, 84]
    assert "(used batch_size=84)" in card.isorun("results", "exp.yaml").stdout
    table = card.isorun("results", "exp.yaml", "--format", "csv").stdout
    assert "used.batch_size" in table and "batch_changed" in table


def test_what_was_learnt_survives_a_restart_but_not_new_code(card):
    card.write(training(grid={"lr": [1, 2, 3]}, batch_size=256))
    card.sweep("--only", "*lr=1")
    card.sweep("--only", "*lr=2")
    card.script((card.dir / "trainings.py").read_text() + "HELD.clear()\n", "trainings.py")
    card.sweep()
    assert [batch for batch, _ in batches(card)] == [256, 128, 128, 256, 128]


def test_a_killed_sweep_carries_its_recovery_on(card):
    card.write(training(batch_size=256, per_sample=70, spike_at=1, wait=True))
    sweep = card.start()
    until(lambda: len(card.seen()) == 2)
    sweep.kill()
    until(lambda: not card.survivors())
    card.wake()
    card.sweep()
    assert batches(card) == [(256, 1), (128, 2), (128, 2), (64, 4)]


def test_the_final_word_gives_need_room_company_and_advice(card):
    card.write(training(None, batch_size=256))
    error = card.sweep(code=1)[0]["error"]
    assert error.startswith("out of GPU memory: it needed at least 15.9 GiB, the GPU has 15.8 GiB, and nobody else")
    assert "adding `batch`" in error and "CUDA out of memory" in error


@pytest.mark.parametrize("host_pids", [False, True], ids=["host", "container"])
def test_a_run_that_an_intruder_crowded_out_waits_and_is_unchanged(lab, host_pids):
    lab.fake_gpus(16, host_pids=host_pids)
    lab.write(training(batch_size=70, spike_at=1, wait=True))
    sweep = lab.start()
    until(lambda: any(lab.output.glob("*/step.txt")))
    stranger = lab.stranger(0, 1500)  # too little for `busy_above`
    lab.wake()
    until(lambda: "crowded out" in lab.console())
    stranger.kill()
    assert sweep.wait(60) == 0 and batches(lab) == [(70, 1), (70, 1)]


def test_a_bigger_card_is_tried_before_a_smaller_batch(lab):
    lab.fake_gpus(16, 40)
    lab.write(training(batch_size=512))
    attempts = lab.sweep()[0]["attempts"]
    assert [(one["gpus"], one["params"]["batch_size"]) for one in attempts] == [([0], 512), ([1], 512), ([1], 256)]


@pytest.mark.parametrize(
    "settings, then",
    [
        ({}, ["expandable_segments:True"]),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, ["max_split_size_mb:64,expandable_segments:True"]),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, []),
    ],
)
def test_fragmentation_adds_to_the_users_settings(card, settings, then):
    message = "CUDA out of memory. Tried to allocate 1.00 GiB. 4.00 GiB is reserved by PyTorch but unallocated."
    card.script(f"import trainings\ntrainings.look()\nraise RuntimeError({message!r})")
    card.env |= settings
    card.write({"entry": "script.py"})
    card.sweep(code=1)
    assert [one["env"]["PYTORCH_CUDA_ALLOC_CONF"] for one in card.seen()[1:]] == then


def test_a_host_oom_among_neighbours_is_retried_alone(lab):
    lab.script(
        "import isorun, time, trainings\n"
        "def fit(n):\n"
        "    start = time.time(); time.sleep(0.5)\n"
        "    if (n, isorun.current().attempt) == (0, 1): raise MemoryError\n"
        "    trainings.see(n=n, start=start, end=time.time())"
    )
    lab.write({"entry": "script.py:fit", "grid": {"n": [0, 1, 2, 3]}}, parallel=2)
    assert statuses(lab.sweep()[0]["attempts"]) == ["oom", "ok"]
    retried, *others = sorted(lab.seen(), key=lambda one: one["n"])
    assert all(one["end"] < retried["start"] or one["start"] > retried["end"] for one in others)


def found(lab, *args, code=0):
    return json.loads(lab.isorun("find-batch", "exp.yaml", "--format", "json", *args, code=code).stdout)


def test_find_batch_searches_once_per_group_and_kind_of_card_and_leaves_nothing(lab):
    lab.fake_gpus(16, 16, 32)
    lab.write(training({"param": "batch_size"}, {"lr": [1, 2], "per_sample": [100, 200]}, batch_size=2, steps=10**6))
    rows = found(lab)
    assert [(row["params"]["per_sample"], row["batch_size"]) for row in rows] == [
        (100, 140),
        (100, 296),
        (200, 70),
        (200, 148),
    ]
    assert sum(row["probes"] for row in rows) == len(lab.seen()) and not (lab.dir / "runs").exists()


def test_a_command_is_probed_by_its_metrics_and_a_script_by_its_optimizer(card):
    card.script(
        "import sys, time, fake_gpu, isorun\n"
        "held = fake_gpu.alloc(5000 * int(sys.argv[1]))\n"
        "if sys.argv[2] == 'log':\n"
        "    while True: isorun.log(loss=1); time.sleep(0.02)\n"
        "import torch\n"
        "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)\n"
        "while True: optimizer.step()\n"
    )
    programs = {"command": "{python} script.py {b} log"}, {"name": "s", "entry": "script.py", "args": "{b} step"}
    card.write(*programs, defaults={"params": {"b": 2}, "batch": {"param": "b"}})
    assert [row["batch_size"] for row in found(card, "--mode", "binsearch")] == [3, 3]


def test_a_batch_too_large_for_the_data_does_not_count_as_fitting(card):
    card.script("import isorun\ndef fit(b):\n    for step in range(20 // b): isorun.log(step=step)\n    return 1")
    card.write({"entry": "script.py:fit", "params": {"b": 2}, "batch": {"param": "b"}})
    assert found(card, "--mode", "binsearch")[0]["batch_size"] == 20


def test_a_probe_that_was_crowded_out_is_repeated(card):
    card.write(training({"param": "batch_size", "find": "power"}, batch_size=32, spike_at=1, wait=True))
    sweep = card.start()
    until(lambda: any(card.output.rglob("step.txt")))
    stranger = card.stranger(0, 9000)
    card.wake()
    until(lambda: "crowded out" in card.console())
    stranger.kill()
    assert sweep.wait(60) == 0 and [batch for batch, _ in batches(card)] == [32, 32, 64, 128, 64]


def test_where_nothing_fits_a_small_card_the_search_moves_to_a_bigger_one(lab):
    lab.fake_gpus(16, 24)
    lab.write(training({"param": "batch_size", "find": "power"}, batch_size=2, base=17000))
    assert [(one["gpus"], one["params"]["batch_size"]) for one in lab.sweep()[0]["attempts"]] == [([1], 64)]


def test_only_what_worked_is_passed_on(lab):
    lab.fake_gpus(16, 24)
    lab.write(training(grid={"base": [1000, 90000], "lr": [1, 2]}, batch_size=256), parallel=1)
    _, after_split, _, after_giving_up = (record["attempts"][0] for record in lab.sweep(code=1))
    assert (after_split["gpus"], after_giving_up["params"]["batch_size"]) == ([0], 256)


def test_a_checkpoint_from_a_changed_batch_stays_flagged(card):
    card.write(training({"param": "batch_size", "min": 128}, batch_size=256, spike_at=1))
    card.sweep(code=1)
    card.script((card.dir / "trainings.py").read_text().replace("per_sample=100", "per_sample=1"), "trainings.py")
    (record,) = card.sweep("--retry-failed")
    assert record["used"] == record["params"] and kinds(record) == ["batch_changed", "code_changed"]


def test_a_bug_ends_the_search_and_is_the_runs_own_failure(card):
    card.write(training(SPLIT | {"find": "fit"}, batch_size=8, steps="three"))
    (row,) = found(card, code=1)
    assert (row["batch_size"], row["probes"]) == (None, 1) and row["error"].startswith("TypeError")
    assert statuses(card.sweep(code=1)[0]["attempts"]) == ["failed"]


def test_a_sweep_on_two_cards_searches_once_even_across_a_restart(lab):
    lab.fake_gpus(16, 16)
    lab.write(training(SPLIT | {"find": "fit", "effective": 600}, {"lr": [10, 11, 20]}, batch_size=2))
    lab.sweep("--only", "*lr=1?")
    probes = sum(one["probing"] for one in lab.seen())
    records = lab.sweep()
    assert probes == sum(one["probing"] for one in lab.seen()) <= 5
    assert [(record["used"]["batch_size"], record["used"]["grad_accum"]) for record in records] == [(120, 5)] * 3
    assert sorted(path.name for path in lab.output.iterdir() if "train-" not in path.name) == [
        ".isorun-written",
        "code",
        "journal.jsonl",
        "lock",
        "logs",
    ]


def test_find_batch_names_what_it_lacks(lab):
    lab.write(training(None, batch_size=2))
    assert "batch: {param: batch_size}" in lab.isorun("find-batch", "exp.yaml", code=2).stderr
    lab.write(training(batch_size=2))
    assert "set `host_memory`" in lab.isorun("find-batch", "exp.yaml", code=2).stderr


def test_growth_is_reported_while_the_run_is_alive(card):
    card.write(training(None, batch_size=1, leak=20, pause=0.1, steps=700))
    sweep = card.start()
    until(lambda: [(one["status"], kinds(one)) for one in card.results()] == [("running", ["gpu_growth"])])
    sweep.terminate()
    sweep.wait(60)
    assert "would reach the limit of 15.8 GiB in" in card.console()
    samples = json.loads(next(card.output.glob("logs/*.memory.json")).read_text())
    assert max(sample.get("gpu", 0) for sample in samples) > 2 << 30


@pytest.mark.slow
def test_a_split_run_ends_with_the_weights_of_the_unsplit_run(lab):
    (example,) = yaml.safe_load((ROOT / "configs/oom.yaml").read_text())["experiments"]
    example |= {"grid": {"lr": [0.1]}, "params": example["params"] | {"steps": 2}}
    lab.write(example, example | {"name": "whole", "host_memory": None}, workdir=str(ROOT), output=str(lab.output))
    split, whole = lab.sweep()
    assert split["attempts"][0]["oom"] == "host" and split["used"]["grad_accum"] > whole["used"]["grad_accum"] == 1
    compare = "import sys, torch; torch.testing.assert_close(*(torch.load(f'{d}/model.pt') for d in sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", compare, split["dir"], whole["dir"]], check=True)
