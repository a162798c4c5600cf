"""Takes the numbers that a script gives to W&B and MLflow, and those of Keras's `fit`.

Each library works as before, and no error reaches the script.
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
_TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.")  # their own hooks report these values already
_MARK = "_isorun_follows"

Record = Callable[[Mapping[str, Any]], None]


def follow_all() -> None:
    for library, wrap, source in (
        ("wandb", _wrap_wandb_log, "wandb"),
        ("wandb", _wrap_wandb_summary, "summary"),
        ("mlflow", _wrap_mlflow, "mlflow"),
        ("keras", _wrap_keras, "keras"),
        ("tf_keras", _wrap_keras, "keras"),
    ):
        when_imported(library, functools.partial(_try, wrap, functools.partial(_record, source)))


def _record(source: str, values: Mapping[str, Any]) -> None:
    numbers = _numbers_in(values)
    if numbers.keys() - _COUNTERS and client.rank() == 0:
        client.record(numbers, {client.SOURCE: source})


def _try(wrap: Callable[[Any, Record], None], record: Record, module: Any) -> None:
    with contextlib.suppress(Exception):
        wrap(module, record)


def _wrap_wandb_log(wandb: Any, record: Record) -> None:
    def values_of(data: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {"step": step, **data}

    def follow(run: Any) -> None:
        if _MARK not in vars(run.log):
            run.log = _recording(run.log, values_of, record)  # a disabled run does not use its class's
        if run is wandb.run:
            wandb.log = run.log

    _after_wandb_init(wandb, follow)


def _wrap_wandb_summary(wandb: Any, record: Record) -> None:
    """Only a summary's final values count, as in W&B."""
    latest: dict[str, Any] = {}

    def follow(run: Any) -> None:
        # A disabled run's summary is a plain dict, in which `log` leaves its own values too.
        if not isinstance(run.summary, dict) and _MARK not in vars(run.summary.update):
            # Assignments go through `update` too. A plain setattr would itself be one.
            vars(run.summary)["update"] = _recording(run.summary.update, _numbers_in, latest.update)

    _after_wandb_init(wandb, follow)
    atexit.register(record, latest)


def _after_wandb_init(wandb: Any, follow: Callable[[Any], None]) -> None:
    """A second `init` may give `follow` the same run."""
    original_init = wandb.init

    @functools.wraps(original_init)
    def init(*args: Any, **kwargs: Any) -> Any:
        run = original_init(*args, **kwargs)
        with contextlib.suppress(Exception):
            follow(run)
        return run

    wandb.init = init


def _wrap_mlflow(mlflow: Any, record: Record) -> None:
    def of_one(key: str, value: Any, step: Any = None, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {"step": step, key: value}

    def of_several(metrics: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {"step": step, **metrics}

    mlflow.log_metric = _recording(mlflow.log_metric, of_one, record)
    mlflow.log_metrics = _recording(mlflow.log_metrics, of_several, record)


def _wrap_keras(keras: Any, record: Record) -> None:
    """Every `fit` has a History callback."""

    def values_of(history: Any, epoch: int, logs: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        iterations = getattr(getattr(history.model, "optimizer", None), "iterations", None)
        return {"epoch": epoch, "step": None if iterations is None else int(iterations.numpy()), **(logs or {})}

    keras.callbacks.History.on_epoch_end = _recording(keras.callbacks.History.on_epoch_end, values_of, record)


def _recording(original: Any, values_of: Callable[..., Mapping[str, Any]], record: Record) -> Any:
    """`values_of` takes the same arguments as `original`."""

    @functools.wraps(original)
    def log(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            if not _is_called_by_a_trainer():
                record(values_of(*args, **kwargs))
        return original(*args, **kwargs)

    vars(log)[_MARK] = True
    return log


def _is_called_by_a_trainer() -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith(_TRAINERS))


def _numbers_in(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Pictures and tables are the tracker's alone. Nested names are joined with dots, as W&B does."""
    numbers: dict[str, Any] = {}
    for name, value in data.items():
        if isinstance(value, Mapping):
            numbers |= _numbers_in(value, f"{prefix}{name}.")
        elif hasattr(value, "__float__"):
            with contextlib.suppress(TypeError):
                numbers |= {} if isinstance(plain := client.plain(value), list) else {f"{prefix}{name}": plain}
    return numbers
