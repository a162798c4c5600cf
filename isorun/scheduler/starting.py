"""From the queue to a node: gives waiting runs their GPUs, and starts them once the driver has prepared them."""

from collections.abc import Iterator

from msgspec import structs

from isorun.model.entries import AttemptStarted
from isorun.model.gpus import Gpu, hardware_of
from isorun.model.history import RunHistory
from isorun.model.messages import MAX_STANDBYS
from isorun.model.notices import RunStarted, Waiting, WaitReason
from isorun.model.outcome import MemorySettings
from isorun.model.params import Params, label
from isorun.model.plan import Run
from isorun.policy.endings.resuming import skipped_checkpoints
from isorun.policy.memory.batch import sizes_of
from isorun.policy.memory.batch_probing import BatchProbing
from isorun.policy.memory.growth import GrowthMonitor
from isorun.policy.placement import multi_node, resource_requests
from isorun.policy.placement.fitting import Placement, ResourceRequest
from isorun.scheduler import sharing, transfers
from isorun.scheduler.actions import PROBE_FOLDER, Actions, AttemptPlan, PrepareAttempt, PrepareTransfer, Send, WarmUp
from isorun.scheduler.events import AttemptPrepared
from isorun.scheduler.memory import EMPTY_PROFILE
from isorun.scheduler.nodes import NodeOffer, NodeState
from isorun.scheduler.states import Assignment, AwaitingBatchSize, BackingOff, Probing, Queued, Running, Starting
from isorun.scheduler.sweep_state import SweepState
from isorun.study.code_versions import metrics_files


def start_what_fits(state: SweepState, backend_waits: list[WaitReason]) -> Actions:
    """Starts as many waiting runs as fit, and tells the user why the others wait."""
    offers: dict[NodeState, NodeOffer] = {}
    turn_waits: list[WaitReason] = []
    if not state.shutdown.has_begun:
        for id, awaiting in state.runs.of_type(AwaitingBatchSize).items():
            if awaiting.key not in state.runs.searches:
                state.requeue(id)
        for id, backing_off in state.runs.of_type(BackingOff).items():
            if state.now >= backing_off.until:
                state.requeue(id)
        used: dict[NodeState, None] = {}
        while state.nodes.usable:
            waiting, turn_waits = sharing.whose_turn(state, _current_requests(state))
            if transfer := transfers.next_to_send(state, waiting):
                yield _begin_transfer(state, *transfer)
                continue
            offers = _offers_by_node(state, waiting)
            if best := _best_leased(state, offers):
                used[best[0]] = None
                yield from _assign_gpus(state, *best)
                continue
            without_work = [node for node, offer in offers.items() if not offer.placement]
            if not (transfer := transfers.next_to_move(state, waiting, without_work)):
                break
            yield _begin_transfer(state, *transfer)
        turn_waits += transfers.wait_reasons(state)
        yield from (WarmUp(node.id, list(_likely_next(state, node))) for node in used)
    for node, offer in offers.items():
        if lease := node.leases.ask_for(offer.to_lease, state.now):
            yield Send(node.id, lease)  # the node's answer causes another tick, which starts the run
    yield from _announce_waits(state, [*backend_waits, *turn_waits, *_wait_reasons(offers)])


def start_prepared(state: SweepState, prepared: AttemptPrepared) -> Actions:
    """Records that an attempt starts, and sends it to its node, now that the driver has built its order."""
    plan = prepared.plan
    run = prepared.plan.run
    starting = state.runs.states.get(run.id)
    if not isinstance(starting, Starting) or starting.plan is not plan:
        return  # the run was cancelled, edited or stopped meanwhile
    node = state.nodes.by_id[starting.assignment.node]
    history = state.history.runs[run.id]
    sizes = sizes_of(run)
    order = prepared.order
    if starting.search:
        state.runs.move(run.id, Probing(starting.assignment, plan, starting.search))
    else:
        reason = _reason_for_attempt(history, plan.changes)
        if prepared.checkpoint and prepared.checkpoint.is_passed:
            reason = "; ".join(filter(None, [reason, f"resuming from {prepared.checkpoint.path}"]))
        state.runs.move(run.id, Running(starting.assignment))
        state.worked_on.add(run.id)
        transfers.forget(state, run)
        yield from state.history.entries_to_record(prepared.code.fingerprint, prepared.code_files)
        yield AttemptStarted(
            id=run.id,
            at=round(prepared.at, 3),
            reason=reason or "first attempt",
            node=node.name,
            gpus=[gpu.index for gpu in plan.gpus],
            log=prepared.log,
            metrics=prepared.metrics,
            code=prepared.code,
            code_file=prepared.code_file,
            gpu_total=min((gpu.total for gpu in plan.gpus if gpu.total), default=None),
            host_cap=run.experiment.host_memory,
            job=node.job,
            settings=plan.settings,
            changes=plan.changes,
            patterns_hash=prepared.patterns_hash,
            checkpoint=prepared.checkpoint,
            config_file=prepared.config_file,
            warnings=sizes.warnings(plan.settings.batch) if sizes and plan.settings.batch else [],
        )
        yield RunStarted(history.plan, node.place_of(plan.gpus), len(history.attempts), reason)
        order = structs.replace(order, curve_files=metrics_files(state.history, history, state.sweep.output))
    yield Send(node.id, order)


def _offers_by_node(state: SweepState, waiting: list[ResourceRequest]) -> dict[NodeState, NodeOffer]:
    """Returns, for each node, which waiting run could start there now."""
    nodes = state.nodes.usable
    elsewhere = multi_node.waiting_elsewhere(
        state.runs.queue.counts(), nodes, lambda request, node: node.runs_ahead(request)
    )
    return {
        node: node.offer(transfers.startable_on(state, node, waiting), elsewhere.get(node, frozenset()))
        for node in nodes
    }


def _best_leased(state: SweepState, offers: dict[NodeState, NodeOffer]) -> tuple[NodeState, Placement] | None:
    """Returns the best node and placement whose GPUs are already leased, or None.

    It returns None while a better node has yet to answer a request for a lease, unless that answer is overdue.
    """
    placements = {node: offer.placement for node, offer in offers.items() if offer.placement}
    leased = {node for node, placement in placements.items() if node.leases.cover(placement.gpus)}
    prompt = {
        node: placement
        for node, placement in placements.items()
        if node in leased or state.now <= node.leases.answer_due
    }
    best = multi_node.best_offers(prompt)
    return next(((node, placements[node]) for node in best if node in leased), None)


def _begin_transfer(state: SweepState, node: NodeState, run: Run) -> PrepareTransfer:
    transfers.record_start(state, node, run)
    return PrepareTransfer(node.id, _plan_attempt(state, run, None, node, gpus=[]))


def _current_requests(state: SweepState) -> list[ResourceRequest]:
    """Updates the request of the first run in each queue, and returns the requests that have waiting runs.

    A run's request can change while it waits, as when another run's OOM shows that it needs more memory. The run then
    moves to the queue for its new request.
    """
    while True:
        requests = state.runs.queue.requests()
        has_moved = False
        for run in list(map(state.next_in_line, requests)):
            queued = _queued_state(state, run)
            if (request := _request_now(state, run, queued)) != queued.request:
                state.runs.move(run.id, structs.replace(queued, request=request))
                has_moved = True
        if not has_moved:
            return requests


def _queued_state(state: SweepState, run: Run) -> Queued:
    queued = state.runs.states[run.id]
    assert isinstance(queued, Queued)
    return queued


def _request_now(state: SweepState, run: Run, queued: Queued) -> ResourceRequest:
    """Returns the resources that a queued run needs, by what is known now about its memory and files."""
    request = state.requests[run.experiment]
    profile = state.profiles.of(run)
    settings = state.history.runs[run.id].settings
    if line := sharing.line_of(state.history, run):
        request = structs.replace(request, line=line)
    if folders := transfers.location_of_folders(state, run):
        request = structs.replace(request, folders=folders)
    if profile is EMPTY_PROFILE and not settings and not queued.search:
        return request  # the usual case, which needs no look at the nodes
    machines = [node.machine for node in state.nodes.usable]
    if queued.search:
        return resource_requests.for_probe(request, queued.search.hardware, machines)
    if settings:
        patient = state.now < queued.waits_for_empty_gpu_until
        return resource_requests.for_retry(request, profile, settings, machines, patient=patient)
    return resource_requests.for_first_attempt(request, profile, machines, state.sweep.busy_above)


def _assign_gpus(state: SweepState, node: NodeState, placement: Placement) -> Actions:
    """Gives the placement's GPUs to the first run in its queue, and has the driver prepare its attempt.

    A run that needs a batch size search gets a probe instead, or waits if a similar run is already searching.
    """
    run = state.next_in_line(placement.request)
    hardware = hardware_of(placement.gpus)
    search = _queued_state(state, run).search
    if not search and _needs_batch_size_search(state, run, placement.gpus):
        if (key := state.profiles.search_key(run, hardware)) in state.runs.searches:
            state.runs.move(run.id, AwaitingBatchSize(key))
            return
        search = BatchProbing(run, key, hardware)
    growth = GrowthMonitor(run.experiment.host_memory or node.ready.host_total)
    assignment = Assignment(run, node.id, placement.gpus, placement.request, state.now, growth, state.objective)
    plan = _plan_attempt(state, run, search, node, placement.gpus)
    state.runs.move(run.id, Starting(assignment, plan, search))
    yield PrepareAttempt(plan)


def _needs_batch_size_search(state: SweepState, run: Run, gpus: list[Gpu]) -> bool:
    experiment = run.experiment
    if not (experiment.batch and experiment.batch.find and (gpus or experiment.host_memory)):
        return False
    return state.history.runs[run.id].settings is None and not state.profiles.search_result(run, hardware_of(gpus))


def _plan_attempt(
    state: SweepState, run: Run, search: BatchProbing | None, node: NodeState, gpus: list[Gpu]
) -> AttemptPlan:
    """Returns how to start a run's next attempt or probe: its folder, threads and memory settings."""
    sharers = state.max_runs_at_once(node) * min(node.ready.sharers, state.runs_in_all) * (run.experiment.ranks or 1)
    threads = max(1, node.ready.cores // sharers) if sharers > 1 else None
    history = state.history.runs[run.id]
    sizes = sizes_of(run)
    files = sharing.plan_files(state.history, history, is_probe=bool(search))
    if search:
        settings = MemorySettings(expandable=state.profiles.of(run).expandable)
        folder = f"{PROBE_FOLDER}/{run.id}/run"
        return AttemptPlan(
            run, folder, 1, gpus, settings, search.next_changes(), threads, None, search.steps, [], files
        )
    settings = state.profiles.next_settings(run, hardware_of(gpus))
    changes = sizes.changes(settings.batch) if sizes and settings.batch else {}
    changes = {name: value for name, value in changes.items() if value != run.params[name]}
    number = len(history.attempts) + 1
    objective = state.objective
    skipped = skipped_checkpoints(history)
    return AttemptPlan(run, history.plan.dir, number, gpus, settings, changes, threads, objective, None, skipped, files)


def _likely_next(state: SweepState, node: NodeState) -> Iterator[AttemptPlan]:
    """Yields a guess at the next attempt on each running attempt's GPUs, so that a worker can warm up."""
    lines = {request: state.runs.queue.first(request, MAX_STANDBYS) for request in state.runs.queue.requests()}
    for assignment in node.assignments[:MAX_STANDBYS]:
        gpus = assignment.gpus
        current = node.runs[assignment.run.id]
        fitting = [
            line
            for request, line in lines.items()
            if line and request.gpus == len(gpus) and all(map(request.allows, gpus))
        ]
        if isinstance(current, Starting | Probing) and current.search:
            yield current.plan
        elif fitting and (run := state.selected[min(fitting).pop(0).position]).experiment.program.kind != "command":
            yield _plan_attempt(state, run, _queued_state(state, run).search, node, gpus)
        elif not fitting and (progress := state.agenda.search_of.get(assignment.run.id)) and progress.left:
            yield _plan_attempt(
                state, assignment.run, None, node, gpus
            )  # the search's next run will start just like this one


def _reason_for_attempt(history: RunHistory, changes: Params) -> str | None:
    """Returns the text that tells the user why this attempt starts, or None for a plain first attempt."""
    if history.queued:
        reason = history.queued.reason
    elif history.attempts:
        end = history.attempts[-1].end
        reason = "after an interruption" + (f": {end.verdict.error}" if end and end.verdict.error else "")
    else:
        reason = None
    if history.settings is None and changes:
        return f"{reason or 'first attempt'}, {label('with', changes)} to fit"
    return reason


def _wait_reasons(offers: dict[NodeState, NodeOffer]) -> Iterator[WaitReason]:
    for node, offer in offers.items():
        for reason in node.why_runs_wait(offer):
            named = node.is_remote and not reason.routine
            yield reason.on_node(node.name) if named else reason


def _announce_waits(state: SweepState, reasons: list[WaitReason]) -> Actions:
    """Tells the user why runs wait.

    A reason marked `routine` is announced once per sweep. Any other is announced each time it comes back.
    """
    known = state.announced_waits | {reason.kind for reason in state.wait_reasons}
    state.wait_reasons = list({reason.kind: reason for reason in reasons}.values())
    state.announced_waits |= {reason.kind for reason in state.wait_reasons if reason.routine}
    yield from (Waiting(reason) for reason in state.wait_reasons if reason.kind not in known)
