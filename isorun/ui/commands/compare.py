"""`isorun compare`: each setting against a baseline, over one sweep or several."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import click

from isorun.config.problems import listing, suggest
from isorun.model.errors import UsageError
from isorun.model.metrics import strict
from isorun.model.plan import Objective, without_seed
from isorun.model.units import show_count
from isorun.store.records import Results
from isorun.study.evidence import Sample
from isorun.study.selection import Selection
from isorun.study.verdicts import Comparison, compare_all
from isorun.ui import export
from isorun.ui.columns import Grid
from isorun.ui.commands import lookup
from isorun.ui.commands.common import format_option, only_option, print_grid, print_message, sources_argument
from isorun.ui.numbers import decimals_for, with_decimals
from isorun.ui.terminal import tables
from isorun.ui.text import short
from isorun.ui.verdicts import Contender, contenders_among, left_out

_LOWER_IS_BETTER = re.compile(
    r"(?i)loss|err|ppl|perplex|(^|[^a-z])(r?mse|mae|mape|wer|cer|fid|nll|bp[bcd]|ece)([^a-z]|$)|time|seconds|latency|bytes"
)
_HIGHER_IS_BETTER = re.compile(
    r"(?i)acc|f1|auc|score|reward|return|bleu|rouge|precision|recall|iou|dice|psnr|ssim|ndcg|throughput|(^|[^a-z])(map|r2|top\d+)([^a-z]|$)"
)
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
    objective = _objective_of(found, metric, goal)
    is_another = bool(metric) and any(
        not results.objective or results.objective.metric != metric for results in found.values()
    )
    contenders = _contenders(found, metric if is_another else None, baseline)
    if not contenders:
        logged = {name for results in found.values() for run in results.runs for name in run.last_metrics}
        raise UsageError(f"no finished run has a number for `{objective.metric}`{suggest(objective.metric, logged)}")
    source_of = {id(results): source for source, results in found.items()}
    # Choosing the winner by the objective keeps a test metric honest.
    if not is_another or len(found) > 1 or not contenders[0].results.objective:
        contenders.sort(key=lambda contender: (contender.sample.tier, objective.sign * (contender.sample.mean or 0)))
    at = _find_baseline(contenders, source_of, baseline) if baseline else 0
    comparisons = compare_all([contender.sample for contender in contenders], at, objective.sign, margin)
    rows = [
        _row(source_of[id(contender.results)], contender, comparison)
        for contender, comparison in zip(contenders, comparisons, strict=True)
    ]
    if form == "json":
        export.write_json(rows, sys.stdout)
    elif form == "csv":
        export.write_rows(list(_FIELDS), ([row[field] for field in _FIELDS] for row in rows), sys.stdout)
    else:
        print_grid(_grid(rows, contenders, contenders[at], objective, has_sources=len(found) > 1), form)
        direction = "Lower" if objective.goal == "min" else "Higher"
        print_message(f"{direction} is better. The intervals hold together at 95%.")
    for results in found.values():
        own = [contender for contender in contenders if contender.results is results]
        names = {contender.group.records[0].name for contender in own}
        records = [one for one in results.selected(results.records()) if one.name in names or not results.has_stages]
        if sentence := left_out(records, own, results):
            print_message(sentence.strip().replace("That", "The comparison", 1))
        if remarks := "\n".join(tables.failures_and_warnings(records, results, 10)).strip():
            click.echo(remarks, err=True)


def _objective_of(found: dict[str, Results], metric: str | None, goal: str | None) -> Objective:
    objectives = [results.objective for results in found.values()]
    if len({(objective.at, objective.window) for objective in objectives if objective}) > 1:
        fix = "make them the same in their files, which repeats no run"
        raise UsageError(f"the objectives of {listing(found)} differ in `at` or `window`; {fix}")
    if not metric:
        if not (first := objectives[0]) or None in objectives:
            raise UsageError("there is no `objective` to compare by; name a metric with --metric")
        if any(other and (other.metric, other.goal) != (first.metric, first.goal) for other in objectives):
            raise UsageError(f"{listing(found)} have different objectives; make them the same, or pass --metric")
        metric = first.metric
    own = next((objective.goal for objective in objectives if objective and objective.metric == metric), None)
    by_name = "min" if _LOWER_IS_BETTER.search(metric) else "max" if _HIGHER_IS_BETTER.search(metric) else None
    chosen = goal or own or by_name
    if not chosen:
        raise UsageError(f"say whether a lower or a higher `{metric}` is better, with --goal min or --goal max")
    return Objective(metric, "min" if chosen == "min" else "max")


def _contenders(found: dict[str, Results], metric: str | None, baseline: str | None) -> list[Contender]:
    """Stages are not compared with each other. Unless one is named, it is the last that has several settings."""
    by_stage: dict[str, list[Contender]] = {}
    for results in found.values():
        for records in tables.by_stage(results.selected(results.records()), results):
            stage = records[0].name if records and results.has_stages and not results.selection.globs else ""
            by_stage.setdefault(stage, []).extend(contenders_among(records, results, metric))
    stages = [contenders for contenders in reversed(by_stage.values()) if contenders]
    if len(found) > 1 and "" in by_stage and len(stages) > 1:  # a sweep with stages against one without
        return [*by_stage[""], *next(contenders for contenders in stages if contenders is not by_stage[""])]
    named = [contenders for contenders in stages if baseline and any(_is_picked(baseline, one) for one in contenders)]
    return next((contenders for contenders in [*named, *stages] if len(contenders) > 1), stages[0] if stages else [])


def _is_picked(selector: str, contender: Contender) -> bool:
    results, selection = contender.results, Selection([selector])
    plans = (results.by_id[record.id].plan for record in contender.group.records)
    return selection.picks_name(contender.label) or any(selection.picks_run(plan, None) for plan in plans)


def _find_baseline(contenders: Sequence[Contender], source_of: dict[int, str], selector: str) -> int:
    fitting = []
    for at, contender in enumerate(contenders):
        source = source_of[id(contender.results)].rstrip("/")
        rest = selector.removeprefix(f"{source} ")
        if selector.rstrip("/") == source or _is_picked(rest, contender):
            fitting.append(at)
    if len(fitting) == 1:
        return fitting[0]
    prefixes = {key: f"{source} " if len(source_of) > 1 else "" for key, source in source_of.items()}
    shown = [contenders[at] for at in fitting] or contenders
    choices = "".join(f"\n  {prefixes[id(contender.results)]}{contender.label}" for contender in shown[:20])
    count = f"{len(fitting):,} settings" if fitting else "no finished setting"
    raise UsageError(f"--baseline `{selector}` fits {count}; give one of:{choices}")


def _row(source: str, contender: Contender, comparison: Comparison) -> dict[str, Any]:
    first = contender.group.records[0]
    params = without_seed(contender.results.shown_params(first.id) | first.params)
    values = (source, first.name, params, contender.sample.runs, contender.sample.mean, comparison.difference)
    interval = list(comparison.interval) if comparison.interval else None
    return dict(
        strict(dict(zip(_FIELDS, (*values, interval, comparison.verdict, comparison.seeds_needed), strict=True)))
    )


def _grid(
    rows: list[dict[str, Any]],
    contenders: Sequence[Contender],
    baseline: Contender,
    objective: Objective,
    *,
    has_sources: bool,
) -> Grid:
    widths = [
        row["interval"][1] - row["interval"][0]
        for row in rows
        if row["interval"] and isinstance(row["interval"][0], float)
    ]
    decimals = decimals_for(min(filter(None, widths)) / 2) if any(widths) else None
    ends = [end for row in rows for end in row["interval"] or () if isinstance(end, float) and end]
    if decimals is not None and ends:  # an end that looks like 0 would hide the reason for its verdict
        decimals = min(decimals + 2, max(decimals, decimals_for(min(map(abs, ends))) - 1))

    def show(value: Any, sign: str = "") -> str:
        if not isinstance(value, float) or decimals is None:
            return short(value)
        return sign * (value > 0) + with_decimals(value, decimals)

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
                _needed(row, contender.sample, baseline.sample),
            ]
        )
    titles = ["source", "setting", "seeds", objective.metric, "difference", "95% interval", "verdict", "to decide"]
    kept = [at for at in range(not has_sources, len(titles)) if any(row[at] for row in cells)]
    numbers = [kept.index(at) for at in (2, 3, 4, 5) if at in kept]
    return Grid([titles[at] for at in kept], [[row[at] for at in kept] for row in cells], numbers)


def _needed(row: dict[str, Any], sample: Sample, baseline: Sample) -> str:
    """Returns what would decide it."""
    if row["verdict"] != "undecided" or sample.misses_a_requirement:
        return ""
    if row["seeds_needed"]:
        return f"about {show_count(max(1, row['seeds_needed'] - row['count']), 'more seed')}"
    if row["interval"]:
        return "the lost seed" if sample.lacks_a_seed or baseline.lacks_a_seed else "a --margin"
    whose = "" if len(sample.values) < 2 else ", for the baseline"
    return ("3 seeds or more" if (baseline if whose else sample).runs < 2 else "new seeds that differ") + whose
