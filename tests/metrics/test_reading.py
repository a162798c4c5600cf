"""From printed text to the right number, and from points to their summary."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.metrics.numbers import find_value
from isorun.metrics.screen import Screen
from isorun.metrics.summarizer import summarize
from isorun.model.metrics import MAX_NAMES, OVERWRITTEN, SOURCE
from isorun.model.plan import Objective

LOSS = Objective("loss", "min")


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        ("tensor(0.3000, device='cuda:0', grad_fn=<MeanBackward0>)", 0.3),
        ("tensor(0.3000),", 0.3),
        ("tensor([0.3000], device='cuda:0')", 0.3),
        ("tensor([[-7.5000e-05]])", -7.5e-5),
        ("tensor(3)", 3),
        ("np.float32(0.3)}", 0.3),
        ("array(0.3, dtype=float32)", 0.3),
        ("Array(0.3, dtype=float32)", 0.3),
        ("tf.Tensor(0.3, shape=(), dtype=float32)", 0.3),
        ("[0.3]", 0.3),
        ("'0.3',", 0.3),
        ("tensor([0.3000, 0.4000])", "tensor([0.3000,"),
        ("resnet(50)", "resnet(50)"),
    ],
)
def test_a_wrapped_number_is_read_and_several_are_not(printed, value):
    assert find_value(re.compile(r"loss (\S+)"), f"loss {printed}") == value


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        (r"loss ([\d.]+)", "loss 7.5e-05", "7.5e-05"),
        (r"loss ([\d.e]+)", "loss 7.5e-05", "7.5e-05"),
        (r"loss (\d+\.\d+)", "lr 3e-04 loss 1e-05", "1e-05"),
        (r"loss ([\d.]+),", "loss 7.5E+03, lr 1", "7500.0"),
        (r"([\d.]+) loss", "7.5e-05 loss", "7.5e-05"),
        (r"loss (-?[\d.]+)", "loss -7.5e-05", "-7.5e-05"),
        (r"loss ([\d.]+)", "loss nan", "nan"),
        (r"loss=(\d+\.\d{4})", "loss=0.2500 lr=1e-3", "0.25"),
        (r"loss\D*([\d.]+)", "loss: -0.3", "-0.3"),
        (r"loss ([\d.]+)", "loss 3,123.45", "3123.45"),
        (r"at (\d+),", "at 3,123.45", "3"),
        (r"size (\d+)", "size 3,1234", "3"),
        (r"epoch-(\d+)", "saved epoch-3", "3"),
        (r"step (\d+)", "step 3e45ab", "3"),
        (r"loss ([\d.]+)", "info: loss is high, lr 1e-05", "None"),
    ],
)
def test_a_pattern_gets_the_whole_number(pattern, line, value):
    assert str(find_value(re.compile(pattern), line)) == value


@given(st.floats(allow_nan=False), st.sampled_from([r"x=(\S+)", r"x=(-?[\d.]+)", r"x=\D*?(\d+\.?\d*) "]))
def test_any_number_that_python_prints_is_read_back(number, pattern):
    assert find_value(re.compile(pattern), f"x={number} y=1") == number


def lines_that_stay(data, chunk):
    screen, starts = Screen(), range(0, len(data), chunk)
    lines = [line for at in starts for line in screen.feed(data[at : at + chunk])] + screen.feed(b"", last=True)
    return [line.text for line in lines if not line.is_overwritten]


@pytest.mark.parametrize("chunk", [1, 3, 100])
@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"\r1/3\r2/3\r3/3\nend", ["3/3", "end"]),
        (b"1/2\r2/2\r\nnext\r\n", ["2/2", "next"]),
        (b"1/2\r2/2\r", ["2/2"]),
        (b"\r1/2\r   \rmessage\n", ["message"]),
        (b"0.9\b\b\b0.3\n0.2\b\b\b\b\r\n", ["0.3", "0.2"]),
        (b"outer\n\rinner 1\x1b[A\n\rinner 2\x1b[A\n", ["outer"]),
    ],
)
def test_only_what_stays_on_a_terminal_counts(data, lines, chunk):
    assert lines_that_stay(data, chunk) == lines


def test_an_overwritten_frame_is_the_latest_value_but_not_the_best():
    summary = summarize([{"loss": 0.5}, {"loss": 0.1, SOURCE: OVERWRITTEN}], LOSS)
    assert (summary.last, summary.low, summary.objective.mean) == ({"loss": 0.1}, {"loss": 0.5}, 0.5)


def test_the_objective_is_kept_past_the_limit_on_names():
    summary = summarize([dict.fromkeys(map(str, range(MAX_NAMES + 5)), 1), {"loss": 0.5, "late": 1}], LOSS)
    assert summary.last["loss"] == 0.5 and len(summary.last) == MAX_NAMES + 1


@pytest.mark.parametrize("with_steps", [False, True])
def test_the_best_point_has_its_own_rounds_values_however_they_were_logged(with_steps):
    points = [
        {name: value} | ({"step": step} if with_steps else {})
        for step, loss in enumerate([0.9, 0.2, 0.5])
        for name, value in [("train", 10 + step), ("loss", loss), ("acc", 20 + step)]
    ]
    best = summarize([*points, {"test": 1}], LOSS).objective.best
    assert best == {"train": 11, "loss": 0.2, "acc": 21} | ({"step": 1} if with_steps else {})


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
    assert (summarize(points, None).digest is None) == could_be_chance


def test_timings_and_echoed_params_do_not_tell_runs_apart():
    def digest(loss, other):
        return summarize(
            [{"loss": loss, "dropout": other, "train_runtime": other, "dt": other}], None, ["dropout"]
        ).digest

    assert digest(1 / 3, 0.1) == digest(1 / 3, 0.2) != digest(1 / 7, 0.1)
