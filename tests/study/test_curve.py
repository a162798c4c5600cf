"""What a resumed attempt adds to its run's curve and what it replaces, and when a run is warned about."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.model.metrics import NOTE
from isorun.model.plan import Objective
from isorun.study import doubts
from isorun.study.outcome import outcome_of
from isorun.study.reporting import CurveReporter

from curves import LOSS, curve, given_by, history_of, read

MEAN = Objective("loss", "min", "mean")


def result(*attempts, objective=LOSS, **options):
    run = history_of(*attempts, objective=objective, **options)
    outcome = outcome_of(run, objective)
    return outcome.value, [warning.kind for warning in doubts.about_curve(run, outcome, objective)]


def reports(*attempts, **options):
    return [(value.report, value.value) for value in read(*attempts, **options).curve("loss").values()]


def test_a_resumed_run_keeps_its_earlier_best_and_a_restarted_one_does_not():
    assert result(curve(0.9, 0.1), curve(0.7, first=2)) == (0.1, [])
    assert result(curve(0.9, 0.1), curve(0.8, 0.7)) == (0.7, ["restarted"])
    assert result(curve(0.9, 0.1), curve(0.8, 0.3), curve(0.7, first=2)) == (0.3, ["restarted"])
    assert result(curve(0.9, 0.1, counter=None), curve(0.9, 0.7, counter=None)) == (0.7, ["restarted"])


def test_an_attempt_that_logged_nothing_is_no_restart():
    assert result([], curve(0.9, 0.7)) == (0.7, [])


def test_the_mean_counts_each_fold_once():
    assert result(curve(1, 2, counter="fold"), curve(6, first=2, counter="fold"), objective=MEAN) == (3, [])
    assert result(curve(1, 2, counter="fold"), curve(1, 2, 6, counter="fold"), objective=MEAN) == (3, ["restarted"])
    assert result(curve(1, counter=None), curve(2, counter=None), objective=MEAN)[1] == ["restarted"]


@pytest.mark.parametrize(
    ("last", "diverged"),
    [
        ({"loss": "NaN"}, True),
        ({"train/loss": "Infinity"}, True),
        ({"val_loss_epoch": "NaN"}, True),
        ({"grad_norm": "NaN"}, True),
        ({"loss_scale": "Infinity", "precision": "NaN", "note": "fine"}, False),
    ],
)
def test_a_run_has_diverged_if_its_loss_or_gradient_ends_non_finite(last, diverged):
    assert result([*curve(0.5), last]) == (0.5, ["diverged"] * diverged)


def test_a_loss_that_recovers_has_not_diverged():
    assert result(curve(0.9, "NaN", 0.5)) == (0.5, [])


def test_a_resume_in_mid_epoch_is_inexact_only_at_another_batch_size():
    attempts = curve(0.9), [{NOTE: "resumed_mid_epoch"}, *curve(0.5, first=1)]
    assert result(*attempts)[1] == [] and result(*attempts, changes=[{}, {"batch": 4}])[1] == ["inexact_resume"]


def test_a_step_that_begins_anew_in_each_epoch_is_no_restart():
    def epochs(*losses, first):
        return [{"epoch": at, "step": step, "loss": loss} for at, loss in enumerate(losses, first) for step in (0, 1)]

    assert result(epochs(1, 0.2, first=0), epochs(0.6, first=2)) == (0.2, [])
    assert result(epochs(1, 0.2, first=0), epochs(0.6, first=0)) == (0.6, ["restarted"])


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([*curve(1, 2, 6, counter="fold"), {"loss": 6}], (3, [])),
        (curve(None, 2, 6, counter="fold"), (4, ["no_objective"])),
        (curve("Infinity", 2, 6, counter="fold"), (float("inf"), ["diverged"])),
    ],
)
def test_the_mean_is_of_every_fold_and_nothing_else(points, expected):
    assert result(points, objective=MEAN) == expected


def test_a_step_that_begins_anew_is_no_restart_even_if_the_epoch_is_not_logged():
    before, after = curve(0.9, 0.8) + curve(0.7, 0.1), curve(0.6, 0.5)
    assert result(before, after) == (0.1, []) and len(reports(before, after)) == 6
    assert result(curve(0.9, 0.1), curve(0.7, 0.6) + curve(0.5, 0.4)) == (0.1, [])
    assert result(before, curve(0.9, 0.8)) == (0.8, ["restarted"])


@pytest.mark.parametrize(
    "sequel",
    [[], [{"test": 0.4}], [{"test": 0.4, "step": 0}], given_by("returned", [{"loss": 0.5}])],
    ids=["nothing", "a test", "a test at step 0", "a returned value"],
)
@pytest.mark.parametrize(("objective", "value"), [(LOSS, 0.25), (MEAN, 0.375)])
def test_a_run_that_resumes_after_its_last_report_keeps_its_curve(sequel, objective, value):
    assert result(curve(0.5, 0.25), sequel, objective=objective) == (value, [])


@pytest.mark.parametrize("evaluation", [[{"loss": 0.9, "epoch": 0}], [{"loss": 0.2}]], ids=["untrained", "checkpoint"])
def test_the_evaluation_with_which_a_resumed_attempt_begins_is_no_report(evaluation):
    before, after = curve(0.9, 0.5, 0.2, counter="epoch"), curve(0.4, 0.3, first=3, counter="epoch")
    assert reports(before, evaluation + after) == reports(before + after)


def test_a_restart_that_counts_more_steps_for_a_smaller_batch_is_still_one():
    def every(steps, *losses):
        return [{"step": at * steps, "loss": loss} for at, loss in enumerate(losses)]

    assert result(every(100, 0.9, 0.1, 0.5), every(200, 0.9, 0.6, 0.5)) == (0.5, ["restarted"])
    attempts = (
        [{"epoch": at, "step": (at + 1) * steps, "loss": loss}] for at, steps, loss in [(0, 100, 0.1), (0, 200, 0.5)]
    )
    assert result(*attempts, changes=[{}, {"batch": 4}]) == (0.5, ["restarted"])


def test_epochs_that_another_source_counts_show_what_was_redone():
    def attempt(*losses, first):
        return curve(*losses, counter=None) + given_by(
            "log", ({"epoch": at} for at in range(first, first + len(losses)))
        )

    assert reports(attempt(0.9, 0.7, 0.1, first=1), attempt(0.6, first=3)) == [(1, 0.9), (2, 0.7), (3, 0.6)]


def test_without_counters_only_a_telling_repeat_is_taken_for_redone():
    assert len(reports(curve(0.9, 0.7123, 0.6, counter=None), curve(0.7123, 0.6, 0.5, counter=None))) == 4
    assert len(reports(curve(0.9, 0.7123, 0.1, counter=None), curve(0.7123, 0.6, counter=None))) == 5
    assert result(curve(3, 3, counter=None), curve(3, counter=None)) == (3, [])


def test_values_of_mended_code_are_gone_but_their_reports_are_still_counted():
    assert reports(curve(0.9, 0.1), curve(0.5, first=2), other_code=[0]) == [(3, 0.5)]
    assert reports(curve(0.9, 0.1, counter=None), curve(0.5, counter=None), other_code=[0]) == [(1, 0.5)]
    assert result(curve(0.9, "NaN"), curve(0.8, 0.5), other_code=[0]) == (0.5, [])


LAYOUTS = {
    "one call": lambda epoch, loss: [{"epoch": epoch, "loss": loss}],
    "a heading": lambda epoch, loss: [{"epoch": epoch}, {"train": epoch / 7}, {"loss": loss}],
    "steps within epochs": lambda epoch, loss: [{"epoch": epoch, "step": 9, "loss": loss}],
    "logged and printed": lambda epoch, loss: [
        {"step": epoch, "loss": loss},
        *given_by("log", [{"loss": round(loss)}]),
    ],
    "four ranks": lambda epoch, loss: given_by("log", [{"epoch": epoch, "loss": loss}] * 4),
}


@given(st.data(), st.lists(st.sampled_from([0.25, 0.5, 1.5]), min_size=1, max_size=12), st.sampled_from(list(LAYOUTS)))
def test_any_resumes_give_the_curve_of_an_unbroken_run(data, losses, layout):
    def points(epochs, redone_from=None):
        # What is later redone differs, as it would without a seed.
        values = ((at, 0.01 if redone_from is not None and at >= redone_from else losses[at]) for at in epochs)
        return [point for epoch, loss in values for point in LAYOUTS[layout](epoch, loss)]

    attempts, start = [], 0
    for saved in sorted(data.draw(st.sets(st.integers(1, len(losses)), max_size=3))):
        attempts.append(points(range(start, data.draw(st.integers(saved, len(losses)))), redone_from=saved))
        start = saved
    attempts.append(points(range(start, len(losses))))
    assert reports(*attempts) == list(enumerate(losses, 1))
    assert result(*attempts) == (min(losses), [])


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.sampled_from(["own", "log"])), max_size=8),
        min_size=1,
        max_size=3,
    )
)
def test_what_is_sent_while_a_curve_grows_adds_up_to_that_curve(attempts):
    *earlier, last = (
        [given_by(source, [{"epoch": at, "loss": loss}])[0] for at, loss, source in own] for own in attempts
    )
    run, reporter, heard = read(*earlier, []), CurveReporter("a", len(earlier)), []
    for point in last:
        run.attempts[-1].add(point)
        for news in reporter.news(run.curve("loss")):
            heard = news.values if news.starts_anew else heard + news.values
        assert heard == [(value.report, value.value) for value in run.curve("loss").values()]


LOSSES = [0.9, 0.7, 0.5, 0.4, 0.45, 0.46, 0.47, 0.48, 0.49, 0.5, 0.51, 0.52]
COUNTINGS = {
    "a second phase": lambda at: [{"epoch": at % 6, "step": at * 10}],
    "several reports an epoch": lambda at: [{"epoch": at // 4}],
    "a step that begins anew": lambda at: [{"step": at % 6 * 100}],
    "a heading only as an epoch begins": lambda at: [{"epoch": at // 6}] * (at % 6 == 0) + [{"step": at % 6 * 100}],
    "one step throughout": lambda at: [{"step": 0}],
}


@pytest.mark.parametrize("resumed_at", range(1, 12))
@pytest.mark.parametrize("counting", COUNTINGS)
def test_a_clean_resume_loses_no_value_however_the_script_counts(counting, resumed_at):
    def attempt(reports):
        counted = ((COUNTINGS[counting](at), LOSSES[at]) for at in reports)
        return [point for (*headings, own), loss in counted for point in [*headings, own | {"loss": loss}]]

    attempts = attempt(range(resumed_at)), attempt(range(resumed_at, 12))
    assert (reports(*attempts), result(*attempts)) == (list(enumerate(LOSSES, 1)), (0.4, []))


@pytest.mark.parametrize("redone_from", [0, 4, 5])
def test_an_epoch_with_several_reports_is_replaced_as_far_as_it_is_redone(redone_from):
    before = [{"epoch": at // 4, "loss": 0.01 if at >= redone_from else LOSSES[at]} for at in range(7)]
    after = [{"epoch": at // 4, "loss": LOSSES[at]} for at in range(redone_from, 12)]
    assert reports(before, after) == list(enumerate(LOSSES, 1))
