"""Which source a name is taken from, and which values are one report."""

import itertools

import pytest

from isorun.model.metrics import MAX_NAMES, OVERWRITTEN, RANK, RANKS
from isorun.model.plan import Objective
from isorun.study.outcome import outcome_of

from curves import LOSS, curve, given_by, history_of, read


def count(points):
    return read(points).summary().count


def value(points, objective=LOSS):
    return outcome_of(history_of(points, objective=objective), objective).value


@pytest.mark.parametrize(
    "sources", list(itertools.combinations(["own", "trainer", "log", "wandb", "mlflow", "tensorboard:."], 2))
)
def test_a_name_belongs_to_the_better_source_in_whatever_order_they_come(sources):
    better, worse = given_by(sources[0], curve(0.75, 0.5, 0.6)), given_by(sources[1], curve(75, 0.1, 60, counter=None))
    for points in (better + worse, worse + better, [*itertools.chain(*zip(worse, better, strict=True))]):
        run = read(points)
        assert (run.summary().count, value(points), run.attempts[0].summary().last["loss"]) == (3, 0.5, 0.6)
        assert [point["loss"] for point in run.attempts[0].counted_points(points)] == [0.75, 0.5, 0.6]


@pytest.mark.parametrize("source", ["returned", "own"])
def test_a_final_value_counts_but_does_not_displace_the_curve(source):
    points = given_by("log", curve(0.9, 0.3, 0.5)) + given_by(source, [{"loss": 0.4}])
    assert (count(points), value(points), value(points, Objective("loss", "min", "last"))) == (3, 0.3, 0.4)


def test_tensorboard_writers_with_one_tag_are_named_by_their_folders_alone():
    writers = {"runs/test": 3, "runs/train": 1, "other/test": 2}
    for order in itertools.permutations(writers):
        points = [given_by(f"tensorboard:{folder}", [{"loss": writers[folder], "step": 1}])[0] for folder in order]
        assert read(points).attempts[0].summary().last == {"loss": 1, "test/loss": 2, "runs/test/loss": 3, "step": 1}
        assert value(points, Objective("test/loss", "min")) == 2


def test_equal_values_are_one_report_only_at_one_position():
    assert count(curve(1, 1, 1)) == count(curve(1, 1, 1, counter=None)) == 3
    assert count([point for point in curve(1, 1, 2) for _ in range(4)]) == 3
    assert count([{"epoch": 0, "loss": loss} for loss in (1, 2, 1)]) == 3
    assert count(curve(1, 1) + curve(1, 1)) == 4
    assert count([{"step": 1}, {"step": 2, "loss": 1}] * 3) == 3


def test_a_rank_that_lags_behind_adds_no_report():
    ahead = curve(0.5, 0.4, 0.4, counter="epoch")
    assert count(given_by("log", ahead[:2] + ahead + ahead[2:] + ahead)) == 3


@pytest.mark.parametrize("counter", ["step", None])
@pytest.mark.parametrize("differ", [0, 0.01])
def test_what_each_rank_logs_for_a_step_is_one_report(counter, differ):
    by_rank = [[point | {RANK: rank} for point in curve(*[1 + rank * differ] * 3, counter=counter)] for rank in (1, 0)]
    for points in ([*itertools.chain(*by_rank)], [*itertools.chain(*zip(*by_rank, strict=True))]):
        assert (count(points), value(points, Objective("loss", "min", "last"))) == (3, 1)


def test_ranks_that_each_log_a_fold_all_count():
    points = [{"fold": rank, "loss": loss, RANK: rank} for rank, loss in enumerate([1, 2, 6])]
    assert value(points, Objective("loss", "min", "mean")) == 3


def test_what_each_rank_prints_is_one_report_once_their_number_is_known():
    same = [{"loss": loss} for loss in (0.5, 0.5, 0.4) for _ in range(4)]
    own = [{"epoch": epoch, "loss": epoch + rank / 10} for epoch in range(3) for rank in range(4)]
    assert [count([{RANKS: 4}, *given_by("log", lines)]) for lines in (same, own)] == [3, 3]
    assert count([{RANKS: 4}, *given_by("log", curve(3, 2, 1, counter=None))]) == 3


def test_an_overwritten_frame_is_the_latest_value_but_not_the_best():
    points = given_by("log", [{"loss": 0.5}]) + given_by(OVERWRITTEN, [{"loss": 0.1}])
    summary = read(points).attempts[0].summary()
    assert (summary.last, summary.low, read(points).summary().mean) == ({"loss": 0.1}, {"loss": 0.5}, 0.5)


def test_the_objective_is_kept_past_the_limit_on_names():
    summary = read([dict.fromkeys(map(str, range(MAX_NAMES + 5)), 1), {"loss": 0.5, "late": 1}]).attempts[0].summary()
    assert summary.last["loss"] == 0.5 and len(summary.last) == MAX_NAMES + 1


@pytest.mark.parametrize(
    ("points", "could_be_chance"),
    [
        ([{"loss": 0.123456789}], False),
        ([{"loss": value} for value in (0.9, 0.7, 0.6)], False),
        ([{"loss": 0.25}], True),
        ([{"accuracy": 350 / 360}], True),
        ([{"step": step, "lr": 0.1 / step, "epoch": step / 7} for step in range(1, 9)], True),
    ],
)
def test_only_values_that_cannot_agree_by_chance_get_a_digest(points, could_be_chance):
    assert (read(points).attempts[0].summary().digest is None) == could_be_chance


def test_timings_and_echoed_params_do_not_tell_runs_apart():
    def digest(loss, other):
        point = {"loss": loss, "dropout": other, "train_runtime": other, "dt": other}
        return read([point], params=["dropout"]).attempts[0].summary().digest

    assert digest(1 / 3, 0.1) == digest(1 / 3, 0.2) != digest(1 / 7, 0.1)


def test_a_line_that_repeats_the_best_value_so_far_is_no_report():
    assert count([point for report in curve(3, 1, 2, 2, counter="epoch") for point in (report, {"loss": 1})]) == 4
