"""Finds what a command line names: a sweep's results, one of its runs, an order to list them in."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from isorun.config.load import load
from isorun.config.problems import suggest
from isorun.model.errors import UsageError
from isorun.model.history import RunHistory
from isorun.model.metrics import number
from isorun.model.plan import as_text, label
from isorun.sources.sweep_file import glob_matches
from isorun.store import journal, lock
from isorun.store.recent import recent_sweeps
from isorun.store.records import Record, Results
from isorun.store.seeds import SeedGroup, spread_of

Row = TypeVar("Row")
_SORTABLE = ("id", "name", "status", "objective", "seconds", "peak_gpu_bytes", "peak_host_bytes")


def open_results(target: str) -> Results:
    """`target` is a sweep file or an output folder."""
    if folder := _output_folder(target):
        return Results(folder)
    sweep = load(target, check_code=False)
    return Results(sweep.output, sweep)


def open_running(target: str) -> Results:
    """As `open_results`, but a file that is half edited must not keep its sweep from being stopped."""
    try:
        return open_results(target)
    except UsageError:
        return Results(find_output(target)[1])


def find_output(target: str) -> tuple[str | None, Path]:
    """The sweep file if it is one, and the output folder, even of a running sweep whose file is half edited."""
    if folder := _output_folder(target):
        return None, folder
    try:
        return target, load(target, check_code=False).output
    except UsageError as error:
        noted = (Path(sweep.output) for sweep in recent_sweeps() if sweep.file == os.path.realpath(target))
        for folder in (*noted, Path(target).absolute().parent / "runs" / Path(target).stem):
            if lock.live_holder(folder):
                return target, folder.resolve()
        raise UsageError(f"{error}\nA sweep can also be named by its output folder, as in: isorun stop DIR") from None


def _output_folder(target: str) -> Path | None:
    folder = Path(target).parent if Path(target).name == journal.NAME else Path(target)
    if not os.path.isdir(folder):
        return None
    if not os.path.isfile(folder / journal.NAME):
        below = [str(found.parent) for depth in ("*", "*/*") for found in folder.glob(f"{depth}/{journal.NAME}")]
        hint = f"did you mean {below[0]}?" if below else "give a sweep file, or the output folder of one"
        raise UsageError(f"{target}: there is no {journal.NAME} in this folder; {hint}")
    return folder.resolve()


def matching(results: Results, globs: Sequence[str]) -> list[Record]:
    """As `--only` selects them for a sweep. All of them, for no glob."""
    records, ids = results.records(), set[str]()
    for glob in globs:
        plans = (run.plan for run in results.runs)
        if not (found := {one.id for one in plans if glob_matches(glob, one.name, one.label, id=one.id)}):
            raise UsageError(f"--only {glob} matches no run so far{suggest(glob, {record.name for record in records})}")
        ids |= found
    return [record for record in records if record.id in ids] if globs else records


def find_run(results: Results, wanted: str, *, prefer_started: bool = True) -> RunHistory:
    """By name, by label or by the start of its id. Of several, the only one that has started will do."""
    labels = {run.plan.id: label(run.plan.name, results.shown_params(run.plan.id)) for run in results.runs}
    found = [run for run in results.runs if wanted in (run.plan.name, labels[run.plan.id])]
    found = found or [run for run in results.runs if run.plan.id.startswith(wanted)]
    if not found:
        hint = suggest(wanted, {run.plan.name for run in results.runs}, "`isorun results` lists their ids")
        raise UsageError(f"no run is called `{wanted}`{hint}")
    found = [run for run in found if run.attempts and prefer_started] or found
    if len(found) > 1:
        choices = "".join(f"\n  {run.plan.id[:8]}  {labels[run.plan.id]}" for run in found[:20])
        raise UsageError(f"`{wanted}` fits {len(found):,} runs; give the id of one:{choices}")
    return found[0]


def sort_records(records: Sequence[Record], key: str) -> list[Record]:
    """By a field, a metric or a param; `-key` puts the highest first."""
    return _sorted(records, _getter(records, key.removeprefix("-")), reverse=key.startswith("-"))


def sort_groups(groups: Sequence[SeedGroup], key: str) -> list[SeedGroup]:
    """Numbers count with their mean over the finished runs."""
    value_of = _getter([record for group in groups for record in group.records], key.removeprefix("-"))

    def of_group(group: SeedGroup) -> Any:
        spread = spread_of(number(value_of(record)) for record in group.finished)
        return spread.mean if spread else value_of(group.records[0])

    return _sorted(groups, of_group, reverse=key.startswith("-"))


def _sorted(rows: Sequence[Row], value_of: Callable[[Row], Any], *, reverse: bool) -> list[Row]:
    """Missing values and NaN go last."""

    def is_known(row: Row) -> bool:
        value = value_of(row)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    def order(row: Row) -> tuple[bool, Any]:
        value = value_of(row)
        return (False, value) if isinstance(value, int | float) else (True, as_text(value))

    return sorted(filter(is_known, rows), key=order, reverse=reverse) + [row for row in rows if not is_known(row)]


def _getter(records: Sequence[Record], name: str) -> Callable[[Record], Any]:
    metrics = {metric for record in records for metric in record.metrics}
    params = {param for record in records for param in record.params}
    if name in _SORTABLE:
        return lambda record: getattr(record, name)
    if (metric := name.removeprefix("metrics.")) in metrics:
        return lambda record: record.metrics.get(metric)
    if (param := name.removeprefix("params.")) in params:
        return lambda record: record.params.get(param)
    hint = suggest(name, [*_SORTABLE, *metrics, *params], f"give a metric, a param, or one of {', '.join(_SORTABLE)}")
    raise UsageError(f"--sort: no run has `{name}`{hint}")
