"""`snapshot: true`: gives Python the kept copy of each code or config file that has been edited since the sweep began.

The run stays in the real project, and every path is the real one. With no edit, nothing here has any effect.
The copy of /a/b.py is FOLDER/a/b.py.
"""

from __future__ import annotations

import _thread
import builtins
import contextlib
import functools
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from isorun.worker.files.kinds import SERVED_SUFFIXES
from isorun.worker.hooks import when_imported

_real_open = io.open
_comparing: set[int] = set()  # the threads that are comparing a file with its copy


def serve(folder: str, libraries: tuple[str, ...], may_serve: Callable[[str], bool]) -> None:
    """Makes this Python read edited code from the snapshot in `folder`.

    Files of `libraries` have no copy, and `may_serve` is asked about each file that has changed.
    """
    opener: Any = _Open(folder, may_serve)
    builtins.open = io.open = opener
    io.open_code = functools.partial(opener, mode="rb")  # a spawned worker reads the main script through this
    # These modules keep their own reference to `open`. Tracebacks and `inspect.getsource` read through tokenize's.
    when_imported("tokenize", lambda module: setattr(module, "_builtin_open", opener))
    # tarfile takes a file's size from the real file, so it must read that one.
    when_imported("tarfile", lambda module: setattr(module, "bltn_open", _real_open))
    if sys.version_info[:2] == (3, 10):
        when_imported("pathlib", lambda module: setattr(module._NormalAccessor, "open", opener))
    _serve_imports(folder, libraries)
    sys.meta_path.insert(0, _DeletedModules(folder))
    if "__file__" not in vars(sys.modules["__main__"]):  # Python has not opened the main script yet
        hook: Any = functools.partial(_serve_main_script, folder)
        hook.__cantrace__ = True  # or no debugger or profiler would see the script
        sys.addaudithook(hook)


def is_comparing(thread: int) -> bool:
    return thread in _comparing


def edited_copy(folder: str, name: Any) -> str | None:
    """Returns the path of a file's copy, if it has one that differs from it."""
    try:
        parent, base = os.path.split(os.path.abspath(os.fsdecode(name)))
        parent, kept_names = _kept_in(folder, parent)
    except (OSError, TypeError, ValueError):
        return None
    if base not in kept_names:
        return None
    path = os.path.join(parent, base)
    _comparing.add(_thread.get_ident())
    try:
        kept = _contents(folder + path)  # a run that writes the file deletes its copy
        return folder + path if kept is not None and kept != _contents(path) else None
    finally:
        _comparing.discard(_thread.get_ident())


@functools.lru_cache(maxsize=4096)
def _kept_in(folder: str, parent: str) -> tuple[str, frozenset[str]]:
    """Returns a folder's real path, and the names of its files that the snapshot has."""
    real = os.path.realpath(parent)
    with contextlib.suppress(OSError):
        return real, frozenset(os.listdir(folder + real))
    return real, frozenset()


def _contents(path: str) -> bytes | None:
    with contextlib.suppress(OSError), _real_open(path, "rb") as file:
        return file.read()
    return None


class _Open:
    """Stands in for `open`. Like that, and unlike a function, it does not turn into a method in a class."""

    def __init__(self, folder: str, may_serve: Callable[[str], bool]) -> None:
        self._folder = folder
        self._may_serve = may_serve
        functools.update_wrapper(self, _real_open)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_Builtins(), "open")

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # Return early, so that data files cost almost nothing.
        if type(file) is str and not file.endswith(SERVED_SUFFIXES):
            return _real_open(file, mode, *args, **kwargs)
        name = file if type(file) is str else os.fspath(file) if isinstance(file, os.PathLike) else None
        is_served = type(name) is str and name.endswith(SERVED_SUFFIXES) and mode in ("r", "rb", "rt")
        copy = edited_copy(self._folder, name) if is_served and "opener" not in kwargs else None
        if not (copy and self._may_serve(copy[len(self._folder) :])):
            return _real_open(file, mode, *args, **kwargs)
        opened = _real_open(copy, mode, *args, **kwargs)
        binary: Any = getattr(opened, "buffer", opened)
        getattr(binary, "raw", binary).name = name  # a config may include others relative to its own name
        return opened


class _Builtins:
    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("builtins",)


def _serve_imports(folder: str, libraries: tuple[str, ...]) -> None:
    loader: Any = SourceFileLoader
    real_get_code = loader.get_code
    real_get_data = loader.get_data

    def copy_of(path: str) -> str | None:
        return edited_copy(folder, path) if path.endswith(SERVED_SUFFIXES) and not path.startswith(libraries) else None

    def get_code(self: Any, fullname: str) -> Any:
        """Compiles a module from its snapshot, if it has been edited.

        The project's bytecode is then neither read nor written.
        """
        if copy := copy_of(self.path):
            return self.source_to_code(real_get_data(self, copy), self.path)
        return real_get_code(self, fullname)

    def get_data(self: Any, path: Any) -> Any:
        return real_get_data(self, copy_of(str(path)) or path)

    loader.get_code = get_code
    loader.get_data = get_data


class _DeletedModules:
    """Finds a module that has been deleted or renamed since, as by a checkout of another branch."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        folders = list(sys.path if path is None else path)
        last = name.rpartition(".")[2]
        if name in sys.builtin_module_names:
            return None
        for at, entry in enumerate(folders):
            with contextlib.suppress(OSError, TypeError):
                parent = os.path.abspath(entry)
                if (spec := self._deleted_in(parent, name, last)) and not PathFinder.find_spec(name, folders[:at]):
                    return spec
        return None

    def _deleted_in(self, parent: str, name: str, last: str) -> ModuleSpec | None:
        _, kept_names = _kept_in(self._folder, parent)
        package = os.path.join(parent, last)
        if last in kept_names and "__init__.py" in _kept_in(self._folder, package)[1]:
            file = os.path.join(package, "__init__.py")
        elif f"{last}.py" in kept_names:
            file = f"{package}.py"
        elif last in kept_names and not os.path.exists(package):  # a package without __init__.py
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [package]
            return spec
        else:
            return None
        is_deleted = not os.path.exists(file) and edited_copy(self._folder, file)
        return importlib.util.spec_from_file_location(name, file) if is_deleted else None


def _serve_main_script(folder: str, event: str, args: tuple[Any, ...]) -> None:
    """Runs the snapshot's copy of the main script, if it has been edited.

    Python itself opens that script in compiled code, just after this event.
    """
    if event != "cpython.run_file" or not (copy := edited_copy(folder, args[0])):
        return
    path = os.fsdecode(args[0])
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    try:
        exec(compile(_contents(copy) or b"", path, "exec", dont_inherit=True), main)
    except Exception as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    sys.exit()
