"""The values beside the best one are from the same position, or are left out."""

import pytest

from curves import curve, given_by, read

ROUNDS = [(1, 11, 0.9, 21), (2, 12, 0.2, 22), (3, 13, 0.5, 23)]
NAMES = ("epoch", "train", "loss", "acc")


def lines(layout):
    """`layout` has a word for each point of a round, with `+` between the names that share one."""
    rounds = [dict(zip(NAMES, values, strict=True)) for values in ROUNDS]
    return [{name: values[name] for name in word.split("+")} for values in rounds for word in layout.split()]


def best(*attempts, **options):
    summary = read(*attempts, **options).summary()
    return summary.best, summary.elsewhere


@pytest.mark.parametrize("evaluation", [[], [{"loss": 0.8}], [{"loss": 0.8}, {"acc": 0}]], ids=["none", "loss", "both"])
@pytest.mark.parametrize(
    "layout",
    [
        "epoch train loss acc",
        "train loss acc",
        "train epoch+loss acc",
        "epoch+train loss acc",
        "train loss+acc",
        "epoch+train epoch+loss epoch+acc",
    ],
)
def test_the_best_point_has_its_own_rounds_values_however_they_were_logged(layout, evaluation):
    expected = {name: value for name, value in zip(NAMES, ROUNDS[1], strict=True) if name in layout}
    assert best([*evaluation, *lines(layout), {"test": 1}]) == (expected, [])


@pytest.mark.parametrize("layout", ["train loss acc epoch", "loss epoch+train acc"])
def test_a_counter_may_come_after_its_report(layout):
    assert best(lines(layout)) == (dict(zip(NAMES, ROUNDS[1], strict=True)), [])


def test_in_an_attempt_that_was_cut_short_what_follows_each_report_may_precede_the_next():
    assert best([{"loss": 2}, *lines("train loss"), {"train": 14}], ran_to_end=False) == ({"loss": 0.2}, ["train"])
    with_headings = [{"loss": 2}, *lines("epoch train loss"), {"epoch": 4}]
    assert best(with_headings, ran_to_end=False) == ({"loss": 0.2, "epoch": 2, "train": 12}, [])


@pytest.mark.parametrize("layout", ["epoch loss acc", "loss acc", "epoch+loss+acc", "epoch+loss epoch+acc"])
def test_a_metric_that_skips_the_best_round_has_no_value_there(layout):
    points = [{name: value for name, value in point.items() if value != 22} for point in lines(layout)]
    values, elsewhere = best(points)
    assert "acc" not in values and elsewhere == ["acc"]


@pytest.mark.parametrize("source", ["log", "wandb", "tensorboard:."])
@pytest.mark.parametrize("layout", ["acc", "epoch+acc"])
def test_another_source_is_matched_by_position_or_by_count_and_never_by_when_it_was_read(source, layout):
    own, other = lines("epoch+loss"), given_by(source, lines(layout))
    assert best(own + other)[0] == best(other + own)[0] == {"epoch": 2, "loss": 0.2, "acc": 22}
    assert "acc" not in best(own + other[::2])[0]


def test_a_step_that_counts_batches_is_not_one_that_counts_epochs():
    batches = [{"step": step, "train": step} for step in range(1, 100)]
    assert best(curve(0.9, 0.2, 0.5, first=1) + given_by("mlflow", batches)) == ({"step": 2, "loss": 0.2}, ["train"])


def test_what_only_a_later_attempt_logs_again_and_again_is_elsewhere():
    later = [{"step": step, "loss": 0.5, "acc": step} for step in (2, 3)]
    assert best(curve(0.9, 0.2), [*later, {"test": 1}]) == ({"step": 1, "loss": 0.2}, ["acc"])


@pytest.mark.parametrize("layout", ["epoch+loss epoch+acc", "epoch loss epoch+acc"])
def test_counters_also_tell_in_an_attempt_that_was_cut_short(layout):
    assert best(lines(layout), ran_to_end=False) == ({"epoch": 2, "loss": 0.2, "acc": 22}, [])


def test_a_value_that_may_be_a_round_off_is_left_out():
    from_one = given_by("log", ({"epoch": point["epoch"] + 1, "acc": point["acc"]} for point in lines("epoch+acc")))
    assert best(lines("epoch+loss") + from_one) == ({"epoch": 2, "loss": 0.2}, ["acc"])
    assert best([{"acc": 0}, *lines("loss acc")]) == ({"loss": 0.2}, ["acc"])


def test_a_score_that_follows_only_each_new_best_is_never_taken_from_the_epoch_before():
    improving = [{"loss": 0.9}, {"acc": 21}, {"loss": 0.5}, {"acc": 22}, {"loss": 0.3}, {"acc": 23}]
    assert best([*improving, {"loss": 0.2}], ran_to_end=False) == ({"loss": 0.2}, ["acc"])
    assert best([*improving, {"loss": 0.4}]) == ({"loss": 0.3}, ["acc"])
    # It did not follow the last new best, so it comes before each report, and the first was made before training.
    assert best([*improving, {"loss": 0.2}]) == ({"loss": 0.2, "acc": 23}, [])
