"""A program does under isorun what it does by hand."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from lab import kinds

DRAW = "import random\nfrom trainings import see\nsee(draw=random.random())\n"
SEEDED = random.Random(3).random()


def draws(lab):
    return [seen["draw"] for seen in lab.seen()]


@pytest.mark.parametrize("program", [{"command": "{python} script.py"}, {"entry": "script.py"}])
def test_the_children_of_a_seeded_program_are_not_seeded(lab, program):
    lab.script(DRAW, "shard.py")
    lab.script(DRAW + "import subprocess, sys\nfor _ in range(3): subprocess.run([sys.executable, 'shard.py'])")
    lab.write(program | {"seeds": [3]})
    lab.sweep(), lab.sweep("--fresh")
    assert draws(lab)[::4] == [SEEDED] * 2 and len(set(draws(lab))) == 7


def test_a_shell_script_seeds_each_program_and_its_repeats_differently(lab):
    lab.script(DRAW, "shard.py"), lab.script(DRAW)
    lab.write(
        {
            "command": ["sh", "-c", 'for n in 1 2 3; do "$0" shard.py; done; "$0" script.py', "{python}", "{seed}"],
            "seeds": [3],
        }
    )
    lab.sweep(), lab.sweep("--fresh")
    assert len(set(draws(lab)[:3])) == 3 and draws(lab)[3] == SEEDED and draws(lab)[:4] == draws(lab)[4:]


SPAWN = """import random, torch
from trainings import see
def rank(_): see(draw=random.random())
if __name__ == "__main__": torch.multiprocessing.spawn(rank, nprocs=2)
"""
LAUNCHERS = {
    "torchrun": ("{python} -m torch.distributed.run --standalone --nproc-per-node 2 script.py", DRAW, 2),
    "accelerate": ("{python} -m accelerate.commands.launch --cpu --num_processes 1 script.py", DRAW, 1),
    "spawn": ("{python} script.py", SPAWN, 2),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_are_seeded(lab, launcher):
    command, script, ranks = LAUNCHERS[launcher]
    lab.script(script), lab.write({"command": command, "seeds": [3]})
    assert not kinds(lab.sweep()[0]) and draws(lab) == [SEEDED] * ranks


CHANGES = {
    "variable": ("os.environ['NPY_PROMOTION'] = 'x'", "import numpy"),
    "function": ("os.environ['NPY_PROMOTION'] = 'x'", "numpy = __import__('importlib').import_module('numpy')"),
    "submodule": ("os.environ['NPY_PROMOTION'] = 'x'", "from numpy.linalg import norm"),
    "own copy": ("sys.path.insert(0, 'vendored')", "import numpy"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_starts_cold_if_a_preloaded_library_would_have_loaded_differently(lab, change):
    setting, importing = CHANGES[change]
    (
        lab.script("", "vendored/numpy.py"),
        lab.script(
            f"import os, sys\ndef later(): os.environ['LATER'] = '1'\ndef apply(n):\n    if n == 2: {setting}",
            "helper.py",
        ),
    )
    lab.script(
        "import os, sys, helper, isorun\ndef fit(n):\n    (isorun.current().dir / 'out').mkdir()\n"
        f"    warm = 'numpy' in sys.modules\n    helper.apply(n)\n    {importing}\n"
        "    helper.later()\n    import numpy\n    return {'warm': warm}"
    )
    lab.write({"entry": "script.py:fit", "grid": {"n": [0, 1, 2, 3]}}, preload=["numpy"], start="forkserver")
    records = lab.sweep()
    assert [(len(record["attempts"]), record["metrics"]["warm"]) for record in records[1:3]] == [(1, True), (1, False)]
    assert "starts again in a new Python" in Path(records[2]["attempts"][0]["log"]).read_text()


@pytest.mark.parametrize("program", [{"entry": "script.py"}, {"command": "python script.py {flags}"}])
def test_a_conda_environment_is_activated_but_replaces_no_variable_of_the_file(lab, program):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env := lab.dir / "my env"], check=True)
    lab.script(json.dumps({"env_vars": {"STATE": "set"}}), "my env/conda-meta/state")
    activation = 'export HOME_OF="$CONDA_PREFIX/k" MINE=theirs MY_PATH="lib:$MY_PATH" CUDA_VISIBLE_DEVICES=7; [[ 1 ]]'
    lab.script(activation, "my env/etc/conda/activate.d/a.sh")
    names = ["HOME_OF", "MINE", "MY_PATH", "STATE", "CUDA_VISIBLE_DEVICES"]
    lab.script(f"import os, isorun\nisorun.log(seen=[os.environ[name] for name in {names}])")
    experiment = program | {"python": str(env), "env": {"MINE": "mine", "MY_PATH": "own"}, "grid": {"n": [1, 2]}}
    lab.write(experiment, start="forkserver")
    assert [record["metrics"]["seen"] for record in lab.sweep()] == [[f"{env}/k", "mine", "lib:own", "set", ""]] * 2


def test_a_run_does_not_find_isorun_among_its_packages(lab):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.dir / "env"], check=True)
    lab.script("import importlib.metadata as m, isorun\nisorun.log(names=[one.name for one in m.distributions()])")
    lab.write({"command": "{python} script.py", "python": "env"})
    assert lab.sweep()[0]["metrics"] == {"names": []}


def test_a_save_keeps_a_handler_that_c_code_has_set(lab):
    lab.script("""import ctypes, signal, isorun
from isorun.worker import saving
heard = []
handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(heard.append)
ctypes.CDLL(None).signal(signal.SIGTERM, handler)
class Trainer:
    def save(self): signal.raise_signal(signal.SIGTERM), heard.append("saved")
saving.protect(Trainer, "save")
Trainer().save(), signal.raise_signal(signal.SIGTERM)
isorun.log(heard=heard)
""")
    lab.write({"command": "{python} script.py"})
    assert lab.sweep()[0]["metrics"] == {"heard": ["saved", 15, 15]}


HYDRA = """import hydra, isorun, omegaconf
@hydra.main(version_base=None)
def main(config):
    (isorun.current().dir / "epoch=3-step=400.ckpt").touch()
    isorun.log(config=repr(omegaconf.OmegaConf.to_container(config, resolve=True)))
    config.ckpt
main()
"""


def test_values_reach_hydra_intact(lab):
    lab.script(HYDRA)
    params = {"note": "a=b, (c) é", "opt": {"lr": 1}, "opt.lr": 2, "dims": "[1,2]", "ref": "${dims}"}
    resume = {"from": "*.ckpt", "args": "+ckpt={checkpoint}"}
    args = "+note={note} +opt={opt} +dims={dims} +ref={ref} hydra.run.dir={run_dir}/a=b"
    lab.write({"entry": "script.py", "args": args, "params": params, "retries": 1, "resume": resume})
    (record,) = lab.sweep()
    given = {"note": params["note"], "opt": {"lr": 2}, "dims": [1, 2], "ref": [1, 2]}
    assert record["metrics"]["config"] == repr(given | {"ckpt": f"{record['dir']}/epoch=3-step=400.ckpt"})


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_config_copy_keeps_its_header_its_tags_and_its_base(lab, snapshot):
    lab.script("a: 1", "conf/common.yaml")
    text = "# @package _global_\n_base_: [../common.yaml]\nsub: !include ../common.yaml\n"
    lab.script(text + "dims: !!python/tuple [1]\nroot: !path a\nout: !PLACEHOLDER\nlr: !ref <x>\n", "conf/exp/a.yaml")
    params = {"dims": [2, 3], "root": "b", "out": "c", "lr": 0.5}
    lab.write({"command": "true {config_file}", "config_file": "conf/exp/a.yaml", "params": params}, snapshot=snapshot)
    copy = Path(lab.sweep()[0]["attempts"][0]["config_file"]).read_text().replace("'", "").replace(str(lab.dir), "")
    assert copy.splitlines() == [
        "# @package _global_",
        "_base_: [/conf/common.yaml]",
        "sub: !include /conf/common.yaml",
        *("dims: !!python/tuple", "- 2", "- 3", "root: !path b", "out: c", "lr: 0.5"),
    ]


def test_plan_points_out_text_that_is_nearly_a_placeholder(lab):
    params = {"lr": 1, "out": "{rundir}/x", "tag": ["lr{lr}"], "fine": "{run_dir} ${lr} {{lr}} {epoch}-{val_loss:.2f}"}
    lab.write({"command": "true {flags}", "params": params, "seeds": [0, 1]}, env={"OUT": "{run_dir}"})
    notes = lab.isorun("plan", lab.file).stderr.splitlines()[:-1]
    assert len(notes) == 3 and "OUT" in notes[0] and "did you mean `{run_dir}`" in notes[1] and "`{lr}`" in notes[2]


def test_the_helpers_of_a_fork_server_are_no_stragglers(lab):
    lab.script("""import multiprocessing, torch
if __name__ == "__main__":
    list(torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="forkserver"))
""")
    lab.write({"entry": "script.py"}, {"command": "{python} script.py"})
    assert list(map(kinds, lab.sweep())) == [[], []] and not lab.survivors()


def test_opening_stdout_or_stderr_again_loses_nothing(lab):
    lab.script("print('a'); print('b', file=open('/dev/stdout', 'w')); print('c')")
    shell = {"command": ["sh", "-c", "echo a; echo b > /dev/stderr; echo c | tee /dev/stderr > /dev/null"]}
    lab.write(shell, {"entry": "script.py", "seeds": 2}, {"command": "{python} script.py"})
    for record in lab.sweep():
        assert Path(record["attempts"][0]["log"]).read_text() == "a\nb\nc\n" and not kinds(record)


@pytest.mark.parametrize("start", ["forkserver", "spawn"])
def test_a_warm_run_can_reconfigure_its_output(lab, start):
    lab.script(
        "import io, sys, numpy\nsys.stderr.reconfigure(encoding='utf-8')\n"
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())\nprint('é')"
    )
    lab.write({"entry": "script.py", "seeds": 3}, start=start)
    assert [Path(record["attempts"][0]["log"]).read_text() for record in lab.sweep()] == ["é\n"] * 3


def test_a_flood_of_output_reaches_the_log_whole(lab):
    lab.write(
        {"command": ["sh", "-c", "seq 2000000"]},
        {"command": ["echo", "short"], "grid": {"n": list(range(30))}, "env": {"N": "{n}"}},
    )
    flood, *short = (Path(record["attempts"][0]["log"]).read_text() for record in lab.sweep())
    assert flood.split() == list(map(str, range(1, 2_000_001))) and short == ["short\n"] * 30
