"""Options and output that several commands share."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem

from isorun.model.errors import SweepError, UsageError
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import SeedGroup
from isorun.ui import export, paper
from isorun.ui.columns import Grid, Table, make_table
from isorun.ui.commands import lookup
from isorun.ui.terminal import tables
from isorun.ui.terminal.hints import objective_hint
from isorun.ui.text import printable

_MAX_REMARKS = 30
# click.Path is only for shell completion. isorun checks the path itself, with its own error message.
_PATH = click.Path(readable=False)
only_option = click.option(
    "--only", metavar="GLOB", multiple=True, help="Only runs whose name, label or id matches. May be repeated."
)
devices_option = click.option("--devices", metavar="0,1", help="GPUs to use, by nvidia-smi index or UUID.")
output_option = click.option("--output", metavar="DIR", type=_PATH, help="The output folder, in place of the file's.")
file_argument = click.argument("file", type=_PATH, default=lookup.DEFAULT_FILE)
sources_argument = click.argument("sources", metavar="[FILE|DIR]...", nargs=-1, type=_PATH)
target_argument = click.argument("target", metavar="[FILE|DIR]", type=_PATH, default=lookup.DEFAULT_FILE)


def run_argument(*, required: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns a decorator that adds a RUN argument after a command's optional FILE argument.

    If only one word is given, `lookup.split_target` decides whether it names the sweep or the run.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_sweep_and_run(run: str | None, **options: Any) -> None:
            key = "target" if "target" in options else "file"
            if run is None:
                options[key], words = lookup.split_target([options[key]])
                run = words[0] if words else None
            if run is None and required:
                raise UsageError("name a run, by its name or the start of its id; `isorun results --runs` lists them")
            command(run=run, **options)

        metavar = "RUN" if required else "[RUN]"
        return click.argument("run", metavar=metavar, required=False, shell_complete=_complete_run)(with_sweep_and_run)

    return decorate


def _complete_run(ctx: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    """Returns the runs that the shell offers when Tab is pressed."""
    try:
        plans = [run.plan for run in lookup.open_results(ctx.params.get("target") or ctx.params["file"]).runs]
    except SweepError:
        return []
    return [CompletionItem(plan.id[:8], help=printable(plan.label)) for plan in plans if plan.id.startswith(typed)]


def format_option(*formats: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns a decorator that adds `--format`, passed as `form`. The first format is the default."""
    return click.option("--format", "form", type=click.Choice(formats), default=formats[0], show_default=True)


def print_table(
    records: list[Record],
    found: Results,
    most: int | None = None,
    also: str = "",
    top: int | None = None,
    *,
    each_run: bool = False,
) -> None:
    """Prints the default results table, and a hint if no run has logged the objective.

    `top` limits the rows. `most` limits failures and warnings, and the rows too if there is no `top`. `also` names an
    extra metric to show.
    """
    click.echo("\n".join(tables.results_table(records, found, most, also, top, each_run=each_run)))
    # Give the hint only if no run of the whole sweep has the objective, since a test stage need not log it.
    if objective_hint(records, found) and (hint := objective_hint(found.records(), found)):
        print_message(*hint)


def print_stages(
    stages: list[list[SeedGroup]], found: Results, form: str, names: Sequence[str] = (), *, is_grouped: bool
) -> None:
    """Prints a table for each stage, or a single one for JSON, CSV and named columns."""
    if names or form in ("json", "csv"):
        stages = [[row for rows in stages for row in rows]]
    for at, rows in enumerate(stages):
        click.echo(nl=bool(at))
        _print_columns(make_table(rows, found, names, is_grouped=is_grouped), found, form)


def _print_columns(table: Table, found: Results, form: str) -> None:
    """Prints one table in the format `form`, and then its runs' failures and warnings.

    The failures and warnings go to stderr, except with `--format table`.
    """
    if form == "json":
        export.write_json(export.table_as_json(table), sys.stdout)
    elif form == "csv":
        export.write_table(table, sys.stdout)
    else:
        print_grid(table.grid(), form)
    records = [record for row in table.rows for record in row.records]
    if remarks := "\n".join(tables.failures_and_warnings(records, found, _MAX_REMARKS)):
        click.echo(remarks, err=form != "table")


def print_grid(grid: Grid, form: str) -> None:
    """Prints a table for the terminal, or as Markdown or LaTeX."""
    click.echo("\n".join(paper.WRITERS.get(form, tables.grid_lines)(grid)))


def print_rows(rows: Callable[[], Iterable[list[str]]]) -> None:
    """Prints aligned rows.

    `rows` is called twice, first for the columns' widths, so that no table has to fit in memory.
    """
    sys.stdout.writelines("  ".join(row).rstrip() + "\n" for row in tables.aligned(rows))


def print_message(*lines: str) -> None:
    click.echo("\n".join(map(printable, lines)), err=True)
