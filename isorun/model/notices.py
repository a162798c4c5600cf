"""The events that a sweep reports to its user, as data. ui/terminal/wording.py turns them into text."""

from typing import Literal

from msgspec import Struct, structs

from isorun.model.entries import AttemptConcluded, RunPlanned
from isorun.model.outcome import AttemptWarning, BatchSearchResult, EarlyStop, ProbeResult, Verdict
from isorun.model.plan import Run

# An "alert" is a problem that needs the user's attention and is not saved with any run. It is the only level shown with
# --quiet.
Level = Literal["routine", "plain", "good", "warning", "bad", "alert"]


class Notice(Struct, frozen=True):
    """Something to tell the user. ui/terminal/wording.py has the text for each kind."""


class Place(Struct, frozen=True):
    """Where an attempt runs: its node (None for this machine), and the indices of its GPUs."""

    node: str | None  # None for this machine
    gpus: list[int]


class WaitReason(Struct, frozen=True):
    """Why queued runs are not starting, in words for the user."""

    kind: str  # a key that stays the same for one reason, even as the numbers in `text` change
    text: str
    routine: bool = False  # the wait is only for the sweep's own runs
    broken: bool = False  # the wait is caused by a GPU problem that the user should look into

    def on_node(self, name: str) -> "WaitReason":
        """Returns this reason with a node's name in front."""
        return structs.replace(self, kind=f"{name} {self.kind}", text=f"{name}: {self.text}")


class Message(Notice, frozen=True):
    """Text for the user from outside the scheduler, such as a node's or Slurm's own words. Nothing acts on it."""

    text: str
    level: Level = "plain"


class RunStarted(Notice, frozen=True):
    run: RunPlanned
    place: Place
    attempt: int
    # Why the run is tried again, or with changed settings. None for a first attempt with the params as written.
    reason: str | None


class RunWarned(Notice, frozen=True):
    run: RunPlanned
    warning: AttemptWarning


class RunEnded(Notice, frozen=True):
    run: RunPlanned
    ending: AttemptConcluded
    seconds: float | None
    had_gpus: bool
    stopped_by: EarlyStop | None


class WaitingRunCancelled(Notice, frozen=True):
    run: RunPlanned


class ProbeEnded(Notice, frozen=True):
    run: Run
    place: Place
    verdict: Verdict
    # None if other users filled the GPU, so the probe says nothing about the batch size.
    result: ProbeResult | None


class BatchSearchEnded(Notice, frozen=True):
    """The batch finder has found the largest batch size that fits for a run, or has failed to find any."""

    run: Run
    result: BatchSearchResult


class RunsHeldBack(Notice, frozen=True):
    """An experiment's waiting runs will not start, since several in a row have failed soon after starting."""

    experiment: str
    count: int
    failures: int
    error: str | None


class RunsReleased(Notice, frozen=True):
    """The runs of an experiment that were held back may start again."""

    experiment: str


class GpuRetired(Notice, frozen=True):
    """A GPU seems faulty, and gets no more runs."""

    place: Place
    error: str | None


class GpuRestored(Notice, frozen=True):
    """A GPU that seemed faulty gets runs again."""

    place: Place


class DiskWillFill(Notice, frozen=True):
    """The runs still to come will probably not fit on the output folder's disk."""

    volume: str
    free: int
    runs: int  # how many runs have yet to start
    needed: int


class SearchEnded(Notice, frozen=True):
    """A search proposes no more settings, though its last runs may still be going."""

    search: str
    cause: Literal["runs", "target", "used_up", "patience", "time", "cancelled"]
    tried: int


class SearchResumed(Notice, frozen=True):
    """A search that had ended proposes settings again.

    Either the run that reached the search's `target` has since ended badly, or a run that was still going has set a new
    best.
    """

    search: str


class ParentsChosen(Notice, frozen=True):
    """A stage's `top` has chosen the best settings of the experiment that it follows."""

    stage: str
    follows: str
    top: int
    settings: list[RunPlanned]  # one run of each chosen setting. Fewer than `top` if no more have finished
    tied: list[RunPlanned]  # one run of each setting that ties with the last chosen setting, but did not fit in `top`
    # One run of each setting that has a better mean, but ranks lower because one of its seeds gave no result.
    passed_over: list[RunPlanned]


class StageSuperseded(Notice, frozen=True):
    """Some of a stage's runs no longer count, since their parents are no longer among the best."""

    stage: str
    follows: str
    runs: list[RunPlanned]


class ParentCleaned(Notice, frozen=True):
    """Runs of a stage cannot start, since they name files that `isorun clean` has deleted."""

    stage: str
    ancestor: RunPlanned


class OutputMovedAside(Notice, frozen=True):
    """`--fresh` has moved earlier runs' files to another folder."""

    runs: int
    to: str


class ObjectiveMissing(Notice, frozen=True):
    """The first finished run of a search, or of an experiment with `early_stop`, did not log the objective."""

    experiment: str
    metric: str
    logged: list[str]


class EditApplied(Notice, frozen=True):
    """A running sweep has taken up an edit of its file."""

    added: int
    dropped: int


class EditIgnored(Notice, frozen=True):
    """An edit of the sweep file has mistakes, so the running sweep goes on without it."""

    problems: str


class Waiting(Notice, frozen=True):
    """Runs have begun to wait, for this reason."""

    reason: WaitReason


class Draining(Notice, frozen=True):
    """The sweep starts no more runs, and lets the running ones finish."""

    running: int


class Stopping(Notice, frozen=True):
    """The sweep is stopping its running runs."""

    cause: Literal["time_limit", "request", "error"] | int  # an int is the number of a signal
    running: int
