"""Keeps runs that are forked from one process from sharing random state, open files or threads."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import sys
import tempfile
import weakref
from pathlib import Path

from isorun.worker import preload, procs

_OTHER_GENERATORS = {"numpy.random": ("RandomState", "Generator"), "torch": ("Generator",)}


class ForkCheck:
    """Checks that each import has left the process safe to fork."""

    def __init__(self) -> None:
        self._files = procs.own_data_files()

    def __call__(self, module: str) -> preload.Problem | None:
        """Returns why forking is unsafe now that `module` has been imported, or None if it is safe."""
        before = self._files
        self._files = procs.own_data_files()
        name = module.partition(":")[0]
        what = None
        if not preload.is_known(name) and procs.children(os.getpid()):
            what = "starts a process"
        elif _has_threads():
            what = "starts a thread"
        elif self._files - before and not preload.is_known(name):
            what = "keeps a file or a connection open"
        elif not preload.is_known(name) and _has_made_a_generator():
            what = "makes a random generator of its own"
        return preload.Problem(f"importing {name} {what}", module, only_for_forks=True) if what else None


def separate_from_siblings() -> None:
    """Reseeds NumPy and torch in a new fork, which would otherwise draw the same numbers as the others.

    `random` reseeds itself.
    """
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def keep_temporary_folders() -> None:
    """Protects the temporary folders that libraries made as they loaded, which the first fork to exit would otherwise
    delete.
    """
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (held := finalizer.peek()) and isinstance(held[0], tempfile.TemporaryDirectory):
            finalizer.detach()


def _has_threads() -> bool:
    """Returns whether this process has other threads.

    A fork would have none of them, and would hang if it waited for one.
    """
    if len(sys._current_frames()) > 1:
        return True
    # OpenBLAS ends its threads before any fork and restarts them on demand, so fork once and count again.
    if _other_threads():
        os.waitpid(os.fork() or os._exit(0), 0)
    return bool(_other_threads())


def _other_threads() -> list[str]:
    """Returns the names of this process's threads, including native ones, except the main thread."""
    names = []
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            names += [] if thread.name == str(os.getpid()) else [(thread / "comm").read_text()]
    return [name for name in names if not name.startswith("jemalloc")]  # pyarrow's jemalloc thread is safe across forks


def _has_made_a_generator() -> bool:
    """Returns whether this process holds a random generator besides the global ones of `random` and NumPy.

    Every fork would inherit its state, and draw the same numbers.
    """
    modules = {sys.modules[name]: kinds for name, kinds in _OTHER_GENERATORS.items() if name in sys.modules}
    kinds = {random.Random, *(getattr(module, kind) for module, names in modules.items() for kind in names)}
    usual = [random.random.__self__, getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)]  # type: ignore[attr-defined]
    return any(type(thing) in kinds and not any(thing is it for it in usual) for thing in gc.get_objects())
