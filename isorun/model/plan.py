"""What a sweep file asks for, once it has been checked."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from isorun.model.axis import Axis
from isorun.model.machines import DeviceId, Host, RayConfig, SlurmConfig
from isorun.model.params import (
    Params,
    canonical,
    hash_of_values,
    label,
    only,
)

FindMode = Literal["fit", "power", "binsearch"]
StartMethod = Literal["auto", "spawn", "forkserver"]

MAX_TIMED_SETTINGS = 10_000  # the most settings that a search tries if it has a `time` and no `runs`


class Requirement(Struct, frozen=True):
    """Bounds on a metric that a run must meet, from `objective.require`."""

    name: str  # a metric, or a field of the record such as `peak_gpu_bytes`
    min: float | None
    max: float | None

    def is_met_by(self, value: float) -> bool:
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)


class Objective(Struct, frozen=True, omit_defaults=True):
    """The metric that ranks the runs, and how its values are reduced to one."""

    metric: str
    goal: Literal["min", "max"]
    at: Literal["best", "last", "mean"] = "best"
    # The fields below were added in format 3.
    window: int = 1
    require: tuple[Requirement, ...] = ()

    @property
    def sign(self) -> int:
        """Returns 1 or -1, such that a lower `sign * value` is better."""
        return -1 if self.goal == "max" else 1


class EarlyStopRules(Struct, frozen=True):
    behind: float | None
    patience: int | None
    min_delta: float
    warmup: int
    seconds: float | None = None


class RaceRules(Struct, frozen=True):
    """The rules of `seeds: {min, max}`, which gives more seeds only to the settings that may still be the best."""

    counts: tuple[int, ...]  # the numbers of seeds at which settings are compared, from `min` to `max`
    margin: float | None


class FlagStyle(Struct, frozen=True):
    """How `{flags}` spells the params."""

    booleans: Literal["lower", "python", "switch", "negated"] = "lower"
    lists: Literal["json", "words", "commas", "repeated"] = "json"
    dashes: bool = False
    separator: Literal["=", " "] = "="
    values: Literal["json", "python"] = "json"


class MemoryAmount(Struct, frozen=True):
    """An amount of a GPU's memory, given either as a size or as a fraction of the GPU."""

    size: int = 0
    fraction: float = 0

    def of(self, total: int) -> int:
        """Returns the amount in bytes, for a GPU with `total` bytes."""
        return self.size + round(self.fraction * total)


class PickledFunction(Struct, frozen=True):
    """A training function that was passed to `isorun.sweep`, pickled so that workers can load it."""

    data: bytes
    data_hash: str
    code_hash: str  # changes only when the function would behave differently


class Program(Struct, frozen=True):
    """What a run executes."""

    kind: Literal["function", "script", "command"]
    target: str = ""  # a .py file relative to the workdir, or a module's name
    function: str = ""
    words: tuple[str, ...] = ()  # the command, or a script's arguments, with their placeholders
    pickled: PickledFunction | None = None

    @property
    def script(self) -> str | None:
        """Returns the script that a command runs, if it names one."""
        return next((word for word in self.words if word.endswith((".py", ".sh")) and word[0] != "-"), None)

    @property
    def takes_flags(self) -> bool:
        """Returns whether the params are passed as flags, through `{flags}` or `{other_flags}`."""
        return "{flags}" in self.words or "{other_flags}" in self.words

    @property
    def module(self) -> str | None:
        """Returns the module that a command runs with `-m`, or None.

        Of several it returns the last, since a launcher comes first: `python -m torch.distributed.run -m train`.
        """
        named = [name for flag, name in itertools.pairwise(self.words) if flag in ("-m", "--module")]
        return named[-1] if named and all(map(str.isidentifier, named[-1].split("."))) else None


class ResumeConfig(Struct, frozen=True):
    """The extra arguments and params that an attempt gets if the run's folder holds a checkpoint."""

    pattern: str  # a glob under the run's folder
    args: tuple[str, ...]
    params: Params

    @property
    def names_checkpoint(self) -> bool:
        """Returns whether `{checkpoint}` is passed to the program. If not, the program chooses a checkpoint itself."""
        return "{checkpoint}" in canonical([self.args, self.params])


class ConfigFile(Struct, frozen=True):
    path: Path
    passed_otherwise: frozenset[str]  # params that reach the program another way, and so need not be in the config


class BatchConfig(Struct, frozen=True):
    """How isorun may change a run's batch."""

    param: str
    accumulate: str | None
    effective: int | None
    replicas: int
    min: int
    max: int
    find: FindMode | None
    steps: int
    margin: float

    def per_replica(self, params: Params) -> int | None:
        """Returns batch size × accumulation steps for one replica, or None without `accumulate`.

        isorun keeps this product constant when it changes the batch size.
        """
        if self.effective:
            return self.effective // self.replicas
        return params[self.param] * params[self.accumulate] if self.accumulate else None

    def allowed(self, params: Params) -> Sequence[int]:
        """Returns the batch sizes that isorun may choose for a run with these params, the smallest first."""
        total = self.per_replica(params)
        return _divisors(total, self.min, self.max) if total else range(self.min, self.max + 1)


@functools.lru_cache(maxsize=1024)
def _divisors(total: int, low: int, high: int) -> list[int]:
    small = [size for size in range(1, min(math.isqrt(total), high) + 1) if total % size == 0]
    return sorted(size for size in {*small, *(total // size for size in small)} if low <= size <= high)


class After(Struct, frozen=True):
    """An experiment's `after`: which earlier experiment it follows, and which runs become its parents."""

    name: str
    top: int | None = None
    inherit: bool = False
    # The stage has its own `seeds`, so it takes one parent per setting, not one per finished run.
    once_per_setting: bool = False
    own_params: frozenset[str] = frozenset()  # params that the stage sets to something other than the parent's value


class Experiment(Struct, frozen=True, eq=False):
    """One item of the sweep file's `experiments`: a program, and all that its runs have in common."""

    name: str
    identity: dict[str, Any]  # what decides a run's result, besides its params
    identity_hash: str
    program: Program
    code: Path | None  # the file that holds the training, if it is known
    # The fingerprint of the project's code when `isorun run` was called. The experiment's runs keep using that version
    # of the code.
    kept_code: str | None
    entry_hash: str | None  # a hash of the file in `code`, or of the pickled function, when the sweep was read
    cwd: str
    env: dict[str, str]
    switches: frozenset[str]
    flags: FlagStyle
    uses_hydra: bool
    sets_wandb_config: bool
    config_file: ConfigFile | None
    resume: ResumeConfig | None
    python: str | None  # the interpreter for its runs. None means the one that isorun runs in
    seeded: bool
    seeds: tuple[int, ...]  # the experiment's own `seeds`. With `seeds: {min, max}`, all `max` of them
    race: RaceRules | None
    seed_param: str
    parents_best: tuple[str, ...]  # the placeholders such as `parent.best.step` that it uses
    swept: tuple[str, ...]  # the names of the params from `cases`, `grid`, `search` and `seeds`
    # Names of the params that are filled in from `{parent.best...}`, and so can differ between seeds.
    from_best: tuple[str, ...]
    gpus: int | None
    devices: tuple[DeviceId, ...] | None
    timeout: float | None
    stall_timeout: float | None
    grace: float
    exit_timeout: float
    host_memory: int | None
    retries: int
    gpu_memory: int | Literal["auto"] | None
    ranks: int | None
    patterns: dict[str, str]
    batch: BatchConfig | None
    memory_by: tuple[str, ...] | None
    early_stop: EarlyStopRules | None
    after: After | None
    searched: tuple[str, ...]  # the params in its search's space
    places: dict[str, str]  # each key's file:line, for errors that are found only later

    @property
    def needs_objective(self) -> bool:
        """Returns whether the runs must log the objective, because a search or early stopping uses it."""
        return bool(self.searched or self.early_stop)


class Run(Struct, frozen=True):
    """One training: an experiment with one set of params, including the seed."""

    id: str
    experiment: Experiment
    params: Params
    probe_only: bool = False  # find its batch size, and do not train
    parent: "Run | None" = None
    # The run's metrics at the step where its objective was best. Set only once a stage takes it as a parent.
    best: Params | None = None

    @classmethod
    def of(cls, experiment: Experiment, params: Params, parent: "Run | None" = None) -> "Run":
        """Returns the run of an experiment with these params, and works out its id."""
        identity = experiment.identity
        # The `{parent.best...}` values are part of the id. If they change, as after an edit of the objective, the child
        # is a new run.
        if parent and experiment.parents_best:
            identity = identity | {"best": [parent.best_value(name) for name in experiment.parents_best]}
        return cls(run_id(identity, params, parent), experiment, params, parent=parent)

    def best_value(self, placeholder: str) -> Any:
        """Returns the value of a placeholder such as `parent.best.step` for a child of this run, or None.

        Each further `parent.` goes up one more generation.
        """
        rest = placeholder.removeprefix("parent.")
        if rest.startswith("parent."):
            return self.parent.best_value(rest) if self.parent else None
        return (self.best or {}).get(rest.removeprefix("best."))

    @property
    def from_best(self) -> tuple[str, ...]:
        """Returns the names of the params that are filled in from `{parent.best...}`, also inherited ones."""
        after = self.experiment.after
        inherited = self.parent.from_best if self.parent and after and after.inherit else ()
        return (*self.experiment.from_best, *(name for name in inherited if name not in self.experiment.swept))

    @property
    def name(self) -> str:
        return self.experiment.name

    @property
    def version(self) -> Any:
        return self.experiment.identity.get("version")

    @property
    def parent_params(self) -> Params:
        """Returns the parent run's params that this run's label shows."""
        return _parent_params(self.experiment, self.parent)

    @property
    def shown_params(self) -> Params:
        """Returns the params that tell this run from the others, which its label shows."""
        return self.parent_params | only(self.params, self.experiment.swept)

    @property
    def label(self) -> str:
        return label(self.experiment.name, self.shown_params)


def _parent_params(experiment: Experiment, parent: Run | None) -> Params:
    """Returns the parent's params that the child's label shows, which tell one parent from another.

    A param that the child sets itself is renamed, such as `lr` to `parent.lr`.
    """
    if not (parent and (after := experiment.after)):
        return {}
    shown = {name: value for name, value in parent.shown_params.items() if name != "seed" or not after.once_per_setting}
    return {f"parent.{name}" if name in after.own_params else name: value for name, value in shown.items()}


class Search(Struct, frozen=True, eq=False):
    """One hyperparameter search. An experiment has one search for each combination of its `grid` and `cases`."""

    experiment: Experiment
    fixed: Params
    seeds: tuple[int, ...]
    axes: tuple[Axis, ...]  # each param comes after those that its `when` names
    excludes: tuple[Params, ...]
    runs: int  # how many settings to try
    seconds: float | None  # how long to search
    method: Literal["bayes", "random"]
    seed: int
    first: tuple[Params, ...]
    target: float | None
    patience: int | None
    listed_after: int  # how many of the sweep file's fixed runs are listed before this search's runs
    parent: Run | None = None

    @property
    def key(self) -> tuple[Experiment, str, str | None]:
        """Returns a key that identifies this search, even after a stage has rebuilt the `Search` object."""
        return self.experiment, canonical(self.fixed), self.parent.id if self.parent else None

    @property
    def label(self) -> str:
        """Returns the search's name for the user: the experiment's, with the params that tell its searches apart."""
        experiment = self.experiment
        in_grid = only(self.fixed, (name for name in experiment.swept if name not in experiment.searched))
        return label(experiment.name, _parent_params(experiment, self.parent) | in_grid)


class Stage(Struct, frozen=True, eq=False):
    """An experiment with `after`, whose runs follow the finished runs of the experiments in `follows`.

    For each such parent run, the stage runs the sets of params in `points`, or the `searches`.
    """

    experiment: Experiment
    follows: frozenset[Experiment]
    points: tuple[Params, ...]
    searches: tuple[Search, ...]
    excludes: tuple[Params, ...]

    @property
    def after(self) -> After:
        assert self.experiment.after
        return self.experiment.after


class Sweep(Struct, frozen=True):
    """A whole sweep file, checked: its top-level options, and its runs, searches and stages."""

    file: Path | None  # the file that holds the sweep, which may be a Python script
    workdir: Path
    output: Path
    objective: Objective | None
    env: dict[str, str]
    devices: tuple[DeviceId, ...] | None
    parallel: int | None
    busy_above: MemoryAmount
    release_timeout: float
    start: StartMethod
    preload: tuple[str, ...] | None  # the modules to import ahead of each run. None for auto
    per_gpu: int
    notify: tuple[str, ...] | None
    slurm: SlurmConfig | None
    ray: RayConfig | None
    hosts: tuple[Host, ...]
    ship: tuple[str, ...]
    node_timeout: float
    snapshot: bool
    ignore_changes: tuple[str, ...]
    runs: list[Run]
    searches: list[Search]
    stages: list[Stage]  # each stage comes after those that it follows
    places: dict[str, str]


def run_id(identity: dict[str, Any], params: Params, parent: Run | None = None) -> str:
    identity = identity | {"parent": parent.id} if parent else identity
    return hash_of_values(identity, params)


def experiments_in(*groups: Iterable[Run | Search | Stage]) -> list[Experiment]:
    return list(dict.fromkeys(item.experiment for group in groups for item in group))
