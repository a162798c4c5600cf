"""Placeholders in commands, arguments, folders and variables. A value is never split, globbed or expanded."""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from isorun.config.params import nested
from isorun.model.params import Params, as_text
from isorun.model.plan import FlagStyle

MANY_WORDS = ("flags", "other_flags", "overrides")
ALL_PARAMS = (*MANY_WORDS, "params_file")
BUILT_IN = (*ALL_PARAMS, "run_dir", "workdir", "python")
# These placeholders are built in too, but a param of the same name takes their place.
UNLESS_A_PARAM = ("run_id", "experiment", "attempt")

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_PLAIN_FOR_HYDRA = re.compile(r"[\w./@+-]+", re.ASCII)
_OVERRIDE = re.compile(r"(\+{0,2}\w[\w./@-]*=)(.+)", re.DOTALL)
_UNQUOTED_FOR_HYDRA = re.compile(r"([\w/:+.$%*@?| -]|\\.|\$\{[^}]*\})*", re.ASCII)
# Matches a value that Hydra parses itself: a list, a mapping, quoted text or a function.
_HYDRAS_OWN_GRAMMAR = re.compile(r"""[\[{'"]|\w+\(.*\)$""")
_TYPED_BY_HYDRA = re.compile(r"[-+]?([0-9.][0-9_.e+-]*|inf|nan)|true|false|null", re.IGNORECASE)


def names_in(template: str) -> Iterator[str]:
    """Yields the name of each `{placeholder}` in a text. Raises ValueError for a lone brace."""
    for piece in _PIECE.finditer(template):
        if piece[1] is not None:
            yield piece[1]
        elif len(piece[0]) == 1:
            raise ValueError(f"a lone `{piece[0]}` is not a placeholder; write `{piece[0] * 2}` for a brace")


def escape(text: str) -> str:
    """Doubles the braces in a text, so that none is taken for a placeholder."""
    return text.replace("{", "{{").replace("}", "}}")


class Placeholders(Struct, frozen=True):
    """What the placeholders stand for in one attempt."""

    params: Params
    switches: frozenset[str]
    style: FlagStyle
    built_in: Mapping[str, str]
    uses_hydra: bool = False

    def text(self, template: str) -> str:
        """Returns the template with its placeholders filled in."""
        return _PIECE.sub(lambda piece: piece[0][0] if piece[1] is None else self._value(piece[1]), template)

    def words(self, templates: Sequence[str]) -> list[str]:
        """Returns the command-line words that these templates expand to."""
        words = []
        for template in templates:
            words += self._other_flags(templates) if template == "{other_flags}" else self._expand_word(template)
        return words

    def _other_flags(self, templates: Sequence[str]) -> list[str]:
        """Returns the flags of the params that no placeholder in these templates names."""
        named = {name for template in templates for name in names_in(template)}
        return [flag for name in self.params if name not in named for flag in self._flag_words(name)]

    def _value(self, name: str) -> str:
        """Returns the text for one placeholder.

        A param that this run lacks counts as None. That happens in a stage whose parent runs have different params.
        """
        if name in self.built_in:
            return self.built_in[name]
        return str(self._param(name)) if self.style.values == "python" else as_text(self._param(name))

    def _param(self, name: str) -> object:
        """Returns a param's value. For a dict such as `optim`, params such as `optim.lr` are merged into it."""
        value = self.params.get(name)
        return nested(self.params).get(name, value) if isinstance(value, dict) else value

    def _expand_word(self, template: str) -> list[str]:
        """Returns the command-line words for one word of a template. `{flags}` gives many."""
        is_python = self.style.values == "python"
        if template == "{overrides}" and is_python:
            return [f"{name}={value}" for name, value in nested(self.params).items()]
        if template == "{overrides}":
            return [f"{name}={_as_hydra_value(value)}" for name, value in self.params.items()]
        if template == "{flags}":
            return [
                flag for name in (nested(self.params) if is_python else self.params) for flag in self._flag_words(name)
            ]
        if template[1:-1] in self.switches and template[0] + template[-1] == "{}":
            return self._flag_words(template[1:-1])
        override = _OVERRIDE.fullmatch(template)
        if override and not is_python and (self.uses_hydra or template.startswith("+")):
            return [self.text(override[1]) + self._for_hydra(override[2])]
        return [self.text(template)]

    def _for_hydra(self, template: str) -> str:
        """Fills in the placeholders in the value of a Hydra override, such as `{lr}` in `optim.lr={lr}`.

        The result is quoted only if Hydra could not parse it otherwise, so that a param such as "[1,2]" still reaches
        Hydra as a list.
        """
        name = template[1:-1]
        if template == f"{{{name}}}" and name not in self.built_in and isinstance(self.params.get(name), dict | list):
            return _as_hydra_value(self._param(name))
        text = self.text(template)
        needs_no_quotes = _UNQUOTED_FOR_HYDRA.fullmatch(text) or _HYDRAS_OWN_GRAMMAR.match(text)
        return text if needs_no_quotes or not list(names_in(template)) else _as_hydra_value(text)

    def _flag_words(self, name: str) -> list[str]:
        """Returns the command-line words that pass one param, such as `--lr=0.1`."""
        style = self.style
        value = self._param(name) if style.values == "python" else self.params.get(name)
        spelled = name.replace("_", "-") if style.dashes else name
        if name in self.switches or (isinstance(value, bool) and style.booleans == "switch"):
            return [f"--{spelled}"] if value else []
        if value is None and style.values == "json":
            return []
        if isinstance(value, bool) and style.booleans == "negated":
            group, dot, last = spelled.rpartition(".")  # tyro spells it `--model.no-bias`, and not `--no-model.bias`
            return [f"--{spelled}" if value else f"--{group}{dot}no-{last}"]
        if isinstance(value, list) and style.lists == "words":
            return [f"--{spelled}", *map(self._as_command_line_text, value)]
        if isinstance(value, list) and style.lists == "commas":
            value = ",".join(map(self._as_command_line_text, value))
        texts = map(
            self._as_command_line_text, value if isinstance(value, list) and style.lists == "repeated" else [value]
        )
        if style.separator == "=":
            return [f"--{spelled}={text}" for text in texts]
        return [word for text in texts for word in (f"--{spelled}", text)]

    def _as_command_line_text(self, value: object) -> str:
        """Returns a value as it is written on the command line."""
        is_python = self.style.values == "python" or (isinstance(value, bool) and self.style.booleans == "python")
        return str(value) if is_python else as_text(value)


def _as_hydra_value(value: object) -> str:
    """Returns a value as it must be written in a Hydra override.

    Text such as `a,b` or `010` is quoted, or Hydra would read a sweep or a number. A dict's keys are never quoted.
    """
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_hydra_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_hydra_value, value)) + "]"
    if isinstance(value, str) and (not _PLAIN_FOR_HYDRA.fullmatch(value) or _TYPED_BY_HYDRA.fullmatch(value)):
        # Hydra treats backslashes as escapes only before a quote, so double those before a quote or at the end of the
        # text.
        return '"' + re.sub(r'(\\*)("|\Z)', lambda end: end[1] * 2 + end[2].replace('"', '\\"'), value) + '"'
    return as_text(value)
