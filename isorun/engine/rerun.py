"""Rebuilds the `StartAttempt` message of a run's last attempt, for `isorun show` and `isorun debug`."""

import os

from isorun.engine.orders import OrderBuilder
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.messages import StartAttempt
from isorun.model.outcome import MemorySettings
from isorun.model.plan import Run, Sweep
from isorun.scheduler.actions import AttemptPlan
from isorun.store.folder import AttemptPaths


def order_again(sweep: Sweep, run: Run, history: RunHistory, scratch: str | None = None) -> StartAttempt:
    """Returns the `StartAttempt` message that would repeat a run's last attempt on the current code.

    With `scratch`, the run writes to that folder instead of its own, and starts as attempt 1 with no checkpoint.
    """
    last = history.attempts[-1].start if history.attempts else None
    settings, changes = (last.settings, last.changes) if last else (MemorySettings(), {})
    if scratch:
        run_dir = os.path.join(scratch, history.plan.dir)
        number = 1
        checkpoint = None
        paths = AttemptPaths.beside(os.path.join(scratch, "attempt.log"))
    else:
        run_dir = history.plan.dir
        number = len(history.attempts) or 1
        checkpoint = last.checkpoint if last else None
        paths = AttemptPaths.beside(last.log) if last else AttemptPaths.of(run_dir, number)
    plan = AttemptPlan(run, run_dir, number, [], settings, changes, None, None)
    return OrderBuilder(sweep, SweepHistory()).order(plan, paths, checkpoint)
