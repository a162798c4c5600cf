"""Spells out everything that a node needs to know to start an attempt."""

import os
import time
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from isorun.config.imports import EntryImports, read_imports
from isorun.config.params import as_file, as_wandb_config, nested
from isorun.engine.invocation import InvocationBuilder
from isorun.model.messages import (
    ExpectRuns,
    HookSettings,
    Limits,
    PreloadSpec,
    PythonEntry,
    RunPaths,
    StartAttempt,
    UpcomingRun,
)
from isorun.model.notices import Message
from isorun.model.outcome import Checkpoint, CodeInfo
from isorun.model.plan import Experiment, Sweep, patterns_hash
from isorun.scheduler.actions import AttemptPlan, Send, WarmUp
from isorun.scheduler.events import AttemptPrepared, Event, FilesWritten
from isorun.store import checkpoints
from isorun.store.code.inspector import CodeInspector
from isorun.store.code.snapshot import Snapshot
from isorun.store.folder import AttemptPaths, unused_attempt_paths


class OrderBuilder:
    def __init__(self, sweep: Sweep, run_outputs: set[str]) -> None:
        self.snapshot: Snapshot | None = None
        self._sweep, self._calls = sweep, InvocationBuilder(sweep)
        self._code = CodeInspector(sweep, run_outputs)
        self._imports: dict[tuple[Path | None, str], tuple[str | None, EntryImports]] = {}  # each with a fingerprint
        self._has_prepared = False
        self._expected: dict[int, list[UpcomingRun]] = {}

    def take_snapshot(self) -> Snapshot:
        self.snapshot = Snapshot(self._sweep, self._code)
        self._calls = InvocationBuilder(self._sweep, self.snapshot)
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
                paths = AttemptPaths.beside(f"{plan.run_dir}.log")
                yield AttemptPrepared(plan, self.order(plan, paths), 0, paths.log, paths.metrics, CodeInfo(), None, "")
            else:
                number, paths = unused_attempt_paths(output, plan.run_dir, plan.number)
                checkpoint, detail = self._find_checkpoint(plan, number), details[plan.run.experiment]
                order = self.order(structs.replace(plan, number=number), paths, checkpoint)
                copy = None if order.problem else paths.config_file(plan.run.experiment.config_file)
                yield AttemptPrepared(
                    plan, order, time.time(), paths.log, paths.metrics, *detail, checkpoint, copy, self._code.manifest
                )

    def find_files_that_commands_wrote(self) -> FilesWritten | None:
        """At the sweep's end, on the same thread as `prepare`."""
        if self.snapshot or not self._has_prepared or not self._code.has_commands:
            return None
        self._code.fingerprint()
        return FilesWritten(self._code.files_that_commands_write())

    def warm_up(self, action: WarmUp) -> list[Send]:
        """Only for entries of which a run has been prepared."""
        upcoming = []
        for plan in action.plans:
            call = self._calls.build(plan, self._paths(plan, AttemptPaths.of(plan.run_dir, plan.number)), None)
            if call.entry and (preload_spec := self._preload_spec(plan.run.experiment, call.entry)):
                upcoming.append(UpcomingRun(call.launch, preload_spec))
        before, self._expected[action.node] = self._expected.get(action.node, []), upcoming
        return [Send(action.node, ExpectRuns(upcoming))] if upcoming != before else []

    def order(self, plan: AttemptPlan, relative: AttemptPaths, checkpoint: Checkpoint | None = None) -> StartAttempt:
        experiment, paths = plan.run.experiment, self._paths(plan, relative)
        params, launch, entry = self._calls.build(plan, paths, checkpoint)
        try:
            config_text, problem = self._calls.config_text(experiment, params), None
        except ValueError as error:
            config_text, problem = "", f"`config_file`: {error}"
        seed = plan.run.params["seed"] if experiment.seeded else None
        return StartAttempt(
            run_id=plan.run.id,
            attempt=plan.number,
            problem=problem,
            params_json=as_file(nested(params)),
            wandb_config_json=as_wandb_config(nested(params)) if paths.wandb_config else "",
            config_text=config_text,
            param_names=list(params),
            objective=plan.objective,
            sends_reports=not plan.probe_steps and experiment.needs_objective,
            workdir=str(self._calls.workdir),
            launch=launch,
            entry=entry,
            hooks=HookSettings(seed, plan.probe_steps),
            files=paths,
            limits=Limits(
                timeout=experiment.timeout,
                stall_timeout=experiment.stall_timeout,
                grace=experiment.grace,
                exit_timeout=experiment.exit_timeout,
                release_timeout=self._sweep.release_timeout,
                host_memory=experiment.host_memory,
            ),
            ranks=experiment.ranks,
            patterns=experiment.patterns,
            preload_spec=self._preload_spec(experiment, entry) if entry else None,
        )

    def _paths(self, plan: AttemptPlan, relative: AttemptPaths) -> RunPaths:
        """A path that is absolute, as a scratch folder's is, stays as it is."""
        output, experiment = str(self._sweep.output), plan.run.experiment
        has_patience = not plan.probe_steps and experiment.early_stop and experiment.early_stop.patience
        config_file = relative.config_file(experiment.config_file)
        return RunPaths(
            run_dir=os.path.join(output, plan.run_dir),
            log=os.path.join(output, relative.log),
            metrics=os.path.join(output, relative.metrics),
            params=os.path.join(output, relative.params),
            ending=os.path.join(output, relative.ending),
            wandb_config=os.path.join(output, relative.wandb_config) if experiment.sets_wandb_config else None,
            trainer_stop=os.path.join(output, relative.trainer_stop) if has_patience else None,
            config_file=config_file and os.path.join(output, config_file),
        )

    def _find_checkpoint(self, plan: AttemptPlan, number: int) -> Checkpoint | None:
        if number == 1:
            return None
        run_dir, resume = f"{self._sweep.output}/{plan.run_dir}", plan.run.experiment.resume
        matching = resume and checkpoints.newest_matching(run_dir, resume.pattern, plan.skipped_checkpoints)
        return matching or (None if plan.skipped_checkpoints else checkpoints.newest_by_name(run_dir))

    def _read_imports(self, experiment: Experiment, fingerprint: str | None) -> None:
        """Anew whenever the code has changed."""
        program, known = experiment.program, self._imports.get(key := (experiment.code, experiment.program.function))
        if experiment.code and program.kind != "command" and (not known or fingerprint not in (None, known[0])):
            frozen, workdir = self._calls.frozen, self._calls.workdir
            file = Path(frozen(str(experiment.code))).resolve()
            import_path = ChainMap(experiment.env, self._sweep.env, os.environ).get("PYTHONPATH", "")
            others = (frozen(one.replace("{workdir}", ".")) for one in import_path.split(os.pathsep) if one)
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
