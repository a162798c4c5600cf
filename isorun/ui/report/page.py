"""Gathers a sweep's results into the data that the page's scripts draw, and writes the page around it."""

import itertools
import json
import math
import os
import re
import time
from importlib import resources
from typing import Any

import msgspec
from plotly.offline import get_plotlyjs

from isorun.model.metrics import COUNTERS, strict
from isorun.model.output import without_colour
from isorun.model.plan import without_seed
from isorun.model.timeline import MemorySample
from isorun.store import folder
from isorun.store.records import Record, Results
from isorun.store.seeds import MeanAndDeviation, SeedGroup, by_seed
from isorun.study.curve import Curve
from isorun.study.summary import RunMetrics
from isorun.ui.columns import metric_names
from isorun.ui.overview import group_label, run_label
from isorun.ui.terminal import tables
from isorun.ui.terminal.searches import describe_stop

# What the page holds in all, shared among its runs, so that it stays quick however many there are.
_CURVE_POINTS, _MEMORY_POINTS = 400_000, 100_000
_MOST_PER_CURVE, _LEAST_PER_CURVE = 400, 20
_MOST_CURVES, _MOST_METRICS = 12, 40
_SCRIPTS = ("common", "ranking", "plots", "details", "report")
_TAIL_BYTES, _TAIL_LINES = 8000, 25


def render(results: Results, title: str) -> str:
    records = results.records()
    columns = metric_names(records, results.objective)[:_MOST_CURVES]
    names = list(dict.fromkeys(record.name for record in records))
    is_staged = any(record.parent for record in records)
    curves = list(dict.fromkeys([*([results.objective.metric] if results.objective else []), *columns]))
    curves = [name for name in curves if name != "step"][:_MOST_CURVES]
    share = _CURVE_POINTS // max(1, len(records) * len(curves))
    per_curve = min(_MOST_PER_CURVE, max(_LEAST_PER_CURVE, share))
    data = {
        "title": title,
        "written": time.time(),
        "objective": msgspec.to_builtins(results.objective),
        "names": names,
        # Stages are not ranked against each other, so the page then opens with the first that has an objective.
        "opens_at": next((record.name for record in records if is_staged and record.objective is not None), None),
        "metrics": (columns := [name for name in columns if name not in COUNTERS]),
        "curves": curves,
        "groups": [
            _group(group, results, columns)
            for own in tables.by_stage(records, results)
            for group in by_seed(own, results)
        ],
        "runs": {record.id: _run(record, results, curves, per_curve, len(records)) for record in records},
    }
    files = resources.files(__package__)
    parts = {
        "style": (files / "report.css").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs(),
        # With no `<` in it, nothing that a user wrote can end the script element.
        "data": json.dumps(strict(data), separators=(",", ":")).replace("<", "\\u003c"),
        "script": "\n".join((files / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (files / "report.html").read_text(encoding="utf-8"))


def _group(group: SeedGroup, results: Results, columns: list[str]) -> dict[str, Any]:
    first = group.records[0]
    return {
        "label": group_label(group, results),
        "name": first.name,
        "rank": group.rank,
        "params": without_seed(results.shown_params(first.id)),
        "ids": [record.id for record in group.records],
        "objective": _as_list(group.objective),
        "metrics": {name: spread for name in columns if (spread := _as_list(group.metric(name, results)))},
    }


def _as_list(spread: MeanAndDeviation | None) -> list[float | None] | None:
    return list(spread) if spread else None


def _run(record: Record, results: Results, names: list[str], per_curve: int, runs: int) -> dict[str, Any]:
    state = results.sweep_history.runs.get(record.id)
    attempts = []
    for attempt, kept in zip(record.attempts, state.attempts if state else [], strict=True):
        timeline = _timeline(results.output / folder.AttemptPaths.beside(kept.start.log).memory)
        stride = max(1, len(timeline) * runs // _MEMORY_POINTS)
        stretches = [timeline[at : at + stride] for at in range(0, len(timeline), stride)]
        usage = kept.end.usage if kept.end else None
        attempts.append(
            {
                **{
                    name: getattr(attempt, name)
                    for name in ("status", "oom", "reason", "node", "gpus", "started", "ended")
                },
                "error": kept.end.verdict.error if kept.end else None,
                "limit": kept.start.gpu_total if attempt.gpus else kept.start.host_cap,
                "peak": (usage.gpu if attempt.gpus else usage.host) if usage else None,
                "seconds": [stretch[-1].seconds for stretch in stretches],
                "bytes": [
                    max((one.gpu if attempt.gpus else one.host) or 0 for one in stretch) for stretch in stretches
                ],
            }
        )
    stop = state.attempts[-1].stopped_by if state and record.stopped else None
    return {
        "label": run_label(record, results),
        **{
            name: getattr(record, name)
            for name in ("status", "oom", "stopped", "error", "seconds", "objective", "parent")
        },
        "params": record.used,
        "metrics": dict(itertools.islice(results.shown_metrics(record).items(), _MOST_METRICS)),
        "why_stopped": describe_stop(stop) if stop else None,
        "peak": record.peak_gpu_bytes or record.peak_host_bytes,
        "warnings": msgspec.to_builtins(record.warnings),
        "attempts": attempts,
        "curves": _curves(results.metrics_of(record.id, names), names, per_curve),
        "log": os.path.relpath(record.attempts[-1].log, results.output) if record.attempts else None,
        "tail": _tail(record.attempts[-1].log) if record.error else None,
    }


def _timeline(path: os.PathLike[str]) -> list[MemorySample]:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=list[MemorySample])
    except (OSError, ValueError):
        return []


def _curves(metrics: RunMetrics, names: list[str], most: int) -> dict[str, list[list[float]]]:
    columns = {name: _columns(metrics.curve(name), most) for name in names}
    return {name: [xs, ys] for name, (xs, ys) in columns.items() if xs}


def _columns(curve: Curve, most: int) -> list[list[float]]:
    """Returns every nth value and the last, against their `step`, or else their `epoch`, or else their count."""
    values = list(curve.values())
    kept = values[:: math.ceil(len(values) / most) or 1]
    if values and kept[-1] is not values[-1]:
        kept.append(values[-1])
    positions = [value.piece.series.position(value.at) for value in kept]
    xs: list[float] = [value.report for value in kept]
    for counter in ("epoch", "step"):
        if any(counter in position for position in positions):
            counts = [position.get(counter, 0) for position in positions]
            xs = counts if counts == sorted(counts) else xs  # a step may begin anew in each epoch
    return [xs, [float(f"{value.value:.5g}") for value in kept]]


def _tail(log: str) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.path.getsize(log) - _TAIL_BYTES))
            text = without_colour(file.read().decode(errors="replace"))
    except OSError:
        return ""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")[-_TAIL_LINES:])
