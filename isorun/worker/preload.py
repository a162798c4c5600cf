"""Imports libraries ahead of a run, and checks that this has left the process fit to take one."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.util
import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from isorun.worker.files import libraries
from isorun.worker.hooks import when_imported

# Importing these libraries does not start CUDA. That is still checked after each import, since it can change between
# versions.
KNOWN_SAFE = (
    "numpy",
    "torch",
    "torchvision",
    "timm",
    "accelerate",
    "transformers",
    "lightning",
    "pytorch_lightning",
)

_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_GENERATORS: dict[str, Callable[[Any], object]] = {
    "numpy.random": lambda module: pickle.dumps(module.get_state()),
    "torch": lambda module: module.get_rng_state().tolist(),
}


class Step(NamedTuple):
    """One import that was done ahead of the run, with the modules that it loaded."""

    module: str
    brought: frozenset[str]  # all the modules that this import loaded


_loaded: list[str] = []
steps: list[Step] = []  # the imports that loaded anything, in order
_last_states: dict[str, object] = {}  # the last seen state of each global random generator
_installed: list[tuple[str, int]] = []


class Problem(NamedTuple):
    """Why this process must not be given a run."""

    why: str
    module: str | None = None  # the module that caused it, spelled as it was passed to `load`
    only_for_forks: bool = False


def package_of(module: str) -> str:
    return module.partition(":")[0].partition(".")[0]


def is_installed(path: str) -> bool:
    """Returns whether a path lies in a `site-packages` or `dist-packages` folder."""
    return any(part in _INSTALL_FOLDERS for part in path.split(os.sep))


def is_known(module: str) -> bool:
    """Returns whether a module belongs to a library that is known to be safe to import ahead of a run."""
    return package_of(module) in KNOWN_SAFE


def load(
    leading: list[str], modules: list[str], check: Callable[[str], Problem | None] | None = None
) -> Problem | None:
    """Imports `leading` and then `modules` ahead of the run, and returns the first problem, or None.

    `leading` lists the imports at the top of the script. It is cut off at the first module that is not from an
    installed package. Each item is a name, or `module:a,b` for `from module import a, b`.
    """
    if not _loaded:
        _installed[:] = _list_installed()
        for name in _GENERATORS:
            when_imported(name, _note_state)
    for module in [*_take_while_installed(leading), *modules]:
        _loaded.append(module)
        before = set(sys.modules)
        if problem := _import(module) or (check(module) if check else None):
            return problem
        if brought := frozenset(sys.modules) - before:
            steps.append(Step(module, brought))
        gc.freeze()  # the garbage collector then skips these objects, which speeds up the exit most of all
    libraries.note_loaded_ahead()
    return None


def _take_while_installed(modules: list[str]) -> list[str]:
    """Returns the modules before the first that is missing or is the user's own code, as an editable install is."""
    for at, module in enumerate(modules):
        spec = importlib.util.find_spec(package_of(module))
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else [""]
        if not all(map(is_installed, places)):
            return modules[:at]
    return modules


def _note_state(module: Any) -> None:
    """Saves the state of a library's random number generator."""
    _last_states[module.__name__] = _GENERATORS[module.__name__](module)


def _import(module: str) -> Problem | None:
    """Imports a module ahead of its run. Returns the problem if that fails, or has an effect such as starting CUDA."""
    name, _, items = module.partition(":")
    python_state = random.getstate()
    is_collecting = gc.isenabled()
    gc.disable()  # an import makes little garbage, and looking for it takes a fifth of the time
    try:
        __import__(name, fromlist=items.split(",") if items else [])
    except Exception as error:
        return Problem(f"importing {name} ahead of time failed: {type(error).__name__}: {error}", module)
    finally:
        if is_collecting:
            gc.enable()
    if touched_cuda():
        return Problem(f"importing {name} starts CUDA", module)
    states = {name: _GENERATORS[name](sys.modules[name]) for name in _last_states}
    has_drawn = random.getstate() != python_state or states != _last_states
    _last_states.update(states)
    # Refuse to preload an unknown library that draws random numbers or seeds them. A cold run is seeded before its
    # imports and a warm run after them, so the two would get different numbers.
    if has_drawn and not is_known(name):
        return Problem(f"importing {name} draws random numbers, or seeds them", module)
    return None


def loaded_packages() -> set[str]:
    """Returns the top-level packages of the modules that `load` has preloaded."""
    return set(map(package_of, _loaded))


def is_outdated() -> bool:
    """Returns whether a package has been installed or removed since this process preloaded libraries.

    A run must not mix two versions of a package.
    """
    return bool(_loaded) and _list_installed() != _installed


def _list_installed() -> list[tuple[str, int]]:
    """Returns the name and inode of each entry in site-packages. Installing a package changes them.

    The folder's modification time would not do, since an import changes it by adding a `__pycache__`.
    """
    folders = (folder for folder in sys.path if folder.endswith(_INSTALL_FOLDERS) and os.access(folder, os.R_OK))
    entries = (entry for folder in folders for entry in os.scandir(folder))
    return sorted((entry.name, entry.inode()) for entry in entries if entry.name != "__pycache__")


def unfit_for(folder: str) -> str | None:
    """Returns why this warm worker must not take a run, or None if it can.

    `folder` is first on the run's `sys.path`. A module in it, such as the user's own timm.py, would be hidden by a
    preloaded one of that name.
    """
    if touched_cuda():
        return "a library started CUDA while the worker waited"
    with contextlib.suppress(OSError):
        if _loaded:
            for file in os.listdir(folder):
                loaded, path = sys.modules.get(file.removesuffix(".py")), os.path.join(folder, file)
                is_module = (
                    loaded and file != "__main__.py" and (file.endswith(".py") or os.path.isfile(f"{path}/__init__.py"))
                )
                if is_module and not (getattr(loaded, "__file__", None) or path).startswith(path):
                    return f"its {file} has the name of a module that was imported ahead of time"
    return None


def touched_cuda() -> bool:
    """Returns whether this process has initialised CUDA.

    It asks the driver, since `torch.cuda.is_initialized()` stays False if a call such as `torch.cuda.is_available()`
    has initialised only the driver.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
