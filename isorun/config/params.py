"""A run's params as its program gets them: with paths filled in, dotted names nested, and written as a file."""

import json
import re
from collections.abc import Mapping
from typing import Any

from isorun.model.params import Params, as_text, map_texts

_ALWAYS_FILLED = ("run_dir", "workdir")
# Matches `{workdir}` and the like, but not Hydra's `${workdir}` or Jinja's `{{workdir}}`.
FILLED_PATH = re.compile(r"(?<![${])\{(run_dir|workdir|checkpoint|(?:parent\.)+(?:dir|id))\}")
# Finds numbers such as 1e-05 in JSON, which PyYAML reads as text unless written 1.0e-05. Strings are matched only to
# skip them.
_STRING_OR_BARE_EXPONENT = re.compile(r'"(?:\\.|[^"\\])*"|(?<![\d.])(\d+)(e[-+]\d+)')
_ESCAPED_PAIR = re.compile(r"\\\\|(\\ud[89ab]..\\ud[c-f]..)")


def with_paths(params: Params, paths: Mapping[str, str]) -> Params:
    """Returns the params with their path placeholders filled in.

    If a param is itself called `run_dir` or `workdir`, then that placeholder in the other params stands for this
    param's value.
    """
    own: dict[str, str] = {
        name: _with_paths_filled_in(as_text(params[name]), paths) for name in _ALWAYS_FILLED if name in params
    }
    return {
        name: _with_paths_filled_in(value, paths if name in own else {**paths, **own}) for name, value in params.items()
    }


def path_placeholders_in(text: str) -> list[str]:
    """Returns the `{run_dir}` and `{workdir}` placeholders in the text."""
    return [found[0] for found in FILLED_PATH.finditer(text) if found[1] in _ALWAYS_FILLED]


def _with_paths_filled_in(value: Any, paths: Mapping[str, str]) -> Any:
    """Returns a param's value with `{run_dir}` and the other path placeholders replaced."""
    return map_texts(value, lambda text: FILLED_PATH.sub(lambda name: paths.get(name[1], name[0]), text))


def mapping_of(name: str, params: Mapping[str, Any]) -> str | None:
    """Returns the name of the dict param that a dotted name points into, or None.

    For `optim.lr` it is `optim`, if that param's value is a dict.
    """
    starts = (name[:at] for at, character in enumerate(name) if character == ".")
    return next((start for start in starts if isinstance(params.get(start), dict)), None)


def nested(params: Params) -> Params:
    """Returns the params with each dotted name moved into the mapping that it names.

    Raises ValueError if a dotted name leads through something that is no mapping.
    """
    inner = {name: start for name in params if "." in name and (start := mapping_of(name, params))}
    result = {name: value for name, value in params.items() if name not in inner}
    for name in sorted(inner, key=len):
        result[inner[name]] = _with_item(result[inner[name]], name[len(inner[name]) + 1 :], params[name], name)
    return result


def _with_item(holder: Any, path: str, value: Any, name: str) -> Any:
    """Returns a copy of a mapping or list with the value set at a dotted path, such as `optim.lr`."""
    key, _, rest = (path, "", "") if isinstance(holder, dict) and path in holder else path.partition(".")
    if isinstance(holder, list) and key.isdecimal() and int(key) < len(holder):
        item = _with_item(holder[int(key)], rest, value, name) if rest else value
        return [*holder[: int(key)], item, *holder[int(key) + 1 :]]
    if not isinstance(holder, dict | None):
        raise ValueError(f"`{name}` cannot be set, since `{name.removesuffix('.' + path)}` has no item `{key}`")
    holder = holder or {}
    return holder | {key: _with_item(holder.get(key), rest, value, name) if rest else value}


def as_file(params: Params) -> str:
    """Returns the params as JSON text that PyYAML also reads correctly.

    Many scripts load every config file with PyYAML, even a JSON one.
    """
    text = _STRING_OR_BARE_EXPONENT.sub(
        lambda match: f"{match[1]}.0{match[2]}" if match[1] else match[0], json.dumps(params)
    )
    return _ESCAPED_PAIR.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text)


def as_wandb_config(params: Params) -> str:
    """Returns the params as the text of a W&B sweep's config file, whose values override `wandb.config`."""
    return as_file({"wandb_version": 1} | {name: {"value": value} for name, value in params.items()})
