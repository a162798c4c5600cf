"""A run's record, as `isorun results --format json` prints it and `isorun.sweep` returns it."""

from dataclasses import dataclass, field
from typing import Any

from isorun.model.outcome import OomKind, Status, StopRule, WarningKind
from isorun.model.params import Params


@dataclass(frozen=True, slots=True)
class RunWarning:
    kind: WarningKind
    text: str


@dataclass(frozen=True, slots=True)
class CodeVersion:
    """Which code an attempt ran."""

    commit: str | None
    dirty: bool | None
    entry_hash: str | None
    fingerprint: str | None = None


@dataclass(frozen=True, slots=True)
class StopPoint:
    """Where early stopping ended a run, and the leading run that it was compared with."""

    report: int
    best: float | None
    leader: str | None
    leader_report: int | None
    leader_best: float | None


@dataclass(frozen=True, slots=True)
class Attempt:
    """One attempt of a run, as its record shows it."""

    status: Status
    oom: OomKind | None
    params: Params
    reason: str
    node: str
    gpus: list[int]
    exit_code: int | None
    released: bool | None
    log: str
    code: CodeVersion
    started: float
    ended: float | None
    resumed_from: str | None = None
    config_file: str | None = None
    packages: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Record:
    """One run. docs/reference/results.md describes each field."""

    id: str
    name: str
    dir: str
    status: Status
    oom: OomKind | None
    error: str | None
    params: Params
    used: Params
    metrics: dict[str, Any]
    objective: float | None
    seconds: float | None
    peak_gpu_bytes: int | None
    peak_host_bytes: int | None
    warnings: list[RunWarning]
    attempts: list[Attempt]
    best: dict[str, Any] | None = None
    stopped: StopRule | None = None
    stopped_at: StopPoint | None = None
    parent: str | None = None
    version: Any = None
