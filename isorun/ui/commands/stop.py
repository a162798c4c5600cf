"""`isorun stop`."""

import contextlib

from isorun.model.entries import RunCancelled
from isorun.model.errors import UsageError
from isorun.model.history import RunHistory
from isorun.store import lock, stop_requests
from isorun.store.journal import Journal
from isorun.store.records import Results, open_ending


def stop(results: Results, run: RunHistory | None, *, drain: bool) -> str:
    """Says what was done."""
    if run and drain:
        raise UsageError("--drain is for the whole sweep; leave out either it or the run")
    if run and run.has_ended:
        return f"Run {run.plan.id[:8]} has already ended: {run.status}."
    holder = lock.live_holder(results.output)
    if run:
        if holder and run.plan.id not in results.state.runs:
            raise UsageError(f"the running sweep does not know run {run.plan.id[:8]}; take it out of the file instead")
        if not (
            holder and stop_requests.send(results.output, stop_requests.StopRequest(holder, "cancel", run.plan.id))
        ):
            _cancel_at_rest(results, run)
        return f"Cancelled run {run.plan.id[:8]}. --retry-failed would run it again."
    if not (
        holder
        and stop_requests.send(results.output, stop_requests.StopRequest(holder, "drain" if drain else "interrupt"))
    ):
        return "No sweep is running."
    return "The sweep will end when its running runs have." if drain else "The sweep is stopping its runs."


def _cancel_at_rest(results: Results, run: RunHistory) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(lock.Lock(results.output).release)
        journal = stack.enter_context(contextlib.closing(Journal(results.output)))
        journal.add(run.plan)
        state = journal.state.runs[run.plan.id]
        if state.status == "running":
            journal.add(open_ending(results.output, state.attempts[-1], "interrupted"))
        if not state.has_ended:
            journal.add(RunCancelled(id=run.plan.id))
        journal.commit()
