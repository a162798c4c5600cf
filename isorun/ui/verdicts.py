"""Whether the winner is really better: the settings to compare, and the sentence that a table ends with."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from isorun.config.writer import as_yaml
from isorun.model.history import RunHistory
from isorun.model.metrics import number
from isorun.model.units import show_count
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.store.seeds import SeedGroup, by_seed
from isorun.study.code_versions import is_same_code
from isorun.study.evidence import Evidence, Sample
from isorun.study.outcome import totals_of
from isorun.study.verdicts import Comparison, compare_all
from isorun.ui.overview import setting_label

_MAX_NAMED = 3


class Contender(NamedTuple):
    """One setting in a comparison, with the results of its seeds."""

    results: Results
    group: SeedGroup
    sample: Sample
    source: str = ""  # the sweep's name, set only if several are compared

    @property
    def label(self) -> str:
        """Returns the setting's label, with a note such as `(2 of its 5 seeds)` if seeds are left out."""
        text = setting_label(self.group.records[0], self.results)
        own = len(self.group.records)
        planned = len(self.group.all_seeds)
        return f"{text} ({own} of its {planned} seeds)" if self.is_split else text

    @property
    def is_split(self) -> bool:
        """Returns whether other seeds of this setting are left out, as they ran other code or another batch size."""
        return len(self.group.records) < len(self.group.all_seeds)

    @property
    def title(self) -> str:
        """Returns the setting's label, after the name of its sweep if several are compared."""
        return f"{self.source} {self.label}".lstrip()

    @property
    def flaws(self) -> str:
        """Returns why this setting ranks below ones with a worse mean, such as "lost a seed". Empty if there is no
        reason.
        """
        has_lost_a_seed = self.sample.lacks_a_seed and not self.is_split  # the label already says that it is split
        flaws = {"lost a seed": has_lost_a_seed, "misses `require`": self.sample.misses_a_requirement}
        return " and ".join(flaw for flaw, applies in flaws.items() if applies)

    def ran_other_code_than(self, other: "Contender") -> bool:
        """Returns whether two settings of one experiment ran different code, when only their params should differ.

        Different experiments, versions and sweeps are meant to differ in code, so for them this is False.
        """
        assert self.group.setting and other.group.setting
        ours = self.group.setting.finished[0]
        theirs = other.group.setting.finished[0]
        if self.results is not other.results or ours.plan.name != theirs.plan.name:
            return False
        if ours.plan.experiment != theirs.plan.experiment:
            return False
        return not is_same_code(self.results.sweep_history, ours.attempts[-1], theirs.attempts[-1])


class Conclusion(NamedTuple):
    """The sentence that says which setting is the best, and the comparisons behind it."""

    sentence: str
    # Each setting with its comparison to the winner, starting with the winner itself. Empty if no setting has several
    # finished seeds.
    compared: list[tuple[Contender, Comparison]]


def contenders_among(records: Sequence[Record], results: Results, metric: str | None = None) -> list[Contender]:
    """Returns the settings that have a finite mean, in the order of the ranking.

    The means are of `metric` if it is given, and otherwise of the objective.
    """
    by_id = {record.id: record for record in records}
    evidence = Evidence(results.sweep_history, results.ranking)

    def value_of(run: RunHistory) -> float | None:
        return number((totals_of(run) | results.shown_metrics(by_id[run.plan.id])).get(metric or ""))

    groups = [group for group in by_seed(records, results) if group.setting]
    samples = (evidence.sample_of(group.setting, value_of if metric else None) for group in groups if group.setting)
    return [Contender(results, *pair) for pair in zip(groups, samples, strict=True) if pair[1].mean is not None]


def verdict_lines(stages: Sequence[Sequence[Record]], results: Results) -> list[str]:
    return [conclusion.sentence for conclusion in conclusions(stages, results)]


def conclusion_about(contenders: Sequence[Contender], sequel: str = "") -> Conclusion:
    """Returns the verdict on these settings, of which the first is the winner.

    `sequel` is text to append to the verdict's sentence.
    """
    comparisons = _against_winner(contenders)
    return Conclusion(
        _describe_winner(contenders, comparisons) + sequel, list(zip(contenders, comparisons, strict=True))
    )


def conclusions(stages: Sequence[Sequence[Record]], results: Results) -> Iterator[Conclusion]:
    """Yields a verdict for each stage that has settings to compare.

    A stage gets none if a later stage repeats its best settings, since the later verdict replaces it.
    """
    if not results.objective:
        return
    confirmed = {
        results.sweep_history.runs[record.parent].plan.name
        for records in stages
        for record in records
        if record.parent and results.objective_when_chosen(record.id) is not None
    }
    for records in (records for records in stages if records[0].name not in confirmed):
        is_searched = any(results.search_label(record.id) for record in records)
        if not is_searched and not any(map(results.has_seed, records)):
            continue
        contenders = contenders_among(records, results)
        if len(contenders) > 1 and any(len(contender.group.finished) > 1 for contender in contenders):
            yield conclusion_about(contenders, left_out(records, contenders, results))
        elif len(contenders) > 1 and is_searched:
            yield Conclusion(_optimism_notice(contenders[0].group.records[0].name, len(records)), [])


def left_out(records: Sequence[Record], contenders: Sequence[Contender], results: Results) -> str:
    """Returns a sentence that counts the settings with no finished value to compare, or "" if none."""
    count = len(by_seed(records, results)) - len(contenders)
    return f" That leaves out {show_count(count, 'setting')} with no finished value." if count > 0 else ""


def compare_contenders(
    contenders: Sequence[Contender], baseline: int, sign: int, margin: float | None
) -> list[Comparison]:
    """Returns each setting's comparison with the one at index `baseline`. See `compare_all`.

    A setting that ran other code than the baseline stays undecided, since the edit could explain the difference.
    """
    comparisons = compare_all([contender.sample for contender in contenders], baseline, sign, margin)
    for at, contender in enumerate(contenders):
        if contender.ran_other_code_than(contenders[baseline]):
            comparisons[at] = comparisons[at]._replace(verdict="undecided", seeds_needed=None)
    return comparisons


def _against_winner(contenders: Sequence[Contender]) -> list[Comparison]:
    """Compares each setting with the first, which is the winner.

    If the winner's experiment is a race with a `margin`, a difference within that margin counts as none.
    """
    results = contenders[0].results
    assert results.objective
    return compare_contenders(contenders, 0, results.objective.sign, margin_of_race(contenders[0]))


def margin_of_race(contender: Contender) -> float | None:
    """Returns the `margin` that the sweep file gives this setting under `seeds`, if any."""
    planned = contender.results.planned.get(contender.group.records[0].id)
    return planned.experiment.race.margin if planned and planned.experiment.race else None


def _describe_winner(contenders: Sequence[Contender], comparisons: Sequence[Comparison]) -> str:
    """Returns the sentence that says whether the first setting is really better than the others."""
    winner, *others = contenders
    # A setting that fails the objective's `require` limits cannot win, so the winner need not beat it.
    rivals = [pair for pair in zip(others, comparisons[1:], strict=True) if _is_rival(pair[0], winner)]
    who = f"`{winner.title}`"
    if winner.sample.misses_a_requirement:
        return "No setting meets `require`, so none is the winner."
    if not rivals:
        return f"{who} is the only setting that meets `require`."
    open_ones = [(rival, comparison) for rival, comparison in rivals if comparison.verdict not in ("worse", "same")]
    same = [rival for rival, comparison in rivals if comparison.verdict == "same"]
    if not open_ones and not same:
        beaten = f"`{rivals[0][0].title}`" if len(rivals) == 1 else f"all {len(rivals):,} others"
        beaten = "both others" if len(rivals) == 2 else beaten
        beaten += ", of those that meet `require`" if len(rivals) < len(others) else ""
        return f"{who} is better than {beaten}, at 95% confidence."
    if not open_ones:
        rest = ", and better than the rest" if len(same) < len(rivals) else ""
        return f"{who} is within the margin of {_list_names(same)}{rest}, at 95% confidence."
    close = _list_names([rival for rival, _ in open_ones])
    return f"{who} ranks first, but cannot be told from {close}{_why_undecided(winner, open_ones)}."


def _is_rival(other: Contender, winner: Contender) -> bool:
    """Returns whether a setting could beat the winner. It cannot if only the winner meets `require`."""
    assert other.group.setting and winner.group.setting
    return winner.group.setting.has_missed or not other.group.setting.has_missed


def _why_undecided(winner: Contender, open_ones: Sequence[tuple[Contender, Comparison]]) -> str:
    """Returns the end of an undecided verdict: how many seeds would decide it, or why seeds do not.

    `open_ones` are the settings that cannot yet be told from the winner. Returns "" if there is no advice.
    """
    rivals = [rival for rival, _ in open_ones]
    if all(rival.ran_other_code_than(winner) for rival in rivals):
        return ", since they ran different code"
    if all(rival.sample.lacks_a_seed or winner.sample.lacks_a_seed for rival in rivals):
        if any(side.is_split for side in (winner, *rivals)):
            return ", since some seeds ran other code or another batch size"
        return ", since a seed has failed or diverged"
    if any(len(side.group.finished) > 1 and not side.sample.values for side in (winner, rivals[0])):
        return ", since seeds that give identical values or replay the chosen run are no evidence"
    needed = [comparison.seeds_needed for _, comparison in open_ones]
    if all(needed):
        return f"; about {max(filter(None, needed))} seeds each would decide"
    return ""


def _list_names(contenders: Sequence[Contender]) -> str:
    names = [f"`{contender.title}`" for contender in contenders[:_MAX_NAMED]]
    if len(contenders) > _MAX_NAMED:
        names.append(show_count(len(contenders) - _MAX_NAMED, "other"))
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _optimism_notice(name: str, runs: int) -> str:
    """Returns a warning that a search's best value is partly luck, with advice on how to confirm it."""
    after = as_yaml({"after": {"name": name, "top": 3, "inherit": True}}, compact=True)
    advice = f"To confirm it, add the experiment `{{name: confirm, {after}, seeds: 5}}`."
    return f"The best of {runs:,} runs was probably lucky too, so its value is optimistic. {advice}"
