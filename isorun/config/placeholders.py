"""Placeholders in commands, arguments, folders and variables. A value is never split, globbed or expanded."""

import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from isorun.model.plan import FlagStyle, Params, as_text

MANY_WORDS = ("flags", "overrides")
ALL_PARAMS = (*MANY_WORDS, "params_file")
BUILT_IN = (*ALL_PARAMS, "run_dir", "workdir", "python")
UNLESS_A_PARAM = ("run_id", "experiment", "attempt")  # files that are older than these may have such a param

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_PLAIN_FOR_HYDRA = re.compile(r"[\w./@+-]+", re.ASCII)
_TYPED_BY_HYDRA = re.compile(r"[-+]?([0-9.][0-9_.e+-]*|inf|nan)|true|false|null", re.IGNORECASE)


def names_in(template: str) -> Iterator[str]:
    for piece in _PIECE.finditer(template):
        if piece[1] is not None:
            yield piece[1]
        elif len(piece[0]) == 1:
            raise ValueError(f"a lone `{piece[0]}` is not a placeholder; write `{piece[0] * 2}` for a brace")


def escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


class Placeholders(Struct, frozen=True):
    """What the placeholders stand for in one attempt."""

    params: Params
    switches: frozenset[str]
    style: FlagStyle
    built_in: Mapping[str, str]

    def text(self, template: str) -> str:
        return _PIECE.sub(lambda piece: piece[0][0] if piece[1] is None else self._value(piece[1]), template)

    def words(self, templates: Iterable[str]) -> list[str]:
        return [word for template in templates for word in self._words(template)]

    def _value(self, name: str) -> str:
        """A param that only some parents have is null for the others."""
        return self.built_in[name] if name in self.built_in else as_text(self.params.get(name))

    def _words(self, template: str) -> list[str]:
        if template == "{overrides}":
            return [f"{name}={_override(value)}" for name, value in self.params.items()]
        if template == "{flags}":
            return [flag for name in self.params for flag in self._flag(name)]
        if template[1:-1] in self.switches and template[0] + template[-1] == "{}":
            return self._flag(template[1:-1])
        return [self.text(template)]

    def _flag(self, name: str) -> list[str]:
        value, style = self.params.get(name), self.style
        spelled = name.replace("_", "-") if style.dashes else name
        if name in self.switches or (isinstance(value, bool) and style.booleans == "switch"):
            return [f"--{spelled}"] if value else []
        if value is None:
            return []
        if isinstance(value, bool) and style.booleans == "negated":
            group, dot, last = spelled.rpartition(".")  # tyro negates the last part
            return [f"--{spelled}" if value else f"--{group}{dot}no-{last}"]
        if isinstance(value, list) and style.lists == "words":
            return [f"--{spelled}", *map(self._word, value)]
        if isinstance(value, list) and style.lists == "commas":
            value = ",".join(map(self._word, value))
        texts = map(self._word, value if isinstance(value, list) and style.lists == "repeated" else [value])
        if style.separator == "=":
            return [f"--{spelled}={text}" for text in texts]
        return [word for text in texts for word in (f"--{spelled}", text)]

    def _word(self, value: object) -> str:
        return str(value) if isinstance(value, bool) and self.style.booleans == "python" else as_text(value)


def _override(value: object) -> str:
    """A value in Hydra's override grammar, where `a,b` is a sweep, `010` a number and keys take no quotes."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_override, value)) + "]"
    if isinstance(value, str) and (not _PLAIN_FOR_HYDRA.fullmatch(value) or _TYPED_BY_HYDRA.fullmatch(value)):
        # Backslashes count as escapes only in front of a quote, the closing one included.
        return '"' + re.sub(r'(\\*)("|\Z)', lambda end: end[1] * 2 + end[2].replace('"', '\\"'), value) + '"'
    return as_text(value)
