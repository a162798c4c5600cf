"""Calls back when the training imports a library, so that isorun can patch it without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class _Hook(NamedTuple):
    """Functions to call before and after the import of each module whose name `matches`."""

    matches: Callable[[str], bool]
    before: Callable[[], object]
    after: Callable[[str, Any], object]  # gets the name and the module, or None if importing it failed


_hooks: list[_Hook] = []


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback` with a module once it has been imported, or at once if it has been already."""

    def after(_: str, module: ModuleType | None) -> None:
        if module and hook in _hooks:
            _hooks.remove(hook)
            callback(module)

    if name in sys.modules:
        callback(sys.modules[name])
    else:
        hook = around_imports(name.__eq__, lambda: None, after)


def around_imports(
    matches: Callable[[str], bool], before: Callable[[], object], after: Callable[[str, Any], object]
) -> _Hook:
    """Calls `before` and `after` around each import whose name `matches`."""
    _hooks.append(_Hook(matches, before, after))
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _hooks[-1]


class _Finder:
    """An import finder that wraps the loaders of the modules that have hooks."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._finding or not any(hook.matches(name) for hook in _hooks):
            return None
        self._finding.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in _other_finders())), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)
        return spec


def _other_finders() -> list[Any]:
    return [finder for finder in sys.meta_path if finder is not _finder and hasattr(finder, "find_spec")]


class _Loader:
    """Wraps a module's loader to call the hooks around its import.

    It puts the real loader back before the module's code runs.
    """

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        hooks = [hook for hook in _hooks if hook.matches(self._spec.name)]
        imported = None
        for hook in hooks:
            hook.before()
        try:
            self._real.exec_module(module)
            imported = module
        finally:
            for hook in hooks:
                hook.after(self._spec.name, imported)


_finder = _Finder()
