"""Holds back the endings that may be the first sign of the node's own death.

Slurm signals a job's processes one by one, the deepest first, and on a busy machine the node has time to see a run
die. Reported at once, that run would pass for failed, or behind a `| tee` for finished, and never start again.
"""

import math
import signal
import time

from msgspec import structs

from isorun.model.messages import AttemptEnded

_OUTLIVE_SECONDS = 1.0
_FROM_OUTSIDE = {code for number in (signal.SIGKILL, signal.SIGTERM) for code in (-number, 128 + number)}


class HeldEndings:
    def __init__(self, *, in_slurm: bool) -> None:
        self._in_slurm = in_slurm
        self._held: list[tuple[float, AttemptEnded]] = []
        self._signalled_at = math.inf

    def __bool__(self) -> bool:
        return bool(self._held)

    @property
    def wake_at(self) -> float:
        return min((due for due, _ in self._held), default=math.inf)

    def hold_if_doubtful(self, ended: AttemptEnded) -> bool:
        if doubtful := self._is_doubtful(ended):
            outlived = max(0, time.time() - ended.at)
            self._held.append((time.monotonic() - outlived + _OUTLIVE_SECONDS, ended))
        return doubtful

    def note_signal(self) -> None:
        self._signalled_at = min(self._signalled_at, time.monotonic())

    def take_due(self, now: float) -> list[AttemptEnded]:
        """A signal to the node settles the doubt: it has cut short what ended in the second before it."""
        cut_short = [
            structs.replace(ended, stop_reason="stop") for due, ended in self._held if due > self._signalled_at
        ]
        rest = [(due, ended) for due, ended in self._held if due <= self._signalled_at]
        self._held = [(due, ended) for due, ended in rest if due > now]
        return cut_short + [ended for due, ended in rest if due <= now]

    def _is_doubtful(self, ended: AttemptEnded) -> bool:
        if ended.stop_reason:
            return ended.stop_reason == "lost_keeper"
        if ended.exit_code in _FROM_OUTSIDE or ended.finish == "terminated":
            return True
        return self._in_slurm and ended.finish != "returned"
