"""The lines of journal.jsonl. Released folders hold these for good: add fields with defaults, and change none.

Every path is relative to the journal's folder, and every time is in seconds since the epoch.
"""

from msgspec import Struct

from isorun.model.metrics import Summary
from isorun.model.outcome import Code, Lesson, Note, Shortage, Tuning, Usage, Verdict
from isorun.model.plan import Objective, Params

FORMAT = 1


class _Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="event"):
    pass


class Header(_Entry, frozen=True, tag="header"):
    format: int


class Planned(_Entry, frozen=True, tag="planned"):
    """A run that the sweep file asked for."""

    id: str
    name: str
    params: Params
    swept: tuple[str, ...]
    dir: str


class Listed(_Entry, frozen=True, tag="listed"):
    """The sweep file's runs in their order, whenever that changes."""

    ids: list[str]
    objective: Objective | None


class Queued(_Entry, frozen=True, tag="queued"):
    """A run that had ended is to be tried again."""

    id: str
    reason: str
    tuning: Tuning | None = None  # None when the user asked, which starts afresh with a new budget


class Started(_Entry, frozen=True, tag="started"):
    id: str
    at: float
    reason: str
    node: str
    gpus: list[int]
    log: str
    metrics: str
    code: Code
    code_file: str | None
    gpu_total: int | None = None
    host_cap: int | None = None
    job: str | None = None  # of Slurm's, for an attempt that srun started
    tuning: Tuning = Tuning()
    changes: Params = {}  # to the params
    notes: list[Note] = []


class Warned(_Entry, frozen=True, tag="warned"):
    """About an attempt that is still running. Its end has the last word."""

    id: str
    note: Note


class Concluded(_Entry, frozen=True, tag="concluded"):
    """The end of a run's latest attempt. A second one for the same attempt corrects the first."""

    id: str
    verdict: Verdict
    metrics: Summary
    at: float | None = None
    exit_code: int | None = None
    released: bool | None = None
    usage: Usage = Usage()
    notes: list[Note] = []
    shortage: Shortage | None = None


class Cancelled(_Entry, frozen=True, tag="cancelled"):
    """A run that was not running is not to run."""

    id: str


class Learnt(_Entry, frozen=True, tag="learnt"):
    """All that is now known about a group of alike runs."""

    group: str
    lesson: Lesson


class Reset(_Entry, frozen=True, tag="reset"):
    """These runs' output was moved to `aside`, and they begin anew."""

    ids: list[str]
    aside: str


Entry = Header | Planned | Listed | Queued | Started | Warned | Concluded | Cancelled | Learnt | Reset
