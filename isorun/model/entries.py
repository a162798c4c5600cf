"""The kinds of line in journal.jsonl.

Output folders from earlier releases must stay readable, so give each new field a default, and never change an existing
field. A new entry or status needs a new `FORMAT`, so that earlier releases refuse the folder and do not misread it.

Every path is relative to the journal's folder, and every time is in seconds since the epoch. "From format 2" means that
journals of an earlier `FORMAT` lack the entry or field.
"""

import re
from typing import Any

from msgspec import Struct, field

from isorun.model.metrics import CurveSummary, MetricSummary
from isorun.model.outcome import (
    AttemptWarning,
    Checkpoint,
    CodeInfo,
    EarlyStop,
    MemoryProfile,
    MemorySettings,
    OomDetails,
    PeakMemory,
    Verdict,
)
from isorun.model.params import Params, label, only
from isorun.model.plan import Objective, Run

FORMAT = 3


class _Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="event"):
    """The base of all journal entries. Each is one line of JSON."""


class Header(_Entry, frozen=True, tag="header"):
    """The journal's first line, which gives its format version."""

    format: int


class RunPlanned(_Entry, frozen=True, tag="planned"):
    """A run that the sweep file asked for."""

    id: str
    name: str
    params: Params
    swept: tuple[str, ...]
    dir: str
    # The fields below were added in format 2.
    # The experiment's identity hash, which covers all that decides its results besides the params.
    experiment: str | None = None
    parent: str | None = None
    # The parent run's params that differ from those of the stage's other parents. This run's label shows them.
    parent_params: Params = {}
    # The fields below were added in format 3.
    version: Any = None
    looks: int = 1  # how many times `seeds: {min, max}` may compare this run's setting with the others
    # Names of the params that are filled in from `{parent.best...}`, and so can differ between seeds of one setting.
    from_best: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Run) -> "RunPlanned":
        """Returns the journal entry that describes a run, with the name of its folder."""
        name = run.experiment.name
        slug = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "run"
        return cls(
            id=run.id,
            name=name,
            params=run.params,
            swept=run.experiment.swept,
            dir=f"{slug}-{run.id}",
            experiment=run.experiment.identity_hash,
            parent=run.parent.id if run.parent else None,
            parent_params=run.parent_params,
            version=run.version,
            from_best=run.from_best,
            looks=len(run.experiment.race.counts) if run.experiment.race else 1,
        )

    @property
    def setting_params(self) -> Params:
        """Returns the params by which seeds are grouped: all but those filled in from `{parent.best...}`."""
        if not self.from_best:
            return self.params
        return {name: value for name, value in self.params.items() if name not in self.from_best}

    def is_outdated_by(self, run: Run) -> bool:
        """Returns whether the run now differs from this entry in something that is not part of its id."""
        race = run.experiment.race
        has_more_looks = bool(race and len(race.counts) > self.looks)
        return has_more_looks or (self.swept, self.version) != (run.experiment.swept, run.version)

    @property
    def label(self) -> str:
        return label(self.name, self.parent_params | only(self.params, self.swept))


class RunsListed(_Entry, frozen=True, tag="listed"):
    """The ids of the sweep's runs in order, and its objective. Written whenever either changes."""

    ids: list[str]
    objective: Objective | None


class SettingProposed(_Entry, frozen=True, tag="proposed"):
    """A search has proposed a setting, whose runs are appended to the sweep's list of runs. From format 2."""

    id: str  # the run id that these params would have without a seed
    experiment: str
    params: Params  # without the seed
    searched: tuple[str, ...]  # the names of the params in the search space when this setting was proposed
    runs: list[str]
    parent: str | None = None


class RunsAdded(_Entry, frozen=True, tag="added"):
    """A stage has made runs, which are appended to the sweep's list of runs. From format 2."""

    ids: list[str]


class SeedsRaised(_Entry, frozen=True, tag="seeds"):
    """`seeds: {min, max}` has raised a setting's number of seeds to `count`. From format 3."""

    first: str  # the id of the setting's run with the first seed
    count: int


class SettingsRanked(_Entry, frozen=True, tag="ranked"):
    """The best settings of the experiment `name`, recorded once all of its runs have ended.

    Stages with `top` take their parents from `best`. From format 2.
    """

    name: str
    best: list[list[str]]  # for each setting, best setting first, the ids of its finished runs


class RunsSuperseded(_Entry, frozen=True, tag="superseded"):
    """These runs of a stage no longer count, since their parents are no longer among the best. From format 2."""

    ids: list[str]


class RunRequeued(_Entry, frozen=True, tag="queued"):
    """A run that had ended is to be tried again."""

    id: str
    reason: str
    # The memory settings for the next attempt. None if the user asked for the retry, or a bad GPU was to blame; the run
    # then gets all of its retries again.
    settings: MemorySettings | None = field(default=None, name="tuning")


class AttemptStarted(_Entry, frozen=True, tag="started"):
    """An attempt is about to start. It is written before the node is told."""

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
    job: str | None = None  # the id of the Slurm job that ran it, or "ssh" or "ray" on those backends
    settings: MemorySettings = field(default=MemorySettings(), name="tuning")
    changes: Params = {}  # params that OOM recovery has changed
    warnings: list[AttemptWarning] = field(default_factory=list, name="notes")
    # The fields below were added in format 2.
    patterns_hash: str | None = None  # a hash of the `metrics` patterns
    checkpoint: Checkpoint | None = None
    config_file: str | None = None  # the path of this attempt's copy of the config


class AttemptWarned(_Entry, frozen=True, tag="warned"):
    """A warning about an attempt that is still running.

    Once the attempt ends, the warnings in its `AttemptConcluded` replace this one.
    """

    id: str
    warning: AttemptWarning = field(name="note")


class EarlyStopDecided(_Entry, frozen=True, tag="early_stop"):
    """Early stopping has decided to end a running attempt, which may yet finish by itself first. From format 2."""

    id: str
    stop: EarlyStop


class AttemptConcluded(_Entry, frozen=True, tag="concluded"):
    """The end of a run's latest attempt.

    In format 1 an attempt can have two of these entries, and the second corrects the first.
    """

    id: str
    verdict: Verdict
    metrics: MetricSummary
    at: float | None = None
    exit_code: int | None = None
    released: bool | None = None
    usage: PeakMemory = PeakMemory()
    warnings: list[AttemptWarning] = field(default_factory=list, name="notes")
    oom_details: OomDetails | None = field(default=None, name="shortage")
    # The attempt's log path, which identifies the attempt if its `AttemptStarted` line is damaged.
    log: str | None = None
    log_is_read: bool = True  # the metric patterns have read the log to its end
    stopped_early: bool = False  # early stopping ended it. From format 2
    # The fields below were added in format 3.
    code: str | None = None  # the fingerprint of the files that it used
    packages: str | None = None  # the fingerprint of the packages that it imported


class LogReread(_Entry, frozen=True, tag="reread"):
    """An ended attempt's new metrics, after its log was read again. From format 2.

    That happens if the `metrics` patterns were edited, or the log had not been read to its end.
    """

    id: str
    log: str
    patterns_hash: str
    metrics: MetricSummary
    warnings: list[AttemptWarning]


class CurveSummarized(_Entry, frozen=True, tag="curve"):
    """A run's curve over all its attempts so far, in place of any earlier summary. From format 3."""

    id: str
    curve: CurveSummary


class CodeRecorded(_Entry, frozen=True, tag="code"):
    """The files of one version of the code, each with its hash. From format 3."""

    fingerprint: str
    files: dict[str, str]


class PackagesRecorded(_Entry, frozen=True, tag="packages"):
    """The versions of Python and of the packages that some attempt imported. From format 3."""

    fingerprint: str
    environment: str  # a hash that tells one Python installation from another
    versions: dict[str, str]


class ChangesIgnored(_Entry, frozen=True, tag="ignored"):
    """The sweep file's `ignore_changes` list. Written whenever the list changes. From format 3."""

    names: list[str]


class FileShared(_Entry, frozen=True, tag="shared"):
    """Runs were found to overwrite the same file outside their folders, such as `./best.pt`. From format 3."""

    family: str  # the file's path with `#` for each number, such as `ckpt-#.pt`
    experiments: list[str]  # the experiments whose runs must now take turns instead of running at the same time
    # True if a run starts from the file that an earlier run left there, as by resuming from it.
    is_inherited: bool = False


class SharingEnded(_Entry, frozen=True, tag="unshared"):
    """This experiment's runs may run at the same time again, not one at a time.

    From format 3. One of the runs has finished without writing any file that `FileShared` named.
    """

    experiment: str


class FilesDeleted(_Entry, frozen=True, tag="deleted"):
    """`isorun clean` is about to delete `paths` from a run's folder. From format 3."""

    id: str
    paths: list[str]  # relative to the run's folder. A folder means all that it holds


class RunOutputsFound(_Entry, frozen=True, tag="outputs"):
    """Runs have written these files, so they do not count as code, although they look like it.

    The paths are relative to the workdir. From format 2.
    """

    paths: list[str]


class RunCancelled(_Entry, frozen=True, tag="cancelled"):
    """A run was cancelled while it was not running."""

    id: str


class CancelRequested(_Entry, frozen=True, tag="cancel_requested"):
    """A run was cancelled while an attempt was running. From format 2.

    It gets no further attempt, and ends as `cancelled` unless this attempt finishes first.
    """

    id: str


class ProfileUpdated(_Entry, frozen=True, tag="learnt"):
    """The new `MemoryProfile` of a group of runs that need the same memory. It replaces the previous one."""

    group: str
    profile: MemoryProfile = field(name="lesson")


class RunsReset(_Entry, frozen=True, tag="reset"):
    """`--fresh` starts these runs from scratch. Their old output is moved to the folder `aside`."""

    ids: list[str]
    aside: str
    # True in format 1, which moved the folders before writing this entry. Later formats move them afterwards, then
    # write `OutputMoved`.
    moved: bool = True
    settings: list[str] = []  # the search proposals to forget. From format 2


class OutputMoved(_Entry, frozen=True, tag="moved"):
    """All the old output of the last `RunsReset` has been moved to its `aside` folder. From format 2."""


class ExperimentCancelled(_Entry, frozen=True, tag="experiment_cancelled"):
    """An experiment's search or race makes no more runs, since its `isorun run` got a Ctrl-C.

    With `is_undone`, this entry takes back an earlier cancellation. From format 3.
    """

    experiment: str  # the experiment's identity hash
    is_undone: bool = False


Entry = (
    Header
    | RunPlanned
    | RunsListed
    | SettingProposed
    | RunsAdded
    | SeedsRaised
    | ExperimentCancelled
    | SettingsRanked
    | RunsSuperseded
    | RunRequeued
    | AttemptStarted
    | AttemptWarned
    | EarlyStopDecided
    | AttemptConcluded
    | LogReread
    | CurveSummarized
    | CodeRecorded
    | PackagesRecorded
    | ChangesIgnored
    | FileShared
    | SharingEnded
    | FilesDeleted
    | RunOutputsFound
    | RunCancelled
    | CancelRequested
    | ProfileUpdated
    | RunsReset
    | OutputMoved
)
