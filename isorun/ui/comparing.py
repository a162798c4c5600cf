"""Chooses the metric and the settings to compare, for one sweep or several."""

import re

from isorun.config.problems import listing
from isorun.model.errors import UsageError
from isorun.model.plan import Objective
from isorun.store.results import Results
from isorun.study.selection import Selection
from isorun.ui.terminal import tables
from isorun.ui.verdicts import Contender, contenders_among

_LOWER_IS_BETTER = re.compile(
    r"(?i)loss|err|ppl|perplex|(^|[^a-z])(r?mse|mae|mape|wer|cer|fid|nll|bp[bcd]|ece)([^a-z]|$)|time|seconds|latency|bytes"
)
_HIGHER_IS_BETTER = re.compile(
    r"(?i)acc|f1|auc|score|reward|return|bleu|rouge|precision|recall|iou|dice|psnr|ssim|ndcg|throughput|(^|[^a-z])(map|r2|top\d+)([^a-z]|$)"
)


def usual_goal(metric: str) -> str | None:
    """Guesses the goal from a metric's name: "min" for `loss`, "max" for `accuracy`, None if unknown."""
    if _LOWER_IS_BETTER.search(metric):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(metric) else None


def common_objective(found: dict[str, Results], metric: str | None = None, goal: str | None = None) -> Objective:
    """Returns the objective to compare sweeps by: `metric` if given, or else the one that they share.

    Raises UsageError if their objectives disagree, or if the metric or its goal is unknown.
    """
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
    chosen = goal or own or usual_goal(metric)
    if not chosen:
        raise UsageError(f"say whether a lower or a higher `{metric}` is better, with --goal min or --goal max")
    return Objective(metric, "min" if chosen == "min" else "max")


def contenders_across(
    found: dict[str, Results], metric: str | None = None, baseline: str | None = None
) -> list[Contender]:
    """Returns the settings to compare, gathered from one stage of all the sweeps in `found`.

    That is the last stage with two or more settings, preferring one that contains `baseline`. With `--only`, all stages
    count as one. A sweep without stages is compared with the last stage of a sweep that has stages.
    """
    by_stage: dict[str, list[Contender]] = {}
    for results in found.values():
        for records in tables.by_stage(results.selected(results.records()), results):
            stage = records[0].name if records and results.has_stages and not results.selection.globs else ""
            by_stage.setdefault(stage, []).extend(contenders_among(records, results, metric))
    stages = [contenders for contenders in reversed(by_stage.values()) if contenders]
    if len(found) > 1 and "" in by_stage and len(stages) > 1:  # a sweep with stages against one without
        return [*by_stage[""], *next(contenders for contenders in stages if contenders is not by_stage[""])]
    named = [
        contenders
        for contenders in stages
        if baseline and any(is_picked(baseline, contender) for contender in contenders)
    ]
    return next((contenders for contenders in [*named, *stages] if len(contenders) > 1), stages[0] if stages else [])


def is_picked(selector: str, contender: Contender) -> bool:
    """Returns whether a selector, written as for `--only`, selects this setting."""
    results = contender.results
    selection = Selection([selector])
    plans = (results.by_id[record.id].plan for record in contender.group.records)
    return selection.picks_name(contender.label) or any(selection.picks_run(plan, None) for plan in plans)
