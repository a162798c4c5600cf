"""Tells the files of Python and of installed packages from the user's, and notes which packages a process imports."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

_ISORUN = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_CACHE_FOLDERS = ("/__pycache__/", "/.cache/", "/torchinductor_", "/wandb/", "/mlruns/", "/.git/", "-packages/")

_loaded_ahead: list[str] = []


def note_loaded_ahead() -> None:
    """Remembers the names of the packages that a warm worker has imported ahead of its run.

    This is done before forking, since going through `sys.modules` in a fork would copy a page of memory for each
    module.
    """
    _loaded_ahead[:] = {name.partition(".")[0] for name in sys.modules}


class Libraries:
    """Tracks which installed packages this process imports, and knows their folders."""

    def __init__(self, roots: list[str], log: Callable[[dict[str, Any]], None]) -> None:
        """Logs Python's version, the installed packages, and the packages that are already imported.

        `roots` are the folders of the user's project.
        """
        self._log = log
        self._roots = tuple(os.path.join(root, "") for root in roots)
        self._modules: set[str] = set()
        installed = _installed_packages(self._roots)
        self._sites = tuple(os.path.join(folder, "") for folder in installed)
        own = [os.path.dirname(os.__file__), _ISORUN, f"{sys.prefix}/bin", "/dev", "/proc", "/sys"]
        self.folders = (*self._sites, *(os.path.join(folder, "") for folder in own))
        self._caches = tuple(os.path.join(os.environ[name], "") for name in _CACHE_VARIABLES if os.environ.get(name))
        self._hidden_in_home = os.path.expanduser("~/.")
        log({"python": ".".join(map(str, sys.version_info[:3])), "prefix": sys.prefix, "installed": installed})
        for name in _loaded_ahead or list(sys.modules):
            self.note_import(name)

    def note_import(self, module: str) -> None:
        """Logs a module's top-level package the first time that it is imported."""
        name = module.partition(".")[0]
        if name not in self._modules:
            self._modules.add(name)
            # Skip the standard library, and names such as `_distutils_hack`, which installers load into every process.
            if name not in getattr(sys, "stdlib_module_names", ()) and not name.startswith("_"):
                self._log({"module": name})

    def note_read(self, path: str) -> None:
        """Notes a package whose file was opened.

        This catches `importlib.import_module`, which raises no audit event.
        """
        if path.endswith((".py", ".pyc")):
            for site in self._sites:
                if path.startswith(site):
                    self.note_import(path[len(site) :].removeprefix("__pycache__/").partition("/")[0])

    def is_cache(self, path: str) -> bool:
        """Returns whether a path belongs to a library or its cache, so that runs can safely share it.

        The path must have its symlinks resolved.
        """
        for root in self._roots:
            if path.startswith(root):  # the project itself may lie inside a cache folder
                inside = path[len(root) - 1 :]
                return path.startswith(self._caches) or _is_in_cache_folder(inside)
        return path.startswith((*self.folders, *self._caches, self._hidden_in_home)) or _is_in_cache_folder(path)


def _is_in_cache_folder(path: str) -> bool:
    return path.endswith(".lock") or any(folder in path for folder in _CACHE_FOLDERS)


def _installed_packages(roots: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the names of the `.dist-info` and `.egg-info` folders in each site-packages folder.

    A name such as `torch-2.4.0.dist-info` gives the version that is installed as this process starts.
    """
    found = {}
    for folder in sys.path:
        is_site = folder.endswith(("site-packages", "dist-packages"))
        if is_site or (os.path.isabs(folder) and not os.path.join(folder, "").startswith(roots)):
            with contextlib.suppress(OSError):
                names = [name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))]
                if is_site or any(name.endswith(".dist-info") for name in names):
                    found[folder] = names
    return found
