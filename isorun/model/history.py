"""The journal, replayed. Resuming, results and the live view all read this one fold."""

from msgspec import Struct

from isorun.model.entries import (
    AttemptConcluded,
    AttemptStarted,
    AttemptWarned,
    Entry,
    ProfileUpdated,
    RunCancelled,
    RunPlanned,
    RunRequeued,
    RunsListed,
    RunsReset,
)
from isorun.model.outcome import AttemptWarning, MemoryProfile, MemorySettings, Status
from isorun.model.plan import Objective


class AttemptHistory(Struct, gc=False):
    start: AttemptStarted
    end: AttemptConcluded | None = None
    early_warnings: tuple[AttemptWarning, ...] = ()


class RunHistory(Struct, gc=False):
    plan: RunPlanned
    attempts: list[AttemptHistory] = []
    queued: RunRequeued | None = None
    cancelled: bool = False
    round_start: int = 0  # the first attempt since the user last asked for this run

    @property
    def status(self) -> Status:
        if self.cancelled:
            return "cancelled"
        if self.queued or not self.attempts:
            return "pending"
        end = self.attempts[-1].end
        return end.verdict.status if end else "running"

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running", "interrupted")

    @property
    def settings(self) -> MemorySettings | None:
        """What its next attempt carries on with, unless that is the first of a round."""
        if self.queued:
            return self.queued.settings
        return self.attempts[-1].start.settings if self.attempts else None


class SweepHistory:
    def __init__(self) -> None:
        self.runs: dict[str, RunHistory] = {}
        self.listed: list[str] = []
        self.objective: Objective | None = None
        self.lessons: dict[str, MemoryProfile] = {}
        self.damaged_lines: list[int] = []

    def apply(self, entry: Entry) -> None:
        """Raises LookupError for an entry that does not follow from those before it."""
        match entry:
            case RunPlanned():
                self.runs.setdefault(entry.id, RunHistory(entry)).plan = entry
            case RunsListed():
                self.listed, self.objective = entry.ids, entry.objective
            case RunRequeued():
                run = self.runs[entry.id]
                run.queued, run.cancelled = entry, False
                if entry.settings is None:
                    run.round_start = len(run.attempts)
            case AttemptStarted():
                run = self.runs[entry.id]
                run.attempts.append(AttemptHistory(entry))
                run.queued = None
            case AttemptConcluded():
                run = self.runs[entry.id]
                run.attempts[-1].end, run.queued = entry, None
            case AttemptWarned():
                self.runs[entry.id].attempts[-1].early_warnings += (entry.warning,)
            case RunCancelled():
                self.runs[entry.id].cancelled = True
            case ProfileUpdated():
                self.lessons[entry.group] = entry.profile
            case RunsReset():
                self.runs |= {id: RunHistory(self.runs[id].plan) for id in entry.ids}

    def all_runs(self) -> list[RunHistory]:
        """Those of the sweep file in its order, then those that ran and have since left it."""
        listed = dict.fromkeys(id for id in self.listed if id in self.runs)
        gone = (run for id, run in self.runs.items() if run.attempts and id not in listed)
        return [*(self.runs[id] for id in listed), *gone]
