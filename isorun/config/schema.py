"""Every key of a sweep file: its shape, its default and its meaning. The JSON Schema is made from this."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from isorun.model.machines import REPLACEMENTS
from isorun.model.plan import FindMode, StartMethod

Text = str | int | float | bool  # any scalar is accepted and used as it was typed, so `1.10` stays "1.10"
Duration = str | float
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Batchsize = Annotated[int, Meta(ge=1, le=2**31)]
Devices = Annotated[list[Count | str], Meta(min_length=1)] | Count | str
SeedCount = Annotated[int, Meta(ge=1, le=1000)]
Words = str | list[Text]
Variables = dict[str, Text]

_A_DURATION = "a duration, such as 90, 90s, 1h30m or 1:30:00"
_POSITIVE = "a whole number, 1 or more"
_A_SEED_COUNT = "a count from 1 to 1000"
_A_BATCH = "a whole number of samples, 1 or more"
_A_SIZE = "a size with its unit, such as 8GiB"
_A_DEVICE_LIST = "a list of nvidia-smi indices or UUIDs, such as [0, 1]"
_WORDS = "a string, or a list of words (quote those that hold a placeholder)"
_VARIABLES = "a mapping of names to text (quote values that start with a placeholder)"
_CASES = "a list of mappings, such as [{model: b7, lr: 1e-3}]"


def key(shape: str, meaning: str) -> Meta:
    """Describes a key of the sweep file. `shape` completes the sentence "this key must be ..."."""
    return Meta(description=meaning, extra={"shape": shape})


class BoundKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """The values that meet a requirement."""

    min: Annotated[float | str | None, key("a number", "The lowest that will do.")] = None
    max: Annotated[float | str | None, key("a number, or for a field a size or a duration", "The highest.")] = None


class ObjectiveKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """What ranks the runs."""

    metric: Annotated[str, key("the name of a metric", "The metric that ranks the runs.")]
    goal: Annotated[Literal["min", "max"], key("min or max", "Whether lower or higher is better.")]
    at: Annotated[Literal["best", "last", "mean"], key("best, last or mean", "Which of a run's values counts.")] = (
        "best"
    )
    window: Annotated[Positive | None, key(_POSITIVE, "Each report counts as the mean of the last so many.")] = 1
    require: Annotated[
        dict[str, BoundKeys] | None,
        key("a mapping, such as {latency: {max: 10}}", "Runs that miss one of these rank below those that meet all."),
    ] = None


class RaceKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Gives more seeds only to the settings that may still be the best."""

    min: Annotated[SeedCount, key(_A_SEED_COUNT, "The seeds that every setting gets.")] = 3
    max: Annotated[SeedCount, key(_A_SEED_COUNT, "The most that any setting gets.")]
    margin: Annotated[
        Annotated[float, Meta(gt=0)] | None, key("a number above 0", "A difference that is too small to matter.")
    ] = None


class BatchKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Lets isorun use a smaller batch after an OOM, or find the largest that fits."""

    param: Annotated[str, key("the name of a param", "The param that holds one process's batch size.")] = ""
    accumulate: Annotated[
        str | None,
        key("the name of a param", "The param that holds the accumulation steps. It keeps the effective batch."),
    ] = None
    effective: Annotated[Batchsize | None, key(_A_BATCH, "Batch × accumulation × replicas.")] = None
    replicas: Annotated[
        Positive | None, key(_POSITIVE, "How many processes each take a batch. Default: ranks, or 1.")
    ] = None
    min: Annotated[Batchsize | None, key(_A_BATCH, "The smallest batch to use.")] = 1
    max: Annotated[Batchsize | None, key(_A_BATCH, "The largest batch to probe or to fall back to.")] = 8192
    find: Annotated[FindMode | None, key("fit, power or binsearch", "Find the largest batch before running.")] = None
    steps: Annotated[Positive | None, key(_POSITIVE, "Optimizer steps or isorun.log calls that end a probe.")] = 3
    margin: Annotated[
        Annotated[float, Meta(ge=0, lt=1)] | None,
        key("a fraction, such as 0.05", "How far below the limit `fit` aims."),
    ] = 0.05


class FlagKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """How {flags} spells the params."""

    booleans: Annotated[
        Literal["lower", "python", "switch", "negated"] | None,
        key("lower, python, switch or negated", "--x=true, --x=True, a bare --x or nothing, or --x and --no-x."),
    ] = "lower"
    lists: Annotated[
        Literal["json", "words", "commas", "repeated"] | None,
        key("json, words, commas or repeated", "--x=[1,2], --x 1 2, --x=1,2, or --x=1 --x=2."),
    ] = "json"
    values: Annotated[
        Literal["json", "python"] | None,
        key("json or python", "python passes null, lists and whole mappings as Python prints them, as W&B does."),
    ] = "json"
    dashes: Annotated[bool | None, key("true or false", "--batch-size for the param batch_size.")] = False
    separator: Annotated[Literal["=", " "] | None, key('"=" or " "', "Between a flag and its value.")] = "="


class ResumeKeys(Struct, kw_only=True, forbid_unknown_fields=True, rename={"pattern": "from"}):
    """Tells a later attempt to continue from a checkpoint in the run's folder."""

    pattern: Annotated[
        str | None, key('a glob, such as ckpt.pt or "checkpoint-*"', "Finds checkpoints under the run's folder.")
    ] = None
    args: Annotated[Words | None, key(_WORDS, "Appended if there is one. {checkpoint} is the newest.")] = None
    params: Annotated[
        dict[str, Any] | None, key("a mapping of names to values", "Set if there is one, as for a `config_file`.")
    ] = None


class AxisKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """The values that a search may give one param."""

    min: Annotated[float | None, key("a number", "The lowest value. Two whole bounds give whole numbers.")] = None
    max: Annotated[float | None, key("a number", "The highest value.")] = None
    log: Annotated[bool | None, key("true or false", "Give each order of magnitude the same weight.")] = False
    step: Annotated[
        Annotated[float, Meta(gt=0)] | None, key("a number above 0", "Only `min` plus multiples of this.")
    ] = None
    values: Annotated[
        Annotated[list[Any], Meta(min_length=1)] | None, key("a list of choices", "In place of a range.")
    ] = None
    when: Annotated[
        dict[str, Any] | None,
        key("a mapping, such as {optimizer: sgd}", "Leave the param out unless these have this value, or one of them."),
    ] = None


class SearchKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Proposes settings, and learns from their results."""

    space: Annotated[
        dict[str, list[Any] | AxisKeys | None] | None,
        key("a mapping, such as {lr: {min: 1e-5, max: 1e-1, log: true}}", "Each param's choices or range."),
    ] = None
    runs: Annotated[Positive | None, key(_POSITIVE, "How many settings to try. Raise it to continue.")] = None
    time: Annotated[Duration | None, key(_A_DURATION, "Propose no more once it has had runs going for this long.")] = (
        None
    )
    method: Annotated[Literal["bayes", "random"] | None, key("bayes or random", "How settings are chosen.")] = "bayes"
    seed: Annotated[Count | None, key("a whole number, 0 or more", "Of the search, and not of its runs.")] = 0
    first: Annotated[list[dict[str, Any]] | None, key(_CASES, "Settings to try before any other.")] = None
    target: Annotated[float | None, key("a number", "Propose no more once a run's objective reaches this.")] = None
    patience: Annotated[
        Positive | None, key(_POSITIVE, "Propose no more after this many settings in a row without a new best.")
    ] = None


class EarlyStopKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Stops runs that are not worth finishing. A report is one logged value of the objective."""

    behind: Annotated[
        Annotated[float, Meta(ge=1)] | None,
        key("a number, 1 or more", "Stop a run that is worse after t reports than the leader after t / behind."),
    ] = None
    patience: Annotated[Positive | None, key(_POSITIVE, "Stop after this many reports without an improvement.")] = None
    min_delta: Annotated[
        Annotated[float, Meta(ge=0)] | None, key("a number, 0 or more", "An improvement must be larger than this.")
    ] = 0
    warmup: Annotated[Count | None, key("a whole number, 0 or more", "Reports before any rule applies.")] = 1
    time: Annotated[Duration | None, key(_A_DURATION, "Stop a run as ok after this long, over all attempts.")] = None


class AfterKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Makes this experiment's runs once for each finished run of another."""

    name: Annotated[Text, key("the name of an experiment", "The experiment to follow.")]
    top: Annotated[Positive | None, key(_POSITIVE, "Wait for all of it, and take only its N best settings.")] = None
    inherit: Annotated[bool | None, key("true or false", "Start from the parent's params and keys.")] = False


class SlurmKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Runs the sweep from a login node, in Slurm jobs of one node each."""

    nodes: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None, key("a whole number from 1 to 256", "Most nodes to hold at once.")
    ] = 1
    gpus_per_node: Annotated[
        Count | None, key("a whole number, 0 or more", "GPUs in each job. Default: what the widest run needs.")
    ] = None
    partition: Annotated[Text | None, key("a partition's name", "Default: the cluster's own.")] = None
    time: Annotated[
        str | None, key("a duration with its unit, such as 90m or 8h", "Each job's limit. Default: the partition's.")
    ] = None
    options: Annotated[
        list[Text] | None,
        key("a list of srun's options, such as [--account=lab, --cpus-per-gpu=8]", "Passed to srun as they are."),
    ] = None
    replacements: Annotated[
        Count | None, key("a whole number, 0 or more", "How often each node may be replaced while no run ends.")
    ] = REPLACEMENTS
    gres: Annotated[
        bool | None,
        key(
            "true or false", "false where the cluster does not schedule GPUs: ask for none, and use all of each node's."
        ),
    ] = True


class RayKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """Uses the GPUs of a Ray cluster that is running."""

    address: Annotated[str | None, key("an address, such as head:6379", "Default: RAY_ADDRESS, or else auto.")] = None
    gpus: Annotated[Positive | None, key(_POSITIVE, "The most to hold. Default: all that are free.")] = None
    gpus_per_node: Annotated[
        Count | None, key("a whole number, 0 or more", "GPUs in each request. Default: what the widest run needs.")
    ] = None


class HostKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """A machine that ssh reaches with no prompt."""

    name: Annotated[Text, key("a name as ssh takes it, or local", "As in `ssh NAME`.")]
    python: Annotated[
        str | None, key("an interpreter, or an environment's folder", "There. Default: the sweep's path, or python3.")
    ] = None
    devices: Annotated[Devices | None, key(_A_DEVICE_LIST, "Its GPUs to use. Default: all.")] = None


class ExperimentKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """One program, and the params to run it with."""

    name: Annotated[Text | None, key("text", "Default: from the entry or command.")] = None
    entry: Annotated[
        str | None,
        key("file.py, file.py:function or package.module:function", "The Python function or script to run."),
    ] = None
    command: Annotated[Words | None, key(_WORDS, "Any program. No shell runs.")] = None
    args: Annotated[
        Words | None, key(_WORDS, "The arguments of a script entry. Default: {flags}, or {config_file}.")
    ] = None
    cwd: Annotated[str | None, key('a path, or "{run_dir}" in quotes', "Where a run starts. Default: workdir.")] = None
    version: Annotated[Any, key("any value", "Change it to make these new runs after a change of code or data.")] = None
    code: Annotated[
        Text | None,
        key("as `isorun run` wrote it", "The code as it was at that call. Without it, runs get today's."),
    ] = None
    switches: Annotated[
        list[str] | None,
        key("a list of param names", "Params passed as a bare --name when true, and left out when false."),
    ] = None
    flags: Annotated[FlagKeys | None, key("a mapping, such as {booleans: python}", "How {flags} is spelled.")] = None
    config_file: Annotated[
        str | None, key("the path of a YAML or JSON file", "{config_file} is a copy of it, with the params set.")
    ] = None
    python: Annotated[
        str | None,
        key("an interpreter, or an environment's folder", "Runs this experiment. It need not have isorun."),
    ] = None
    resume: Annotated[
        ResumeKeys | None,
        key('a mapping, such as {from: "*.ckpt", args: "--resume {checkpoint}"}', "How a later attempt continues."),
    ] = None
    wandb_config: Annotated[
        bool | None, key("true or false", "Also pass the params in `wandb.config`, as W&B's agent does.")
    ] = False
    params: Annotated[dict[str, Any] | None, key("a mapping of names to values", "Fixed values.")] = None
    grid: Annotated[
        dict[str, Any] | None,
        key("a mapping of names to lists, such as {lr: [1e-3, 1e-4]}", "Every combination of these lists runs."),
        Meta(extra_json_schema={"additionalProperties": {"type": ["array", "null"], "minItems": 1}}),
    ] = None
    cases: Annotated[
        Annotated[list[dict[str, Any]], Meta(min_length=1)] | None,
        key(_CASES, "Sets of params that belong together, each crossed with the grid."),
    ] = None
    exclude: Annotated[list[dict[str, Any]] | None, key(_CASES, "Partial matches to drop, applied last.")] = None
    seeds: Annotated[
        Annotated[list[Annotated[int, Meta(ge=0, lt=2**32)]], Meta(min_length=1)] | SeedCount | RaceKeys | None,
        key(
            "a count up to 1000, a list of whole numbers from 0 to 4294967295, or a race such as {min: 3, max: 30}",
            "Repeats each run with the param `seed`, and seeds random, NumPy and torch.",
        ),
    ] = None
    seed_param: Annotated[
        Annotated[str, Meta(min_length=1)] | bool | None,
        key("a name, such as system.seed, or false", "What the program calls its seed. false only seeds it."),
    ] = "seed"
    search: Annotated[
        SearchKeys | None,
        key("a mapping, such as {runs: 50, space: {lr: {min: 1e-5, max: 1e-1, log: true}}}", "Searches for params."),
    ] = None
    early_stop: Annotated[
        EarlyStopKeys | bool | None,
        key("true, or a mapping such as {patience: 5}", "Stops runs early. true means {behind: 3, warmup: 1}."),
    ] = None
    after: Annotated[
        AfterKeys | Text | None,
        key("an experiment's name, or a mapping such as {name: tune, top: 3}", "Runs after that experiment's runs."),
    ] = None
    env: Annotated[Variables | None, key(_VARIABLES, "Variables set before the interpreter starts.")] = None
    gpus: Annotated[
        Count | None,
        key("how many GPUs a run takes (`devices` says which)", "Default: 1 where the machine has any, else 0."),
    ] = None
    devices: Annotated[Devices | None, key(_A_DEVICE_LIST, "The GPUs whose queues this experiment may join.")] = None
    timeout: Annotated[Duration | None, key(_A_DURATION, "Limit for one attempt, from when its code starts.")] = None
    stall_timeout: Annotated[
        Duration | None, key(_A_DURATION, "Ends an attempt that prints and logs nothing for this long, as a timeout.")
    ] = None
    grace: Annotated[Duration | None, key(_A_DURATION, "Time from SIGTERM to SIGKILL.")] = "10s"
    exit_timeout: Annotated[
        Duration | None,
        key(_A_DURATION, "How long a run that has returned may wait for its own threads, or for idle ranks."),
    ] = "5m"
    host_memory: Annotated[str | None, key(_A_SIZE, "Cap on the memory of a run's whole process tree.")] = None
    retries: Annotated[Count | None, key("a whole number, 0 or more", "Extra tries after failed or timeout.")] = 0
    gpu_memory: Annotated[
        str | None,
        key("a size with its unit, or auto", "Books this much, context included, and lets the run share a GPU."),
    ] = None
    ranks: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        key("a whole number from 1 to 256", "Starts this many processes, with the variables that torchrun sets."),
    ] = None
    metrics: Annotated[
        list[Annotated[str, Meta(min_length=1)]] | dict[str, str] | None,
        key(
            "a list of names, or a mapping of names to regular expressions",
            "Reads metrics from the output: by their names, or by patterns with one group each.",
        ),
    ] = None
    batch: Annotated[
        BatchKeys | None,
        key("a mapping, such as {param: batch_size, accumulate: grad_accum}", "How isorun may change the batch."),
    ] = None
    memory_by: Annotated[
        list[str] | None,
        key(
            "a list of param names", "The params that decide memory use. Default: all but seed and optimizer settings."
        ),
    ] = None


class SweepKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """A list of experiments, and how to run them."""

    workdir: Annotated[
        str | None, key("a path", "Where runs start and paths resolve. Default: this file's folder.")
    ] = None
    output: Annotated[str | None, key("a path", "The output folder. Default: runs/<file name>.")] = None
    objective: Annotated[
        ObjectiveKeys | None, key("a mapping, such as {metric: val_loss, goal: min}", "What ranks the runs.")
    ] = None
    env: Annotated[Variables | None, key(_VARIABLES, "Variables for every run that are no part of its id.")] = None
    devices: Annotated[Devices | None, key(_A_DEVICE_LIST, "GPUs to use. Default: all that are inherited.")] = None
    parallel: Annotated[
        Positive | None,
        key(_POSITIVE, "Most runs at once. Default: what the GPUs take, or 1 with no GPU."),
    ] = None
    busy_above: Annotated[
        str | None,
        key("a percentage or a size, such as 20% or 2GiB", "A GPU is left alone while others hold more than this."),
    ] = "20%"
    release_timeout: Annotated[Duration | None, key(_A_DURATION, "How long memory may take to come back.")] = "60s"
    start: Annotated[
        StartMethod | None,
        key("auto, spawn or forkserver", "How a run's process is made. auto takes the quickest way that is safe."),
    ] = "auto"
    preload: Annotated[
        Literal["auto"] | list[Annotated[str, Meta(pattern=r"^\w+(\.\w+)*$")]] | None,
        key("auto, or a list of modules such as [torch, torchvision]", "Modules to import ahead of time."),
    ] = "auto"
    snapshot: Annotated[
        bool | None,
        key("true or false", "Runs get the code as it was when the sweep started, so it can be edited."),
    ] = False
    ignore_changes: Annotated[
        list[Annotated[str, Meta(min_length=1)]] | None,
        key("a list of packages and files, such as [tqdm, utils/logging.py]", "Changes of these are harmless."),
    ] = None
    per_gpu: Annotated[Positive | None, key(_POSITIVE, "Most runs that share one GPU.")] = 4
    notify: Annotated[
        Words | None, key(_WORDS, "Run once when a sweep that did work ends, with the results JSON on its stdin.")
    ] = None
    slurm: Annotated[
        SlurmKeys | None,
        key("a mapping, such as {nodes: 4, gpus_per_node: 8, time: 8h}", "Runs the sweep in Slurm jobs."),
    ] = None
    ray: Annotated[RayKeys | None, key("a mapping, such as {} or {gpus: 16}", "Runs the sweep on a Ray cluster.")] = (
        None
    )
    hosts: Annotated[
        list[str | HostKeys] | None,
        key("a list, such as [local, gpu1, {name: gpu2, python: ~/env}]", "Runs the sweep on these, through ssh."),
    ] = None
    ship: Annotated[
        list[Annotated[str, Meta(min_length=1)]] | None,
        key("a list of paths, such as [data/small]", "Nodes get these too, although git ignores them."),
    ] = None
    node_timeout: Annotated[
        Duration | None, key(_A_DURATION, "How long a cluster's node and the sweep may go without word of each other.")
    ] = "2m"
    defaults: Annotated[
        ExperimentKeys | None,
        key("a mapping of experiment keys", "Keys for every experiment. Mappings merge; the rest is replaced."),
    ] = None
    experiments: Annotated[
        list[ExperimentKeys], key("a list, with `- ` before each experiment", "The experiments to run.")
    ]


def json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(SweepKeys | list[ExperimentKeys])
    for section in schema["$defs"].values():
        section["patternProperties"] = {"^x-": {}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "isorun sweep file", **schema}
