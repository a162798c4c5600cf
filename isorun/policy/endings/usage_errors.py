"""Suggests a fix when a training script rejects the arguments that isorun passed to it."""

import re
import shlex
from collections.abc import Iterator

from msgspec import structs

from isorun.model.params import Params, as_text
from isorun.model.plan import FlagStyle

_FLOAT_FOR_INTEGER = re.compile(r"'float' object cannot be interpreted as an integer|must be integers|not float")
_WANTED_AN_INTEGER = re.compile(r"invalid int value|invalid literal for int|not a valid integer|converted to Integer")
# Matches the errors with which parsers such as argparse, click, absl and Fire refuse a flag.
_REFUSAL = re.compile(
    r"(?is)(unrecognized (argument|option)|error: argument|arguments are required|not used by the HfArgumentParser"
    r"|no such option|option \S+ does not take a value|invalid value for|flags parsing error|(parsing|value) error"
    r"|could not consume|error parsing).*"
)
_ARGPARSE_TAKES_NO_VALUE = re.compile(r"ignored explicit argument")
_CLICK_TAKES_NO_VALUE = re.compile(r"does not take a value")
_UNKNOWN_FLAG = re.compile(r"(?i)unrecognized|no such option|unknown command line flag|are required|not used by")
_SEED_REFUSED = re.compile(
    r"(?i)(unrecognized|no such option|unknown|not used by|could not override).*(?<![\w.])seed\b"
    r"|\bseed is not an attribute"
)
_FROM_TYRO = re.compile(r"For full helptext")
_FROM_CLICK_OR_ABSL = re.compile(r"Invalid value for|lags parsing error")
# Matches the failure of nanoGPT's `configurator.py`, which is run by `exec` and asserts that each value has its
# default's type.
_CONFIGURATOR = re.compile(r'File "<string>", line \d+, in <module>\s+AssertionError\s*$')


def usage_hint(params: Params, style: FlagStyle | None, output: str, *, is_from_call: bool = False) -> str:
    """Returns a hint to append to the error of a script that rejected its arguments, or "".

    `style` says how params are written as flags, and is None if none are passed as flags. `is_from_call` means that the
    run came from `isorun run`, so the hint suggests `--set ...` instead of a key in the sweep file.
    """
    if "BdbQuit" in output:
        return "; a run in a sweep has no keyboard, so remove the `breakpoint()`, or use `isorun debug`"
    if hint := _integer_hint(params, output):
        return hint
    if style and (fixes := dict(_flag_fixes(params, style, output))):
        wanted = structs.asdict(style) | fixes
        usual = structs.asdict(FlagStyle())
        changed = {key: value for key, value in wanted.items() if value != usual[key] or key in fixes}
        if is_from_call:
            options = (f"--set {shlex.quote(f'flags.{key}={as_text(value)}')}" for key, value in changed.items())
            return f"; try `{' '.join(options)}`"
        keys = (
            f"{key}: {value!r}" if key == "separator" else f"{key}: {as_text(value)}" for key, value in changed.items()
        )
        return f"; try `flags: {{{', '.join(keys)}}}`"
    if "seed" in params and _SEED_REFUSED.search(output):
        key = "--set seed_param=" if is_from_call else "seed_param: "
        return f"; give the script's own name for its seed as `{key}NAME`, or `{key}false` if it takes none"
    if style and _CONFIGURATOR.search(output):
        return "; if a param's type is the cause, write it as the script's default is, such as 0.0 for 0"
    return ""


def _integer_hint(params: Params, output: str) -> str:
    """Returns a hint if the program wanted an integer and got a number such as 1e5, which is passed as 100000.0."""
    whole = {name: value for name, value in params.items() if type(value) is float and value.is_integer()}
    if _WANTED_AN_INTEGER.search(output):
        whole = {name: value for name, value in whole.items() if f"'{value}'" in output}
    elif not _FLOAT_FOR_INTEGER.search(output):
        return ""
    if not whole:
        return ""
    name = max(whole, key=whole.__getitem__)
    return f"; `{name}` was passed as {whole[name]}, so write `{name}: {int(whole[name])}` for a whole number"


def _flag_fixes(params: Params, style: FlagStyle, output: str) -> Iterator[tuple[str, str | bool]]:
    """Yields each (key, value) under `flags` that would cure the parser's error in this output."""
    if _CONFIGURATOR.search(output):
        if style.booleans != "python" and any(isinstance(value, bool) for value in params.values()):
            yield "booleans", "python"
        if style.separator != "=":
            yield "separator", "="
    if refusal := _REFUSAL.search(output):
        for name, value in params.items():
            yield from _fixes_for(name, value, style, refusal[0], output)


def _fixes_for(
    name: str, value: object, style: FlagStyle, refusal: str, output: str
) -> Iterator[tuple[str, str | bool]]:
    """Yields the `flags` settings, such as ("dashes", True), that would make the parser accept a param.

    `refusal` is the parser's error message. `output` is the text around it too, which may include a usage message that
    lists the flags.
    """
    spelled, other = (name.replace("_", "-"), name) if style.dashes else (name, name.replace("_", "-"))
    is_unknown = bool(_UNKNOWN_FLAG.search(refusal))
    if other != spelled and is_unknown and _mentions(refusal, spelled) and _mentions(output, other):
        yield "dashes", not style.dashes
        return
    is_from_tyro = bool(_FROM_TYRO.search(output))  # tyro names the value that it refuses, and not the flag
    is_named = _mentions(refusal, spelled) or _mentions(refusal, other)
    is_named = is_named or (is_from_tyro and as_text(value) in refusal.lower())
    if isinstance(value, bool) and is_named and style.booleans in ("lower", "python"):
        has_negation = _mentions(output, f"no-{spelled}") or _mentions(output, f"no-{other}")
        # click's error does not show whether `--no-x` exists, so guess `negated` (--x or --no-x). If that is wrong, the
        # script fails visibly. A wrong guess of `switch` (--x or nothing) would pass nothing for False, and the script
        # would silently use its default.
        if has_negation or is_from_tyro or _CLICK_TAKES_NO_VALUE.search(refusal):
            yield "booleans", "negated"
        elif _ARGPARSE_TAKES_NO_VALUE.search(refusal):
            yield "booleans", "switch"
    if value is False and style.booleans == "negated" and is_unknown and _mentions(refusal, f"no-{spelled}"):
        yield "booleans", "switch"
    if isinstance(value, list) and style.lists == "json" and as_text(value) in refusal and not is_unknown:
        yield "lists", "repeated" if _FROM_CLICK_OR_ABSL.search(refusal) else "words"


def _mentions(text: str, flag: str) -> bool:
    """Returns whether an error message names this flag."""
    return bool(re.search(rf"(--|'){re.escape(flag)}(?![\w-])", text))
