"""W&B's `program` and `command`, as an experiment's `entry` and `args`, or its `command`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from isorun.config.params import mapping_of
from isorun.config.placeholders import escape
from isorun.config.tree import YamlNode, string
from isorun.config.wandb.reading import Reading
from isorun.model.params import Params

_USUAL = ("${env}", "${interpreter}", "${program}", "${args}")
_INTERPRETERS = ("${interpreter}", "python", "python3")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_FLAG_STYLES: dict[str, Params] = {
    "${args}": {"booleans": "python"},
    "${args_no_equals}": {"booleans": "python", "separator": " "},
    "${args_no_boolean_flags}": {"booleans": "switch"},
}
_HYDRA_PREFIXES = {"${args_no_hyphens}": "", "${args_append_hydra}": "+", "${args_override_hydra}": "++"}


def convert(top: dict[str, YamlNode], values: dict[str, list[Any]], reading: Reading) -> Params:
    """Converts a W&B sweep's `command` to experiment keys.

    `values` holds each param's values, or the bounds of its range.
    """
    node = top.get("command") or top.get("program") or YamlNode(None, 1)
    if "command" in top and not node.children:
        reading.problems.stop(node.line, f"`command` must be a list of words, not {node.describe()}")
    words = [word.text for word in node.children] if "command" in top else list(_USUAL)
    if "program" not in top and "${program}" in words:
        reading.note(node, "it names no `program`; put yours in place of train.py")
    program = top.get("program", string("train.py", 0)).text
    words = [word.replace("${program}", program) for word in words if word not in ("${env}", "/usr/bin/env")]
    keys: Params = {}
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        keys.setdefault("env", {})[assignment[1]] = escape(assignment[2])
        del words[0]
    for word in words:
        keys |= {"flags": _FLAG_STYLES[word]} if word in _FLAG_STYLES else {}
    # Set `values: python` only if the params hold lists, dicts or None, or booleans for Hydra. W&B passes each value as
    # Python prints it, such as None or ['a'], and isorun's JSON spelling differs only for those types.
    kinds = {type(value) for taken in values.values() for value in taken}
    has_flags, has_overrides = (any(word in macros for word in words) for macros in (_FLAG_STYLES, _HYDRA_PREFIXES))
    if (kinds & {list, dict, type(None)} and (has_flags or has_overrides)) or (bool in kinds and has_overrides):
        keys["flags"] = keys.get("flags", {}) | {"values": "python"}
    script = next((word for word in words[:3] if word not in (*_INTERPRETERS, "-u")), "")
    is_script = script.endswith(".py")
    spelled = [
        piece
        for word in words[words.index(script) + 1 if is_script else 0 :]
        for piece in _convert_word(word, node, values, reading)
    ]
    if is_script:
        return {"entry": script} | ({} if spelled == ["{flags}"] else {"args": spelled}) | keys
    # For `python -m module`, name the experiment after the module. isorun's default would be `python`, and changing
    # that default would change existing run ids.
    is_module = len(words) > 2 and words[0] in _INTERPRETERS and words[1] == "-m"
    return ({"name": words[2]} if is_module else {}) | {"command": spelled} | keys


def _convert_word(word: str, node: YamlNode, values: dict[str, list[Any]], reading: Reading) -> Iterator[str]:
    """Yields the words that replace one word of a W&B `command`, such as `{flags}` for `${args}`."""
    if word in _FLAG_STYLES:
        yield "{flags}"
    elif prefix := _HYDRA_PREFIXES.get(word):
        yield from (f"{prefix}{name}={{{name}}}" for name in _outermost(values))
    elif word in _HYDRA_PREFIXES:
        yield "{overrides}"
    elif word == "${args_json}":
        yield _json_template(node, values, reading)
    else:
        if "${" in word and word not in ("${args_json_file}", "${interpreter}"):
            reading.note(node, f"{word} is not filled in; write its value in its place")
        yield {"${args_json_file}": "{params_file}", "${interpreter}": "{python}"}.get(word) or escape(word)


def _outermost(values: dict[str, list[Any]]) -> list[str]:
    """Returns the names of the top-level params: `optim`, but not the `optim.lr` inside it."""
    firsts = {name: taken[0] for name, taken in values.items()}
    return [name for name in values if not mapping_of(name, firsts)]


def _json_template(node: YamlNode, values: dict[str, list[Any]], reading: Reading) -> str:
    """Returns a template for W&B's `${args_json}`, which passes all params as one JSON argument.

    A placeholder is filled with JSON, except that a string gets no quotes, so the template adds them.
    """
    items = []
    for name in _outermost(values):
        taken = values[name]
        texts = [value for value in taken if isinstance(value, str)]
        is_plain = len(texts) in (0, len(taken)) and all(
            json.dumps(text, ensure_ascii=False)[1:-1] == text for text in texts
        )
        if not is_plain:
            reading.note(
                node, f"`{name}` may come out wrong in the JSON argument; have the script read {{params_file}}"
            )
        items.append(
            f'{escape(json.dumps(name))}: "{{{name}}}"' if texts else f"{escape(json.dumps(name))}: {{{name}}}"
        )
    return "{{" + ", ".join(items) + " }}"
