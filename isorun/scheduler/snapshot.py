"""A sweep at one moment, for the live view."""

from typing import Any

from msgspec import Struct, structs

from isorun.model.notices import Place
from isorun.policy.placement.fitting import GpuSlot
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import HeldBack, OnNode, Probing
from isorun.scheduler.sweep_state import SweepState


class RunningRow(Struct, frozen=True):
    """One running attempt in the live view."""

    label: str
    is_probe: bool
    place: Place
    seconds: float
    metrics: dict[str, Any]
    host_bytes: int | None
    trend: list[float] = []  # a sample of the objective's values, for the small curve


class NodeRow(Struct, frozen=True):
    """One node in the live view."""

    name: str | None  # None for this machine
    job: str | None
    slots: list[GpuSlot]
    running: int


class BestRun(Struct, frozen=True):
    label: str
    metric: str
    value: float


class StatusSnapshot(Struct, frozen=True):
    """All that the live view and `isorun status` show."""

    nodes: list[NodeRow]
    running: list[RunningRow]
    ended: dict[str, int]  # the number of ended runs, by status
    total: int
    waiting: int
    why_waiting: list[str]
    later_stages: list[str]  # the names of stages whose runs are not counted yet
    seconds_left: float | None
    best: BestRun | None
    # The runs that the sweep leaves out: those that match no glob in `only`, and the ids in `held_back`.
    only: list[str] = []
    held_back: list[str] = []


def take_snapshot(state: SweepState) -> StatusSnapshot:
    """Returns the sweep's state now, for the live view."""
    to_come = sum(state.runs_to_propose().values())
    table = state.runs
    waiting = state.waiting + to_come
    rows = [
        _running_row(node, placed, state.now) for node in state.nodes.by_id.values() for placed in node.runs.values()
    ]
    seconds_left = None
    if rows and (done := table.done.total()):
        usual = state.busy_seconds / done
        seconds_left = (waiting * usual + sum(max(0, usual - row.seconds) for row in rows)) / len(rows)
    nodes = [NodeRow(node.place_of([]).node, node.job, _slots(node), len(node.runs)) for node in state.nodes.usable]
    total = len(table.states) - table.count(HeldBack) + to_come
    why = [reason.text for reason in state.wait_reasons]
    later = list(dict.fromkeys(stage.experiment.name for stage in state.agenda.waiting_stages()))
    only = list(state.agenda.selection.globs)
    held_back = list(table.of_type(HeldBack))
    ended = dict(table.done)
    best = _best_run(state)
    return StatusSnapshot(nodes, rows, ended, total, waiting, why, later, seconds_left, best, only, held_back)


def _slots(node: NodeState) -> list[GpuSlot]:
    # Set `booked` to 0, since it may be infinite, which JSON cannot hold.
    return [structs.replace(slot, booked=0) for slot in node.machine.slots]


def _best_run(state: SweepState) -> BestRun | None:
    if not (objective := state.objective) or not (best := state.agenda.best_run.find()):
        return None
    return BestRun(state.history.runs[best[1]].plan.label, objective.metric, objective.sign * best[0])


def _running_row(node: NodeState, current: OnNode, now: float) -> RunningRow:
    assignment = current.assignment
    progress = current.assignment.progress
    return RunningRow(
        label=assignment.run.label,
        is_probe=isinstance(current, Probing),
        place=node.place_of(assignment.gpus),
        seconds=now - assignment.since,
        metrics=progress.metrics if progress else {},
        trend=progress.trend if progress else [],
        host_bytes=progress.memory.host if progress else None,
    )
