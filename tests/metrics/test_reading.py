"""From printed text to the right number."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.metrics.numbers import find_value
from isorun.metrics.screen import Screen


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
