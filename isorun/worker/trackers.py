"""Takes the numbers that a script gives to `wandb.log`. W&B itself works as before, and no error reaches the script."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import Any

from isorun.worker import client
from isorun.worker.hooks import when_imported

_TRAINERS = ("lightning.", "pytorch_lightning.", "transformers.")  # their own hooks report these values already


def follow_wandb() -> None:
    when_imported("wandb", _wrap_init)


def _wrap_init(wandb: Any) -> None:
    with contextlib.suppress(Exception):
        original_init = wandb.init

        @functools.wraps(original_init)
        def init(*args: Any, **kwargs: Any) -> Any:
            run = original_init(*args, **kwargs)
            with contextlib.suppress(Exception):
                if "_isorun_follows" not in vars(run.log):  # a second `init` may return the same run
                    run.log = _recording(run.log)  # a disabled run has a `log` of its own, so the class's would not do
                if run is wandb.run:
                    wandb.log = run.log
            return run

        wandb.init = init


def _recording(original_log: Any) -> Any:
    @functools.wraps(original_log)
    def log(data: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            is_a_trainers = sys._getframe(1).f_globals["__name__"].startswith(_TRAINERS)
            if not is_a_trainers and (numbers := _numbers_in(data)):
                client.record(numbers if step is None else {"step": step} | numbers)
        return original_log(data, step, *args, **kwargs)

    vars(log)["_isorun_follows"] = True
    return log


def _numbers_in(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Pictures and tables are W&B's alone. It joins nested names with dots."""
    numbers: dict[str, Any] = {}
    for name, value in data.items():
        if isinstance(value, Mapping):
            numbers |= _numbers_in(value, f"{prefix}{name}.")
        elif hasattr(value, "__float__"):
            with contextlib.suppress(TypeError):
                numbers |= {} if isinstance(plain := client.plain(value), list) else {f"{prefix}{name}": plain}
    return numbers
