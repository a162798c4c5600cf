"""Gathers sweeps' results into the data that the page's scripts draw, and writes the page around it."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

from plotly.offline import get_plotlyjs

from isorun.model.errors import UsageError
from isorun.model.metrics import strict
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.ui.comparing import common_objective, contenders_across
from isorun.ui.report.runs import run_for_page
from isorun.ui.report.table import table_for_page
from isorun.ui.terminal import tables
from isorun.ui.verdicts import Conclusion, conclusion_about, conclusions

_SCRIPTS = ("common", "filter", "ranking", "curves", "params", "plots", "details", "report")
_MAX_INTERVALS = 30


def page_data(found: dict[str, Results], updates_from: str | None = None) -> str:
    """Returns the report's data as JSON.

    `found` maps each sweep's file or folder to its results. `updates_from` is the script that the page reloads under
    `--follow`.
    """
    records = {source: results.records() for source, results in found.items()}
    count = sum(map(len, records.values()))
    page_tables = []
    runs: dict[str, Any] = {}
    for number, (source, results) in enumerate(found.items()):
        objective = results.objective
        about = {
            "source": source if len(found) > 1 else "",
            "objective": objective and {"metric": objective.metric, "goal": objective.goal, "at": objective.at},
        }
        for stage in filter(None, tables.by_stage(records[source], results)):
            page_tables.append(table_for_page(stage, results, f"{number}:") | about)
        runs |= {f"{number}:{record.id}": run_for_page(record, results, count) for record in records[source]}
    data = {
        "title": ", ".join(results.output.name for results in found.values()),
        "written": time.time(),
        "updates_from": updates_from,
        "verdicts": list(map(_verdict_for_page, _conclusions(found, records))),
        "doubts": [
            text
            for source, results in found.items()
            for text in tables.warnings_about_stage_tops(records[source], results)
        ],
        "tables": page_tables,
        "runs": runs,
    }
    # Escape every `<`, so that no text from a user can close the `<script>` element that holds this JSON.
    return json.dumps(strict(data), separators=(",", ":")).replace("<", "\\u003c")


def render(data: str, *, is_live: bool = False) -> str:
    """Returns the report as one HTML page, with its data, styles and scripts inside."""
    files = resources.files(__package__)
    parts = {
        "sources": " 'self' file:" if is_live else "",
        "style": (files / "report.css").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs(),
        "data": data,
        "script": "\n".join((files / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (files / "report.html").read_text(encoding="utf-8"))


def render_update(data: str) -> str:
    """Returns the script that gives an open page new data under `--follow`.

    It is a script and not JSON, since browsers let a page opened from disk load scripts but not fetch files.
    """
    return f"takeUpdate(JSON.parse({json.dumps(data)}));\n"


def _conclusions(found: dict[str, Results], records: dict[str, list[Record]]) -> Iterator[Conclusion]:
    """Yields the conclusions about which setting is best, for the top of the report.

    Several sweeps get one joint conclusion if they can be compared and some setting has several seeds. Otherwise each
    sweep gets its own.
    """
    source_of = {id(results): source for source, results in found.items()}
    if len(found) > 1:
        with contextlib.suppress(UsageError):  # sweeps that cannot be compared each keep their own verdict
            sign = common_objective(found).sign
            contenders = [
                contender._replace(source=source_of[id(contender.results)]) for contender in contenders_across(found)
            ]
            contenders.sort(key=lambda contender: (contender.sample.tier, sign * (contender.sample.mean or 0)))
            if len(contenders) > 1 and any(contender.sample.runs > 1 for contender in contenders):
                yield conclusion_about(contenders)
                return
    for source, results in found.items():
        if records[source]:
            for conclusion in conclusions(tables.by_stage(records[source], results), results):
                yield conclusion._replace(sentence=f"{source}: {conclusion.sentence}") if len(found) > 1 else conclusion


def _verdict_for_page(conclusion: Conclusion) -> dict[str, Any]:
    """Returns the report's data for one conclusion: its sentence, and the compared settings' intervals."""
    rows = [
        {
            "label": contender.title,
            "flaws": contender.flaws,
            **comparison._asdict(),
            "interval": list(comparison.interval or ()),
        }
        for contender, comparison in conclusion.compared[:_MAX_INTERVALS]
    ]
    objective = conclusion.compared[0][0].results.objective if conclusion.compared else None
    return {
        "sentence": conclusion.sentence,
        "rows": rows,
        "count": len(conclusion.compared),
        "metric": objective and objective.metric,
    }
