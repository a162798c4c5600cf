"""One start of a sweep: takes the output folder, works out what is left to do, and has it done."""

import contextlib
import fnmatch
import math
import signal
from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from isorun.backends.slurm import commands as slurm
from isorun.config.problems import suggest
from isorun.engine import signals
from isorun.engine.clock import plan_deadline
from isorun.engine.coach import Coach
from isorun.engine.controls import Controls
from isorun.engine.fleet import Fleet
from isorun.engine.loop import Loop
from isorun.engine.scheduler import Scheduler
from isorun.engine.site import ThisMachine
from isorun.engine.sites import end_leftovers, open_site
from isorun.engine.watcher import Reporter
from isorun.model.entries import RunRequeued, RunsListed
from isorun.model.errors import SweepError, UsageError
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.plan import Run, Sweep
from isorun.model.units import show_count, show_size
from isorun.node.process.orphans import kill_marked
from isorun.store import folder
from isorun.store.journal import NAME, Journal
from isorun.store.lock import Lock
from isorun.store.records import open_ending


class Watch(Struct, frozen=True):
    file: str
    version: object  # of the file, from before it was read
    load: Callable[[], Sweep]


class SweepOptions(Struct, frozen=True):
    only: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    seconds: float | None = None
    watch: Watch | None = None
    local: bool = False


class SweepOutcome(Struct):
    sweep: Sweep  # as last edited
    selected: list[Run]
    state: SweepHistory
    worked_on: set[str] = set()
    untouched: bool = False  # there was work, but the sweep was stopped before it could even queue it
    signal: int | None = None
    stopped_early: bool = False
    error: SweepError | None = None  # that ended a sweep which had begun


def select(runs: list[Run], globs: Sequence[str]) -> list[Run]:
    """A glob picks runs by their experiment's name, their label (`name lr=0.1`) or the start of their id."""
    chosen: set[str] = set()
    for glob in globs:
        matching = {run.id for run in runs if _matches(run, glob)}
        if not matching:
            hint = suggest(glob, {run.experiment.name for run in runs}, "`isorun plan` lists them")
            raise UsageError(f"--only {glob} matches no run{hint}")
        chosen |= matching
    return [run for run in runs if run.id in chosen] if globs else runs


def _matches(run: Run, glob: str) -> bool:
    names = (run.experiment.name, run.label)
    is_id = len(glob) >= 4 and run.id.startswith(glob.removesuffix("*"))
    return is_id or any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names)


def run_sweep(sweep: Sweep, request: SweepOptions, reporter: Reporter) -> SweepOutcome:
    selected = select(sweep.runs, request.only)
    grace = max((run.experiment.grace for run in selected), default=0)
    deadline = plan_deadline(min(request.seconds or math.inf, slurm.seconds_left()), grace, notifies=bool(sweep.notify))
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(signals.caught())
        stack.callback((lock := Lock(sweep.output)).release)
        journal = stack.enter_context(contextlib.closing(Journal(sweep.output)))
        outcome = SweepOutcome(sweep, selected, journal.state)
        jobs = {job for run in _cut_off(journal.state) if (job := run.attempts[-1].start.job)}
        uses_slurm = jobs or (sweep.slurm and not request.local)
        if uses_slurm and not end_leftovers(sweep, jobs, reporter, caught, deadline):
            outcome.signal = next((number for number in caught.take() if number != signal.SIGUSR1), None)
            outcome.stopped_early = outcome.untouched = True
            return outcome
        _repair(sweep, journal, reporter)
        todo = [run for run in selected if _is_due(run, journal.state, request)]
        if not todo:
            _record_plan(sweep, journal)
            journal.commit()
            reporter.say(f"nothing to do: {show_count(len(selected), 'run')} already ended")
            return outcome

        folder.remove_scratch(sweep.output / folder.SCRATCH)
        stack.callback(folder.remove_scratch, sweep.output / folder.SCRATCH)
        experiments = list(dict.fromkeys(run.experiment for run in todo))
        site = ThisMachine(sweep, reporter) if request.local else open_site(sweep, experiments, reporter)
        loop = Loop(stack.enter_context(contextlib.closing(site)), caught, lock, journal, reporter, deadline)
        if ready := loop.await_nodes():
            (fleet := site.fleet).admit(experiments, len(sweep.runs))
            _record_plan(sweep, journal)
            _renew(sweep, todo, journal, request, reporter)
            journal.commit()
            folder.save_functions(sweep.output, fleet.demands)
            _introduce(sweep, len(todo), len(selected), fleet, reporter)
            scheduler = Scheduler(sweep, todo, journal, fleet, reporter)
            controls = Controls(sweep.output, lock, loop, scheduler, reporter)
            if watch := request.watch:
                controls.watch(
                    watch.file, watch.version, lambda: _take_up(watch.load(), request, outcome, journal, scheduler)
                )
            try:
                loop.run(scheduler, controls.poll)
            except SweepError as error:
                outcome.error = error
            outcome.worked_on = scheduler.worked_on
        outcome.untouched = not ready
        outcome.signal, outcome.stopped_early = loop.signal, loop.stopped_early
        return outcome


def _take_up(
    edited: Sweep, request: SweepOptions, outcome: SweepOutcome, journal: Journal, scheduler: Scheduler
) -> None:
    """An edit changes the runs and the objective. The sweep's other keys stay as they were at its start."""
    selected = select(edited.runs, request.only)
    scheduler.replan(
        [run for run in selected if _is_due(run, journal.state, SweepOptions())], lambda: _record_plan(edited, journal)
    )
    outcome.sweep = structs.replace(outcome.sweep, runs=edited.runs, objective=edited.objective)
    outcome.selected = selected


def _cut_off(state: SweepHistory) -> list[RunHistory]:
    return [run for run in state.runs.values() if run.status == "running"]


def _repair(sweep: Sweep, journal: Journal, reporter: Reporter) -> None:
    """Closes what a killed sweep left open."""
    for line in journal.state.damaged_lines[:5]:
        reporter.say(f"{sweep.output / NAME}:{line}: this line is damaged and was skipped", "warning")
    cut_off = _cut_off(journal.state)
    if cut_off and (killed := kill_marked(str(sweep.output))):
        reporter.say(f"killed what an earlier start had left running: {killed} in all", "alert")
    for run in cut_off:
        journal.add(open_ending(sweep.output, run.attempts[-1], "interrupted"))


def _is_due(run: Run, state: SweepHistory, request: SweepOptions) -> bool:
    known = state.runs.get(run.id)
    return request.fresh or not known or not known.has_ended or (request.retry_failed and known.status != "ok")


def _record_plan(sweep: Sweep, journal: Journal) -> None:
    state = journal.state
    for run in sweep.runs:
        if run.id not in state.runs or state.runs[run.id].plan.swept != run.experiment.swept:
            journal.add(folder.planned(run))
    ids = [run.id for run in sweep.runs]
    if (ids, sweep.objective) != (state.listed, state.objective):
        journal.add(RunsListed(ids=ids, objective=sweep.objective))


def _renew(sweep: Sweep, todo: list[Run], journal: Journal, request: SweepOptions, reporter: Reporter) -> None:
    coach, runs = Coach(journal), journal.state.runs
    for run in todo:  # what was learnt may be what went wrong
        if request.fresh or runs[run.id].has_ended:
            coach.forget(run)
    if request.fresh and (attempt := [runs[run.id] for run in todo if runs[run.id].attempts]):
        aside = folder.move_aside(sweep.output, journal, attempt)
        reporter.say(f"moved the output of {show_count(len(attempt), 'run')} to {aside}")
    for run in todo:
        if runs[run.id].has_ended:
            journal.add(RunRequeued(id=run.id, reason="asked for again"))


def _introduce(sweep: Sweep, todo: int, selected: int, fleet: Fleet, reporter: Reporter) -> None:
    earlier = f" ({selected - todo:,} already ended)" if selected > todo else ""
    reporter.say(f"{show_count(todo, 'run')} to do{earlier}; output in {sweep.output}")
    if fleet.nodes and not fleet.has_gpus and any(experiment.gpus is None for experiment in fleet.demands):
        reporter.say(f"{fleet.nodes[0].ready.why_no_gpu}, so runs use the CPU", "warning")
    for experiment, request in fleet.demands.items():
        if experiment.batch and experiment.batch.find and not request.gpus and not experiment.host_memory:
            text = f"`{experiment.name}` keeps its batch: without a GPU, `find` needs `host_memory` as its limit"
            reporter.say(text, "warning")
    for node in (node for node in fleet.nodes if not node.is_distant):
        for gpu in node.gpus if any(request.gpus for request in fleet.demands.values()) else ():
            if held := node.held_by_caller.get(gpu.uuid):
                reporter.say(
                    f"this process holds {show_size(held)} on GPU {gpu.index}; runs get what is left", "warning"
                )
        for warning in node.ready.warnings:
            reporter.say(warning, "warning")
