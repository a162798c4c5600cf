"""Watches a run's imports, to learn which ones a warm worker can do ahead of the next run."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Collection
from types import ModuleType

from isorun.worker import hooks, preload

# Seeding functions and the start of CUDA set these. No library reads them as it loads.
_HARMLESS_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "PYTHONHASHSEED", "CUDA_MODULE_LOADING")


class ImportWatch:
    """Tells the node of each watched module that the run imports, and whether preloading it is safe.

    By default only well-known libraries are watched. Any other library could patch torch as it loads, so preloading it
    could affect a run that never imports it.
    """

    def __init__(self, listed: Collection[str], report: Callable[[str, bool], None]) -> None:
        """Watches the imports of the `listed` modules, or if there are none, of the well-known libraries."""
        self._listed = listed
        self._report = report
        self._folders = tuple(os.path.join(folder, "") for folder in sys.path if folder)
        self._environment = variables()
        self._untouched = True
        self._logging_is_set_up = False
        self._draws = random.getstate()
        self._depth = 0
        hooks.around_imports(self._is_watched, self._before_import, self._after_import)

    def _is_watched(self, name: str) -> bool:
        """Returns whether to watch this import. An import nested in a watched one is not watched separately."""
        return not self._depth and (name in self._listed if self._listed else preload.is_known(name))

    def _before_import(self) -> None:
        """Notes whether the script has changed the environment or set up logging, and saves `random`'s state."""
        self._untouched &= variables() == self._environment
        self._logging_is_set_up = bool("logging" in sys.modules and sys.modules["logging"].root.handlers)
        self._draws = random.getstate()
        self._depth += 1

    def _after_import(self, name: str, module: ModuleType | None) -> None:
        """Restores `random`'s state, and tells the node whether the imported module is safe to preload.

        `module` is None if the import failed, and then the node is told nothing.
        """
        self._depth -= 1
        self._environment = variables()  # variables that the library set would also be set if it were preloaded
        # Lightning draws a random number as it loads; undo that, so that cold and warm runs match.
        random.setstate(self._draws)
        if module:
            # A module beside the script is the user's code, and not what a warm worker would import.
            installed = (getattr(module, "__file__", None) or self._folders[0]).startswith(self._folders)
            # If the script has already added a logging handler, do not call the library safe to preload. A library sets
            # up its logging by the handlers that exist as it loads, so preloading would change where its messages go.
            sees_logging = self._logging_is_set_up and "." not in name and not name.startswith(("numpy", "torch"))
            self._report(name, self._untouched and installed and not sees_logging)


def variables() -> dict[str, str]:
    """Returns the environment variables that a library may read as it loads."""
    items = os.environ.items()
    return {name: value for name, value in items if not name.startswith("ISORUN_") and name not in _HARMLESS_VARIABLES}
