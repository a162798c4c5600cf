"""Stops using a faulty GPU until the sweep is restarted, and repeats the runs that failed on it.

Some errors name the hardware. Otherwise a few bad settings look like a bad GPU: a run that fails at once frees its GPU,
so the next bad run lands on the same one. So after three like failures the GPU is a "suspect", and one failed run is
repeated on another GPU. If it works there, the suspect is "likely faulty", and one more such failure retires it. It is
restored if one of its failed runs later fails in the same way elsewhere.
"""

import math
from collections.abc import Iterable

from isorun.model.entries import RunRequeued
from isorun.model.gpus import Gpu
from isorun.model.messages import AttemptEnded
from isorun.model.notices import GpuRestored, GpuRetired
from isorun.model.outcome import Verdict
from isorun.policy.endings import circuit_breaker
from isorun.policy.endings.machine_faults import could_be_the_gpus_fault
from isorun.policy.placement import fitting
from isorun.scheduler.actions import Actions
from isorun.scheduler.nodes import GpuHealth
from isorun.scheduler.states import Assignment, BackingOff, Done, Queued
from isorun.scheduler.sweep_state import SweepState

_FAILURES = 3
_LONGEST_PAUSE = 300.0


def review(state: SweepState, assignment: Assignment, verdict: Verdict) -> Verdict:
    """Returns the verdict, with `failed` changed to `interrupted` if a faulty GPU is probably to blame.

    That is so if the attempt ran on a likely faulty GPU, and failed with the same error as that GPU's earlier runs.
    """
    streaks = (state.nodes.health[gpu.uuid].streak for gpu in _likely_faulty_gpus(state, assignment))
    if verdict.status == "failed" and any(
        streak and streak.error == circuit_breaker.error_kind(verdict.error) for streak in streaks
    ):
        return Verdict("interrupted", error=f"an error that runs meet on one GPU only: {verdict.error}", gpu_lost=True)
    return verdict


def retire(state: SweepState, assignment: Assignment, ended: AttemptEnded, verdict: Verdict) -> Actions:
    """Stops using the GPU whose fault ended an attempt.

    A GPU that has merely stopped answering (`ended.gpu_lost`) is not retired: its node watches it, and it can come
    back.
    """
    node = state.nodes.by_id.get(assignment.node)
    health = state.nodes.health
    blamed = _likely_faulty_gpus(state, assignment) or [
        gpu for gpu in assignment.gpus if gpu.uuid in ended.suspect_gpus
    ]
    new = [gpu for gpu in blamed or assignment.gpus if not health[gpu.uuid].is_retired]
    if node and new and not ended.gpu_lost:
        for record in (health[gpu.uuid] for gpu in new):
            record.is_retired = True
            if record.is_likely_faulty and record.streak:
                record.streak.runs[assignment.run.id] = None
            else:
                record.streak = None  # forget its failures, so that other runs' results cannot put this GPU back in use
        node.clear_cache()
        yield GpuRetired(node.place_of(new), verdict.error)


def after_quick_failure(state: SweepState, assignment: Assignment, verdict: Verdict) -> Actions:
    """Counts a run that failed at once against its GPUs, or clears a suspect GPU if the run fails elsewhere too."""
    for health in _end_pauses(state, assignment.run.id):
        health.streak = None  # the run fails on another GPU too, so the paused GPU is not to blame
    if not any(state.nodes.health[gpu.uuid].is_failing for gpu in assignment.gpus):
        yield from _clear_suspicion(state, assignment, verdict)
    for gpu in assignment.gpus:
        (health := state.nodes.health[gpu.uuid]).is_failing = True
        if could_be_the_gpus_fault(verdict.error or "") and not health.is_likely_faulty:
            health.streak = circuit_breaker.extended(health.streak, assignment.run.id, verdict.error, assignment.since)
            state.nodes.suspects.update([gpu.uuid] if len(health.streak.runs) >= _FAILURES else [])


def after_good_start(state: SweepState, assignment: Assignment) -> Actions:
    """Notes that a run works on its GPUs, which ends any suspicion of them.

    If the run was being repeated here to test a suspect GPU, that GPU becomes likely faulty, and its failed runs are
    queued again.
    """
    for gpu in assignment.gpus:
        health = state.nodes.health[gpu.uuid]
        health.is_failing = False
        # Clear the GPU's failures only if this run started after they began. An older run that works proves nothing.
        if not health.streak or health.streak.since <= assignment.since:
            health.streak = None
            health.likely_faulty_since = math.inf
    for health in _end_pauses(state, assignment.run.id):
        if health.streak:
            health.likely_faulty_since = state.now
            yield from _try_again(state, health.streak.runs, "a run that failed alike on its GPU works on another")


def check_suspects(state: SweepState) -> Actions:
    """Tests a suspect GPU by repeating one of its failed runs on another GPU.

    The suspect takes no runs during the test, so the test begins only once a sound GPU is idle.
    """
    pool = state.nodes
    for health in [pool.health[uuid] for uuid in sorted(pool.suspects)]:
        if health.checked_by and state.now >= health.paused_until:
            _end_pauses(state, health.checked_by)
        if health.checked_by or health.is_likely_faulty or health.is_retired or state.shutdown.has_begun:
            continue
        if (
            health.streak
            and len(health.streak.runs) >= _FAILURES
            and (id := _run_to_repeat_elsewhere(state, health.streak.runs))
        ):
            pool.checked_runs.add(id)
            # Pause every suspect GPU that the run failed on, since a run can use several.
            for other in (pool.health[uuid] for uuid in pool.suspects):
                if other.streak and id in other.streak.runs:
                    other.checked_by = id
                    other.paused_until = state.now + _LONGEST_PAUSE
            pool.clear_caches()
            yield from _try_again(state, [id], "on another GPU, to tell whether the first is at fault")


def _clear_suspicion(state: SweepState, assignment: Assignment, verdict: Verdict) -> Actions:
    """Clears a suspect GPU when a run that failed on it fails in the same way on a sound one."""
    kind = circuit_breaker.error_kind(verdict.error)
    for uuid in sorted(state.nodes.suspects - {gpu.uuid for gpu in assignment.gpus}):
        health = state.nodes.health[uuid]
        if (
            health.is_likely_faulty
            and health.streak
            and health.streak.error == kind
            and assignment.run.id in health.streak.runs
        ):
            state.nodes.health[uuid] = GpuHealth()
            state.nodes.clear_caches()
            places = (node.place_of([gpu]) for node in state.nodes.usable for gpu in node.gpus if gpu.uuid == uuid)
            yield from map(GpuRestored, places if health.is_retired else ())


def _likely_faulty_gpus(state: SweepState, assignment: Assignment) -> list[Gpu]:
    """Returns the attempt's GPUs that already counted as likely faulty when it was given them."""
    return [gpu for gpu in assignment.gpus if state.nodes.health[gpu.uuid].likely_faulty_since <= assignment.since]


def _run_to_repeat_elsewhere(state: SweepState, ids: Iterable[str]) -> str | None:
    """Returns the id of a failed run among `ids` to repeat on another GPU, or None.

    Each run is used for this test only once, and only when enough working GPUs are idle.
    """

    def is_idle_and_sound(slot: fitting.GpuSlot) -> bool:
        return slot.status.state == "ready" and not slot.runs and not state.nodes.health[slot.gpu.uuid].is_failing

    untried = (id for id in ids if id not in state.nodes.checked_runs and _may_try_again(state, id))
    if not (run := next(map(state.proposed, untried), None)):
        return None
    request = state.requests[run.experiment]
    machines = (node.machine for node in state.nodes.usable)
    return run.id if any(fitting.has_gpus_for(request, machine, is_idle_and_sound) for machine in machines) else None


def _end_pauses(state: SweepState, id: str) -> list[GpuHealth]:
    """Resumes the suspect GPUs that were paused while this run was tried elsewhere, and returns them."""
    paused = [health for uuid in sorted(state.nodes.suspects) if (health := state.nodes.health[uuid]).checked_by == id]
    for health in paused:
        health.checked_by = None
        state.nodes.clear_caches()
    return paused


def _may_try_again(state: SweepState, id: str) -> bool:
    """Returns whether a run has failed, is still in the sweep, and is ended or waiting for a retry."""
    run = state.proposed(id)
    history = state.history.runs[id]
    is_between_attempts = isinstance(state.runs.states.get(id), Done | BackingOff | Queued)
    has_failed = history.status == "failed" or (history.status == "pending" and bool(history.failures))
    return is_between_attempts and has_failed and run is not None and run.experiment in state.requests


def _try_again(state: SweepState, ids: Iterable[str], reason: str) -> Actions:
    """Queues the failed runs among `ids` for another attempt, each with a full set of retries."""
    for id in [id for id in ids if _may_try_again(state, id)]:
        yield RunRequeued(id=id, reason=reason)
        state.requeue(id)
