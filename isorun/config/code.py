"""Finds an experiment's code on disk, and checks it without running any of it."""

import ast
import contextlib
import functools
import hashlib
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from isorun.config import interpreter
from isorun.config.config_file import check_paths
from isorun.config.params import mapping_of
from isorun.config.placeholders import escape
from isorun.config.problems import listing, suggest
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.model.params import Params
from isorun.model.plan import Experiment, Program

_LARGEST_HASHED = 16 << 20


def locate(program: Program, workdir: Path, python: str | None) -> Path | None:
    """Returns the file of an experiment's entry, or of the script or module that its command names.

    Returns None if none is found, or if the function was pickled. A `.py` entry's path is returned even if the file is
    missing.
    """
    if program.pickled:
        return None
    folders = [str(workdir), *([] if python else sys.path)]
    if program.target.endswith(".py"):
        return workdir / program.target
    if program.kind == "function":
        return _module_file(program.target, folders)
    if not program.script and program.module:
        file = _module_file(program.module, folders)
        return file.with_name("__main__.py") if file and file.name == "__init__.py" else file
    file = workdir / (program.script or program.words[0]).replace("{workdir}", ".")
    return file if os.path.isfile(file) else None


def _module_file(module: str, folders: list[str]) -> Path | None:
    origin = None
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        # Build a namespace package's search folders by hand. Its `submodule_search_locations` needs the parent package
        # to be imported, and nothing is imported here.
        subfolders = [os.path.join(folder, part) for folder in folders]
        folders = [os.path.dirname(spec.origin)] if spec.origin else subfolders
        origin = spec.origin
    return Path(origin) if origin else None


class CodeChecker:
    """Checks before a sweep that each experiment's script, function or command exists and fits its params."""

    def __init__(self, workdir: Path, env: dict[str, str], *, runs_elsewhere: bool = False) -> None:
        """`runs_elsewhere` means that runs go to ssh hosts or Ray.

        Installed programs and absolute paths are then not checked, since they need not exist on this machine.
        """
        self._workdir = workdir
        self._runs_elsewhere = runs_elsewhere
        self._env = env
        self._parse = functools.cache(parse_source)
        self._why_unusable = functools.cache(interpreter.why_unusable)

    def check(self, section: Section, experiment: Experiment, space: Space) -> None:
        """Reports what would keep an experiment from starting: a missing file, function, program or param."""
        program = experiment.program
        python = experiment.python
        cwd = experiment.cwd
        env = self._env | experiment.env
        if experiment.config_file:
            check_paths(
                section,
                space,
                experiment.config_file,
                experiment.resume.params if experiment.resume else {},
                experiment.seed_param,
            )
        named = (cwd, program.target, program.script or "")
        is_installed = program.kind == "command" and not program.script and not program.words[0].startswith(".")
        if self._runs_elsewhere and (python or is_installed or any(map(os.path.isabs, named))):
            return
        if python and (why := self._why_unusable(python, runs_an_entry=program.kind != "command")):
            section.complain("python", f"`python`: {why}")
        elif cwd == escape(cwd) and not os.path.isdir(self._workdir / cwd):
            section.complain("cwd", f"`cwd`: there is no folder {self._workdir / cwd}; create it, or correct the path")
        elif program.kind == "command":
            if not self._runs_elsewhere or program.words[0].startswith("."):
                self._check_command(section, program.words[0], cwd, env, python)
            script = program.script or ""
            runs_it = program.words[1:2] == (script,) and program.words[0].strip("{}3") in ("python", "sh", "bash")
            if runs_it and script == escape(script) and " " not in script:
                self._find_script(section, script, cwd)
        elif program.pickled:
            return
        elif (file := experiment.code) is None:
            self._check_unlocated_module(section, program.target, env, python)
        elif not os.path.isfile(file):
            hint = suggest(file.name, _files_in(file.parent, "*.py"), "paths resolve from `workdir`")
            section.complain("entry", f"`entry`: there is no file {file}{hint}")
        elif program.function and (module := self._parse(file)):
            _check_function(section, module, program, space)

    def _check_command(self, section: Section, name: str, cwd: str, env: dict[str, str], python: str | None) -> None:
        if name != escape(name) or (os.sep not in name and "PATH" in env):
            return  # it has a placeholder, or the run has its own PATH, so it cannot be looked up yet
        if os.sep not in name:
            if not (shutil.which(name) or (python and shutil.which(name, path=os.path.dirname(python)))):
                hint = "write `{python}` for isorun's own" if name.startswith("python") else "give its path"
                here = f"write ./{name}" if os.path.isfile(self._workdir / name) else hint
                section.complain("command", f"`command`: no program `{name}` is on PATH; {here}")
            return
        if (file := self._find_script(section, name, cwd)) and not os.access(file, os.X_OK):
            section.complain("command", f"`command`: {file} is not executable; run `chmod +x` on it")

    def _find_script(self, section: Section, name: str, cwd: str) -> Path | None:
        """Returns the path of the file `name` in `cwd` or the workdir, or reports a mistake and returns None."""
        for file in (self._workdir / cwd / name, self._workdir / name):
            if os.path.isfile(file):
                return file
        hint = suggest(file.name, _files_in(file.parent, "*"), "paths resolve from `workdir`")
        section.complain("command", f"`command`: there is no file {file}{hint}")
        return None

    def _check_unlocated_module(self, section: Section, module: str, env: dict[str, str], python: str | None) -> None:
        """Reports a mistake if a module that is not in the project is not installed either."""
        # `locate` misses modules that come from an editable install or from a run's own PYTHONPATH. So ask Python
        # whether the package is installed, and skip the check if the run sets PYTHONPATH.
        package = module.partition(".")[0]
        if "PYTHONPATH" in env:
            return
        is_installed = functools.partial(interpreter.has_module, python) if python else find_spec
        if not package or PathFinder.find_spec(package, [str(self._workdir)]) or not is_installed(package):
            hint = suggest(package, [name.removesuffix(".py") for name in _files_in(self._workdir, "*.py")])
            section.complain("entry", f"`entry`: no module `{module}` is installed or in {self._workdir}{hint}")


def _files_in(folder: Path, pattern: str) -> list[str]:
    return [path.name for path in folder.glob(pattern)] if os.path.isdir(folder) else []


def _check_function(section: Section, module: ast.Module, program: Program, space: Space) -> None:
    """Checks that the entry's module defines the function, and that it accepts the experiment's params."""
    name = program.function.partition(".")[0]
    bindings = list(_bindings(module))
    found = [node for bound, node in bindings if bound == name]
    if not found and not any(bound in ("*", "__getattr__", "globals") for bound, _ in bindings):
        functions = [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
        hint = suggest(name, functions, f"write `entry: {program.target}` to run a file as a script")
        section.complain("entry", f"`entry`: {program.target} has no function `{name}`{hint}")
    elif len(found) == 1 and name == program.function:
        (definition,) = found
        if isinstance(definition, ast.FunctionDef) and definition in module.body and not definition.decorator_list:
            _check_signature(section, definition, space)


def _bindings(module: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """Yields (name, syntax node) for every name that the module might define.

    It includes local names too. That is safe: an extra name can hide a mistake in `entry`, but never causes a false
    error.
    """
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0], node
        elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id == "globals"):
            yield node.id, node


def _check_signature(section: Section, function: ast.FunctionDef, space: Space) -> None:
    """Reports params that the function does not accept, and required arguments that some run lacks."""
    signature = function.args
    accepted = [argument.arg for argument in signature.args + signature.kwonlyargs]
    if signature.posonlyargs or (accepted == ["config"] and "config" not in space.names and not signature.kwarg):
        return
    optional = {"seed"} if space.is_seeded else set()
    seed_param = space.seed_param
    if space.is_seeded and seed_param not in ("", "seed", *accepted) and "." not in seed_param and not signature.kwarg:
        section.complain(
            "seed_param", f"{function.name}() has no parameter `{seed_param}`{suggest(seed_param, accepted)}"
        )
    mappings: Params = {
        name: {} for name in space.names if all(isinstance(value, dict) for value in space.values(name))
    }
    if not signature.kwarg:
        for name in (name for name in space.names if not mapping_of(name, mappings)):
            if name not in accepted and name not in optional:
                hint = suggest(name, accepted, f"it takes {listing(accepted) or 'none'}")
                section.problems.add(space.line_of(name), f"{function.name}() has no parameter `{name}`{hint}")
    required = signature.args[: len(signature.args) - len(signature.defaults)]
    required += [
        argument for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if not default
    ]
    given = {seed_param if name == "seed" else name for name in space.in_every_run}
    if missing := [argument.arg for argument in required if argument.arg not in given]:
        section.complain("entry", f"{function.name}() needs {listing(missing)} in every run; add that under `params`")


def parse_source(file: Path) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None  # the run will fail with Python's own error


def imports_hydra(code: Path | None) -> bool:
    with contextlib.suppress(OSError):
        if code and code.suffix == ".py":
            return bool(re.search(rb"(?m)^\s*(import|from) hydra\b", code.read_bytes()))
    return False


def entry_hash(program: Program, code: Path | None) -> str | None:
    """Returns a hash of an experiment's script, or of its function if that was passed from Python."""
    if program.pickled:
        return program.pickled.code_hash
    return file_hash(code) if code else None


def file_hash(path: Path) -> str | None:
    """Returns a hash of the file's first 16 MiB, or None if it cannot be read.

    Windows and Unix line endings give the same hash.
    """
    try:
        with path.open("rb") as file:
            return hashlib.sha256(file.read(_LARGEST_HASHED).replace(b"\r\n", b"\n")).hexdigest()[:16]
    except OSError:
        return None
