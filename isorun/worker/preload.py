"""Imports libraries ahead of a run, and learns from a run which of them it is safe to import ahead."""

import contextlib
import ctypes
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from isorun.worker import hooks

# Importing these makes no call to the CUDA driver. That is checked each time, since it has changed before.
KNOWN_SAFE = (
    "numpy",
    "torch",
    "torch._dynamo",  # torch imports it with the first optimizer, and it takes as long as torch itself
    "torchvision",
    "timm",
    "accelerate",
    "transformers",
    "lightning",
    "pytorch_lightning",
)


_loaded: set[str] = set()


def load(modules: list[str]) -> str | None:
    """Says why this process must not be given a run, if it must not."""
    _loaded.update(modules)
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            return f"importing {name} ahead of time failed: {type(error).__name__}: {error}"
        if touched_cuda():
            return f"importing {name} starts CUDA"
    gc.freeze()  # the collector then skips all this, at exit above all
    return None


def loaded_only_known() -> bool:
    """Then nothing that was loaded ahead of the run has anything to save at exit."""
    return bool(_loaded) and _loaded <= set(KNOWN_SAFE) and "LD_PRELOAD" not in os.environ


def unfit_for(folder: str) -> str | None:
    """Says why this process, having waited, must not take a run whose imports look in `folder` first."""
    if touched_cuda():
        return "a library started CUDA while the worker waited"
    with contextlib.suppress(OSError):
        for file in os.listdir(folder) if _loaded else ():
            loaded, path = sys.modules.get(file.removesuffix(".py")), os.path.join(folder, file)
            is_module = (
                loaded and file != "__main__.py" and (file.endswith(".py") or os.path.isfile(f"{path}/__init__.py"))
            )
            if is_module and not (getattr(loaded, "__file__", None) or path).startswith(path):
                return f"its {file} has the name of a module that was imported ahead of time"
    return None


def touched_cuda() -> bool:
    """Asks the driver, since `torch.cuda.is_initialized()` misses a start of the driver alone."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def reseed() -> None:
    """A fork would otherwise draw the same numbers as its siblings. `random` reseeds itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


class ImportWatch:
    """Reports each library that the run imports, and whether importing it earlier would have been the same."""

    def __init__(self, modules: Iterable[str], report: Callable[[str, bool], None]) -> None:
        self._report = report
        self._folders = tuple(os.path.join(folder, "") for folder in sys.path if folder)
        self._environment = _variables()
        self._untouched = True
        self._logging_is_set_up = False
        self._draws = random.getstate()
        self._depth = 0
        for name in modules:
            if name not in sys.modules:
                hooks.around_import(name, self._before, self._after)

    def _before(self) -> None:
        if not self._depth:
            self._untouched &= _variables() == self._environment
            self._logging_is_set_up = bool("logging" in sys.modules and sys.modules["logging"].root.handlers)
            self._draws = random.getstate()
        self._depth += 1

    def _after(self, module: ModuleType | None) -> None:
        self._depth -= 1
        if not self._depth:
            self._environment = _variables()  # what a library sets, it would set ahead of time too
            random.setstate(self._draws)  # Lightning draws a number as it loads, which a warm run would not see
        if module:
            # A copy beside the script is the user's code, and not what a standby would find.
            installed = (getattr(module, "__file__", None) or self._folders[0]).startswith(self._folders)
            # The others decide where their own messages go by the handlers that they find.
            sees_logging = self._logging_is_set_up and not module.__name__.startswith(("numpy", "torch"))
            self._report(module.__name__, self._untouched and installed and not sees_logging)


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("ISORUN_")}
