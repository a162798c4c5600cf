"""`isorun plan`."""

import sys
from collections import Counter
from collections.abc import Iterator

import click

from isorun.config.load import load
from isorun.config.near_placeholders import near_placeholders
from isorun.model.history import SweepHistory
from isorun.model.params import label
from isorun.model.plan import Run, Stage, experiments_in
from isorun.model.units import show_count
from isorun.sources.sweep_file import check_selection
from isorun.store import journal, lock
from isorun.store.reading import SweepReader
from isorun.study.selection import Selection
from isorun.ui import export
from isorun.ui.commands.common import file_argument, format_option, only_option, print_message, print_rows
from isorun.ui.terminal.searches import describe_early_stopping, describe_races, describe_searches, misspelt_objective
from isorun.ui.text import printable


@click.command()
@file_argument
@only_option
@format_option("table", "json")
def plan(file: str, only: tuple[str, ...], form: str) -> None:
    """Check FILE, and list what is done and what would run."""
    sweep = load(file)
    history = journal.replay(sweep.output)
    is_live = bool(lock.live_holder(sweep.output))
    agenda = SweepReader(sweep.output, history, sweep).agenda(Selection(only))
    check_selection(agenda)
    picked = agenda.picked_runs()
    runs = [(run, _status(run, history, is_live=is_live)) for run in picked]
    for note in near_placeholders(sweep):
        print_message(note)
    if form == "json":
        items = (
            {"id": run.id, "name": run.experiment.name, "params": run.params, "status": status} for run, status in runs
        )
        export.write_json(items, sys.stdout)
        return
    rows = [
        [run.id[:8], run.experiment.name, status, label("", run.parent_params | run.params).strip()]
        for run, status in runs
    ]
    if rows:
        print_rows(lambda: [["id", "name", "status", "params"], *rows])
    stages = agenda.picked_stages()
    searches = [
        *filter(agenda.selection.picks_search, sweep.searches),
        *(search for stage in stages for search in stage.searches),
    ]
    experiments = experiments_in(picked, searches)
    lines = [*describe_searches(searches), *describe_early_stopping(experiments)]
    lines += describe_races(experiments_in(picked, searches, stages))
    lines += misspelt_objective(experiments, sweep.objective)
    lines += (
        ["", *dict.fromkeys(_describe_stage(stage, waits=agenda.stages.waits(stage)) for stage in stages)]
        if stages
        else []
    )
    if lines:
        click.echo("\n".join(map(printable, lines)).removeprefix("" if rows else "\n"))
    total = show_count(len(runs), "run") + (
        " so far" if searches or agenda.waiting_stages() or agenda.open_races() else ""
    )
    counts = list(_status_counts(Counter(status for _, status in runs)))
    if counts and (
        more := sum(progress.runs_left for progress in agenda.picked_searches() if not progress.search.seconds)
    ):
        counts.append(f"{more:,} for searches to propose")
    print_message(": ".join(filter(None, [total, ", ".join(counts)])))


def _status(run: Run, history: SweepHistory, *, is_live: bool) -> str:
    """Returns a run's status for `isorun plan`. One left running by a dead sweep is `interrupted`."""
    status = history.runs[run.id].status if run.id in history.runs else "pending"
    return "interrupted" if status == "running" and not is_live else status


def _status_counts(statuses: Counter[str]) -> Iterator[str]:
    """Yields texts such as "3 ok" and "5 to run", or nothing if every run is pending.

    Pending and interrupted runs count as "to run", and are removed from `statuses`.
    """
    if statuses.keys() - {"pending"}:
        due = statuses.pop("pending", 0) + statuses.pop("interrupted", 0)
        yield from (f"{count:,} {status}" for status, count in statuses.items())
        yield f"{due:,} to run"


def _describe_stage(stage: Stage, *, waits: bool) -> str:
    """Returns a line such as "confirm: 5 runs for each of the 3 best settings of tune".

    `waits` means that the experiment which the stage follows is unfinished.
    """
    after = stage.after
    each = len(stage.points) or len(stage.searches)
    made = show_count(each, "run") if stage.points else f"{each:,} {'search' if each == 1 else 'searches'}"
    parents = f"each finished {'setting' if after.once_per_setting else 'run'} of {after.name}"
    if after.top:
        best = "best setting" if after.top == 1 else f"{after.top} best settings"
        whose = "each run of " if not after.once_per_setting else ("each of " if after.top > 1 else "")
        parents = f"{whose}the {best} of {after.name}"
    waiting = f"; it waits for {'all of ' if after.top else ''}{after.name}" if waits else ""
    return f"{stage.experiment.name}: {made} for {parents}{waiting}"
