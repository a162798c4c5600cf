"""`after`: the order of experiments that follow each other, what they inherit, and their `{parent...}` placeholders."""

import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from isorun.config.problems import Problems, brief, listing, suggest
from isorun.config.schema import AfterKeys
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.tree import YamlNode
from isorun.model.params import texts_in
from isorun.model.plan import After
from isorun.study.stages import PARENT_PLACEHOLDER, seen_from_child

# The keys that `inherit: true` does not copy. Params come from the parent's run instead, and the stage decides for
# itself which runs to make or stop.
_NOT_INHERITED = ("name", "after", "params", "grid", "cases", "search", "seeds", "exclude", "early_stop")
# Matches `{parent...}` placeholders, and misspellings such as `{parent_dir}` so that they can be reported.
_MEANT_FOR_PARENT = re.compile(PARENT_PLACEHOLDER.pattern + r"|(?<![${])\{parent[-_ ]?(?:dir|id)\}")
_TEMPLATES = ("command", "args", "cwd", "env", "resume")


class WrittenStage(NamedTuple):
    """An experiment with `after`, before its parent is known."""

    node: YamlNode
    name: str | None  # None if the name will be taken from the entry
    after: After
    line: int


def read_after(node: YamlNode, problems: Problems) -> After | None:
    if isinstance(node.value, list):
        problems.add(node.line, "`after` names one experiment; give several the same `name` to follow them all")
        return None
    if not isinstance(node.value, dict):
        return After(node.text)
    section = Section(node, AfterKeys, problems)
    return After(section["name"].text, section.get("top"), section.get("inherit")) if "name" in section else None


def in_order(stages: Sequence[WrittenStage], others: set[str], problems: Problems) -> list[WrittenStage]:
    """Sorts stages so that each comes after the stage that its `after` names.

    `others` holds the names of the experiments without `after`. Unknown names and cycles are reported.
    """
    names = {*others, *(stage.name for stage in stages if stage.name)}
    for stage in (stage for stage in stages if stage.after.name not in names):
        hint = suggest(stage.after.name, names, "give that experiment a `name`")
        problems.add(stage.line, f"`after` names `{brief(stage.after.name)}`, which is no experiment{hint}")
    parents = ([at for at, other in enumerate(stages) if other.name == stage.after.name] for stage in stages)
    try:
        return [stages[at] for at in graphlib.TopologicalSorter(dict(enumerate(parents))).static_order()]
    except graphlib.CycleError as error:
        circle = [stages[at] for at in error.args[1][1:]]
        names_in_circle = listing(stage.name or "" for stage in circle)
        problems.add(circle[0].line, f"the `after` of {names_in_circle} goes round in a circle; remove one")
        return []


def what_child_sees(stage: WrittenStage, defaults: YamlNode, parent: YamlNode, space: Space) -> str:
    """Returns a string that is equal for two parent experiments if they pass the same things to `stage`.

    Such parents share one Stage. Otherwise, in a chain with two experiments under each name, the number of stages would
    double at every step.
    """
    taken = inherited_keys(parent) if stage.after.inherit else defaults
    keys = [stage.node.plain(), taken.plain()]
    known = set(parent_placeholders_for(space))
    used = {found[0][1:-1] for text in texts_in(keys) for found in PARENT_PLACEHOLDER.finditer(text)}
    seen: list[object] = [taken.plain(), sorted(used & known)]
    # Unless `seeds` is a list, isorun chooses the seeds, and its choice depends on how many stages come before.
    seeds = stage.node.value.get("seeds") or taken.value.get("seeds")
    if seeds and not isinstance(seeds.value, list):
        seen.append(space.depth)
    if stage.after.inherit:
        seen += [space.names, sorted(space.in_every_run), space.is_seeded]
    if any("batch" in own for own in keys):
        # `batch` is later checked against the values of inherited params, so parents that differ in those values cannot
        # share a Stage.
        seen += map(space.values, space.names)
    return repr(seen)


def inherited_keys(parent: YamlNode) -> YamlNode:
    """Returns the parent experiment's keys that a stage with `inherit: true` takes over."""
    kept = {key: node for key, node in parent.value.items() if key not in _NOT_INHERITED}
    rules = parent.value.get("early_stop")
    # A stage inherits only the `time` of `early_stop`, since its script might train for ever without that limit.
    if rules and isinstance(rules.value, dict) and "time" in rules.value:
        kept["early_stop"] = structs.replace(rules, value={"time": rules.value["time"]})
    return YamlNode(
        {key: _shift_parent_placeholders(node) if key in _TEMPLATES else node for key, node in kept.items()},
        parent.line,
    )


def _shift_parent_placeholders(node: YamlNode) -> YamlNode:
    """Returns the node with each `{parent.X}` rewritten as `{parent.parent.X}`.

    A stage that inherits the node then still refers to the same run.
    """
    if isinstance(node.value, dict):
        return structs.replace(node, value={key: _shift_parent_placeholders(item) for key, item in node.value.items()})
    if isinstance(node.value, list):
        return structs.replace(node, value=list(map(_shift_parent_placeholders, node.value)))
    text = seen_from_child(node.text)
    return structs.replace(node, value=text, text=text) if text != node.text else node


def with_own_params(after: After, section: Section, space: Space) -> After:
    """Returns `after` with its `own_params` and `once_per_setting` filled in.

    `own_params` names the params that the stage sets itself, except plain copies of `{parent.params.NAME}`.
    `once_per_setting` is true if the stage inherits and has its own `seeds`: it then follows each of the parent's
    settings, and not each run.
    """
    own = (name for name in space.own_names if space.fixed.get(name) != f"{{parent.params.{name}}}")
    return structs.replace(after, once_per_setting=after.inherit and "seeds" in section, own_params=frozenset(own))


def parent_placeholders(space: Space) -> Iterator[str]:
    """Yields the names of the `{parent...}` placeholders that a stage may use, except `{parent.best...}`."""
    return parent_placeholders_for(space.parent)


def parent_placeholders_for(parent: Space | None) -> Iterator[str]:
    """Yields the `{parent...}` placeholders that a stage after this experiment may use."""
    prefix = "parent."
    while parent:
        yield from (prefix + name for name in ("dir", "id", *(f"params.{param}" for param in parent.names)))
        prefix = f"{prefix}parent."
        parent = parent.parent


def parents_best_in(section: Section) -> tuple[str, ...]:
    """Returns the names of the `{parent.best...}` placeholders that the experiment uses.

    An example is `parent.best.step`. Their metric names can be checked only once the parent has run.
    """
    written = [section[key].plain() for key in (*_TEMPLATES, "params", "grid", "cases") if key in section]
    found = (placeholder for text in texts_in(written) for placeholder in PARENT_PLACEHOLDER.finditer(text))
    return tuple(sorted({placeholder[0][1:-1] for placeholder in found if placeholder[2].startswith("best.")}))


def valid_best_placeholders(section: Section, space: Space) -> list[str]:
    """Returns the experiment's `parent.best.*` placeholders, except those that go back more stages than there are."""
    return [name for name in parents_best_in(section) if name.partition("best.")[0].count(".") <= space.depth]


def check_parent_placeholders(section: Section, space: Space, params: Mapping[str, object]) -> None:
    """Checks the `{parent...}` placeholders in the values of params.

    Those in `command`, `args`, `cwd`, `env` and `resume` are checked by `program.check_placeholders`.
    """
    known = {*parent_placeholders(space), *valid_best_placeholders(section, space)}
    for param, value in params.items():
        for found in (match for text in texts_in(value) for match in _MEANT_FOR_PARENT.finditer(text)):
            if (name := found[0][1:-1]) not in known:
                hint = suggest(
                    name, known, "there are `parent.dir`, `parent.id`, `parent.params.NAME` and `parent.best.NAME`"
                )
                section.problems.add(space.line_of(param), f"`{{{brief(name)}}}` in `{param}` is not known{hint}")
