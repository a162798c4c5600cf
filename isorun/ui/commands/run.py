"""`isorun run` and `isorun wait`: from a command line that works to its results."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from isorun.config.from_call import CallOptions
from isorun.config.load import load
from isorun.files.archive import current_umask
from isorun.model.call import Call
from isorun.model.errors import SweepError, UsageError
from isorun.model.units import parse_duration, show_count
from isorun.store import lock
from isorun.store.results import Results
from isorun.ui import export, joining, submitting
from isorun.ui.commands import lookup
from isorun.ui.commands.common import format_option, print_message, print_table
from isorun.ui.commands.stop import cancel
from isorun.ui.detach import LOG
from isorun.ui.terminal.hints import idle_gpu_hint, objective_hint
from isorun.ui.terminal.progress import Terminal
from isorun.ui.text import near_path
from isorun.ui.waiting import Waiter

_MAX_ROWS = 30
_MAX_RESTARTS = 3  # how many times a waiting `isorun run` restarts a sweep that was killed


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--grid", metavar="NAME=A,B", multiple=True, help="Every combination runs. May be repeated.")
@click.option("--search", metavar="NAME=LOW:HIGH[:log]", multiple=True, help="Or NAME=A,B. May be repeated.")
@click.option("--runs", type=click.IntRange(1), metavar="N", help="How many settings the search tries.")
@click.option("--time", metavar="8h", help="For how long the search goes on.")
@click.option("--early-stop", is_flag=True, help="Stop runs that fall behind.")
@click.option("--seeds", type=click.IntRange(1), metavar="N", help="Repeat each setting with so many seeds.")
@click.option("--min", metavar="METRIC", help="Rank by the lowest of this printed or logged metric.")
@click.option("--max", metavar="METRIC", help="Or by the highest. Later calls may leave both out.")
@click.option("--set", metavar="KEY=VALUE", multiple=True, help="Any other experiment key, as in gpus=2.")
@click.option("--name", help="Default: the script's.")
@click.option("--file", type=click.Path(readable=False), help=f"The sweep file. Default: {lookup.DEFAULT_FILE}.")
@click.option("--retry-failed", is_flag=True, help="Run those again that an earlier call like this left failed.")
@click.option("--detach", "-d", is_flag=True, help="Return once the runs are queued.")
@format_option("table", "json")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def run(retry_failed: bool, detach: bool, form: str, **given: Any) -> None:
    """Run a command, or a grid or search of it, on the next free GPUs."""
    options = CallOptions(**given)
    file = os.path.expanduser(options.file or lookup.DEFAULT_FILE)
    with submitting.one_call_at_a_time(Path(file)):
        sweep, call, text, code = submitting.prepare(options, Path(file))
        call = structs.replace(call, retry_failed=retry_failed, env=dict(os.environ))
        if code:
            code.save(current_umask())
        text.save()
        try:
            is_later = joining.join(file, sweep, call).outcome == "later"
        except (SweepError, KeyboardInterrupt):
            text.undo()
            raise
    if is_later:
        print_message("The running sweep takes no more runs. These start when it has ended.")
    if detach and form == "table":
        ids = " ".join(id[:8] for id in call.runs) if len(call.runs) == 1 and not call.open_ended else ""
        what = "the experiment" if call.open_ended else show_count(len(call.runs), "run")
        print_message(
            f"Queued {what}. `{' '.join(filter(None, ['isorun wait', options.file, ids]))}` gives the results."
        )
        return
    waiter = Waiter(lambda: Results(sweep.output, sweep), call)
    if detach:
        export.write_json(map(export.as_json, waiter.records), sys.stdout)
        return
    if waiter.has_ended:
        print_message("These runs have ended, and the code is as it was. Nothing was run again.")
    try:
        _wait_for_call(waiter, file, call, is_later=is_later)
    except KeyboardInterrupt:
        cancel(Results(sweep.output, sweep), structs.replace(call, env={}))
        print_message("Cancelled the runs of this call. The same call goes on with them.")
        sys.exit(128 + signal.SIGINT)
    _print_results(waiter, form, is_call=True)


def _wait_for_call(waiter: Waiter, file: str, call: Call, *, is_later: bool) -> None:
    """Waits for the runs of an `isorun run` and shows their progress.

    If the sweep is killed, it is restarted up to `_MAX_RESTARTS` times. `is_later` means that the runs start only after
    the running sweep has ended.
    """
    for restarts in range(_MAX_RESTARTS + 1):
        with Terminal() as terminal:
            waiter.wait(None, terminal, is_later=is_later)
        if waiter.has_ended or not lock.dead_holder(waiter.results.output) or restarts == _MAX_RESTARTS:
            return
        print_message("The sweep was killed. Starting it again.")
        with submitting.one_call_at_a_time(Path(file)):
            joining.join(file, load(file), structs.replace(call, runs=frozenset(), open_ended=frozenset()))


@click.command()
@click.argument("words", metavar="[FILE|DIR] [RUN]...", nargs=-1)
@click.option("--timeout", metavar="10m", help="Exit 75 after this long. The runs go on.")
@format_option("table", "json")
def wait(words: tuple[str, ...], timeout: str | None, form: str) -> None:
    """Wait until these runs, or all, have ended."""
    try:
        seconds = None if timeout is None else parse_duration(timeout)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}") from None
    target, wanted = lookup.split_target(words)
    found = lookup.open_running(target)
    ids = frozenset(run.plan.id for word in wanted for run in lookup.find_runs(found, word))
    named = [run.plan for run in found.runs if run.plan.name in wanted]
    call = Call(ids, frozenset(plan.experiment or "" for plan in named)) if wanted else None
    waiter = Waiter(lambda: lookup.open_running(target), call)
    waiter.wait(seconds)
    _print_results(waiter, form, is_call=False)


def _print_results(waiter: Waiter, form: str, *, is_call: bool) -> None:
    """Prints the results of the awaited runs, and exits with the command's exit code.

    `is_call` is True for `isorun run`, whose table also has the sweep's other finished runs, and False for `isorun
    wait`.
    """
    results = waiter.results
    own = waiter.records
    if form == "json":
        export.write_json(map(export.as_json, own), sys.stdout)
        if hint := objective_hint(own, results):
            print_message(*hint)
    else:
        ids = {record.id for record in own}
        shown = [
            record
            for record in results.records()
            if record.id in ids or (is_call and record.objective is not None and record.status == "ok")
        ]
        print_table(results.ranked(shown), results, most=_MAX_ROWS)
        if len(shown) > len(own) and (hint := objective_hint(own, results)):
            print_message(*hint)
    for line in idle_gpu_hint(own, results):
        print_message(line)
    has_failures = any(record.error and record.status != "interrupted" for record in own)
    if is_call and has_failures:  # failures come before unfinished runs, since they can be why those never started
        print_message("After an edit, the same call makes new runs. --retry-failed tries these again.")
    elif not waiter.has_ended:
        print_message(_why_not_ended(results))
    sys.stdout.flush()
    sys.exit(1 if is_call and has_failures else waiter.exit_code)


def _why_not_ended(results: Results) -> str:
    if results.live:
        return "Some runs have not ended. `isorun status` shows what the sweep is doing."
    log = results.output / LOG
    see = f" Its last words are in {near_path(str(log))}." if log.exists() else ""
    return f"No sweep is at work on the rest. `isorun sweep` continues it.{see}"
