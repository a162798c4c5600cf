import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from isorun.config.config_file import with_params
from isorun.config.load import load
from isorun.model.errors import UsageError
from isorun.model.plan import ConfigFile

BASE = """\
shared: &shared {lr: 1e-3, wd: 2}
optim: {<<: *shared, name: adam}
other: *shared
size: !!python/tuple [8, 8]
net: !new:torch.nn.Linear {out_features: 3}
layers: [{width: 1}, {width: 2}]
classes: {0: cat}
flag: yes
nothing:
a.b: 1
"""


@pytest.fixture
def copy_with(tmp_path):
    def copy_with(params, contents=BASE, name="base.yaml"):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return with_params(ConfigFile(tmp_path / name, frozenset({"seed"})), params)

    return copy_with


class Loader(yaml.SafeLoader):
    pass


Loader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: tuple(loader.construct_sequence(node)))
Loader.add_multi_constructor("!new:", lambda loader, name, node: (name, loader.construct_mapping(node)))
AS_READ = yaml.load(BASE, Loader)


@pytest.mark.parametrize(
    "params, changes",
    [
        ({"seed": 1}, {}),
        ({"optim.lr": 1e-5}, {"optim": {"lr": 1e-5, "wd": 2, "name": "adam"}}),
        ({"other.wd": 3}, {"other": {"lr": "1e-3", "wd": 3}}),
        ({"other.wd": 4, "other": {"wd": 3, "+new": 1}}, {"other": {"lr": "1e-3", "wd": 4, "new": 1}}),
        ({"+other": {"x": 1}, "+nothing.x.y": "no"}, {"other": {"x": 1}, "nothing": {"x": {"y": "no"}}}),
        ({"net.out_features": 5, "size.1": 4}, {"net": ("torch.nn.Linear", {"out_features": 5}), "size": (8, 4)}),
        ({"layers.1.width": 9, "a.b": None}, {"layers": [{"width": 1}, {"width": 9}], "a.b": None}),
        ({"classes.0": "1e3"}, {"classes": {0: "1e3"}}),
    ],
)
def test_only_the_params_change(copy_with, params, changes):
    assert yaml.load(copy_with(params), Loader) == AS_READ | changes


def test_any_value_arrives_in_either_format(copy_with):
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()

    @given(scalars | st.lists(scalars, max_size=3))
    def check(value):
        assert yaml.safe_load(copy_with({"a.b": value}, "a: {b: 0}")) == {"a": {"b": value}}
        assert json.loads(copy_with({"a.b": value}, '{"a": {"b": 0}, "c": 1e-5}', "b.json")) == {
            "a": {"b": value},
            "c": 1e-5,
        }

    check()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["base.yaml", "base.json"])
def test_a_file_from_windows_gives_the_same(copy_with, encoding, name):
    assert copy_with({"a": 2}, '{"a": 1,\r\n"b": "é"}'.encode(encoding), name) == copy_with(
        {"a": 2}, '{"a": 1, "b": "é"}', name
    )


@pytest.mark.parametrize(
    "contents, keys, message",
    [
        (BASE, "params: {optim: {wdd: 1}}", "exp.yaml:3: base.yaml has no `optim.wdd`; did you mean `optim.wd`?"),
        (BASE, "params: {zzz: 1}", "write `+zzz` to add it"),
        (BASE, "params: {+flag.x: 1}", "no mapping"),
        (BASE, "args: --x", "nothing passes the copy"),
        (BASE, "resume: {from: x, params: {ckpt: 1}}", "has no `ckpt`"),
        ("a: 1\nb: [", "", "base.yaml:2: this is not one valid YAML"),
        ("- 1", "", "maps names to values"),
        ("a: \udce9", "", "save it as UTF-8"),
    ],
)
def test_plan_says_what_is_wrong(tmp_path, contents, keys, message):
    (tmp_path / "base.yaml").write_bytes(contents.encode(errors="surrogateescape"))
    (tmp_path / "t.py").touch()
    (tmp_path / "exp.yaml").write_text(f"- entry: t.py\n  config_file: base.yaml\n  {keys}")
    with pytest.raises(UsageError) as raised:
        load(tmp_path / "exp.yaml")
    assert message in str(raised.value)
