"""Asks the sampler for a search's next setting whenever there is room to start another run."""

from collections.abc import Container
from concurrent.futures import Future

from isorun.background import BackgroundThread
from isorun.model.metrics import mean_of
from isorun.model.notices import Message
from isorun.model.outcome import MemoryProfile
from isorun.model.plan import Run, Search
from isorun.scheduler import searching
from isorun.scheduler.events import Event, SettingSampled
from isorun.scheduler.memory import EMPTY_PROFILE
from isorun.scheduler.sweep_state import SweepState
from isorun.sources.search import memory, sampler
from isorun.sources.search.model_process import ModelProcess, SamplerFailed
from isorun.sources.search.question import Trial
from isorun.sources.source import RunSource
from isorun.study.search_progress import SearchProgress

_MAX_MEASURED = 200
_MAX_FAILURES = 3  # after this many failures of Optuna in a row, settings are drawn at random


class SearchSource(RunSource):
    """Proposes the settings of a sweep's searches, which it samples on a background thread."""

    def __init__(self, state: SweepState) -> None:
        self._state = state
        self._thread: BackgroundThread | None = None
        self._sampling: Future[list[Event]] | None = None
        self._models = ModelProcess()
        self._failures = 0

    def poll(self) -> list[Event]:
        """Returns a newly sampled setting if one is ready, and starts sampling when a search wants another."""
        state = self._state
        if self._sampling:
            if not self._sampling.done():
                return []
            sampled = self._sampling
            self._sampling = None
            return sampled.result()
        progress = searching.next_to_propose(state) if state.agenda.searches else None
        self.is_working = progress is not None
        if progress:
            self._thread = self._thread or BackgroundThread("search")
            search = progress.search
            trials = self._trials(progress)
            taken = (
                state.agenda.runs
            )  # not copied for the thread, which only looks up ids; a copy would be slow with many runs
            measured = self._measured_runs(progress)
            self._sampling = self._thread.submit(lambda: self._propose_setting(search, trials, taken, measured))
            if search.method == "bayes" and len(trials) + progress.left > sampler.RANDOM_TRIALS:
                self._thread.submit(self._start_optuna)  # start Optuna now, so that no GPU waits for its imports later
        return []

    def is_exhausted(self) -> bool:
        return not self._sampling and not self._state.runs_to_propose()

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        self._models.close()

    def _start_optuna(self) -> None:
        """Starts Optuna's process before it is first needed, unless it has failed too often."""
        if self._failures < _MAX_FAILURES:
            self._models.start()

    def _propose_setting(
        self, search: Search, trials: list[Trial], taken: Container[str], measured: list[memory.MeasuredRun]
    ) -> list[Event]:
        events: list[Event] = []
        while True:
            ask = self._models.ask if self._failures < _MAX_FAILURES else None
            try:
                setting = sampler.propose(search, trials, taken, ask)
                break
            except (SamplerFailed, OSError) as error:
                self._failures += 1
                text = f"the search goes on at random until the next start, since its sampler fails: {error}"
                events += [Message(text, "alert")] if self._failures == _MAX_FAILURES else []
        self._failures = 0 if ask else self._failures
        profile = MemoryProfile() if setting is None else memory.first_profile(search.experiment, setting, measured)
        return [*events, SettingSampled(search, setting, profile)]

    def _trials(self, progress: SearchProgress) -> list[Trial]:
        """Returns the settings that a search has tried, with their scores."""
        return [Trial(setting, self._score(runs)) for setting, runs in progress.settings]

    def _score(self, runs: list[Run]) -> float | None:
        """Returns a setting's mean score over its seeds. A running seed counts with its best value so far."""
        state = self._state
        scores = (state.agenda.standings.score(run.id, when_stopped=state.is_serial) for run in runs)
        known = [score for score in scores if score is not None]
        return mean_of(known) if known else None

    def _measured_runs(self, progress: SearchProgress) -> list[memory.MeasuredRun]:
        """Returns what the first run of each of a search's latest settings has shown about memory use."""
        state = self._state
        experiment = progress.search.experiment
        found = []
        for run in (run for _, runs in progress.settings[-_MAX_MEASURED:] for run in runs[:1]):
            attempts = state.history.runs[run.id].attempts
            profile = state.profiles.of(run)
            if experiment.gpu_memory == "auto" or profile is not EMPTY_PROFILE:
                found.append(memory.MeasuredRun.of(run.params, attempts, profile))
        return found
