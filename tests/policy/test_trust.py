"""Which attempts' values count, and when a run is warned about."""

import pytest

from isorun.metrics.summarizer import summarize
from isorun.model.metrics import NOTE
from isorun.model.plan import Objective
from isorun.policy.trust import AttemptResult, combine
from isorun.policy.usage_errors import usage_hint

BEST, MEAN = Objective("loss", "min"), Objective("loss", "min", "mean")


def curve(*losses, first=0, counter="step"):
    return [{"loss": loss} | ({counter: at} if counter else {}) for at, loss in enumerate(losses, first)]


def result(*attempts, objective=BEST, changes=None):
    changes = changes or [{}] * len(attempts)
    pairs = zip(attempts, changes, strict=True)
    found = combine([AttemptResult(summarize(points, objective), one, True) for points, one in pairs], objective)
    return found.objective, [warning.kind for warning in found.warnings]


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


@pytest.mark.parametrize(
    ("output", "hints"),
    [
        ("error: argument --steps: invalid int value: '100000.0'", True),
        ("Invalid value for '--steps': '100000.0' is not a valid integer.", True),
        ("TypeError: 'float' object cannot be interpreted as an integer", True),
        ("error: argument --size: invalid int value: 'big'", False),
        ("ValueError: 100000.0 is too many", False),
    ],
)
def test_a_float_where_an_integer_was_wanted_says_what_to_write(output, hints):
    assert ("write `steps: 100000`" in usage_hint({"lr": 0.1, "scale": 1.0, "steps": 1e5}, None, output)) == hints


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
