"""Turns the options and the command of `isorun run` into an experiment's keys."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct, structs

from isorun.config.placeholders import BUILT_IN, UNLESS_A_PARAM, escape
from isorun.config.problems import Problems, suggest
from isorun.config.reader import parse_tree
from isorun.config.schema import ExperimentKeys, SweepKeys
from isorun.config.tree import bare
from isorun.model.errors import UsageError

_PLACEHOLDER = re.compile(r"(?<![$\\])\{([^{}]+)\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PYTHON = re.compile(r"python[\d.]*")
_RANGE = re.compile(r"([-+.\de_]+):([-+.\de_]+)(:log)?", re.IGNORECASE)
# Keys that map names to values, where a name may contain dots: `--set params.optim.lr=1` sets the param `optim.lr`.
_OF_NAMES = ("params", "grid", "env", "metrics")
_FROM_THE_CALL = ("entry", "command", "args", "code")


class CallOptions(Struct, frozen=True):
    """The options and the command of one `isorun run`."""

    command: tuple[str, ...]
    grid: tuple[str, ...] = ()
    search: tuple[str, ...] = ()
    runs: int | None = None
    time: str | None = None
    early_stop: bool = False
    seeds: int | None = None
    min: str | None = None
    max: str | None = None
    set: tuple[str, ...] = ()
    name: str | None = None
    file: str | None = None

    def line(self) -> str:
        """Returns the `isorun run` command line for these options."""
        words = ["isorun", "run"]
        for name in self.__struct_fields__[1:]:
            flag = f"--{name.replace('_', '-')}"
            value = getattr(self, name)
            for given in value if isinstance(value, tuple) else [value] if value else []:
                words += [flag] if given is True else [flag, str(given)]
        return shlex.join([*words, "--", *self.command])

    def refuse(self, problem: str, **corrected: Any) -> NoReturn:
        """Raises UsageError with the problem, and with the command line as it should have been typed."""
        raise UsageError(f"{problem}. Try:\n  {structs.replace(self, **corrected).line()}")


def experiment_keys(call: CallOptions, folder: Path, *, has_objective: bool) -> dict[str, Any]:
    """Returns the keys of the experiment that an `isorun run` call describes.

    `folder` is the sweep's workdir. A wrong call raises UsageError, which suggests a corrected command line if it can.
    """
    _check_options(call, has_objective=has_objective)
    keys: dict[str, Any] = {}
    if call.grid:
        keys["grid"] = _read_axes(call, "grid")
    if call.search:
        limits = {"runs": call.runs, "time": call.time}
        keys["search"] = {key: value for key, value in limits.items() if value} | {"space": _read_axes(call, "search")}
    if call.seeds:
        keys["seeds"] = call.seeds
    for assignment in call.set:
        _apply_set_option(call, keys, assignment)
    if call.early_stop:
        keys["early_stop"] = {"behind": 3} | keys["early_stop"] if isinstance(keys.get("early_stop"), dict) else True
    words = list(call.command)
    while words and _ASSIGNMENT.match(words[0]):  # leading NAME=value words set variables, as in a shell
        name, _, value = words.pop(0).partition("=")
        keys.setdefault("env", {})[name] = escape(value)
    if not words:
        call.refuse("give the command that trains, after `--`", command=(*call.command, "python", "train.py"))
    is_shell_text = len(words) == 3 and os.path.basename(words[0]) in ("sh", "bash", "zsh") and words[1].endswith("c")
    if is_shell_text and (lost := [name for name in _param_names(keys) if f"{{{name}}}" not in words[2]]):
        flags = "".join(f" --{name}={{{name}}}" for name in lost)
        call.refuse(
            "a shell passes no flags on, so name each param in its text", command=(*call.command[:-1], words[2] + flags)
        )
    if Path.cwd() != folder:
        keys.setdefault("cwd", escape(os.path.relpath(Path.cwd(), folder)))
    return ({"name": call.name} if call.name else {}) | _program_keys(words, keys, folder) | keys


def _check_options(call: CallOptions, *, has_objective: bool) -> None:
    """Raises UsageError if options conflict or are missing, or if the whole command is quoted as one word."""
    if call.min and call.max:
        call.refuse("one metric ranks the runs, so give either --min or --max", max=None)
    if len(call.command) == 1 and " " in call.command[0] and not os.path.exists(call.command[0]):
        needs_shell = (
            re.search(r"[|&;<>]", call.command[0]) or call.command[0].count("'") % 2 or call.command[0].count('"') % 2
        )
        words = ("sh", "-c", call.command[0]) if needs_shell else tuple(shlex.split(call.command[0]))
        call.refuse("the command is one word, and no shell splits it", command=words)
    if call.search and not (call.runs or call.time):
        call.refuse("a search needs --runs or --time", runs=30)
    if call.time and not call.search:
        fixed = (*call.set, f"early_stop.time={call.time}")
        call.refuse("--time is how long a search goes on, and there is no --search", time=None, set=fixed)
    if call.runs and not call.search:
        call.refuse("--runs is for a search; to repeat a run, give it seeds", runs=None, seeds=call.seeds or call.runs)
    if (call.search or call.early_stop) and not has_objective:
        call.refuse("say which printed or logged metric to go by, with --min or --max", min="val_loss")


def _read_axes(call: CallOptions, option: str) -> dict[str, Any]:
    """Returns {param: values or range} for all `--grid` or all `--search` options."""
    axes: dict[str, Any] = {}
    given: tuple[str, ...] = getattr(call, option)
    for at, text in enumerate(given):
        before, after = given[:at], given[at + 1 :]
        name, equals, values = text.lstrip("-").partition("=")
        if not (name and equals and values):
            has_values = not equals and call.command and "," in call.command[0]
            whole = f"{name or 'lr'}={call.command[0] if has_values else '1e-3,3e-4'}"
            rest = call.command[call.command.index("--") + 1 :] if has_values and "--" in call.command else call.command
            call.refuse(f"--{option} takes NAME=A,B as one word", **{option: (*before, whole, *after), "command": rest})
        if name in axes:
            merged = [other for other in given if not other.lstrip("-").startswith(f"{name}=")]
            both = ",".join(other.partition("=")[2] for other in given if other not in merged)
            call.refuse(f"`{name}` is given twice", **{option: (*merged, f"{name}={both}")})
        if (bounds := _RANGE.fullmatch(values)) and option == "grid":
            problem = "a grid lists its values, and a range is for a search"
            call.refuse(problem, grid=(*before, *after), search=(*call.search, text), runs=call.runs or 30)
        if bounds:
            axes[name] = {"min": _parse_value(bounds[1], name), "max": _parse_value(bounds[2], name)}
            axes[name] |= {"log": True} if bounds[3] else {}
        elif re.search(r"""(^|,) *[\[{'"]""", values):
            listed = _parse_value(f"[{values}]", name)
            axes[name] = listed[0] if len(listed) == 1 and isinstance(listed[0], list) else listed
        else:
            axes[name] = [_parse_value(value, name) for value in values.removesuffix(",").split(",")]
    return axes


def _parse_value(text: str, name: str) -> Any:
    """Returns the value that this text would have in a sweep file."""
    problems = Problems(f"`{name}`")
    is_yaml = text.lstrip().startswith(("[", "'", '"')) or re.match(r"\{(\}|[^{}]*: )", text)
    value = (parse_tree(text, problems) if is_yaml else bare(text.strip() or text, 0)).data(name, problems)
    problems.raise_any()
    return text if text.isspace() else value


def _apply_set_option(call: CallOptions, keys: dict[str, Any], assignment: str) -> None:
    """Stores the value of one `--set KEY=VALUE` in `keys`.

    Raises UsageError if it is not allowed. A dotted KEY, such as `early_stop.patience`, sets a nested key.
    """
    path, equals, text = assignment.partition("=")
    first, dot, rest = path.partition(".")
    others = tuple(other for other in call.set if other != assignment)
    if not equals:
        call.refuse("--set takes KEY=VALUE as one word", set=(*others, f"{path}=VALUE"))
    if first in _FROM_THE_CALL:
        call.refuse(f"`{first}` comes from the command after `--`", set=others)
    if first not in ExperimentKeys.__struct_fields__ and first in SweepKeys.__struct_fields__:
        call.refuse(
            f"`{first}` is for the whole sweep, so write it at the top of {call.file or 'isorun.yaml'}", set=others
        )
    if first not in ExperimentKeys.__struct_fields__:
        meant = suggest(first, ExperimentKeys.__struct_fields__).strip("; ?`").removeprefix("did you mean `")
        fixed = f"{meant}{dot}{rest}={text}" if meant else f"params.{assignment}"
        call.refuse(f"`{first}` is no key of an experiment", set=(*others, fixed))
    *parents, last = ([first, rest] if dot else [first]) if first in _OF_NAMES else path.split(".")
    for parent in parents:
        if not isinstance(keys.get(parent), dict):
            keys[parent] = {}
        keys = keys[parent]
    if first in ("env", "metrics") and dot:
        keys[last] = text
    elif path in ("metrics", "switches", "memory_by") and not text.startswith(("[", "{")):
        keys[last] = text.split(",")
    else:
        keys[last] = _parse_value(text, path)


def _program_keys(words: list[str], keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the keys that say what to run: `entry` and `args`, or `command`.

    `python train.py` becomes an `entry`, so that its libraries can be imported ahead of the run. If that `python` is
    not isorun's own, its full path is saved under the key `python`.
    """
    script = _script_in(words)
    templates = _with_param_placeholders(
        words[words.index(script) + 1 :] if script else words, keys, script or words[-1]
    )
    program: dict[str, Any]
    if script:
        program = {"entry": os.path.relpath(script, folder) if not os.path.isabs(script) else script}
        program["args"] = _as_text(templates)
    else:
        program = {"command": _as_text(templates)}
    found = shutil.which(words[0]) if _PYTHON.fullmatch(os.path.basename(words[0])) else None
    if script and found and not _is_own_python(found) and "python" not in keys:
        program["python"] = os.path.abspath(found)
    return program


def _script_in(words: list[str]) -> str | None:
    """Returns the Python script that a command such as `python train.py` runs, or None."""
    if words[0].endswith(".py") and not os.access(words[0], os.X_OK):
        return words[0]
    # `-u` can be dropped, since isorun turns off output buffering itself.
    rest = [word for word in words[1:] if word != "-u"]
    is_python = _PYTHON.fullmatch(os.path.basename(words[0])) and shutil.which(words[0])
    return rest[0] if is_python and rest and re.fullmatch(r"[^-{$][^{$]*\.py", rest[0]) else None


def _is_own_python(path: str) -> bool:
    """Returns whether `path` is the interpreter that runs isorun, in the same environment.

    The folders are compared too, since several venvs can link to one interpreter.
    """
    is_beside = os.path.dirname(os.path.abspath(path)) == os.path.dirname(sys.executable)
    return is_beside and os.path.samefile(path, sys.executable)


def _with_param_placeholders(words: list[str], keys: dict[str, Any], script: str) -> list[str]:
    """Returns the command's words with placeholders added, such as `{flags}`, to pass the params.

    Params that the words already pass, as in `--lr={lr}`, are not passed again. Braces that are no placeholder are
    doubled, so that they stay as text.
    """
    params = _param_names(keys)
    known = {*params, *BUILT_IN, *UNLESS_A_PARAM, "config_file"}
    named: set[str] = set()
    templates = []
    for word in words:
        pieces = _PLACEHOLDER.split(word)  # literal text and placeholder names alternate
        for at, piece in enumerate(pieces):
            is_placeholder = at % 2 and (piece in known or ("after" in keys and piece.startswith("parent.")))
            named.update([piece] if is_placeholder else [])
            pieces[at] = f"{{{piece}}}" if is_placeholder else escape(f"{{{piece}}}" if at % 2 else piece)
        templates.append("".join(pieces))
    others = [name for name in params if name not in named]
    if named & {"flags", "other_flags", "overrides", "params_file", "config_file"} or (named and not others):
        return templates
    if _uses_hydra_main(script):
        return [*templates, *([f"{name}={{{name}}}" for name in others] if named & {*params} else ["{overrides}"])]
    return [*templates, "{other_flags}" if named & {*params} else "{flags}"]


def _param_names(keys: dict[str, Any]) -> list[str]:
    """Returns the names of the params in an experiment's keys, including the param that passes the seed."""
    search = keys.get("search")
    cases = keys.get("cases")
    groups = [keys.get("params"), keys.get("grid"), search.get("space") if isinstance(search, dict) else None]
    groups += cases if isinstance(cases, list) else []
    names = [name for group in groups if isinstance(group, dict) for name in group]
    return (
        [*names, str(keys.get("seed_param", "seed"))] if keys.get("seeds") and keys.get("seed_param", True) else names
    )


def _uses_hydra_main(script: str) -> bool:
    with contextlib.suppress(OSError):
        return script.endswith(".py") and b"@hydra.main" in Path(script).read_bytes()
    return False


def _as_text(words: list[str]) -> str | list[str]:
    """Returns the words as one line, as it would be typed, or as a list if a word needs quotes."""
    return " ".join(words) if all(re.fullmatch(r"[\w@%+=:,./{}-]+", word) for word in words) else words
