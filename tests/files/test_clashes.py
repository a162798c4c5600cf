"""No run ends well with a number from another run's file, and sharing that is meant stays silent and parallel."""

import json
from pathlib import Path

import pytest

from lab import kinds, most_at_once, statuses, until

LOSS = {"metric": "loss", "goal": "min"}
# `step` makes two first attempts go in a fixed order. Folders are no files, so they are not watched.
HEADER = """
import json, os, pathlib, pickle, sys, time, isorun
from trainings import see
def step(name, after=None):
    while after and os.environ["ISORUN_ATTEMPT"] == "1" and not os.path.exists(f"steps/{after}"):
        time.sleep(0.01)
    os.makedirs(f"steps/{name}", exist_ok=True)
"""
OVERLAPPING = """
def fit(n):
    step(f"{n} began", after="1 saved" if n == 2 else None)
    save(n)
    step(f"{n} saved")
    step(f"{n} loads", after="2 saved")
    isorun.log(loss=load())
if __name__ == "__main__":
    fit(int(sys.argv[1].partition("=")[2]))
"""
SAVERS = {
    "text": "save = lambda n: pathlib.Path('model.txt').write_text(str(n))\n"
    "load = lambda: int(open('model.txt').read())",
    "renamed": "def save(n):\n    open(f'{n}.tmp', 'w').write(str(n)); os.replace(f'{n}.tmp', 'model.txt')\n"
    "load = lambda: int(open('model.txt').read())",
    "folder": "import shutil\ndef save(n):\n    os.mkdir(f'tmp{n}'); open(f'tmp{n}/model.txt', 'w').write(str(n))\n"
    "    shutil.rmtree('best', ignore_errors=True); os.rename(f'tmp{n}', 'best')\n"
    "load = lambda: int(open('best/model.txt').read())",
    "outside": "save = lambda n: open('../model.txt', 'w').write(str(n))\n"
    "load = lambda: int(open('../model.txt').read())",
    "numpy": "import numpy\nsave = lambda n: numpy.savez('model', w=n)\n"
    "load = lambda: int(numpy.load('model.npz')['w'])",
    "safetensors": "import numpy\nfrom safetensors.numpy import load_file, save_file\n"
    "save = lambda n: save_file({'w': numpy.array([n])}, 'model.safetensors')\n"
    "load = lambda: int(load_file('model.safetensors')['w'][0])",
    "h5py": "import h5py\ndef save(n):\n    with h5py.File('model.h5', 'w') as file: file['w'] = n\n"
    "def load():\n    with h5py.File('model.h5') as file: return int(file['w'][()])",
    "torch": "import torch\nsave = lambda n: torch.save(torch.tensor(n), 'model.pt')\n"
    "load = lambda: torch.load('model.pt').item()",
    "TorchScript": "import torch\ndef save(n):\n    (model := torch.nn.PReLU(init=n)).eval()\n"
    "    torch.jit.trace(model, torch.ones(1)).save('net.pt')\nload = lambda: torch.jit.load('net.pt').weight.item()",
    "a link": "def save(n):\n    (path := isorun.current().dir / 'w.txt').write_text(str(n))\n"
    "    pathlib.Path('latest.txt').unlink(missing_ok=True), os.symlink(path, 'latest.txt')\n"
    "load = lambda: int(open('latest.txt').read())",
    "a child": "import subprocess\n"
    "save = lambda n: subprocess.run([sys.executable, '-c', f'open(\\'model.txt\\', \\'w\\').write(\\'{n}\\')'])\n"
    "load = lambda: int(open('model.txt').read())",
}


def write(lab, body, *experiments, values=(1, 2), **top):
    lab.script(HEADER + body)
    lab.write(*experiments or [{"entry": "script.py:fit", "grid": {"n": list(values)}}], objective=LOSS, **top)


def sweep_two_and_then_all(lab, body, values):
    """In a single sweep, the third run may start before the second's files are checked, and then be repeated too."""
    write(lab, body, values=values[:2])
    lab.sweep()
    write(lab, body, values=values)
    return lab.sweep()


def objectives(records):
    return [record["objective"] for record in records]


@pytest.mark.parametrize("saver", SAVERS)
def test_a_run_whose_model_was_replaced_runs_again(lab, saver):
    write(lab, SAVERS[saver] + OVERLAPPING, parallel=2)
    first, second = lab.sweep()
    assert objectives([first, second]) == [1, 2] and statuses(first["attempts"]) == ["interrupted", "ok"]
    assert second["id"][:8] in first["attempts"][1]["reason"] and len(second["attempts"]) == 1
    assert lab.said.count("only the last run's copy survives") == 1 and "shared_file" in kinds(first)


@pytest.mark.parametrize("snapshot", [False, True])
def test_commands_of_two_experiments_too_and_the_wrong_value_is_nowhere(lab, snapshot):
    runs = ({"name": f"e{n}", "command": "{python} script.py {flags}", "params": {"n": n}} for n in (1, 2))
    write(
        lab, SAVERS["text"] + OVERLAPPING.replace("loss=load()", "loss=-load()"), *runs, parallel=2, snapshot=snapshot
    )
    assert objectives(lab.sweep()) == [-1, -2]
    assert [point["metrics"] for point in lab.results("--history")[0]["history"]] == [{"loss": -1}]


def test_the_repeat_does_not_resume_from_what_the_wrong_weights_gave(lab):
    body = OVERLAPPING.replace(
        "    isorun.log(loss=load())",
        "    kept = isorun.current().dir / 'tuned.txt'\n"
        "    kept.exists() or kept.write_text(str(load()))\n    isorun.log(loss=int(kept.read_text()))",
    )
    write(lab, SAVERS["text"] + body, parallel=2)
    assert objectives(lab.sweep()) == [1, 2]
    assert [path.read_text() for path in lab.output.glob("displaced/*/tuned.txt")] == ["2"]


RESUMING = """
def fit(n):
    state = json.load(open("state.json")) if os.path.exists("state.json") else {"epoch": 0, "w": 1}
    while state["epoch"] < 3:
        state = {"epoch": state["epoch"] + 1, "w": state["w"] * n}
        with open("state.json", "w") as file:
            json.dump(state, file)
        if n == 2 and os.path.exists("pause"):
            step("paused"), time.sleep(600)
    isorun.log(loss=state["w"])
"""


@pytest.mark.parametrize("goes_on", [True, False])
def test_no_run_begins_from_the_state_of_the_one_before_and_each_copy_is_kept(lab, goes_on):
    # The first kind finds its epochs done and only reads; the second trains on from there.
    body = RESUMING.replace('while state["epoch"] < 3', "for _ in range(3)") if goes_on else RESUMING
    saving = body.replace('with open("state.json", "w") as file:\n            json.dump(state, file)', "save(state)")
    loading = saving.replace('json.load(open("state.json"))', "torch.load('last.pt')").replace("state.json", "last.pt")
    script = "import torch\nsave = lambda state: torch.save(state, 'last.pt')" + loading
    records = sweep_two_and_then_all(lab, script, values=(2, 3, 4))
    assert objectives(records) == [8, 27, 64] and [len(record["attempts"]) for record in records] == [1, 2, 1]
    assert (lab.output / "displaced" / records[1]["id"] / "last.pt").exists()
    assert objectives(lab.sweep("--fresh")) == [8, 27, 64]


def test_a_resume_that_finds_another_runs_state_starts_over(lab):
    write(lab, RESUMING, values=(2, 3))
    (lab.dir / "pause").mkdir()
    sweep = lab.start()
    until((lab.dir / "steps/paused").exists)
    sweep.kill(), sweep.wait(), (lab.dir / "pause").rmdir()
    lab.sweep("--only", "fit n=3")
    assert objectives(lab.sweep()) == [8, 27]


def test_a_run_resumes_from_its_own_state_at_a_fixed_path(lab):
    write(lab, RESUMING, values=(2,))
    (lab.dir / "pause").mkdir()
    sweep = lab.start()
    until((lab.dir / "steps/paused").exists)
    sweep.kill(), sweep.wait(), (lab.dir / "pause").rmdir()
    (record,) = lab.sweep()
    assert (record["objective"], len(record["attempts"]), record["warnings"]) == (8, 2, [])


def test_a_run_fails_if_the_users_own_weights_are_gone(lab):
    lab.script("1", "start.txt")
    body = "def fit(n):\n    w = int(open('start.txt').read()) * n\n"
    body += "    open('start.txt', 'w').write(str(w))\n    return {'loss': w}"
    write(lab, body, values=(2, 3))
    first, second = lab.sweep(code=1)
    assert statuses([first, second]) == ["ok", "failed"] and objectives([first, second]) == [2, None]
    assert "start.txt" in second["error"] and "{run_dir}" in second["error"] and not second["metrics"]


def test_a_stage_fails_if_its_parents_model_has_been_overwritten(lab):
    body = SAVERS["text"] + "\ndef fit(n):\n    save(n)\ndef test():\n    return {'loss': load()}"
    write(lab, body, {"entry": "script.py:fit", "grid": {"n": [1, 2]}}, {"entry": "script.py:test", "after": "fit"})
    tests = lab.sweep(code=1)[2:]
    assert (statuses(tests), objectives(tests)) == (["failed", "ok"], [None, 2])


def test_weights_that_are_only_overwritten_are_told_of_once(lab):
    write(lab, SAVERS["torch"] + "\ndef fit(n):\n    save(n)", values=(1, 2, 3))
    records = lab.sweep()
    assert list(map(kinds, records)) == [[], ["shared_file"], []] and "take turns" not in lab.said


SHARED = {
    "a cache that is built once": "os.path.exists('cache.bin') or "
    "(open(f'c{n}', 'w').write('tokens'), os.rename(f'c{n}', 'cache.bin'))\n"
    "    open('cache.bin').read()",
    "a cache that each builds anew": "open(f'c{n}', 'w').write('tokens'), os.rename(f'c{n}', 'vocab.txt')\n"
    "    time.sleep(0.2), open('vocab.txt').read()",
    "a log": "print(n, file=open('all.log', 'a')), open('all.log').read()",
    "a list of results": "time.sleep(n % 2 / 2)\n"
    "    rows = json.load(open('all.json')) if os.path.exists('all.json') else []\n"
    "    pathlib.Path('all.json').write_text(json.dumps([*rows, {'n': n, 'loss': n / 7}]))",
    "a plot": "open('loss.png', 'w').write(str(n))",
    "a database": "import sqlite3; sqlite3.connect('all.db', isolation_level=None).execute(f'create table t{n} (x)')",
}


@pytest.mark.parametrize("what", SHARED)
def test_sharing_that_is_meant_stays_silent_and_parallel(lab, what):
    meet = "step(n), step('on', after=n ^ 1)"  # each pair of runs must be there at once, or the sweep never ends
    body = (
        f"def fit(n):\n    start = time.time()\n    {meet}\n    {SHARED[what]}\n    see(start=start, end=time.time())"
    )
    write(lab, body, values=range(6), parallel=2)
    assert [(len(record["attempts"]), record["warnings"]) for record in lab.sweep()] == [(1, [])] * 6
    assert most_at_once(lab.seen()) == 2


def test_what_a_parent_made_is_for_all_its_children(lab):
    body = SAVERS["text"] + "\ndef prepare():\n    save(7)\ndef fit(n):\n    return {'loss': load() + n}"
    children = {"entry": "script.py:fit", "after": "prepare", "grid": {"n": [1, 2, 3]}}
    write(lab, body, {"entry": "script.py:prepare"}, children, parallel=2)
    records = lab.sweep()
    assert objectives(records[1:]) == [8, 9, 10] and not any(map(kinds, records))


def test_a_file_that_is_mapped_into_memory_is_read_until_the_end(lab):
    body = "import numpy\nheld = []\nload = lambda: int(held[0][0])\n"
    body += "def save(n):\n    held.append(numpy.memmap('buffer.dat', mode='w+', shape=1)), held[0].fill(n)"
    write(lab, body + OVERLAPPING, parallel=2)
    assert objectives(lab.sweep()) == [1, 2]


STATES = {
    "a model by any name": """import torch
def fit(n):
    net = torch.nn.PReLU(init=n)
    net.load_state_dict(torch.load("cnn.pt")) if os.path.exists("cnn.pt") else torch.save(net.state_dict(), "cnn.pt")
    return {"loss": net.weight.item()}""",
    "saved each epoch": """def fit(n):
    state = json.load(open("progress.json")) if os.path.exists("progress.json") else [0, n]
    for state[0] in range(state[0] + 1, 3):
        pathlib.Path("progress.json").write_text(json.dumps(state))
    return {"loss": state[1]}""",
    "with a history": """def fit(n):
    history = pickle.load(open("checkpoint.pkl", "rb")) if os.path.exists("checkpoint.pkl") else []
    pathlib.Path("checkpoint.pkl").write_bytes(pickle.dumps([*history, n]))
    return {"loss": sum(history) + n}""",
    "behind a link": """def fit(n):
    if not os.path.exists("latest"):
        os.makedirs(f"exp/{n}"), pathlib.Path(f"exp/{n}/w").write_text(str(n)), os.symlink(f"exp/{n}", "latest")
    return {"loss": int(open("latest/w").read())}""",
}


@pytest.mark.parametrize("state", STATES)
def test_no_run_takes_anothers_finished_state_for_its_own(lab, state):
    write(lab, STATES[state], values=(1, 2, 3))
    assert objectives(lab.sweep()) == [1, 2, 3] and not any(path.is_symlink() for path in lab.output.rglob("*"))
    assert state != "behind a link" or len(list(lab.dir.glob("exp/*/w"))) == 3


def test_weights_that_every_run_makes_alike_turn_out_to_be_a_cache(lab):
    records = sweep_two_and_then_all(lab, STATES["a model by any name"].replace("init=n", "init=7"), (1, 2, 3, 4))
    assert [len(record["attempts"]) for record in records] == [1, 2, 1, 1]
    assert len(list(lab.output.glob("displaced/*/cnn.pt"))) == 1


def test_a_table_that_each_run_updates_in_every_epoch_stays_whole(lab):
    lab.script('{"by hand": 1}', "results.json")
    body = """import fcntl
def fit(n):
    for epoch in range(4):
        with open("table.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            rows = json.load(open("results.json")) | {f"run {n}": epoch}
            pathlib.Path("results.json").write_text(json.dumps(rows))
        time.sleep(0.05)"""
    write(lab, body, values=range(4), parallel=2, snapshot=True)
    assert [(len(record["attempts"]), record["warnings"]) for record in lab.sweep()] == [(1, [])] * 4
    assert len(json.loads((lab.dir / "results.json").read_text())) == 5


def test_a_checkpoint_is_still_watched_after_many_data_files(lab):
    for number in range(300):
        lab.script("x", f"data/{number}.txt")
    reading = "\nfor path in pathlib.Path('data').iterdir(): path.read_text()\n"
    write(lab, SAVERS["text"] + reading + OVERLAPPING, parallel=2)
    assert objectives(lab.sweep()) == [1, 2] and not Path(lab.output, "displaced/data").exists()
