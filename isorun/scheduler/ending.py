"""Handles nodes' reports on attempts: follows progress, records each ending, and decides on retries."""

from collections.abc import Generator

from msgspec import structs

from isorun.model.entries import (
    AttemptConcluded,
    AttemptWarned,
    CurveSummarized,
    PackagesRecorded,
    RunOutputsFound,
    RunRequeued,
)
from isorun.model.file_use import FileUse
from isorun.model.history import SweepHistory
from isorun.model.messages import AttemptEnded, MemoryContext, Progress, ResourcesFreed
from isorun.model.notices import BatchSearchEnded, ProbeEnded, RunEnded, RunWarned
from isorun.model.outcome import ENDED_WELL, AttemptWarning, OomDetails, PeakMemory, Verdict
from isorun.model.params import hash_of_values
from isorun.model.plan import Run
from isorun.policy.endings import resuming
from isorun.policy.endings.circuit_breaker import AT_ONCE_SECONDS
from isorun.policy.endings.usage_errors import usage_hint
from isorun.policy.endings.verdict import booking_warnings, exit_warnings, judge
from isorun.policy.memory import allocator, oom_advice, oom_details
from isorun.policy.memory.batch import sizes_of
from isorun.policy.memory.recovery import PastAttempt, Retry, RetryOptions, next_step
from isorun.scheduler import disk_space, early_stopping, gpu_health, holding_back, rereading, searching, sharing
from isorun.scheduler.actions import Action, Actions, ReadEnding, RemoveProbeFiles, TidyAttemptFiles
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import Assignment, BackingOff, Done, Finishing, Lost, Probing, Running
from isorun.scheduler.sweep_state import SweepState
from isorun.study import doubts
from isorun.study.code_versions import edited_since_call, metrics_files
from isorun.study.outdated import needs_summary

_RECENT_LOG = 20_000  # characters at the end of the log to search; a usage message can be long


def follow_progress(state: SweepState, node: NodeState, progress: Progress) -> Actions:
    """Stores a running attempt's latest progress, and tells the user of its new warnings.

    It also checks `early_stop.time`, and notes when the attempt has run long enough to have started well.
    """
    current = node.runs[progress.run_id]
    history = state.history.runs[progress.run_id]
    assignment = current.assignment
    booked = assignment.booked
    before = assignment.progress
    assignment.progress = progress
    if assignment.booked != booked:
        node.clear_cache()
    # Show every new stall, even in a probe, since an earlier stall might have been only a slow start. Other kinds of
    # warning are shown once per attempt.
    stalls = [
        warning
        for warning in progress.warnings
        if warning.kind == "stalled" and not (before and warning in before.warnings)
    ]
    if isinstance(current, Probing):
        yield from (RunWarned(history.plan, warning) for warning in stalls)
    elif isinstance(current, Running):
        rooms = (gpu.total - node.statuses[gpu.uuid].others for gpu in assignment.gpus if gpu.total)
        for warning in [*assignment.growth.add(progress, min(rooms, default=None)), *progress.warnings]:
            if warning in stalls or warning.kind not in (known.kind for known in history.attempts[-1].early_warnings):
                yield AttemptWarned(id=progress.run_id, warning=warning)
                yield RunWarned(history.plan, warning)
        yield from early_stopping.check_time(state, assignment, progress.seconds)
        if state.now > assignment.since + AT_ONCE_SECONDS:
            yield from _note_good_start(state, assignment)


def free_resources(state: SweepState, freed: ResourcesFreed) -> None:
    """Lets the next run have an attempt's GPUs before the node has said how the attempt ended.

    The GPUs are usually not freed early if this is not the run's first attempt, or while `gpu_memory: auto` has no
    measurement. In those cases the ending can change the next run's memory settings.
    """
    if isinstance(current := state.runs.states[id := freed.run_id], Running):
        run = current.assignment.run
        is_being_measured = run.experiment.gpu_memory == "auto" and not state.profiles.of(run).booking
        if freed.is_certain or (not is_being_measured and len(state.history.runs[id].attempts) == 1):
            state.runs.move(id, Finishing(current.assignment))


def lose(state: SweepState, node: NodeState, id: str, neighbours: int) -> Actions:
    """Handles a run whose node is gone.

    The driver is asked to read a started attempt's ending from the disk. A probe, or a run that had not started yet,
    goes back to the queue.
    """
    current = node.runs[id]
    if isinstance(current, Running | Finishing):
        memory = MemoryContext(host_total=node.ready.host_total, neighbours=neighbours)
        state.runs.move(id, Lost(current.assignment, node.leaving, node.was_killed, memory))
        run = state.history.runs[id]
        yield ReadEnding(run.attempts[-1].start, metrics_files(state.history, run, state.sweep.output))
    else:
        if current.search:
            yield RemoveProbeFiles(current.plan.run_dir)
        state.requeue(id, current.search)


def end(state: SweepState, ended: AttemptEnded) -> Actions:
    """Judges an attempt or probe that has ended, records the verdict, and decides on a retry."""
    id = ended.run_id
    current = state.runs.states[ended.run_id]
    if isinstance(current, Probing):
        yield from _end_probe(state, current, ended)
        return
    assert isinstance(current, Running | Finishing | Lost)
    assignment = current.assignment
    node_problem = current.node_problem if isinstance(current, Lost) else state.nodes.by_id[assignment.node].leaving
    seconds = state.now - assignment.since if ended.seconds is None else ended.seconds
    ended = structs.replace(ended, seconds=seconds)
    state.busy_seconds += seconds
    ended = disk_space.review(state, assignment.run, ended)
    verdict = gpu_health.review(state, assignment, judge(ended))
    if isinstance(current, Lost) and current.node_was_killed and verdict == Verdict("interrupted"):
        ended, verdict = _blame_for_killed_node(state, current, ended)
    verdict, retry = yield from _conclude(state, ended, verdict, state.proposed(id), assignment, node_problem)
    status = verdict.status
    if retry and retry.backoff:
        state.runs.move(id, BackingOff(state.now + retry.backoff))
    elif retry or (status == "interrupted" and node_problem):  # losing its node uses up no retry
        state.requeue(id, waits_for_empty_gpu_until=state.now + (retry.patience if retry else 0))
    else:
        state.runs.move(id, Done(status))
    yield from _react_to_faults(state, assignment, ended, verdict)
    yield from rereading.ask_if_outdated(state, id)
    if verdict.bad_checkpoint or verdict.is_discarded:  # such a failure says nothing about the code or the GPU
        return
    if status == "failed" and seconds <= AT_ONCE_SECONDS:
        yield from gpu_health.after_quick_failure(state, assignment, verdict)
        yield from holding_back.after_quick_failure(state, assignment, verdict)
    elif status in (*ENDED_WELL, "oom", "timeout") or seconds > AT_ONCE_SECONDS:
        yield from _note_good_start(state, assignment, is_final=status in ENDED_WELL)
    if status in ENDED_WELL:
        yield from disk_space.after_finished_run(state, assignment.run)


def _note_good_start(state: SweepState, assignment: Assignment, *, is_final: bool = False) -> Actions:
    """Notes that an attempt has not failed right away, which suggests that its experiment and its GPUs work."""
    if is_final or not assignment.has_started_well:
        assignment.has_started_well = True
        yield from holding_back.after_good_start(state, assignment)
        yield from gpu_health.after_good_start(state, assignment)


def _react_to_faults(state: SweepState, assignment: Assignment, ended: AttemptEnded, verdict: Verdict) -> Actions:
    """Retires a GPU or stops the sweep, if a lost GPU or a full disk has ended this attempt."""
    node = state.nodes.by_id.get(assignment.node)
    if verdict.gpu_lost:
        yield from gpu_health.retire(state, assignment, ended, verdict)
    if verdict.disk_full:
        yield from disk_space.stop_for(state, verdict.error, node.name if node and node.is_remote else None)


def _blame_for_killed_node(state: SweepState, lost: Lost, ended: AttemptEnded) -> tuple[AttemptEnded, Verdict]:
    """Judges an attempt whose node process got SIGKILL.

    The first time, the run counts as interrupted. If it happens to the same run again, it counts as out of host memory,
    since some Slurm clusters kill a whole step when one process runs out.
    """
    if not any(attempt.end and attempt.end.verdict.node_killed for attempt in state.history.runs[ended.run_id].round):
        return ended, Verdict("interrupted", error=lost.node_problem, node_killed=True)
    state.ooms_that_killed_nodes += 1
    progress = lost.assignment.progress
    usage = PeakMemory(host=progress.memory.host if progress else None)
    error = "isorun's process on its node was killed with it more than once, as Slurm does after an OOM"
    ended = structs.replace(ended, usage=usage, memory_context=lost.memory_context)
    return ended, Verdict("oom", "host", error, node_killed=True)


def end_earlier_attempt(state: SweepState, ended: AttemptEnded, run: Run | None) -> Actions:
    """Judges and records the ending of an attempt that an earlier isorun process left unrecorded.

    `run` is None if the run is no longer in the sweep file.
    """
    yield from _conclude(state, ended, judge(ended), run, None, None)
    if state.history.runs[ended.run_id].has_ended:
        state.worked_on.add(ended.run_id)


def _conclude(
    state: SweepState,
    ended: AttemptEnded,
    verdict: Verdict,
    run: Run | None,
    assignment: Assignment | None,
    node_problem: str | None,
) -> Generator[Action, None, tuple[Verdict, Retry | None]]:
    """Records in the journal how an attempt ended, and returns its verdict and the retry, if any.

    `run` is None if an edit has removed the run from the sweep file.
    """
    history = state.history.runs[ended.run_id]
    attempt = history.attempts[-1]
    verdict, stopped_early = early_stopping.apply_decision(attempt, ended, verdict)
    if attempt.cancel_requested and verdict.status != "ok":
        verdict = Verdict("cancelled")
    elif verdict == Verdict("interrupted"):
        verdict = Verdict("interrupted", error=node_problem)
    elif verdict.status == "failed" and attempt.start.settings.expandable and allocator.is_refusal(verdict.error):
        # Count the attempt as interrupted, not failed. Its error comes from the allocator's `expandable_segments`,
        # which isorun turned on, so the run is not to blame.
        verdict = Verdict("interrupted", error=verdict.error)
    elif verdict.status == "failed":
        style = run.experiment.flags if run and run.experiment.program.takes_flags else None
        output = f"{verdict.error}\n{ended.log_tail[-_RECENT_LOG:]}"
        hint = usage_hint(history.plan.params, style, output, is_from_call=bool(run and run.experiment.kept_code))
        verdict = structs.replace(verdict, error=f"{verdict.error}{hint}")
        verdict = resuming.review_failure(history, run.experiment.resume if run else None, ended, verdict)
    files = sharing.review(state.history, history, ended.file_use, verdict)
    verdict = files.verdict
    stopped_early = stopped_early and not verdict.is_discarded
    warnings = [*ended.warnings, *exit_warnings(ended), *files.warnings]
    warnings += booking_warnings(run.experiment.gpu_memory if run else None, ended.usage.gpu)
    if run and run.experiment.kept_code:
        warnings += edited_since_call(state.history, ended.file_use.read_as_edited)
    early = [
        warning for warning in attempt.early_warnings if warning.kind != "stalled" or verdict.status == "interrupted"
    ]
    growth = assignment.growth.final_warnings() if assignment else early
    warnings += [warning for warning in growth if warning.kind not in {known.kind for known in warnings}]
    oom = _measure_oom(ended, verdict, warnings)

    past = [
        PastAttempt(attempt.start.settings, attempt.end.verdict, attempt.end.oom_details)
        for attempt in history.round
        if attempt.end
    ]
    past.append(last := PastAttempt(attempt.start.settings, verdict, oom))
    options = _retry_options(state, run, ended, has_run_out=bool(oom)) if run else RetryOptions()
    retry = next_step(past, options) if run else None
    if oom:
        error = oom_advice.describe_oom(last, oom) if retry else oom_advice.describe_final_oom(past, oom, options)
        verdict = structs.replace(verdict, error=error)

    yield from files.entries
    packages = yield from _record_code(state.history, ended.file_use)
    yield (
        entry := AttemptConcluded(
            id=ended.run_id,
            verdict=verdict,
            metrics=ended.metrics,
            # The end time is the start plus the duration, since the wall clock can be reset during a run, or differ
            # between hosts.
            at=None if ended.seconds is None else round(attempt.start.at + ended.seconds, 3),
            exit_code=ended.exit_code,
            released=ended.released,
            usage=ended.usage,
            warnings=warnings,
            oom_details=oom,
            log=attempt.start.log,
            log_is_read=ended.log_is_read,
            stopped_early=stopped_early,
            code=ended.file_use.fingerprint,
            packages=packages,
        )
    )
    if ended.curve and needs_summary(history, state.objective):
        yield CurveSummarized(id=ended.run_id, curve=ended.curve)
    state.agenda.standings.running.pop(ended.run_id, None)
    # Use the run's definition from when the attempt started, since an edit of the sweep file may have given it another
    # memory profile.
    if run:
        yield from state.profiles.after_attempt(assignment.run if assignment else run, past, retry, ended)
    if retry:
        yield RunRequeued(id=ended.run_id, reason=retry.reason, settings=retry.settings)
    yield TidyAttemptFiles(attempt.start, assignment.growth.timeline.samples if assignment else [])
    yield RunEnded(history.plan, entry, ended.seconds, bool(attempt.start.gpus), attempt.stopped_by)
    if run:
        yield from searching.check_objective(state, run, entry)
    announced = {warning.kind for warning in attempt.early_warnings}
    if run and history.digest and not any(warning.kind == "no_effect" for warning in warnings):
        twin = state.first_with_digest.setdefault((run.experiment.identity_hash, history.digest), run.id)
        if twin != run.id:
            # This warning is only shown, and is not saved in the journal. `isorun results` works it out again, for both
            # runs.
            warnings = [*warnings, doubts.no_effect(history.plan, state.history.runs[twin].plan)]
    yield from (RunWarned(history.plan, warning) for warning in warnings if warning.kind not in announced)
    return verdict, retry


def _record_code(history: SweepHistory, use: FileUse) -> Generator[Action, None, str | None]:
    """Yields journal entries for an attempt's code, output files and packages, if not yet recorded.

    Returns the fingerprint of the packages.
    """
    yield from history.entries_to_record(use.fingerprint, use.code)
    if new := sorted(set(use.outputs) - history.run_outputs):
        yield RunOutputsFound(paths=new)
    if not use.environment:
        return None
    fingerprint = hash_of_values(use.environment, use.packages)
    if fingerprint not in history.packages:
        yield PackagesRecorded(fingerprint=fingerprint, environment=use.environment, versions=use.packages)
    return fingerprint


def _measure_oom(ended: AttemptEnded, verdict: Verdict, warnings: list[AttemptWarning]) -> OomDetails | None:
    grew = any(warning.kind == f"{verdict.oom}_growth" for warning in warnings)
    return structs.replace(oom_details.measure(ended, verdict), grew=grew) if verdict.oom else None


def _retry_options(state: SweepState, run: Run, ended: AttemptEnded, *, has_run_out: bool) -> RetryOptions:
    request = state.requests.get(run.experiment)
    return RetryOptions(
        retries=run.experiment.retries,
        sizes=sizes_of(run),
        gpu_sizes=state.nodes.gpu_sizes(request) if request and has_run_out else [],
        may_expand=ended.may_expand and not state.profiles.of(run).cannot_expand,
        known_to_fit=state.profiles.of(run).fitted.get(ended.hardware),
    )


def _end_probe(state: SweepState, probing: Probing, ended: AttemptEnded) -> Actions:
    """Gives a probe's result to its batch size search, and queues the run for another probe or to train.

    When the search is over, its result is saved in the run's memory profile. A run of `isorun find-batch` ends at that
    point instead.
    """
    search = probing.search
    assignment = probing.assignment
    verdict = judge(ended)
    run = assignment.run
    node = state.nodes.by_id[assignment.node]
    yield RemoveProbeFiles(probing.plan.run_dir)
    yield from _react_to_faults(state, assignment, ended, verdict)
    if verdict.status != "interrupted":
        yield ProbeEnded(run, node.place_of(assignment.gpus), *search.take(ended, verdict))
    if search.result is None:
        state.requeue(run.id, search)
        return
    yield BatchSearchEnded(run, search.result)
    if run.probe_only:
        state.runs.move(run.id, Done("ok" if search.result.batch_size else "failed"))
        return
    probed_on = min((gpu.total or 0 for gpu in assignment.gpus), default=0)
    sizes = state.nodes.gpu_sizes(structs.replace(assignment.request, gpu_kind=None))
    bigger = next((size for size in sizes if size > probed_on), None)
    yield from state.profiles.after_search(run, search.key, search.result, bigger)
    state.requeue(run.id)
