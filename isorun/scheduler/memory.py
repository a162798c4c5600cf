"""Looks up and updates the memory profiles in the journal, one for each group of runs that need the same memory."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from isorun.model.entries import ProfileUpdated
from isorun.model.history import SweepHistory
from isorun.model.messages import AttemptEnded
from isorun.model.outcome import ENDED_WELL, BatchSearchResult, MemoryProfile, MemorySettings
from isorun.model.plan import Experiment, Run
from isorun.policy.memory import memory_profiles
from isorun.policy.memory.batch import sizes_of
from isorun.policy.memory.batch_probing import SearchKey
from isorun.policy.memory.recovery import PastAttempt, Retry

EMPTY_PROFILE = MemoryProfile()


class MemoryProfiles:
    """What has been learnt about the memory that each group of similar runs needs."""

    def __init__(self, history: SweepHistory) -> None:
        self._history = history
        self._groups: dict[tuple[Experiment, str], str] = {}

    def of(self, run: Run) -> MemoryProfile:
        """Returns what is known about the memory needed by this run and by runs similar to it."""
        known = self._history.profiles
        return known.get(self._group_id(run), EMPTY_PROFILE) if known else EMPTY_PROFILE

    def is_known(self, run: Run) -> bool:
        """Returns whether anything is known about the memory that runs like this one need."""
        return self.of(run) != EMPTY_PROFILE

    def search_key(self, run: Run, hardware: str) -> SearchKey:
        """Returns the key under which runs share one search for the batch size."""
        sizes = sizes_of(run)
        return self._group_id(run), f"{hardware}, dividing {sizes.total}" if sizes and sizes.total else hardware

    def search_result(self, run: Run, hardware: str) -> BatchSearchResult | None:
        """Returns the result of the batch size search for runs like this one on this hardware, or None."""
        results = self.of(run).batch_searches
        return results.get(self.search_key(run, hardware)[1]) if results else None

    def next_settings(self, run: Run, hardware: str) -> MemorySettings:
        """Returns the memory settings, such as the batch size, for a run's next attempt.

        A run keeps the settings that it already has. Otherwise they come from the memory profile that it shares with
        similar runs.
        """
        sizes = sizes_of(run)
        own = self._history.runs[run.id].settings
        if own is None:
            found = self.search_result(run, hardware)
            return memory_profiles.first_settings(self.of(run), sizes, hardware, found.batch_size if found else None)
        # The file's `batch` may have been edited since the last attempt, as it is not part of the run id.
        if sizes is None:
            return structs.replace(own, batch=None, total=None)
        still_valid = own.batch and own.total == sizes.total and own.batch >= min(sizes.allowed[0], sizes.asked)
        return own if still_valid else structs.replace(own, batch=sizes.asked, total=sizes.total)

    def after_attempt(
        self, run: Run, attempts: Sequence[PastAttempt], retry: Retry | None, ended: AttemptEnded
    ) -> Iterator[ProfileUpdated]:
        """Yields the journal entry, if any, that adds an ended attempt's memory needs to the run's profile.

        Similar runs share that profile.
        """
        profile = memory_profiles.learn(self.of(run), attempts, retry, ended.hardware)
        last = attempts[-1]
        # Learn from the measured peak under `gpu_memory: auto`, or when a fixed size led to an OOM and the run got a
        # GPU to itself.
        measures = run.experiment.gpu_memory == "auto" or (run.experiment.gpu_memory and last.settings.own_gpu)
        if measures and ended.usage.gpu and last.verdict.status in ENDED_WELL:
            profile = memory_profiles.after_measuring(profile, ended.usage.gpu)
        return self.update(run, profile)

    def after_search(
        self, run: Run, key: SearchKey, result: BatchSearchResult, bigger_gpu: int | None
    ) -> Iterator[ProfileUpdated]:
        """Yields the journal entry that saves a batch size search's result in the run's memory profile.

        If no batch size fitted, the profile also asks for GPUs of at least `bigger_gpu` bytes, if that is given.
        """
        profile = self.of(run)
        if bigger_gpu and not result.batch_size and not result.error:
            profile = structs.replace(profile, gpu_size=max(profile.gpu_size, bigger_gpu))
        return self.update(run, structs.replace(profile, batch_searches=profile.batch_searches | {key[1]: result}))

    def update(self, run: Run, profile: MemoryProfile) -> Iterator[ProfileUpdated]:
        """Yields the journal entry that gives this run, and similar runs, a new memory profile.

        It yields nothing if the profile is unchanged.
        """
        if profile != self.of(run):
            yield ProfileUpdated(group=self._group_id(run), profile=profile)

    def _group_id(self, run: Run) -> str:
        """Returns the id that this run shares with the runs that need the same memory."""
        if (key := (run.experiment, run.id)) not in self._groups:
            self._groups[key] = memory_profiles.group_id(run)
        return self._groups[key]
