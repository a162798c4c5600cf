"""How an attempt ended, and what it used."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field

Status = Literal["pending", "running", "ok", "pruned", "oom", "failed", "timeout", "interrupted", "cancelled"]
OomKind = Literal["gpu", "host", "shm"]
StopRule = Literal["behind", "diverged", "patience", "time"]

ENDED_WELL = ("ok", "pruned")

if TYPE_CHECKING:
    # fmt: off
    WarningKind = Literal[
        "batch_changed", "batch_split", "code_changed", "diverged", "dropped_value", "environment_changed",
        "exit_timeout", "gpu_growth", "gpu_unused", "host_growth", "inexact_resume", "log_erased", "no_effect",
        "no_objective", "not_released", "over_booking", "parent_cleaned", "requirement_missed", "restarted",
        "shared_file", "shm_left", "slow_pattern", "stalled", "stragglers", "superseded", "swallowed_oom",
        "unclean_exit", "unread_metrics", "wrong_gpu",
    ]
    # fmt: on
else:
    WarningKind = str  # an older journal can hold a kind that is no longer given, and must still be read


class AttemptWarning(Struct, frozen=True):
    """A warning that one attempt of a run has given, such as `diverged`, with its text for the user."""

    kind: WarningKind
    text: str


class CodeInfo(Struct, frozen=True, omit_defaults=True):
    """The code that an attempt ran. Each part is None where it cannot be known."""

    commit: str | None = None
    dirty: bool | None = None
    entry_hash: str | None = None
    # A hash of the code files that the attempt was expected to use. Up to format 2, a hash of all the project's code
    # files.
    fingerprint: str | None = None
    is_snapshot: bool = False


class Verdict(Struct, frozen=True, omit_defaults=True):
    """How an attempt ended: its status, and the cause if it did not end well."""

    status: Status
    oom: OomKind | None = None
    error: str | None = None
    gpu_lost: bool = False  # the attempt was interrupted because its GPU is gone, or faulty
    # The fields below were added in format 2.
    disk_full: bool = False
    node_killed: bool = False
    bad_checkpoint: bool = False  # resuming failed, so the next attempt gets an older checkpoint, or none
    is_discarded: bool = False  # it read another run's file, so nothing that it made counts. From format 3

    @property
    def uses_a_retry(self) -> bool:
        """Returns whether this ending counts against the run's `retries`."""
        return self.status in ("failed", "timeout") and not self.bad_checkpoint and not self.is_discarded


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    """The newest checkpoint in a run's folder as an attempt starts."""

    path: str  # relative to the run's folder
    modified: int  # in nanoseconds
    is_passed: bool = False  # whether `resume` passes it to the program
    has_older: bool = False


class EarlyStop(Struct, frozen=True, omit_defaults=True):
    """Why early stopping ends an attempt."""

    rule: StopRule
    report: int  # the number of the report at which the rule decided to stop the attempt
    best: float | None  # the best value up to that report
    leader: str | None = None  # the id of the better run that this run fell behind
    leader_report: int | None = None
    leader_best: float | None = None
    improved_at: int | None = None  # the number of the last report that counted as an improvement, for `patience`


class PeakMemory(Struct, frozen=True, omit_defaults=True):
    """Peaks in bytes. GPU figures are those of the run's fullest GPU."""

    gpu: int | None = None
    host: int | None = None
    gpu_needed: int | None = None  # the peak without the memory that torch only kept cached
    gpu_busy: float | None = None  # the fullest GPU's mean utilization while the run held memory. From format 3


class OomDetails(Struct, frozen=True, omit_defaults=True):
    """The sizes involved in an out-of-memory error, in bytes, as far as they are known."""

    request: int | None = None  # the size of the allocation that failed
    needed: int | None = None  # a lower bound on the memory that the run needed
    room: int | None = None  # the total size of the memory that ran out, such as the GPU's
    capped: bool = False  # whether `room` is the `host_memory` cap
    others: int | None = None  # held by processes outside this sweep
    others_at_start: int | None = None
    holders: tuple[str, ...] = ()
    neighbours: int = 0  # how many other runs of this sweep shared the memory
    grew: bool = False  # the run's memory use had been rising over time, as with a leak
    allocated: int | None = None  # memory that tensors held
    unusable: int | None = None  # memory that is free or cached, but too fragmented for the request
    place: str | None = None  # where in the user's code it happened. From format 2


class MemorySettings(Struct, frozen=True, omit_defaults=True):
    """The settings that OOM recovery may change for an attempt."""

    batch: int | None = None
    total: int | None = None  # batch size × accumulation steps, if that is kept constant
    own_gpu: bool = field(default=False, name="own_card")
    own_machine: bool = False
    expandable: bool = False
    gpu_size: int = field(default=0, name="card_size")  # the least memory that its GPU must have


class ProbeResult(Struct, frozen=True):
    """Whether a batch size fitted in a probe, with the bytes that it used and those that were available."""

    size: int
    fits: bool
    used: int | None = None  # peak bytes, if the batch fitted
    room: int | None = None


class BatchSearchResult(Struct, frozen=True, omit_defaults=True):
    """The largest batch size that fits, or why none was found."""

    batch_size: int | None
    probes: int
    error: str | None = None  # set if a probe failed for another reason than memory


class MemoryProfile(Struct, frozen=True, omit_defaults=True):
    """What has been learnt about a group of runs that need the same memory.

    The dicts are keyed by GPU name and size, as `hardware_of` gives them.
    """

    expandable: bool = False
    # The runs' version of torch rejected the allocator's `expandable_segments` option. From format 2.
    cannot_expand: bool = False
    gpu_size: int = field(default=0, name="card_size")
    booking: int = 0  # the GPU memory to reserve for one run: its measured need, plus a margin
    estimate: int = 0  # an estimate from a search's other runs, used until `booking` is measured. From format 2
    ceilings: dict[str, int] = {}  # by type of GPU: the largest batch size that is still worth trying
    fitted: dict[str, int] = {}  # by type of GPU: a batch size with which a run has finished after an OOM
    batch_searches: dict[str, BatchSearchResult] = field(default_factory=dict, name="findings")
