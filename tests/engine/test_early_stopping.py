"""`early_stop`, through the real command."""

import pytest

from lab import kinds, node_of, readers_of, statuses, until

LOWEST_LOSS = {"metric": "loss", "goal": "min"}
CURVES = """
import time, isorun, fake_gpu
def fit(losses):
    held = fake_gpu.alloc(500)
    for loss in losses:
        isorun.log(loss=float(loss))
    if losses[-1] != 0.1:
        time.sleep(600)
"""


def test_a_stopped_run_gives_its_memory_back_and_says_where_and_against_which_run(lab):
    lab.fake_gpus(16)
    lab.script(CURVES)
    grid = {"losses": [[3, 2, 0.1], [4, 3, 3, 2.5], [1, "nan"]]}
    lab.write({"entry": "script.py:fit", "grid": grid, "early_stop": True}, objective=LOWEST_LOSS)
    leader, behind, diverged = records = lab.sweep()
    assert [(one["status"], one["stopped"], one["error"]) for one in records[1:]] == [
        ("pruned", "behind", None),
        ("pruned", "diverged", None),
    ]
    assert behind["stopped_at"] == {
        "report": 4,
        "best": 2.5,
        "leader": leader["id"],
        "leader_report": 2,
        "leader_best": 2,
    }
    assert f"it had 2.5 after 4 reports, and {leader['id'][:8]} had 2 after 2; GPU memory is back" in lab.said
    assert all(one["attempts"][0]["released"] for one in records) and kinds(diverged) == ["diverged"]
    assert lab.sweep("--retry-failed") == records
    rows = lab.isorun("results", "exp.yaml").stdout.splitlines()[1:4]
    assert all(record["id"][:8] in row for record, row in zip(records, rows, strict=True))
    lab.sweep("--fresh", "--only", diverged["id"])
    assert lab.results(target=next(lab.output.glob("aside/*")))[0]["stopped"] == "diverged"


def test_every_report_reaches_the_rule_once_although_its_reader_is_killed(lab):
    lab.script(
        "import time, trainings\nfor step in range(20_000): print('loss', -step)\n"
        "trainings.see(), trainings.wait_for_wake()\nfor step in range(30_000): print('loss 0')\ntime.sleep(600)"
    )
    keys = {"metrics": {"loss": r"loss (\S+)"}, "early_stop": {"patience": 25_000}}
    lab.write({"command": "{python} script.py", **keys}, objective=LOWEST_LOSS)
    sweep = lab.start()
    readers_of(node_of(until(lab.seen)[0]))[0].kill()
    lab.wake()
    assert sweep.wait(60) == 0
    (record,) = lab.results()
    assert (record["status"], record["stopped"], record["stopped_at"]["report"]) == ("ok", "patience", 45_000)


@pytest.mark.parametrize("report", ["isorun.log(loss=loss + rank / 100)", "print(f'loss {loss}\\n', end='')"])
def test_what_two_ranks_report_for_one_epoch_counts_once(lab, report):
    lab.script(f"""import os, time, isorun
rank = int(os.environ["RANK"])
for epoch, loss in enumerate([5, 4, 6, 6, 3, 6, 6, 6]):
    {report}
    open(f"{{epoch}}.{{rank}}", "w")
    while not os.path.exists(f"{{epoch}}.{{1 - rank}}"): time.sleep(0.01)
time.sleep(600)
""")
    keys = {"ranks": 2, "metrics": {"loss": r"loss (\S+)"}, "early_stop": {"patience": 3}}
    lab.write({"entry": "script.py", **keys}, objective=LOWEST_LOSS)
    assert lab.sweep()[0]["stopped_at"]["report"] == 8


def test_a_resumed_run_is_stopped_at_the_report_at_which_an_unbroken_one_is(lab):
    lab.script("""import time, isorun, trainings
first = isorun.current().attempt == 1
for epoch, loss in [(1, 2), (2, 3), (3, 0)] if first else [(3, 3), (4, 3)]:
    isorun.log(epoch=epoch, loss=loss)
trainings.see(), time.sleep(600)
""")
    lab.write({"entry": "script.py", "early_stop": {"patience": 3}}, objective=LOWEST_LOSS)
    sweep = lab.start()
    until(lab.seen)
    sweep.kill()
    until(lambda: not lab.survivors())
    (record,) = lab.sweep()
    assert (record["stopped_at"]["report"], record["objective"], record["warnings"]) == (4, 2, [])


def test_a_decision_to_prune_survives_a_kill(lab):
    lab.script(
        "import signal, time, isorun, trainings\nsignal.signal(signal.SIGTERM, lambda *_: trainings.see())\n"
        "isorun.log(loss=1), isorun.log(loss=float('nan')), time.sleep(600)"
    )
    lab.write({"entry": "script.py", "early_stop": True, "grace": "1h"}, objective=LOWEST_LOSS)
    sweep = lab.start()
    until(lab.seen)
    sweep.kill()
    until(lambda: not lab.survivors())
    assert statuses(lab.sweep()[0]["attempts"]) == ["pruned"]


LIGHTNING = """
import os, lightning, torch
class Flat(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
    def training_step(self, x): return self.net(x).sum()
    def validation_step(self, x): self.log("loss", 1.0)
    def on_train_epoch_end(self): self.log("flat", 1.0)
    def test_step(self, x): self.log("tested", 1.0)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
data = torch.utils.data.DataLoader(torch.ones(8, 1), 2)
ranks = int(os.environ.get("WORLD_SIZE", 1))
trainer = lightning.Trainer(max_epochs=-1, devices=ranks, logger=False, enable_checkpointing=False)
trainer.fit(model := Flat(), data, data)
trainer.test(model, data)
"""
TRAINER = """
import torch, transformers
class Flat(torch.nn.Linear):
    def forward(self, labels): return {"loss": self.weight.sum() * 0 + 1}
args = transformers.TrainingArguments("out", max_steps=10**7, eval_strategy="steps", eval_steps=5,
    save_strategy="no", use_cpu=True)
data = [{"labels": 0.0}] * 64
trainer = transformers.Trainer(Flat(1, 1), args, train_dataset=data, eval_dataset=data)
trainer.train()
trainer.log({"tested": 1.0})
"""


@pytest.mark.parametrize("ranks", [{}, pytest.param({"ranks": 2}, marks=pytest.mark.slow)], ids=["alone", "two ranks"])
@pytest.mark.parametrize(
    ("script", "metric"),
    [(LIGHTNING, "loss"), pytest.param(TRAINER, "eval_loss", marks=pytest.mark.slow)],
    ids=["lightning", "trainer"],
)
def test_under_patience_a_trainer_stops_by_itself_and_the_script_goes_on(lab, script, metric, ranks):
    lab.script(script)
    experiment = {"entry": "script.py", "early_stop": {"patience": 3}, "timeout": 150, **ranks}
    lab.write(experiment, objective={"metric": metric, "goal": "min"})
    (record,) = lab.sweep()
    assert (record["stopped"], record["stopped_at"]["report"], record["metrics"]["tested"]) == ("patience", 4, 1)
    points = [point["metrics"] for point in lab.results("--history")[0]["history"]]
    for name in ("loss", "flat") if script == LIGHTNING else ():
        assert [point["epoch"] for point in points if name in point][:4] == [0, 1, 2, 3]
    assert (
        record["attempts"][0]["exit_code"] == 0 and not record["warnings"] and not list(lab.output.glob("logs/*.stop"))
    )
