"""Reads a run's logs and metrics files again, when the journal's summary of them is out of date.

That is so after an edit of the objective or the `metrics` patterns, and for an attempt that has not ended.

A running sweep does this in a separate process (see `main`), since a user's regex can be slow. Read-only commands do it
in their own process, and save nothing.
"""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from isorun.metrics.files import read_points
from isorun.metrics.patterns import PatternProgress, PatternReader, pattern_warnings
from isorun.model.entries import CurveSummarized, Entry, LogReread
from isorun.model.errors import describe_os_error
from isorun.model.history import PATTERN_WARNINGS, AttemptHistory
from isorun.model.metrics import FROM_LOG, NOT_METRICS, PRINTED, CurveSummary, MetricSummary, Point, strict
from isorun.model.patterns import as_written, patterns_hash
from isorun.study import names
from isorun.study.outdated import OutdatedRun, needs_rereading
from isorun.study.summary import RunMetrics
from isorun.worker import procs
from isorun.worker.queue import encode


class Answer(Struct):
    """The journal entries from reading one run's metrics again, or the error."""

    run_id: str
    attempts: int
    entries: list[Entry]
    error: str | None = None


class RunFiles:
    """Reads a run's metrics from its files, and applies edited patterns to its logs."""

    def __init__(self, output: Path, outdated: OutdatedRun) -> None:
        self._output = output
        self._outdated = outdated
        self._run = outdated.run
        self._patterns = outdated.patterns
        self._attempts = {file.path: attempt for file, attempt in zip(outdated.files, self._run.attempts, strict=True)}
        # These are keyed by the path of each attempt's metrics file.
        self._discarded = {file.path for file in outdated.files if file.is_discarded}
        self._to_reread = {path for path, attempt in self._attempts.items() if needs_rereading(attempt, self._patterns)}
        self._to_reread -= self._discarded
        self._unsaved = {path for path in self._to_reread if (output / self._attempts[path].start.log).is_file()}
        self._of_format_1 = {path for path, attempt in self._attempts.items() if attempt.patterns_hash is None}
        self._progress: dict[str, PatternProgress] = {}

    def points(self, path: str) -> Iterator[Point]:
        """Yields the points in the attempt's metrics file at `path`.

        If the `metrics` patterns have been edited, the values that the old patterns found are replaced by what the
        current ones find in the attempt's log.
        """
        if path not in self._unsaved:
            yield from read_points(path)
            return
        attempt = self._attempts[path]
        is_format_1 = path in self._of_format_1
        for point in read_points(path):
            is_from_log = names.source_of(point) in (FROM_LOG, PRINTED)
            if is_from_log or is_format_1:  # format 1 did not mark the points that came from the log
                replaced = self._patterns if is_from_log else as_written(self._patterns)
                point = {name: value for name, value in point.items() if name not in replaced}
                if point.keys() <= NOT_METRICS:
                    continue
            yield point
        self._progress[path] = PatternProgress()
        with contextlib.suppress(OSError), (self._output / attempt.start.log).open("rb") as log:
            reader = PatternReader(self._patterns, log.fileno(), self._progress[path])
            yield from map(strict, reader.read(last=True))
            while not reader.caught_up:
                yield from map(strict, reader.read(last=True))

    def history(self) -> Iterator[tuple[int, Point]]:
        """Yields (attempt number, point) for each logged point of the run, skipping discarded attempts.

        A metric that was logged in several ways, such as to W&B and as printed text, is taken from just one of them.
        """
        for number, (path, attempt) in enumerate(zip(self._attempts, self.metrics().attempts, strict=True), 1):
            if path not in self._discarded:
                yield from ((number, point) for point in attempt.counted_points(self.points(path)))

    def save(self) -> None:
        """Rewrites the metrics files with the values that the current patterns find in the logs.

        It is safe to repeat, as happens if the sweep is killed before the journal records the rewrite.
        """
        for path in sorted(self._unsaved):
            partial = Path(path).with_suffix(".partial")
            with partial.open("wb") as file:
                file.writelines(encode(point) + b"\n" for point in self.points(path))
            partial.replace(path)
            self._unsaved.remove(path)

    def metrics(self, curves: Collection[str] = ()) -> RunMetrics:
        """Reads and returns the metrics of all the run's attempts.

        `curves` names the metrics, besides the objective, of which every value is kept.
        """
        run = RunMetrics(self._outdated.objective, self.points, curves)
        for file in self._outdated.files:
            run.read_attempt(file, self._run.plan.params)
        return run

    def entries(self, run: RunMetrics) -> list[Entry]:
        """Returns the journal entries that record the run's newly read metrics.

        `run` is what `RunFiles.metrics` returned.
        """
        found: list[Entry] = []
        has_lost_points = False
        for (path, attempt), read in zip(self._attempts.items(), run.attempts, strict=True):
            has_lost_points |= bool(attempt.metrics.last) and not read.has_values and not os.path.exists(path)
            if path in self._to_reread:
                found.append(self._log_reread(path, attempt, read.summary(), run.matched_by_patterns()))
        curve = self._summary_from_journal(run.summary()) if has_lost_points else run.summary()
        return [*found, CurveSummarized(id=self._run.plan.id, curve=curve)]

    def _log_reread(self, path: str, attempt: AttemptHistory, metrics: MetricSummary, matched: set[str]) -> LogReread:
        """Returns the journal entry with an attempt's metrics and warnings from a new reading of its log."""
        assert attempt.end
        if progress := self._progress.get(path):
            progress.matched |= matched
            warnings = pattern_warnings(self._patterns, progress, is_complete=attempt.end.exit_code == 0)
        else:  # the attempt's log is gone
            metrics = attempt.metrics
            warnings = [warning for warning in attempt.end.warnings if warning.kind in PATTERN_WARNINGS]
        return LogReread(
            id=self._run.plan.id,
            log=attempt.start.log,
            patterns_hash=patterns_hash(self._patterns),
            metrics=metrics,
            warnings=warnings,
        )

    def _summary_from_journal(self, curve: CurveSummary) -> CurveSummary:
        """Returns `curve` with its best value taken from the journal, for when metrics files were deleted.

        The journal keeps only each attempt's last, lowest and highest values, so the mean is dropped.
        """
        if not (objective := self._outdated.objective):
            return curve
        attempts = self._run.attempts
        counted = [
            attempts[at].metrics for at in range(self._run.discarded, len(attempts)) if at not in curve.other_code
        ]
        extremes = [metrics.high if objective.goal == "max" else metrics.low for metrics in counted]
        values = [extreme[objective.metric] for extreme in extremes if objective.metric in extreme]
        best = min(values, key=lambda value: objective.sign * float(value), default=None)
        return structs.replace(curve, best=None if best is None else {objective.metric: best}, mean=None, elsewhere=[])


def main(output: str, sweep_pid: str) -> None:
    """Reads the metrics of outdated runs again, as a child process of the sweep.

    It takes a JSON list of `OutdatedRun` on stdin. For each, it rewrites the out-of-date metrics files and prints an
    `Answer`.
    """
    procs.die_with(int(sweep_pid))
    for outdated in msgspec.json.decode(sys.stdin.buffer.read(), type=list[OutdatedRun]):
        answer = Answer(outdated.run.plan.id, len(outdated.run.attempts), [])
        files = RunFiles(Path(output), outdated)
        try:
            files.save()
            answer.entries = files.entries(files.metrics())
        except OSError as error:
            answer.error = describe_os_error(error)
        sys.stdout.buffer.write(b"\n" + msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()
