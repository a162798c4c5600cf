"""Applies the memory policies to runs, and keeps in the journal what they learn from each other."""

from collections.abc import Sequence

from msgspec import structs

from isorun.engine.nodes import Live
from isorun.engine.orders import may_expand
from isorun.model.messages import Gpu
from isorun.model.outcome import Finding, Lesson, Tuning
from isorun.model.plan import Experiment, Run
from isorun.policy import lessons
from isorun.policy.batch import Sizes
from isorun.policy.recovery import Options, Retry, Tried
from isorun.store.code import entry_hash_of
from isorun.store.entries import Learnt
from isorun.store.journal import Journal

_NOTHING_YET = Lesson()


def sizes_of(run: Run) -> Sizes | None:
    return Sizes(run.experiment.batch, run.params) if run.experiment.batch else None


def hardware_of(gpus: Sequence[Gpu]) -> str:
    """Names a kind of card. Of several, the smallest decides what fits."""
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
            self._settings[experiment] = lessons.group_settings(experiment, entry_hash_of(experiment))
        if run.id not in self._groups:
            self._groups[run.id] = lessons.group_id(self._settings[experiment], run)
        return self._groups[run.id]

    def lesson(self, run: Run) -> Lesson:
        known = self._journal.state.lessons
        return known.get(self.group(run), _NOTHING_YET) if known else _NOTHING_YET

    def search_key(self, run: Run, hardware: str) -> str:
        sizes = sizes_of(run)
        return f"{hardware}, dividing {sizes.total}" if sizes and sizes.total else hardware

    def finding(self, run: Run, hardware: str) -> Finding | None:
        return self.lesson(run).findings.get(self.search_key(run, hardware))

    def tuning(self, run: Run, hardware: str) -> Tuning:
        """For a run's next attempt: its own so far, or else what alike runs have shown."""
        sizes, own = sizes_of(run), self._journal.state.runs[run.id].tuning
        if own is None:
            finding = self.finding(run, hardware)
            return lessons.first_tuning(self.lesson(run), sizes, hardware, finding.batch_size if finding else None)
        # The file's `batch` may have been edited since, for it is no part of the id.
        if sizes is None:
            return structs.replace(own, batch=None, total=None)
        still_valid = own.batch and own.total == sizes.total and own.batch >= min(sizes.allowed[0], sizes.asked)
        return own if still_valid else structs.replace(own, batch=sizes.asked, total=sizes.total)

    def history(self, run: Run) -> list[Tried]:
        state = self._journal.state.runs[run.id]
        attempts = state.attempts[state.round_start :]
        return [Tried(one.start.tuning, one.end.verdict, one.end.shortage) for one in attempts if one.end]

    def options(self, live: Live, card_sizes: list[int]) -> Options:
        return Options(
            retries=live.run.experiment.retries,
            sizes=sizes_of(live.run),
            card_sizes=card_sizes,
            may_expand=may_expand(live.order.launch.env),
            known_to_fit=self.lesson(live.run).fitted.get(hardware_of(live.gpus)),
        )

    def learn(self, live: Live, history: Sequence[Tried], retry: Retry | None, peak_gpu: int | None) -> None:
        run, last = live.run, history[-1]
        lesson = lessons.learn(self.lesson(run), history, retry, hardware_of(live.gpus))
        # A written booking stands unless it has led to an OOM.
        measures = run.experiment.gpu_memory == "auto" or (run.experiment.gpu_memory and last.tuning.own_card)
        if measures and peak_gpu and last.verdict.status == "ok":
            lesson = lessons.after_measuring(lesson, peak_gpu)
        self._keep(run, lesson)

    def learn_finding(self, run: Run, hardware: str, finding: Finding, bigger_card: int | None) -> None:
        lesson = self.lesson(run)
        if bigger_card and not finding.batch_size and not finding.error:
            lesson = structs.replace(lesson, card_size=max(lesson.card_size, bigger_card))
        self._keep(run, structs.replace(lesson, findings=lesson.findings | {self.search_key(run, hardware): finding}))

    def forget(self, run: Run) -> None:
        self._keep(run, _NOTHING_YET)

    def _keep(self, run: Run, lesson: Lesson) -> None:
        if lesson != self.lesson(run):
            self._journal.add(Learnt(group=self.group(run), lesson=lesson))
