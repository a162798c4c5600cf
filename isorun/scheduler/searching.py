"""Decides when a search should propose its next setting, and turns that setting into runs."""

import itertools

from msgspec import structs

from isorun.model.entries import AttemptConcluded, RunPlanned, SettingProposed
from isorun.model.metrics import number
from isorun.model.notices import ObjectiveMissing
from isorun.model.plan import Experiment, Run, run_id
from isorun.policy.placement import fitting
from isorun.policy.placement.fitting import ResourceRequest
from isorun.scheduler import rereading, sharing, transfers
from isorun.scheduler.actions import Actions
from isorun.scheduler.events import SettingSampled
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import AwaitingBatchSize, Finishing, Queued
from isorun.scheduler.sweep_state import SweepState
from isorun.study import search_settings
from isorun.study.search_progress import SearchProgress


def next_to_propose(state: SweepState) -> SearchProgress | None:
    """Returns the search that should propose a setting now, if any.

    A setting is chosen only when there is room to start its run, so that the choice uses the newest results.
    """
    if state.rereading or (state.is_serial and not state.is_idle):
        return None
    ready: list[SearchProgress] = []
    for experiment in state.runs_to_propose():
        if _has_room(state, _smallest_request(state, experiment)):
            in_turn = state.agenda.open_searches.in_turn(experiment)
            ready += itertools.islice((progress for progress in in_turn if not _has_waiting_run(state, progress)), 1)
    return min(ready, key=lambda progress: (len(progress.settings), progress.number), default=None)


def add_spare_seed(state: SweepState) -> bool:
    """Adds a seed to a setting under `seeds: {min, max}`, if a GPU would otherwise be idle.

    GPUs fall idle while the comparison of the settings waits for their last runs. Returns whether a seed was added.
    """
    if state.runs.queue or state.shutdown.has_begun or not state.in_progress:
        return False
    for race in state.agenda.open_races():
        experiment = race.entrants[0].runs[0].experiment
        if experiment not in state.requests or not _has_room(state, _smallest_request(state, experiment)):
            continue
        entrant = race.spare_seed()
        if entrant and state.agenda.is_picked(entrant.run_with(len(entrant.runs))):
            state.agenda.add_seeds(entrant, len(entrant.runs) + 1)
            return True
    return False


def take_setting(state: SweepState, sampled: SettingSampled) -> Actions:
    """Adds the runs for a setting that the sampler has proposed."""
    search = sampled.search
    setting = sampled.setting
    agenda = state.agenda
    progress = agenda.searches.get(search.key)
    if not (progress and progress.left):
        return  # the file was edited, or the target was reached, while the sampler worked
    if setting is None:
        agenda.mark_as_used_up(progress)
    else:
        experiment = search.experiment
        runs = search_settings.runs_of(search, setting)
        proposed = SettingProposed(
            id=run_id(experiment.identity, setting, search.parent),
            experiment=experiment.identity_hash,
            params=setting,
            searched=experiment.searched,
            runs=[run.id for run in runs],
            parent=search.parent.id if search.parent else None,
        )
        yield proposed
        for run in runs:
            yield RunPlanned.of(run)
            if not state.profiles.is_known(run):
                yield from state.profiles.update(run, sampled.profile)
        agenda.add_proposal(progress, proposed)
        for run in runs:  # a grid may already have run this setting
            yield from rereading.ask_if_outdated(state, run.id)
    if not progress.left and (progress.at_target or progress.has_converged or len(progress.settings) < search.runs):
        yield progress.ending()


def check_objective(state: SweepState, run: Run, ending: AttemptConcluded) -> Actions:
    """Warns if an experiment's first successful run never logged the objective's metric.

    A misspelt name would otherwise show only after a night in which the search chose at random and no run was stopped
    early.
    """
    experiment = run.experiment
    objective = state.objective
    logged = state.history.runs[run.id].last_metrics
    if objective and experiment.needs_objective and experiment not in state.objective_checked:
        has_value = number(logged.get(objective.metric)) is not None
        if has_value or ending.verdict.status == "ok":
            state.objective_checked.add(experiment)
            if not has_value:
                yield ObjectiveMissing(experiment.name, objective.metric, list(logged))


def _smallest_request(state: SweepState, experiment: Experiment) -> ResourceRequest:
    """Returns the smallest request that a run of this experiment might make.

    Under `gpu_memory: auto` the run's need is not known yet, so the request is for one byte.
    """
    request = state.requests[experiment]
    return structs.replace(request, booking=1) if experiment.gpu_memory == "auto" and request.gpus else request


def _has_waiting_run(state: SweepState, progress: SearchProgress) -> bool:
    kinds: tuple[type, ...] = (Queued, AwaitingBatchSize)
    if progress.search.seconds:  # wait for a finishing run's ending, which may use up the search's time
        kinds += (Finishing,)
    return any(isinstance(state.runs.states.get(id), kinds) for id in progress.unfinished)


def _has_room(state: SweepState, request: ResourceRequest) -> bool:
    """Returns whether a new run with this request could start without waiting behind the queued ones."""
    waiting, _ = sharing.whose_turn(state, state.runs.queue.requests())
    nodes = state.nodes.usable
    # If no run is queued, let the search propose a run even if it cannot start yet. Only a queued run makes the backend
    # ask for a node, or makes the sweep say why a GPU is idle.
    if not waiting and (not nodes or any(_stands_idle(node, request) for node in nodes)):
        return True
    offers = (fitting.place(transfers.startable_on(state, node, [*waiting, request]), node.machine) for node in nodes)
    return request not in waiting and any(offer and offer.request == request for offer in offers)


def _stands_idle(node: NodeState, request: ResourceRequest) -> bool:
    """Returns whether a node has no runs, or is below `parallel` and has a free GPU for this request."""
    machine = node.machine
    has_idle_gpu = bool(request.gpus) and any(not slot.runs and request.allows(slot.gpu) for slot in machine.slots)
    return not machine.running or (has_idle_gpu and len(machine.running) != machine.parallel)
