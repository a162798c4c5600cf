"""Which endings a node waits on before it reports them."""

import time

import pytest

from isorun.model.messages import AttemptEnded
from isorun.model.metrics import MetricSummary
from isorun.node.endings import HeldEndings


def ending(ago=0, **facts):
    return AttemptEnded(key="run", at=time.time() - ago, metrics=MetricSummary(), **facts)


@pytest.mark.parametrize(
    ("facts", "held_elsewhere", "held_in_slurm"),
    [
        ({"exit_code": 0, "finish": "returned"}, False, False),
        ({"exit_code": -9, "stop_reason": "timeout"}, False, False),
        ({"exit_code": 0}, False, True),
        ({"exit_code": 1, "finish": "raised"}, False, True),
        ({"exit_code": -9, "finish": "returned"}, True, True),
        ({"exit_code": 143}, True, True),
        ({"exit_code": 0, "finish": "terminated"}, True, True),
        ({"exit_code": None, "stop_reason": "lost_keeper"}, True, True),
    ],
)
def test_only_doubtful_endings_are_held(facts, held_elsewhere, held_in_slurm):
    assert HeldEndings(in_slurm=False).hold_if_doubtful(ending(**facts)) == held_elsewhere
    assert HeldEndings(in_slurm=True).hold_if_doubtful(ending(**facts)) == held_in_slurm


def test_an_ending_that_the_node_outlives_is_reported_as_it_was():
    endings, ended = HeldEndings(in_slurm=True), ending(exit_code=1)
    endings.hold_if_doubtful(ended)
    due = endings.wake_at
    assert endings.take_due(due - 0.01) == [] and endings.take_due(due) == [ended] and not endings


@pytest.mark.parametrize(("ago", "stop_reason"), [(0, "stop"), (30, None)])
def test_a_signal_to_the_node_explains_only_a_recent_ending(ago, stop_reason):
    endings = HeldEndings(in_slurm=True)
    endings.note_signal()
    endings.hold_if_doubtful(ending(ago, exit_code=1))
    assert [ended.stop_reason for ended in endings.take_due(time.monotonic())] == [stop_reason]
