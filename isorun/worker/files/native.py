"""Follows the calls by which libraries open files in compiled code, where no audit hook sees it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from isorun.worker.hooks import when_imported

if TYPE_CHECKING:
    from isorun.worker.files.watch import Watch


def follow(watch: Watch) -> None:
    """Wraps each library's functions that open files in compiled code, once that library is imported."""
    for library, wrap in (
        ("torch", _wrap_torch),
        ("safetensors", _wrap_safetensors),
        ("h5py", _wrap_h5py),
        ("tensorflow", _wrap_tensorflow),
    ):
        when_imported(library, functools.partial(_wrap_ignoring_errors, wrap, watch))


def _wrap_ignoring_errors(wrap: Callable[[Any, Watch], None], watch: Watch, module: Any) -> None:
    with contextlib.suppress(Exception):
        wrap(module, watch)


def _wrap_torch(torch: Any, watch: Watch) -> None:
    """Wraps torch's functions that open files in compiled code.

    A function is also replaced in the module that defines it, as in `torch.serialization.save`, since pickle looks it
    up there.
    """
    torch.save = torch.serialization.save = _wrap_saving(torch.save, "f", watch)
    torch.jit.save = torch.jit._serialization.save = _wrap_saving(torch.jit.save, "f", watch)
    torch.jit.load = torch.jit._serialization.load = _wrap_loading(torch.jit.load, "f", watch)
    for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
        kind.save = _wrap_saving(vars(kind)["save"], "f", watch)
    torch.UntypedStorage.from_file = staticmethod(_wrap_memory_mapping(torch.UntypedStorage.from_file, watch))


def _wrap_safetensors(safetensors: Any, watch: Watch) -> None:
    """Patches safetensors, so that `watch` learns of the files that it opens in compiled code."""
    real_open = safetensors.safe_open

    class SafeOpenType(type):
        __call__ = staticmethod(_wrap_loading(real_open, "filename", watch))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real_open)

    replacements = {
        "serialize_file": _wrap_saving(safetensors.serialize_file, "filename", watch),
        "safe_open": SafeOpenType("safe_open", (), {"__module__": "safetensors", "__doc__": real_open.__doc__}),
    }
    originals = {name: getattr(safetensors, name) for name in replacements}
    # In a warm worker, other modules have imported these names already.
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
        for name, original in originals.items():
            if names.get(name) is original:
                names[name] = replacements[name]


def _wrap_h5py(h5py: Any, watch: Watch) -> None:
    original = h5py.File.__init__

    @functools.wraps(original)
    def __init__(self: Any, name: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> None:
        if mode in ("w", "w-", "x"):
            _note_if_path(watch.replacing, name)
        elif mode == "r":
            _note_if_path(watch.reading, name)
        original(self, name, mode, *args, **kwargs)

    h5py.File.__init__ = __init__


def _wrap_tensorflow(tensorflow: Any, watch: Watch) -> None:
    """Wraps TensorFlow's file writers, to learn which TensorBoard event files the run writes.

    If TensorFlow is installed, torch's SummaryWriter uses these writers too.
    """
    real_open = tensorflow.io.gfile.GFile.__init__
    real_create = tensorflow.summary.create_file_writer

    @functools.wraps(real_open)
    def __init__(self: Any, name: Any, mode: str = "r") -> None:
        if "r" not in mode and ".tfevents." in str(name):
            _note_if_path(watch.writing_events, name)
        real_open(self, name, mode)

    @functools.wraps(real_create)
    def create_file_writer(logdir: Any, *args: Any, **kwargs: Any) -> Any:
        # Take only the new file. An older one may have the same process id in its name, since ids repeat.
        before = _event_files_with_this_pid(logdir)
        writer = real_create(logdir, *args, **kwargs)
        for path in _event_files_with_this_pid(logdir) - before:
            _note_if_path(watch.writing_events, path)
        return writer

    tensorflow.io.gfile.GFile.__init__ = __init__
    tensorflow.summary.create_file_writer = create_file_writer


def _event_files_with_this_pid(folder: Any) -> set[str]:
    """Returns the paths of a folder's TensorBoard event files that have this process's id in their name."""
    with contextlib.suppress(Exception):
        names = (name for name in os.listdir(folder) if ".tfevents." in name and f".{os.getpid()}." in name)
        return {os.path.join(folder, name) for name in names}
    return set()


def _wrap_saving(original: Any, keyword: str, watch: Watch) -> Any:
    """Wraps a function such as `torch.save`, so that `watch` learns of the file that it writes.

    The file is the second argument, or the one named `keyword`.
    """

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get(keyword)
        is_model = _is_model(args[0] if args else kwargs.get("obj"))
        watch.shared.note_saving(is_model=is_model)
        _note_if_path(watch.replacing, target)
        _note_if_path(
            watch.replacing, getattr(target, "name", None)
        )  # for an open file object: its `open` was already noted, but not that it would hold weights
        result = original(*args, **kwargs)
        watch.shared.note_saving(is_model=is_model)
        _note_if_path(watch.saved, target)
        return result

    return save


def _is_model(saved: Any, depth: int = 0) -> bool:
    """Returns whether `saved` is an `nn.Module`, a model's or optimizer's state dict, or contains one."""
    with contextlib.suppress(Exception):
        if not isinstance(saved, (dict, list, tuple)):
            return callable(getattr(type(saved), "named_parameters", None))
        if hasattr(saved, "_metadata") or (isinstance(saved, dict) and "param_groups" in saved):
            return True
        first_few = itertools.islice(saved.values() if isinstance(saved, dict) else saved, 20)
        return depth < 2 and any(_is_model(item, depth + 1) for item in first_few)
    return False


def _wrap_memory_mapping(original: Any, watch: Watch) -> Any:
    """Wraps torch's `UntypedStorage.from_file`, so that `watch` learns of each file mapped into memory."""

    @functools.wraps(original)
    def from_file(*args: Any, **kwargs: Any) -> Any:
        _note_if_path(watch.mapping, args[0] if args else kwargs.get("filename"))
        return original(*args, **kwargs)

    return from_file


def _wrap_loading(original: Any, keyword: str, watch: Watch) -> Any:
    """Wraps a function such as `torch.jit.load`, so that `watch` learns of the file that it reads.

    The file is the first argument, or the one named `keyword`.
    """

    @functools.wraps(original, updated=())
    def load(*args: Any, **kwargs: Any) -> Any:
        _note_if_path(watch.reading, args[0] if args else kwargs.get(keyword))
        return original(*args, **kwargs)

    return load


def _note_if_path(note: Callable[[str], None], target: Any) -> None:
    """Calls `note` with `target` if that is a path, and not, say, a file object. Errors are ignored."""
    if isinstance(target, (str, bytes, os.PathLike)):
        with contextlib.suppress(Exception):
            note(os.fsdecode(target))
