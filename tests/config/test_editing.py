"""`isorun run` adds to a file however its owner has laid it out, and corrects wrong calls."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isorun.config.editing import SweepText
from isorun.config.from_call import CallOptions, experiment_keys
from isorun.config.placeholders import Placeholders
from isorun.config.problems import Problems
from isorun.config.reader import read_tree
from isorun.model.errors import UsageError
from isorun.model.plan import FlagStyle

NEW = {"command": ["a b", "{x}", "#", "é\n"], "grid": {"lr": [1e-5, "1e-5", None]}, "code": "123456789012e456"}
LAYOUTS = [
    "",
    "# only a comment",
    "experiments:\n# later\n",
    "experiments: []  # none yet\nparallel: 2",
    "experiments:\n- command: a  # mine\n\n# about env\nenv: {A: é}\n",
    "---\nobjective:\n  metric: old  # why\n  goal: max\n  at: last\n"
    "experiments: &all\n    -   command: |\n          a\n          # b\n...\n",
    '{"experiments": [{"command": "a"}]}',
    "x-base: &base {command: a}\nexperiments:\n  - *base\n  # - command: off\n",
    "parallel: 2\n",
    '{"parallel": 2}',
    "{}",
]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("text", LAYOUTS)
def test_only_the_addition_changes_and_can_be_undone(tmp_path, text, encoding, newline):
    (file := tmp_path / "isorun.yaml").write_bytes(before := text.replace("\n", newline).encode(encoding))
    old = read_tree(file, Problems("")).plain() if "experiments" in text or "parallel" in text else {}
    edited = SweepText(file)
    edited.set_objective("val/loss", "min"), edited.add_experiment(NEW), edited.save()
    objective = old.get("objective", {}) | {"metric": "val/loss", "goal": "min"}
    expected = old | {"objective": objective, "experiments": [*(old.get("experiments") or []), NEW]}
    assert read_tree(file, Problems("")).plain() == expected
    after = file.read_bytes().decode(encoding)
    assert all(line[line.index("#") :] in after for line in text.splitlines() if "#" in line)
    assert "about env" not in text or f"# about env{newline}env" in after
    edited.undo()
    assert file.read_bytes() == before


@given(st.lists(st.text("{}$ '\"a,\\-"), max_size=4))
def test_all_other_text_is_passed_as_typed(tmp_path_factory, words):
    keys = experiment_keys(
        CallOptions(("echo", "x", *words), grid=("lr=1",)), tmp_path_factory.getbasetemp(), has_objective=False
    )
    templates = keys["command"] if isinstance(keys["command"], list) else shlex.split(keys["command"])
    assert Placeholders({"lr": 1}, frozenset(), FlagStyle(), {}).words(templates) == ["echo", "x", *words, "--lr=1"]


@pytest.mark.parametrize(
    ("options", "corrected"),
    [
        ({"grid": ("lr=1e-4:1:log",)}, "--search lr=1e-4:1:log --runs 30 -- t"),
        ({"grid": ("lr=1", "lr=2")}, "--grid lr=1,2 -- t"),
        ({"grid": ("lr",), "command": ("1,2", "--", "t")}, "--grid lr=1,2 -- t"),
        ({"search": ("lr=1,2",)}, "--search lr=1,2 --runs 30 -- t"),
        ({"search": ("lr=1,2",), "runs": 2}, "--search lr=1,2 --runs 2 --min val_loss -- t"),
        ({"runs": 5}, "--seeds 5 -- t"),
        ({"time": "5m"}, "--set early_stop.time=5m -- t"),
        ({"set": ("gpu=2",)}, "--set gpus=2 -- t"),
        ({"set": ("lr=2",)}, "--set params.lr=2 -- t"),
        ({"command": ("python t.py",)}, "-- python t.py"),
        ({"grid": ("n=1",), "command": ("sh", "-c", "t")}, "--grid n=1 -- sh -c 't --n={n}'"),
    ],
)
def test_a_wrong_call_gets_the_corrected_line(tmp_path, options, corrected):
    with pytest.raises(UsageError) as raised:
        experiment_keys(CallOptions(**{"command": ("t",)} | options), tmp_path, has_objective=False)
    assert str(raised.value).endswith(f"\n  isorun run {corrected}")
