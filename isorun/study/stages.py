"""Builds the runs and searches of a stage (an experiment with `after`) for one parent run.

It fills in `{parent...}` placeholders, and finds which of the parent's files they refer to.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from isorun.model.history import SweepHistory
from isorun.model.params import Params, as_text, map_texts, texts_in
from isorun.model.plan import Experiment, Run, Search, Stage
from isorun.study.search_settings import is_allowed

# `{parent.parent.dir}` is the folder of the parent's parent.
PARENT_PLACEHOLDER = re.compile(r"(?<![${])\{((?:parent\.)+)([^{}]*)\}")
_PLAIN_PATH = re.compile(r"(?:/\.?(?=/))*/([\w./-]*)")


def runs_after(stage: Stage, parent: Run) -> list[Run]:
    """Returns a stage's runs for one parent."""
    points = (_params_after(stage, parent, point) for point in stage.points)
    return [
        Run.of(stage.experiment, point, parent)
        for point in points
        if is_allowed(stage.experiment, stage.excludes, point)
    ]


def searches_after(stage: Stage, parent: Run) -> list[Search]:
    """Returns a stage's searches for one parent."""
    return [
        structs.replace(search, fixed=_params_after(stage, parent, search.fixed), parent=parent)
        for search in stage.searches
    ]


def cleaned_ancestor(experiment: Experiment, params: Params, parent: Run | None, history: SweepHistory) -> str | None:
    """Returns the id of an ancestor run whose needed files `isorun clean` has deleted, or None.

    The needed files are those that `{parent...}` placeholders in `experiment` and `params` refer to.
    """
    if not (parent and history.has_deletions):
        return None
    for ancestor, path in _ancestors_paths(experiment, params, parent):
        deleted = history.runs[ancestor.id].deleted
        if any(path.startswith(gone) or gone.startswith(path) for gone in deleted):
            return ancestor.id
    return None


def _ancestors_paths(experiment: Experiment, params: Params, parent: Run) -> Iterator[tuple[Run, str]]:
    """Yields each ancestor that a `{parent...}` placeholder refers to, with a path in its folder.

    `{parent.dir}/model.pt` gives `model.pt`. The path ends at the first special character, such as `*` or `{`. An empty
    path means the whole folder.
    """
    resume = [list(experiment.resume.args), experiment.resume.params] if experiment.resume else []
    written = [params, list(experiment.program.words), experiment.cwd, experiment.env, resume]
    for text in texts_in(map_texts(written, lambda text: _with_parent_params(text, parent))):
        for placeholder in PARENT_PLACEHOLDER.finditer(text):
            ancestor = parent
            for _ in range(placeholder[1].count(".") - 1):
                ancestor = ancestor.parent or ancestor
            # A program that gets `{parent.id}` could find any file of that run, so the whole folder counts.
            path = _PLAIN_PATH.match(text, placeholder.end()) if placeholder[2] == "dir" else None
            yield ancestor, path[1] if path else ""


def _params_after(stage: Stage, parent: Run, own: Params) -> Params:
    """Returns the params of a stage's run: its own, over those that it inherits from its parent."""
    own = dict(map_texts(own, lambda text: _with_parent_params(text, parent)))
    if not stage.after.inherit:
        return own
    kept = {name: value for name, value in parent.params.items() if name != "seed" or not stage.after.once_per_setting}
    return dict(_merged(map_texts(kept, seen_from_child), own))


def seen_from_child(text: str) -> str:
    """Rewrites a run's `{parent.X}` placeholders as its child would write them: `{parent.parent.X}`."""
    return PARENT_PLACEHOLDER.sub(lambda match: f"{{parent.{match[0][1:]}", text)


def _with_parent_params(text: str, parent: Run) -> Any:
    """Replaces `{parent.params.X}` and `{parent.best.X}` in a text with their values.

    `{parent.dir}` and `{parent.id}` stay, so that a run's id does not depend on where the output folder is.
    """

    def value_of(placeholder: re.Match[str]) -> Any:
        if placeholder[2].startswith("best."):
            return parent.best_value(placeholder[0][1:-1])
        if not placeholder[2].startswith("params."):
            return placeholder[0]
        return ancestor_params(parent, placeholder[1].count(".")).get(placeholder[2].removeprefix("params."))

    if whole := PARENT_PLACEHOLDER.fullmatch(text):
        return value_of(whole)
    return PARENT_PLACEHOLDER.sub(lambda match: as_text(value_of(match)), text)


def ancestor_params(parent: Run, generations: int) -> Params:
    """Returns the params of the ancestor `generations` up, where 1 is `parent`.

    Placeholders are rewritten for a child of `parent`: `{run_dir}` becomes `{parent.dir}`, and so on.
    """
    params = parent.params if generations == 1 or not parent.parent else ancestor_params(parent.parent, generations - 1)
    return dict(map_texts(params, lambda text: seen_from_child(text).replace("{run_dir}", "{parent.dir}")))


def _merged(base: Any, over: Any) -> Any:
    """Returns `base` with `over` laid on top. Nested mappings are merged key by key."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {name: _merged(base.get(name), value) for name, value in over.items()}
