"""Spells out everything that a node needs to know to start an attempt."""

import functools
import os
import sys
import time
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path

from isorun.config.imports import EntryImports, read_imports
from isorun.config.params import as_file, as_wandb_config, nested, with_paths
from isorun.config.placeholders import Placeholders
from isorun.metrics.patterns import patterns_hash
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
from isorun.model.notices import Message
from isorun.model.outcome import CodeInfo
from isorun.model.plan import Experiment, Sweep
from isorun.policy import allocator
from isorun.scheduler.actions import AttemptPlan, Send, WarmUp
from isorun.scheduler.events import AttemptPrepared, Event, FilesWritten
from isorun.store.code.inspector import CodeInspector
from isorun.store.code.snapshot import Snapshot
from isorun.store.folder import AttemptPaths, function_path, unused_attempt_paths

_THREADS = "OMP_NUM_THREADS"


class OrderBuilder:
    def __init__(self, sweep: Sweep, run_outputs: set[str]) -> None:
        self.snapshot: Snapshot | None = None
        self._sweep = sweep
        self._code = CodeInspector(sweep, run_outputs)
        self._imports: dict[tuple[Path | None, str], tuple[str | None, EntryImports]] = {}  # each with a fingerprint
        self._may_set_threads = _THREADS not in os.environ
        self._has_prepared = False
        self._expected: dict[int, list[UpcomingRun]] = {}

    def take_snapshot(self) -> Snapshot:
        self.snapshot = Snapshot(self._sweep, self._code)
        return self.snapshot

    def prepare(self, plans: list[AttemptPlan]) -> Iterator[Event]:
        """It reads the disk and asks git, so it is not for the loop's own thread."""
        output, experiments = self._sweep.output, {plan.run.experiment for plan in plans if not plan.probe_steps}
        if self.snapshot or not experiments:
            code = {one: self.snapshot.describe(one) for one in experiments if self.snapshot}
        else:
            code = self._code.inspect(experiments)
        if experiments and not self._has_prepared:
            self._has_prepared, fix = True, "set `workdir` to the project's own folder"
            for scanner in (scanner for scanner in self._code.scanners if scanner.is_too_large):
                yield Message(f"{scanner.root} is too large for all of its code to be tracked; {fix}", "alert")
        for one in {plan.run.experiment for plan in plans}:
            self._read_imports(one, code[one].fingerprint if one in code else None)
        details = {
            one: (code[one], os.path.relpath(one.code, output) if one.code else None, patterns_hash(one.patterns))
            for one in experiments
        }
        for plan in plans:
            if plan.probe_steps:
                number, paths, detail = 1, AttemptPaths.beside(f"{plan.run_dir}.log"), (CodeInfo(), None, "")
                yield AttemptPrepared(plan, self._order(plan, number, paths), 0, paths.log, paths.metrics, *detail)
            else:
                number, paths = unused_attempt_paths(output, plan.run_dir, plan.number)
                order = self._order(plan, number, paths)
                yield AttemptPrepared(plan, order, time.time(), paths.log, paths.metrics, *details[plan.run.experiment])

    def find_files_that_commands_wrote(self) -> FilesWritten | None:
        """At the sweep's end, on the same thread as `prepare`."""
        if self.snapshot or not self._has_prepared or not self._code.has_commands:
            return None
        self._code.fingerprint()
        return FilesWritten(self._code.files_that_commands_write())

    def warm_up(self, action: WarmUp) -> list[Send]:
        """Only for entries of which a run has been prepared."""
        orders = (self._order(plan, plan.number, AttemptPaths.of(plan.run_dir, plan.number)) for plan in action.plans)
        upcoming = [UpcomingRun(order.launch, order.preload_spec) for order in orders if order.preload_spec]
        before, self._expected[action.node] = self._expected.get(action.node, []), upcoming
        return [Send(action.node, ExpectRuns(upcoming))] if upcoming != before else []

    def _order(self, plan: AttemptPlan, number: int, relative: AttemptPaths) -> StartAttempt:
        sweep, experiment, program = self._sweep, plan.run.experiment, plan.run.experiment.program
        is_training, rules, output = not plan.probe_steps, experiment.early_stop, sweep.output
        paths = RunPaths(
            run_dir=f"{output}/{plan.run_dir}",
            log=f"{output}/{relative.log}",
            metrics=f"{output}/{relative.metrics}",
            params=f"{output}/{relative.params}",
            ending=f"{output}/{relative.ending}",
            wandb_config=f"{output}/{relative.wandb_config}" if experiment.sets_wandb_config else None,
            trainer_stop=f"{output}/{relative.trainer_stop}" if is_training and rules and rules.patience else None,
        )
        workdir = self.snapshot.workdir if self.snapshot else sweep.workdir
        built_in = {
            "run_dir": paths.run_dir,
            "workdir": str(workdir),
            "params_file": paths.params,
            "python": sys.executable,
        }
        params = with_paths(plan.run.params | plan.changes, built_in)
        placeholders = Placeholders(params, experiment.switches, experiment.flags, built_in)
        cwd = self._frozen(os.path.normpath(os.path.join(sweep.workdir, placeholders.text(experiment.cwd))))
        env = sweep.env | {name: placeholders.text(value) for name, value in experiment.env.items()}
        if self.snapshot and (import_path := ChainMap(env, os.environ).get("PYTHONPATH")):
            env["PYTHONPATH"] = os.pathsep.join(map(self._frozen, import_path.split(os.pathsep)))
        if plan.threads and self._may_set_threads:  # each process would otherwise start a thread for every core
            env.setdefault(_THREADS, str(plan.threads))
        if plan.settings.expandable:
            env |= allocator.expandable_variables(ChainMap(env, os.environ))
        words = placeholders.words(program.words)
        command, entry = None, None
        if program.kind == "command":
            # The program and its script are still found when the run starts in a folder of its own.
            files_named = {word for word in program.words[:1] if os.sep in word} | {program.script}
            command = [
                self._frozen(_locate(word, cwd, sweep.workdir)) if word in files_named else word for word in words
            ] or [""]
        else:
            entry = self._python_entry(plan, words, str(workdir))
        return StartAttempt(
            run_id=plan.run.id,
            attempt=number,
            params_json=as_file(nested(params)),
            wandb_config_json=as_wandb_config(nested(params)) if paths.wandb_config else "",
            param_names=list(params),
            objective=plan.objective,
            sends_reports=is_training and bool(rules or experiment.searched),
            workdir=str(workdir),
            launch=ProcessSpec(command, cwd, env, [gpu.uuid for gpu in plan.gpus]),
            entry=entry,
            files=paths,
            limits=Limits(
                timeout=experiment.timeout,
                stall_timeout=experiment.stall_timeout,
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

    def _python_entry(self, plan: AttemptPlan, args: list[str], workdir: str) -> PythonEntry:
        sweep, experiment, program = self._sweep, plan.run.experiment, plan.run.experiment.program
        if program.pickled:
            target = str(sweep.output / function_path(program.pickled))
        else:
            is_file = program.target.endswith(".py")
            target = self._frozen(_joined(sweep.workdir, program.target)) if is_file else program.target
        return PythonEntry(
            target=target,
            function=program.function,
            args=args,
            workdir=workdir,
            seed=plan.run.params["seed"] if experiment.seeded else None,
            probe_steps=plan.probe_steps,
            import_path=[self._frozen(os.path.abspath(folder)) for folder in sys.path] if program.pickled else [],
            output=str(sweep.output),
            frozen_roots=self.snapshot.copies if self.snapshot else {},
        )

    def _frozen(self, path: str) -> str:
        """A relative path needs no change, since the run starts inside the snapshot."""
        return self.snapshot.locate(path) if self.snapshot and os.path.isabs(path) else path

    def _read_imports(self, experiment: Experiment, fingerprint: str | None) -> None:
        """Anew whenever the code has changed."""
        program, known = experiment.program, self._imports.get(key := (experiment.code, experiment.program.function))
        if experiment.code and program.kind != "command" and (not known or fingerprint not in (None, known[0])):
            file = Path(self._frozen(str(experiment.code))).resolve()
            workdir = self.snapshot.workdir if self.snapshot else self._sweep.workdir
            import_path = ChainMap(experiment.env, self._sweep.env, os.environ).get("PYTHONPATH", "")
            others = (self._frozen(one.replace("{workdir}", ".")) for one in import_path.split(os.pathsep) if one)
            folders = [file.parent if program.target.endswith(".py") else workdir, *map(workdir.joinpath, others)]
            self._imports[key] = fingerprint, read_imports(file, program.function, folders)

    def _preload_spec(self, experiment: Experiment, entry: PythonEntry) -> PreloadSpec | None:
        known = self._imports.get((experiment.code, entry.function))
        if experiment.ranks or (experiment.code and not known):  # libraries read a rank's variables as they load
            return None
        name, listed = ":".join(filter(None, [entry.target, entry.function])), self._sweep.preload
        leading, steers_the_rest = known[1] if known else EntryImports()
        return PreloadSpec(
            name, leading if listed is None else (), () if steers_the_rest else listed, self._sweep.start
        )


@functools.lru_cache(maxsize=256)
def _joined(folder: Path, file: str) -> str:
    return str(folder / file)


def _locate(file: str, cwd: str, workdir: Path) -> str:
    is_in_workdir_only = not os.path.exists(os.path.join(cwd, file)) and os.path.exists(workdir / file)
    return str(workdir / file) if is_in_workdir_only else file
