"""Reads one experiment from a sweep file, and picks the keys that go into its runs' ids."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec import structs

from isorun.config import values
from isorun.config.batch import read_batch, read_memory_by
from isorun.config.code import CodeChecker, entry_hash, imports_hydra, locate
from isorun.config.config_file import read_config_file
from isorun.config.interpreter import read_python
from isorun.config.placeholders import escape
from isorun.config.problems import suggest
from isorun.config.program import check_placeholders, default_name, read_program, read_resume
from isorun.config.schema import FlagKeys
from isorun.config.search import read_early_stop
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.stages import parents_best_in
from isorun.model.params import texts_in
from isorun.model.patterns import by_name, with_fallback
from isorun.model.plan import After, Experiment, FlagStyle, Program, run_id
from isorun.model.units import parse_duration


def read_experiment(
    section: Section,
    space: Space,
    after: After | None,
    workdir: Path,
    checker: CodeChecker | None,
    objective: str | None,
) -> Experiment | None:
    """Reads and checks one experiment. `objective` is the name of the objective's metric."""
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
        "patterns": with_fallback(_read_patterns(section), objective),
        "batch": read_batch(section, space),
        "memory_by": read_memory_by(section, space),
    }
    if space.seed_param != "seed" and space.seed_param in space.swept and not space.is_seeded:
        section.complain("seed_param", f"`{space.seed_param}` is the seed, so list its values as `seeds` instead")
    if program is None:
        return None
    on_disk = _with_path_expanded(section, program)
    python = read_python(section, workdir)
    experiment = Experiment(
        identity={},
        identity_hash="",
        name=(section["name"].text if "name" in section else "") or default_name(program),
        program=on_disk,
        code=(code := locate(on_disk, workdir, python)),
        kept_code=_read_kept_code(section),
        entry_hash=entry_hash(on_disk, code),
        uses_hydra="{overrides}" in program.words or imports_hydra(code),
        cwd=cwd,
        env=env,
        seeded=space.is_seeded,
        seeds=space.seeds.values,
        race=space.seeds.race,
        seed_param=space.seed_param,
        parents_best=parents_best_in(section) if after else (),
        after=after,
        sets_wandb_config=section.get("wandb_config"),
        config_file=None,
        resume=read_resume(section, program),
        python=python,
        searched=tuple(space.searched),
        swept=space.swept,
        from_best=_params_from_best(space) if after else (),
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
    # Skip the check of the project's files if the experiment has a `code` key. Its runs use the copy that `isorun run`
    # saved and checked, and the current files might differ or be gone.
    if checker and not experiment.kept_code:
        checker.check(section, experiment, space)
    return experiment


def _with_path_expanded(section: Section, program: Program) -> Program:
    """Returns the program with `~` expanded in its path. An `entry` also has `${VAR}` expanded."""
    if program.kind == "command":
        return structs.replace(program, words=(os.path.expanduser(program.words[0]), *program.words[1:]))
    target = section.parsed("entry", lambda _: values.expand_path(program.target))
    return structs.replace(program, target=target or program.target)


def _read_patterns(section: Section) -> dict[str, str]:
    """Returns {metric name: regular expression} for the `metrics` key, and reports invalid patterns.

    A metric that is only listed by name gets a pattern made from that name.
    """
    nodes = section["metrics"].value if "metrics" in section else {}
    if isinstance(nodes, list):
        return {node.text: by_name(node.text) for node in nodes}
    for name, node in nodes.items():
        try:
            if (groups := re.compile(node.text).groups) != 1:
                hint = "put ( ) around the value, as in 'loss (\\S+)', and write (?: ) for any other group"
                section.problems.add(node.line, f"the pattern for `{name}` needs one group, not {groups}; {hint}")
        except (re.error, OverflowError, RecursionError) as error:
            section.problems.add(node.line, f"the pattern for `{name}` is not a regular expression: {error}")
    return {name: node.text for name, node in nodes.items()}


def _params_from_best(space: Space) -> tuple[str, ...]:
    """Returns the names of the fixed params whose values hold a `{parent.best...}` placeholder."""
    fixed = (name for name in space.own_names if name not in space.swept)
    return tuple(name for name in fixed if any("parent.best." in text for text in texts_in(list(space.values(name)))))


def _read_kept_code(section: Section) -> str | None:
    """Returns the fingerprint under the `code` key, which names the code that `isorun run` has saved."""
    if "code" not in section:
        return None
    if not re.fullmatch(r"[0-9a-f]{16}", section["code"].text):
        section.refuse("code", section["code"], "; delete the line to run today's code")
    return section["code"].text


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
    """Returns the experiment's keys that decide a run's result, besides its params.

    They are hashed into the run's id. `program` has its paths as the file wrote them, with `~` and `$HOME` unexpanded,
    so that ids are the same for every user. Ids must not change between releases, so a new key may be added only if it
    is left out of the result whenever the sweep file does not set it.
    """
    facts = {
        "name": experiment.name,
        "target": program.target,
        "function": program.function,
        "words": program.words,
        "switches": sorted(experiment.switches),
        "env": experiment.env,
        "version": section["version"].plain() if "version" in section else None,
        "code": experiment.kept_code,
        "time": experiment.early_stop.seconds if experiment.early_stop else None,
        "gpus": experiment.gpus,
        "ranks": experiment.ranks,
        "effective": experiment.batch.effective if experiment.batch else None,
        "flags": section.get("flags"),
        "python": section.get("python"),
        "config_file": section.get("config_file"),
        "seed_param": (experiment.seed_param or False) if "seed_param" in section else None,
        "wandb_config": experiment.sets_wandb_config or None,
    }
    return {key: value for key, value in facts.items() if value or value == 0}
