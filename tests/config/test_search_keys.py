"""`search`, `early_stop` and `flags` in a sweep file."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from isorun.config.load import load
from isorun.config.placeholders import Placeholders
from isorun.config.problems import Problems
from isorun.config.reader import read_tree
from isorun.config.writer import as_yaml
from isorun.model.axis import Range
from isorun.model.errors import UsageError
from isorun.model.plan import EarlyStopRules, FlagStyle
from isorun.study.search_settings import new_settings, runs_of

TOP = "objective: {metric: loss, goal: min}\nexperiments:\n- command: train {flags}\n"


@pytest.fixture
def read(tmp_path):
    def read(keys, top=TOP):
        (tmp_path / "exp.yaml").write_text(top + "".join(f"  {line}\n" for line in keys.split("\n")))
        return load(tmp_path / "exp.yaml", check_code=False)

    return read


def searching(space, more=""):
    return f"search: {{runs: 9, space: {{{space}}}{more}}}"


def settings_of(sweep):
    return [setting for search in sweep.searches for setting in new_settings(search, ())]


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("{min: 2, max: 4}", "[2, 3, 4]"),
        ("{min: 0, max: 1, step: 1}", "[0, 1]"),
        ("{min: 0, max: 1, step: 0.5}", "[0.0, 0.5, 1.0]"),
        ("{min: 0.1, max: 0.45, step: 0.1}", "[0.1, 0.2, 0.3, 0.4]"),
        ("{min: 32, max: 100, step: 32, log: true}", "[32, 64, 96]"),
        ("[64, 1e-3, 8]", "[0.001, 8, 64]"),
        ("{values: [b, null, true, [1]]}", "['b', None, True, [1]]"),
    ],
)
def test_an_axis_holds_what_it_says(read, axis, values):
    assert str([setting["x"] for setting in settings_of(read(searching(f"x: {axis}")))]) == values


def test_a_conditional_param_is_left_out_or_keeps_its_fixed_value(read):
    space = searching("m: {values: [1, 2], when: {opt: [sgd]}}, opt: [adam, sgd]")
    with_m = [{"opt": "sgd", "m": 1}, {"opt": "sgd", "m": 2}]
    assert settings_of(read(space)) == [{"opt": "adam"}, *with_m]
    assert settings_of(read(f"{space}\nparams: {{m: 0}}")) == [{"opt": "adam", "m": 0}, *with_m]


def test_each_point_of_the_grid_has_a_search_whose_runs_have_a_grids_ids(read):
    keys = "seeds: [0, 1]\nexclude: [{model: c}, {model: a, x: 2}, {x: 1, seed: 1}]\n"
    sweep = read(f"{keys}grid: {{model: [a, b, c]}}\n{searching('x: [1, 2]')}")
    assert [search.label for search in sweep.searches] == ["train model=a", "train model=b"] and not sweep.runs
    runs = [run for search in sweep.searches for one in new_settings(search, ()) for run in runs_of(search, one)]
    assert [run.id for run in runs] == [run.id for run in read(f"{keys}grid: {{model: [a, b, c], x: [1, 2]}}").runs]


def test_an_experiments_own_keys_replace_those_of_a_default_search(read):
    top = TOP.replace("experiments:", f"defaults: {{{searching('x: [1, 2], y: [3, 4], z: [5, 6]')}}}\nexperiments:")
    assert settings_of(read("params: {x: 0}\nsearch: {space: {y: null, z: [7]}}", top)) == [{"x": 0, "z": 7}]
    assert not read("search: null", top).searches


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (searching("x: {min: 0, max: 1}"), "`x`: {min: 0, max: 1} is ambiguous"),
        (searching("x: {min: 2, max: 2}"), "`min` must be below `max`; a single value goes under `params`"),
        (searching("x: {min: -5, max: -1, log: true}"), "not exponents"),
        (searching("x: {low: 1, high: 2}"), "are called `min` and `max`"),
        (searching("x: {min: 64, max: 512, step: 64}", ", first: [{x: 100}]"), "`x: 100`, which `space` lacks"),
        (searching("x: {values: [1], when: {o: SGD}}") + "\ngrid: {o: [adam, sgd]}", "`o` never has: SGD"),
        (searching("x: {min: 1}"), "`max` is missing"),
        (searching("x: {min: 1, max: 2, step: 3}"), "`step` is wider"),
        (searching("x: {min: 1, max: ten}"), "`max` must be a number, not 'ten'"),
        (searching("x: {min: 1, max: 3, lgo: true}"), "did you mean `log`?"),
        (searching("x: {min: 1, values: [1]}"), "both `values` and a range"),
        (searching("x: {distribution: uniform}"), "isorun import"),
        (searching("x: 0.1"), "a single value goes under `params`"),
        (searching("x: [1, 1.0]"), "lists 1.0 twice"),
        (searching("x: [1e-5 1e-4]"), "put commas between its numbers"),
        (searching("x: [1]", ", early_stop: true"), "`early_stop`; it belongs in the experiment itself"),
        ("patience: 3", "`patience`; it belongs under `search` or `early_stop`, or under `params`"),
        ("runs: 3", "`runs`; it belongs under `search`"),
        ("seed: 3", "did you mean `seeds`?"),
        (searching("x: [yes, no]"), "is ambiguous"),
        (searching(""), "`space` names no param"),
        (searching("x: {values: [1], when: {otp: a}}, opt: [a]"), "did you mean `opt`?"),
        (searching("x: {values: [1], when: {opt: b}}, opt: [a]"), "`opt` never has: b"),
        (searching("x: {values: [1], when: {y: 1.5}}, y: {min: 1.0, max: 2.0}"), "too many values"),
        (searching("x: {values: [1], when: {y: 1}}, y: {values: [1], when: {x: 1}}"), "circle"),
        (searching("x: [1]", ", first: [{x: 2}]"), "`first` has `x: 2`, which `space` lacks"),
        (searching("x: [1]", ", first: [{y: 2}]"), "`first` names `y`"),
        (searching("o: [a, b], x: {values: [1], when: {o: a}}", ", first: [{o: b, x: 1}]"), "its `when` holds"),
        (searching("x: [1]", ", method: bayesian"), "did you mean `bayes`?"),
        (searching("x: [1]") + "\ngrid: {x: [2]}", "searched, and set by `grid`"),
        (searching("x: [1]") + "\nexclude: [{x: 1}]", "rules out every setting"),
        (searching("x: [1]") + "\nexclude: [{x: 2}]", "`x` is never 2"),
        ("search: {space: {x: [1]}}", "`search` needs `runs`"),
        ("search: {runs: 3}", "`space` must be a mapping"),
        ("search: true", "`search` must be a mapping"),
        ("early_stop: 3", "`early_stop` must be true, or a mapping"),
        ("early_stop: {behind: 0.5}", "`behind` must be a number, 1 or more"),
        ("early_stop: {min_delta: 0.1}", "`min_delta` is for `patience`"),
    ],
)
def test_a_wrong_key_is_refused_with_its_line_and_the_fix(read, keys, said):
    with pytest.raises(UsageError) as raised:
        read(keys)
    assert said in str(raised.value) and "exp.yaml:" in str(raised.value)


def test_two_searches_that_the_journal_could_not_tell_apart_are_refused(read):
    with pytest.raises(UsageError, match="tell them apart with `name`"):
        read(searching("y: [1]"), f"{TOP}  {searching('x: [1]')}\n- command: train {{flags}}\n")


@pytest.mark.parametrize("keys", [searching("x: [1]"), "early_stop: true"])
def test_both_keys_need_an_objective(read, keys):
    with pytest.raises(UsageError, match="needs an `objective`"):
        read(keys, "- command: train {flags}\n")


def test_patience_may_not_cut_a_mean_of_folds_short(read):
    with pytest.raises(UsageError, match="does not go with `at: mean`"):
        read("early_stop: {patience: 2}", TOP.replace("goal: min", "goal: min, at: mean"))


def test_early_stop_is_no_part_of_a_runs_id(read):
    off, usual, own = (read(f"early_stop: {value}").runs[0] for value in ("false", "true", "{patience: 2}"))
    rules = [None, EarlyStopRules(3, None, 0, 1), EarlyStopRules(None, 2, 0, 1)]
    assert [run.experiment.early_stop for run in (off, usual, own)] == rules and off.id == usual.id == own.id


@given(
    bounds=st.lists(st.floats(1e-9, 1e9) | st.integers(1, 10**6), min_size=2, max_size=2, unique=True).map(sorted),
    log=st.booleans(),
    position=st.floats(0, 1),
)
def test_a_sampled_value_lies_in_its_range_and_near_its_position(bounds, log, position):
    is_whole = all(type(bound) is int for bound in bounds)
    low, high = bounds if is_whole else map(float, bounds)
    axis = Range(name="x", low=low, high=high, log=log, step=1 if is_whole else None)
    value = axis.value_at(position)
    assert value in axis and type(value) is type(low)
    if is_whole:
        assert axis.value_at(axis.position_of(value)) == value
    elif high > low * 1.000001:
        assert axis.position_of(value) == pytest.approx(position, abs=0.01)


@pytest.mark.parametrize(
    ("style", "words"),
    [
        (FlagStyle(), "--on_off=true --b=false --l=[1,2]"),
        (FlagStyle("python", separator=" "), "--on_off True --b False --l [1,2]"),
        (FlagStyle("switch", "words"), "--on_off --l 1 2"),
        (FlagStyle("negated", dashes=True), "--on-off --no-b --l=[1,2]"),
    ],
)
def test_flags_are_spelled_as_asked(style, words):
    params = {"on_off": True, "b": False, "l": [1, 2], "none": None}
    assert Placeholders(params, frozenset(), style, {}).words(["{flags}"]) == words.split()


TEXTS = st.text(st.characters(min_codepoint=1, codec="utf-8")) | st.sampled_from(
    ["1e-5", "no", "010", "1,5e3", "~", "0x1"]
)


@given(value=TEXTS | st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.booleans() | st.none())
def test_yaml_to_paste_reads_back_the_same(tmp_path_factory, value):
    file, problems = tmp_path_factory.getbasetemp() / "pasted.yaml", Problems("")
    file.write_text(as_yaml({"x": value}), encoding="utf-8")
    assert read_tree(file, problems).data("", problems) == yaml.safe_load(file.read_bytes()) == {"x": value}
    assert not problems.count
