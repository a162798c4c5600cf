"""Pickles and hashes an `entry` that was given as a function object, as from a notebook's cell."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from isorun.model.plan import PickledFunction


def name_of(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def pickled(function: Callable[..., Any]) -> PickledFunction:
    """Returns the pickled function, with a hash of its code and of the values that it uses.

    Raises ValueError if the function cannot be pickled for another process.
    """
    import cloudpickle

    try:
        data = cloudpickle.dumps(function)
        facts = "\n".join(_strings_to_hash(function, {}))
    except Exception as error:
        hint = "create that inside the function, not in a variable that it uses"
        raise ValueError(f"{name_of(function)}() cannot be sent to another process ({error}); {hint}") from None
    return PickledFunction(data, _digest(data), _digest(facts.encode(errors="replace")))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _strings_to_hash(thing: Any, seen: dict[int, Any]) -> Iterator[str]:
    """Yields strings that describe the code and values in `thing`, to be hashed.

    The pickle cannot be hashed for this purpose, since it differs each time a notebook's cell is run.
    """
    if thing is None or isinstance(thing, str | bytes | int | float | range | enum.Enum | PurePath):
        yield repr(thing)
    elif isinstance(thing, set | frozenset):
        yield from sorted(fact for item in thing for fact in _strings_to_hash(item, seen))
    elif _is_array(thing):
        yield _digest(_array_bytes(thing))
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # keep the object alive, or its id could be reused
        for part in _parts(thing):
            yield from _strings_to_hash(part, seen)


def _is_array(thing: Any) -> bool:
    return hasattr(type(thing), "__array__")


def _array_bytes(array: Any) -> bytes:
    """Returns bytes that depend only on the values of a tensor, a NumPy array or a pandas table."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().to_dense()
        # NumPy has no bfloat16.
        array = array.double() if array.is_floating_point() and array.element_size() < 4 else array
    values = array.__array__()
    content = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    return bytes(repr((values.shape, values.dtype)).encode() + content)


def _parts(thing: Any) -> list[Any]:
    """Returns the objects inside `thing` that count towards the function's hash.

    For a notebook's function, these are its code, its defaults, and the globals and closure variables that it uses.
    """
    if isinstance(thing, types.CodeType):
        return [thing.co_code, *thing.co_names, *thing.co_consts]
    if isinstance(thing, types.FunctionType):
        own = [thing.__code__, thing.__defaults__, thing.__kwdefaults__]
        if thing.__module__ != "__main__" and "<locals>" not in thing.__qualname__:
            return own
        used = [thing.__globals__[name] for name in _names_in(thing.__code__) if name in thing.__globals__]
        return [*own, *used, *(_closure_value(cell) for cell in thing.__closure__ or ())]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__] if thing.__module__ == "__main__" else []
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, property):
        return [thing.fget, thing.fset]
    if isinstance(thing, functools.cached_property):
        return [thing.func]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__wrapped__]
    if isinstance(thing, dict | list | tuple):
        return [*thing, *thing.values()] if isinstance(thing, dict) else list(thing)
    is_settings = isinstance(thing, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(thing)
    if is_settings or type(thing).__module__ == "__main__":
        return [type(thing), getattr(thing, "__dict__", None)]
    # A library's object, such as a TensorDataset or a model. Only its type and arrays count, since other attributes,
    # such as caches, change without any edit.
    return [type(thing), *_arrays_in(thing, set())]


def _arrays_in(thing: Any, seen: set[int]) -> Iterator[Any]:
    """Yields the arrays that a library's object holds, at any depth."""
    if id(thing) in seen or isinstance(thing, types.ModuleType | type):
        return
    seen.add(id(thing))
    if _is_array(thing):
        yield thing
        return
    if isinstance(thing, dict):
        members = list(thing.values())
    elif isinstance(thing, list | tuple):
        members = list(thing)
    else:
        members = list(getattr(thing, "__dict__", {}).values())
    for member in members:
        yield from _arrays_in(member, seen)


def _names_in(code: types.CodeType) -> list[str]:
    """Returns the global names and attributes that a function's code uses, nested functions included."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


def _closure_value(cell: types.CellType) -> Any:
    """Returns the value of a variable that a closure has captured, or None if it is unassigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return None
