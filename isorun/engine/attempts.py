"""Writes each attempt into the journal, from its start to the decision on what follows it."""

import math
import os
import time
from collections import defaultdict, deque

from msgspec import structs

from isorun.engine.coach import Coach, hardware_of, sizes_of
from isorun.engine.monitor import Monitor
from isorun.engine.nodes import Live, Node
from isorun.engine.orders import Orders, Setup
from isorun.engine.watcher import Level, Reporter
from isorun.model.entries import AttemptConcluded, AttemptStarted, AttemptWarned, RunRequeued
from isorun.model.errors import FatalError
from isorun.model.history import RunHistory
from isorun.model.messages import AttemptEnded, Gpu, Progress
from isorun.model.outcome import Status, Verdict
from isorun.model.plan import Run, label
from isorun.model.units import show_duration
from isorun.policy import oom_advice, oom_details
from isorun.policy.placement import ResourceRequest
from isorun.policy.recovery import PastAttempt, Retry, next_step
from isorun.policy.verdict import booking_warnings, exit_warnings
from isorun.store import folder
from isorun.store.code import CodeStamps
from isorun.store.journal import Journal
from isorun.store.records import open_ending

# Slurm signals every process at once, and a run can be gone before the news reaches the sweep.
SAME_MOMENT_SECONDS = 0.25

_TONES: dict[str, Level] = {"ok": "good", "interrupted": "warning", "cancelled": "warning"}


class Attempts:
    def __init__(self, orders: Orders, journal: Journal, coach: Coach, reporter: Reporter) -> None:
        self._sweep = orders.sweep
        self._orders, self._journal, self._coach, self._reporter = orders, journal, coach, reporter
        self._stamps = CodeStamps(self._sweep.workdir)
        self._monitors: dict[str, Monitor] = {}
        self._signalled_at: dict[Node, float] = {}
        self._just_ended: dict[Node, deque[tuple[Live, AttemptConcluded]]] = defaultdict(lambda: deque(maxlen=256))

    def setup(self, run: Run, node: Node, gpus: list[Gpu]) -> Setup:
        """Of the run's next attempt, if it were to start on these GPUs."""
        state, sizes = self._journal.state.runs[run.id], sizes_of(run)
        settings, attempt = self._coach.settings(run, hardware_of(gpus)), len(state.attempts) + 1
        changes = sizes.changes(settings.batch) if sizes and settings.batch else {}
        changes = {name: value for name, value in changes.items() if value != run.params[name]}
        paths = folder.attempt_paths(state.plan.dir, attempt)
        return Setup(attempt, state.plan.dir, paths, node, gpus, changes, settings.expandable)

    def begin(self, position: int, run: Run, node: Node, gpus: list[Gpu], request: ResourceRequest) -> Live:
        state, sizes, code = self._journal.state.runs[run.id], sizes_of(run), run.experiment.code
        settings, setup = self._coach.settings(run, hardware_of(gpus)), self.setup(run, node, gpus)
        reason = _reason_for_next(state)
        if state.settings is None and setup.changes:
            reason += f", {label('with', setup.changes)} to fit"
        live = Live(position, run, self._orders.start(run, setup), node, gpus, request)
        self._journal.add(
            AttemptStarted(
                id=run.id,
                at=round(live.started, 3),
                reason=reason,
                node=node.name,
                gpus=[gpu.index for gpu in gpus],
                log=setup.paths.log,
                metrics=setup.paths.metrics,
                code=self._stamps.of(run.experiment),
                code_file=os.path.relpath(code, self._sweep.output) if code else None,
                gpu_total=min((gpu.total for gpu in gpus if gpu.total), default=None),
                host_cap=run.experiment.host_memory,
                job=node.job,
                settings=settings,
                changes=setup.changes,
                warnings=sizes.warnings(settings.batch) if sizes and settings.batch else [],
            )
        )
        self._monitors[run.id] = Monitor(run.experiment.host_memory or node.ready.host_total)
        why = "" if reason == "first attempt" else f" ({f'attempt {setup.attempt}: ' * (setup.attempt > 1)}{reason})"
        self._reporter.say(f"{'started':<11} {live.title} on {live.place}{why}", "plain" if why else "routine")
        return live

    def watch(self, live: Live, progress: Progress, gpu_room: int | None) -> None:
        for warning in self._monitors[live.run.id].take(progress, gpu_room):
            self._journal.add(AttemptWarned(id=live.run.id, warning=warning))
            self._reporter.say(f"{'warning':<11} {live.title}: {warning.text}", "warning")

    def end(self, live: Live, ended: AttemptEnded, verdict: Verdict, gpu_sizes: list[int]) -> Retry | None:
        run, limits, monitor = live.run, live.order.limits, self._monitors.pop(live.run.id)
        state = self._journal.state.runs[run.id]
        disk_full = verdict.status == "failed" and folder.is_full(self._sweep.output)
        may_be_cut_short = ended.finish != "returned"
        signalled_at = self._signalled_at.get(live.node, math.inf)
        if disk_full or (may_be_cut_short and ended.at > signalled_at - SAME_MOMENT_SECONDS):
            verdict = Verdict("interrupted")
        if live.cancelled and verdict.status != "ok":
            verdict = Verdict("cancelled")

        neighbours = live.card_neighbours if verdict.oom == "gpu" else live.neighbours
        growth, short = monitor.final_warnings(), None
        if verdict.oom:
            grew = any(warning.kind.startswith(verdict.oom) for warning in growth)
            short = structs.replace(oom_details.measure(ended, verdict, limits, neighbours), grew=grew)
        attempt = PastAttempt(state.attempts[-1].start.settings, verdict, short)
        history, options = [*self._coach.history(run), attempt], self._coach.options(live, gpu_sizes)
        retry = next_step(history, options)
        if short:
            error = (
                oom_advice.describe_oom(attempt, short)
                if retry
                else oom_advice.describe_final_oom(attempt, short, options)
            )
            verdict = structs.replace(verdict, error=error)
        if verdict == Verdict("interrupted"):
            verdict = _interruption(live)

        warnings = (
            ended.warnings + exit_warnings(ended, limits) + booking_warnings(run.experiment.gpu_memory, ended.usage.gpu)
        )
        entry = AttemptConcluded(
            id=run.id,
            verdict=verdict,
            metrics=ended.metrics,
            at=round(ended.at, 3),
            exit_code=ended.exit_code,
            released=ended.released,
            usage=ended.usage,
            warnings=warnings + growth,
            oom_details=short,
        )
        self._journal.add(entry)
        self._coach.learn(live, history, retry, ended.usage.gpu)
        if retry:
            self._journal.add(RunRequeued(id=run.id, reason=retry.reason, settings=retry.settings))
        if samples := monitor.timeline.samples:
            paths = folder.attempt_paths(state.plan.dir, len(state.attempts))
            folder.save_timeline(self._sweep.output / paths.memory, samples)
        if (
            may_be_cut_short
            and live.node not in self._signalled_at
            and not (live.node.leaving and verdict.status == "interrupted")
        ):
            self._just_ended[live.node].append((live, entry))
        self._announce(live, entry)
        for warning in warnings:
            self._reporter.say(f"{'warning':<11} {live.title}: {warning.text}", "warning")
        if disk_full:
            raise FatalError(f"the disk that holds {self._sweep.output} is full")
        return retry

    def abandon(self, live: Live) -> None:
        self._monitors.pop(live.run.id, None)
        entry = open_ending(self._sweep.output, self._journal.state.runs[live.run.id].attempts[-1], "interrupted")
        verdict = Verdict("cancelled") if live.cancelled else _interruption(live)
        self._journal.add(entry := structs.replace(entry, verdict=verdict, at=time.time()))
        if live.node.leaving:
            self._announce(live, entry)

    def note_signal_to_all(self, node: Node, at: float) -> list[tuple[Live, Status]]:
        """Attempts that ended in the same moment were cut short by it, whatever their exit code.

        Returns those that had passed for the end of their run, and as what.
        """
        self._signalled_at.setdefault(node, at)
        reopened: list[tuple[Live, Status]] = []
        for live, entry in self._just_ended.pop(node, ()):
            state, status = self._journal.state.runs[entry.id], entry.verdict.status
            if (
                state.attempts[-1].end is not entry
                or (entry.at or 0) <= at - SAME_MOMENT_SECONDS
                or state.status == "cancelled"
            ):
                continue
            reopened += [] if state.queued else [(live, status)]
            if status != "interrupted":
                self._journal.add(corrected := structs.replace(entry, verdict=_interruption(live), oom_details=None))
                self._announce(live, corrected)
        return reopened

    def _announce(self, live: Live, entry: AttemptConcluded) -> None:
        verdict = entry.verdict
        status = f"oom ({verdict.oom})" if verdict.oom else verdict.status
        text = f"{status:<11} {live.title} after {show_duration(max(0, (entry.at or 0) - live.started))}"
        if verdict.error:
            text += f": {verdict.error}"
        elif live.gpus and entry.released is not False:
            text += "; GPU memory is back" if entry.released else "; this GPU cannot show whether its memory is back"
        self._reporter.say(text, _TONES.get(verdict.status, "bad"))


def _interruption(live: Live) -> Verdict:
    return Verdict("interrupted", error=live.node.leaving)


def _reason_for_next(state: RunHistory) -> str:
    if state.queued:
        return state.queued.reason
    if not state.attempts:
        return "first attempt"
    end = state.attempts[-1].end
    return f"after an interruption: {end.verdict.error}" if end and end.verdict.error else "after an interruption"
