"""Reads a whole sweep, from a file or from Python objects."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from isorun.config import values
from isorun.config.code import CodeChecker
from isorun.config.experiments import read_experiments
from isorun.config.machines import check_ways, read_hosts, read_ray
from isorun.config.objective import read_objective
from isorun.config.problems import Problems
from isorun.config.program import split_words
from isorun.config.reader import read_tree
from isorun.config.schema import SweepKeys
from isorun.config.section import Section
from isorun.config.slurm import read_slurm
from isorun.config.tree import YamlNode, from_python
from isorun.model.plan import Sweep
from isorun.model.units import parse_duration

SweepInput = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def load(source: SweepInput, *, check_code: bool = True) -> Sweep:
    """Loads and checks a sweep from a file or from Python objects.

    Raises one UsageError that lists every problem. With `check_code=False` the training code need not exist, so results
    can still be read after it is deleted.
    """
    if isinstance(source, str | os.PathLike):
        problems = Problems(os.fspath(source))
        file = Path(os.path.expanduser(source))
        return load_tree(read_tree(file, problems), file, problems, check_code=check_code)
    script = getattr(sys.modules["__main__"], "__file__", None)
    problems = Problems("sweep")
    sweep = load_tree(from_python(source, problems), Path("sweep"), problems, check_code=check_code)
    return structs.replace(sweep, file=Path(script).resolve() if script else None)


def load_tree(root: YamlNode, file: Path, problems: Problems, *, check_code: bool = True) -> Sweep:
    """Reads a sweep from its parsed YAML. Paths in it are relative to `file`."""
    folder = file.absolute().parent
    name = file.stem
    top = Section(_as_mapping(root, problems), SweepKeys, problems)
    workdir = (folder / (top.parsed("workdir", values.expand_path) or ".")).resolve()
    if check_code and not os.path.isdir(workdir):
        top.complain("workdir", f"`workdir`: there is no folder {workdir}; it resolves from the sweep file's folder")
        check_code = False
    check_ways(root, problems)
    env = values.read_env(top)
    checker = CodeChecker(workdir, env, runs_elsewhere="ray" in top or "hosts" in top) if check_code else None
    runs, searches, stages = read_experiments(top, workdir, checker)
    sweep = Sweep(
        file=file.resolve(),
        workdir=workdir,
        output=(workdir / (top.parsed("output", values.expand_path) or f"runs/{name}")).resolve(),
        objective=read_objective(top),
        env=env,
        devices=values.read_devices(top),
        parallel=top.get("parallel"),
        busy_above=top.parsed_or_default("busy_above", values.size_or_percentage),
        release_timeout=top.parsed_or_default("release_timeout", parse_duration),
        start=top.get("start"),
        preload=None if top.get("preload") == "auto" else tuple(top.get("preload")),
        per_gpu=top.get("per_gpu"),
        notify=(split_words(top, "notify") or None) if "notify" in top else None,
        slurm=read_slurm(top),
        ray=read_ray(top),
        hosts=read_hosts(top),
        ship=tuple(top.get("ship") or ()),
        node_timeout=top.parsed_or_default("node_timeout", values.node_timeout),
        snapshot=top.get("snapshot"),
        ignore_changes=tuple(top.get("ignore_changes") or ()),
        runs=runs,
        searches=searches,
        stages=stages,
        places=top.places(),
    )
    problems.raise_any()
    return sweep


def _as_mapping(root: YamlNode, problems: Problems) -> YamlNode:
    """Returns the top level of a sweep file as a mapping, with a bare list put under `experiments`.

    Raises UsageError for a plain value or a W&B sweep file.
    """
    if isinstance(root.value, list):
        return YamlNode({"experiments": root}, root.line)
    if not isinstance(root.value, dict):
        problems.stop(root.line, "a sweep is a list of experiments, or a mapping with `experiments`; see `isorun init`")
    if {"method", "parameters"} <= root.value.keys() and "experiments" not in root.value:
        problems.stop(root.line, "this is a W&B sweep file; `isorun import FILE > exp.yaml` converts it")
    return root
