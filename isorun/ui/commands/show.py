"""`isorun show`: all that is known of one run."""

import itertools
import json
import os
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
from msgspec import structs

from isorun.engine.rerun import order_again
from isorun.model.history import RunHistory
from isorun.model.metrics import strict
from isorun.model.outcome import ENDED_WELL
from isorun.model.params import as_text
from isorun.model.units import show_duration, show_size
from isorun.store.code.used import UsedFile, difference, difference_from_today, used_files
from isorun.store.records import Attempt, Record
from isorun.store.results import Results
from isorun.ui import export
from isorun.ui.commands import lookup
from isorun.ui.commands.common import format_option, run_argument, target_argument
from isorun.ui.terminal.searches import describe_stop
from isorun.ui.text import near_path, printable, short, show_status

_MAX_METRICS = 40
_MAX_DIFF_LINES = 200


@click.command()
@target_argument
@run_argument()
@format_option("table", "json")
def show(target: str, run: str, form: str) -> None:
    """Show RUN in full: its params, attempts, warnings and command line."""
    results = lookup.open_results(target)
    chosen = lookup.find_run(results, run)
    record = next(record for record in results.records() if record.id == chosen.plan.id)
    call = _command_of(chosen, results)
    before = _run_of_previous_version(chosen, results)
    edit = list(_edit_since(before, chosen, results)) if before else []
    if form == "json":
        click.echo(json.dumps(export.as_json(record) | call | {"edit": "\n".join(edit) or None}, allow_nan=False))
        return
    click.secho(printable(f"{record.id} {chosen.plan.label}"), bold=True)
    sections = {
        "": _summary_lines(record, chosen, results),
        "Params": _param_lines(record),
        "Metrics": itertools.islice(_metric_lines(record), _MAX_METRICS),
        "Attempts": (
            line for at, attempt in enumerate(record.attempts) for line in _attempt_lines(at, attempt, chosen)
        ),
        "Warnings": (f"{warning.kind}: {warning.text}" for warning in record.warnings),
        f"The edit that it tried, since run {before.plan.id[:8] if before else ''}": _first_lines(iter(edit)),
        "Code, from that of its last attempt to today's": _code_difference(chosen, results),
        "Command": _command_line(call, results),
    }
    for title, lines in sections.items():
        if body := "\n".join(f"  {printable(line)}" for line in lines):
            click.echo(f"\n{click.style(title, bold=True)}\n{body}" if title else body)


def _command_of(run: RunHistory, results: Results) -> dict[str, Any]:
    """Returns a run's `argv`, `cwd` and `env`. Each is None if only the output folder was given.

    Values from the sweep file's top-level `env` appear as `$NAME`, since they could be API keys.
    """
    if not (sweep := results.sweep):
        return dict.fromkeys(("argv", "cwd", "env"))
    hidden = structs.replace(sweep, env={name: f"${name}" for name in sweep.env})
    order = order_again(hidden, results.planned[run.plan.id], run)
    entry = order.entry
    files = list(filter(None, [order.files.params, order.files.config_file]))
    argv = [order.launch.python or sys.executable, entry.target, *entry.args] if entry else order.launch.command or []
    # Show `isorun debug` where no plain command would work: for a Python function, and for a run that has not started,
    # whose command names a params or config file that is not written yet.
    lacks_files = not run.attempts and any(file in word for file in files for word in argv)
    if lacks_files or (entry and entry.function):
        argv = [sys.executable, "-m", "isorun", "debug", str(sweep.file), run.plan.id]
    return {"argv": argv, "cwd": order.launch.cwd, "env": order.launch.env}


def _command_line(call: dict[str, Any], results: Results) -> Iterator[str]:
    """Yields the shell lines that repeat a run, or nothing if only the output folder was given.

    `call` holds the run's `argv`, `cwd` and `env`, from `_command_of`.
    """
    if not results.sweep:
        return
    if call["argv"][1:4] == ["-m", "isorun", "debug"]:
        yield shlex.join(["isorun", "debug", near_path(call["argv"][4]), call["argv"][5][:8]])
        return
    hidden = [name for name in results.sweep.env if call["env"][name] == f"${name}"]
    variables = [f"{name}={_quoted(value)}" for name, value in call["env"].items() if name not in hidden]
    if hidden:
        yield f"# First set {', '.join(hidden)} as in the sweep's `env`."
    yield "# It may write in the run's own folder. `isorun debug` uses a scratch folder, and seeds as a sweep does."
    yield " ".join(["cd", _quoted(call["cwd"]), "&&", *variables, *map(_quoted, call["argv"])])


def _quoted(word: str) -> str:
    r"""Quotes a word for a shell.

    Control characters are written as in $'\n', so that the terminal does not act on them and they survive copy and
    paste.
    """
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + os.fsencode(word).decode("latin-1").encode("unicode_escape").decode().replace("'", r"\'") + "'"


def _summary_lines(record: Record, run: RunHistory, results: Results) -> Iterator[str]:
    objective = results.objective
    stop = run.attempts[-1].stopped_by if record.stopped else None
    parent = results.sweep_history.runs.get(record.parent or "")
    facts = {
        "status": show_status(record.status, record.oom or record.stopped),
        "error": record.error,
        "stopped": describe_stop(stop) if stop else None,
        "objective": f"{short(record.objective)}, its {objective.at} {objective.metric}"
        if objective and record.objective is not None
        else None,
        "version": None if record.version is None else as_text(record.version),
        "parent": f"{parent.plan.id[:8]} {parent.plan.label}" if parent else record.parent,
        "time": show_duration(record.seconds) if record.seconds else None,
        "GPU peak": show_size(record.peak_gpu_bytes) if record.peak_gpu_bytes else None,
        "RAM peak": show_size(record.peak_host_bytes) if record.peak_host_bytes else None,
        "folder": near_path(record.dir),
    }
    return (f"{name:<11}{text}" for name, text in facts.items() if text)


def _param_lines(record: Record) -> Iterator[str]:
    for name, value in record.params.items():
        used = "" if record.used.get(name) == value else f" (it ran with {as_text(record.used.get(name))})"
        yield f"{name}: {as_text(value)}{used}"


def _metric_lines(record: Record) -> Iterator[str]:
    for name, last in record.metrics.items():
        best = (record.best or {}).get(name, last)
        yield f"{name}: {short(last)}" + ("" if strict(best) == strict(last) else f" ({short(best)} at the best point)")


def _attempt_lines(at: int, attempt: Attempt, run: RunHistory) -> Iterator[str]:
    gpus = f" GPU {','.join(map(str, attempt.gpus))}" if attempt.gpus else ""
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.started))
    length = f", for {show_duration(attempt.ended - attempt.started)}" if attempt.ended else ""
    yield f"{at + 1}. {show_status(attempt.status, attempt.oom)}: {when} on {attempt.node}{gpus}{length}"
    end = run.attempts[at].end
    code = attempt.code
    facts = {
        "reason": attempt.reason,
        "error": end.verdict.error if end else None,
        "commit": code.commit and code.commit[:12] + (" with changes" if code.dirty else ""),
        "config": attempt.config_file and near_path(attempt.config_file),
        "log": near_path(attempt.log),
    }
    yield from (f"   {name:<8}{text}" for name, text in facts.items() if text)


def _code_difference(run: RunHistory, results: Results) -> Iterator[str]:
    """Yields the start of the diff from the code that a run used to the files as they are now."""
    if not (sweep := results.sweep):
        return
    files = used_files(results.output, results.sweep_history, run, sweep.workdir)
    yield from _first_lines(line for file in files for line in difference_from_today(file, sweep.workdir))


def _run_of_previous_version(run: RunHistory, results: Results) -> RunHistory | None:
    """Returns the nearest earlier run of the same script that has another `version`."""
    if run.attempts:
        for other in reversed(results.runs[: results.runs.index(run)]):
            is_same_script = other.attempts and other.attempts[-1].start.code_file == run.attempts[-1].start.code_file
            if is_same_script and other.plan.version != run.plan.version:
                return other
    return None


def _edit_since(before: RunHistory, run: RunHistory, results: Results) -> Iterator[str]:
    """Yields the diff from the code that an earlier run used to this run's."""
    workdir = results.sweep.workdir if results.sweep else None
    old = {file.path: file for file in used_files(results.output, results.sweep_history, before, workdir)}
    for file in used_files(results.output, results.sweep_history, run, workdir):
        # A file is only new if the earlier run ended well: a failed run could have died before opening it.
        if file.path in old or before.status in ENDED_WELL:
            yield from difference(old.get(file.path, UsedFile(file.path, "", b"")), file, "before", "after")


def _first_lines(lines: Iterator[str]) -> Iterator[str]:
    """Yields up to `_MAX_DIFF_LINES` lines of a diff, and then "... and more" if any are left."""
    yield from (line.expandtabs() for line in itertools.islice(lines, _MAX_DIFF_LINES))
    if next(lines, None) is not None:
        yield "... and more"
