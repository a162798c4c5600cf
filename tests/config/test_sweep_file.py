import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from isorun.config.load import load
from isorun.config.placeholders import Placeholders
from isorun.config.schema import json_schema
from isorun.model.errors import UsageError
from isorun.model.plan import FlagStyle
from isorun.model.units import parse_duration, parse_size

from lab import ROOT

ENTRY = "- entry: train.py:anything\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "train.py").write_text("def anything(**params): ...\ndef fit(lr, depth=2): ...\n")

    def read(text):
        (tmp_path / "exp.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "exp.yaml")

    return read


@pytest.fixture
def refusal(read, tmp_path):
    def refusal(text):
        with pytest.raises(UsageError) as raised:
            read(text)
        return str(raised.value).replace(f"{tmp_path}/", "")

    return refusal


def params_of(sweep):
    return [run.params for run in sweep.runs]


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("1e-3", 0.001),
        ("-2E+2", -200.0),
        (".5", 0.5),
        ("1_000", 1000),
        ("0x10", 16),
        ('"1e-3"', "1e-3"),
        ("'010'", "010"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("2026-01-05", "2026-01-05"),
        ("1:30", "1:30"),
        ("1.2.3", "1.2.3"),
        ("True", True),
        ("~", None),
        ("n", "n"),
        ("{on: [1, a]}", {"on": [1, "a"]}),
    ],
)
def test_values_mean_what_was_typed(read, typed, meant):
    assert json.dumps(params_of(read(f"{ENTRY}  params:\n    v: {typed}\n"))) == json.dumps([{"v": meant}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(read, encoding, newline):
    text = f"# é\n---\n{ENTRY}  params: {{who: Zoë}}  # why\n...\n".replace("\n", newline)
    assert params_of(read(text.encode(encoding))) == [{"who": "Zoë"}]


def test_words_and_variables_keep_their_spelling(read):
    (run,) = read("- command: [echo, 010, 1e-3, 1.10, yes]\n  env: {A: 1.10, B: on}\n  name: 007\n").runs
    assert run.experiment.program.words == ("echo", "010", "1e-3", "1.10", "yes")
    assert (run.experiment.env, run.experiment.name) == ({"A": "1.10", "B": "on"}, "007")


def test_cases_grid_seeds_and_excludes_combine_in_order(read):
    sweep = read(
        f"{ENTRY}  cases: [{{w: 1}}, {{w: 2, d: 9}}]\n  grid: {{lr: [1, 0.5]}}\n  seeds: [7]\n"
        "  exclude: [{w: 2, lr: 1.0}]\n"
    )
    assert params_of(sweep) == [
        {"w": 1, "lr": 1, "seed": 7},
        {"w": 1, "lr": 0.5, "seed": 7},
        {"w": 2, "d": 9, "lr": 0.5, "seed": 7},
    ]


def test_defaults_merge_and_give_way(read):
    a, b, c = read(
        "x-small: &small {opt: {lr: 2}}\n"
        "defaults: {entry: train.py, args: '{flags}', timeout: 1h, params: {opt: {lr: 1, m: 0}}, grid: {k: [1]}}\n"
        "experiments:\n"
        "- {name: a, params: {<<: *small, more: 1}}\n"
        "- {name: b, command: 'echo {flags}', timeout: null}\n"
        "- {name: c, params: {k: 5}}\n"
    ).runs
    assert a.params == {"opt": {"lr": 2, "m": 0}, "more": 1, "k": 1}
    assert (b.experiment.program.kind, a.experiment.timeout, b.experiment.timeout) == ("command", 3600, None)
    assert c.params["k"] == 5


def test_a_fixed_seed_replaces_the_default_seeds(read):
    assert params_of(read(f"defaults: {{seeds: [0, 1]}}\nexperiments:\n{ENTRY}  params: {{seed: 42}}")) == [
        {"seed": 42}
    ]


@pytest.mark.parametrize(
    "text, says",
    [
        ("", "exp.yaml:1: the file is empty"),
        (f"```yaml\n{ENTRY}```", "exp.yaml:1: this is not valid YAML"),
        (f"{ENTRY}  params:\n    a:\u00a01\n    b: 2", "exp.yaml:3: this is not valid YAML"),
        ("just words", "exp.yaml:1: a sweep is a list"),
        ("experiment:\n- entry: train.py", "exp.yaml:1: unknown key `experiment`; did you mean `experiments`?"),
        ("timeout: 1\nexperiments: [{entry: train.py}]", "it belongs in an experiment"),
        (f"objective: {{metric: a, goal: maximize}}\nexperiments:\n{ENTRY}", "did you mean `max`?"),
        (f"objective: {{metric: a}}\nexperiments:\n{ENTRY}", "`goal` is missing"),
        (f"output: ${{NO_SUCH_VARIABLE}}/x\nexperiments:\n{ENTRY}", "NO_SUCH_VARIABLE is not set"),
        (f"busy_above: 120%\nexperiments:\n{ENTRY}", "from 0% to 100%"),
        ("- name: a", "exp.yaml:1: this experiment needs an `entry`"),
        ("- entry: trian.py", "did you mean `train.py`?"),
        ("- entry: train.py:fitt", "has no function `fitt`; did you mean `fit`?"),
        ("- entry: no_such_package.train:fit", "no module `no_such_package.train`"),
        ("- entry: train.py:fit\n  params:\n    lr: 1\n    dept: 3", "exp.yaml:4: fit() has no parameter `dept`"),
        ("- entry: train.py:fit", "fit() needs `lr`"),
        ("- command: no-such-program", "no program `no-such-program` is on PATH"),
        ("- command: '{python} trian.py'", "did you mean `train.py`?"),
        ("- command: echo ${HOME}", "is not expanded"),
        ("- command: ./train.py", "chmod +x"),
        ("- command: echo a > b", "no shell runs, so `>`"),
        ("- command: echo a|wc", "no shell runs, so `|`"),
        ("- command: A=1 echo", "put it under `env`"),
        ("- command: |\n    echo a\n    echo b", "would be one command"),
        ('- command: echo "a', "cannot be split"),
        ("- command: {python} train.py", "needs quotes"),
        ("- command: echo x{flags}", "whole word"),
        ("- command: echo {d}\n  cases: [{d: 1}, {}]", "missing from some `cases`"),
        ("- command: echo\n  seeds: [1]", "no placeholder passes `seed`"),
        (f"{ENTRY}  params: {{id: 010}}", 'write 10 for the number or "010" for the text'),
        (f"{ENTRY}  grid: {{amp: [on, off]}}", "`amp: on` is ambiguous"),
        (f"{ENTRY}  params: {{clip: .inf}}", "not JSON data"),
        (f"{ENTRY}  params: {{lr:0.1}}", "a space after the colon"),
        (f"{ENTRY}  params: {{lr: 0,5}}", "decimal point"),
        (f"{ENTRY}  params: {{a: *missing}}", "no anchor `&missing`"),
        (f"{ENTRY}  params: &self {{a: *self}}", "no anchor `&self`"),
        (f"{ENTRY}  grid: {{lr: 0.1}}", "a single value goes under `params`"),
        (f"{ENTRY}  grid: {{lr: [1, 1]}}", "listed twice"),
        (f"{ENTRY}  grid: {{a: [1, 2]}}\n  exclude: [{{a: true}}]", "exp.yaml:3: this `exclude` matches no run"),
        (f"{ENTRY}  grid: {{a: [1]}}\n  exclude: [{{a: 1}}]", "drops every run"),
        (f"{ENTRY}  grid: {{a: [1]}}\n  cases: [{{a: 2}}]", "keep one of them"),
        (f"{ENTRY}  batch: {{param: bs}}", "add `bs: 32` to `params`"),
        (f"{ENTRY}  batch: {{find: fit}}", "`batch` needs `param`"),
        (f"{ENTRY}  params: {{b: 0.5}}\n  batch: {{param: b}}", "must be a whole number"),
        (f"{ENTRY}  params: {{b: 2}}\n  batch: {{param: b, effective: 8}}", "`effective` needs `accumulate`"),
        (f"{ENTRY}  params: {{b: 7, a: 1}}\n  batch: {{param: b, accumulate: a, min: 2, max: 6}}", "divides 7"),
        (f"{ENTRY}  grid: {{b: [2, 4]}}\n  batch: {{param: b, find: fit}}", "sweeping it changes nothing"),
        (f"{ENTRY}  params: {{b: 2}}\n  batch: {{param: b, find: binary}}", "did you mean `binsearch`?"),
        (f"{ENTRY}  params: {{width: 2}}\n  memory_by: [widht]", "did you mean `width`?"),
        ("- {command: echo, params: {b: 2}, batch: {param: b}}", "`batch` has no effect"),
        (f"{ENTRY}  metrics: {{a: 'loss'}}", "needs one group, not 0"),
        (f"{ENTRY}  metrics: {{a: '('}}", "not a regular expression"),
        (f"{ENTRY}  ranks: 4\n  gpus: 2", "need a GPU each"),
        (f"{ENTRY}  seeds: 0", "a count up to 1000"),
        (f"{ENTRY}  gpus: [0, 1]", "`devices` says which"),
        (f"{ENTRY}  host_memory: 8", "with its unit"),
        (f"{ENTRY}  timeout: 1:30", "not a duration"),
        (f"{ENTRY}  env: {{CUDA_VISIBLE_DEVICES: 1}}", "choose GPUs with `devices`"),
        (f"{ENTRY}  cwd: nowhere", "there is no folder"),
        (f"{ENTRY}---\n{ENTRY}", "exp.yaml:3: a second YAML document"),
        (f"{ENTRY}  name: Zoë".encode("latin-1"), "exp.yaml:2: this line is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_fix(refusal, text, says):
    assert says in refusal(text)


def test_every_problem_is_listed_once_in_order(refusal):
    said = refusal(f"defaults: {{grace: soon}}\nexperiments:\n{ENTRY}  retrys: 1\n- entry: train.py\n  gpus: -1\n")
    assert [line.split(": ")[0] for line in said.splitlines()] == [
        "exp.yaml:1",
        "exp.yaml:4",
        "exp.yaml:6",
        "3 problems",
    ]


@pytest.mark.parametrize(
    "text, says",
    [
        ("#" * (11 << 20), "limit of 10 MB"),
        ("[" * 100_000, "limit of 50 levels"),
        ("x-0: &a0 []\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)), "limit of 50 levels"),
        ("x-0: &a0 x\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
        (f"{ENTRY}  grid: {{a: {list(range(500))}, b: {list(range(401))}}}", "200,500 runs, past the limit"),
        (f"{ENTRY}  params: {{p: {'x' * 10**6}}}\n  grid: {{a: {list(range(1000))}}}", "limit of 500 MB"),
    ],
    ids=["size", "depth", "depth by alias", "alias bomb", "runs", "params"],
)
def test_limits(refusal, text, says):
    assert says in refusal(text)


def test_an_id_follows_what_decides_the_result_and_nothing_else(read):
    def run_id(more):
        return read(f"- entry: train.py\n  {more}\n").runs[0].id

    plain = run_id("params: {a: 1, b: 2}")
    for same in ("timeout: 1h", "retries: 2", "devices: [1]", "name: train", "args: ['{flags}']"):
        assert run_id(f"params: {{b: 2, a: 1}}\n  {same}") == plain
    others = ("name: x", "version: 0", "gpus: 0", "gpus: 1", "env: {A: b}", "args: '-v {flags}'")
    assert len({plain, *(run_id(f"params: {{a: 1, b: 2}}\n  {other}") for other in others)}) == len(others) + 1


@pytest.mark.parametrize(
    "text, seconds", [("90", 90), ("1h30m", 5400), ("1:30:00", 5400), ("2 min", 120), (".5s", 0.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text, size", [("8GiB", 8 << 30), ("8g", 8 << 30), ("500 MB", 500 << 20), ("1.5K", 1536)])
def test_sizes_are_binary(text, size):
    assert parse_size(text) == size


def test_placeholders():
    params = {"lr": 1e-5, "on": True, "off": False, "none": None, "sizes": [1, "a b"], "tag": "010"}
    placeholders = Placeholders(params, frozenset({"on", "off"}), FlagStyle(), {"run_dir": "/a b"})
    assert placeholders.words(["{flags}"]) == ["--lr=1e-05", "--on", '--sizes=[1,"a b"]', "--tag=010"]
    assert placeholders.words(["{overrides}"])[3:] == ["none=null", 'sizes=[1,"a b"]', 'tag="010"']
    assert placeholders.words(["{{lr}}={lr}", "{run_dir}", "{on}", "{off}"]) == ["{lr}=1e-05", "/a b", "--on"]


@given(st.text())
def test_a_value_stays_one_word_whatever_it_holds(value):
    assert Placeholders({"v": value}, frozenset(), FlagStyle(), {}).words(["{v}", "{flags}"]) == [value, f"--v={value}"]


KEYS = st.sampled_from(
    [*json_schema()["$defs"]["ExperimentKeys"]["properties"], *json_schema()["$defs"]["SweepKeys"]["properties"]]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["", "a", "{a}", "echo", "1h", "x.py:f", ".:f"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.just("a"), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, ANYTHING, max_size=3), st.dictionaries(KEYS, ANYTHING, max_size=2))
def test_any_file_gives_runs_or_a_clear_error(experiment, top):
    try:
        assert load({"experiments": [{"command": "echo {flags}", **experiment}], **top}).runs
    except UsageError as error:
        assert str(error).startswith("sweep: ")


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs/sweep.schema.json").read_text()) == json_schema(), "run `isorun schema`"


@pytest.mark.parametrize("file", [*ROOT.glob("configs/*.yaml"), ROOT / "isorun/starter/exp.yaml"], ids=str)
def test_shipped_files_are_valid(file):
    jsonschema.validate(yaml.safe_load(file.read_text()), json_schema())
    assert load(file).runs or load(file).searches


def test_the_schema_refuses_unknown_keys_but_not_anchors():
    jsonschema.validate([{"entry": "a.py", "x-note": 1}], json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate([{"entry": "a.py", "timout": 1}], json_schema())
