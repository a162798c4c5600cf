"""Metrics by name. The lines have the shapes that the named public scripts print, with other numbers."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.metrics.numbers import find_value
from isorun.model.patterns import by_name

from lab import kinds

LOSS = {"metric": "val_loss", "goal": "min"}
MNIST = "Test set: Average loss: 0.0412, Accuracy: 9871/10000 (99%)"
GCN = "Epoch: 0012 loss_train: 1.2 acc_train: 0.5 loss_val: 1.4 acc_val: 0.4 time: 0.0100s"
WORDS = "| end of epoch   3 | time:  9.10s | valid loss  5.41 | valid ppl   223.6"


def read(name, line):
    return find_value(re.compile(by_name(name)), line)


@pytest.mark.parametrize(
    ("source", "line", "expected"),
    [
        ("pytorch/examples mnist", MNIST, {"average_loss": 0.0412, "accuracy": 9871, "loss": None}),
        ("the same", "Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.52", {"loss": 1.52, "train_epoch": 1}),
        ("pytorch/examples vae", "====> Test set loss: 105.2", {"test_set_loss": 105.2}),
        ("pytorch/examples word_language_model", WORDS, {"valid_ppl": 223.6, "epoch": 3, "loss": None}),
        (
            "pytorch/examples reinforce",
            "Episode 10\tLast reward: 26.00\tAverage reward: 16.5",
            {"average_reward": 16.5},
        ),
        (
            "pytorch/examples super_resolution",
            "===> Epoch 2 Complete: Avg. Loss: 0.0041",
            {"avg_loss": 0.0041, "loss": None},
        ),
        ("pytorch/examples dcgan", "[0/25][3/782] Loss_D: 1.2 Loss_G: 5.1 D(x): 0.7", {"loss_g": 5.1, "loss": None}),
        ("pytorch/examples imagenet", " *   Acc@1 69.758 Acc@5 89.078", {"acc@1": 69.758, "acc": None}),
        ("pygcn", GCN, {"acc_val": 0.4, "epoch": 12, "time": 0.01, "train": None}),
        ("the same", "Test set results: loss= 0.7312 accuracy= 0.8350", {"accuracy": 0.835}),
        ("makemore", "step 500 train loss: 2.21 test loss: 2.24", {"test_loss": 2.24, "step": 500, "loss": None}),
        ("TCN copy_memory", "Test set: Average loss: 0.00012000  |  Accuracy: 99.9000", {"accuracy": 99.9}),
        ("torchdiffeq", "Iter 0020 | Total Loss 0.605", {"total_loss": 0.605, "iter": 20}),
        ("minimalRL", "# of episode :40, avg score : 21.5", {"avg_score": 21.5, "episode": 40}),
        ("transformers", "{'eval_loss': '0.31', 'eval_runtime': 1.2, 'epoch': 1.0}", {"eval/loss": 0.31}),
        ("Keras", "2/2 - 0s - 9ms/step - loss: 0.9 - val_loss: 1.2e-04", {"loss": 0.9, "val_loss": 1.2e-4}),
        ("Lightning's test", "│     test_acc     │     0.97     │", {"test_acc": 0.97}),
        ("a table of one value a row", "|    ep_rew_mean     | -21.5    |", {"ep_rew_mean": -21.5}),
        ("tqdm", "Val loss:  30%|███   | 3/10 [00:01<00:02, acc=0.5]", {"val_loss": None, "acc": 0.5}),
        ("a tensor", "valLoss: tensor(0.25, device='cuda:0') acc np.float64(0.5)", {"val_loss": 0.25, "acc": 0.5}),
        ("a summary", "Best val loss: 0.1, saved as epoch=3-val_loss=0.10.ckpt", {"val_loss": None}),
        ("a date", "epoch 2026-01-05 12:30", {"epoch": None}),
        ("units", "Val: Acc (%): 91.5%, tokens 1,234,567", {"val_acc": 91.5, "tokens": 1234567}),
        ("divergence", "loss: -inf, loss info 3", {"loss": -math.inf}),
    ],
)
def test_lines_as_trainings_print_them(source, line, expected):
    assert {name: read(name, line) for name in expected} == expected


@given(
    st.floats(),
    st.sampled_from("_/-. "),
    st.sampled_from([": ", "=", " ", "': '", " = "]),
    st.text("(+[é@", max_size=2),
)
def test_any_number_is_read_back_under_any_name(value, joint, separator, odd):
    line = f"step 3 | VAL{joint}l{odd}oss{separator}{value}, best_val_l{odd}oss 7"
    assert repr(read(f"val_l{odd}oss", line)) == repr(value)


def test_the_objective_is_read_by_name_only_if_nothing_else_supplies_it(lab):
    lab.script("def fit(returns):\n    for n in (3, 1, 2): print('Val Loss:', n, 'acc', -n)\n    return returns")
    experiment = {"entry": "script.py:fit", "grid": {"returns": [None, {"val_loss": 9}]}}
    lab.write(experiment, objective=LOSS)
    assert [(record["objective"], kinds(record)) for record in lab.sweep()] == [(1, []), (9, [])]
    lab.write(experiment, objective={"metric": "acc", "goal": "min"})
    assert [record["objective"] for record in lab.results()] == [-3, -3]
    assert [(record["objective"], len(record["attempts"])) for record in lab.sweep()] == [(-3, 1), (-3, 1)]


def test_an_objective_that_is_not_found_is_answered_with_the_closest_line(lab):
    lab.write({"command": ["echo", WORDS]}, objective=LOSS)
    said = lab.isorun("sweep", lab.file).stderr
    assert WORDS in said and "write objective: {metric: valid_loss, goal: min}" in said
