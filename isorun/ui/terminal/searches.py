"""What is said about searches and early stopping, in `plan` and under the results."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import click

from isorun.config.problems import suggest
from isorun.config.writer import as_yaml
from isorun.model.axis import Axis, Choice
from isorun.model.entries import RunPlanned
from isorun.model.notices import ParentsChosen
from isorun.model.outcome import EarlyStop
from isorun.model.params import as_text, label, only, without_seed
from isorun.model.patterns import as_written
from isorun.model.plan import MAX_TIMED_SETTINGS, Experiment, Objective, Search
from isorun.model.units import show_count, show_duration
from isorun.sources.search.sampler import sample_settings
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import by_seed
from isorun.study.search_settings import count_left
from isorun.ui.text import printable, short

_SAMPLES = 3
_MAX_SEARCHES = 10
_MAX_NAMED = 5


def describe_searches(searches: Sequence[Search]) -> Iterator[str]:
    """Yields the lines of `isorun plan` for each search: its size, its space and some example settings."""
    for _, siblings in itertools.groupby(searches, key=lambda search: search.experiment):
        search, *others = siblings
        seeds = f", each with {show_count(len(search.seeds), 'seed')}" if search.seeds else ""
        points = f", for each of {len(others) + 1:,} points of its grid" if others else ""
        target = "" if search.target is None else f", or until a run reaches {short(search.target)}"
        target += f", or until {search.patience:,} in a row are no better" if search.patience else ""
        count = count_left(search, 0, ())
        size = show_count(count, "setting") + (" (the whole space)" if count < search.runs else "")
        if search.seconds:
            limit = f"settings for {show_duration(search.seconds)}"
            size = limit if count == MAX_TIMED_SETTINGS else f"{limit}, at most {count:,}"
        yield from ("", f"{search.experiment.name}: {search.method} search of {size}{seeds}{points}{target}")
        yield from (f"  {axis.name}: {_describe_axis(axis)}" for axis in search.axes)
        for setting in sample_settings(search, _SAMPLES):
            yield label("  for example", setting, search.experiment.swept)


def describe_races(experiments: Sequence[Experiment]) -> Iterator[str]:
    """Yields a line of `isorun plan` for each experiment with `seeds: {min, max}`."""
    for name, race in dict.fromkeys((experiment.name, experiment.race) for experiment in experiments):
        if race:
            yield f"{name}: {race.counts[0]} seeds each, and up to {race.counts[-1]} for those that may be the best"


def describe_early_stopping(experiments: Sequence[Experiment]) -> Iterator[str]:
    for experiment in experiments:
        if rules := experiment.early_stop:
            how_far = "" if rules.behind == 1 else f"{short(rules.behind)} times "
            causes = ["diverges", *([f"is {how_far}behind the leader"] if rules.behind else [])]
            causes += [f"has not improved for {show_count(rules.patience, 'report')}"] if rules.patience else []
            causes += [f"has run for {show_duration(rules.seconds)}"] if rules.seconds else []
            when = f", from report {rules.warmup + 1:,} on" if rules.warmup else ""
            yield f"{experiment.name}: a run is stopped if it {', or '.join(causes)}{when}"


def misspelt_objective(experiments: Sequence[Experiment], objective: Objective | None) -> Iterator[str]:
    """Yields a hint if the objective's name looks like a misspelling of a name under `metrics`.

    This is not an error, since the script can report a metric that is not listed there, as with `isorun.log`.
    """
    for experiment in (experiment for experiment in experiments if experiment.needs_objective):
        written = as_written(experiment.patterns)
        if objective and objective.metric not in written and (hint := suggest(objective.metric, written)):
            yield f"{experiment.name}: `metrics` has no pattern for the objective `{objective.metric}`{hint}"


def _describe_axis(axis: Axis) -> str:
    if isinstance(axis, Choice):
        text = "one of " + ", ".join(map(as_text, axis.choices))
    else:
        is_whole = type(axis.low) is int
        highest = axis.value_at(1) if axis.step else axis.high
        text = f"{'a whole' if is_whole else 'any'} number from {axis.low} to {highest}"
        text += f" in steps of {axis.step}" if axis.step and (axis.step != 1 or not is_whole) else ""
        if axis.log:
            text += ", on a log scale"
    conditions = (f"{name} is {' or '.join(map(as_text, values))}" for name, values in axis.when.items())
    return f"{text}, when {' and '.join(conditions)}" if axis.when else text


def describe_stop(stop: EarlyStop) -> str:
    """Returns a phrase that says why early stopping ended a run."""
    if stop.rule == "time":
        return "its time was up"
    if stop.rule == "diverged":
        return f"its objective was no longer finite at report {stop.report:,}"
    if stop.rule == "patience":
        since = f" since report {stop.improved_at:,}" if stop.improved_at else ""
        return f"stopped at report {stop.report:,}, with no improvement{since}"
    theirs = f"{(stop.leader or '')[:8]} had {short(stop.leader_best)} after {stop.leader_report:,}"
    return f"it had {short(stop.best) or 'no value'} after {show_count(stop.report, 'report')}, and {theirs}"


def describe_settings(runs: Sequence[RunPlanned]) -> str:
    """Returns the labels of these runs' settings, without their seeds."""
    shown = (label(run.name, without_seed(run.parent_params | only(run.params, run.swept))) for run in runs)
    labels = list(dict.fromkeys(shown))
    more = f"; and {len(labels) - _MAX_NAMED:,} more" if len(labels) > _MAX_NAMED else ""
    return "; ".join(labels[:_MAX_NAMED]) + more


def warnings_about_top(chosen: ParentsChosen) -> Iterator[str]:
    """Yields warnings about the settings that a stage's `top: N` has left out.

    One is for settings that tie with the last one taken. The other is for settings that have a better mean but rank
    lower, because one of their seeds gave no usable result.
    """
    top = f"`top: {chosen.top}` of `{chosen.stage}`"
    if chosen.tied:
        taken = describe_settings(chosen.settings[-1:])
        left_out = describe_settings(chosen.tied)
        fix = "Raise `top`, or add seeds"
        yield f"{top} cuts through a tie: it takes {taken}, which is listed first, and leaves out {left_out}. {fix}"
    if chosen.passed_over:
        why = "a seed diverged, did not finish or ran other code"
        yield f"{top} passes over a better mean, in which {why}: {describe_settings(chosen.passed_over)}"


def training_saved(records: Sequence[Record], results: Results) -> Iterator[str]:
    """Yields a sentence on how many runs were stopped early, and how much training that saved.

    A stopped run's full length is estimated as the median length of the completed runs of its search or experiment.
    """

    def kind_of(record: Record) -> Hashable:
        return results.search_of(record) or record.name

    if not (stopped := [record for record in records if record.stopped not in (None, "time")]):
        return
    full_lengths = defaultdict(list)
    for record in (record for record in records if record.status == "ok" and record.stopped in (None, "time")):
        full_lengths[kind_of(record)].append(results.reports_of(record))
    text = f"Early stopping ended {show_count(len(stopped), 'run')}"
    if all(kind_of(record) in full_lengths for record in stopped):
        usual = {name: statistics.median(lengths) for name, lengths in full_lengths.items()}
        made = sum(map(results.reports_of, records))
        saved = round(sum(max(0, usual[kind_of(record)] - results.reports_of(record)) for record in stopped))
        share = saved / max(1, made + saved)
        if saved:
            text += f" and saved about {share:.0%} of the training: {made:,} reports in place of {made + saved:,}"
    yield text + "."


def best_settings(records: Sequence[Record], results: Results) -> Iterator[str]:
    """Yields each search's best setting, as YAML that can replace an experiment's `params`."""
    by_search = defaultdict(list)
    for record in records:
        if search := results.search_of(record):
            by_search[search].append(record)
    for search, own in list(by_search.items())[:_MAX_SEARCHES]:
        best = by_seed(own, results)[0]
        if not (results.objective and best.objective) or any(results.has_diverged(record) for record in best.finished):
            continue
        first = best.finished[0]
        has_seeds = len(best.all_seeds) > 1
        some = f"{best.objective.averaged} of " if best.objective.averaged < len(best.all_seeds) else ""
        whose = f"over {some}{show_count(len(best.all_seeds), 'seed')}" if has_seeds else f"in run {first.id[:8]}"
        params = {name: value for name, value in first.used.items() if name != "seed" or not has_seeds}
        value = f"{results.objective.metric} {short(best.objective.mean)}"
        title = f"# The best setting of {search.label}: {value} {whose}"
        yield "\n" + click.style(printable(title), bold=True)
        yield from map(printable, as_yaml({"params": params}).splitlines())
