"""Implements `snapshot: true`: a run reads code and config files as they were when the sweep began.

If a file has been edited since, `open` and `import` read its copy in the snapshot instead. The run's working folder and
all paths stay the real ones. The copy of /a/b.py is FOLDER/a/b.py, where FOLDER is the snapshot's folder.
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
    """Makes this Python read the snapshot in `folder` in place of files that have been edited since.

    Imports from the `libraries` folders are left alone. `open` uses a changed file's copy only if `may_serve(path)` is
    true.
    """
    opener: Any = _Open(folder, may_serve)
    builtins.open = io.open = opener
    io.open_code = functools.partial(opener, mode="rb")  # a spawned worker reads the main script through this
    # These modules keep their own reference to `open`. Tracebacks and `inspect.getsource` read through tokenize's.
    when_imported("tokenize", lambda module: setattr(module, "_builtin_open", opener))
    when_imported("numpy.lib._datasource", lambda module: _serve_to_numpy(module, opener))
    # Give tarfile the real `open`: it takes a file's size from the real file, so the contents must come from there too.
    when_imported("tarfile", lambda module: setattr(module, "bltn_open", _real_open))
    if sys.version_info[:2] == (3, 10):
        when_imported("pathlib", lambda module: setattr(module._NormalAccessor, "open", opener))
    _serve_imports(folder, libraries)
    sys.meta_path.insert(0, _DeletedModules(folder))
    if "__file__" not in vars(sys.modules["__main__"]):  # Python has not opened the main script yet
        hook: Any = functools.partial(_serve_main_script, folder)
        # The script runs inside this audit hook, which debuggers and profilers cannot trace without this flag.
        hook.__cantrace__ = True
        sys.addaudithook(hook)


def _serve_to_numpy(datasource: Any, opener: Any) -> None:
    """Makes `np.loadtxt` use `opener`. A warm worker has imported NumPy early, when `open` was still the real one."""
    with contextlib.suppress(AttributeError):
        datasource._file_openers._file_openers[None] = opener


def is_comparing(thread: int) -> bool:
    """Returns whether this thread is comparing a file with its copy in the snapshot.

    If so, the files that the thread opens are opened by isorun, and not by the training.
    """
    return thread in _comparing


def edited_copy(folder: str, name: Any) -> str | None:
    """Returns the path of the snapshot's copy of a file, if the real file has been edited or deleted.

    Returns None if the file has no copy, or still equals it.
    """
    try:
        parent, base = os.path.split(os.path.abspath(os.fsdecode(name)))
        parent, kept_names = _list_snapshot_folder(folder, parent)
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
def _list_snapshot_folder(folder: str, parent: str) -> tuple[str, frozenset[str]]:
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
    """Replaces `open`, and reads the snapshot's copy of an edited file.

    It is an object because a plain function, unlike the built-in `open`, would be passed `self` if a class stored it as
    an attribute.
    """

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
        # Keep the real path as `.name`, since a config loader can use that to find included files.
        getattr(binary, "raw", binary).name = name
        return opened


class _Builtins:
    """Is pickled as the `builtins` module, so that a pickled `open` becomes the other process's `open`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("builtins",)


def _serve_imports(folder: str, libraries: tuple[str, ...]) -> None:
    """Patches imports, so that a module that was edited since the snapshot loads from its saved, older copy."""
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
    """Imports from the snapshot a module that was deleted or renamed after the sweep began.

    That happens, for example, when the user checks out another branch.
    """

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
        """Returns the spec of a module that the snapshot has in this folder, if the project no longer has it."""
        _, kept_names = _list_snapshot_folder(self._folder, parent)
        package = os.path.join(parent, last)
        if last in kept_names and "__init__.py" in _list_snapshot_folder(self._folder, package)[1]:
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
    """An audit hook that runs the snapshot's copy of an edited main script, and then exits.

    Python reads the main script in C, without calling `open`, just after the `cpython.run_file` event. So the only way
    to replace it is to run the copy here.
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
