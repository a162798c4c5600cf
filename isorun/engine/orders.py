"""Spells out everything that a node needs to know to start an attempt."""

import functools
import os
import sys
import time
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path

from isorun.config.code import steers_its_imports
from isorun.config.placeholders import Placeholders
from isorun.model.messages import (
    ExpectRuns,
    Limits,
    PreloadSpec,
    ProcessSpec,
    PythonEntry,
    RunPaths,
    StartAttempt,
    UpcomingRun,
)
from isorun.model.plan import Experiment, Sweep
from isorun.policy import allocator
from isorun.scheduler.actions import AttemptPlan, Send, WarmUp
from isorun.scheduler.events import AttemptPrepared
from isorun.store.code import CodeInspector
from isorun.store.folder import AttemptPaths, function_path, unused_attempt_paths

_THREADS = "OMP_NUM_THREADS"


class OrderBuilder:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._code = CodeInspector(sweep.workdir)
        self._steers_imports = functools.cache(steers_its_imports)
        self._may_set_threads = _THREADS not in os.environ
        self._expected: dict[int, list[UpcomingRun]] = {}

    def prepare(self, plans: list[AttemptPlan]) -> Iterator[AttemptPrepared]:
        """It reads the disk and asks git, so it is not for the loop's own thread."""
        output, experiments = self._sweep.output, {plan.run.experiment for plan in plans}
        code = {
            one: (self._code.inspect(one), os.path.relpath(one.code, output) if one.code else None)
            for one in experiments
        }
        for plan in plans:
            number, paths = plan.number, AttemptPaths.beside(f"{plan.run_dir}.log")
            if not plan.probe_steps:
                number, paths = unused_attempt_paths(output, plan.run_dir, plan.number)
            order = self._order(plan, number, paths)
            yield AttemptPrepared(plan, order, time.time(), paths.log, paths.metrics, *code[plan.run.experiment])

    def warm_up(self, action: WarmUp) -> list[Send]:
        orders = (self._order(plan, plan.number, AttemptPaths.of(plan.run_dir, plan.number)) for plan in action.plans)
        upcoming = [UpcomingRun(order.launch, order.preload_spec) for order in orders if order.preload_spec]
        before, self._expected[action.node] = self._expected.get(action.node, []), upcoming
        return [Send(action.node, ExpectRuns(upcoming))] if upcoming != before else []

    def _order(self, plan: AttemptPlan, number: int, relative: AttemptPaths) -> StartAttempt:
        sweep, experiment, program = self._sweep, plan.run.experiment, plan.run.experiment.program
        params = plan.run.params | plan.changes
        files = (plan.run_dir, relative.log, relative.metrics, relative.params, relative.ending)
        paths = RunPaths(*(f"{sweep.output}/{path}" for path in files))
        built_in = {"run_dir": paths.run_dir, "params_file": paths.params, "python": sys.executable}
        placeholders = Placeholders(params, experiment.switches, built_in | {"workdir": str(sweep.workdir)})
        cwd = os.path.normpath(os.path.join(sweep.workdir, placeholders.text(experiment.cwd)))
        env = sweep.env | {name: placeholders.text(value) for name, value in experiment.env.items()}
        if plan.threads and self._may_set_threads:  # each process would otherwise start a thread for every core
            env.setdefault(_THREADS, str(plan.threads))
        if plan.settings.expandable:
            env |= allocator.expandable_variables(ChainMap(env, os.environ))
        words = placeholders.words(program.words)
        command, entry = None, None
        if program.kind == "command":
            # The program and its script are still found when the run starts in a folder of its own.
            files_named = {word for word in program.words[:1] if os.sep in word} | {program.script}
            command = [_locate(word, cwd, sweep.workdir) if word in files_named else word for word in words] or [""]
        else:
            target = _joined(sweep.workdir, program.target) if program.target.endswith(".py") else program.target
            seed = params["seed"] if experiment.seeded else None
            import_path = [os.path.abspath(folder) for folder in sys.path] if program.pickled else []
            target = str(sweep.output / function_path(program.pickled)) if program.pickled else target
            entry = PythonEntry(
                target, program.function, words, str(sweep.workdir), seed, plan.probe_steps, import_path
            )
        return StartAttempt(
            run_id=plan.run.id,
            attempt=number,
            params=params,
            launch=ProcessSpec(command, cwd, env, [gpu.uuid for gpu in plan.gpus]),
            entry=entry,
            files=paths,
            limits=Limits(
                timeout=experiment.timeout,
                grace=experiment.grace,
                exit_timeout=experiment.exit_timeout,
                release_timeout=sweep.release_timeout,
                host_memory=experiment.host_memory,
            ),
            probe_steps=plan.probe_steps,
            ranks=experiment.ranks,
            patterns=experiment.patterns,
            preload_spec=self._preload_spec(experiment, entry) if entry else None,
        )

    def _preload_spec(self, experiment: Experiment, entry: PythonEntry) -> PreloadSpec | None:
        # Libraries read a rank's variables as they are imported, so ranks start cold too.
        if experiment.ranks or (experiment.code and self._steers_imports(experiment.code)):
            return None
        name = ":".join(filter(None, [entry.target, entry.function]))
        return PreloadSpec(name, self._sweep.preload, fork=self._sweep.start == "forkserver")


@functools.lru_cache(maxsize=256)
def _joined(folder: Path, file: str) -> str:
    return str(folder / file)


def _locate(file: str, cwd: str, workdir: Path) -> str:
    is_in_workdir_only = not os.path.exists(os.path.join(cwd, file)) and os.path.exists(workdir / file)
    return str(workdir / file) if is_in_workdir_only else file
