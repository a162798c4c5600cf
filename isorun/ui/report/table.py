"""Builds one stage's results table for the HTML report.

It has the same rows and default columns as the terminal's table, plus every other column that has values.
"""

import math
from collections.abc import Sequence
from typing import Any

from isorun.model.metrics import number
from isorun.model.params import as_text
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import MeanAndDeviation, SeedGroup
from isorun.ui.columns import Column, Table, known_columns, metric_names, with_dotted_names
from isorun.ui.comparing import usual_goal
from isorun.ui.overview import group_label, overview, overview_rows
from isorun.ui.report.importance import importance_of

MAX_METRICS = 200
_FIELDS = ("name", "id", "status", "objective", "objective_when_chosen")
_COSTS = ("seconds", "peak_gpu_bytes", "peak_host_bytes")


def table_for_page(records: Sequence[Record], results: Results, prefix: str) -> dict[str, Any]:
    """Returns the report's data for one stage's table.

    `prefix` goes before each run id, to keep the ids of different sweeps apart.
    """
    rows, is_grouped = overview_rows(results.ranked(records), results, each_run=False)
    usual = overview(rows, results, is_grouped=is_grouped)
    table = usual._replace(columns=_all_columns(records, results, usual))
    values = [[_as_plain(value) for value in table.values(row)] for row in rows]
    scores = [_score_of(row, table) for row in rows]
    swept = _swept_params(records, results)
    states = [_state_of(row, results) for row in rows]
    worst = math.inf * (results.objective.sign if results.objective else 1)
    ranked_by = [worst if state == "diverged" else score for state, score in zip(states, scores, strict=True)]
    by_column = {column.key: [row[at] for row in values] for at, column in enumerate(table.columns)}
    axes = {key for key, own in by_column.items() if key in swept and len(set(map(as_text, own))) > 1}
    columns = []
    for column in table.columns:
        is_axis = column.key in axes
        is_telling = (
            is_axis or (column.key in swept and len(rows) == 1) or (column.key == "name" and not results.has_stages)
        )
        is_usual = column.key in {shown.key for shown in usual.columns} or is_telling
        columns.append(
            {
                "key": column.key,
                "title": column.title,
                "is_usual": is_usual,
                "is_axis": is_axis,
                "importance": importance_of(by_column[column.key], ranked_by) if is_axis and len(axes) > 1 else None,
                "goal": _goal_of(column, results),
            }
        )
    page_rows = [
        {
            "runs": [prefix + record.id for record in row.records],
            "label": group_label(row, results),
            "state": state,
            "score": score,
            "values": own,
            "cells": cells,
        }
        for row, state, score, own, cells in zip(rows, states, scores, values, table.grid().rows, strict=True)
    ]
    _place_pruned_rows(page_rows)
    return {"name": records[0].name if results.has_stages else "", "columns": columns, "rows": page_rows}


def _all_columns(records: Sequence[Record], results: Results, usual: Table) -> list[Column]:
    """Returns the columns that the report can show, in order.

    Those with no values are left out, except rank, status and warnings. `usual` is the default table, as the terminal
    shows it.
    """
    known = known_columns(records, results) | {column.key: column for column in usual.columns}
    if usual.is_grouped:
        known["id"] = known["id"]._replace(of_row=lambda row: " ".join(record.id[:8] for record in row.records))
        known.pop("params.seed", None)
    known.setdefault("rank", known["id"]._replace(key="rank", title="#", of_row=lambda row: row.rank))
    objective = [results.objective.metric] if results.objective else []
    metrics = [*metric_names(records, results.objective)[:MAX_METRICS], *objective]
    params = [key for key in known if key.startswith("params.")]
    keys = ["rank", *_FIELDS[:2], *params, "seeds", *_FIELDS[2:], *(f"metrics.{name}" for name in metrics)]
    keys += [*_COSTS, "warnings", "error", "dir"]
    columns = (known[key] for key in keys if key in known)
    return [
        column
        for column in columns
        if column.key in ("rank", "status", "warnings")
        or any(usual.value(column, row) is not None for row in usual.rows)
    ]


def _swept_params(records: Sequence[Record], results: Results) -> set[str]:
    """Returns the column keys of the params that tell runs apart.

    A nested param gives a key for each item, such as `params.model.name`.
    """
    shown = (with_dotted_names(results.shown_params(record.id)) for record in records)
    return {f"params.{name}" for params in shown for name, value in params.items() if not isinstance(value, dict)}


def _as_plain(value: Any) -> Any:
    """Returns a cell's value without its deviation."""
    return value.mean if isinstance(value, MeanAndDeviation) else value


def _score_of(row: SeedGroup, table: Table) -> float | None:
    """Returns a row's objective value, if it has finished or was pruned."""
    column = next((column for column in table.columns if column.key == "objective"), None)
    score = number(_as_plain(table.value(column, row))) if column else None
    has_ended_well = any(record.status in ("ok", "pruned") for record in row.records)
    return score if score is not None and math.isfinite(score) and has_ended_well else None


def _state_of(row: SeedGroup, results: Results) -> str:
    """Returns the status, such as `ok` or `diverged`, that decides a row's colour in the plots."""
    if any(map(results.has_diverged, row.records)):
        return "diverged"
    if row.finished:
        return "flawed" if any(record.error for record in row.records) or _misses_a_requirement(row) else "ok"
    return row.records[0].status


def _misses_a_requirement(row: SeedGroup) -> bool:
    return any(warning.kind == "requirement_missed" for record in row.records for warning in record.warnings)


def _goal_of(column: Column, results: Results) -> str | None:
    """Returns a column's goal, "min" or "max", or None. For most columns it is guessed from the name."""
    if results.objective and column.key in ("objective", f"metrics.{results.objective.metric}"):
        return results.objective.goal
    return "min" if column.key in _COSTS else usual_goal(column.title)


def _place_pruned_rows(rows: list[dict[str, Any]]) -> None:
    """Numbers the rows that have a score but no rank, such as runs that were stopped early.

    The number is in parentheses, as in `(7)`, since the run could have ranked higher had it finished.
    """
    for place, row in enumerate(rows, 1):
        if row["values"][0] is None and row["score"] is not None:
            row["values"][0], row["cells"][0] = place, f"({place})"
