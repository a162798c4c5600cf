"""One start of a sweep: recovers what an earlier one left, works out what is left to do, and has it done."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct, structs

from isorun.backends.local import LocalBackend
from isorun.backends.slurm import job as slurm_job
from isorun.backends.slurm.startup import cancel_leftovers, open_slurm_backend
from isorun.config.problems import listing
from isorun.engine.driver import Driver, Reporter, open_driver
from isorun.model.entries import RunRequeued
from isorun.model.errors import SweepError
from isorun.model.history import SweepHistory
from isorun.model.notices import Message, Notice
from isorun.model.outcome import ENDED_WELL
from isorun.model.plan import Run, Search, Sweep, experiments_in
from isorun.model.units import show_count, show_size
from isorun.node.process.orphans import kill_marked
from isorun.policy.deadline import plan_deadline
from isorun.policy.feasibility import Requests
from isorun.policy.placement import why_out_of_use
from isorun.policy.search_settings import proposals_by_search
from isorun.policy.stages import with_later_runs
from isorun.scheduler.actions import PROBE_FOLDER
from isorun.scheduler.events import EndingRead, RunsProposed
from isorun.scheduler.memory import EMPTY_PROFILE
from isorun.scheduler.nodes import NodePool
from isorun.scheduler.search_progress import SearchTable
from isorun.scheduler.stage_progress import StageTable, take_due_rankings
from isorun.scheduler.standings import Standings
from isorun.sources.search.source import SearchSource
from isorun.sources.sweep_file import SweepFileSource, WatchedFile, select
from isorun.store import aside, folder, recent
from isorun.store.journal import NAME, replay
from isorun.store.rereading import Rereading, needs_rereading

_OLD_NODE_SECONDS = 5.0  # the node of a sweep that was killed just now may still be saving endings


class SweepOptions(Struct, frozen=True):
    only: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    seconds: float | None = None
    watch: WatchedFile | None = None
    local: bool = False
    on_detach: Callable[[], None] | None = None  # called once it is sure to run


class SweepOutcome(Struct, frozen=True):
    sweep: Sweep  # as last edited
    selected: list[Run]
    history: SweepHistory | None  # None if the journal on the disk may lack some of it
    worked_on: set[str]
    has_unqueued_work: bool  # it was stopped before it could queue anything, or a search has more to propose
    lacks_parents: bool  # a stage's `top` had no run to choose
    signal: int | None
    stopped_early: bool  # by a time limit, `isorun stop` or SIGUSR1
    error: SweepError | None  # that ended a sweep which had begun


def run_sweep(sweep: Sweep, options: SweepOptions, reporter: Reporter) -> SweepOutcome:
    # Before the folder is touched. The runs of searches and stages are known only from the journal.
    grows = bool(sweep.searches or sweep.stages)
    first = select(with_later_runs(sweep, replay(sweep.output)) if grows and options.only else sweep, options.only)
    experiments = [*experiments_in(first.runs, first.searches), *first.followed]
    grace = max((experiment.grace for experiment in experiments), default=0)
    now, seconds = time.monotonic(), min(options.seconds or math.inf, slurm_job.seconds_left())
    with (
        open_driver(sweep, plan_deadline(now, seconds, grace, notifies=bool(sweep.notify)), reporter) as driver,
        recent.noted(sweep.file, sweep.output, stays=bool(options.on_detach)),
    ):
        state, error = driver.state, None
        listed = with_later_runs(sweep, state.history).runs
        is_ready = _recover(driver, listed, options) and _reread_logs(driver, listed)
        if grows:
            first = select(with_later_runs(sweep, state.history), options.only, must_match=False)
            first = _choose_parents(driver, first, options) if is_ready else first
        has_work = _prepare(driver, first, options) if is_ready else None
        try:
            if has_work:
                if options.on_detach:
                    options.on_detach()
                driver.run(SweepFileSource(sweep, options.only, options.watch, state.history), SearchSource(state))
        except SweepError as raised:
            error = raised
    has_proposed = bool(state.proposal.listed or state.proposal.searches)
    proposal, error = state.proposal if has_proposed else first, state.shutdown.error or error
    has_more_to_make = any(state.searches.unfinished()) or bool(state.stages.waiting())
    selected_afters = (experiment.after for experiment in proposal.followed)
    return SweepOutcome(
        sweep=structs.replace(sweep, runs=proposal.listed, objective=proposal.objective, searches=[], stages=[]),
        selected=proposal.runs,
        history=None if error else state.history,
        worked_on=state.worked_on,
        has_unqueued_work=has_work is None or (has_work and not has_proposed) or has_more_to_make,
        lacks_parents=any(state.history.rankings.get(one.name) == [] for one in selected_afters if one and one.top),
        signal=state.shutdown.signal,
        stopped_early=state.shutdown.was_asked,
        error=error,
    )


def _recover(driver: Driver, listed: list[Run], options: SweepOptions) -> bool:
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
    runs = {run.id: run for run in listed} if starts else {}
    endings = (folder.read_ending(sweep.output, start, sweep.objective) for start in starts)
    driver.turn(EndingRead(ended, runs.get(ended.run_id)) for ended in endings)
    return True


class _Stopped(Exception):
    pass


def _reread_logs(driver: Driver, listed: list[Run]) -> bool:
    """Applies corrected patterns to runs that have ended. False if the sweep is stopped first."""
    sweep, history, count = driver.state.sweep, driver.state.history, 0

    def keep_going() -> None:
        if not driver.turn():
            raise _Stopped

    try:
        for run in (run for run in listed if run.experiment.patterns and run.id in history.runs):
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


def _choose_parents(driver: Driver, proposal: RunsProposed, options: SweepOptions) -> RunsProposed:
    """For stages whose parents all ended in earlier starts, unless some of those are to run again."""
    history = driver.state.history
    ended = (run for run in proposal.runs if run.id in history.runs and history.runs[run.id].has_ended)
    if any(_is_due(run, history, options) for run in ended):
        return proposal
    proposal, actions = take_due_rankings(proposal, history)
    for entry in (action for action in actions if not isinstance(action, Notice)):
        driver.journal.append(entry)
    driver.journal.commit()
    for notice in (action for action in actions if isinstance(action, Notice)):
        driver.reporter.report(notice)
    return proposal


def _prepare(driver: Driver, proposal: RunsProposed, options: SweepOptions) -> bool | None:
    """Whether there is work, with nodes ready for it. None if the sweep is stopped first."""
    state, journal, sweep, report = driver.state, driver.journal, driver.state.sweep, driver.reporter.report
    selected, history = proposal.runs, state.history
    todo = [run for run in selected if _is_due(run, history, options)]
    ended = [run for run in todo if run.id in history.runs and history.runs[run.id].has_ended]
    searches = SearchTable(proposal, history, Standings(history, [], proposal.objective))
    to_come = proposal.searches if options.fresh else [progress.search for progress in searches.unfinished()]
    followed = [stage for stage in proposal.stages if stage.experiment in proposal.followed]
    stages = followed if ended or options.fresh or not followed else StageTable.of(proposal, history).waiting()
    experiments = experiments_in(todo, to_come, stages) if todo or to_come else []
    if experiments:
        is_local = options.local or "ISORUN_RUN_DIR" in os.environ  # a sweep inside a run has only what that run has
        if not is_local and (unused := slurm_job.describe_unused_components()):
            report(Message(unused, "alert"))
        slurm = None if is_local else open_slurm_backend(sweep, experiments)
        if not driver.connect(slurm or LocalBackend(sweep)):
            return None
    requests = state.nodes.requests_for(experiments)
    for entry in history.entries_to_list(proposal.listed, sweep.objective):
        journal.add(entry)
    owned = proposals_by_search(proposal.searches, history) if options.fresh else {}
    _requeue_ended(driver, todo, ended, [one.id for some in owned.values() for one in some], fresh=options.fresh)
    journal.commit()
    for progress in () if options.fresh else (one for one in searches.by_search.values() if not one.left):
        report(progress.ending())
    if not experiments:
        for name, follows in dict.fromkeys((stage.experiment.name, stage.after.name) for stage in stages):
            report(Message(f"`{name}` waits for runs of `{follows}`, which --only leaves out", "warning"))
        report(Message(f"nothing to do: {show_count(len(selected), 'run')} already ended"))
        return False
    folder.save_functions(sweep.output, experiments)
    earlier = f" ({len(selected) - len(todo):,} already ended)" if len(selected) > len(todo) else ""
    if options.fresh:  # the old runs of searches, and the children of any run, are no longer listed
        kept = (run for run in todo if not run.parent or history.runs[run.parent.id].status == "ok")
        todo = [run for run in kept if run.id not in searches.by_run]
        anew = structs.replace(proposal, listed=todo, searches=[one for one in proposal.searches if not one.parent])
        searches = SearchTable(anew, history, Standings(history, [], None))
    later = sum(progress.runs_left for progress in searches.unfinished())
    then = f", then {listing(dict.fromkeys(stage.experiment.name for stage in stages))}" if stages else ""
    report(Message(f"{show_count(len(todo) + later, 'run')} to do{earlier}{then}; output in {sweep.output}"))
    for warning in _warnings_at_start(state.nodes, requests):
        report(Message(warning, "warning"))
    if sweep.snapshot:
        _take_snapshot(driver, todo, to_come)
    return True


def _take_snapshot(driver: Driver, runs: list[Run], searches: list[Search]) -> None:
    snapshot, report = driver.orders.take_snapshot(), driver.reporter.report
    report(Message(f"runs use a snapshot of the code, and new files at relative paths land there: {snapshot.workdir}"))
    # An entry reports what it really imported and read.
    if not (commands := [one for one in experiments_in(runs, searches) if one.program.kind == "command"]):
        return
    for project in snapshot.editable_installs():
        fix = "to use the snapshot, put the folder that holds the package in `env`, as in PYTHONPATH: src"
        report(
            Message(f"{project} is an editable install, so commands that import it bypass the snapshot; {fix}", "alert")
        )
    params = [*(run.params for run in runs if run.experiment in commands), *(search.fixed for search in searches)]
    texts = {value for one in params for value in one.values() if isinstance(value, str)}
    texts.update(word for one in commands for word in one.program.words[1:] if word != one.program.script)
    for path in snapshot.originals_named(texts)[:5]:
        fix = "make that path relative, or begin it with {workdir}"
        report(
            Message(f"commands that reach {path} by this path bypass the snapshot, and see its edits; {fix}", "alert")
        )


def _is_due(run: Run, history: SweepHistory, options: SweepOptions) -> bool:
    known = history.runs.get(run.id)
    return (
        options.fresh or not known or not known.has_ended or (options.retry_failed and known.status not in ENDED_WELL)
    )


def _requeue_ended(driver: Driver, todo: list[Run], ended: list[Run], settings: list[str], *, fresh: bool) -> None:
    """`ended` had ended when this start began. A run that has been cancelled since then stays cancelled.

    `settings` are the proposals of the searches that begin anew.
    """
    journal, runs, asked_for = driver.journal, driver.state.history.runs, {run.id for run in ended}
    anew = [run for run in todo if run.id in asked_for or (fresh and not runs[run.id].has_ended)]
    for run in anew:  # what was learnt may be what went wrong
        for entry in driver.state.profiles.update(run, EMPTY_PROFILE):
            journal.add(entry)
    old = (runs[run.id] for run in anew if fresh)
    ids = [run.plan.id for run in old if run.attempts or os.path.lexists(journal.folder / run.plan.dir)]
    # What followed a run was made from its old output.
    ids += (id for id in driver.state.history.descendants(ids) if runs[id].attempts)
    proposals, parents = driver.state.history.settings.values(), set(ids)
    settings = list(dict.fromkeys([*settings, *(one.id for one in proposals if one.parent in parents)]))
    if ids or settings:
        moved_to = aside.move_aside(journal, ids, settings)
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
        yield from (f"{why}, and is left out" for why in why_out_of_use(node.machine))
        for gpu in node.gpus if any(request.gpus for request in requests.values()) else ():
            if held := node.held_by_caller.get(gpu.uuid):
                yield f"this process holds {show_size(held)} on GPU {gpu.index}; runs get what is left"
        yield from node.ready.warnings
