"""Runs the user's script or function the way `python train.py` would."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from isorun.worker import client
from isorun.worker.seeding import seed_generators

CALL = "ISORUN_CALL"


def import_folder(target: str, workdir: str) -> str:
    """Returns the folder that comes first on the run's sys.path."""
    return os.path.dirname(os.path.realpath(target)) if target.endswith(".py") else workdir


def run(call: dict[str, Any]) -> None:
    """Runs the user's function or script."""
    if call["function"]:
        _run_function(call["target"], call["function"], call["workdir"], call["seed"], call["import_path"])
    else:
        _run_script(call["target"], call["args"], call["seed"])


def _run_script(path: str, args: list[str], seed: int | None) -> None:
    main = _become_main(path, args, import_folder(path, ""))
    main.__file__ = path
    main.__loader__ = SourceFileLoader("__main__", path)
    seed_generators(seed)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _run_function(target: str, name: str, workdir: str, seed: int | None, import_path: list[str]) -> None:
    main = _become_main(target, [], import_folder(target, workdir))
    # Lightning starts its other ranks by running `python -m` on this spec's name. relaunch_rank.py then calls the
    # function in each.
    main.__spec__ = ModuleSpec("isorun.worker.relaunch_rank", None)
    os.environ[CALL] = json.dumps([target, name, sys.path[0], seed, import_path])
    _record_result(call_function(target, name, sys.path[0], seed, import_path))


def call_function(target: str, name: str, folder: str, seed: int | None, import_path: list[str]) -> Any:
    """Imports the entry's function, seeds the generators, and calls it with the run's params."""
    sys.path[0] = folder
    run = client.current()
    assert run
    seed_generators(seed)
    if target.endswith(".pickle"):
        sys.path[:] = dict.fromkeys([*import_path, *sys.path])
        with open(target, "rb") as file:
            function = importlib.import_module("pickle").load(file)
    else:
        module = _import_file(target) if target.endswith(".py") else importlib.import_module(target)
        function = functools.reduce(getattr, name.split("."), module)
    # Seed again, so that the function's random numbers do not depend on how many the imports drew.
    seed_generators(seed)
    result = _call_with_params(function, run.params, seeded=seed is not None)
    return importlib.import_module("asyncio").run(result) if inspect.iscoroutine(result) else result


def _become_main(program: str, args: list[str], folder: str) -> ModuleType:
    """Sets up `__main__`, `sys.argv` and `sys.path` as if Python had been started to run `program`.

    Returns the new, blank `__main__`. It replaces isorun's own, which multiprocessing would otherwise run again in each
    spawned child.
    """
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv[:] = [program, *args]
    # Launchers such as Lightning's build the command line of their other ranks from `sys.argv` or `sys.orig_argv`.
    sys.orig_argv = [sys.executable, *sys.argv]
    sys.path.insert(0, folder)
    return main


def _import_file(path: str) -> ModuleType:
    """Imports train.py as the module `train`, so that pickle and spawned children can import it again.

    If a module of that name is already loaded, the name is `_train_entry`.
    """
    name = os.path.basename(path).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(f"_{name}_entry" if name in sys.modules else name, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call_with_params(function: Callable[..., Any], params: dict[str, Any], *, seeded: bool) -> Any:
    """Calls `function` with the params as keyword arguments, and returns its result.

    A function whose only parameter is `config` gets them as one dict instead, unless a param has that name.
    """
    try:
        accepted = inspect.signature(function).parameters
    except ValueError:  # a compiled function has no signature
        return function(**params)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    if list(accepted) == ["config"] and "config" not in params and not takes_any:
        by_keyword = accepted["config"].kind is inspect.Parameter.KEYWORD_ONLY
        return function(config=params) if by_keyword else function(params)
    if seeded and "seed" not in accepted and not takes_any:
        params.pop("seed", None)  # the function takes no `seed`, and isorun has already seeded the generators
    return function(**params)


def _record_result(result: Any) -> None:
    """Saves what an entry's function has returned as its final metrics."""
    marks = {client.SOURCE: "returned", **client.from_this_rank()}
    if isinstance(result, Mapping):
        client.record(result, marks)
    elif result is not None:
        try:
            value = client.plain(result)
        except TypeError:
            value = None
        if hasattr(result, "__float__") and not isinstance(value, (list, bool, type(None))):
            client.record({"result": value}, marks)
        else:
            hint = "return a mapping of metrics, or a number"
            client.warn("dropped_value", f"the function returned a {type(result).__name__}, which was dropped; {hint}")
