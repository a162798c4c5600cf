"""The regular expressions that read metrics from a run's output.

The user can write one, or give only a metric's name, from which `by_name` builds one.
"""

import functools
import json
import re
import zlib

Patterns = dict[str, str]  # a metric's name → its regular expression

# Marks the pattern that isorun adds by itself to find the objective. To `re` it is only a comment.
_FALLBACK = "(?#objective)"
# One of these words before a name makes it a different metric: `best loss` and `val loss` are not `loss`.
_QUALIFIERS = (
    "best lowest highest min max avg average mean running smoothed total final previous last std ema "
    "train training val valid validation eval evaluation test testing dev"
)
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b)"
_WRAPPER = r"(?:[\w.]*(?:tensor|array|float)\w*\(\[?)?"
# Rejects digits that belong to a time of day, a date or a progress bar's percentage.
_NO_VALUE_AFTER_ALL = r"(?!\d|\.\d|[:-]\d|%\|)"


@functools.lru_cache(maxsize=1024)
def by_name(name: str) -> str:
    """Returns the pattern that finds `val_loss` in `Val Loss: 0.3`, but not in `best_val_loss=0.2`."""
    first, *others = map(re.escape, list(filter(None, re.split(r"[_/. -]+", name))) or [name])
    # The look-behinds come after the name's first word, so that `re` tries them only where that word occurs. This is
    # much faster.
    alone = rf"(?<![\w/@-]{first})(?<!\w\.{first})"
    alone += "".join(rf"(?<!\b{qualifier} {first})" for qualifier in [*_QUALIFIERS.split(), r"avg\."])
    words = first + alone + "".join(rf"(?:[:.] |[_/. -])?{word}" for word in others)
    separator = r"""(?: ?\(%\))?['"]?(?: ?[:=]\s*|\s+(?:[|│]\s+(?=\S+\s+[|│]\s*$))?)['"]?"""
    return rf"(?i){words}{separator}{_WRAPPER}({_NUMBER}){_NO_VALUE_AFTER_ALL}"


def with_fallback(patterns: Patterns, objective: str | None) -> Patterns:
    """Returns the patterns plus a default one for the objective, unless the user wrote one for it.

    The default pattern's values count only if the run reports the objective in no other way.
    """
    if not objective or objective in patterns:
        return patterns
    return patterns | {objective: _FALLBACK + by_name(objective)}


def as_written(patterns: Patterns) -> Patterns:
    """Returns the patterns that the user wrote under `metrics`, without the objective's default one."""
    return {name: pattern for name, pattern in patterns.items() if not pattern.startswith(_FALLBACK)}


def fallback_in(patterns: Patterns) -> str | None:
    """Returns the metric whose pattern isorun added itself, to find the objective by its name, or None."""
    return next((name for name, pattern in patterns.items() if pattern.startswith(_FALLBACK)), None)


def patterns_hash(patterns: Patterns) -> str:
    """Returns a hash of the user's patterns.

    If the objective has a default pattern, a colon and the objective's name follow the hash.
    """
    written = f"{zlib.crc32(json.dumps(as_written(patterns), sort_keys=True).encode()):x}"
    return f"{written}:{fallback}" if (fallback := fallback_in(patterns)) else written
