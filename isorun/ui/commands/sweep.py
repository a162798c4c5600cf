"""`isorun sweep` and `find-batch`: the commands that start runs."""

import contextlib
import functools
import os
import shlex
import sys
import time
from pathlib import Path
from typing import NoReturn, get_args

import click

from isorun.config.load import load
from isorun.engine.find_batch import find_batches
from isorun.engine.session import SweepOptions
from isorun.model.errors import AlreadyRunning, SweepError
from isorun.model.history import SweepHistory
from isorun.model.notices import Message
from isorun.model.outcome import ENDED_WELL
from isorun.model.plan import FindMode
from isorun.sources.search.sampler import sample_settings
from isorun.sources.sweep_file import WatchedFile, check_selection, version_of
from isorun.store.seeds import by_seed
from isorun.study.agenda import Agenda
from isorun.study.search_settings import runs_of
from isorun.study.selection import Selection
from isorun.ui import export
from isorun.ui.commands.common import (
    devices_option,
    file_argument,
    format_option,
    only_option,
    output_option,
    print_message,
    print_rows,
    print_stages,
    print_table,
)
from isorun.ui.detach import Detached
from isorun.ui.run import LAST_OUTPUT_SECONDS, SweepSummary, run_and_report, seconds_in, with_overrides
from isorun.ui.terminal import tables
from isorun.ui.terminal.hints import idle_gpu_hint
from isorun.ui.terminal.progress import Terminal
from isorun.ui.verdicts import verdict_lines

_ROWS_AFTER_SWEEP = 30
_SETTINGS_AFTER_SWEEP = 10
_STARTUP_SECONDS = 0.4  # roughly how long Python and the imports take, which counts towards --time-limit


@click.command()
@file_argument
@click.option("--retry-failed", is_flag=True, help="Also run those that ended and are neither ok nor pruned.")
@click.option("--fresh", is_flag=True, help="Move the selected runs' output aside, and run them anew.")
@only_option
@devices_option
@click.option("--parallel", type=int, metavar="N", help="Most runs at once.")
@output_option
@click.option("--time-limit", metavar="8h", help="Be over within this time, and exit 75 if work remains.")
@click.option("--quiet", "-q", is_flag=True, help="Print only what needs attention.")
@click.option("--watch", is_flag=True, help="Take up edits of FILE while running.")
@click.option("--local", is_flag=True, help="Use only this machine, and not Slurm, Ray or `hosts`.")
@click.option("--detach", "-d", is_flag=True, help="Return once it runs, and let it outlive the terminal.")
@format_option("table", "markdown", "latex")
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
    detach: bool,
    form: str,
) -> None:
    """Run the runs of FILE that have not ended yet."""
    began = time.monotonic()
    seconds = seconds_in(time_limit)
    watched = WatchedFile(file, version_of(file), takes_edits=watch)
    plan = with_overrides(load(file), devices, parallel, output)
    left = seconds and max(seconds - _STARTUP_SECONDS - (time.monotonic() - began), 1e-3)
    detached = Detached() if detach else None  # fork before any thread starts
    with Terminal(quiet=quiet, plain=detach) as terminal:
        on_detach = (
            functools.partial(_announce_and_detach, detached, terminal, output or file, plan.output)
            if detached
            else None
        )
        options = SweepOptions(only, retry_failed, fresh, left, watched, local, on_detach)
        try:
            print_summary = _print_new_problems if quiet else functools.partial(_print_summary, form=form)
            summary = run_and_report(plan, options, terminal, print_summary)
            error, code, patience = summary.outcome.error, summary.exit_code, summary.seconds_for_output
        except SweepError as raised:
            # With --quiet, as under cron, print no error if an earlier `isorun sweep` is still running. That is normal.
            is_routine = quiet and type(raised) is AlreadyRunning
            error, code, patience = None if is_routine else raised, raised.exit_code, left
        terminal.close_view()
        if error:
            terminal.print(lambda: print_message(*str(error).split("\n")))
        _exit_after_output(terminal, patience and max(patience, LAST_OUTPUT_SECONDS), code)


def _announce_and_detach(detached: Detached, terminal: Terminal, target: str, output: Path) -> None:
    terminal.report(Message(f"detached as pid {os.getpid()}; see `isorun status {shlex.quote(target)}`"))
    terminal.print(lambda: detached.let_go(output))


def _exit_after_output(terminal: Terminal, seconds: float | None, code: int) -> NoReturn:
    """Exits with `code` once all output is printed, or after `seconds` if printing is blocked."""
    with contextlib.suppress(KeyboardInterrupt):
        if terminal.wait(seconds):
            sys.exit(code)
    os._exit(code)  # printing is blocked or was interrupted, and sys.exit would hang as it flushes the same stream


def _print_summary(summary: SweepSummary, form: str) -> None:
    results = summary.results
    if form == "table":
        print_table(results.ranked(summary.selected), results, most=_ROWS_AFTER_SWEEP)
    else:
        stages = [by_seed(own, results)[:_SETTINGS_AFTER_SWEEP] for own in tables.by_stage(summary.selected, results)]
        print_stages(stages, results, form, is_grouped=True)
        if summary.selected:
            for line in verdict_lines(tables.by_stage(summary.selected, results), results):
                print_message(line)
    for line in idle_gpu_hint(
        [record for record in summary.selected if record.id in summary.outcome.worked_on], results
    ):
        print_message(line)
    if summary.exit_code > 1:
        print_message("Stopped. The same command continues from here.")
    elif any(record.status not in (*ENDED_WELL, "pending") for record in summary.selected):
        print_message("Add --retry-failed to try the runs that did not end well again.")


def _print_new_problems(summary: SweepSummary) -> None:
    """Prints only the failures and warnings that are new since this command began, for `--quiet`."""
    if text := "\n".join(tables.failures_and_warnings(summary.news, summary.results, _ROWS_AFTER_SWEEP)).strip():
        click.echo(text, err=True)


@click.command("find-batch")
@file_argument
@click.option("--mode", type=click.Choice(get_args(FindMode)), help="Default: the file's batch.find, or else fit.")
@only_option
@devices_option
@format_option("table", "json")
def find_batch(file: str, mode: FindMode | None, only: tuple[str, ...], devices: str | None, form: str) -> None:
    """Find the largest batch that fits, for each group of runs in FILE that need the same memory."""
    plan = with_overrides(load(file), devices)
    agenda = Agenda(plan, SweepHistory(), Selection(only))
    check_selection(agenda)
    runs = agenda.picked_runs()
    for search in (progress.search for progress in agenda.picked_searches()):
        runs += runs_of(search, sample_settings(search, 1)[0])[:1]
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
    sys.exit(128 + stopped_by if stopped_by else int(any(search["batch_size"] is None for search in found)))
