"""An experiment's `entry` or `command`, and whether its params really reach it."""

import os
import re
import shlex
from pathlib import PurePath

from isorun.config import function
from isorun.config.params import mapping_of
from isorun.config.placeholders import ALL_PARAMS, BUILT_IN, MANY_WORDS, UNLESS_A_PARAM, names_in
from isorun.config.problems import brief, listing, suggest
from isorun.config.schema import ResumeKeys
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.stages import parent_placeholders, valid_best_placeholders
from isorun.model.params import Params
from isorun.model.plan import Experiment, Program, ResumeConfig

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+(?:\.\w+)*)")
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"&&|\|\|?|(?<!\S)[0-9&]?>>?|(?<!\S)<|[;&](?!\S)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def read_program(section: Section) -> Program | None:
    if "entry" in section and "command" in section:
        section.complain("command", "an experiment has an `entry` or a `command`, not both")
        return None
    program = _read_command(section) if "command" in section else _read_entry(section)
    if program and "args" in section and program.kind != "script":
        where = "a function gets its params as arguments" if program.function else "put them in `command`"
        section.complain("args", f"`args` is for a script entry; {where}")
    if program and "config_file" in section and program.function:
        section.complain("config_file", "`config_file` is for a script or a command; a function gets the params")
    if program and "python" in section and program.pickled:
        section.complain("python", "a function cannot be sent to another Python; write `entry: file.py:function`")
    return program


def default_name(program: Program) -> str:
    """Returns the name for an experiment with no `name`: that of its function, script or program."""
    return program.function or PurePath(program.target or program.script or program.words[0]).stem.strip("{}")


def _read_entry(section: Section) -> Program | None:
    if "entry" not in section:
        return None
    if (given := section["entry"].function) is not None:
        sent = section.parsed("entry", lambda _: function.pickled(given))
        return Program("function", function=function.name_of(given), pickled=sent) if sent else None
    entry = section["entry"].text.strip()
    if match := _FUNCTION.fullmatch(entry):
        return Program("function", os.path.normpath(match[1]), match[2])
    if entry.endswith(".py"):
        usual = "{config_file}" if "config_file" in section else "{flags}"
        words = split_words(section, "args") if "args" in section else (usual,)
        return None if words is None else Program("script", os.path.normpath(entry), words=words)
    section.refuse("entry", section["entry"], "; use `command` for any other program, and `args` for arguments")
    return None


def _read_command(section: Section) -> Program | None:
    words = split_words(section, "command")
    if words is None:
        return None
    if not words or not words[0]:
        section.complain("command", "`command` is empty; name a program")
    elif _ASSIGNMENT.match(words[0]):
        section.complain("command", f"no shell runs, so `{brief(words[0])}` sets nothing; put it under `env`")
    else:
        return Program("command", words=words)
    return None


def read_resume(experiment: Section, program: Program) -> ResumeConfig | None:
    if not (section := experiment.section("resume", ResumeKeys)):
        return None
    pattern = (section.get("from") or "").removeprefix("{run_dir}/")
    if not pattern or os.path.isabs(pattern) or ".." in pattern.split("/") or "{" in pattern:
        shape = "a glob under the run's folder, such as ckpt.pt, with no placeholder"
        section.complain(
            "from", f"`resume` needs `from`, {shape}; have the program save its checkpoints in {{run_dir}}"
        )
    if "args" in section and program.function:
        section.complain(
            "args", 'a function has no `args`; write `params: {checkpoint: "{checkpoint}"}` under `resume`'
        )
    elif not {"args", "params"} & experiment["resume"].value.keys():
        section.complain(
            "args", '`resume` needs the `args` that make the program resume, as in "--resume {checkpoint}"'
        )
    params = section["params"].data("params", section.problems) if "params" in section else {}
    return ResumeConfig(pattern, split_words(section, "args") or () if "args" in section else (), params)


def split_words(section: Section, key: str) -> tuple[str, ...] | None:
    """Splits a `command` or `args` into words as a shell would, and refuses pipes and other shell syntax."""
    node = section[key]
    if isinstance(node.value, list):
        return tuple(item.text for item in node.children)
    text = node.text.replace("\\\n", " ").strip()
    bare = _QUOTED.sub("_", text)
    hint = "put the steps in a script, or write [sh, -c, '...']"
    if operator := _SHELL_OPERATOR.search(bare):
        section.complain(key, f"no shell runs, so `{operator[0]}` would reach the program as text; {hint}")
    elif key == "command" and re.search(r"\n(?![ \t]*[-{])", bare):
        section.complain(key, f"no shell runs, so these lines would be one command; join them with `>`, or {hint}")
    else:
        try:
            return tuple(shlex.split(text))
        except ValueError as error:
            section.complain(key, f"`{key}` cannot be split into words: {str(error).lower()}")
    return None


def check_placeholders(section: Section, experiment: Experiment, space: Space) -> set[str]:
    """Checks an experiment's placeholders, and that they pass every swept param to the program.

    It covers the command, `args`, `cwd`, `env` and `resume`, and returns the names of the placeholders used outside
    `resume`. `seed` is included if the program gets its seed, whether by a placeholder or because isorun seeds it.
    """
    program = experiment.program
    resume = experiment.resume
    before = section.problems.count
    words_key = "command" if program.kind == "command" else "args"
    templates = {words_key: program.words, "cwd": [experiment.cwd], "env": list(experiment.env.values())}
    copy = ["config_file"] if "config_file" in section else []
    extra = [*copy, *(name for name in parent_placeholders(space) if name not in space.names)]
    extra += valid_best_placeholders(section, space)
    extra += [experiment.seed_param] if experiment.seeded and experiment.seed_param not in space.names else []
    used = {
        name
        for key, texts in templates.items()
        for text in texts
        for name in _check_template(section, key, text, space, extra)
    }
    if resume:
        for text in resume.args:
            _check_template(section, "resume", text, space, [*extra, "checkpoint"])
    if copy and "config_file" not in used and not program.function:
        section.complain(words_key, f"nothing passes the copy of `config_file`; add `{{config_file}}` to `{words_key}`")
    names_its_seed = "seed_param" in section and experiment.seed_param
    if experiment.seeded and (experiment.seed_param in used or (_runs_python(program) and not names_its_seed)):
        used.add("seed")
    passes_all = program.function or used.intersection([*ALL_PARAMS, *copy]) or experiment.sets_wandb_config
    if section.problems.count == before and not passes_all:
        _check_params_reach_program(section, words_key, experiment, space, used)
    return used


def _runs_python(program: Program) -> bool:
    """Returns whether the program looks like Python. If so, isorun can seed random, NumPy and torch in it."""
    return program.kind != "command" or (program.script or "").endswith(".py") or program.words[0] == "{python}"


def _check_params_reach_program(
    section: Section, words_key: str, experiment: Experiment, space: Space, used: set[str]
) -> None:
    """Reports swept, `batch` and `resume` params that no placeholder passes to the program.

    `used` holds the names of the experiment's placeholders, and `words_key` is `command` or `args`.
    """
    batch = experiment.batch
    if experiment.resume and experiment.resume.params:
        section.complain(
            "resume", f"the `params` of `resume` need `{{flags}}` in `{words_key}`; add that, or use `args`"
        )
    mappings: Params = {
        name: {} for name in used & set(space.names) if all(isinstance(value, dict) for value in space.values(name))
    }
    if lost := [name for name in space.swept if name not in used and not mapping_of(name, mappings)]:
        section.complain(
            words_key,
            f"no placeholder passes {listing(lost)} to the program, so its runs would be one training under "
            f"different labels; add `{{{lost[0]}}}` or `{{flags}}` to `{words_key}`",
        )
    if batch:
        for name in (batch.param, batch.accumulate):
            if name and name not in used and name not in lost:
                fix = f"add `{{{name}}}` or `{{flags}}` to `{words_key}`, or write `batch: null`"
                section.complain(
                    words_key, f"no placeholder passes `{name}` to the program, so `batch` has no effect; {fix}"
                )


def _check_template(section: Section, key: str, template: str, space: Space, extra: list[str]) -> list[str]:
    """Checks the placeholders in a template and returns their names.

    `extra` lists the names that are allowed besides the params and the built-in ones, such as `config_file` or
    `parent.dir`.
    """
    try:
        names = list(names_in(template))
    except ValueError as error:
        section.complain(key, f"`{key}`: {error}")
        return []
    for name in names:
        shown = f"`{{{brief(name)}}}` in `{key}`"
        if name in extra or (name in UNLESS_A_PARAM and name not in space.names):
            continue
        if name in MANY_WORDS and (key in ("cwd", "env") or template != f"{{{name}}}"):
            section.complain(key, f"{shown} stands for several words, so it must be a whole word of a command")
        elif name in BUILT_IN and name in space.names:
            section.complain(key, f"{shown} is both built in and a param; rename the param")
        elif name in space.names and name not in space.in_every_run:
            where = "runs, by its `when`" if name in space.searched else "`cases`"
            section.complain(key, f"{shown} is missing from some {where}; give it a default under `params`")
        elif name not in BUILT_IN and name not in space.names and f"${{{name}}}" in template:
            section.complain(key, f"no shell runs, so `${{{name}}}` is not expanded; write [sh, -c, '... ${name} ...']")
        elif name.startswith("parent.") and name not in space.names and not space.parent:
            section.complain(key, f"{shown} needs a parent; add `after`")
        elif name not in BUILT_IN and name not in space.names:
            fix = (
                "the file is `{checkpoint}`"
                if key == "resume"
                else "add it under `params`, or write `{{` and `}}` for braces"
            )
            hint = suggest(name, [*space.names, *BUILT_IN, *UNLESS_A_PARAM, *extra], fix)
            section.complain(key, f"{shown} is not a param{hint}")
    return names
