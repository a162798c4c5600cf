"""`isorun sweep`, `plan` and `find-batch`: the commands that take a sweep file."""

import contextlib
import os
import sys
import time
from typing import NoReturn, get_args

import click

from isorun.config.load import load
from isorun.engine.find_batch import find_batches
from isorun.engine.session import SweepOptions
from isorun.model.errors import AlreadyRunning, SweepError
from isorun.model.plan import FindMode, experiments_in, label
from isorun.model.units import show_count
from isorun.policy.search_settings import runs_of, with_proposed_runs
from isorun.sources.search.sampler import sample_settings
from isorun.sources.sweep_file import WatchedFile, select, version_of
from isorun.store.journal import replay
from isorun.store.records import ranked
from isorun.ui import export
from isorun.ui.commands.common import devices_option, format_option, only_option, print_message, print_rows, print_table
from isorun.ui.run import LAST_OUTPUT_SECONDS, SweepSummary, run_and_report, seconds_in, with_overrides
from isorun.ui.terminal import tables
from isorun.ui.terminal.progress import Terminal
from isorun.ui.terminal.searches import describe_early_stopping, describe_searches
from isorun.ui.text import printable

_ROWS_AFTER_SWEEP = 30
_STARTUP_SECONDS = 0.4  # Python and the imports, before any of this runs


@click.command()
@click.argument("file")
@click.option("--retry-failed", is_flag=True, help="Also run those that ended and are neither ok nor pruned.")
@click.option("--fresh", is_flag=True, help="Move the selected runs' output aside, and run them anew.")
@only_option
@devices_option
@click.option("--parallel", type=int, metavar="N", help="Most runs at once.")
@click.option("--output", metavar="DIR", help="The output folder, in place of the file's.")
@click.option("--time-limit", metavar="8h", help="Be over within this time, and exit 75 if work remains.")
@click.option("--quiet", "-q", is_flag=True, help="Print only what needs attention.")
@click.option("--watch", is_flag=True, help="Take up edits of FILE while running.")
@click.option("--local", is_flag=True, help="Use only this machine, whatever Slurm could add.")
def sweep(
    file: str,
    retry_failed: bool,
    fresh: bool,
    only: tuple[str, ...],
    devices: str | None,
    parallel: int | None,
    output: str | None,
    time_limit: str | None,
    quiet: bool,
    watch: bool,
    local: bool,
) -> None:
    """Run the runs of FILE that have not ended yet."""
    began, seconds = time.monotonic(), seconds_in(time_limit)
    watched = WatchedFile(file, version_of(file)) if watch else None
    plan = with_overrides(load(file), devices, parallel, output)
    left = seconds and max(seconds - _STARTUP_SECONDS - (time.monotonic() - began), 1e-3)
    options = SweepOptions(only, retry_failed, fresh, left, watched, local)
    with Terminal(quiet=quiet) as terminal:
        try:
            summary = run_and_report(plan, options, terminal, _print_news if quiet else _print_summary)
            error, code, patience = summary.outcome.error, summary.exit_code, summary.seconds_for_output
        except SweepError as raised:
            is_routine = quiet and type(raised) is AlreadyRunning  # under cron, yesterday's start may still be going
            error, code, patience = None if is_routine else raised, raised.exit_code, left
        terminal.close_view()
        if error:
            terminal.print(lambda: print_message(*str(error).split("\n")))
        _exit_after_output(terminal, patience and max(patience, LAST_OUTPUT_SECONDS), code)


def _exit_after_output(terminal: Terminal, seconds: float | None, code: int) -> NoReturn:
    with contextlib.suppress(KeyboardInterrupt):
        if terminal.wait(seconds):
            sys.exit(code)
    os._exit(code)  # Python's own exit would wait for the stream too


def _print_summary(summary: SweepSummary) -> None:
    print_table(ranked(summary.selected, summary.results.objective), summary.results, most=_ROWS_AFTER_SWEEP)
    if summary.exit_code > 1:
        print_message("Stopped. The same command continues from here.")
    elif summary.exit_code:
        print_message("Add --retry-failed to try the runs that did not end well again.")


def _print_news(summary: SweepSummary) -> None:
    if text := "\n".join(tables.failures_and_warnings(summary.news, summary.results.swept, _ROWS_AFTER_SWEEP)).strip():
        click.echo(text, err=True)


@click.command()
@click.argument("file")
@only_option
@format_option("table", "json")
def plan(file: str, only: tuple[str, ...], form: str) -> None:
    """Check FILE and list its runs, starting nothing."""
    loaded = load(file)
    chosen = select(with_proposed_runs(loaded, replay(loaded.output)) if loaded.searches else loaded, only)
    runs = chosen.runs
    if form == "json":
        export.write_json(
            ({"id": run.id, "name": run.experiment.name, "params": run.params} for run in runs), sys.stdout
        )
        return
    rows = [[run.id[:8], run.experiment.name, label("", run.params).strip()] for run in runs]
    if rows:
        print_rows(lambda: [["id", "name", "params"], *rows])
    if chosen.searches:
        click.echo("\n".join(map(printable, describe_searches(chosen.searches))).removeprefix("" if rows else "\n"))
    for line in describe_early_stopping(experiments_in(runs, chosen.searches)):
        click.echo(printable(line))
    print_message(show_count(len(runs), "run") + " so far" * bool(chosen.searches))


@click.command("find-batch")
@click.argument("file")
@click.option("--mode", type=click.Choice(get_args(FindMode)), help="Default: the file's batch.find, or else fit.")
@only_option
@devices_option
@format_option("table", "json")
def find_batch(file: str, mode: FindMode | None, only: tuple[str, ...], devices: str | None, form: str) -> None:
    """Find the largest batch that fits, for each group of runs in FILE that need the same memory."""
    plan = with_overrides(load(file), devices)
    chosen = select(plan, only)
    runs = [*chosen.runs, *(run for one in chosen.searches for run in runs_of(one, sample_settings(one, 1)[0])[:1])]
    with Terminal() as terminal:
        searches, stopped_by = find_batches(plan, runs, mode, terminal)
        terminal.close_view()
        found = [export.batch_search_as_json(search) for search in searches]
        if stopped_by and not terminal.wait(LAST_OUTPUT_SECONDS):
            os._exit(128 + stopped_by)
    if form == "json":
        export.write_json(found, sys.stdout)
    else:
        print_rows(lambda: tables.batch_search_rows(found))
    sys.stdout.flush()
    sys.exit(128 + stopped_by if stopped_by else int(any(one["batch_size"] is None for one in found)))
