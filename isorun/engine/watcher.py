"""What the loop shows to whoever is watching."""

from collections import Counter
from typing import Any, Literal, Protocol

from msgspec import Struct

from isorun.policy.placement import GpuSlot

# An alert needs a person, and is in no run's record. Only alerts get past --quiet.
Level = Literal["routine", "plain", "good", "warning", "bad", "alert"]


class RunningRow(Struct, frozen=True):
    label: str
    place: str
    seconds: float
    metrics: dict[str, Any]
    host_bytes: int | None


class NodeRow(Struct, frozen=True):
    name: str | None  # None for this machine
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


class Reporter(Protocol):
    wants_snapshots: bool

    def say(self, text: str, level: Level = "plain") -> None: ...

    def show(self, snapshot: StatusSnapshot) -> None: ...
