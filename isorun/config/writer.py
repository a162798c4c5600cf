"""Writes YAML that isorun reads back to the same values."""

import io
from typing import Any

import yaml

from isorun.config.tree import bare


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Quotes text that isorun would read as something else. PyYAML alone would leave `1e-5` unquoted."""
    is_plain = (node := bare(text, 0)).value == text and not node.doubt and text.isprintable()
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)


def as_yaml(mapping: dict[str, Any], *, compact: bool = False, flow: bool = False) -> str:
    """Returns a mapping as YAML.

    `compact` writes each innermost list or mapping on one line. `flow` writes the whole mapping on one line.
    """
    style = None if compact else flow
    text = yaml.dump(
        mapping, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=style, width=1 << 30
    )
    return text.rstrip("\n")


def as_node(value: Any) -> yaml.Node:
    """Returns a Python value as a PyYAML node, which is not isorun's `YamlNode`."""
    return _Dumper(io.StringIO(), sort_keys=False).represent_data(value)
