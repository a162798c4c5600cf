"""`isorun export`: all that a colleague needs to repeat one run."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from isorun.config.writer import as_yaml
from isorun.model.errors import UsageError
from isorun.model.params import as_text, without_seed
from isorun.model.patterns import as_written, by_name
from isorun.model.plan import Run, Sweep
from isorun.model.units import show_count
from isorun.store.code.used import UsedFile, used_files
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.ui.commands import lookup
from isorun.ui.commands.common import file_argument, run_argument
from isorun.ui.text import printable, short, show_status

_SWEEP_FILE = "repeat.yaml"
# An environment variable is exported only if its value is a short number, a boolean, or a placeholder such as
# `{run_dir}/out`. Anything else could be an API key.
_NO_SECRET = re.compile(r"(?i)[\d.,]{0,8}|true|false|\{[\w.]+\}(/[\w./-]*)?")
_KEYS_AS_WRITTEN = ("version", "switches", "flags", "seed_param", "gpus", "ranks", "wandb_config")


@click.command()
@file_argument
@run_argument()
@click.option("--out", metavar="DIR", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
def export(file: str, run: str, out: Path) -> None:
    """Write out the code, packages and params of RUN, so that a colleague can repeat it."""
    results = lookup.open_results(file)
    if not (sweep := results.sweep):
        raise UsageError(f"{file} is an output folder; give the sweep file, which alone has the run's command")
    chosen = lookup.find_run(results, run)
    if not chosen.attempts or not chosen.attempts[-1].end:
        raise UsageError(f"run {chosen.plan.id[:8]} has not ended, so what it uses is not known yet")
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"--out: {out} is not empty; name a new folder")
    record = results.record(chosen)
    planned = results.planned[chosen.plan.id]
    files = list(used_files(results.output, results.sweep_history, chosen, sweep.workdir))
    workdir = _workdir_in_export(files, sweep.workdir)
    (out / workdir).mkdir(parents=True, exist_ok=True)
    for used in files:
        if used.contents is not None:
            _write(Path(os.path.normpath(out / workdir / used.path)), used.contents)
    packages = record.attempts[-1].packages
    requirements = "".join(f"{name}=={version}\n" for name, version in sorted(packages.items()) if name != "python")
    _write(out / "requirements.txt", requirements.encode())
    if not planned.experiment.program.pickled:
        _write(out / workdir / _SWEEP_FILE, f"{as_yaml(_sweep_file_for(planned, record, sweep))}\n".encode())
    left_out = [used.path for used in files if used.contents is None]
    _write(out / "README.md", "\n\n".join(_readme(record, results, workdir, left_out)).encode() + b"\n")
    click.echo(
        printable(f"{out}: {show_count(len(files) - len(left_out), 'file')} of run {record.id[:8]}; see README.md")
    )
    for path in left_out:
        click.echo(printable(f"left out, as it is or was private: {path}"))


def _workdir_in_export(files: list[UsedFile], workdir: Path) -> Path:
    """Returns the workdir's path inside the export.

    A run may have used files above its workdir, so the export begins at the folder that holds them all.
    """
    top = os.path.commonpath([workdir, *(os.path.normpath(workdir / used.path) for used in files)])
    return workdir.relative_to(top)


def _write(path: Path, contents: bytes) -> None:
    """Writes a file of the export, and makes it executable if it starts with `#!`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o777 if contents.startswith(b"#!") else 0o666)
    path.write_bytes(contents)


def _sweep_file_for(run: Run, record: Record, sweep: Sweep) -> dict[str, Any]:
    """Returns the contents of a sweep file that repeats just this run.

    It has the params that the run really used, such as a batch size reduced after an out-of-memory error.
    """
    experiment = run.experiment
    program = run.experiment.program

    def portable(path: object) -> str:
        return str(path).removeprefix(f"{sweep.workdir}/")

    keys: dict[str, Any] = {"name": run.name}
    if program.kind == "command":
        keys["command"] = list(program.words)
    elif program.kind == "script":
        keys |= {"entry": portable(program.target), "args": list(program.words)}
    else:
        keys["entry"] = f"{portable(program.target)}:{program.function}"
    keys |= {key: experiment.identity[key] for key in _KEYS_AS_WRITTEN if key in experiment.identity}
    patterns = as_written(experiment.patterns)
    optional = {
        "env": {name: value for name, value in experiment.env.items() if _NO_SECRET.fullmatch(value)},
        "cwd": experiment.cwd != "." and experiment.cwd,
        "config_file": experiment.config_file and os.path.relpath(experiment.config_file.path, sweep.workdir),
        "params": without_seed(record.used) if experiment.seeded else record.used,
        "seeds": experiment.seeded and [run.params["seed"]],
        "metrics": list(patterns) if patterns == {name: by_name(name) for name in patterns} else patterns,
    }
    keys |= {key: value for key, value in optional.items() if value}
    if (rules := experiment.early_stop) and rules.patience:
        keys["early_stop"] = {
            "patience": rules.patience,
            "min_delta": rules.min_delta,
            "warmup": rules.warmup,
        }
    if rules and rules.seconds:
        keys["early_stop"] = keys.get("early_stop", {}) | {"time": rules.seconds}
    if not (objective := sweep.objective):
        return {"experiments": [keys]}
    return {
        "objective": {
            "metric": objective.metric,
            "goal": objective.goal,
            "at": objective.at,
            "window": objective.window,
        },
        "experiments": [keys],
    }


def _readme(record: Record, results: Results, workdir: Path, left_out: list[str]) -> Iterator[str]:
    """Yields the paragraphs of the export's README.md.

    The user's text goes in code blocks, so that it is not read as Markdown.
    """
    assert results.sweep
    attempt = record.attempts[-1]
    experiment = results.planned[record.id].experiment
    program = experiment.program
    yield f"# Run {record.id[:8]}"
    facts = {
        "name": record.name,
        "command": shlex.join(filter(None, [program.target, program.function, *program.words])),
        "python": attempt.packages.get("python"),
        "commit": attempt.code.commit and attempt.code.commit + (" with changes" if attempt.code.dirty else ""),
        "status": show_status(record.status, record.oom or record.stopped),
    }
    yield _as_code_block(f"{name}: {text}" for name, text in facts.items() if text)
    sections = {
        "## Params": [f"{name}: {as_text(value)}" for name, value in record.used.items()],
        "## Result": [f"{name}: {short(value)}" for name, value in results.shown_metrics(record).items()],
        "## Warnings": [f"{warning.kind}: {warning.text}" for warning in record.warnings],
    }
    for title, lines in sections.items():
        if lines:
            yield from (title, _as_code_block(lines))
    yield "## To repeat it"
    if program.pickled:
        yield "It ran a function that was handed over from Python, and that is not part of this folder."
    else:
        yield "Install isorun and put the data in place. Then:"
        yield _as_code_block(
            ["pip install -r requirements.txt", shlex.join(["isorun", "sweep", str(workdir / _SWEEP_FILE)])]
        )
    if left_out:
        yield from ("It also needs these files, which are private:", _as_code_block(left_out))
    hidden = [*results.sweep.env, *(name for name, value in experiment.env.items() if not _NO_SECRET.fullmatch(value))]
    if hidden:
        yield from ("Set these variables too, whose values may be private:", _as_code_block(hidden))
    if record.parent:
        yield f"It followed run {record.parent[:8]}. Repeat that first, and fill in any `{{parent...}}` from it."


def _as_code_block(lines: Iterable[str]) -> str:
    """Returns lines as an indented code block of Markdown."""
    return "\n".join(f"    {printable(line)}" for line in lines)
