"""Merges `defaults`, or the keys that a stage inherits, into an experiment."""

from msgspec import structs

from isorun.config.problems import Problems
from isorun.config.tree import YamlNode, merge


def with_defaults(experiment: YamlNode, defaults: YamlNode, problems: Problems) -> YamlNode:
    """Returns an experiment merged with `defaults`, and checks that it has something to run."""
    merged = merge(_defaults_for(experiment, defaults), experiment, problems)
    if all(merged.value.get(key, YamlNode(None, 0)).value is None for key in ("entry", "command")):
        inherit = ", or `inherit: true` under `after`" if "after" in merged.value else ""
        problems.add(
            experiment.line, f"this experiment needs an `entry` (such as train.py:fit) or a `command`{inherit}"
        )
    return merged


def _defaults_for(experiment: YamlNode, defaults: YamlNode) -> YamlNode:
    """Returns `defaults` without the keys that conflict with those that the experiment sets itself.

    For example, the default `entry` is dropped if the experiment has a `command`.
    """
    own = experiment.value
    kept = dict(defaults.value)
    if "command" in own:
        kept.pop("entry", None)
    if "entry" in own:
        kept.pop("command", None)
    if "command" in own or ("entry" in own and not own["entry"].text.endswith(".py")):
        kept.pop("args", None)
    if "entry" in own and not own["entry"].text.endswith(".py"):
        kept.pop("config_file", None)
        if _value_of_key(kept.get("resume"), "args"):
            del kept["resume"]
    fixed = _names_in(own.get("params"))
    searched = _names_in(_value_of_key(own.get("search"), "space"))
    if "grid" in kept:
        kept["grid"] = _without_keys(kept["grid"], fixed | searched)
    if space := _value_of_key(kept.get("search"), "space"):
        narrowed = _without_keys(space, fixed | _names_in(own.get("grid")))
        kept["search"] = structs.replace(kept["search"], value=kept["search"].value | {"space": narrowed})
    if "seed" in fixed:
        kept.pop("seeds", None)
    return YamlNode(kept, defaults.line)


def _value_of_key(node: YamlNode | None, name: str) -> YamlNode | None:
    """Returns the value under a key of a YAML mapping, or None."""
    return node.value.get(name) if node and isinstance(node.value, dict) else None


def _names_in(node: YamlNode | None) -> set[str]:
    return set(node.value) if node and isinstance(node.value, dict) else set()


def _without_keys(node: YamlNode, names: set[str]) -> YamlNode:
    if not isinstance(node.value, dict):
        return node
    return structs.replace(node, value={name: child for name, child in node.value.items() if name not in names})
