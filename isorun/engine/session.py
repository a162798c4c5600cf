"""One start of a sweep: recovers what an earlier one left, works out what is left to do, and has it done."""

import math
import os
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from isorun.backends.local import LocalBackend
from isorun.backends.slurm import job as slurm_job
from isorun.backends.slurm.startup import cancel_leftovers, open_slurm_backend
from isorun.engine.driver import Driver, Reporter, open_driver
from isorun.model.entries import RunRequeued
from isorun.model.errors import SweepError
from isorun.model.history import SweepHistory
from isorun.model.notices import Message
from isorun.model.plan import Experiment, Run, Sweep
from isorun.model.units import show_count, show_size
from isorun.node.process.orphans import kill_marked
from isorun.policy.deadline import plan_deadline
from isorun.policy.feasibility import Requests
from isorun.scheduler.actions import PROBE_FOLDER
from isorun.scheduler.events import EndingRead
from isorun.scheduler.memory import EMPTY_PROFILE
from isorun.scheduler.nodes import NodePool
from isorun.sources.sweep_file import SweepFileSource, WatchedFile
from isorun.store import aside, folder
from isorun.store.journal import NAME
from isorun.store.rereading import Rereading, needs_rereading

_OLD_NODE_SECONDS = 5.0  # the node of a sweep that was killed just now may still be saving endings


class SweepOptions(Struct, frozen=True):
    only: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    seconds: float | None = None
    watch: WatchedFile | None = None
    local: bool = False


class SweepOutcome(Struct, frozen=True):
    sweep: Sweep  # as last edited
    selected: list[Run]
    history: SweepHistory | None  # None if the journal on the disk may lack some of it
    worked_on: set[str]
    untouched: bool  # there was work, but the sweep was stopped before it could even queue it
    signal: int | None
    stopped_early: bool  # by a time limit, `isorun stop` or SIGUSR1
    error: SweepError | None  # that ended a sweep which had begun


def run_sweep(sweep: Sweep, options: SweepOptions, reporter: Reporter) -> SweepOutcome:
    source = SweepFileSource(sweep, options.only, options.watch)
    grace = max((run.experiment.grace for run in source.first.runs), default=0)
    now, seconds = time.monotonic(), min(options.seconds or math.inf, slurm_job.seconds_left())
    with open_driver(sweep, plan_deadline(now, seconds, grace, notifies=bool(sweep.notify)), reporter) as driver:
        state, error = driver.state, None
        is_ready = _recover(driver, options) and _reread_logs(driver)
        todo = _prepare(driver, source.first.runs, options) if is_ready else None
        try:
            if todo:
                driver.run(source)
        except SweepError as raised:
            error = raised
    proposal, error = state.proposal if todo else source.first, state.shutdown.error or error
    return SweepOutcome(
        sweep=structs.replace(sweep, runs=proposal.listed, objective=proposal.objective),
        selected=proposal.runs,
        history=None if error else state.history,
        worked_on=state.worked_on,
        untouched=todo is None,
        signal=state.shutdown.signal,
        stopped_early=state.shutdown.was_asked,
        error=error,
    )


def _recover(driver: Driver, options: SweepOptions) -> bool:
    """Ends what a killed sweep left running, and records how its attempts ended. False if it is stopped first."""
    sweep, history, report = driver.state.sweep, driver.state.history, driver.reporter.report
    starts = [run.attempts[-1].start for run in history.runs.values() if run.status == "running"]
    if (jobs := {start.job for start in starts if start.job}) or (sweep.slurm and not options.local):
        cancel_leftovers(sweep, jobs, report, may_go_on=driver.turn)
        if driver.state.shutdown.has_begun:
            return False
    for line in history.damaged_lines[:5]:
        report(Message(f"{sweep.output / NAME}:{line}: this line is damaged and was skipped", "warning"))
    if starts and (killed := kill_marked(str(sweep.output), wait=_OLD_NODE_SECONDS)):
        report(Message(f"killed what an earlier start had left running: {killed} in all", "alert"))
    aside.finish_move(driver.journal)
    folder.remove_scratch(sweep.output / PROBE_FOLDER)
    runs = {run.id: run for run in sweep.runs} if starts else {}
    endings = (folder.read_ending(sweep.output, start, sweep.objective) for start in starts)
    driver.turn(EndingRead(ended, runs.get(ended.run_id)) for ended in endings)
    return True


class _Stopped(Exception):
    pass


def _reread_logs(driver: Driver) -> bool:
    """Applies corrected patterns to runs that have ended. False if the sweep is stopped first."""
    sweep, history, count = driver.state.sweep, driver.state.history, 0

    def keep_going() -> None:
        if not driver.turn():
            raise _Stopped

    try:
        for run in (run for run in sweep.runs if run.experiment.patterns and run.id in history.runs):
            known, patterns = history.runs[run.id], run.experiment.patterns
            for attempt in (one for one in known.attempts if needs_rereading(sweep.output, one, patterns)):
                driver.journal.add(Rereading(sweep.output, known, attempt, patterns, keep_going).save(sweep.objective))
                count += 1
                keep_going()
    except _Stopped:
        return False
    if count:
        driver.reporter.report(Message(f"read the metrics of {show_count(count, 'attempt')} from the logs again"))
    return True


def _prepare(driver: Driver, selected: list[Run], options: SweepOptions) -> list[Run] | None:
    """The runs to do, with nodes ready for them. None if the sweep is stopped first."""
    state, journal, sweep, report = driver.state, driver.journal, driver.state.sweep, driver.reporter.report
    todo = [run for run in selected if _is_due(run, state.history, options)]
    ended = [run for run in todo if run.id in state.history.runs and state.history.runs[run.id].has_ended]
    experiments = list(dict.fromkeys(run.experiment for run in todo))
    if todo:
        is_local = options.local or "ISORUN_RUN_DIR" in os.environ  # a sweep inside a run has only what that run has
        slurm = None if is_local else open_slurm_backend(sweep, experiments)
        if not driver.connect(slurm or LocalBackend(sweep.output)):
            return None
    requests = state.nodes.requests_for(experiments)
    for entry in state.history.entries_to_list(sweep.runs, sweep.objective):
        journal.add(entry)
    _requeue_ended(driver, todo, ended, fresh=options.fresh)
    journal.commit()
    if not todo:
        report(Message(f"nothing to do: {show_count(len(selected), 'run')} already ended"))
        return todo
    folder.save_functions(sweep.output, experiments)
    earlier = f" ({len(selected) - len(todo):,} already ended)" if len(selected) > len(todo) else ""
    report(Message(f"{show_count(len(todo), 'run')} to do{earlier}; output in {sweep.output}"))
    for warning in _warnings_at_start(state.nodes, requests):
        report(Message(warning, "warning"))
    if sweep.snapshot:
        _take_snapshot(driver, experiments)
    return todo


def _take_snapshot(driver: Driver, experiments: list[Experiment]) -> None:
    snapshot, report = driver.orders.take_snapshot(), driver.reporter.report
    report(Message(f"runs use a snapshot of the code, and new files at relative paths land there: {snapshot.workdir}"))
    # An entry reports what it really imported.
    for project in snapshot.editable_installs() if any(one.program.kind == "command" for one in experiments) else ():
        fix = "to use the snapshot, put the folder that holds the package in `env`, as in PYTHONPATH: src"
        report(
            Message(f"{project} is an editable install, so commands that import it bypass the snapshot; {fix}", "alert")
        )


def _is_due(run: Run, history: SweepHistory, options: SweepOptions) -> bool:
    known = history.runs.get(run.id)
    return options.fresh or not known or not known.has_ended or (options.retry_failed and known.status != "ok")


def _requeue_ended(driver: Driver, todo: list[Run], ended: list[Run], *, fresh: bool) -> None:
    """`ended` had ended when this start began. A run that has been cancelled since then stays cancelled."""
    journal, runs, asked_for = driver.journal, driver.state.history.runs, {run.id for run in ended}
    anew = [run for run in todo if run.id in asked_for or (fresh and not runs[run.id].has_ended)]
    for run in anew:  # what was learnt may be what went wrong
        for entry in driver.state.profiles.update(run, EMPTY_PROFILE):
            journal.add(entry)
    old = (runs[run.id] for run in anew if fresh)
    if ids := [run.plan.id for run in old if run.attempts or os.path.lexists(journal.folder / run.plan.dir)]:
        moved_to = aside.move_aside(journal, ids)
        driver.reporter.report(Message(f"moved the output of {show_count(len(ids), 'run')} to {moved_to}"))
    for run in (run for run in ended if runs[run.id].has_ended):
        journal.add(RunRequeued(id=run.id, reason="asked for again"))


def _warnings_at_start(nodes: NodePool, requests: Requests) -> Iterator[str]:
    if any(experiment.gpus is None and not request.gpus for experiment, request in requests.items()) and nodes.usable:
        yield f"{nodes.usable[0].ready.why_no_gpu}, so runs use the CPU"
    for experiment, request in requests.items():
        if experiment.batch and experiment.batch.find and not request.gpus and not experiment.host_memory:
            yield f"`{experiment.name}` keeps its batch: without a GPU, `find` needs `host_memory` as its limit"
    for node in (node for node in nodes.usable if not node.is_remote):
        for gpu in node.gpus if any(request.gpus for request in requests.values()) else ():
            if held := node.held_by_caller.get(gpu.uuid):
                yield f"this process holds {show_size(held)} on GPU {gpu.index}; runs get what is left"
        yield from node.ready.warnings
