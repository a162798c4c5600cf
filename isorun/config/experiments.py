"""From the `experiments` of a sweep file to its runs, searches and stages."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from isorun.config import stages
from isorun.config.batch import check_sizes
from isorun.config.code import CodeChecker
from isorun.config.defaults import with_defaults
from isorun.config.experiment import read_experiment
from isorun.config.params import nested
from isorun.config.problems import brief
from isorun.config.schema import ExperimentKeys
from isorun.config.search import check_searches_differ, is_same_search, read_searches
from isorun.config.section import Section
from isorun.config.space import Space
from isorun.config.tree import YamlNode
from isorun.model.params import Params, canonical
from isorun.model.plan import After, Experiment, Run, Search, Stage

MAX_RUNS = 200_000
MAX_STAGES = 2000
MAX_PARAMS_WEIGHT = 500_000_000


class _ExperimentAsWritten(NamedTuple):
    """One experiment as the file has it: its YAML, its checked keys, and the params that it sweeps."""

    node: YamlNode  # the experiment's keys, merged with `defaults`
    section: Section
    space: Space


def read_experiments(
    sweep: Section, workdir: Path, checker: CodeChecker | None
) -> tuple[list[Run], list[Search], list[Stage]]:
    reader = _Reader(sweep, workdir, checker)
    first = []
    later = []
    for node in _experiment_nodes(sweep):
        after = node.value.get("after", reader.defaults.value.get("after"))
        if after is None or after.value is None:
            # Count the runs of every experiment before building any, so that an oversized sweep is refused early.
            first.append(reader.open(node, reader.defaults))
        elif follows := stages.read_after(after, sweep.problems):
            name = node.value.get("name", reader.defaults.value.get("name"))
            later.append(stages.WrittenStage(node, name.text if name else None, follows, after.line))
    for written in first:
        reader.add_experiment(written)
    names = {*reader.by_name, *(written.section["name"].text for written in first if "name" in written.section)}
    for stage in stages.in_order(later, names, sweep.problems):
        reader.add_stages(stage)
    check_searches_differ(reader.searches, sweep.problems, reader.search_lines)
    return list(reader.runs.values()), reader.searches, reader.stages


class _Reader:
    """Reads a file's experiments one by one, and collects their runs, searches and stages."""

    def __init__(self, sweep: Section, workdir: Path, checker: CodeChecker | None) -> None:
        self._sweep = sweep
        self._workdir = workdir
        self._checker = checker
        self._problems = sweep.problems
        self._size = self._weight = 0
        self.defaults = sweep["defaults"] if sweep.section("defaults", ExperimentKeys) else YamlNode({}, 0)
        self.runs: dict[str, Run] = {}
        self.searches: list[Search] = []
        self.stages: list[Stage] = []
        self.search_lines: dict[Experiment, int] = {}
        self.by_name: dict[str, list[tuple[Experiment, _ExperimentAsWritten]]] = {}

    def open(
        self, node: YamlNode, defaults: YamlNode, parent: Space | None = None, *, inherits: bool = False
    ) -> _ExperimentAsWritten:
        """Returns an experiment merged with its defaults, with its keys checked and its params read.

        Raises UsageError if the experiments opened so far exceed the limit on runs or on the size of their params.
        """
        merged = with_defaults(node, defaults, self._problems)
        section = Section(merged, ExperimentKeys, self._problems)
        space = Space(section, parent, inherits=inherits)
        self._size, self._weight = self._size + space.size, self._weight + space.weight
        line = section["grid"].line if "grid" in section else section.line
        if self._size > MAX_RUNS:
            count = f"{self._size:,}" if self._size < 10**18 else "over 10^18"
            self._problems.stop(
                line, f"this makes {count} runs, past the limit of {MAX_RUNS:,}; shrink the grid or the search"
            )
        if self._weight > MAX_PARAMS_WEIGHT:
            limit = f"{MAX_PARAMS_WEIGHT // 10**6} MB"
            self._problems.stop(line, f"the params of all runs are past the limit of {limit}; pass data by its path")
        return _ExperimentAsWritten(merged, section, space)

    def add_experiment(self, written: _ExperimentAsWritten) -> None:
        """Adds the runs or the searches of an experiment that has no `after`."""
        (_, section, space), experiment = written, self._read(written, None)
        if experiment and space.search:
            found = list(read_searches(space, experiment, len(self.runs)))
            # A search that `isorun run` added (only those have `kept_code`) replaces the same search from an earlier
            # call.
            if experiment.kept_code:
                self._drop_searches_like(found)
            self.searches += found
            self.search_lines[experiment], kept = section.line, len(found)
            if space.has_dotted_names:
                for search in found:
                    _check_nesting(section, search.fixed | {name: space.values(name)[0] for name in space.searched})
        else:
            kept = _add_runs(section, space, experiment, self.runs)
        if not kept:
            section.complain("exclude", "`exclude` drops every run of this experiment; narrow it")

    def _drop_searches_like(self, later: list[Search]) -> None:
        """Removes the collected searches that a search in `later` repeats.

        The `--runs` and `--time` of the latest `isorun run` call then apply.
        """
        kept = []
        for search in self.searches:
            if not any(is_same_search(search, other) for other in later):
                kept.append(search)
        self.searches = kept

    def add_stages(self, stage: stages.WrittenStage) -> None:
        """Adds the Stages for one experiment that has `after`.

        Several parent experiments can share the name that `after` gives, and yet differ in their params and keys.
        Parents that pass on the same params and keys share one Stage.
        """
        if stage.after.top and "objective" not in self._sweep:
            self._problems.add(stage.line, _needs_objective_message("top"))
        alike: dict[str, list[tuple[Experiment, _ExperimentAsWritten]]] = {}
        for follows, parent in self.by_name.get(stage.after.name, ()):
            seen = stages.what_child_sees(stage, self.defaults, parent.node, parent.space)
            alike.setdefault(seen, []).append((follows, parent))
        if len(self.stages) + len(alike) > MAX_STAGES:
            why = "a stage counts once for each experiment before it that differs in what it passes on"
            self._problems.stop(stage.line, f"this makes over {MAX_STAGES:,} stages, since {why}; use fewer")
        for parents in alike.values():
            self._add_stage(stage, frozenset(follows for follows, _ in parents), parents[0][1])

    def _add_stage(
        self, stage: stages.WrittenStage, follows: frozenset[Experiment], parent: _ExperimentAsWritten
    ) -> None:
        """Checks and adds one Stage, which follows the experiments in `follows`.

        They all pass on the same params and keys, so `parent` is any one of them, as the file has it.
        """
        defaults = stages.inherited_keys(parent.node) if stage.after.inherit else self.defaults
        _, section, space = written = self.open(stage.node, defaults, parent.space, inherits=stage.after.inherit)
        if not (experiment := self._read(written, stages.with_own_params(stage.after, section, space))):
            return
        if experiment.name == stage.after.name:
            self._problems.add(stage.line, f"this experiment is called `{experiment.name}` too; give it a `name`")
        searches = tuple(read_searches(space, experiment, 0)) if space.search else ()
        points = () if space.search else tuple(space.combinations())
        _check_stage(section, space, experiment, [*points, *(search.fixed for search in searches)])
        self.stages.append(Stage(experiment, follows, points, searches, space.excludes))

    def _read(self, written: _ExperimentAsWritten, after: After | None) -> Experiment | None:
        """Builds an Experiment and records it in `by_name`.

        Returns None if it has no valid program. It also reports keys that lack an `objective` or conflict with other
        keys.
        """
        sweep = self._sweep
        section = written.section
        objective = sweep["objective"].value if "objective" in sweep else None
        metric = objective["metric"].text if isinstance(objective, dict) and "metric" in objective else None
        experiment = read_experiment(section, written.space, after, self._workdir, self._checker, metric)
        for key in ("search", "early_stop"):
            value = section[key].value if key in section else False
            is_only_timed = key == "early_stop" and isinstance(value, dict) and value.keys() == {"time"}
            if value is not False and not is_only_timed and "objective" not in sweep:
                section.complain(key, _needs_objective_message(key))
        if written.space.seeds.race and "objective" not in sweep:
            section.complain("seeds", _needs_objective_message("seeds: {min, max}"))
        if written.space.seeds.race and any("seed" in exclude for exclude in written.space.excludes):
            section.complain("exclude", "a race gives all its settings the same seeds, so `exclude` cannot name one")
        ranks_by_mean = isinstance(objective, dict) and "at" in objective and objective["at"].value == "mean"
        if experiment and experiment.early_stop and experiment.early_stop.patience and ranks_by_mean:
            why = "a run that it stops would be ranked by the mean of only some of its folds"
            section.complain("early_stop", f"`patience` does not go with `at: mean`, since {why}; remove one")
        if experiment:
            self.by_name.setdefault(experiment.name, []).append((experiment, written))
        return experiment


def _experiment_nodes(sweep: Section) -> Iterator[YamlNode]:
    if "experiments" not in sweep:
        return
    listed = sweep["experiments"]
    if not isinstance(listed.value, list) or not listed.value:
        sweep.refuse("experiments", listed)
        return
    for node in listed.value:
        if isinstance(node.value, dict):
            yield node
        else:
            sweep.problems.add(
                node.line, f"an experiment is a mapping, such as `entry: train.py:fit`, not {node.describe()}"
            )


def _needs_objective_message(key: str) -> str:
    """Returns the error text for a key that cannot work without an `objective`."""
    return f"`{key}` needs an `objective` at the top of the file, such as `objective: {{metric: val_loss, goal: min}}`"


def _check_stage(section: Section, space: Space, experiment: Experiment, points: list[Params]) -> None:
    """Checks the params of an experiment that has `after`.

    Its runs depend on the parent's results and do not exist yet, so this checks the values that its params can take.
    `points` holds its combinations of params, or the fixed params of each of its searches.
    """
    if not points:
        section.complain("exclude", "`exclude` drops every run of this experiment; narrow it")
    if len(set(map(canonical, points))) < len(points):
        section.problems.add(section.line, f"a run of `{experiment.name}` is listed twice; remove the repeat")
    for point in points:
        stages.check_parent_placeholders(section, space, point)
    _check_nesting(section, {name: space.values(name)[0] for name in space.names})
    if batch := experiment.batch:
        names = [name for name in (batch.param, batch.accumulate) if name]
        for sizes in itertools.product(*map(space.values, names)):
            check_sizes(section, batch, dict(zip(names, sizes, strict=True)))


def _add_runs(section: Section, space: Space, experiment: Experiment | None, runs: dict[str, Run]) -> int:
    """Adds an experiment's runs, and returns how many remain after `exclude`."""
    kept = 0
    for params in space.combinations():
        kept += 1
        if experiment:
            if experiment.batch:
                check_sizes(section, experiment.batch, params)
            if space.has_dotted_names:
                _check_nesting(section, params)
            run = Run.of(experiment, params)
            if experiment.kept_code and run.id in runs and runs[run.id].experiment is not experiment:
                runs[run.id] = run  # two `isorun run` calls asked for the same run; the later one wins
            elif runs.setdefault(run.id, run) is not run:
                hint = "remove the repeat, or tell them apart with `name` or `seeds`"
                section.problems.add(section.line, f"the run `{brief(run.label)}` is listed twice; {hint}")
    return kept


def _check_nesting(section: Section, params: Params) -> None:
    """Checks that dotted params, such as `optim.lr`, fit together into nested mappings."""
    try:
        nested(params)
    except ValueError as error:
        section.complain("params", f"{error}; correct the name, or make that a mapping")
