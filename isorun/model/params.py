"""Helpers for a run's params: hashing them, showing them, and going through the strings in them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Params = dict[str, Any]


def hash_of_values(*values: Any) -> str:
    """Returns 12 hex digits that depend on these values alone, and not on the order of their keys."""
    return hashlib.sha256(canonical(values).encode()).hexdigest()[:12]


canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def as_text(value: Any) -> str:
    """Returns a value as a program receives it: text as it is, everything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def label(name: str, params: Params, shown: Iterable[str] | None = None) -> str:
    """Returns a name with its params, such as `tune lr=0.1`. `shown` names the params to include."""
    keys = (key for key in (params if shown is None else shown) if params.get(key) is not None)
    return " ".join([name, *(f"{key}={as_text(params[key])}" for key in keys)])


def version_key(params: Params) -> str:
    """Returns the key under which a label shows the experiment's `version`.

    That is `version`, or `experiment.version` if a param is already called `version`.
    """
    return "experiment.version" if "version" in params else "version"


def only(params: Params, names: Iterable[str]) -> Params:
    """Returns the params that have one of these names."""
    return {name: params[name] for name in names if name in params}


def without_seed(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "seed"}


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """Returns a param's value with each string in it, at any depth, replaced by `change(string)`."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def texts_in(value: Any) -> Iterator[str]:
    """Yields every string in a param, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
