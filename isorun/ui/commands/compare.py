"""`isorun compare`: each setting against a baseline, over one sweep or several."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import click

from isorun.config.problems import suggest
from isorun.model.errors import UsageError
from isorun.model.metrics import strict
from isorun.model.params import without_seed
from isorun.model.plan import Objective
from isorun.model.units import show_count
from isorun.study.verdicts import Comparison
from isorun.ui import export
from isorun.ui.columns import Grid
from isorun.ui.commands import lookup
from isorun.ui.commands.common import format_option, only_option, print_grid, print_message, sources_argument
from isorun.ui.comparing import common_objective, contenders_across, is_picked
from isorun.ui.numbers import decimals_for, with_decimals
from isorun.ui.terminal import tables
from isorun.ui.text import short
from isorun.ui.verdicts import Contender, compare_contenders, left_out, margin_of_race

_FIELDS = ("source", "name", "params", "count", "mean", "difference", "interval", "verdict", "seeds_needed")


@click.command()
@sources_argument
@click.option(
    "--baseline", metavar="SELECTOR", help="One setting, chosen as by --only or by its source. Default: the best."
)
@click.option("--margin", type=click.FloatRange(0, math.inf, max_open=True), help="A difference too small to matter.")
@click.option("--metric", metavar="NAME", help="In place of the objective.")
@click.option("--goal", type=click.Choice(["min", "max"]), help="Of --metric. Default: by its name.")
@only_option
@format_option("table", "json", "csv", "markdown", "latex")
def compare(
    sources: tuple[str, ...],
    baseline: str | None,
    margin: float | None,
    metric: str | None,
    goal: str | None,
    only: tuple[str, ...],
    form: str,
) -> None:
    """Say which settings are really better than a baseline, with error bars."""
    found = lookup.open_several(sources, only)
    objective = common_objective(found, metric, goal)
    is_another = bool(metric) and any(
        not results.objective or results.objective.metric != metric for results in found.values()
    )
    contenders = contenders_across(found, metric if is_another else None, baseline)
    if not contenders:
        logged = {name for results in found.values() for run in results.runs for name in run.last_metrics}
        raise UsageError(f"no finished run has a number for `{objective.metric}`{suggest(objective.metric, logged)}")
    source_of = {id(results): source for source, results in found.items()}
    # Sort the best setting first, since the first row is the default baseline. But for one sweep with another --metric,
    # keep the objective's order: choosing the best by a test metric would make that metric look too good.
    if not is_another or len(found) > 1 or not contenders[0].results.objective:
        contenders.sort(key=lambda contender: (contender.sample.tier, objective.sign * (contender.sample.mean or 0)))
    at = _find_baseline(contenders, source_of, baseline) if baseline else 0
    if margin is None and not is_another:  # `seeds: {min, max}` may set a margin, in the objective's units
        margin = margin_of_race(contenders[at])
    comparisons = compare_contenders(contenders, at, objective.sign, margin)
    rows = [
        _comparison_row(source_of[id(contender.results)], contender, comparison)
        for contender, comparison in zip(contenders, comparisons, strict=True)
    ]
    if form == "json":
        export.write_json(rows, sys.stdout)
    elif form == "csv":
        export.write_rows(list(_FIELDS), ([row[field] for field in _FIELDS] for row in rows), sys.stdout)
    else:
        print_grid(_comparison_grid(rows, contenders, contenders[at], objective, has_sources=len(found) > 1), form)
        direction = "Lower" if objective.goal == "min" else "Higher"
        print_message(f"{direction} is better. The intervals hold together at 95%.")
    for results in found.values():
        own = [contender for contender in contenders if contender.results is results]
        names = {contender.group.records[0].name for contender in own}
        records = [
            record for record in results.selected(results.records()) if record.name in names or not results.has_stages
        ]
        if sentence := left_out(records, own, results):
            print_message(sentence.strip().replace("That", "The comparison", 1))
        if remarks := "\n".join(tables.failures_and_warnings(records, results, 10)).strip():
            click.echo(remarks, err=True)


def _find_baseline(contenders: Sequence[Contender], source_of: dict[int, str], selector: str) -> int:
    """Returns the index of the one setting that `--baseline` selects.

    `source_of` maps the `id()` of each sweep's results to the file or folder that named it. Raises UsageError if no
    setting matches, or several do.
    """
    fitting = []
    for at, contender in enumerate(contenders):
        source = source_of[id(contender.results)].rstrip("/")
        rest = selector.removeprefix(f"{source} ")
        if selector.rstrip("/") == source or is_picked(rest, contender):
            fitting.append(at)
    if len(fitting) == 1:
        return fitting[0]
    prefixes = {key: f"{source} " if len(source_of) > 1 else "" for key, source in source_of.items()}
    shown = [contenders[at] for at in fitting] or contenders
    choices = "".join(f"\n  {prefixes[id(contender.results)]}{contender.label}" for contender in shown[:20])
    count = f"{len(fitting):,} settings" if fitting else "no finished setting"
    raise UsageError(f"--baseline `{selector}` fits {count}; give one of:{choices}")


def _comparison_row(source: str, contender: Contender, comparison: Comparison) -> dict[str, Any]:
    """Returns one setting's comparison with the baseline, as a dict with the keys in `_FIELDS`."""
    first = contender.group.records[0]
    params = without_seed(contender.results.shown_params(first.id) | first.params)
    values = (source, first.name, params, contender.sample.runs, contender.sample.mean, comparison.difference)
    interval = list(comparison.interval) if comparison.interval else None
    return dict(
        strict(dict(zip(_FIELDS, (*values, interval, comparison.verdict, comparison.seeds_needed), strict=True)))
    )


def _comparison_grid(
    rows: list[dict[str, Any]],
    contenders: Sequence[Contender],
    baseline: Contender,
    objective: Objective,
    *,
    has_sources: bool,
) -> Grid:
    """Returns the comparisons as a table of text, without empty columns.

    The number of decimals suits the narrowest interval.
    """
    widths = [
        row["interval"][1] - row["interval"][0]
        for row in rows
        if row["interval"] and isinstance(row["interval"][0], float)
    ]
    decimals = decimals_for(min(filter(None, widths)) / 2) if any(widths) else None
    ends = [end for row in rows for end in row["interval"] or () if isinstance(end, float) and end]
    # Add digits if an end of the interval would look like 0, which would hide the reason for the verdict.
    if decimals is not None and ends:
        decimals = min(decimals + 2, max(decimals, decimals_for(min(map(abs, ends))) - 1))
    if decimals is not None:  # wide intervals must not make different means look equal
        means = {row["mean"] for row in rows[:10] if isinstance(row["mean"], float)}
        for _ in range(2):
            if len({round(mean, decimals) for mean in means}) < len(means):
                decimals += 1

    def show(value: Any, sign: str = "") -> str:
        if not isinstance(value, float) or decimals is None:
            return short(value)
        return (sign if value > 0 else "") + with_decimals(value, decimals)

    cells = []
    for row, contender in zip(rows, contenders, strict=True):
        difference = "" if row["verdict"] == "baseline" else show(row["difference"], "+")
        interval = "[{}, {}]".format(*(show(end, "+") for end in row["interval"])) if row["interval"] else ""
        cells.append(
            [
                row["source"],
                f"{contender.label} ({contender.flaws})" if contender.flaws else contender.label,
                str(row["count"]),
                show(row["mean"]),
                difference,
                interval,
                row["verdict"],
                _needed_to_decide(row, contender, baseline),
            ]
        )
    titles = ["source", "setting", "seeds", objective.metric, "difference", "95% interval", "verdict", "to decide"]
    kept = [at for at in range(not has_sources, len(titles)) if any(row[at] for row in cells)]
    numbers = [kept.index(at) for at in (2, 3, 4, 5) if at in kept]
    return Grid([titles[at] for at in kept], [[row[at] for at in kept] for row in cells], numbers)


def _needed_to_decide(row: dict[str, Any], contender: Contender, baseline: Contender) -> str:
    """Returns the "to decide" cell: what an undecided comparison needs, such as "about 3 more seeds"."""
    sample = contender.sample
    if row["verdict"] != "undecided" or sample.misses_a_requirement:
        return ""
    if contender.ran_other_code_than(baseline):
        return "runs of the same code"
    if row["seeds_needed"]:
        return f"about {show_count(max(1, row['seeds_needed'] - row['count']), 'more seed')}"
    if row["interval"]:
        if contender.is_split or baseline.is_split:
            return "the other seeds, run again"
        return "the lost seed" if sample.lacks_a_seed or baseline.sample.lacks_a_seed else "a --margin"
    whose = "" if len(sample.values) < 2 else ", for the baseline"
    return ("3 seeds or more" if (baseline.sample if whose else sample).runs < 2 else "new seeds that differ") + whose
