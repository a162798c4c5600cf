"""The state of a sweep and its runs, built by applying the journal's entries in order.

Both the scheduler and the commands that show results read it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, structs

from isorun.model.entries import (
    AttemptConcluded,
    AttemptStarted,
    AttemptWarned,
    CancelRequested,
    ChangesIgnored,
    CodeRecorded,
    CurveSummarized,
    EarlyStopDecided,
    Entry,
    ExperimentCancelled,
    FilesDeleted,
    FileShared,
    LogReread,
    OutputMoved,
    PackagesRecorded,
    ProfileUpdated,
    RunCancelled,
    RunOutputsFound,
    RunPlanned,
    RunRequeued,
    RunsAdded,
    RunsListed,
    RunsReset,
    RunsSuperseded,
    SeedsRaised,
    SettingProposed,
    SettingsRanked,
    SharingEnded,
)
from isorun.model.metrics import CurveSummary, MetricSummary
from isorun.model.outcome import AttemptWarning, EarlyStop, MemoryProfile, MemorySettings, Status
from isorun.model.plan import Objective, Run

PATTERN_WARNINGS = ("unread_metrics", "slow_pattern")


class AttemptHistory(Struct, gc=False):
    """All that the journal says about one attempt."""

    start: AttemptStarted
    end: AttemptConcluded | None = None
    early_warnings: tuple[AttemptWarning, ...] = ()
    cancel_requested: bool = False
    early_stop: EarlyStop | None = None  # the decision to stop it early, if one was made
    reread_with: str | None = None  # hash of the patterns with which its log was read again
    metrics_so_far: MetricSummary | None = None  # the metrics of a running attempt, once `isorun results` has read them

    @property
    def metrics(self) -> MetricSummary:
        """Returns the attempt's final metrics or, while it runs, those read so far."""
        if self.end:
            return self.end.metrics
        return self.metrics_so_far or MetricSummary()

    @property
    def seconds(self) -> float:
        """Returns how long it took, or 0 if that is not known."""
        return self.end.at - self.start.at if self.end and self.end.at else 0

    @property
    def fingerprint(self) -> str | None:
        """Returns the fingerprint of the code that the attempt used, or is expected to use while it runs."""
        return (self.end and self.end.code) or self.start.code.fingerprint

    @property
    def ran_to_end(self) -> bool:
        """Returns whether the attempt ended as `ok`, and was not stopped early."""
        return bool(self.end and self.end.verdict.status == "ok" and not self.end.stopped_early)

    @property
    def patterns_hash(self) -> str | None:
        """Returns the hash of the metric patterns with which the attempt's log was last read."""
        return self.reread_with or self.start.patterns_hash

    @property
    def stopped_by(self) -> EarlyStop | None:
        """Returns the early-stopping decision that ended this attempt, or None."""
        return self.early_stop if self.end and self.end.stopped_early else None

    def end_after(self, reread: LogReread) -> AttemptConcluded:
        """Returns the attempt's ending, with the metrics and warnings from a new reading of its log.

        Raises LookupError if the attempt has not ended.
        """
        if not self.end:
            raise LookupError(reread.log)
        kept = [warning for warning in self.end.warnings if warning.kind not in PATTERN_WARNINGS]
        return structs.replace(self.end, metrics=reread.metrics, warnings=kept + reread.warnings, log_is_read=True)


class RunHistory(Struct, gc=False):
    """All that the journal says about one run."""

    plan: RunPlanned
    attempts: list[AttemptHistory] = []
    queued: RunRequeued | None = None
    cancelled: bool = False
    round_start: int = 0
    curve: CurveSummary | None = None
    deleted: tuple[str, ...] = ()  # paths that `isorun clean` has deleted from its folder since its last attempt

    @property
    def status(self) -> Status:
        if self.cancelled:
            return "cancelled"
        if self.queued or not self.attempts:
            return "pending"
        end = self.attempts[-1].end
        return end.verdict.status if end else "running"

    @property
    def round(self) -> list[AttemptHistory]:
        """Returns the attempts since the run last got a full set of retries, as with `--retry-failed`.

        Only these count against `retries`.
        """
        return self.attempts[self.round_start :]

    @property
    def discarded(self) -> int:
        """Returns how many attempts, counting from the first, are discarded.

        An attempt that read another run's file is discarded, along with all attempts before it.
        """
        for count in range(len(self.attempts), 0, -1):
            if (end := self.attempts[count - 1].end) and end.verdict.is_discarded:
                return count
        return 0

    @property
    def last_metrics(self) -> dict[str, Any]:
        """Returns each metric's last value, over all the attempts that are not discarded."""
        attempts = self.attempts[self.discarded :]
        return {name: value for attempt in attempts for name, value in attempt.metrics.last.items()}

    @property
    def failures(self) -> int:
        """Returns how many of the run's `retries` its failed attempts have used.

        Only attempts since the run last got a full set of retries count.
        """
        return sum(bool(attempt.end and attempt.end.verdict.uses_a_retry) for attempt in self.round)

    @property
    def digest(self) -> str | None:
        """Returns a hash of the values that a finished run logged."""
        return end.metrics.digest if self.status == "ok" and (end := self.attempts[-1].end) else None

    @property
    def has_ended(self) -> bool:
        """Returns whether the run has a final status. An interrupted run has none, since it will continue."""
        return self.status not in ("pending", "running", "interrupted")

    @property
    def settings(self) -> MemorySettings | None:
        """Returns the batch and allocator settings that the next attempt continues with.

        Returns None if the run has not started yet, or was queued again with a full set of retries.
        """
        if self.queued:
            return self.queued.settings
        return self.attempts[-1].start.settings if self.attempts else None


class SweepHistory:
    """The state of a sweep, built up by applying the journal's entries in order."""

    def __init__(self) -> None:
        self.runs: dict[str, RunHistory] = {}
        # The ids of the sweep's current runs, in the file's order. `runs` also has removed ones.
        self.listed: dict[str, None] = {}
        self.objective: Objective | None = None
        # Search proposals, by (experiment, parent) and then by id, in the order proposed.
        self.proposals: dict[tuple[str, str | None], dict[str, SettingProposed]] = {}
        self.code: dict[str, dict[str, str]] = {}  # fingerprint → path → hash
        self.packages: dict[str, PackagesRecorded] = {}  # by fingerprint
        self.ignored_changes: list[str] = []
        self.shared_files: set[str] = set()  # path patterns of all the files that runs have been seen to share
        # The experiments whose runs must run one at a time, because they write the same file. It maps an experiment's
        # identity hash to the path patterns of those files, and each pattern to whether a run loads what an earlier run
        # left there.
        self.taking_turns: dict[str, dict[str, bool]] = {}
        self.seed_counts: dict[str, int] = {}  # how many seeds each setting of a race has, by the id of its first run
        # The identity hashes of the searches and races that were cancelled, and so make no more runs.
        self.cancelled_experiments: set[str] = set()
        self.rankings: dict[str, list[list[str]]] = {}
        # The ids of stage runs whose parent has at some time dropped out of the `top`. If the parent came back, the run
        # is in `listed` again too.
        self.superseded: set[str] = set()
        self.profiles: dict[str, MemoryProfile] = {}
        # While `--fresh` is moving old output away: the folder that it goes to, and the runs' old histories.
        self.unfinished_move: tuple[str, list[RunHistory]] | None = None
        self.run_outputs: set[str] = set()
        self.has_deletions = False
        self.damaged_lines: list[int] = []

    def apply(self, entry: Entry) -> None:
        """Updates the history with one journal entry.

        Raises LookupError for an entry that does not follow from those before it.
        """
        match entry:
            case RunPlanned():
                self.runs.setdefault(entry.id, RunHistory(entry)).plan = entry
            case RunsListed():
                self.listed = dict.fromkeys(entry.ids)
                self.objective = entry.objective
            case SettingProposed():
                self.proposals.setdefault((entry.experiment, entry.parent), {})[entry.id] = entry
                self.listed |= dict.fromkeys(entry.runs)
            case RunsAdded():
                self.listed |= dict.fromkeys(entry.ids)
            case SeedsRaised():
                self.seed_counts[entry.first] = entry.count
            case ExperimentCancelled(is_undone=True):
                self.cancelled_experiments.discard(entry.experiment)
            case ExperimentCancelled():
                self.cancelled_experiments.add(entry.experiment)
            case SettingsRanked():
                self.rankings[entry.name] = entry.best
            case RunsSuperseded():
                self.superseded.update(entry.ids)
            case RunRequeued():
                run = self.runs[entry.id]
                run.queued = entry
                run.cancelled = False
                if entry.settings is None:
                    run.round_start = len(run.attempts)
            case AttemptStarted():
                run = self.runs[entry.id]
                run.attempts.append(AttemptHistory(entry))
                run.deleted = ()
                # An attempt starts only after `--fresh` has moved the old output, so that move is done.
                run.queued = self.unfinished_move = None
            case AttemptConcluded():
                run = self.runs[entry.id]
                # If the log is not that of the last known attempt, this attempt's `AttemptStarted` line was damaged.
                # Rebuild that line from the previous attempt's `AttemptStarted`.
                if entry.log and entry.log != (start := run.attempts[-1].start).log:
                    metrics = f"{entry.log.removesuffix('.log')}.metrics.jsonl"
                    run.attempts.append(AttemptHistory(structs.replace(start, log=entry.log, metrics=metrics)))
                run.attempts[-1].end, run.queued = entry, None
                run.curve = _curve_of_format_2(run, entry.metrics)
            case AttemptWarned():
                self.runs[entry.id].attempts[-1].early_warnings += (entry.warning,)
            case EarlyStopDecided():
                self.runs[entry.id].attempts[-1].early_stop = entry.stop
            case LogReread():
                run = self.runs[entry.id]
                attempt = {attempt.start.log: attempt for attempt in run.attempts}[entry.log]
                attempt.end = attempt.end_after(entry)
                attempt.reread_with = entry.patterns_hash
                run.curve = _curve_of_format_2(run, entry.metrics)
            case CurveSummarized():
                self.runs[entry.id].curve = entry.curve
            case CodeRecorded():
                self.code[entry.fingerprint] = entry.files
            case PackagesRecorded():
                self.packages[entry.fingerprint] = entry
            case ChangesIgnored():
                self.ignored_changes = entry.names
            case FileShared():
                self.shared_files.add(entry.family)
                for experiment in entry.experiments:
                    families = self.taking_turns.setdefault(experiment, {})
                    families[entry.family] = entry.is_inherited or families.get(entry.family, False)
            case SharingEnded():
                self.taking_turns.pop(entry.experiment, None)
            case FilesDeleted():
                self.runs[entry.id].deleted += tuple(entry.paths)
                self.has_deletions = True
            case RunOutputsFound():
                self.run_outputs.update(entry.paths)
            case RunCancelled():
                self.runs[entry.id].cancelled = True
            case CancelRequested():
                self.runs[entry.id].attempts[-1].cancel_requested = True
            case ProfileUpdated():
                self.profiles[entry.group] = entry.profile
            case RunsReset():
                self._reset(entry)
            case OutputMoved():
                self.unfinished_move = None

    def _reset(self, entry: RunsReset) -> None:
        """Forgets the attempts of the runs that `--fresh` starts over, and the search settings that it drops."""
        old = [self.runs[id] for id in entry.ids if id in self.runs]
        self.runs |= {run.plan.id: RunHistory(run.plan) for run in old}
        self.unfinished_move = None if entry.moved else (entry.aside, old)
        for id in entry.ids:
            self.seed_counts.pop(id, None)
        forgotten = set(entry.settings)
        for proposals in self.proposals.values():
            for id in forgotten.intersection(proposals):
                del proposals[id]

    def of(self, run: Run) -> RunHistory:
        """Returns a run's history, which is empty if the journal does not have it yet."""
        return self.runs.get(run.id) or RunHistory(RunPlanned.of(run))

    def all_proposals(self) -> Iterator[SettingProposed]:
        """Returns every setting that any search has proposed."""
        return (proposed for proposals in self.proposals.values() for proposed in proposals.values())

    def entries_to_record(self, fingerprint: str | None, files: dict[str, str]) -> list[Entry]:
        """Returns the entry that records this version of the code, if the journal still lacks it.

        The list is empty otherwise, or if there is no fingerprint.
        """
        is_new = fingerprint not in self.code
        return [CodeRecorded(fingerprint=fingerprint, files=files)] if fingerprint and is_new else []

    def entries_to_ignore(self, names: Sequence[str]) -> list[Entry]:
        """Returns the entry that records a new `ignore_changes` list, or no entry if the list is unchanged."""
        return [ChangesIgnored(names=list(names))] if list(names) != self.ignored_changes else []

    def entries_to_list(self, runs: Sequence[Run], objective: Objective | None) -> Iterator[Entry]:
        """Yields the entries that bring the journal's list of runs, and its objective, up to date."""
        for run in runs:
            known = self.runs.get(run.id)
            if not known or known.plan.is_outdated_by(run):
                yield RunPlanned.of(run)
        if ((ids := [run.id for run in runs]), objective) != (list(self.listed), self.objective):
            yield RunsListed(ids=ids, objective=objective)

    def descendants(self, ids: Iterable[str]) -> list[str]:
        """Returns the ids of these runs' children in later stages, their children, and so on."""
        family = set(ids)
        found = []
        for id, run in self.runs.items():  # a parent is planned before its children
            if run.plan.parent in family and id not in family:
                family.add(id)
                found.append(id)
        return found

    def all_runs(self) -> list[RunHistory]:
        """Returns the sweep's current runs in order, then those that ran but are no longer in the sweep file."""
        listed = dict.fromkeys(id for id in self.listed if id in self.runs)
        gone = (run for id, run in self.runs.items() if run.attempts and id not in listed)
        return [*(self.runs[id] for id in listed), *gone]


def _curve_of_format_2(run: RunHistory, metrics: MetricSummary) -> CurveSummary | None:
    """Returns a run's curve summary from a format 2 journal, or None if it had several attempts.

    Format 2 summarized each attempt separately, and such summaries cannot be joined.
    """
    return metrics.objective if len(run.attempts) == 1 else None
