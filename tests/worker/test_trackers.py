"""W&B, MLflow and Keras, with the real libraries and no network."""

import importlib.util

import pytest


def points(record):
    return [point["metrics"] for point in record["history"]]


def test_wandb_and_mlflow_report_once_and_still_work(lab):
    lab.script("""import mlflow, wandb
from mlflow import log_metric
wandb.init(mode="disabled")
with mlflow.start_run() as run:
    for step in (10, 20):
        wandb.log({"both": step / 3, "printed": 0}, step=step)
        mlflow.log_metrics({"both": step / 3, "own": -step}, step)
    log_metric(key="last", value=0.5)
print("printed", mlflow.get_run(run.info.run_id).data.metrics["own"])
""")
    env = {"MLFLOW_TRACKING_URI": "file:mlruns", "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    lab.write({"command": "{python} script.py", "metrics": {"printed": r"printed (\S+)"}}, env=env)
    rounds = [point for step in (10, 20) for point in ({"step": step, "both": step / 3}, {"step": step, "own": -step})]
    assert points(lab.sweep_offline()[0]) == [*rounds, {"last": 0.5}, {"printed": -20}]


SUMMARY = """import wandb
def fit():
    with wandb.init(mode="offline") as run:
        run.summary["loss"] = 0
        for loss, share in ((3, 0.75), (2, 0.5)):
            wandb.log({"loss": loss})
            wandb.summary["acc"] = share
        run.summary.update({"test": {"f1": 0.25}, "note": "text"})
        run.summary.size = 7
if __name__ == "__main__":
    fit()
"""


def test_the_final_numbers_of_a_wandb_summary_count_unless_they_were_logged(lab):
    lab.script(SUMMARY)
    lab.write({"entry": "script.py:fit"}, {"command": "{python} script.py"}, objective={"metric": "acc", "goal": "max"})
    logged = [{"loss": 3}, {"loss": 2}, {"acc": 0.5, "test.f1": 0.25, "size": 7}]
    assert [(points(record), record["objective"]) for record in lab.sweep_offline()] == [(logged, 0.5)] * 2


@pytest.mark.slow
def test_each_epoch_of_keras_is_a_report(lab):
    lab.script("""import keras, numpy
model, x = keras.Sequential([keras.layers.Dense(1)]), numpy.ones((8, 1))
model.compile("sgd", "mse")
history = model.fit(x, x, batch_size=4, epochs=2, validation_data=(x, x), verbose=0).history
print(history["val_loss"], file=open("seen.jsonl", "w"), flush=True)
""")
    lab.write({"entry": "script.py"}, env={"KERAS_BACKEND": "torch", "KERAS_HOME": str(lab.dir)})
    logged = [(point["epoch"], point["step"], point["val_loss"]) for point in points(lab.sweep_offline()[0])]
    assert logged == list(zip([0, 1], [2, 4], lab.seen()[0], strict=True))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs `pip install tensorflow-cpu tensorboard`")
def test_runs_that_share_a_folder_of_tensorflow_events_each_get_their_own(lab):
    lab.script("""import os, tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter
def fit(n):
    # Process ids repeat, above all in containers, so an old file's name can hold this process's id.
    event = tf.compat.v1.Event(step=9)
    event.summary.value.add(tag="old", simple_value=0)
    with open(f"old{n}", "wb") as file:
        RecordWriter(file).write(event.SerializeToString())
    os.makedirs("tb", exist_ok=True), os.system(f"mv old{n} tb/events.out.tfevents.1.host.{os.getpid()}.0.v2")
    with tf.summary.create_file_writer("tb").as_default():
        tf.summary.scalar("loss", n, step=1)
""")
    lab.write({"entry": "script.py:fit", "grid": {"n": [1, 2]}}, parallel=2)
    assert [record["metrics"] for record in lab.sweep_offline()] == [{"loss": n, "step": 1} for n in (1, 2)]


def test_fire_is_caught_reading_false_as_text(lab):
    lab.script("import fire\nfire.Fire(lambda amp: print(repr(amp)))")
    lab.write(
        {"name": "a"},
        {"name": "b", "flags": {"booleans": "python"}},
        defaults={"entry": "script.py", "params": {"amp": False}},
    )
    assert [[one["kind"] for one in record["warnings"]] for record in lab.sweep()] == [["no_effect"], []]


def test_hooked_functions_can_be_pickled_and_rows_wait_for_their_commit(lab):
    lab.script("""import pickle, mlflow, wandb
wandb.init(mode="offline")
for function in (wandb.log, wandb.init, mlflow.log_metric, mlflow.log_metrics):
    pickle.dumps(function)
for epoch in (1, 2):
    wandb.log({"loss": 1 / epoch}, commit=False)
    wandb.log({"epoch": epoch})
wandb.log({"test": 7}, commit=False)
""")
    lab.write({"entry": "script.py"}, {"command": "{python} script.py"}, env={"MLFLOW_DISABLE_TELEMETRY": "true"})
    rows = [{"loss": 1, "epoch": 1}, {"loss": 0.5, "epoch": 2}, {"test": 7}]
    assert [(points(record), record["warnings"]) for record in lab.sweep_offline()] == [(rows, [])] * 2


def test_what_wandb_syncs_from_tensorboard_has_wandbs_names(lab):
    lab.script("""import wandb
from torch.utils.tensorboard import SummaryWriter
wandb.init(mode="offline", sync_tensorboard=True)
for part, loss in (("train", 0.25), ("valid", 0.5)):
    with SummaryWriter(f"../tb/{part}") as writer:
        writer.add_scalar("loss", loss, 3), writer.add_text("note", "text")
        writer.add_scalar("exact", 0.1, 3, new_style=True, double_precision=True)
wandb.finish()
""")
    lab.write({"entry": "script.py"}, objective={"metric": "train/loss", "goal": "min"})
    (record,) = lab.sweep_offline()
    assert (record["objective"], record["warnings"]) == (0.25, [])
    assert record["metrics"] == {"train/loss": 0.25, "valid/loss": 0.5, "exact": 0.1, "valid/exact": 0.1, "step": 3}


def test_lightnings_loggers_and_fabric_report_without_self_log(lab):
    lab.script("""import lightning, torch
from lightning.pytorch.loggers import CSVLogger
class Own(lightning.pytorch.loggers.Logger):
    name = version = "own"
    log_hyperparams = log_metrics = lambda *_, **__: None
class Model(lightning.LightningModule):
    def validation_step(self, batch):
        self.log("logged", 1.0), self.logger.log_metrics({"direct": 2}, step=5)
lightning.Trainer(logger=CSVLogger("csv")).validate(Model(), torch.utils.data.DataLoader([1]))
Own().log_metrics({"own": 3})
fabric = lightning.Fabric(loggers=CSVLogger("csv"))
fabric.log("one", torch.tensor(4), 6), lightning.Fabric().log_dict({"several": 5}, step=7)
""")
    lab.write({"entry": "script.py"})
    logged = [{"step": 5, "direct": 2}, {"logged": 1, "step": 0, "epoch": 0}, {"own": 3}, {"step": 6, "one": 4}]
    assert points(lab.sweep_offline()[0]) == [*logged, {"step": 7, "several": 5}]


TRAINER = """import accelerate, torch, transformers
del accelerate.Accelerator.set_trigger, accelerate.Accelerator.check_trigger  # as in accelerate 0.21
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        __import__("time").sleep(0.05)
        return {"loss": (0 * super().forward(x)).sum() + 1}
data = [{"x": torch.ones(1), "labels": 0}]
args = transformers.TrainingArguments("out", max_steps=600, eval_strategy="steps", eval_steps=1, report_to=[])
transformers.Trainer(Model(1, 1), args, train_dataset=data, eval_dataset=data).train()
"""


def test_a_trainers_metric_has_wandbs_name_and_an_old_accelerate_is_stopped(lab):
    lab.script(TRAINER)
    experiment = {"entry": "script.py", "early_stop": {"patience": 2}}
    lab.write(experiment, objective={"metric": "eval/loss", "goal": "min"})
    (record,) = lab.sweep()
    assert (record["objective"], record["stopped"]) == (1, "patience") and record["metrics"]["step"] < 600
    for at in ("best", "last"):
        lab.write(experiment, objective={"metric": "eval_loss", "goal": "min", "at": at})
        assert lab.results()[0]["objective"] == 1


def test_a_trainer_that_runs_on_is_not_shown_as_stopped(lab):
    lab.script("""import time, lightning, torch
class Model(lightning.LightningModule):
    def training_step(self, batch): self.log("loss", 1.0, on_epoch=True, on_step=False), time.sleep(0.3)
    def configure_optimizers(self): return None
lightning.Trainer(min_epochs=8, max_epochs=8, logger=False).fit(Model(), torch.utils.data.DataLoader([1]))
""")
    lab.write({"entry": "script.py", "early_stop": {"patience": 1}}, objective={"metric": "loss", "goal": "min"})
    (record,) = lab.sweep()
    assert (record["stopped"], record["metrics"]["epoch"]) == (None, 7)
