"""Builds a run's params, command line, working folder and environment, filling in placeholders."""

import functools
import os
import sys
from collections import ChainMap
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from isorun.config.params import with_paths
from isorun.config.placeholders import Placeholders
from isorun.engine.callers import CallersVariables
from isorun.model.entries import RunPlanned
from isorun.model.messages import ProcessSpec, PythonEntry, RunPaths
from isorun.model.outcome import Checkpoint
from isorun.model.params import Params, as_text
from isorun.model.plan import Program, Run, Sweep
from isorun.policy.memory import allocator
from isorun.scheduler.actions import AttemptPlan
from isorun.store.folder import function_path

_THREADS = "OMP_NUM_THREADS"


class Invocation(NamedTuple):
    """How one attempt is started: its params, its process, and the Python entry if it has one."""

    params: Params
    launch: ProcessSpec
    entry: PythonEntry | None  # None for a command


class InvocationBuilder:
    """Works out an attempt's command line, working folder and environment variables."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        # The environment of each `isorun run` call that joined the sweep, keyed by its experiment's `identity_hash`.
        self.callers: dict[str, CallersVariables] = {}

    def build(self, plan: AttemptPlan, paths: RunPaths, checkpoint: Checkpoint | None) -> Invocation:
        """Returns an attempt's params, process and entry, with every placeholder filled in."""
        sweep = self._sweep
        experiment = plan.run.experiment
        placeholders = self._placeholders(plan, paths)
        more_words = list[str]()
        if experiment.resume and checkpoint and checkpoint.is_passed:
            found = {**placeholders.built_in, "checkpoint": f"{paths.run_dir}/{checkpoint.path}"}
            resuming = structs.replace(placeholders, built_in=found)
            more_words = resuming.words(experiment.resume.args)
            params = placeholders.params | with_paths(experiment.resume.params, found)
            placeholders = structs.replace(placeholders, params=params)
        cwd = os.path.normpath(os.path.join(sweep.workdir, placeholders.text(experiment.cwd)))
        env = self._variables(plan, placeholders, cwd)
        words = placeholders.words(experiment.program.words) + more_words
        is_command = experiment.program.kind == "command"
        command = self._command(experiment.program, words, cwd) if is_command else None
        unset = self._caller_of(plan).lacking
        launch = ProcessSpec(command, cwd, env, [gpu.uuid for gpu in plan.gpus], experiment.python, unset)
        return Invocation(placeholders.params, launch, None if is_command else self._python_entry(plan, words))

    def _placeholders(self, plan: AttemptPlan, paths: RunPaths) -> Placeholders:
        """Returns what `{run_dir}`, `{lr}` and the other placeholders stand for in this attempt."""
        run = plan.run
        experiment = plan.run.experiment
        folders = {"run_dir": paths.run_dir, "workdir": str(self._sweep.workdir)}
        ancestors = self._ancestors(run, folders)
        params = with_paths(run.params | plan.changes, folders | ancestors)
        own_seed = {}
        if experiment.seed_param != "seed" and "seed" in params:
            seed = params.pop("seed")
            if experiment.seed_param:
                params[experiment.seed_param] = seed
            own_seed["seed"] = as_text(run.params["seed"])
        best = {name: as_text(run.parent.best_value(name)) for name in experiment.parents_best} if run.parent else {}
        yielding = {"run_id": run.id, "experiment": experiment.name, "attempt": str(plan.number), **ancestors}
        built_in = {
            **folders,
            **own_seed,
            **best,
            **{name: value for name, value in yielding.items() if name not in params},
            **({"config_file": paths.config_file} if paths.config_file else {}),
            "params_file": paths.params,
            "python": experiment.python or sys.executable,
        }
        return Placeholders(params, experiment.switches, experiment.flags, built_in, experiment.uses_hydra)

    def _ancestors(self, run: Run, folders: dict[str, str]) -> dict[str, str]:
        """Returns the values of the `{parent...}` placeholders."""
        if not (parent := run.parent):
            return {}
        folders = folders | {"run_dir": f"{self._sweep.output}/{RunPlanned.of(parent).dir}"}
        its_own = self._ancestors(parent, folders)
        params = with_paths(parent.params, folders | its_own)
        values = {f"params.{name}": as_text(value) for name, value in params.items()}
        values |= {"dir": folders["run_dir"], "id": parent.id, **its_own}
        return {f"parent.{name}": value for name, value in values.items()}

    def _variables(self, plan: AttemptPlan, placeholders: Placeholders, cwd: str) -> dict[str, str]:
        """Returns the environment variables that this attempt gets on top of its node's."""
        experiment = plan.run.experiment
        env = self._caller_of(plan).differing | self._sweep.env
        env |= {name: placeholders.text(value) for name, value in experiment.env.items()}
        inherited = ChainMap(env, os.environ)
        if (module := experiment.program.module) and _is_in_workdir_only(module, cwd, self._sweep.workdir):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self._sweep.workdir), inherited.get("PYTHONPATH")]))
        # Put the interpreter's folder first on PATH, so that `torchrun`, or `python` in a shell script, comes from the
        # experiment's environment.
        if experiment.python:
            env["PATH"] = os.pathsep.join([os.path.dirname(experiment.python), inherited.get("PATH", os.defpath)])
        if plan.threads and _THREADS not in inherited:  # each process would otherwise start a thread for every core
            env[_THREADS] = str(plan.threads)
        return env | allocator.expandable_variables(inherited) if plan.settings.expandable else env

    def _caller_of(self, plan: AttemptPlan) -> CallersVariables:
        """Returns how the environment of the `isorun run` call that added this run differs from the sweep's.

        The result is empty if no such call joined the sweep.
        """
        return self.callers.get(plan.run.experiment.identity_hash) or CallersVariables()

    def _command(self, program: Program, words: list[str], cwd: str) -> list[str]:
        """Returns the command, with absolute paths for its program and script where they are needed.

        They are needed if the run starts in another folder, as with `cwd: "{run_dir}"`, and the file exists only in the
        workdir.
        """
        files = {word for word in program.words[:1] if os.sep in word} | {program.script}
        return [_script_path_from(word, cwd, self._sweep.workdir) if word in files else word for word in words] or [""]

    def _python_entry(self, plan: AttemptPlan, args: list[str]) -> PythonEntry:
        sweep = self._sweep
        program = plan.run.experiment.program
        if program.pickled:
            target = str(sweep.output / function_path(program.pickled))
        else:
            is_file = program.target.endswith(".py")
            target = _joined(sweep.workdir, program.target) if is_file else program.target
        return PythonEntry(
            target=target,
            function=program.function,
            args=args,
            workdir=str(self._sweep.workdir),
            import_path=list(map(os.path.abspath, sys.path)) if program.pickled else [],
        )


@functools.lru_cache(maxsize=256)
def _joined(folder: Path, file: str) -> str:
    return str(folder / file)


def _script_path_from(file: str, cwd: str, workdir: Path) -> str:
    """Returns a script's path for a run in `cwd`: as written, or in the workdir if it is only there."""
    is_in_workdir_only = not os.path.exists(os.path.join(cwd, file)) and os.path.exists(workdir / file)
    return str(workdir / file) if is_in_workdir_only else file


def _is_in_workdir_only(module: str, cwd: str, workdir: Path) -> bool:
    """Returns whether the module that `python -m` runs is in the workdir, but not in the run's `cwd`."""
    path = module.replace(".", os.sep)
    return any(_script_path_from(file, cwd, workdir) != file for file in (f"{path}.py", f"{path}/__main__.py"))
