"""The lines of journal.jsonl. Released folders hold these for good: add fields with defaults, and change none.

Every path is relative to the journal's folder, and every time is in seconds since the epoch.
"""

from msgspec import Struct, field

from isorun.model.metrics import MetricSummary
from isorun.model.outcome import (
    AttemptWarning,
    CodeInfo,
    MemoryProfile,
    MemorySettings,
    OomDetails,
    PeakMemory,
    Verdict,
)
from isorun.model.plan import Objective, Params

FORMAT = 1


class _Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="event"):
    pass


class Header(_Entry, frozen=True, tag="header"):
    format: int


class RunPlanned(_Entry, frozen=True, tag="planned"):
    """A run that the sweep file asked for."""

    id: str
    name: str
    params: Params
    swept: tuple[str, ...]
    dir: str


class RunsListed(_Entry, frozen=True, tag="listed"):
    """The sweep file's runs in their order, whenever that changes."""

    ids: list[str]
    objective: Objective | None


class RunRequeued(_Entry, frozen=True, tag="queued"):
    """A run that had ended is to be tried again."""

    id: str
    reason: str
    settings: MemorySettings | None = field(
        default=None, name="tuning"
    )  # None when the user asked, which starts afresh with a new budget


class AttemptStarted(_Entry, frozen=True, tag="started"):
    id: str
    at: float
    reason: str
    node: str
    gpus: list[int]
    log: str
    metrics: str
    code: CodeInfo
    code_file: str | None
    gpu_total: int | None = None
    host_cap: int | None = None
    job: str | None = None  # of Slurm's, for an attempt that srun started
    settings: MemorySettings = field(default=MemorySettings(), name="tuning")
    changes: Params = {}  # to the params
    warnings: list[AttemptWarning] = field(default_factory=list, name="notes")


class AttemptWarned(_Entry, frozen=True, tag="warned"):
    """About an attempt that is still running. Its end has the last word."""

    id: str
    warning: AttemptWarning = field(name="note")


class AttemptConcluded(_Entry, frozen=True, tag="concluded"):
    """The end of a run's latest attempt. A second one for the same attempt corrects the first."""

    id: str
    verdict: Verdict
    metrics: MetricSummary
    at: float | None = None
    exit_code: int | None = None
    released: bool | None = None
    usage: PeakMemory = PeakMemory()
    warnings: list[AttemptWarning] = field(default_factory=list, name="notes")
    oom_details: OomDetails | None = field(default=None, name="shortage")


class RunCancelled(_Entry, frozen=True, tag="cancelled"):
    """A run that was not running is not to run."""

    id: str


class ProfileUpdated(_Entry, frozen=True, tag="learnt"):
    """All that is now known about a group of alike runs."""

    group: str
    profile: MemoryProfile = field(name="lesson")


class RunsReset(_Entry, frozen=True, tag="reset"):
    """These runs' output was moved to `aside`, and they begin anew."""

    ids: list[str]
    aside: str


Entry = (
    Header
    | RunPlanned
    | RunsListed
    | RunRequeued
    | AttemptStarted
    | AttemptWarned
    | AttemptConcluded
    | RunCancelled
    | ProfileUpdated
    | RunsReset
)
