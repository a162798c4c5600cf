"""`isorun import`. The expected values follow W&B's own sampling code and agent."""

import json

import pytest

from isorun.config.load import load
from isorun.config.placeholders import Placeholders
from isorun.config.wandb.sweep import import_sweep
from isorun.model.errors import UsageError

START = "program: train.py\nmethod: random\nrun_cap: 5\nmetric: {name: acc, goal: maximize}\n"
PARAMS = "parameters: {lr: {values: [0.5]}, amp: {value: false}, opt: {value: sgd}}\n"


@pytest.fixture
def convert(tmp_path):
    def convert(text):
        (tmp_path / "wandb.yaml").write_text(text)
        contents, notes = import_sweep(str(tmp_path / "wandb.yaml"))
        return contents["experiments"][0], " ".join(text for _, text in notes), load(contents, check_code=False)

    return convert


@pytest.mark.parametrize(
    ("written", "axis", "note"),
    [
        ("min: 1, max: 4", {"min": 1, "max": 4}, ""),
        ("min: 0, max: 1", [0, 1], ""),
        ("min: 1e-5, max: 1", {"min": 1e-5, "max": 1.0}, ""),
        ("distribution: uniform, min: 0, max: 1", {"min": 0.0, "max": 1.0}, ""),
        ("distribution: log_uniform, min: -2, max: 0", {"min": 0.135335, "max": 1.0, "log": True}, ""),
        ("distribution: inv_log_uniform, min: 0, max: 2", {"min": 0.135335, "max": 1.0, "log": True}, ""),
        ("distribution: inv_log_uniform_values, min: 1, max: 8", {"min": 1.0, "max": 8.0, "log": True}, ""),
        ("distribution: q_uniform, min: 30, max: 130, q: 32", {"min": 32, "max": 128, "step": 32}, ""),
        ("distribution: q_uniform, min: 0.1, max: 0.3, q: 0.1", {"min": 0.1, "max": 0.3, "step": 0.1}, ""),
        ("distribution: q_uniform, min: 1, max: 3", {"min": 1.0, "max": 3.0, "step": 1.0}, ""),
        (
            "distribution: q_log_uniform_values, min: 1, max: 64, q: 8",
            {"min": 8, "max": 64, "log": True, "step": 8},
            "never 0",
        ),
        ("distribution: log_uniform, min: 0.001, max: 0.1", {"min": 1.001, "max": 1.10517, "log": True}, "exponents"),
        ("distribution: normal, mu: 1, sigma: 0.25", {"min": 0.5, "max": 1.5}, "not from a normal"),
        ("values: [yes, a], probabilities: [0.9, 0.1]", [True, "a"], "as likely"),
        ("values: [['{run_dir}/a']]", [["{run_dir}/a"]], "{run_dir} is filled in"),
        ("values: ['${workdir}', '{epoch}']", ["${workdir}", "{epoch}"], ""),
        ("values: [1], colour: red", [1], "`colour` in `x` has no equivalent"),
        ("distrbution: log_uniform_values, min: 1, max: 4", {"min": 1, "max": 4}, "did you mean `distribution`?"),
    ],
)
def test_a_distribution_keeps_its_values_or_says_what_differs(convert, written, axis, note):
    experiment, notes, _ = convert(f"{START}parameters: {{x: {{{written}}}}}")
    assert repr(experiment["search"]["space"]["x"]) == repr(axis) and note in notes and bool(note) == bool(notes)


def test_a_grid_counts_as_wandb_does(convert):
    axes = "a: {min: 1, max: 2}, b: {distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}"
    experiment, notes, _ = convert(f"{START.replace('random', 'grid')}parameters: {{{axes}}}")
    assert experiment["grid"] == {"a": [1, 2], "b": [0.1, 0.2, 0.3]} and "all 6 runs are made" in notes


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--amp=False", "--opt=sgd", "--lr=0.5"]),
        ("args_no_equals", ["--amp", "False", "--opt", "sgd", "--lr", "0.5"]),
        ("args_no_boolean_flags", ["--opt=sgd", "--lr=0.5"]),
        ("args_no_hyphens", ["amp=False", "opt=sgd", "lr=0.5"]),
        ("args_override_hydra", ["++amp=False", "++opt=sgd", "++lr=0.5"]),
        ("args_json", ['{"amp": false, "opt": "sgd", "lr": 0.5 }']),
        ("args_json_file", ["params.json"]),
    ],
)
def test_each_macro_gives_the_words_that_the_agent_would(convert, macro, words):
    command = f"command: ['${{env}}', python3, '${{program}}', '{{x}}', '${{{macro}}}']"
    _, _, sweep = convert(START.replace("random", "grid") + PARAMS + command)
    (run,), paths = sweep.runs, {"params_file": "params.json"}
    placeholders = Placeholders(run.params, frozenset(), run.experiment.flags, paths)
    assert placeholders.words(run.experiment.program.words) == ["{x}", *words]


@pytest.mark.parametrize("macro", ["args", "args_no_equals", "args_no_hyphens", "args_append_hydra", "args_json"])
def test_nested_and_null_values_are_the_very_words_of_wandbs_own_code(convert, macro):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    params = "parameters: {opt: {parameters: {amp: {value: true}, kind: {values: [sgd]}}}, "
    params += "dims: {value: [a, 2]}, p: {value: null}}"
    command = f"command: [python, '${{program}}', '${{{macro}}}']"
    _, notes, sweep = convert(f"{START.replace('random', 'grid')}{params}\n{command}")
    (run,), given = sweep.runs, {"opt": {"amp": True, "kind": "sgd"}, "dims": ["a", 2], "p": None}
    words = Placeholders(run.params, frozenset(), run.experiment.flags, {}).words(run.experiment.program.words)
    theirs = create_sweep_command_args({"args": {name: {"value": value} for name, value in given.items()}})[macro]
    assert json.loads(words[0]) == given if macro == "args_json" else words == theirs
    assert not notes


@pytest.mark.parametrize(("name", "at"), [("val.acc.max", "best"), ("val.acc.last", "last"), ("val.acc", "best")])
def test_a_summarys_name_becomes_the_metric_that_is_logged(convert, name, at):
    *_, sweep = convert(f"program: train.py\nmethod: grid\nmetric: {{name: {name}, goal: maximize}}\n{PARAMS}")
    assert (sweep.objective.metric, sweep.objective.goal, sweep.objective.at) == ("val.acc", "max", at)


def test_another_launcher_stays_a_command(convert):
    command = "command: ['${env}', A=1, torchrun, --nproc, 2, '${program}', '${envvar:DATA}', '${args}']"
    experiment, notes, _ = convert(START + PARAMS + command)
    assert experiment["command"] == ["torchrun", "--nproc", "2", "train.py", "${{envvar:DATA}}", "{flags}"]
    assert experiment["env"] == {"A": "1"} and "${envvar:DATA} is not filled in" in notes


@pytest.mark.parametrize(("more", "name"), [("", "pkg.train"), ("name: mine", "mine")])
def test_a_module_names_the_experiment_unless_the_file_does(convert, more, name):
    assert convert(f"{START}{PARAMS}command: [python, -m, pkg.train, '${{args}}']\n{more}")[0]["name"] == name


def test_a_wandb_file_that_is_swept_as_it_is_points_to_import(tmp_path):
    (tmp_path / "wandb.yaml").write_text(START + PARAMS)
    with pytest.raises(UsageError, match=r"^\S+:1: this is a W&B sweep file; `isorun import.*$"):
        load(tmp_path / "wandb.yaml")


@pytest.mark.parametrize(
    ("band", "warmup"), [("min_iter: 5", 4), ("max_iter: 27, s: 2", 2), ("max_iter: 32, s: 1, eta: 2", 15)]
)
def test_early_stopping_begins_at_hyperbands_first_band(convert, band, warmup):
    experiment, notes, _ = convert(f"{START}{PARAMS}early_terminate: {{type: hyperband, {band}}}")
    assert experiment["early_stop"] == {"behind": 3, "warmup": warmup} and "hyperband becomes" in notes


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("experiments: []", "not a W&B sweep file"),
        (START.replace("random", "bayesian") + PARAMS, "did you mean `bayes`?"),
        (f"{START}parameters: {{x: 3}}", "`x` must be a mapping"),
        (f"{START}parameters: {{x: {{min: 1}}}}", "`max` must be a number"),
        (f"{START}parameters: {{x: {{distribution: loguniform}}}}", "did you mean `log_uniform`?"),
        (f"{START}parameters: {{x: {{distribution: log_uniform, min: 1, max: 1000}}}}", "are exponents"),
        (START.replace("random", "grid") + "parameters: {x: {min: 0.0, max: 1.0}}", "too many values for a grid"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(convert, text, said):
    with pytest.raises(UsageError, match=r"wandb\.yaml:\d") as raised:
        convert(text)
    assert said in str(raised.value)


SCRIPT = """
import torch, wandb
run = wandb.init(config={"optim": {"lr": 9}, "unswept": 1})
for step in (10, 20):
    wandb.log({"acc": torch.tensor(wandb.config.optim["lr"] * step), "table": wandb.Table(["a"])}, step=step)
run.log({"seen": {"width": wandb.config.width, "beta": wandb.config.optim["beta"], "unswept": wandb.config.unswept}})
"""


def test_a_script_gets_its_params_from_wandb_config_and_reports_through_wandb_log(lab):
    lab.script(SCRIPT, "train.py")
    nested = "optim: {parameters: {lr: {values: [0.5, 0.25]}, beta: {value: 0.75}}}"
    lab.script(f"{START}parameters: {{{nested}, width: {{value: 3}}}}", "wandb.yaml")
    imported = lab.isorun("import", "wandb.yaml")
    assert "# Differs" not in imported.stdout and not imported.stderr
    lab.file.write_text(imported.stdout)
    records = sorted(lab.sweep_offline(), key=lambda record: record["objective"])
    seen = {"step": 20, "seen.width": 3, "seen.beta": 0.75, "seen.unswept": 1}
    assert [(one["metrics"], one["warnings"]) for one in records] == [(seen | {"acc": acc}, []) for acc in (5, 10)]
    assert len(list(lab.dir.glob("wandb/offline-run-*"))) == 2
