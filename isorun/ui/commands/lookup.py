"""Finds what a command line names: a sweep's results, one of its runs, an order to list them in."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from isorun.config.load import load
from isorun.config.problems import suggest
from isorun.model.errors import UsageError
from isorun.model.history import RunHistory
from isorun.model.plan import as_text, label
from isorun.store import journal, lock
from isorun.store.records import Record, Results

_SORTABLE = ("id", "name", "status", "objective", "seconds", "peak_gpu_bytes", "peak_host_bytes")


def open_results(target: str) -> Results:
    """`target` is a sweep file or an output folder."""
    folder = Path(target).parent if Path(target).name == journal.NAME else Path(target)
    if not os.path.isdir(folder):
        sweep = load(target, check_code=False)
        return Results(sweep.output, sweep)
    if not os.path.isfile(folder / journal.NAME):
        below = [str(found.parent) for depth in ("*", "*/*") for found in folder.glob(f"{depth}/{journal.NAME}")]
        hint = f"did you mean {below[0]}?" if below else "give a sweep file, or the output folder of one"
        raise UsageError(f"{target}: there is no {journal.NAME} in this folder; {hint}")
    return Results(folder.resolve())


def open_running(target: str) -> Results:
    """As `open_results`, but a file that is half edited must not keep its sweep from being stopped."""
    try:
        return open_results(target)
    except UsageError as error:
        usual = Path(target).absolute().parent / "runs" / Path(target).stem
        if lock.live_holder(usual):
            return Results(usual.resolve())
        raise UsageError(f"{error}\nA sweep can also be stopped by its output folder: isorun stop DIR") from None


def find_run(results: Results, wanted: str, *, prefer_started: bool = True) -> RunHistory:
    """By name, by label or by the start of its id. Of several, the only one that has started will do."""
    labels = {run.plan.id: label(run.plan.name, run.plan.params, results.swept[run.plan.id]) for run in results.runs}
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
    """By a field, a metric or a param; `-key` puts the highest first. Missing values and NaN go last."""
    value_of = _getter(records, key.removeprefix("-"))

    def is_known(record: Record) -> bool:
        value = value_of(record)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    def order(record: Record) -> tuple[bool, Any]:
        value = value_of(record)
        return (False, value) if isinstance(value, int | float) else (True, as_text(value))

    known = sorted(filter(is_known, records), key=order, reverse=key.startswith("-"))
    return known + [record for record in records if not is_known(record)]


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
