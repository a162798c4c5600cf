"""Ends a probe after a few steps of the user's real workload."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from isorun.worker import client
from isorun.worker.hooks import when_imported


def end_after(steps: int, on_first: Callable[[str], None], on_last: Callable[[], None]) -> None:
    """Ends a batch probe after `steps` optimizer steps or `isorun.log` calls.

    `on_first` gets "optimizer" or "log" at the first step of each. After the last step, `on_last` is called and the
    training blocks until the node kills it.
    """
    counts: Counter[int] = Counter()

    def count(kind: str, source: object) -> None:
        counts[id(source)] += 1
        if counts[id(source)] == 1:
            on_first(kind)
        if counts[id(source)] >= steps:
            on_last()
            # Block rather than raise: the training could catch an exception, or answer it by saving.
            threading.Event().wait()

    def watch_optimizers(module: Any) -> None:
        module.register_optimizer_step_post_hook(lambda optimizer, *_: count("optimizer", optimizer))

    client.after_each_log(lambda: count("log", client))
    when_imported("torch.optim.optimizer", watch_optimizers)
