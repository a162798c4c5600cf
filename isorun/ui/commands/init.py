"""`isorun init`, `import` and `schema`, for writing a sweep file."""

import json
import os
import shlex
import sys
from importlib import resources
from pathlib import Path

import click

from isorun.config.schema import json_schema
from isorun.config.wandb.sweep import import_sweep
from isorun.config.writer import as_yaml
from isorun.model.errors import UsageError
from isorun.ui.commands.common import file_argument, print_message
from isorun.ui.text import printable


@click.command()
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
    print_message(f"Wrote {' and '.join(names)}. Next: isorun sweep {shlex.quote(str(folder / names[0]))}")


@click.command("import")
@file_argument
def import_(file: str) -> None:
    """Print the sweep file that does what the W&B sweep file FILE does."""
    contents, notes = import_sweep(file)
    comments = [f"From {file}. Save it in the folder where you started `wandb agent`, or set `workdir`."]
    comments += ["Without WANDB_MODE, runs log to W&B's server as before.", *(f"Differs: {text}." for _, text in notes)]
    sys.stdout.buffer.write("".join(f"# {printable(line)}\n" for line in comments).encode(errors="replace"))
    sys.stdout.buffer.write(f"{as_yaml(contents, compact=True)}\n".encode())
    if notes:
        print_message(*(f"{place}: {text}" for place, text in notes))


@click.command()
def schema() -> None:
    """Print the JSON Schema of sweep files, for editors."""
    click.echo(json.dumps(json_schema(), indent=2))
