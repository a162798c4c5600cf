"""`isorun stop`."""

import contextlib

import click

from isorun.model.entries import CancelRequested, RunCancelled
from isorun.model.errors import UsageError
from isorun.model.history import RunHistory
from isorun.store import lock, requests
from isorun.store.journal import Journal
from isorun.store.records import Results
from isorun.ui.commands import lookup
from isorun.ui.commands.common import print_message, run_argument, target_argument


@click.command()
@target_argument
@run_argument(required=False)
@click.option("--drain", is_flag=True, help="Let the running runs finish, and start no more.")
def stop(target: str, run: str | None, drain: bool) -> None:
    """Cancel RUN, or interrupt the whole sweep."""
    found = lookup.open_running(target)
    print_message(_stop(found, None if run is None else lookup.find_run(found, run, prefer_started=False), drain=drain))


def _stop(results: Results, run: RunHistory | None, *, drain: bool) -> str:
    """Says what was done."""
    if run and drain:
        raise UsageError("--drain is for the whole sweep; leave out either it or the run")
    if run and run.has_ended:
        return f"Run {run.plan.id[:8]} has already ended: {run.status}."
    holder = lock.live_holder(results.output)
    if run:
        if holder and run.plan.id not in results.sweep_history.runs:
            raise UsageError(f"the running sweep does not know run {run.plan.id[:8]}; take it out of the file instead")
        if not (holder and requests.send(results.output, requests.Request(holder, "cancel", run.plan.id))):
            _cancel_without_sweep(results, run)
        return f"Cancelled run {run.plan.id[:8]}. --retry-failed would run it again."
    if not (holder and requests.send(results.output, requests.Request(holder, "drain" if drain else "interrupt"))):
        return "No sweep is running."
    return "The sweep will end when its running runs have." if drain else "The sweep is stopping its runs."


def _cancel_without_sweep(results: Results, run: RunHistory) -> None:
    with contextlib.closing(Journal(results.output)) as journal:
        journal.add(run.plan)
        history = journal.history.runs[run.plan.id]
        if not history.has_ended:  # an attempt that was left open is closed by the next start, as it may have finished
            journal.add((CancelRequested if history.status == "running" else RunCancelled)(id=run.plan.id))
        journal.commit()
