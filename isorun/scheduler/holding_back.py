"""Holds back an experiment's waiting runs after several in a row fail at once with the same error.

The experiment's `CircuitBreaker` counts the failures, and is "tripped" while runs are held back.
"""

from collections.abc import Hashable, Iterable

from isorun.model.axis import comparable
from isorun.model.call import Call
from isorun.model.notices import RunsHeldBack, RunsReleased
from isorun.model.outcome import ENDED_WELL, Verdict
from isorun.policy.endings import circuit_breaker
from isorun.scheduler.actions import Actions
from isorun.scheduler.states import Assignment, AwaitingBatchSize, HeldBack, Queued, Starting
from isorun.scheduler.sweep_state import SweepState


def after_quick_failure(state: SweepState, assignment: Assignment, verdict: Verdict) -> Actions:
    """Counts a run that failed at once, and holds back its experiment's waiting runs after too many.

    Failures are counted by the experiment's identity, so a run still counts if keys such as `timeout` were edited while
    it ran.
    """
    id = assignment.run.id
    experiment = assignment.run.experiment
    breaker = state.breakers[experiment.identity_hash]
    if breaker.is_tripped:
        return
    breaker.streak = streak = circuit_breaker.extended(breaker.streak, id, verdict.error, assignment.since)
    breaker.code = _code_fingerprint_of(state, id)
    if len(streak.runs) < breaker.limits.get((breaker.code, streak.error), circuit_breaker.RUNS):
        return
    ended = (id for id in state.agenda.runs if state.history.runs[id].has_ended)
    earlier = [other for other in _in_same_experiment(state, assignment, ended) if other not in streak.runs]
    statuses = [
        state.history.runs[other].status for other in earlier if _code_fingerprint_of(state, other) == breaker.code
    ]
    succeeded = sum(status in ENDED_WELL for status in statuses)
    limit = circuit_breaker.failures_to_trip(succeeded, statuses.count("failed"))
    if len(streak.runs) < limit:
        breaker.limits[breaker.code, streak.error] = limit
        return
    breaker.is_tripped = True
    breaker.has_worked = bool(succeeded)
    # Runs that wait for a retry are not held back, since the cause might be gone by the time they run.
    waiting = _in_same_experiment(state, assignment, state.runs.of_type(Queued, AwaitingBatchSize, Starting))
    held = [other for other in waiting if not state.history.runs[other].failures]
    if succeeded and held:  # only one part of the grid may be failing, so two runs from other parts still go ahead
        worked = [other for other in earlier if state.history.runs[other].status in ENDED_WELL]
        spared = _least_like_failures(state, held, streak.runs, worked), held[-1]
        held = [other for other in held if other not in spared]
    for other in reversed(held):
        state.runs.move(other, HeldBack())
    unproposed = state.agenda.open_searches.runs_left.items()
    to_propose = sum(runs for searched, runs in unproposed if searched.identity_hash == experiment.identity_hash)
    if count := len(held) + to_propose:
        yield RunsHeldBack(experiment.name, count, len(streak.runs), verdict.error)


def after_good_start(state: SweepState, assignment: Assignment) -> Actions:
    """Releases an experiment's held runs once an attempt has succeeded, or at least not failed at once."""
    experiment = assignment.run.experiment
    breaker = state.breakers[experiment.identity_hash]
    if not breaker.streak:
        return
    held = _in_same_experiment(state, assignment, state.runs.of_type(HeldBack)) if breaker.is_tripped else []
    is_the_first = (
        breaker.is_tripped and not breaker.has_worked and _code_fingerprint_of(state, assignment.run.id) == breaker.code
    )
    if assignment.since < breaker.streak.since and not is_the_first:
        # This run started before the failures began, so its good start does not show that they are over. Let one held
        # run start to find out.
        for id in held[-1:]:
            state.requeue(id)
        return
    breaker.reset()
    for id in held:
        state.requeue(id)
    if held:
        yield RunsReleased(experiment.name)


def hopeless_work(state: SweepState) -> Call | None:
    """Returns the held-back runs and searches of `isorun run` calls, so that they can be cancelled.

    They use the code as it was at the call, so no edit can fix them, and they would delay new calls. Returns None if
    there are none, or if the sweep is still busy or is stopping.
    """
    if not state.is_idle or state.shutdown.has_begun:
        return None
    held = (id for id in state.runs.of_type(HeldBack) if (run := state.proposed(id)) and run.experiment.kept_code)
    searches = (experiment.identity_hash for experiment in state.agenda.open_searches.runs_left if experiment.kept_code)
    work = Call(frozenset(held), frozenset(identity for identity in searches if state.breakers[identity].is_tripped))
    return work if work.runs or work.open_ended else None


def _least_like_failures(state: SweepState, ids: list[str], failed: Iterable[str], worked: Iterable[str]) -> str:
    """Picks the waiting run whose params least resemble those of the failed runs."""

    def values_of(some: Iterable[str]) -> set[Hashable]:
        return {(name, comparable(value)) for id in some for name, value in state.history.runs[id].plan.params.items()}

    doubtful = values_of(failed) - values_of(worked)
    counts = {id: len(values_of([id]) & doubtful) for id in ids}
    fewest = min(counts.values())
    best = [id for id in ids if counts[id] == fewest]
    return best[len(best) // 2]


def _in_same_experiment(state: SweepState, assignment: Assignment, ids: Iterable[str]) -> list[str]:
    """Returns the runs among `ids` that share the experiment of `assignment`, in the file's order."""
    identity = assignment.run.experiment.identity_hash
    found = (id for id in ids if (run := state.proposed(id)) and run.experiment.identity_hash == identity)
    return sorted(found, key=state.positions.__getitem__)


def _code_fingerprint_of(state: SweepState, id: str) -> str | None:
    """Returns the fingerprint of the code that a run's last attempt used, or None if it has had none."""
    attempts = state.history.runs[id].attempts
    return attempts[-1].fingerprint if attempts else None
