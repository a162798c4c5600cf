"""A sweep at one moment, for the live view."""

from collections import Counter
from typing import Any

from msgspec import Struct

from isorun.model.notices import Place
from isorun.policy.placement import GpuSlot
from isorun.scheduler.nodes import NodeState
from isorun.scheduler.states import AwaitingBatchSize, HeldBack, OnNode, Probing, Queued
from isorun.scheduler.sweep_state import SweepState


class RunningRow(Struct, frozen=True):
    label: str
    is_probe: bool
    place: Place
    seconds: float
    metrics: dict[str, Any]
    host_bytes: int | None


class NodeRow(Struct, frozen=True):
    name: str | None  # None for this machine
    job: str | None
    slots: list[GpuSlot]
    running: int


class StatusSnapshot(Struct, frozen=True):
    nodes: list[NodeRow]
    running: list[RunningRow]
    ended: Counter[str]  # by status
    total: int
    waiting: int
    why_waiting: list[str]
    seconds_left: float | None


def take_snapshot(state: SweepState) -> StatusSnapshot:
    table, waiting = state.runs, state.runs.count(Queued, AwaitingBatchSize)
    rows = [_row(node, one, state.now) for node in state.nodes.by_id.values() for one in node.runs.values()]
    seconds_left = None
    if rows and (done := table.done.total()):
        usual = state.busy_seconds / done
        seconds_left = (waiting * usual + sum(max(0, usual - row.seconds) for row in rows)) / len(rows)
    nodes = [NodeRow(one.place_of([]).node, one.job, one.machine.slots, len(one.runs)) for one in state.nodes.usable]
    total, why = len(table.states) - table.count(HeldBack), [reason.text for reason in state.wait_reasons]
    return StatusSnapshot(nodes, rows, table.done.copy(), total, waiting, why, seconds_left)


def _row(node: NodeState, current: OnNode, now: float) -> RunningRow:
    assignment, progress = current.assignment, current.assignment.progress
    return RunningRow(
        label=assignment.run.label,
        is_probe=isinstance(current, Probing),
        place=node.place_of(assignment.gpus),
        seconds=now - assignment.since,
        metrics=progress.metrics if progress else {},
        host_bytes=progress.memory.host if progress else None,
    )
