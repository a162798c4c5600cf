"""From the `experiments` of a sweep file to its runs and searches."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from isorun.config import values
from isorun.config.batch import check_sizes, read_batch, read_memory_by
from isorun.config.code import CodeChecker, entry_hash, locate
from isorun.config.config_file import read_config_file
from isorun.config.interpreter import read_python
from isorun.config.params import nested
from isorun.config.placeholders import escape
from isorun.config.problems import brief, suggest
from isorun.config.program import check_placeholders, default_name, read_program, read_resume
from isorun.config.schema import ExperimentKeys, FlagKeys
from isorun.config.search import check_searches_differ, read_early_stop, read_searches
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.tree import YamlNode, merge
from isorun.model.plan import Experiment, FlagStyle, Params, Program, Run, Search, run_id
from isorun.model.units import parse_duration

MAX_RUNS = 200_000
MAX_PARAMS_WEIGHT = 500_000_000


def read_experiments(sweep: Section, workdir: Path, checker: CodeChecker | None) -> tuple[list[Run], list[Search]]:
    runs: dict[str, Run] = {}
    searches: list[Search] = []
    search_lines: dict[Experiment, int] = {}
    objective = sweep["objective"].value if "objective" in sweep else None
    ranks_by_mean = isinstance(objective, dict) and "at" in objective and objective["at"].value == "mean"
    for section, space in list(_within_limits(_sections(sweep))):
        experiment = _read_experiment(section, space, workdir, checker)
        for key in ("search", "early_stop"):
            if key in section and section[key].value is not False and "objective" not in sweep:
                example = "objective: {metric: val_loss, goal: min}"
                section.complain(key, f"`{key}` needs an `objective` at the top of the file, such as `{example}`")
        if experiment and experiment.early_stop and experiment.early_stop.patience and ranks_by_mean:
            why = "a run that it stops would be ranked by the mean of only some of its folds"
            section.complain("early_stop", f"`patience` does not go with `at: mean`, since {why}; remove one")
        if experiment and space.search:
            found = list(read_searches(space, experiment, len(runs)))
            searches, search_lines[experiment], kept = searches + found, section.line, len(found)
            for search in found if space.has_dotted_names else ():
                _check_nesting(section, search.fixed | {name: space.values(name)[0] for name in space.searched})
        else:
            kept = _add_runs(section, space, experiment, runs)
        if not kept:
            section.complain("exclude", "`exclude` drops every run of this experiment; narrow it")
    check_searches_differ(searches, sweep.problems, search_lines)
    return list(runs.values()), searches


def _add_runs(section: Section, space: Space, experiment: Experiment | None, runs: dict[str, Run]) -> int:
    """Returns how many `exclude` has left."""
    kept = 0
    for params in space.combinations():
        kept += 1
        if experiment:
            if experiment.batch:
                check_sizes(section, experiment.batch, params)
            if space.has_dotted_names:
                _check_nesting(section, params)
            run = Run.of(experiment, params)
            if runs.setdefault(run.id, run) is not run:
                hint = "remove the repeat, or tell them apart with `name` or `seeds`"
                section.problems.add(section.line, f"the run `{brief(run.label)}` is listed twice; {hint}")
    return kept


def _check_nesting(section: Section, params: Params) -> None:
    try:
        nested(params)
    except ValueError as error:
        section.complain("params", f"{error}; correct the name, or make that a mapping")


def _sections(sweep: Section) -> Iterator[Section]:
    problems = sweep.problems
    defaults = sweep["defaults"] if sweep.section("defaults", ExperimentKeys) else YamlNode({}, 0)
    if "experiments" not in sweep:
        return
    listed = sweep["experiments"]
    if not isinstance(listed.value, list) or not listed.value:
        sweep.refuse("experiments", listed)
        return
    for node in listed.value:
        if not isinstance(node.value, dict):
            problems.add(node.line, f"an experiment is a mapping, such as `entry: train.py:fit`, not {node.describe()}")
            continue
        merged = merge(_defaults_for(node, defaults), node, problems)
        if all(merged.value.get(key, YamlNode(None, 0)).value is None for key in ("entry", "command")):
            problems.add(node.line, "this experiment needs an `entry` (such as train.py:fit) or a `command`")
        yield Section(merged, ExperimentKeys, problems)


def _defaults_for(experiment: YamlNode, defaults: YamlNode) -> YamlNode:
    """The defaults, less those that this experiment's own choices replace."""
    own, kept = experiment.value, dict(defaults.value)
    if "command" in own:
        kept.pop("entry", None)
    if "entry" in own:
        kept.pop("command", None)
    if "command" in own or ("entry" in own and not own["entry"].text.endswith(".py")):
        kept.pop("args", None)
    if "entry" in own and not own["entry"].text.endswith(".py"):
        kept.pop("config_file", None)
        if _item(kept.get("resume"), "args"):
            del kept["resume"]
    fixed, searched = _names_in(own.get("params")), _names_in(_item(own.get("search"), "space"))
    if "grid" in kept:
        kept["grid"] = _without(kept["grid"], fixed | searched)
    if space := _item(kept.get("search"), "space"):
        narrowed = _without(space, fixed | _names_in(own.get("grid")))
        kept["search"] = structs.replace(kept["search"], value=kept["search"].value | {"space": narrowed})
    if "seed" in fixed:
        kept.pop("seeds", None)
    return YamlNode(kept, defaults.line)


def _item(node: YamlNode | None, name: str) -> YamlNode | None:
    return node.value.get(name) if node and isinstance(node.value, dict) else None


def _names_in(node: YamlNode | None) -> set[str]:
    return set(node.value) if node and isinstance(node.value, dict) else set()


def _without(node: YamlNode, names: set[str]) -> YamlNode:
    if not isinstance(node.value, dict):
        return node
    return structs.replace(node, value={name: child for name, child in node.value.items() if name not in names})


def _within_limits(sections: Iterator[Section]) -> Iterator[tuple[Section, Space]]:
    runs = weight = 0
    for section in sections:
        space = Space(section)
        runs, weight = runs + space.size, weight + space.weight
        line = section["grid"].line if "grid" in section else section.line
        if runs > MAX_RUNS:
            count = f"{runs:,}" if runs < 10**18 else "over 10^18"
            section.problems.stop(
                line, f"this makes {count} runs, past the limit of {MAX_RUNS:,}; shrink the grid or the search"
            )
        if weight > MAX_PARAMS_WEIGHT:
            limit = f"{MAX_PARAMS_WEIGHT // 10**6} MB"
            section.problems.stop(line, f"the params of all runs are past the limit of {limit}; pass data by its path")
        yield section, space


def _read_experiment(section: Section, space: Space, workdir: Path, checker: CodeChecker | None) -> Experiment | None:
    program = read_program(section)
    env = values.read_env(section)
    cwd = section.parsed("cwd", lambda text: values.expand_path(text, quote=escape)) or "."
    settings: dict[str, Any] = {
        "switches": _read_switches(section, space),
        "flags": _read_flag_style(section),
        "early_stop": read_early_stop(section),
        "devices": values.read_devices(section),
        "timeout": section.parsed("timeout", values.time_limit),
        "stall_timeout": section.parsed("stall_timeout", values.time_limit),
        "grace": section.parsed_or_default("grace", parse_duration),
        "exit_timeout": section.parsed_or_default("exit_timeout", parse_duration),
        "host_memory": section.parsed("host_memory", values.memory_limit),
        "gpu_memory": section.parsed("gpu_memory", lambda text: text if text == "auto" else values.memory_limit(text)),
        "ranks": _read_ranks(section),
        "patterns": _read_patterns(section),
        "batch": read_batch(section, space),
        "memory_by": read_memory_by(section, space),
    }
    if program is None:
        return None
    on_disk, python = _with_path_expanded(section, program), read_python(section, workdir)
    experiment = Experiment(
        identity={},
        identity_hash="",
        name=(section["name"].text if "name" in section else "") or default_name(program),
        program=on_disk,
        code=(code := locate(on_disk, workdir, python)),
        entry_hash=entry_hash(on_disk, code),
        cwd=cwd,
        env=env,
        seeded="seeds" in section,
        sets_wandb_config=section.get("wandb_config"),
        config_file=None,
        resume=read_resume(section, program),
        python=python,
        searched=tuple(space.searched),
        swept=space.swept,
        gpus=section.get("gpus"),
        retries=section.get("retries"),
        places=section.places(),
        **settings,
    )
    config_file = read_config_file(section, workdir, frozenset(check_placeholders(section, experiment, space)))
    identity = _identity(section, program, experiment)
    experiment = structs.replace(
        experiment, config_file=config_file, identity=identity, identity_hash=run_id(identity, {})
    )
    if checker:
        checker.check(section, experiment, space)
    return experiment


def _with_path_expanded(section: Section, program: Program) -> Program:
    if program.kind == "command":
        return structs.replace(program, words=(os.path.expanduser(program.words[0]), *program.words[1:]))
    target = section.parsed("entry", lambda _: values.expand_path(program.target))
    return structs.replace(program, target=target or program.target)


def _read_patterns(section: Section) -> dict[str, str]:
    nodes = section["metrics"].value if "metrics" in section else {}
    for name, node in nodes.items():
        try:
            if (groups := re.compile(node.text).groups) != 1:
                hint = "put ( ) around the value, as in 'loss (\\S+)', and write (?: ) for any other group"
                section.problems.add(node.line, f"the pattern for `{name}` needs one group, not {groups}; {hint}")
        except (re.error, OverflowError, RecursionError) as error:
            section.problems.add(node.line, f"the pattern for `{name}` is not a regular expression: {error}")
    return {name: node.text for name, node in nodes.items()}


def _read_ranks(section: Section) -> int | None:
    ranks: int | None = section.get("ranks")
    if ranks and 0 < (gpus := section.get("gpus") or 0) < ranks:
        section.complain("ranks", f"{ranks} ranks need a GPU each, but `gpus` is {gpus}; raise it, or leave it out")
    return ranks


def _read_flag_style(section: Section) -> FlagStyle:
    flags = section.section("flags", FlagKeys)
    return FlagStyle(*map(flags.get, FlagStyle.__struct_fields__)) if flags else FlagStyle()


def _read_switches(section: Section, space: Space) -> frozenset[str]:
    switches = section.get("switches") or []
    for name in switches:
        if name not in space.names:
            section.complain("switches", f"`switches` names `{name}`, which is not a param{suggest(name, space.names)}")
        elif not all(value is None or isinstance(value, bool) for value in space.values(name)):
            section.complain("switches", f"`{name}` is a switch, so its values must be true or false")
    return frozenset(switches)


def _identity(section: Section, program: Program, experiment: Experiment) -> dict[str, Any]:
    """What decides a run's result, besides its params. `program` is as written, so that $HOME is no part of it.

    Released ids must never change: a key that is added later joins this only where the file sets it.
    """
    facts = {
        "name": experiment.name,
        "target": program.target,
        "function": program.function,
        "words": program.words,
        "switches": sorted(experiment.switches),
        "env": experiment.env,
        "version": section["version"].plain() if "version" in section else None,
        "gpus": experiment.gpus,
        "ranks": experiment.ranks,
        "effective": experiment.batch.effective if experiment.batch else None,
        "flags": section.get("flags"),
        "python": section.get("python"),
        "config_file": section.get("config_file"),
        "wandb_config": experiment.sets_wandb_config or None,
    }
    return {key: value for key, value in facts.items() if value or value == 0}
