"""The rules of `early_stop`, and the curves that they compare."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.model.outcome import EarlyStop
from isorun.model.plan import EarlyStopRules
from isorun.study.best_so_far import BestSoFar
from isorun.study.early_stop import Leader, ReportFollower

NAN, INF = math.nan, math.inf


def curve_of(values, sign=1):
    curve = BestSoFar(sign)
    for report, value in enumerate(values, 1):
        curve.add(report, sign * value)
    return curve


def stop(values, leader=None, sign=1, behind=None, patience=None, min_delta=0, warmup=1, inherited=0, ranks_with=None):
    follower = ReportFollower(EarlyStopRules(behind, patience, min_delta, warmup), sign, inherited)
    leading = leader and Leader("leader", curve_of(leader, sign), ranks_with or curve_of(leader, sign).score)
    stops = (follower.take(report, sign * value, leading) for report, value in enumerate(values, 1))
    return next(filter(None, stops), None)


@pytest.mark.parametrize("sign", [1, -1])
def test_behind_compares_with_the_leader_at_a_fraction_of_the_reports(sign):
    leader = [6, 3, 2, 1]
    assert stop([9, 7], leader, sign, behind=3) == EarlyStop("behind", 2, sign * 7, "leader", 1, sign * 6)
    assert stop([9, 6, 6, 4, 0], leader, sign, behind=3) == EarlyStop("behind", 4, sign * 4, "leader", 2, sign * 3)
    assert stop([9, 6, 8, 3, 9, 9, 2], leader, sign, behind=3) is None  # its best counts, and a tie is not worse
    assert stop([9, 9, 9, 9], leader, sign, behind=3, warmup=3).report == 4


def test_a_leader_with_fewer_reports_counts_with_its_latest_and_one_without_a_value_not_at_all():
    assert stop([5] * 9, [1], behind=1, warmup=8).leader_report == 1
    assert stop([5, 5, 5], [NAN, 1], behind=3) is None


def test_patience_counts_reports_since_an_improvement_of_more_than_min_delta():
    assert stop([5, 2, 3, 2, 3, 1], patience=3) == EarlyStop("patience", 5, 2, improved_at=2)
    assert stop([5, 4.5, 4, 0], patience=2, min_delta=1).report == 3
    assert stop([5, 4.25, 3.5, 2.75, 2], patience=2, min_delta=1) is None  # small steps add up


@pytest.mark.parametrize(
    ("values", "report"), [([1, NAN], 2), ([NAN, NAN], 2), ([NAN, 1], None), ([1, INF], 2), ([INF, INF, 1], None)]
)
def test_a_run_has_diverged_once_its_objective_turns_non_finite(values, report):
    found = stop(values)
    assert (found and (found.rule, found.report)) == (report and ("diverged", report))


@given(st.lists(st.floats(), max_size=100))
def test_a_curve_knows_the_best_finite_value_after_each_report(values):
    curve = curve_of(values)
    bests = itertools.accumulate((value if math.isfinite(value) else INF for value in values), min)
    assert [curve.best_after(at + 1) for at in range(len(values))] == [None if one == INF else one for one in bests]


def test_a_long_curve_stays_small_and_is_never_too_good():
    curve = curve_of(-at for at in range(1, 200_001))
    assert len(curve.improvements) < 1000 and curve.best == -200_000
    assert all(-report <= curve.best_after(report) <= -0.98 * report for report in range(1, 200_000, 997))


def test_a_leader_stops_no_run_that_has_already_beaten_the_value_by_which_it_ranks():
    assert stop([5, 4.5], [1, 9], behind=1).report == 2
    assert stop([5, 4.5], [1, 9], behind=1, ranks_with=9) is None


def test_reports_of_earlier_attempts_count_but_are_not_held_against_a_later_leader():
    assert stop([9, 9, 2], [3, 2, 2], behind=3, inherited=2) is None
    assert stop([9, 9, 9], [3, 2, 2], behind=3, inherited=2).report == 3
    assert stop([1, 2, 2, 2], patience=3, inherited=3).report == 4


def test_a_stop_that_an_interruption_forestalled_comes_with_the_next_report():
    assert stop([1, 2, 2], patience=2, inherited=3) is None
    assert stop([1, 2, 2, 0], patience=2, inherited=3) == stop([1, 2, 2, 0], patience=2)
