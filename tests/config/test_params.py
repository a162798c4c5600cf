"""Params arrive as they were meant."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from isorun.config.load import load
from isorun.config.params import as_file, nested, with_paths
from isorun.model.errors import UsageError

PATHS = {"run_dir": "/out/a", "workdir": "/project"}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=8), inner), max_leaves=6
)


@given(st.dictionaries(st.text(max_size=8), VALUES, max_size=4))
def test_the_params_file_reads_the_same_as_json_and_as_yaml(params):
    assert json.loads(text := as_file(params)) == params == yaml.safe_load(text)


def test_paths_are_filled_in_at_any_depth_and_other_braces_stay():
    kept = {"hydra": "${workdir}/x", "jinja": "{{run_dir}}", "prompt": "{word} {"}
    params = {"out": "{run_dir}/ckpt", "data": {"files": ["{workdir}/a"]}, **kept}
    assert with_paths(params, PATHS) == {"out": "/out/a/ckpt", "data": {"files": ["/project/a"]}, **kept}


def test_a_param_with_a_placeholders_name_wins():
    params = {"workdir": "{run_dir}/work", "out": "{workdir}/x"}
    assert with_paths(params, PATHS) == {"workdir": "/out/a/work", "out": "/out/a/work/x"}


def test_a_dotted_name_sets_an_item_only_where_its_start_is_a_mapping():
    params = {"optim": {"lr": 1, "betas": [1, 2]}, "optim.lr": 5, "optim.betas.1": 7, "optim.new.x": 1, "data.size": 3}
    assert nested(params) == {"optim": {"lr": 5, "betas": [1, 7], "new": {"x": 1}}, "data.size": 3}
    assert params["optim"] == {"lr": 1, "betas": [1, 2]}


def test_a_dotted_name_that_leads_through_a_number_is_refused():
    with pytest.raises(UsageError, match=r"`optim\.lr\.base` cannot be set, since `optim\.lr` has no item `base`"):
        load([{"command": "true {flags}", "params": {"optim": {"lr": 1}}, "grid": {"optim.lr.base": [1, 2]}}])


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        (
            "command: a, params: {out: {run_dir}}",
            'exp.yaml:3: YAML reads `out: {run_dir}` as a mapping; write "{run_dir}"',
        ),
        ("command: a, after: first, params: {in: '{parent_dir}/a'}", "did you mean `parent.dir`"),
        ("command: a, resume: {from: a, args: '{ckpt}'}", "the file is `{checkpoint}`"),
        ("after: first", "or `inherit: true`"),
    ],
)
def test_a_slip_with_a_placeholder_or_a_stage_is_explained(tmp_path, keys, fix):
    (file := tmp_path / "exp.yaml").write_text(f"experiments:\n- {{name: first, command: a}}\n- {{{keys}}}")
    with pytest.raises(UsageError) as raised:
        load(str(file), check_code=False)
    assert fix in str(raised.value)
