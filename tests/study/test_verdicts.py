"""Intervals, windows, and a quick version of the simulation in scripts/benchmarks/bench_verdicts.py."""

import runpy
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from isorun.study.intervals import difference_of
from isorun.study.window import MovingMean

from lab import ROOT

BENCH = runpy.run_path(str(ROOT / "scripts/benchmarks/bench_verdicts.py"))
OURS, THEIRS = [0.3127, 0.3391, 0.2954, 0.3513], [0.40211, 0.44871, 0.38913, 0.43057]


def test_shared_seeds_give_scipys_paired_interval():
    expected = stats.ttest_rel(OURS, THEIRS).confidence_interval(0.95)
    assert difference_of(dict(enumerate(OURS)), dict(enumerate(THEIRS))).interval(0.05) == pytest.approx(expected)


def test_other_seeds_give_an_interval_that_holds_welchs():
    welch = stats.ttest_ind(OURS, THEIRS, equal_var=False).confidence_interval(0.95)
    low, high = difference_of(dict(enumerate(OURS)), dict(enumerate(THEIRS, 9))).interval(0.05)
    assert low < welch.low < welch.high < high < 0


def test_accuracies_that_differ_alike_by_chance_decide_nothing():
    ours, theirs = (
        {seed: right / 360 for seed, right in enumerate(rights)} for rights in ([355, 356, 354], [354, 355, 353])
    )
    low, high = difference_of(ours, theirs).interval(0.05)
    assert low < 0 < high


@pytest.mark.parametrize("seeds", [3, 5, None])
@pytest.mark.parametrize("noise", ["normal", "unequal spreads, 1 to 10", "counted, as an accuracy"])
@pytest.mark.parametrize(("settings", "rounds"), [(2, 1000), (5, 300), (20, 60)])
def test_equal_settings_are_rarely_called_better(noise, settings, rounds, seeds):
    assert BENCH["false_wins"](BENCH["NOISES"][noise], settings, seeds, rounds) <= 0.06


def test_a_race_finds_the_best_as_often_with_half_the_runs():
    by_race, by_fixed, share = BENCH["race_against_fixed"](BENCH["FIELDS"]["a grid with a few good settings"], 200)
    assert by_race >= by_fixed - 0.01 and share <= 0.5


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=40), st.integers(2, 9), st.integers(1, 3))
def test_a_window_is_the_mean_of_the_last_reports_from_any_number_of_ranks(values, size, ranks):
    moving = MovingMean(size)
    for report, value in enumerate(values, 1):
        *_, mean = (moving.add(report, value + rank - (ranks - 1) / 2) for rank in range(ranks))
        expected = statistics.fmean(values[max(0, report - size) : report])
        assert moving.mean == pytest.approx(expected, abs=1e-9) and (mean is None) == (report < size)
