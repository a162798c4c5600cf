"""Metrics from scripts that were never edited for isorun."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isorun.metrics.files import read_points
from isorun.metrics.numbers import as_value
from isorun.model.messages import RunPaths
from isorun.model.metrics import MetricsFile
from isorun.node.metrics.collector import Bookmark, MetricsCollector
from isorun.study.summary import RunMetrics

from lab import ROOT, kinds, until

LIGHTNING = """
import lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        self.log("third", torch.tensor(1 / 3))
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def fit(**options):
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu", **options)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(8, 1)))
    print([type(callback).__name__ for callback in trainer.callbacks])
"""


@pytest.mark.parametrize("text, value", [("1.5e-01", 0.15), ("7,", 7), ("1,024", 1024), ("93.5%", 93.5), ("b3", "b3")])
def test_matched_text_becomes_a_number_where_it_is_one(text, value):
    assert as_value(text) == value


def test_patterns_read_both_streams_and_bar_frames_while_the_run_is_alive(lab):
    lab.script(
        "import sys, trainings\nprint('\\x1b[1mloss\\x1b[0m nan')\nsys.stderr.write('\\racc=0.5]\\racc=0.6]\\r')\n"
        "trainings.wait_for_wake()\nsys.stderr.write('acc=0.7]')"
    )
    lab.write(
        {"command": "{python} script.py", "metrics": {"loss": r"loss (\S+)", "acc": r"acc=(\S+)", "f1": "f1 (.)"}}
    )
    sweep = lab.start()
    until(lambda: lab.results()[0]["metrics"] == {"loss": "NaN", "acc": 0.6})
    lab.wake()
    assert sweep.wait(60) == 0
    (record,) = lab.results("--history")
    assert [point["metrics"].get("acc") for point in record["history"]] == [None, 0.5, 0.6, 0.7]
    assert kinds(record) == ["unread_metrics", "diverged"]


@pytest.mark.parametrize(
    "name, steps",
    [("argparse", None), ("lightning", 80), pytest.param("transformers", 40, marks=pytest.mark.slow), ("hydra", 5)],
)
def test_each_shipped_example_reports_its_objective(lab, name, steps):
    file = ROOT / f"configs/{name}.yaml"
    last = json.loads(lab.isorun("plan", file, "--format", "json").stdout)[-1]["id"]
    lab.isorun("sweep", file, "--output", "out", "--only", last)
    record = lab.results(target="out")[-1]
    assert 0 < record["objective"] < 5 and record["metrics"].get("step") == steps and record["warnings"] == []
    assert name == "argparse" or len(repr(record["objective"])) > 8, "the value was rounded"


@pytest.mark.slow
def test_lightning_can_start_its_own_ranks_from_a_function(lab):
    lab.script(LIGHTNING)
    lab.write({"entry": "script.py:fit", "params": {"devices": 2, "strategy": "ddp"}, "timeout": 200})
    (record,) = lab.sweep()
    assert (record["metrics"]["third"], record["metrics"]["step"]) == (pytest.approx(1 / 3), 4)
    assert record["warnings"] == []


@pytest.mark.slow
def test_outside_a_run_lightning_gets_no_callback(lab):
    lab.script(LIGHTNING)
    printed = subprocess.check_output([sys.executable, "-c", "import script; script.fit()"], cwd=lab.dir, text=True)
    assert "ModelSummary" in printed and "Isorun" not in printed


def test_tensorboard_scalars_are_read_once_across_attempts(lab):
    lab.script(
        "import isorun\nfrom torch.utils.tensorboard import SummaryWriter\nrun = isorun.current()\n"
        "for part in ('train', 'val'):\n"
        "    with SummaryWriter(run.dir / part) as writer:\n"
        "        writer.add_scalar('loss', run.attempt, run.attempt, new_style=part == 'val')\n"
        "        writer.add_text('note', 'no scalar')\n"
        "exit(run.attempt % 2)"
    )
    lab.write({"entry": "script.py", "retries": 1})
    assert lab.sweep()[0]["metrics"] == {"loss": 2, "val/loss": 2, "step": 2}
    assert len(lab.results("--history")[0]["history"]) == 4


def test_a_reader_without_its_predecessors_bookmark_repeats_no_tensorboard_point(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    paths = RunPaths(*(str(tmp_path / name) for name in ("run", "log", "metrics", "params", "ending")), *[None] * 3)
    for path in (paths.log, paths.metrics, paths.params):
        Path(path).touch(), os.utime(path, (0, 0))
    with SummaryWriter(paths.run_dir) as first, SummaryWriter(paths.run_dir, filename_suffix="2") as second:
        for step in range(3):
            first.add_scalar("loss", step, step), second.add_scalar("acc", step, step), first.flush(), second.flush()
            attempt = RunMetrics(None, read_points).begin_attempt(MetricsFile(paths.metrics))
            collector = MetricsCollector(paths, {}, attempt, Bookmark())
            assert collector.read(last=True, only_own_file=False) and collector.points == 2 * (step + 1)
            collector.close()


SLOW_SAVE = """
import os, time, torch
class Slow:
    def __reduce__(self):
        open("saving", "w")
        while not os.path.exists("wake"): time.sleep(0.05)
        return int, ()
"""
SAVERS = {
    "last.ckpt": LIGHTNING + "Net.on_save_checkpoint = lambda self, state: state.update(slow=Slow())\n"
    "trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator='cpu')\n"
    "trainer.fit(Net(), torch.ones(2, 1))\ntrainer.save_checkpoint('last.ckpt')\n",
    "out/checkpoint-1/trainer_state.json": "import transformers\nclass Net(torch.nn.Linear):\n"
    "    def forward(self, labels): return {'loss': self.weight.sum()}\n"
    "args = transformers.TrainingArguments('out', max_steps=1, save_steps=1, use_cpu=True)\nargs.slow = Slow()\n"
    "type(args).to_dict = lambda self: {}\n"
    "transformers.Trainer(Net(1, 1), args, train_dataset=[{'labels': 0.0}]).train()\n",
}


@pytest.mark.parametrize("last_file", SAVERS)
def test_a_stop_lets_a_trainer_finish_its_save(lab, last_file):
    lab.script(f"{SLOW_SAVE}{SAVERS[last_file]}time.sleep(600)")
    lab.write({"entry": "script.py", "grace": 600})
    sweep = lab.start()
    until((lab.dir / "saving").exists, 200)
    sweep.terminate()
    until(lambda: "stopping 1 run" in lab.console())
    time.sleep(1)  # for the signal to arrive
    lab.wake()
    assert sweep.wait(100) == 143 and (lab.dir / last_file).stat().st_size
