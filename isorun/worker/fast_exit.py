"""Makes a warm worker exit faster, by skipping Python's final clean-up when no data can be lost.

Most of a normal exit is spent freeing torch's objects, which saves nothing. So this joins threads and runs exit hooks
as usual, and then calls `os._exit`. It exits normally instead if the run has left a thread, an open file, an object
with `__del__`, or a native library such as HDF5 that could still have data to write.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib.util
import io
import os
import re
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from isorun.worker import preload, procs

# These packages, and NVIDIA's driver, save no data at exit unless the run has left a file open.
# fmt: off
_SAFE_PACKAGES = {
    *preload.KNOWN_SAFE, "nvidia", "triton", "PIL", "click", "datasets", "einops", "hydra", "matplotlib", "omegaconf",
    "pandas", "peft", "scipy", "sklearn", "torchmetrics", "tqdm", "yaml",
}
# fmt: on
_DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+)\.so")


class FastExit:
    """Exits the process without Python's slow shutdown, if no data would be lost.

    Create it before the run's code starts. It notes the libraries and objects that already exist, so that only those
    added by the run are checked at exit.
    """

    def __init__(self) -> None:
        self._libraries = _native_libraries()
        self._safe_folders = _safe_folders()
        self._files: set[str] = set()
        gc.freeze()

    @classmethod
    def if_safe(cls) -> FastExit | None:
        """Returns a FastExit if every preloaded package is known to save nothing at exit, or else None."""
        loaded = preload.loaded_packages()
        return cls() if loaded and loaded <= _SAFE_PACKAGES and "LD_PRELOAD" not in os.environ else None

    def note_own_files(self) -> None:
        """Remembers the files that isorun itself has open, so that they do not prevent a fast exit.

        Any other file that is open at exit does prevent it, since a native library may still have data to write there.
        """
        self._files = _files_on_disk()

    def take(self) -> None:
        """Exits at once with code 0 if that is safe. Otherwise it returns, and Python shuts down as usual."""
        # Python's shutdown first joins threads and then runs exit hooks. Both functions are private, but
        # multiprocessing calls them too.
        join_threads = getattr(threading, "_shutdown", None)
        run_hooks = getattr(atexit, "_run_exitfuncs", None)
        if not (join_threads and run_hooks and self._libraries):
            return
        try:
            join_threads()
        except SystemExit as stopped:  # `exit_timeout` has passed while waiting for threads
            print(stopped, file=sys.stderr)
            return
        put_off = _put_off_torchs_teardown()
        run_hooks()
        if not self._has_nothing_to_save():
            for unregister in reversed(put_off):
                unregister()
            return
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        ctypes.CDLL(None).fflush(None)
        os._exit(0)

    def _has_nothing_to_save(self) -> bool:
        """Returns whether skipping Python's shutdown would lose no data.

        The run must have left no thread, no open file, no object with `__del__`, and no native library that is not
        known to be safe.
        """
        if len(sys._current_frames()) > 1 or not all(map(self._saves_nothing, _native_libraries() - self._libraries)):
            return False
        return not _finalizers_remain() and _files_on_disk() <= self._files

    def _saves_nothing(self, library: str) -> bool:
        """Returns whether a compiled library is known to write nothing when the process exits."""
        return library.startswith(self._safe_folders) or bool(_DRIVER_LIBRARY.match(os.path.basename(library)))


@functools.cache
def _safe_folders() -> tuple[str, ...]:
    """Returns the folders in which the `_SAFE_PACKAGES` and their native libraries are installed.

    Looking for a package's name in a library's path would not do, since a conda environment can be named `torch` too.
    """
    folders = [os.path.join(sysconfig.get_path("stdlib"), "lib-dynload")]
    for spec in filter(None, map(importlib.util.find_spec, _SAFE_PACKAGES)):
        for folder in spec.submodule_search_locations or ():
            folders += [folder, f"{folder}.libs"]  # a wheel keeps the libraries that it bundles beside its package
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def _put_off_torchs_teardown() -> list[Callable[[], object]]:
    """Removes the exit hooks that unregister torch's operators, and returns them as functions.

    They take half of a forked worker's exit time. The caller runs them if it has to exit normally after all.
    """
    put_off: list[Callable[[], object]] = []
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (held := finalizer.peek()) and type(held[0]).__module__ == "torch.library":
            _, function, args, keywords = held
            if getattr(function, "__module__", None) == "torch.library" and finalizer.detach():
                put_off.append(functools.partial(function, *args, **keywords))
    return put_off


def _finalizers_remain() -> bool:
    """Returns whether an object with a `__del__` is alive, which a fast exit would skip."""
    gc.collect()
    objects = gc.get_objects()  # only the run's own objects, since gc.freeze() hides the rest
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    return not all(_is_closed_file_or_finished_generator(thing) for thing in objects if type(thing) in kinds)


def _is_closed_file_or_finished_generator(thing: Any) -> bool:
    if isinstance(thing, types.GeneratorType):
        return thing.gi_frame is None
    with contextlib.suppress(Exception):
        return isinstance(thing, io.IOBase) and thing.closed
    return False


def _files_on_disk() -> set[str]:
    """Returns the paths of the files that this process has open, without pipes, sockets and devices."""
    return set(filter(os.path.isabs, procs.own_data_files()))


def _native_libraries() -> set[str]:
    """Returns the paths of the native libraries that are loaded, or nothing where they cannot be listed."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            return {line[line.index("/") : -1] for line in maps if " r-xp " in line and "/" in line}
    except OSError:
        return set()
