"""Turns on expandable segments in torch's allocator settings, keeping whatever else the user has set."""

import re
from collections.abc import Mapping

# torch's older name for this variable. Every version reads it, and it overrides the newer name.
_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_NEWER_VARIABLE = "PYTORCH_ALLOC_CONF"
_REFUSAL = re.compile(
    r"Unrecognized (CachingAllocator option|key)\W+expandable_segments|Expandable segments are not compat"
)


def is_refusal(error: str | None) -> bool:
    """Returns whether an error says that torch rejected `expandable_segments`, as torch 2.0 does."""
    return bool(_REFUSAL.search(error or ""))


def may_expand(env: Mapping[str, str]) -> bool:
    """Returns whether isorun is allowed to turn on `expandable_segments`.

    It is not if the user has set that option either way, or has chosen the cudaMallocAsync backend, which lacks it.
    """
    return not any(word in _settings(env) for word in ("expandable_segments", "cudaMallocAsync"))


def expandable_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable that turns on torch's `expandable_segments`, unless the user's settings forbid it."""
    return {_VARIABLE: ",".join(filter(None, [_settings(env), "expandable_segments:True"]))} if may_expand(env) else {}


def _settings(env: Mapping[str, str]) -> str:
    """Returns the options that the user has given torch's CUDA allocator."""
    return (env.get(_VARIABLE) or env.get(_NEWER_VARIABLE, "")).strip(", ")
