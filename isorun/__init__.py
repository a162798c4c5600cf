"""Run each training in a fresh process pinned to a GPU, and prove that the memory came back."""

from isorun.worker.client import current, log

__all__ = ["Record", "SweepError", "current", "log", "results", "sweep"]

# Every training's process imports this package, so these names are imported from their modules only on first use.
_HOMES = {
    "Record": "isorun.store.records",
    "SweepError": "isorun.model.errors",
    "results": "isorun.ui.api",
    "sweep": "isorun.ui.api",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from isorun.model.errors import SweepError
    from isorun.store.records import Record
    from isorun.ui.api import results, sweep
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'isorun' has no attribute {name!r}")
        return getattr(__import__(_HOMES[name], fromlist=[name]), name)
