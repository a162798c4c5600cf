"""Runs a sweep once: cleans up after an earlier, killed isorun, connects to nodes, and does the work.

A sweep can be interrupted and continued. Each time that it is launched is called a start.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from isorun.backends.choice import open_cluster
from isorun.backends.local import LocalBackend
from isorun.backends.slurm import job as slurm_job
from isorun.backends.slurm.startup import cancel_leftovers
from isorun.config.problems import listing
from isorun.engine.driver import Driver, Reporter, open_driver
from isorun.model.call import Call
from isorun.model.errors import SweepError
from isorun.model.history import SweepHistory
from isorun.model.messages import RAY, SSH
from isorun.model.notices import Message
from isorun.model.plan import Experiment, Sweep, experiments_in
from isorun.model.units import show_count, show_duration, show_size
from isorun.node.process.orphans import kill_marked
from isorun.policy.endings.deadline import plan_deadline
from isorun.policy.placement.feasibility import Requests
from isorun.policy.placement.fitting import why_out_of_use
from isorun.scheduler.actions import PROBE_FOLDER
from isorun.scheduler.events import EndingRead, EntriesRecovered, RunsOutdated, RunsProposed, StartOver
from isorun.scheduler.nodes import NodePool
from isorun.scheduler.running_again import experiments_to_run
from isorun.sources.search.source import SearchSource
from isorun.sources.source import RunSource
from isorun.sources.sweep_file import SweepFileSource, WatchedFile, check_selection
from isorun.store import aside, folder, incoming, old_formats, recent, reserved_names
from isorun.store.code import kept, old_snapshots
from isorun.store.code.project import MAX_FILES
from isorun.store.journal import NAME, replay
from isorun.store.reading import SweepReader
from isorun.study.agenda import Agenda
from isorun.study.code_versions import metrics_files
from isorun.study.outdated import outdated_runs
from isorun.study.selection import Selection

_OLD_NODE_SECONDS = 5.0  # if a sweep was killed just now, its node may need this long to save how its attempts ended


class SweepOptions(Struct, frozen=True):
    """The options for one launch of a sweep, whether by a command or from Python."""

    only: Sequence[str] = ()
    retry_failed: bool = False
    fresh: bool = False
    seconds: float | None = None
    watch: WatchedFile | None = None
    local: bool = False
    # Called just before the main loop, once the sweep has work and its nodes are connected.
    on_detach: Callable[[], None] | None = None
    calls: tuple[Call, ...] = ()  # the `isorun run` calls that start this sweep


class SweepOutcome(Struct, frozen=True):
    """How one launch of a sweep ended, and which runs it worked on."""

    sweep: Sweep  # the sweep as last read from its file, including edits made while it ran
    history: SweepHistory | None  # None if the journal on the disk may be incomplete
    worked_on: set[str]
    was_cut_short: bool  # the sweep was stopped before it could queue any run
    signal: int | None
    stopped_early: bool  # a time limit, `isorun stop` or SIGUSR1 ended it
    error: SweepError | None  # the error that ended the sweep, once it had begun


def run_sweep(sweep: Sweep, options: SweepOptions, reporter: Reporter) -> SweepOutcome:
    """Locks the output folder, and runs the sweep until it finishes or is stopped."""
    grace = max((experiment.grace for experiment in _selected_experiments(sweep, options)), default=0)
    reserved_names.check(sweep)
    now = time.monotonic()
    seconds = min(options.seconds or math.inf, slurm_job.seconds_left())
    with (
        open_driver(sweep, plan_deadline(now, seconds, grace, notifies=bool(sweep.notify)), reporter) as driver,
        recent.noted(sweep.file, sweep.output, stays=bool(options.on_detach)),
    ):
        state, error = driver.state, None
        has_work = _recover(driver, options) and _begin(driver, options)
        try:
            if has_work:
                if options.on_detach:
                    options.on_detach()
                sources: list[RunSource] = [SearchSource(state)]
                if options.watch:
                    sources.insert(0, SweepFileSource(sweep, options.only, options.watch, state.history))
                driver.run(*sources)
        except SweepError as raised:
            error = raised
        if state.has_agenda and not options.only and not state.agenda.has_work_left():
            kept.forget_private_files(sweep.output)
    error = state.shutdown.error or error
    return SweepOutcome(
        sweep=state.agenda.sweep if state.has_agenda else sweep,
        history=None if error else state.history,
        worked_on=state.worked_on,
        was_cut_short=not state.has_agenda,
        signal=state.shutdown.signal,
        stopped_early=state.shutdown.was_asked,
        error=error,
    )


def _selected_experiments(sweep: Sweep, options: SweepOptions) -> list[Experiment]:
    """Returns the experiments that `--only` selects, or all of them without it.

    A wrong `--only` raises here, before anything is written to the output folder.
    """
    if not options.only:
        return experiments_in(sweep.runs, sweep.searches, sweep.stages)
    history = replay(sweep.output)
    agenda = SweepReader(sweep.output, history, sweep).agenda(Selection(options.only))
    check_selection(agenda)
    searches = (progress.search for progress in agenda.picked_searches())
    return experiments_in(agenda.picked_runs(), searches, agenda.picked_stages())


def _recover(driver: Driver, options: SweepOptions) -> bool:
    """Kills what an earlier, killed sweep left running, and brings the journal up to date.

    Returns False if this sweep is stopped before that is done.
    """
    sweep = driver.state.sweep
    history = driver.state.history
    report = driver.reporter.report
    left_open = [run for run in history.runs.values() if run.status == "running"]
    jobs = {job for run in left_open if (job := run.attempts[-1].start.job)} - {SSH, RAY}
    if not _await_remote_attempts(driver):
        return False
    if jobs or (sweep.slurm and not options.local):
        cancel_leftovers(sweep, jobs, report, may_go_on=driver.turn)
        if driver.state.shutdown.has_begun:
            return False
    for line in history.damaged_lines[:5]:
        report(Message(f"{sweep.output / NAME}:{line}: this line is damaged and was skipped", "warning"))
    if left_open and (killed := kill_marked(str(sweep.output), wait=_OLD_NODE_SECONDS)):
        report(Message(f"killed what an earlier start had left running: {killed} in all", "alert"))
    incoming.tidy(sweep.output)
    aside.finish_move(driver.journal)
    folder.remove_scratch(sweep.output / PROBE_FOLDER)
    folder.remove_scratch(sweep.output / folder.SNAPSHOT)
    driver.apply(EntriesRecovered(old_formats.missing_entries(sweep.output, history, sweep)))
    old_snapshots.make_private(sweep.output, history)
    listed = Agenda(sweep, history).runs if left_open else {}
    endings = []
    for run in left_open:
        files = metrics_files(history, run, sweep.output)
        ended = folder.read_ending(sweep.output, run.attempts[-1].start, files, sweep.objective)
        endings.append(EndingRead(ended, listed.get(run.plan.id)))
    driver.turn(endings)
    outdated = list(outdated_runs(sweep, history))
    driver.apply(RunsOutdated(outdated))
    if not driver.wait_for_rereading():
        return False
    if outdated:
        report(Message(f"read the metrics of {show_count(len(outdated), 'run')} again"))
    return True


def _await_remote_attempts(driver: Driver) -> bool:
    """Waits until any attempts that an earlier launch left on other machines are sure to have ended.

    A remote node kills its runs after `node_timeout` without a heartbeat. Returns False if the sweep is stopped during
    the wait.
    """
    sweep = driver.state.sweep
    says_so_at = time.monotonic() + _OLD_NODE_SECONDS
    while incoming.may_be_alive(sweep.output, sweep.node_timeout):
        if time.monotonic() > says_so_at:
            says_so_at = math.inf
            driver.reporter.report(
                Message("waiting until an earlier start's runs on other machines have ended", "warning")
            )
        if not driver.turn():
            return False
        time.sleep(0.1)
    return True


def _begin(driver: Driver, options: SweepOptions) -> bool:
    """Connects to the nodes if there is work, queues the sweep's runs, and tells the user what is to do.

    Returns False if there is no work, or if the sweep is stopped while it connects.
    """
    state = driver.state
    sweep = driver.state.sweep
    report = driver.reporter.report
    start_over = StartOver(aside.new_aside_folder(), frozenset(os.listdir(sweep.output))) if options.fresh else None
    proposal = RunsProposed(sweep, tuple(options.only), options.retry_failed, start_over, options.calls)
    experiments = experiments_to_run(Agenda(sweep, state.history, Selection(options.only)), state.history, proposal)
    if experiments and not _connect(driver, experiments, options):
        return False
    requests = state.nodes.requests_for(experiments)  # raises if a run needs more than any node has
    driver.apply(proposal)
    if state.shutdown.error:
        raise state.shutdown.error

    agenda = state.agenda
    for progress in agenda.picked_searches():
        if not progress.left:
            report(progress.ending())
    if not experiments:
        for name, follows in dict.fromkeys(
            (stage.experiment.name, stage.after.name) for stage in agenda.waiting_stages()
        ):
            report(Message(f"`{name}` waits for runs of `{follows}`, which this start does not run", "warning"))
        report(Message(f"nothing to do: {show_count(len(state.selected), 'run')} already ended"))
        return False
    folder.save_functions(sweep.output, experiments_in(sweep.runs, sweep.searches, sweep.stages))
    todo = [run for run in state.selected if not agenda.has_ended(run)]
    report(Message(f"{_describe_work(agenda, len(todo), len(state.selected))}; output in {sweep.output}"))
    for warning in _warnings_at_start(state.nodes, requests):
        report(Message(warning, "warning"))
    for message in old_snapshots.move_written_files(sweep, state.history):
        report(message)
    if sweep.snapshot and not driver.orders.snapshots.take_of_today():
        report(Message(f"the snapshot keeps only {MAX_FILES:,} code files; edits of the rest reach runs", "alert"))
    return True


def _connect(driver: Driver, experiments: list[Experiment], options: SweepOptions) -> bool:
    """Connects to the sweep's nodes. Returns False if the sweep is stopped first."""
    sweep = driver.state.sweep
    # A sweep that is started from inside a training may use only that training's machine and GPUs.
    is_local = options.local or "ISORUN_RUN_DIR" in os.environ
    if not is_local and (unused := slurm_job.describe_unused_components()):
        driver.reporter.report(Message(unused, "alert"))
    cluster = None if is_local else open_cluster(sweep, experiments)
    return driver.connect(cluster or LocalBackend(sweep))


def _describe_work(agenda: Agenda, todo: int, selected: int) -> str:
    """Returns the opening message's summary of the work, such as "12 runs to do (3 already ended)"."""
    searches = [progress for progress in agenda.picked_searches() if progress.left]
    counted = todo + sum(progress.runs_left for progress in searches if not progress.search.seconds)
    parts = [show_count(counted, "run")] if counted else []
    if seconds := max(
        (progress.search.seconds - progress.seconds_spent for progress in searches if progress.search.seconds),
        default=0,
    ):
        parts.append(f"{show_duration(seconds)} of search")
    text = f"{' and '.join(parts) or '0 runs'} to do"
    if selected > todo:
        text += f" ({selected - todo:,} already ended)"
    if stages := agenda.waiting_stages():
        text += f", then {listing(dict.fromkeys(stage.experiment.name for stage in stages))}"
    return text


def _warnings_at_start(nodes: NodePool, requests: Requests) -> Iterator[str]:
    if any(experiment.gpus is None and not request.gpus for experiment, request in requests.items()) and nodes.usable:
        yield f"{nodes.usable[0].ready.why_no_gpu}, so runs use the CPU"
    for experiment, request in requests.items():
        if experiment.batch and experiment.batch.find and not request.gpus and not experiment.host_memory:
            yield f"`{experiment.name}` keeps its batch: without a GPU, `find` needs `host_memory` as its limit"
    for node in (node for node in nodes.usable if not node.is_remote):
        yield from (f"{why}, and is left out" for why in why_out_of_use(node.machine))
        if any(request.gpus for request in requests.values()):
            for gpu in node.gpus:
                if held := node.held_by_caller.get(gpu.uuid):
                    yield f"this process holds {show_size(held)} on GPU {gpu.index}; runs get what is left"
        yield from node.ready.warnings
