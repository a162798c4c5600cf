"""Records the metrics that a script logs through W&B, MLflow, Fabric, Lightning's loggers or Keras.

Each library works as before, and an error in these hooks never reaches the script.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from isorun.worker import client
from isorun.worker.hooks import when_imported

_COUNTERS = {"step", "epoch"}
# Logging calls made from inside these libraries are skipped, since isorun's hooks for those libraries have already
# recorded the values.
_LIBRARIES = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "transformers.", "mlflow.")
_MARK = "_isorun_follows"

Record = Callable[[Mapping[str, Any]], None]


def follow_all() -> None:
    """Wraps the logging functions of W&B, MLflow, Fabric and Keras, each once it is imported."""
    for library, wrap, source in (
        ("wandb", _wrap_wandb_log, "wandb"),
        ("wandb", _wrap_wandb_summary, "summary"),
        ("mlflow", _wrap_mlflow, "mlflow"),
        ("lightning.fabric", _wrap_fabric, "logger"),
        ("lightning_fabric", _wrap_fabric, "logger"),
        ("keras", _wrap_keras, "keras"),
        ("tf_keras", _wrap_keras, "keras"),
    ):
        when_imported(library, functools.partial(_wrap_ignoring_errors, wrap, functools.partial(_record, source)))


def _record(source: str, values: Mapping[str, Any]) -> None:
    """Saves the numbers that a script gave to a tracker such as W&B as metrics, on rank 0 only."""
    numbers = _numbers_in(values)
    if numbers.keys() - _COUNTERS and client.rank() == 0:
        client.record(numbers, {client.SOURCE: source})


def _wrap_ignoring_errors(wrap: Callable[[Any, Record], None], record: Record, module: Any) -> None:
    with contextlib.suppress(Exception):
        wrap(module, record)


def _wrap_wandb_log(wandb: Any, record: Record) -> None:
    """Patches W&B so that, after each `wandb.init`, the numbers given to `log` are recorded too."""
    uncommitted: dict[str, Any] = {}

    def values_of(
        data: Mapping[str, Any], step: Any = None, commit: Any = None, *_: Any, **__: Any
    ) -> Mapping[str, Any]:
        """Returns the metrics to record for one `wandb.log` call.

        With `commit=False` and no `step`, it returns {} and keeps the values for the next call, which can add the epoch
        that they belong to.
        """
        uncommitted.update(_numbers_in(data))
        if commit is False and step is None:
            return {}
        row = {"step": step, **uncommitted}
        uncommitted.clear()
        return row

    def follow(run: Any) -> None:
        if _MARK in vars(run.log):
            return
        if "log" in vars(run):  # in older W&B versions, a disabled run has a `log` of its own
            run.log = _wrap_to_record(run.log, values_of, record)
        else:  # patch the class, so that `wandb.log` stays a method and can be pickled
            type(run).log = _wrap_to_record(
                type(run).log, lambda _, *args, **kwargs: values_of(*args, **kwargs), record
            )
        if run is wandb.run:
            wandb.log = run.log

    _after_wandb_init(wandb, follow)
    atexit.register(record, uncommitted)


def _wrap_wandb_summary(wandb: Any, record: Record) -> None:
    """Records the values of `run.summary` at exit. Only the final ones count, as in W&B."""
    latest: dict[str, Any] = {}

    def follow(run: Any) -> None:
        # Skip a disabled run's summary. It is a plain dict that `log` writes to as well, so its values would be
        # recorded twice.
        if not isinstance(run.summary, dict) and _MARK not in vars(run.summary.update):
            # `summary["x"] = 1` calls `update` too, so wrapping `update` is enough. It is set through `vars`, since W&B
            # would store `summary.update = ...` as a summary value.
            vars(run.summary)["update"] = _wrap_to_record(run.summary.update, _numbers_in, latest.update)

    _after_wandb_init(wandb, follow)
    atexit.register(record, latest)


def _after_wandb_init(wandb: Any, follow: Callable[[Any], None]) -> None:
    """Calls `follow` with the run after each `wandb.init`. A second `init` may give the same run."""
    original_init = wandb.init

    @functools.wraps(original_init)
    def init(*args: Any, **kwargs: Any) -> Any:
        run = original_init(*args, **kwargs)
        with contextlib.suppress(Exception):
            follow(run)
        return run

    _replace(wandb, "init", init)


def _wrap_mlflow(mlflow: Any, record: Record) -> None:
    def of_one(key: str, value: Any, step: Any = None, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {"step": step, key: value}

    def of_several(metrics: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {"step": step, **metrics}

    def of_client(
        client: Any, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, *_: Any, **__: Any
    ) -> Mapping[str, Any]:
        return {"step": step, key: value}

    _replace(mlflow, "log_metric", _wrap_to_record(mlflow.log_metric, of_one, record))
    _replace(mlflow, "log_metrics", _wrap_to_record(mlflow.log_metrics, of_several, record))
    mlflow.tracking.MlflowClient.log_metric = _wrap_to_record(
        mlflow.tracking.MlflowClient.log_metric, of_client, record
    )


def _wrap_fabric(fabric: Any, record: Record) -> None:
    """Records what Fabric and its loggers log. Lightning's loggers all derive from Fabric's."""

    def of_several(owner: Any, metrics: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {"step": step, **metrics}

    def of_one(owner: Any, name: str, value: Any, step: Any = None) -> Mapping[str, Any]:
        return {"step": step, name: value}

    def follow(logger: Any) -> None:
        if "log_metrics" in vars(logger) and _MARK not in vars(logger.log_metrics):
            logger.log_metrics = _wrap_to_record(logger.log_metrics, of_several, record)
        for kind in logger.__subclasses__():
            follow(kind)

    def follow_new(logger: Any, /, **keywords: Any) -> None:
        super(base, logger).__init_subclass__(**keywords)
        with contextlib.suppress(Exception):
            follow(logger)

    fabric.Fabric.log = _wrap_to_record(fabric.Fabric.log, of_one, record)
    fabric.Fabric.log_dict = _wrap_to_record(fabric.Fabric.log_dict, of_several, record)
    follow(base := fabric.loggers.Logger)
    base.__init_subclass__ = classmethod(follow_new)


def _wrap_keras(keras: Any, record: Record) -> None:
    """Records each epoch's metrics from the History callback, which every Keras `fit` has."""

    def values_of(history: Any, epoch: int, logs: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        iterations = getattr(getattr(history.model, "optimizer", None), "iterations", None)
        return {"epoch": epoch, "step": None if iterations is None else int(iterations.numpy()), **(logs or {})}

    keras.callbacks.History.on_epoch_end = _wrap_to_record(keras.callbacks.History.on_epoch_end, values_of, record)


def _wrap_to_record(original: Any, values_of: Callable[..., Mapping[str, Any]], record: Record) -> Any:
    """Wraps a logging function so that its values are recorded too.

    `values_of` takes the same arguments as `original`, and returns the values to pass to `record`.
    """

    @functools.wraps(original)
    def log(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(_LIBRARIES):
                record(values_of(*args, **kwargs))
        return original(*args, **kwargs)

    vars(log)[_MARK] = True
    return log


def _replace(module: Any, name: str, replacement: Any) -> None:
    """Replaces a module's function, also in the module that defines it, where pickle looks for it."""
    setattr(module, name, replacement)
    setattr(sys.modules[replacement.__module__], replacement.__name__, replacement)


def _numbers_in(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the numbers in logged data, without pictures and tables.

    Nested names are joined with dots, as W&B does.
    """
    numbers: dict[str, Any] = {}
    for name, value in data.items():
        if isinstance(value, Mapping):
            numbers |= _numbers_in(value, f"{prefix}{name}.")
        elif hasattr(value, "__float__"):
            with contextlib.suppress(TypeError):
                numbers |= {} if isinstance(plain := client.plain(value), list) else {f"{prefix}{name}": plain}
    return numbers
