"""isorun's hooks in an interpreter that lacks isorun, and in each Python that a command starts."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig

import pytest

from lab import ROOT


@pytest.fixture
def other(lab):
    """With the oldest Python that an entry may have, if that is on PATH."""
    make = 'python3.9 "$@" || "$0" "$@"'
    env = os.environ | {"PYENV_VERSION": "3.9"}  # pyenv's shim is on PATH, but runs only a chosen version
    subprocess.run(
        ["sh", "-c", make, sys.executable, "-m", "venv", "--without-pip", lab.dir / "other"], env=env, check=True
    )
    return next(lab.dir.glob("other/lib/python*/site-packages"))


def test_an_entry_runs_warm_in_a_python_that_has_neither_isorun_nor_its_dependencies(lab, other):
    (other / "heavy.py").write_text("import os\nLOADED_BY = os.getpid()")
    lab.script("""import heavy, importlib.util, multiprocessing, os, random, sys, isorun
def child():
    isorun.log(from_child=True)
def fit(n):
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    leaked = [name for name in ("msgspec", "torch") if importlib.util.find_spec(name)]
    return dict(prefix=sys.prefix, leaked=leaked, warm=heavy.LOADED_BY != os.getpid(), drawn=random.random())
""")
    lab.write({"entry": "script.py:fit", "python": "other", "params": {"n": 1}, "seeds": [0]})
    expected = {
        "from_child": True,
        "prefix": str(lab.dir / "other"),
        "leaked": [],
        "warm": True,
        "drawn": 0.8444218515250481,
    }
    assert lab.sweep()[0]["metrics"] == expected


def test_a_command_gets_that_environment_its_seed_and_the_users_sitecustomize(lab, other):
    lab.script("import builtins\nbuiltins.CUSTOMIZED = True", "site/sitecustomize.py")
    lab.script("", "pkg/__init__.py")
    lab.script(
        """import multiprocessing, random, sys, isorun
def draw(_):
    return random.random()
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        isorun.log(drawn=random.random(), in_pool=pool.map(draw, [0])[0], prefix=sys.prefix, customized=CUSTOMIZED)
""",
        "pkg/train.py",
    )
    experiment = {
        "command": "python -m pkg.train {seed}",
        "python": "other/bin/python",
        "cwd": "{run_dir}",
        "seeds": [0],
    }
    lab.write(experiment, env={"PYTHONPATH": str(lab.dir / "site")})
    metrics = lab.sweep()[0]["metrics"]
    assert metrics.pop("in_pool") != metrics["drawn"]
    assert metrics == {"drawn": 0.8444218515250481, "prefix": str(lab.dir / "other"), "customized": True}


def test_a_one_liner_is_seeded_only_if_it_is_the_command(lab):
    draw = "import isorun, random; isorun.log(drawn=random.random())"
    commands = [["{python}", "-c", draw], ["sh", "-c", '"$0" -c "$1"; true', "{python}", draw, "{seed}"]]
    lab.write(*({"command": command, "seeds": [0]} for command in commands))
    assert [record["metrics"]["drawn"] == 0.8444218515250481 for record in lab.sweep()] == [True, False]


def test_lightning_finds_the_callback_where_isorun_is_not_installed(lab, other):
    lab.script("""import importlib.metadata, isorun
def _load_external_callbacks():  # as in Lightning
    return [[one.group, one.value] for package in importlib.metadata.distributions() for one in package.entry_points]
isorun.log(found=_load_external_callbacks())
""")
    lab.write({"entry": "script.py", "python": "other"})
    declared = [[one.group, one.value] for one in importlib.metadata.distribution("isorun").entry_points]
    assert lab.sweep()[0]["metrics"]["found"] == [one for one in declared if "lightning" in one[0]]


def test_plan_refuses_a_python_that_cannot_run_the_entry(lab):
    lab.script("")
    lab.stand_in("old", "#!/bin/sh\necho '[3, 8]'")
    lab.write({"entry": "script.py", "python": "envs/gone"}, {"entry": "script.py", "python": "old"})
    said = lab.isorun("plan", lab.file, code=2).stderr
    assert "exp.yaml:3: `python`: there is no interpreter" in said and "is Python 3.8, and an `entry` needs 3.9" in said


def test_outside_a_run_the_hooks_do_nothing():
    code = "import sys; print([type(one).__name__ for one in sys.meta_path], sys.path)"
    env = os.environ | {"PYTHONPATH": str(ROOT / "isorun/worker/startup")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert "'_Finder'" not in printed and "startup" not in printed


def test_the_finder_counts_a_commands_optimizer_steps(lab):
    # A stand-in for torch, which would take seconds to import in each probe.
    lab.script("", "torch/__init__.py")
    lab.script("", "torch/optim/__init__.py")
    lab.script("hooks = []\nregister_optimizer_step_post_hook = hooks.append", "torch/optim/optimizer.py")
    lab.script("import torch.optim.optimizer as it\nwhile True:\n    [hook(it) for hook in it.hooks]")
    batch = {"param": "b", "max": 2}
    lab.write(
        {"command": "{python} script.py {b}", "params": {"b": 2}, "batch": batch, "host_memory": "1G", "timeout": 200}
    )
    assert json.loads(lab.isorun("find-batch", lab.file, "--format", "json").stdout)[0]["batch_size"] == 2


TRAINER = """
import torch, transformers
class Net(torch.nn.Linear):
    def forward(self, labels): return {"loss": (self.weight.sum() - 1 / 3) ** 2}
args = transformers.TrainingArguments("out", max_steps=2, logging_steps=1, save_strategy="no", use_cpu=True)
transformers.Trainer(Net(1, 1), args, train_dataset=[{"labels": 0.0}] * 32).train()
"""


@pytest.mark.slow
def test_under_torchrun_rank_0_reports_as_an_entry_does(lab):
    lab.script(TRAINER)
    lab.env["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    launched = {"name": "launched", "command": "torchrun --standalone --nproc-per-node 2 script.py"}
    lab.write({"entry": "script.py"}, launched, defaults={"seeds": [3]})
    lab.sweep()
    entry, command = ([point["metrics"] for point in one["history"]] for one in lab.results("--history"))
    assert [sorted(point) for point in entry] == [sorted(point) for point in command]
    assert entry[0]["loss"] == pytest.approx(command[0]["loss"])
