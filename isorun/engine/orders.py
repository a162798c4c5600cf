"""Builds orders: the messages that tell a node everything it needs to start an attempt."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from isorun.config import config_file
from isorun.config.imports import EntryImports
from isorun.config.params import as_file, as_wandb_config, nested
from isorun.engine.imports_cache import ImportsCache
from isorun.engine.invocation import InvocationBuilder
from isorun.files import displacing
from isorun.model.errors import describe_os_error
from isorun.model.file_use import FileSettings, attempt_name
from isorun.model.history import SweepHistory
from isorun.model.messages import (
    ExpectRuns,
    HookSettings,
    Limits,
    PreloadSpec,
    PythonEntry,
    RunPaths,
    SendFolders,
    StartAttempt,
    UpcomingRun,
)
from isorun.model.outcome import Checkpoint
from isorun.model.params import Params
from isorun.model.patterns import patterns_hash
from isorun.model.plan import Experiment, Sweep
from isorun.scheduler.actions import AttemptPlan, PrepareTransfer, Send, WarmUp
from isorun.scheduler.events import AttemptPrepared, Event, TransferPrepared
from isorun.store import checkpoints
from isorun.store.code import project
from isorun.store.code.inspector import CodeInspector
from isorun.store.code.snapshot import Snapshots
from isorun.store.folder import LEDGERS, AttemptPaths, unused_attempt_paths


class OrderBuilder:
    """Builds the messages that tell nodes to start attempts."""

    def __init__(self, sweep: Sweep, history: SweepHistory) -> None:
        self.snapshots = Snapshots(sweep, history)
        self.invocations = InvocationBuilder(sweep)
        self._sweep, self._code = sweep, CodeInspector(sweep, self.snapshots)
        self._imports = ImportsCache(sweep)
        self._expected: dict[int, list[UpcomingRun]] = {}

    @functools.cached_property
    def _roots(self) -> list[Path]:
        """Returns the project's top folders."""
        return project.roots_of(self._sweep)

    def prepare(self, plans: list[AttemptPlan]) -> Iterator[Event]:
        """Yields an `AttemptPrepared` event, which holds the order, for each planned attempt.

        It reads the disk and asks git, so do not call it on the main loop's thread.
        """
        if plans:
            with contextlib.suppress(OSError):  # if the disk is full, the next write to the journal reports it
                self._code.archive.create()
        problems = {}
        for experiment in {plan.run.experiment for plan in plans}:
            problems[experiment] = self.snapshots.restore(experiment)
            self._imports.refresh(experiment, self.snapshots.of(experiment))
        # For the probes of `find-batch`, ignore any error from `snapshots.restore` and use the current files. That
        # command has no saved copy of the code to restore.
        for plan in plans:
            yield self._prepare(plan, None if plan.run.probe_only else problems[plan.run.experiment])

    def prepare_transfer(self, action: PrepareTransfer) -> TransferPrepared:
        """Builds the order to copy a waiting run's folders to a node. Call it off the loop's thread."""
        plan = action.plan
        paths = AttemptPaths.of(plan.run_dir, plan.number)
        attempt = structs.replace(self.order(plan, paths), watch=self._watch_settings(plan, paths, time.time()))
        return TransferPrepared(action.node, SendFolders(attempt))

    def _prepare(self, plan: AttemptPlan, problem: str | None) -> AttemptPrepared:
        """Builds one attempt's order: names its log, finds its checkpoint, and records its code.

        It also moves aside old files that the attempt must not load.
        """
        output = self._sweep.output
        experiment = plan.run.experiment
        at = round(time.time(), 3)
        if plan.probe_steps:
            number = plan.number
            paths = AttemptPaths.beside(f"{plan.run_dir}.log")
        else:
            number, paths = unused_attempt_paths(output, plan.run_dir, plan.number)
        watch = self._watch_settings(plan, paths, at)
        problem = problem or self._move_stale_files_aside(plan, watch)
        checkpoint = self._find_checkpoint(plan, number)
        order = self.order(structs.replace(plan, number=number), paths, checkpoint)
        launch = order.launch
        snapshot = self.snapshots.of(experiment)
        code = self._code.inspect(experiment, launch.command or [], launch.cwd, plan.files.used_before)
        if launch.command and not (experiment.program.module or (experiment.program.script or "").endswith(".py")):
            watch = structs.replace(watch, named_by_shell=list(code.known.mentioned))
        if snapshot:
            arguments = order.entry.args if order.entry else launch.command or []
            snapshot.mark_configs_among(arguments, plan.run.params, launch.cwd)
        if snapshot and experiment.kept_code:
            problem = problem or snapshot.why_not_as_it_was(code.known.mentioned)
        if snapshot and launch.command:
            launch = structs.replace(launch, command=snapshot.command_for(launch.command, launch.cwd))
        order = structs.replace(
            order,
            problem=order.problem or problem,
            launch=launch,
            watch=watch,
            known_code=code.known,
            displaces=plan.files.inherited,
        )
        return AttemptPrepared(
            plan=plan,
            order=order,
            at=at,
            log=paths.log,
            metrics=paths.metrics,
            code=code.info,
            code_file=os.path.relpath(experiment.code, output) if experiment.code else None,
            patterns_hash=patterns_hash(experiment.patterns),
            checkpoint=checkpoint,
            config_file=None if order.problem else paths.config_file(experiment.config_file),
            code_files=code.files,
        )

    def _watch_settings(self, plan: AttemptPlan, paths: AttemptPaths, at: float) -> FileSettings:
        """Returns what the attempt's processes need in order to log the files that they open.

        `at` is the attempt's start time, which goes into its name.
        """
        output = self._sweep.output
        snapshot = self.snapshots.of(plan.run.experiment)
        return FileSettings(
            log=f"{output}/{paths.files}",
            ledgers=f"{output}/{LEDGERS}",
            archive=str(self._code.archive.files),
            snapshot=snapshot.folder if snapshot else None,
            workdir=str(self._sweep.workdir),
            roots=list(map(str, self._roots)),
            output=str(output),
            run_dir=f"{output}/{plan.run_dir}",
            umask=self._code.umask,
            run=plan.run.id,
            experiment=plan.run.experiment.identity_hash,
            attempt=attempt_name(plan.run.id, at),
            earlier_attempts=plan.files.earlier_attempts,
            ancestors=plan.files.ancestors,
            began=f"{output}/{paths.params}",
        )

    def _move_stale_files_aside(self, plan: AttemptPlan, watch: FileSettings) -> str | None:
        """Moves aside files that the attempt must not load, and returns an error message if that fails.

        These are the run's folder if its earlier attempts were discarded, and files that other runs left at a shared
        path, such as a checkpoint.
        """
        try:
            if plan.files.follows_discarded:
                displacing.displace_run_folder(self._sweep.output, plan.run_dir, plan.number - 1)
            if plan.files.inherited:
                displacing.displace_others_files(watch, plan.files.inherited)
        except OSError as error:
            return f"another run's file could not be moved out of its way: {describe_os_error(error)}"
        return None

    def warm_up(self, action: WarmUp) -> list[Send]:
        """Returns the message that tells a node which runs come next, so that it can import their libraries.

        An entry whose imports `prepare` has not read yet is left out. Returns [] if the node already has this list.
        """
        upcoming = []
        for plan in action.plans:
            call = self.invocations.build(plan, self._paths(plan, AttemptPaths.of(plan.run_dir, plan.number)), None)
            if call.entry and (preload_spec := self._preload_spec(plan.run.experiment, call.entry)):
                upcoming.append(UpcomingRun(call.launch, preload_spec))
        before, self._expected[action.node] = self._expected.get(action.node, []), upcoming
        return [Send(action.node, ExpectRuns(upcoming))] if upcoming != before else []

    def order(self, plan: AttemptPlan, relative: AttemptPaths, checkpoint: Checkpoint | None = None) -> StartAttempt:
        """Returns the message that tells a node to start this attempt."""
        experiment = plan.run.experiment
        paths = self._paths(plan, relative)
        params, launch, entry = self.invocations.build(plan, paths, checkpoint)
        try:
            config_text, problem = self._config_text(experiment, params), None
        except ValueError as error:
            config_text, problem = "", f"`config_file`: {error}"
        for name in experiment.parents_best:
            if plan.run.parent and plan.run.parent.best_value(name) is None:
                problem = f"{{{name}}} has no value, since that run logged no such metric at its best point"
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
            workdir=str(self._sweep.workdir),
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

    def _config_text(self, experiment: Experiment, params: Params) -> str:
        """Returns the text of a run's copy of `config_file`.

        Raises ValueError if the user's file has been broken since the sweep began.
        """
        if not (config := experiment.config_file):
            return ""
        return config_file.with_params(config, params, self._code.as_runs_get(experiment, config.path))

    def _paths(self, plan: AttemptPlan, relative: AttemptPaths) -> RunPaths:
        """Returns the attempt's paths under the output folder.

        A path that is absolute, as a scratch folder's is, stays as it is.
        """
        output = str(self._sweep.output)
        experiment = plan.run.experiment
        rules = None if plan.probe_steps else experiment.early_stop
        may_ask_trainer = rules and (rules.patience or rules.seconds)
        config_copy = relative.config_file(experiment.config_file)
        return RunPaths(
            run_dir=os.path.join(output, plan.run_dir),
            log=os.path.join(output, relative.log),
            metrics=os.path.join(output, relative.metrics),
            params=os.path.join(output, relative.params),
            ending=os.path.join(output, relative.ending),
            wandb_config=os.path.join(output, relative.wandb_config) if experiment.sets_wandb_config else None,
            trainer_stop=os.path.join(output, relative.trainer_stop) if may_ask_trainer else None,
            config_file=config_copy and os.path.join(output, config_copy),
        )

    def _find_checkpoint(self, plan: AttemptPlan, number: int) -> Checkpoint | None:
        """Returns the newest checkpoint in the run's folder, or None.

        Attempt 1 never gets one. It prefers a match for `resume.from` that has not been skipped. Failing that, and if
        none was skipped, it takes a file that is named like a checkpoint, which is not passed to the program.
        """
        if number == 1:
            return None
        run_dir = f"{self._sweep.output}/{plan.run_dir}"
        resume = plan.run.experiment.resume
        matching = resume and checkpoints.newest_matching(run_dir, resume.pattern, plan.skipped_checkpoints)
        return matching or (None if plan.skipped_checkpoints else checkpoints.newest_by_name(run_dir))

    def _preload_spec(self, experiment: Experiment, entry: PythonEntry) -> PreloadSpec | None:
        """Returns which libraries a warm worker can import for this entry, or None if it must start cold."""
        known = self._imports.of(experiment)
        # With `ranks` nothing is preloaded, since libraries read variables such as RANK when they are imported.
        if experiment.ranks or (experiment.code and not known):
            return None
        name = ":".join(filter(None, [entry.target, entry.function]))
        listed = self._sweep.preload
        leading, steers_the_rest, _ = known or EntryImports()
        return PreloadSpec(
            name, leading if listed is None else (), () if steers_the_rest else listed, self._sweep.start
        )
