"""When a search should propose its next setting, and what becomes of that."""

import functools

from msgspec import structs

from isorun.model.entries import AttemptConcluded, RunPlanned, SettingProposed
from isorun.model.metrics import number
from isorun.model.notices import ObjectiveMissing, SearchResumed
from isorun.model.plan import Run, run_id
from isorun.policy import placement, search_settings
from isorun.policy.placement import ResourceRequest
from isorun.scheduler.actions import Actions
from isorun.scheduler.events import SettingSampled
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.search_progress import SearchProgress
from isorun.scheduler.states import AwaitingBatchSize, Queued
from isorun.scheduler.sweep_state import SweepState


def next_to_propose(state: SweepState) -> SearchProgress | None:
    """A setting is chosen only once it could start, so that the choice knows all that there is to know."""
    if state.is_serial and not state.is_idle:
        return None
    has_room = functools.cache(lambda request: _has_room(state, request))
    ready = (one for one in state.open_searches() if has_room(_least_request(state, one)) and not _waits(state, one))
    return min(ready, key=lambda progress: len(progress.settings), default=None)


def take_setting(state: SweepState, sampled: SettingSampled) -> Actions:
    search, setting = sampled.search, sampled.setting
    progress = state.searches.by_search.get(search)
    if not (progress and progress.left):
        return  # the file was edited, or the target was reached, while the sampler worked
    if setting is None:
        progress.left = 0
    else:
        experiment, runs = search.experiment, search_settings.runs_of(search, setting)
        yield SettingProposed(
            id=run_id(experiment.identity, setting, search.parent),
            experiment=experiment.identity_hash,
            params=setting,
            searched=experiment.searched,
            runs=[run.id for run in runs],
            parent=search.parent.id if search.parent else None,
        )
        state.searches.add(progress, setting, runs)
        progress.left -= 1
        for run in runs:
            yield RunPlanned.of(run)
            if not state.profiles.is_known(run):
                yield from state.profiles.update(run, sampled.profile)
            state.add_run(run)
            yield from check_target(state, run.id, state.standings.score(run.id))  # a grid may have run it before
    if not progress.left and not progress.has_reached_target and len(progress.settings) < search.runs:
        yield progress.ending()


def check_target(state: SweepState, id: str, score: float | None) -> Actions:
    progress, objective = state.searches.by_run.get(id), state.proposal.objective
    if progress and progress.left and objective and progress.reaches_target(score, objective.sign):
        progress.left, progress.has_reached_target = 0, True
        yield progress.ending()


def review_target(state: SweepState, id: str) -> Actions:
    """After a run has ended. One that reached the target and then crashed or diverged has not reached it."""
    progress, objective = state.searches.by_run.get(id), state.proposal.objective
    if not (progress and objective and progress.has_reached_target):
        yield from check_target(state, id, state.standings.score(id) if progress else None)
        return
    running = state.running_curves() if objective.at == "best" else {}
    ids = (run.id for _, runs in progress.settings for run in runs)
    scores = (running[one].score if one in running else state.standings.score(one) for one in ids)
    if not any(progress.reaches_target(score, objective.sign) for score in scores):
        progress.has_reached_target = False
        progress.left = search_settings.count_left(progress.search, len(progress.settings), state.searches.taken)
        yield from [SearchResumed(progress.search.label)] if progress.left else []


def check_objective(state: SweepState, run: Run, ending: AttemptConcluded) -> Actions:
    """A misspelt objective would otherwise show only in the morning, after a night of random, unstopped runs."""
    experiment, objective, logged = run.experiment, state.proposal.objective, ending.metrics.last
    if objective and experiment.needs_objective and experiment not in state.objective_checked:
        has_value = number(logged.get(objective.metric)) is not None
        if has_value or ending.verdict.status == "ok":
            state.objective_checked.add(experiment)
            yield from [] if has_value else [ObjectiveMissing(experiment.name, objective.metric, list(logged))]


def _least_request(state: SweepState, progress: SearchProgress) -> ResourceRequest:
    """A run whose need is estimated may fit into any gap."""
    experiment = progress.search.experiment
    request = state.requests[experiment]
    return structs.replace(request, booking=1) if experiment.gpu_memory == "auto" and request.gpus else request


def _waits(state: SweepState, progress: SearchProgress) -> bool:
    progress.unfinished = {id for id in progress.unfinished if not state.history.runs[id].has_ended}
    return any(isinstance(state.runs.states.get(id), Queued | AwaitingBatchSize) for id in progress.unfinished)


def _has_room(state: SweepState, request: ResourceRequest) -> bool:
    waiting, nodes = state.runs.queue.requests(), state.nodes.usable
    # Only a run in the queue brings in a node, or has the sweep say what keeps it from an idle GPU.
    if not waiting and (not nodes or any(_stands_idle(node, request) for node in nodes)):
        return True
    offers = (placement.place([*waiting, request], node.machine) for node in nodes)
    return request not in waiting and any(offer and offer.request == request for offer in offers)


def _stands_idle(node: NodeState, request: ResourceRequest) -> bool:
    machine = node.machine
    has_idle_gpu = bool(request.gpus) and any(not slot.runs and request.allows(slot.gpu) for slot in machine.slots)
    return not machine.running or (has_idle_gpu and len(machine.running) != machine.parallel)
