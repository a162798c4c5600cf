"""W&B, MLflow and Keras, with the real libraries and no network."""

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


def test_fire_is_caught_reading_false_as_text(lab):
    lab.script("import fire\nfire.Fire(lambda amp: print(repr(amp)))")
    lab.write(
        {"name": "a"},
        {"name": "b", "flags": {"booleans": "python"}},
        defaults={"entry": "script.py", "params": {"amp": False}},
    )
    assert [[one["kind"] for one in record["warnings"]] for record in lab.sweep()] == [["no_effect"], []]
