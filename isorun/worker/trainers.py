"""Takes metrics from Lightning's and transformers' Trainers, and asks them to stop, with no change to the script.

Outside a run these hooks do nothing, and inside one they never let an error reach the training.
"""

import contextlib
import functools
import math
import os
import sys
from types import SimpleNamespace
from typing import Any

from isorun.worker import client, saving
from isorun.worker.hooks import when_imported

_FROM_TRAINER = {client.SOURCE: "trainer"}
_STOP_FILE = "ISORUN_TRAINER_STOP"
HAS_STOPPED = b"\nstopped"
# The same entry points as in pyproject.toml.
ENTRY_POINTS = """\
[lightning.pytorch.callbacks_factory]
isorun = isorun.worker.trainers:lightning_callbacks
[pytorch_lightning.callbacks_factory]
isorun = isorun.worker.trainers:pytorch_lightning_callbacks
"""


def follow_transformers() -> None:
    """Patches the transformers Trainer once it is imported.

    Its logs then become metrics, early stopping can end it, and SIGTERM waits for its saves.
    """
    when_imported("transformers.trainer", _wrap_trainer)


def _wrap_trainer(module: Any) -> None:
    """Patches transformers' Trainer to record its logs, obey early stopping, and delay SIGTERM in saves."""
    with contextlib.suppress(Exception):
        original_log, original_train = module.Trainer.log, module.Trainer.train

        stopper = type("IsorunStopper", (_TrainerStopper, module.TrainerCallback), {})

        @functools.wraps(original_log)
        def log(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original_log(trainer, *args, **kwargs)
            with contextlib.suppress(Exception):
                if trainer.is_world_process_zero():
                    client.record(_with_true_loss(trainer.state.log_history[-1], trainer), _FROM_TRAINER)
            return result

        @functools.wraps(original_train)
        def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(Exception):
                checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
                if checkpoint and trainer.is_world_process_zero():
                    client.record({client.NOTE: "trainer_resumed"})
            with contextlib.suppress(Exception):
                # With several ranks, stop early only if accelerate has `check_trigger`, which version 0.21 lacks. The
                # ranks need it to agree on the step at which to stop.
                can_be_asked = trainer.accelerator.num_processes == 1 or hasattr(trainer.accelerator, "check_trigger")
                if can_be_asked and _listen_for_stop(is_first_rank=trainer.is_world_process_zero()):
                    trainer.remove_callback(stopper)
                    trainer.add_callback(stopper(trainer.accelerator))
            return original_train(trainer, *args, **kwargs)

        module.Trainer.log, module.Trainer.train = log, train
        saving.protect(module.Trainer, "_save_checkpoint", "save_model")


def _listen_for_stop(*, is_first_rank: bool) -> bool:
    """Creates an empty file, which the node writes to when it wants the Trainer to stop early.

    Only the first rank creates it. Returns whether the node has given this run a path for such a file.
    """
    if (path := os.environ.get(_STOP_FILE)) and is_first_rank:
        with contextlib.suppress(OSError), open(path, "wb"):
            pass
    return bool(path)


def _is_asked_to_stop() -> bool:
    with contextlib.suppress(OSError):
        return os.path.getsize(os.environ[_STOP_FILE]) > 0
    return False


def _confirm_stop() -> None:
    """Tells the node that the Trainer has stopped early. Otherwise the run is shown as having run to its end."""
    with contextlib.suppress(OSError), open(os.environ[_STOP_FILE], "ab") as file:
        file.write(HAS_STOPPED)


class _TrainerStopper:
    """A callback for the transformers Trainer that ends the training when early stopping asks for that."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._accelerator.num_processes == 1:  # with several ranks, checking at every step would slow the training
            self._stop_if_asked(args, state, control)

    def _stop_if_asked(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Tells the Trainer to stop, on all ranks together, if the node has asked for that."""
        with contextlib.suppress(Exception):
            is_asked = _is_asked_to_stop()
            if self._accelerator.num_processes > 1:
                if is_asked:
                    self._accelerator.set_trigger()
                is_asked = self._accelerator.check_trigger()
            # A Trainer that is already ending by itself was not stopped early.
            if is_asked and not control.should_training_stop:
                control.should_training_stop = True
                _confirm_stop()

    on_epoch_end = on_evaluate = _stop_if_asked


def _with_true_loss(logs: dict[str, Any], trainer: Any) -> dict[str, Any]:
    """Returns the logs, with the loss replaced by NaN if the weights or the gradient norm are not finite.

    transformers' Trainer leaves NaN losses out of its average, so a diverged model would log a loss of 0.
    """
    with contextlib.suppress(Exception):
        if logs.get("loss") == 0 or "train_loss" in logs:
            shards = (
                getattr(weight, "_local_tensor", weight)
                for weight in trainer.model.parameters()
                if weight.requires_grad
            )
            if not math.isfinite(logs.get("grad_norm") or 0) or not all(shard.isfinite().all() for shard in shards):
                return logs | {name: math.nan for name in ("loss", "train_loss") if name in logs}
    return logs


# Lightning finds these two through entry points, one for each of its package names.
def lightning_callbacks() -> list[Any]:
    return _callbacks("lightning.pytorch")


def pytorch_lightning_callbacks() -> list[Any]:
    return _callbacks("pytorch_lightning")


def _callbacks(package: str) -> list[Any]:
    """Returns the callbacks that isorun adds to each Lightning Trainer. There are none outside a run."""
    with contextlib.suppress(Exception):
        if "ISORUN_METRICS" in os.environ:
            callback = _make_callback(package)
            with contextlib.suppress(Exception):
                saving.protect(sys.modules[package].Trainer, "save_checkpoint")
                _give_own_log_version(package)
            return [callback]
    return []


def _give_own_log_version(package: str) -> None:
    """Makes Lightning's default logger use the name of the run's folder as its version, under Slurm.

    Lightning would use Slurm's job id, so all runs of one job would share a folder for logs and checkpoints.
    """
    connector: Any = sys.modules[f"{package}.trainer.connectors.logger_connector.logger_connector"]
    if connector.SLURMEnvironment.job_id() is not None:
        version = os.path.basename(os.environ["ISORUN_RUN_DIR"])
        connector.SLURMEnvironment = SimpleNamespace(job_id=lambda: version)


def _make_callback(package: str) -> Any:
    __import__(package)
    return type("IsorunMetrics", (_LightningMetrics, sys.modules[package].Callback), {"package": package})()


class _LightningMetrics:
    """A Lightning callback that records the logged values, and ends the training for early stopping."""

    package: str

    def __init__(self) -> None:
        self._sent: dict[str, Any] = {}  # each metric's tensor, as it was last sent
        # The step and epoch at the end of the previous epoch. Metrics that are logged after this callback's
        # `on_train_epoch_end` are recorded with these values.
        self._epoch_end: dict[str, int] | None = None
        self._may_be_stopped = self._has_asked = False

    def __reduce__(self) -> tuple[Any, ...]:  # ddp_spawn pickles the Trainer, and this class has no name to import
        return _make_callback, (self.package,)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Notes in the metrics file that the training has resumed, and whether in the middle of an epoch."""
        with contextlib.suppress(Exception):
            batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            is_mid_epoch = batches["current"]["ready"] and not batches["is_last_batch"]
            if trainer.state.fn == "fit" and trainer.is_global_zero:
                client.record({client.NOTE: "resumed_mid_epoch" if is_mid_epoch else "resumed"})

    def on_train_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        with contextlib.suppress(Exception):
            self._may_be_stopped = _listen_for_stop(is_first_rank=trainer.is_global_zero)
            client.announce_ranks()  # Lightning can launch the other ranks itself, after the worker has started

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # Reading a metric waits for the GPU, so it is done no more often than Lightning's own loggers do it.
        with contextlib.suppress(Exception):
            if is_logging := trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
                self._send(trainer)
            if is_logging or trainer.world_size == 1:
                self._stop_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Sends the epoch's metrics, and stops the training if the node has asked for that.

        The LightningModule's own `on_train_epoch_end` runs after this one, so what it logs is sent when the next epoch
        starts.
        """
        self._send(trainer)
        with contextlib.suppress(Exception):
            self._epoch_end = _position_of(trainer)
            self._stop_if_asked(trainer)

    def _stop_if_asked(self, trainer: Any) -> None:
        if self._may_be_stopped and trainer.strategy.reduce_boolean_decision(_is_asked_to_stop(), all=False):
            self._has_asked |= not trainer.should_stop
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._send(trainer)
        # Confirm the stop only if the training really ended early. Under `min_epochs`, Lightning may have ignored the
        # request and trained to the end.
        with contextlib.suppress(Exception):
            has_epochs_left = not 0 <= trainer.max_epochs <= trainer.current_epoch or not trainer.is_last_batch
            if self._has_asked and has_epochs_left and not 0 <= trainer.max_steps <= trainer.global_step:
                _confirm_stop()

    def _send(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Records the values that Lightning has logged since the last call, with their step and epoch."""
        with contextlib.suppress(Exception):
            if trainer.sanity_checking:
                return
            # Read this on every rank, since Lightning may average the metrics across ranks here.
            metrics = dict(trainer.callback_metrics)
            if not trainer.is_global_zero:
                return
            new = {name: value for name, value in metrics.items() if not _is_same_tensor(value, self._sent.get(name))}
            self._sent |= new
            position, self._epoch_end = self._epoch_end or _position_of(trainer), None
            if new:
                client.record(new, position, _FROM_TRAINER)

    on_train_epoch_start = on_validation_end = on_test_end = _send

    def on_exception(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Sends the unsent metrics of the epoch that has just ended.

        If the run is interrupted between two epochs, its checkpoint is already saved. It then resumes at the next
        epoch, and these metrics would be lost.
        """
        # With several ranks, reading the metrics could wait forever for a rank that has already exited.
        if self._epoch_end and trainer.world_size == 1:
            self._send(trainer)


def _position_of(trainer: Any) -> dict[str, int]:
    return {"step": trainer.global_step, "epoch": trainer.current_epoch}


def _is_same_tensor(value: Any, sent: Any) -> bool:
    """Returns whether a metric is still the tensor that was last recorded.

    Each time a metric is logged it gets a new tensor, even if its value is the same.
    """
    if not (hasattr(value, "data_ptr") and hasattr(sent, "data_ptr")):
        return value is sent
    return bool(value.data_ptr() == sent.data_ptr())
