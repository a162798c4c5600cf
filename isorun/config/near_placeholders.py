"""Finds text such as `{rundir}` that looks like a placeholder but will not be filled in.

It gets a note and not an error, since the braces could be intended, as in a prompt template.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from isorun.config.params import FILLED_PATH
from isorun.config.placeholders import BUILT_IN, UNLESS_A_PARAM
from isorun.config.problems import brief
from isorun.model.params import Params, texts_in
from isorun.model.plan import Experiment, Sweep

# Matches `{name}`, but not Hydra's `${name}` or Jinja's `{{name}}`.
_BRACED = re.compile(r"(?<![${])\{ ?([\w.-]+) ?\}")
_PATHS = ("run_dir", "workdir", "parent.dir")


def near_placeholders(sweep: Sweep) -> list[str]:
    """Returns a note for each piece of text that looks like a placeholder but is not one."""
    notes = dict.fromkeys(_notes_for_sweep_env(sweep))
    seen: set[tuple[Experiment, str]] = set()
    for experiment, params in _all_params(sweep):
        for name, value in params.items():
            for text in texts_in(value):
                if "{" in text and (experiment, text) not in seen:
                    seen.add((experiment, text))
                    notes |= dict.fromkeys(_notes_for_param(experiment, params, name, text))
    return list(notes)


def _all_params(sweep: Sweep) -> Iterator[tuple[Experiment, Params]]:
    """Yields (experiment, params) for each run, each stage's combinations of params, and each search.

    A searched param's value is the list of its choices, which is empty for a range.
    """
    yield from ((run.experiment, run.params) for run in sweep.runs)
    yield from ((stage.experiment, point) for stage in sweep.stages for point in stage.points)
    for search in [*sweep.searches, *(search for stage in sweep.stages for search in stage.searches)]:
        choices: dict[str, Any] = {axis.name: list(getattr(axis, "choices", ())) for axis in search.axes}
        yield search.experiment, search.fixed | choices


def _notes_for_param(experiment: Experiment, params: Params, name: str, text: str) -> Iterator[str]:
    """Yields a note for each `{word}` in a param's value that looks like a placeholder but is not filled in."""
    for found in _BRACED.finditer(text):
        word = found[1]
        if FILLED_PATH.fullmatch(found[0]) or (experiment.after and word.startswith("parent.")):
            continue
        if word not in _PATHS and word in (*params, *BUILT_IN, *UNLESS_A_PARAM):
            fix = "only paths are filled in a param, so put that text in `args` or `command`"
        elif close := _closest_name(word, _PATHS):
            fix = f"did you mean `{{{close}}}`?"
        else:
            continue
        yield f"{experiment.name}: `{brief(name)}` passes `{found[0]}` as text; {fix}"


def _notes_for_sweep_env(sweep: Sweep) -> Iterator[str]:
    for name, value in sweep.env.items():
        for found in _BRACED.finditer(value):
            if _closest_name(found[1], (*BUILT_IN, *UNLESS_A_PARAM)):
                yield f"`env`: {name} passes `{found[0]}` as text; placeholders are filled in an experiment's own `env`"


def _closest_name(word: str, names: Iterable[str]) -> str | None:
    """Returns the name that a word is probably a misspelling of, or None."""
    return next(iter(difflib.get_close_matches(word.lower(), list(names), n=1, cutoff=0.75)), None)
