"""Applies the memory policies to runs, and keeps in the journal what they learn from each other."""

from collections.abc import Sequence

from msgspec import structs

from isorun.engine.nodes import Live
from isorun.engine.orders import may_expand
from isorun.model.entries import ProfileUpdated
from isorun.model.messages import Gpu
from isorun.model.outcome import BatchSearchResult, MemoryProfile, MemorySettings
from isorun.model.plan import Experiment, Run
from isorun.policy import memory_profiles
from isorun.policy.batch import BatchSizes
from isorun.policy.recovery import PastAttempt, Retry, RetryOptions
from isorun.store.code import entry_hash_of
from isorun.store.journal import Journal

_NOTHING_YET = MemoryProfile()


def sizes_of(run: Run) -> BatchSizes | None:
    return BatchSizes(run.experiment.batch, run.params) if run.experiment.batch else None


def hardware_of(gpus: Sequence[Gpu]) -> str:
    """Names a kind of GPU. Of several, the smallest decides what fits."""
    smallest = min(gpus, key=lambda gpu: gpu.total or 0, default=None)
    return smallest.kind if smallest else "CPU"


class Coach:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._groups: dict[str, str] = {}
        self._settings: dict[Experiment, str] = {}

    def group(self, run: Run) -> str:
        """The same for runs that are alike. New code or new limits make a new group, so nothing stale is applied."""
        experiment = run.experiment
        if experiment not in self._settings:
            self._settings[experiment] = memory_profiles.group_settings(experiment, entry_hash_of(experiment))
        if run.id not in self._groups:
            self._groups[run.id] = memory_profiles.group_id(self._settings[experiment], run)
        return self._groups[run.id]

    def profile(self, run: Run) -> MemoryProfile:
        known = self._journal.state.lessons
        return known.get(self.group(run), _NOTHING_YET) if known else _NOTHING_YET

    def search_key(self, run: Run, hardware: str) -> str:
        sizes = sizes_of(run)
        return f"{hardware}, dividing {sizes.total}" if sizes and sizes.total else hardware

    def result(self, run: Run, hardware: str) -> BatchSearchResult | None:
        return self.profile(run).batch_searches.get(self.search_key(run, hardware))

    def settings(self, run: Run, hardware: str) -> MemorySettings:
        """For a run's next attempt: its own so far, or else what alike runs have shown."""
        sizes, own = sizes_of(run), self._journal.state.runs[run.id].settings
        if own is None:
            result = self.result(run, hardware)
            return memory_profiles.first_settings(
                self.profile(run), sizes, hardware, result.batch_size if result else None
            )
        # The file's `batch` may have been edited since, for it is no part of the id.
        if sizes is None:
            return structs.replace(own, batch=None, total=None)
        still_valid = own.batch and own.total == sizes.total and own.batch >= min(sizes.allowed[0], sizes.asked)
        return own if still_valid else structs.replace(own, batch=sizes.asked, total=sizes.total)

    def history(self, run: Run) -> list[PastAttempt]:
        state = self._journal.state.runs[run.id]
        attempts = state.attempts[state.round_start :]
        return [PastAttempt(one.start.settings, one.end.verdict, one.end.oom_details) for one in attempts if one.end]

    def options(self, live: Live, gpu_sizes: list[int]) -> RetryOptions:
        return RetryOptions(
            retries=live.run.experiment.retries,
            sizes=sizes_of(live.run),
            gpu_sizes=gpu_sizes,
            may_expand=may_expand(live.order.launch.env),
            known_to_fit=self.profile(live.run).fitted.get(hardware_of(live.gpus)),
        )

    def learn(self, live: Live, history: Sequence[PastAttempt], retry: Retry | None, peak_gpu: int | None) -> None:
        run, last = live.run, history[-1]
        profile = memory_profiles.learn(self.profile(run), history, retry, hardware_of(live.gpus))
        # A written booking stands unless it has led to an OOM.
        measures = run.experiment.gpu_memory == "auto" or (run.experiment.gpu_memory and last.settings.own_gpu)
        if measures and peak_gpu and last.verdict.status == "ok":
            profile = memory_profiles.after_measuring(profile, peak_gpu)
        self._keep(run, profile)

    def learn_finding(self, run: Run, hardware: str, result: BatchSearchResult, bigger_card: int | None) -> None:
        profile = self.profile(run)
        if bigger_card and not result.batch_size and not result.error:
            profile = structs.replace(profile, gpu_size=max(profile.gpu_size, bigger_card))
        self._keep(
            run,
            structs.replace(profile, batch_searches=profile.batch_searches | {self.search_key(run, hardware): result}),
        )

    def forget(self, run: Run) -> None:
        self._keep(run, _NOTHING_YET)

    def _keep(self, run: Run, profile: MemoryProfile) -> None:
        if profile != self.profile(run):
            self._journal.add(ProfileUpdated(group=self.group(run), profile=profile))
