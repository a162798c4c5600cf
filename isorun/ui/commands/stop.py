"""`isorun stop`."""

import contextlib

import click

from isorun.model.call import Call
from isorun.model.entries import CancelRequested, ExperimentCancelled, RunCancelled
from isorun.model.errors import UsageError
from isorun.model.history import RunHistory
from isorun.store import lock, requests
from isorun.store.journal import Journal
from isorun.store.results import Results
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
    """Stops a run or the sweep, and returns a message that says what was done."""
    if run and drain:
        raise UsageError("--drain is for the whole sweep; leave out either it or the run")
    if run and run.has_ended:
        return f"Run {run.plan.id[:8]} has already ended: {run.status}."
    holder = lock.live_holder(results.output)
    if run:
        if holder and run.plan.id not in results.sweep_history.runs:
            raise UsageError(f"the running sweep does not know run {run.plan.id[:8]}; take it out of the file instead")
        cancel(results, Call(frozenset([run.plan.id])))
        return f"Cancelled run {run.plan.id[:8]}. --retry-failed would run it again."
    if not (holder and requests.send(results.output, requests.Request(holder, "drain" if drain else "interrupt"))):
        return "No sweep is running."
    return "The sweep will end when its running runs have." if drain else "The sweep is stopping its runs."


def cancel(results: Results, call: Call) -> None:
    """Cancels the runs and searches in `call`.

    It asks the running sweep to do so. If there is none, it writes to the journal itself.
    """
    holder = lock.live_holder(results.output)
    if holder and requests.send(results.output, requests.Request(holder, "cancel", call)):
        return
    with contextlib.closing(Journal(results.output)) as journal:
        for identity in call.open_ended:
            journal.add(ExperimentCancelled(experiment=identity))
        for run in results.runs:
            if call.includes(run.plan.id, run.plan.experiment):
                journal.add(run.plan)
                history = journal.history.runs[run.plan.id]
                # Only request the cancellation of a run that is still marked as running. It may have finished just
                # before its sweep died, which the next sweep will check.
                if not history.has_ended:
                    journal.add((CancelRequested if history.status == "running" else RunCancelled)(id=run.plan.id))
        journal.commit()
