"""A whole W&B sweep file."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from isorun.config.problems import Problems, suggest
from isorun.config.reader import read_tree
from isorun.config.tree import YamlNode
from isorun.config.wandb import command, parameters
from isorun.config.wandb.reading import Reading
from isorun.model.params import Params

_KEYS = ("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap", "name", "description")
_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY"}
_METHODS = ("grid", "random", "bayes")
_GOALS = {"minimize": "min", "maximize": "max"}
_SUMMARIES = {"max": "best", "min": "best", "best": "best", "last": "last", "mean": "mean"}
_USUAL_RUNS = 50


class ImportedSweep(NamedTuple):
    """A W&B sweep converted to a sweep file, with notes on what differs."""

    contents: Params
    notes: list[tuple[str, str]]  # (file:line, what differs from W&B there)


def import_sweep(file: str) -> ImportedSweep:
    """Converts a W&B sweep file to isorun's, with notes on what differs."""
    problems = Problems(file)
    root = read_tree(Path(os.path.expanduser(file)), problems)
    reading = Reading(problems)
    if not (isinstance(root.value, dict) and "parameters" in root.value):
        problems.stop(root.line, "this is not a W&B sweep file, which is a mapping with `method` and `parameters`")
    top = reading.keys(root, "the file", (*_KEYS, *_VARIABLES))
    method = top["method"].text if "method" in top else ""
    if method == "custom":
        reading.note(top["method"], "a custom scheduler has no equivalent, so `bayes` takes its place")
        method = "bayes"
    if method not in _METHODS:
        problems.stop(
            top.get("method", root).line, f"`method` must be grid, random or bayes{suggest(method, _METHODS)}"
        )
    fixed, varied = parameters.convert(top.get("parameters"), reading, is_grid=method == "grid")
    values = {name: [value] for name, value in fixed.items()}
    values |= {name: axis if isinstance(axis, list) else [axis["min"], axis["max"]] for name, axis in varied.items()}
    metric = reading.keys(top.get("metric"), "`metric`", ("name", "goal", "target"))
    experiment: Params = {"name": None, **command.convert(top, values, reading)}
    experiment |= {"name": top["name"].text} if "name" in top else {}
    experiment |= {"wandb_config": True, "params": fixed or None}
    if method == "grid" or not varied:
        experiment["grid"] = varied or None
        _note_what_a_grid_lacks(top, metric, math.prod(map(len, varied.values())), reading)
    else:
        experiment["search"] = _convert_search(top, metric, method, reading) | {"space": varied}
    experiment["early_stop"] = _early_stop(top.get("early_terminate"), reading)
    contents = {
        "objective": _convert_objective(
            root, metric, reading, is_needed=bool(experiment.get("search") or experiment["early_stop"])
        ),
        "env": {"WANDB_MODE": "offline"} | {_VARIABLES[name]: top[name].text for name in _VARIABLES if name in top},
        "experiments": [_without_nulls(experiment)],
    }
    problems.raise_any()
    notes = sorted(dict.fromkeys(reading.notes), key=lambda note: note[0])
    return ImportedSweep(_without_nulls(contents), [(problems.place(line), text) for line, text in notes])


def _convert_objective(
    root: YamlNode, metric: dict[str, YamlNode], reading: Reading, *, is_needed: bool
) -> Params | None:
    """Returns the `objective` for W&B's `metric`.

    If no metric is named, it returns None, or an objective on `loss` if `is_needed`.
    """
    goal = metric["goal"].text if "goal" in metric else "minimize"
    if goal not in _GOALS:
        reading.problems.stop(metric["goal"].line, f"`goal` must be minimize or maximize{suggest(goal, _GOALS)}")
    if "name" not in metric and is_needed:
        reading.note(root, "it names no `metric`, and isorun needs an `objective`; put yours in place of `loss`")
    name = metric["name"].text if "name" in metric else "loss" if is_needed else None
    if not name:
        return None
    logged, _, summary = name.rpartition(".")  # W&B's `define_metric(summary=...)` makes names such as `loss.min`
    if not logged or summary not in _SUMMARIES:
        return {"metric": name, "goal": _GOALS[goal]}
    if summary in _GOALS.values() and summary != _GOALS[goal]:
        reading.note(metric["name"], f"runs are ranked by the best `{logged}`, and not by its worst; check `goal`")
    return {"metric": logged, "goal": _GOALS[goal], "at": _SUMMARIES[summary]}


def _convert_search(top: dict[str, YamlNode], metric: dict[str, YamlNode], method: str, reading: Reading) -> Params:
    if "run_cap" not in top:
        reading.note(
            top["method"], f"without `run_cap` W&B goes on for ever; `runs` is {_USUAL_RUNS}, and can be raised"
        )
    runs = max(1, int(reading.number(top, "run_cap", top["method"], _USUAL_RUNS)))
    target = reading.number(metric, "target", top["metric"]) if "target" in metric else None
    return _without_nulls({"runs": runs, "method": method, "target": target})


def _note_what_a_grid_lacks(top: dict[str, YamlNode], metric: dict[str, YamlNode], size: int, reading: Reading) -> None:
    """Notes that W&B's `run_cap` and `target` are dropped, since isorun makes every run of a grid."""
    if "run_cap" in top and reading.number(top, "run_cap", top["run_cap"]) < size:
        reading.note(top["run_cap"], f"a grid has no `run_cap`, so all {size:,} runs are made")
    if "target" in metric:
        reading.note(metric["target"], "a grid has no `target`, so all of its runs are made")


def _early_stop(node: YamlNode | None, reading: Reading) -> Params | None:
    """Converts W&B's `early_terminate` into the closest `early_stop`."""
    if not (node and (keys := reading.keys(node, "`early_terminate`", ("type", "min_iter", "max_iter", "s", "eta")))):
        return None
    first_band = reading.number(keys, "min_iter", node, 1)
    if "max_iter" in keys and "min_iter" not in keys:
        bands = min(reading.number(keys, "s", node, 1), 50)
        first_band = reading.number(keys, "max_iter", node) / max(reading.number(keys, "eta", node, 3), 1) ** max(
            bands, 0
        )
    warmup = max(1, int(first_band) - 1)
    reading.note(
        node, f"hyperband becomes `early_stop`, which compares with the leading run from report {warmup + 1} on"
    )
    return {"behind": 3, "warmup": warmup}


def _without_nulls(mapping: Params) -> Params:
    return {name: value for name, value in mapping.items() if value is not None}
