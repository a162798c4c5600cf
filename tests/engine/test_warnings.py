"""A number in the table is right, or has a warning beside it. A healthy sweep has none."""

import csv
import io
import shutil

import pytest

from lab import kinds, until

LOWEST = {"metric": "loss", "goal": "min"}
LOSS = {"loss": r"loss (\S+)"}
PARSER = "import argparse, sys\nparser = argparse.ArgumentParser()\nparser.add_argument('--batch-size')\n"


def test_params_reach_a_function_with_paths_filled_and_names_nested(lab):
    lab.script("def fit(out, optim): return {'out': out, **optim}")
    params = {"out": "{run_dir}/x", "optim": {"lr": 1, "wd": 2}}
    lab.write({"entry": "script.py:fit", "params": params, "grid": {"optim.lr": [5]}})
    (record,) = lab.sweep()
    assert record["metrics"] == {"out": f"{record['dir']}/x", "lr": 5, "wd": 2}
    assert record["params"] == record["used"] == params | {"optim.lr": 5}


def test_identical_runs_are_named_as_soon_as_the_second_ends(lab):
    lab.script(
        "import random, trainings\ndef fit(seed):\n    random.seed(1)\n    if seed == 2: trainings.wait_for_wake()\n"
        "    return {'loss': random.random() + (seed == 2)}"
    )
    lab.write({"entry": "script.py:fit", "seeds": [0, 1, 2]})
    sweep = lab.start()
    until(lambda: "differ in `seed` logged identical values" in lab.console())
    lab.wake()
    assert sweep.wait(60) == 0 and list(map(kinds, lab.results())) == [["no_effect"], ["no_effect"], []]
    assert lab.isorun("results", "exp.yaml").stdout.count("sets no seed of its own") == 1


@pytest.mark.parametrize(
    ("parsing", "is_ignored"),
    [
        ("args, _ = parser.parse_known_args()", True),
        ("args = parser.parse_known_args()[0]", True),
        ("args, unknown = parser.parse_known_args()\nif unknown: print('ignoring', unknown)", True),
        ("args, rest = parser.parse_known_args()\noverrides = dict(word.split('=') for word in rest)", False),
        ("parser.parse_known_args()[0]\nparser.add_argument('--batch_size')\nparser.parse_known_args()[0]", False),
        ("parser.add_subparsers().add_parser('fit').add_argument('--batch_size')\nparser.parse_known_args()[0]", False),
    ],
)
def test_a_flag_that_argparse_drops_is_named_on_the_first_run(lab, parsing, is_ignored):
    lab.script(PARSER + parsing)
    args = "fit {flags}" if "subparsers" in parsing else "{flags}"
    lab.write({"entry": "script.py", "args": args, "params": {"batch_size": 16}, "seeds": [0]})
    (record,) = lab.sweep()
    assert ["left --batch_size unparsed" in one["text"] for one in record["warnings"]] == [True] * is_ignored


def test_false_that_becomes_true_and_a_float_for_an_integer_say_what_to_write(lab):
    lab.script(
        f"{PARSER}parser.add_argument('--amp', type=bool)\nparser.add_argument('--n', type=int)\nparser.parse_args()"
    )
    lab.write({"entry": "script.py", "cases": [{"amp": True}, {"amp": False}, {"n": 1e5}]})
    true, false, large = lab.sweep(code=1)
    assert (kinds(true), kinds(false)) == ([], ["no_effect"]) and "under `switches`" in false["warnings"][0]["text"]
    assert large["error"].endswith("so write `n: 100000` for a whole number")


def test_a_run_without_the_objective_is_named_unless_its_experiment_has_none(lab):
    prints = {"command": "echo {line}", "grid": {"line": ["loss 1", "loss n/a", "nothing"]}}
    lab.write(prints | {"metrics": LOSS}, {"name": "prepare", "command": "true"}, objective=LOWEST)
    assert list(map(kinds, lab.sweep())) == [[], ["no_objective"], ["unread_metrics", "no_objective"], []]


def test_a_corrected_pattern_replaces_only_its_own_values(lab):
    lab.script(
        "import isorun\nisorun.log(own=1)\nprint('train loss 0.1 val loss 0.7')\nprint('train loss 0.0 val loss 0.8')"
    )
    lab.write({"entry": "script.py", "metrics": {"loss": r"train loss (\S+)"}}, objective=LOWEST)
    lab.sweep()
    lab.write({"entry": "script.py", "metrics": {"loss": r"val loss (\S+)"}}, objective=LOWEST)
    before_any_sweep = lab.results("--history")
    assert "read the metrics of 1 run" in lab.isorun("sweep", "exp.yaml").stderr
    (record,) = lab.results("--history", target=lab.output)
    assert [record] == before_any_sweep and (record["objective"], len(record["attempts"])) == (0.7, 1)
    assert [point["metrics"] for point in record["history"]] == [{"own": 1}, {"loss": 0.7}, {"loss": 0.8}]
    assert "read the metrics" not in lab.isorun("sweep", "exp.yaml").stderr


def test_a_pattern_that_is_corrected_under_watch_decides_the_stage(lab):
    lab.script(
        "import sys, trainings\nx = int(sys.argv[1])\nprint('train', x, 'val', -x)\n"
        "x == 3 and trainings.wait_for_wake()"
    )
    test = {"name": "test", "after": {"name": "tune", "top": 1}, "command": "true"}

    def write(pattern):
        tune = {
            "name": "tune",
            "entry": "script.py",
            "args": "{x}",
            "grid": {"x": [1, 5, 3]},
            "metrics": {"loss": pattern},
        }
        lab.write(tune, test, objective=LOWEST)

    write(r"train (\S+)")
    sweep = lab.start("--watch")
    until(lambda: lab.results()[2]["metrics"])
    write(r"val (\S+)")
    until(lambda: "the file has changed" in lab.console())
    lab.wake()
    assert sweep.wait(60) == 0
    *tuned, tested = lab.results(target=lab.output)
    assert [record["objective"] for record in tuned] == [-1, -5, -3] and tested["parent"] == tuned[1]["id"]


def test_a_pattern_that_an_earlier_attempt_matched_is_not_unread(lab):
    lab.script(
        "import isorun\nfirst = isorun.current().attempt == 1\nprint('loss 0.25' if first else 'test 0.4')\nexit(first)"
    )
    lab.write({"entry": "script.py", "metrics": LOSS | {"test": r"test (\S+)"}}, objective=LOWEST)
    lab.sweep(code=1)
    assert [(record["objective"], record["warnings"]) for record in lab.sweep("--retry-failed")] == [(0.25, [])]


def test_an_edited_objective_finds_its_best_value_although_the_metrics_files_are_gone(lab):
    lab.script("import isorun\nfor acc in (61, 83, 72): isorun.log(loss=1, acc=acc)")
    lab.write({"entry": "script.py"}, objective=LOWEST)
    lab.sweep()
    shutil.rmtree(lab.output / "logs")
    lab.write({"entry": "script.py"}, objective={"metric": "acc", "goal": "max"})
    assert lab.results()[0]["objective"] == lab.sweep()[0]["objective"] == 83


def test_tables_show_the_other_metrics_at_the_best_point_also_after_the_objective_is_edited(lab):
    lab.script("import isorun\nfor loss, acc in [(3, 61), (1, 72), (2, 83)]: isorun.log(loss=loss, acc=acc)")
    lab.write({"entry": "script.py"}, objective=LOWEST)
    assert lab.sweep()[0]["best"] == {"loss": 1, "acc": 72} and " 72 " in lab.isorun("results", "exp.yaml").stdout
    (row,) = csv.DictReader(io.StringIO(lab.isorun("results", "exp.yaml", "--format", "csv").stdout))
    assert (row["metrics.acc"], row["best.acc"]) == ("83", "72")
    lab.write({"entry": "script.py"}, objective={"metric": "acc", "goal": "max", "at": "mean"})
    assert [(one["objective"], one["best"]) for one in lab.results()] == [(72, {"loss": 2, "acc": 83})]


def test_two_experiments_of_one_name_are_not_averaged(lab):
    lab.write(
        *({"name": "a", "command": f"echo loss {loss} {{seed}}", "seeds": [0, 1], "metrics": LOSS} for loss in (1, 3))
    )
    lab.sweep()
    for target in ("exp.yaml", lab.output):
        assert lab.isorun("results", target).stdout.count("a        2 ") == 2


@pytest.mark.parametrize(
    ("sequel", "is_swallowed"),
    [("", True), ("print('step 2 loss 1')", False), ("for n in range(5): time.sleep(0.02); isorun.log(n=n)", False)],
)
def test_an_oom_is_swallowed_only_if_no_training_follows_it(lab, sequel, is_swallowed):
    lab.script(
        f"import isorun, time, traceback\ntry: raise MemoryError\nexcept MemoryError: traceback.print_exc()\n{sequel}"
    )
    lab.write({"entry": "script.py"})
    assert kinds(lab.sweep()[0]) == ["swallowed_oom"] * is_swallowed


@pytest.mark.parametrize(
    ("body", "host_pids", "warnings"),
    [
        ("pass", False, ["gpu_unused"]),
        ("held = fake_gpu.alloc(100)", False, []),
        ("held = fake_gpu.alloc(100)", True, []),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'; held = fake_gpu.alloc(100)", False, ["wrong_gpu"]),
    ],
)
def test_a_command_is_warned_if_it_uses_no_gpu_or_one_outside_the_sweeps(lab, body, host_pids, warnings):
    lab.fake_gpus(16, 16, host_pids=host_pids)
    lab.env["CUDA_VISIBLE_DEVICES"] = "1"
    lab.script(f"import fake_gpu, os, time\n{body}\ntime.sleep(4)")
    lab.write({"command": "{python} script.py"})
    assert kinds(lab.sweep()[0]) == warnings


TRAINER = """
import isorun, torch, transformers
from transformers.trainer_utils import get_last_checkpoint

class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        assert state.global_step < 8 or args.learning_rate > 1 or isorun.current().attempt > 1

def fit(lr):
    folder, data = str(isorun.current().dir), [{"x": x, "labels": x.sin()} for x in torch.linspace(-2, 2, 64)[:, None]]
    settings = {"max_steps": 30, "logging_steps": 2, "save_steps": 5, "max_grad_norm": 0, "optim": "sgd"}
    args = transformers.TrainingArguments(folder, learning_rate=lr, report_to="none", use_cpu=True, **settings)
    transformers.Trainer(Net(1, 1), args, train_dataset=data, callbacks=[Crash()]).train(get_last_checkpoint(folder))
"""


@pytest.mark.slow
def test_the_trainers_loss_is_nan_where_it_diverged_and_doubted_where_it_resumed(lab):
    lab.script(TRAINER)
    experiment = {"entry": "script.py:fit", "grid": {"lr": [1e6, 0.01]}, "retries": 1}
    lab.write(experiment, objective={"metric": "train_loss", "goal": "min"})
    diverged, resumed = lab.sweep()
    assert (diverged["metrics"]["loss"], kinds(diverged), kinds(resumed)) == ("NaN", ["diverged"], ["inexact_resume"])
    lab.write(experiment, objective=LOWEST)
    assert kinds(lab.results()[1]) == []


LIGHTNING = """
import lightning, os, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, x):
        if len(x) > 4 and self.global_step == 9:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

def fit(size, accum, every):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=every, save_last=True)
    trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=accum, callbacks=[saver], logger=False)
    data = torch.utils.data.DataLoader(torch.ones(64, 1), size)
    trainer.fit(Net(), data, ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
"""


@pytest.mark.slow
def test_lightning_resumed_in_mid_epoch_with_a_split_batch_is_warned(lab):
    lab.script(LIGHTNING)
    batch = {"params": {"size": 8, "accum": 1}, "batch": {"param": "size", "accumulate": "accum"}}
    lab.write({"entry": "script.py:fit", "cwd": "{run_dir}", "grid": {"every": [6, 8]}, **batch})
    assert list(map(kinds, lab.sweep())) == [["batch_split", "inexact_resume"], ["batch_split"]]
