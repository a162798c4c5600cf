"""`config_file`: a script's own YAML or JSON file, with params set by their dotted paths.

The file is edited as a tree of PyYAML nodes, and is not loaded into Python values. So every value that no param sets
keeps its spelling and its tag, such as `!path`, and the script reads it as before.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from isorun.config import values
from isorun.config.params import as_file
from isorun.config.problems import brief, suggest
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.tree import bare
from isorun.config.writer import as_node
from isorun.model.params import Params
from isorun.model.plan import ConfigFile
from isorun.worker.files.kinds import CONFIG_SUFFIXES

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
_STANDARD = "tag:yaml.org,2002:"
_INCLUDE = re.compile(r"(?i)base|extend|includ|inherit|import|parent|default")
_DEEPEST_SUGGESTED = 8


def read_config_file(section: Section, workdir: Path, passed_otherwise: frozenset[str]) -> ConfigFile | None:
    """Returns an experiment's `config_file` setting, or None.

    The file itself is not opened. `passed_otherwise` names the params that reach the program another way, and so need
    not be in that file.
    """
    path = section.parsed("config_file", values.expand_path)
    return ConfigFile(workdir / path, passed_otherwise) if path else None


def check_paths(section: Section, space: Space, config: ConfigFile, resume_params: Params, seed_param: str) -> None:
    """Checks that each param names a key that the `config_file` has."""
    try:
        base = _with_params(_read(config.path), resume_params, config)
    except ValueError as error:
        section.complain("config_file", f"`config_file`: {error}")
        return
    for name in space.names:
        try:
            for value in [value for value in space.values(name) if isinstance(value, dict)] or [{}]:
                _with_params(base, {(seed_param or name) if name == "seed" else name: value}, config)
        except ValueError as error:
            section.problems.add(space.line_of(name), str(error))


def with_params(config: ConfigFile, params: Params, read_from: Path | None = None) -> str:
    """Returns the text of the user's config file with the params set in it.

    Raises ValueError if it cannot be read, or lacks a param.
    """
    root = _with_params(_read(read_from or config.path), params, config)
    _make_includes_absolute(root, config.path.parent, set(), is_include=False)
    if _is_json(config.path):
        return as_file(SafeConstructor().construct_document(root))
    lines = (read_from or config.path).read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True)
    # Keep the comments at the top, such as Hydra's `# @package`.
    header = itertools.takewhile(lambda line: line.isspace() or line.startswith("#"), lines)
    return "".join(line for line in header if line.endswith("\n")) + str(
        yaml.serialize(root, allow_unicode=True, width=1 << 30)
    )


def _make_includes_absolute(node: yaml.Node, folder: Path, seen: set[int], *, is_include: bool) -> None:
    """Makes the paths of included configs absolute, because the run's copy of the config lies in another folder."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for key, item in node.value:
            _make_includes_absolute(item, folder, seen, is_include=bool(_INCLUDE.search(str(key.value))))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _make_includes_absolute(item, folder, seen, is_include=is_include)
    elif (is_include or _INCLUDE.search(node.tag)) and _is_config(os.path.join(folder, node.value)):
        node.value = os.path.abspath(folder / node.value)


def _is_config(path: str) -> bool:
    return path.endswith((".py", *CONFIG_SUFFIXES)) and os.path.isfile(path)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _read(path: Path) -> yaml.Node:
    """Parses a YAML or JSON config. Raises ValueError, with a message for the user, if that fails."""
    try:
        contents = path.read_bytes()
        root = as_node(json.loads(contents)) if _is_json(path) else yaml.compose(contents, yaml.SafeLoader)
    except FileNotFoundError:
        neighbours = (other.name for other in path.parent.glob(f"*{path.suffix}"))
        hint = suggest(path.name, neighbours, "paths resolve from `workdir`")
        raise ValueError(f"there is no file {path}{hint}") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}:{line}: this is not one valid YAML document: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError(f"{path} is not YAML or JSON text; save it as UTF-8") from None
    if not isinstance(root := root or as_node({}), yaml.MappingNode):
        raise ValueError(f"{path} must be YAML or JSON that maps names to values")
    return root


def _with_params(root: yaml.Node, params: Params, config: ConfigFile) -> yaml.Node:
    """Returns a config's YAML tree with the params set in it, and leaves `root` unchanged.

    Raises ValueError if a param names a key that the config lacks, unless it is in `config.passed_otherwise`.
    """
    # Set names with fewer dots first, so that a param `optim.lr` overrides the `lr` inside a param `optim`.
    for name in sorted(params, key=lambda name: name.count(".")):
        for path, value in _leaves(name, params[name]):
            if changed := _with_item(root, path.removeprefix("+"), value, may_add=path.startswith("+")):
                root = changed
            elif name not in config.passed_otherwise:
                raise ValueError(_describe_missing(root, path, config.path.name))
    return root


def _describe_missing(root: yaml.Node, path: str, file: str) -> str:
    """Returns the error text for a param that the config lacks, with a suggestion."""
    if path.startswith("+"):
        return f"`{brief(path)}` leads through something in {file} that is no mapping; correct the name"
    hint = suggest(path, _paths_in(root, ""), f"write `+{brief(path)}` to add it")
    return f"{file} has no `{brief(path)}`{hint}"


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields (dotted path, value) for each value in a param: `optim: {lr: 1}` gives ("optim.lr", 1).

    Setting the values one by one keeps the config's other keys under `optim`. A param named `+optim` is yielded whole,
    and so replaces all those keys.
    """
    if isinstance(value, dict) and value and not path.startswith("+"):
        for key, item in value.items():
            plus = "+" if key.startswith("+") else ""
            yield from _leaves(f"{plus}{path}.{key.removeprefix('+')}", item)
    else:
        yield path, value


def _with_item(node: yaml.Node, path: str, value: Any, *, may_add: bool) -> yaml.Node | None:
    """Returns a copy of `node` with the value set at a dotted path, or None if the path leads nowhere.

    It copies because a YAML alias may share the node.
    """
    node = as_node({}) if may_add and node.tag == _NULL else node
    items = _items(node)
    key, _, rest = (path, "", "") if path in items else path.partition(".")
    if key not in items and not (may_add and isinstance(node, yaml.MappingNode)):
        return None
    new = (
        _with_item(items.get(key) or as_node({}), rest, value, may_add=may_add)
        if rest
        else _replacement_node(items.get(key), value)
    )
    if new is None:
        return None
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [*(items | {key: new}).values()])
    pairs = [(name, new if name.value == key else item) for name, item in node.value]
    is_own = any(name.value == key for name, _ in pairs)
    return yaml.MappingNode(node.tag, pairs if is_own else [*pairs, (as_node(key), new)])


def _replacement_node(old: yaml.Node | None, value: Any) -> yaml.Node:
    """Returns the YAML node that replaces `old` with `value`.

    It keeps a custom tag, as in `!path data/`, but not a tag that had no value after it, such as `!PLACEHOLDER`.
    """
    new = as_node(value)
    if not old or type(old) is not type(new) or old.value == "" or value is None:
        return new
    is_own_tag = not old.tag.startswith(_STANDARD) or old.tag.startswith(f"{_STANDARD}python/")
    # A number that replaces tagged text, such as `!ref <lr>`, loses the tag. One that replaces a tagged number keeps
    # it.
    if is_own_tag and (isinstance(value, str) or not isinstance(new, yaml.ScalarNode) or _is_number(old.value)):
        new.tag = old.tag
    return new


def _is_number(text: str) -> bool:
    return type(bare(text, 0).value) in (int, float)


def _items(node: yaml.Node) -> dict[str, yaml.Node]:
    """Returns a list's items by their index, or a mapping's by key, including those that `<<` brings in."""
    if isinstance(node, yaml.SequenceNode):
        return {str(at): item for at, item in enumerate(node.value)}
    own: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    if isinstance(node, yaml.MappingNode):
        for key, item in node.value:
            if key.tag == _MERGE:
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = _items(source) | merged
            elif isinstance(key, yaml.ScalarNode):
                own[key.value] = item
    return merged | own


def _paths_in(node: yaml.Node, prefix: str) -> Iterator[str]:
    """Yields the dotted path of each key in a config, such as `optim.lr`."""
    if prefix.count(".") < _DEEPEST_SUGGESTED:
        for key, item in _items(node).items():
            yield prefix + key
            yield from _paths_in(item, f"{prefix}{key}.")
