"""Ends a warm run if preloading a library could have changed its behaviour, so that it restarts cold.

That is so if the script sets an environment variable, such as OMP_NUM_THREADS, before it imports the library, or puts
its own copy of the library first on `sys.path`.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from typing import Any

from isorun.worker import preload
from isorun.worker.import_watch import variables


def install(report: Callable[[str], None]) -> None:
    """Starts checking that preloaded libraries would have loaded the same way in this run.

    Call it just before the run's code.
    """
    if preload.steps:
        _Guard(report)


def _set_hooks(statement: Any, function: Any) -> None:
    """Replaces the functions behind the `import` statement and `importlib.import_module`."""
    builtins.__import__ = statement
    importlib.import_module = function


class _Guard:
    """Watches a warm run's imports, and restarts it cold if a preloaded module would have loaded differently."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._pid = os.getpid()
        self._waiting = list(preload.steps)  # preloaded modules that the run has yet to import
        self._variables = variables()
        self._path = set(sys.path)
        self._run_dir = os.environ["ISORUN_RUN_DIR"]
        self._was_empty = not os.listdir(self._run_dir)
        self._real_import = builtins.__import__
        self._real_import_module = importlib.import_module
        _set_hooks(self._import, self._import_module)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """Replaces `__import__`: checks that preloading has not changed what this import would do, and then does it."""
        if not level:
            self._check_import([name, *(f"{name}.{item}" for item in fromlist or ())])
        try:
            return self._real_import(name, globals, locals, fromlist, level)
        except BaseException as error:
            # Leave this function out of the traceback.
            error.__traceback__ = error.__traceback__.tb_next if error.__traceback__ else None
            raise

    def _import_module(self, name: str, package: str | None = None) -> Any:
        self._check_import([name])
        return self._real_import_module(name, package)

    def _check_import(self, names: Sequence[str]) -> None:
        """Restarts the run cold if it imports a preloaded module that would now load differently.

        `names` are the modules that one import asks for. Once the run has imported all preloaded modules, the real
        import functions are put back.
        """
        if names[0].partition(".")[0] in getattr(sys, "stdlib_module_names", ("os", "sys")):
            return
        for at, step in reversed(list(enumerate(self._waiting))):
            module = step.module.partition(":")[0]
            is_reached = any(f"{name}.".startswith(f"{module}.") for name in names)
            if not is_reached and step.brought.isdisjoint(names):
                continue
            if os.getpid() == self._pid and (why := self._what_has_changed(preload.package_of(names[0]))):
                self._restart_cold(step.module, why)
            if is_reached:  # the run has now imported this module, so stop checking it and those preloaded before it
                del self._waiting[: at + 1]
            break
        if not self._waiting and builtins.__import__ == self._import:
            _set_hooks(self._real_import, self._real_import_module)

    def _what_has_changed(self, package: str) -> str | None:
        """Returns what the run has done that could change how this package loads, such as set a variable."""
        if changed := sorted({name for name, _ in variables().items() ^ self._variables.items()}):
            return f"set {changed[0]}"
        added_in_front = list(itertools.takewhile(lambda folder: folder not in self._path, sys.path))
        own_copy = PathFinder.find_spec(package, added_in_front)
        return "changed sys.path" if own_copy and own_copy.origin else None

    def _restart_cold(self, module: str, why: str) -> None:
        """Ends this worker, and tells the node to start the run again in a fresh Python."""
        text = (
            f"isorun: the run {why} before it imported {preload.package_of(module)}, so it starts again in a new Python"
        )
        os.write(2, f"{text}\n".encode(errors="replace"))
        # If the run's folder was empty at the start, empty it, since the restarted script could fail on a subfolder
        # that already exists.
        if self._was_empty:
            for entry in os.scandir(self._run_dir):
                with contextlib.suppress(OSError):
                    shutil.rmtree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)
        self._report(module)
        os._exit(1)
