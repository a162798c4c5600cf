"""Builds each run's data for the HTML report: its params, curves, attempts and the end of its log."""

import contextlib
import json
import os
from typing import Any

import msgspec

from isorun.model.history import AttemptHistory
from isorun.model.metrics import COUNTERS
from isorun.model.output import without_colour
from isorun.model.params import Params
from isorun.model.timeline import MemorySample
from isorun.store.folder import AttemptPaths
from isorun.store.records import Attempt, Record
from isorun.store.results import Results
from isorun.ui.columns import metric_names
from isorun.ui.numbers import show_number
from isorun.ui.overview import run_label
from isorun.ui.report.curves import curve_for_page
from isorun.ui.report.table import MAX_METRICS
from isorun.ui.terminal.searches import describe_stop
from isorun.ui.text import show_status

# `_CURVE_POINTS` and `_MEMORY_POINTS` limit the plotted points of the whole page. They are divided among the runs, so
# that a large sweep's page stays fast.
_CURVE_POINTS = 400_000
_MEMORY_POINTS = 100_000
_MAX_PER_CURVE = 600
_MIN_PER_CURVE = 30
_TAIL_BYTES = 8000
_TAIL_LINES = 25


def run_for_page(record: Record, results: Results, runs: int) -> dict[str, Any]:
    """Returns the report's data for one run. `runs` is how many runs the page has."""
    kept = results.by_id[record.id].attempts
    stop = kept[-1].stopped_by if record.stopped else None
    others = metric_names([record], results.objective)
    shown = results.shown_metrics(record)
    return {
        "id": record.id,
        "label": run_label(record, results),
        "status": record.status,
        "ending": show_status(record.status, record.oom or record.stopped),
        "has_diverged": results.has_diverged(record),
        "error": record.error,
        "objective": record.objective,
        "parent": record.parent and f"{record.parent[:8]} {_label_of(record.parent, results)}",
        "dir": record.dir,
        "params": _params_as_passed(record),
        "metrics": {name: show_number(shown[name]) for name in list(shown)[: MAX_METRICS + 1]},
        "metrics_left_out": max(0, len(others) - MAX_METRICS),
        "why_stopped": describe_stop(stop) if stop else None,
        "warnings": [f"{warning.kind}: {warning.text}" for warning in record.warnings],
        "attempts": [_attempt_for_page(*pair, runs) for pair in zip(record.attempts, kept, strict=True)],
        "curves": _curves(record, results, others[:MAX_METRICS], runs),
        "log": record.attempts[-1].log if record.attempts else None,
        "tail": _log_tail(record.attempts[-1].log) if record.error else None,
    }


def _label_of(id: str, results: Results) -> str:
    run = results.sweep_history.runs.get(id)
    return run.plan.label if run else ""


def _params_as_passed(record: Record) -> Params:
    """Returns a run's params with their placeholders filled in, if it has run."""
    if record.attempts and "{" in str(list(record.used.values())):
        with (
            contextlib.suppress(OSError, ValueError),
            open(AttemptPaths.beside(record.attempts[-1].log).params, "rb") as file,
        ):
            return dict(json.load(file))
    return record.used


def _attempt_for_page(attempt: Attempt, kept: AttemptHistory, runs: int) -> dict[str, Any]:
    """Returns the report's data for one attempt, with a thinned curve of its memory use.

    `kept` is the same attempt as the journal has it, and `runs` is how many runs the page has.
    """
    timeline = _read_timeline(AttemptPaths.beside(attempt.log).memory)
    stride = max(1, len(timeline) * runs // _MEMORY_POINTS)
    stretches = [timeline[at : at + stride] for at in range(0, len(timeline), stride)]
    usage = kept.end.usage if kept.end else None
    return {
        **{name: getattr(attempt, name) for name in ("status", "reason", "node", "gpus", "started", "ended")},
        "ending": show_status(attempt.status, attempt.oom),
        "error": kept.end.verdict.error if kept.end else None,
        "limit": kept.start.gpu_total if attempt.gpus else kept.start.host_cap,
        "peak": (usage.gpu if attempt.gpus else usage.host) if usage else None,
        "seconds": [stretch[-1].seconds for stretch in stretches],
        "bytes": [
            max((sample.gpu if attempt.gpus else sample.host) or 0 for sample in stretch) for stretch in stretches
        ],
    }


def _curves(record: Record, results: Results, others: list[str], runs: int) -> dict[str, Any]:
    """Returns a run's thinned curves by metric.

    Each run has an equal part of `_CURVE_POINTS`. The objective gets half of it, and the other metrics share the rest.
    """
    shares = dict.fromkeys((name for name in others if name not in COUNTERS), 2 * len(others))
    if results.objective:
        shares = {results.objective.metric: 2} | shares
    metrics = results.metrics_of(record.id, shares)
    curves = {}
    for name, share in shares.items():
        most = min(_MAX_PER_CURVE, max(_MIN_PER_CURVE, _CURVE_POINTS // (runs * share)))
        if curve := curve_for_page(metrics.curve(name), most):
            curves[name] = curve
    return curves


def _read_timeline(path: str) -> list[MemorySample]:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=list[MemorySample])
    except (OSError, ValueError):
        return []


def _log_tail(log: str) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.path.getsize(log) - _TAIL_BYTES))
            text = without_colour(file.read().decode(errors="replace"))
    except OSError:
        return ""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")[-_TAIL_LINES:])
