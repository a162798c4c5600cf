"""The `isorun` command. Data goes to stdout; progress and errors go to stderr."""

import contextlib
import io
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import click

from isorun.config.load import load
from isorun.config.schema import json_schema
from isorun.engine.controls import version_of
from isorun.engine.finder import find_batches
from isorun.engine.session import SweepOptions, Watch, select
from isorun.model.errors import AlreadyRunning, LockLost, SweepError, UsageError
from isorun.model.plan import FindMode, label
from isorun.model.units import show_count
from isorun.store.records import Record, Results, ranked
from isorun.ui import export
from isorun.ui.commands import logs, lookup, stop
from isorun.ui.commands.doctor import check_machine
from isorun.ui.run import SweepSummary, run_and_report, seconds_in, with_overrides
from isorun.ui.terminal import progress, tables
from isorun.ui.text import printable, short

_ROWS_AFTER_SWEEP = 30
_STARTUP_SECONDS = 0.4  # Python and the imports, before any of this runs

only_option = click.option(
    "--only", metavar="GLOB", multiple=True, help="Only runs whose name, label or id matches. May be repeated."
)
devices_option = click.option("--devices", metavar="0,1", help="GPUs to use, by nvidia-smi index or UUID.")


def format_option(*formats: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--format", "form", type=click.Choice(formats), default=formats[0], show_default=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # cron's locale may lack a name's letters
        try:
            return super().invoke(ctx)
        except SweepError as error:
            with contextlib.suppress(OSError):
                _print_message(*str(error).split("\n"))
            _exit(error.exit_code)
        except KeyboardInterrupt:
            _exit(128 + signal.SIGINT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="isorun")
def main() -> None:
    """Run each training in a fresh process pinned to a GPU, and prove that the memory came back."""


@main.command()
@click.argument("file")
@click.option("--retry-failed", is_flag=True, help="Also run those that ended and are not ok.")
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
    following = Watch(file, version_of(file), lambda: load(file)) if watch else None
    plan = with_overrides(load(file), devices, parallel, output)
    left = seconds and max(seconds - _STARTUP_SECONDS - (time.monotonic() - began), 1e-3)
    try:
        request = SweepOptions(only, retry_failed, fresh, left, following, local)
        ending = run_and_report(plan, request, quiet=quiet, tell=_print_news if quiet else _print_ending)
    except AlreadyRunning as running:
        if quiet and not isinstance(running, LockLost):  # under cron, yesterday's start may well be at it still
            _exit(running.exit_code)
        raise
    _exit(ending.exit_code)


def _print_ending(ending: SweepSummary) -> None:
    _print_table(ranked(ending.selected, ending.results.objective), ending.results, most=_ROWS_AFTER_SWEEP)
    if ending.exit_code > 1:
        _print_message("Stopped. The same command continues from here.")
    elif ending.exit_code:
        _print_message("Add --retry-failed to try the runs that are not ok again.")


def _print_news(ending: SweepSummary) -> None:
    """A run's troubles are told by the start that ends it, and so only once."""
    ended = (record for record in ending.selected if record.status not in ("pending", "interrupted"))
    news = [record for record in ended if record.id in ending.outcome.worked_on]
    if text := "\n".join(tables.failures_and_warnings(news, ending.results.swept, _ROWS_AFTER_SWEEP)).strip():
        click.echo(text, err=True)


@main.command()
@click.argument("file")
@only_option
@format_option("table", "json")
def plan(file: str, only: tuple[str, ...], form: str) -> None:
    """Check FILE and list its runs, starting nothing."""
    runs = select(load(file).runs, only)
    if form == "json":
        export.write_json(
            ({"id": run.id, "name": run.experiment.name, "params": run.params} for run in runs), sys.stdout
        )
        return
    rows = [[run.id[:8], run.experiment.name, label("", run.params).strip()] for run in runs]
    _print_rows([["id", "name", "params"], *rows])
    _print_message(show_count(len(runs), "run"))


@main.command("find-batch")
@click.argument("file")
@click.option("--mode", type=click.Choice(get_args(FindMode)), help="Default: the file's batch.find, or else fit.")
@only_option
@devices_option
@format_option("table", "json")
def find_batch(file: str, mode: FindMode | None, only: tuple[str, ...], devices: str | None, form: str) -> None:
    """Find the largest batch that fits, for each group of alike runs in FILE."""
    plan = with_overrides(load(file), devices)
    with progress.reporter() as reporter:
        tasks, stopped_by = find_batches(plan, select(plan.runs, only), mode, reporter)
    found = [export.batch_search_as_json(task) for task in tasks]
    if form == "json":
        export.write_json(found, sys.stdout)
    else:
        _print_rows(tables.batch_search_rows(found))
    _exit(128 + stopped_by if stopped_by else int(any(one["batch_size"] is None for one in found)))


@main.command()
@click.argument("target", metavar="FILE|DIR")
@format_option("table", "json", "csv")
@click.option("--sort", metavar="KEY", help="A metric, param or field. -KEY puts the highest first.")
@click.option("--history", is_flag=True, help="Every logged value, not only the last.")
def results(target: str, form: str, sort: str | None, history: bool) -> None:
    """Show the results of a sweep, also while it runs."""
    found = lookup.open_results(target)
    for line in found.state.damaged_lines[:5]:
        _print_message(f"line {line} of the journal is damaged and was skipped")
    records = found.records()
    if sort:
        records = lookup.sort_records(records, sort)
    if form == "json":
        export.write_json((export.as_json(record, found if history else None) for record in records), sys.stdout)
    elif history and form == "csv":
        export.write_rows(export.HISTORY_HEADER, export.history_rows(records, found), sys.stdout)
    elif history:
        _print_rows([export.HISTORY_HEADER, *([*map(short, row)] for row in export.history_rows(records, found))])
    elif form == "csv":
        export.write_csv(records, sys.stdout)
    else:
        _print_table(records if sort else ranked(records, found.objective), found, also=(sort or "").lstrip("-"))


@main.command("logs")
@click.argument("target", metavar="FILE|DIR")
@click.argument("run")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Which attempt. Default: the last.")
def show_log(target: str, run: str, follow: bool, attempt: int | None) -> None:
    """Print the log of RUN: a name, or the start of an id."""
    found = lookup.open_results(target)
    chosen = lookup.find_run(found, run)

    def look() -> tuple[Record, bool]:
        now = Results(found.output)
        return now.record(now.state.runs.get(chosen.plan.id, chosen)), now.live

    if follow:
        logs.follow_log(look, attempt, sys.stdout.buffer)
    else:
        logs.print_log(found.record(chosen), attempt, sys.stdout.buffer)


@main.command("stop")
@click.argument("target", metavar="FILE|DIR")
@click.argument("run", required=False)
@click.option("--drain", is_flag=True, help="Let the running runs finish, and start no more.")
def stop_sweep(target: str, run: str | None, drain: bool) -> None:
    """Cancel RUN, or interrupt the whole sweep."""
    found = lookup.open_running(target)
    _print_message(
        stop.stop(found, None if run is None else lookup.find_run(found, run, prefer_started=False), drain=drain)
    )


@main.command()
@click.argument("target", metavar="FILE|DIR")
@click.option("--out", type=click.Path(path_type=Path), help="Default: report.html in the output folder.")
def report(target: str, out: Path | None) -> None:
    """Write the results as one HTML page that needs no network."""
    from isorun.ui.report.page import render

    found = lookup.open_results(target)
    path = out or found.output / "report.html"
    if path.suffix not in (".html", ".htm") and os.path.isfile(path):
        raise UsageError(f"--out: {path} would be overwritten; name a file that ends in .html")
    page = render(found, found.output.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}; name a file with --out") from None
    click.echo(printable(str(path)))


@main.command()
def doctor() -> None:
    """Check this machine, and prove on it that leaked memory comes back."""
    _exit(0 if check_machine(lambda topic, text: click.echo(printable(f"{topic:<11}{text}"))) else 1)


@main.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default=".")
def init(folder: Path) -> None:
    """Write exp.yaml and a small training that it runs."""
    names = ("exp.yaml", "train.py")
    if taken := [str(folder / name) for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"{' and '.join(taken)} would be overwritten; name a new folder: isorun init DIR")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (folder / name).write_bytes((resources.files("isorun") / "starter" / name).read_bytes())
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}") from None
    _print_message(f"Wrote {' and '.join(names)}. Next: isorun sweep {shlex.quote(str(folder / names[0]))}")


@main.command()
def schema() -> None:
    """Print the JSON Schema of sweep files, for editors."""
    click.echo(json.dumps(json_schema(), indent=2))


def _print_table(records: list[Record], found: Results, most: int | None = None, also: str = "") -> None:
    click.echo("\n".join(tables.results_table(records, found.swept, found.objective, most, also)))
    if hint := tables.objective_hint(records, found.objective):
        _print_message(hint)


def _print_rows(rows: Iterable[list[str]]) -> None:
    click.echo("\n".join("  ".join(row).rstrip() for row in tables.aligned(list(rows))))


def _print_message(*lines: str) -> None:
    click.echo("\n".join(map(printable, lines)), err=True)


def _exit(code: int) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and replace our code with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
