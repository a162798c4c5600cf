"""Reads an ended attempt's log again, when its patterns have been corrected or the first reading was cut short."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from isorun.metrics.patterns import PatternProgress, PatternReader, pattern_warnings, patterns_hash
from isorun.metrics.summarizer import read_points, summarize
from isorun.model.entries import LogReread
from isorun.model.history import AttemptHistory, RunHistory
from isorun.model.metrics import SOURCE, TIME, number, strict
from isorun.model.plan import Objective
from isorun.worker.queue import encode

Point = dict[str, Any]


def needs_rereading(output: Path, attempt: AttemptHistory, patterns: dict[str, str]) -> bool:
    """Whether the attempt's saved metrics lack what these patterns find in its log."""
    if not (patterns and attempt.end):
        return False
    if attempt.patterns_hash == patterns_hash(patterns) and attempt.end.log_is_read:
        return False
    if attempt.patterns_hash is None and all(number(attempt.end.metrics.last.get(one)) is not None for one in patterns):
        return False  # format 1 did not record its patterns, and these seem to have worked
    is_whole = all(warning.kind != "log_erased" for warning in attempt.end.warnings)
    return is_whole and os.path.isfile(output / attempt.start.log)


class Rereading:
    """The points that an attempt logged itself, and then those that the patterns find in its log."""

    def __init__(
        self,
        output: Path,
        run: RunHistory,
        attempt: AttemptHistory,
        patterns: dict[str, str],
        between_slices: Callable[[], None] = lambda: None,
    ) -> None:
        self._output, self._run, self._attempt, self._patterns = output, run, attempt, patterns
        self._progress, self._between_slices = PatternProgress(), between_slices

    def points(self) -> Iterator[Point]:
        for point in read_points(self._output / self._attempt.start.metrics):
            if SOURCE in point or self._attempt.patterns_hash is None:  # format 1 did not mark a pattern's points
                point = {name: value for name, value in point.items() if name not in self._patterns}
            if point.keys() - {TIME, SOURCE}:
                yield point
        with contextlib.suppress(OSError), (self._output / self._attempt.start.log).open("rb") as log:
            reader = PatternReader(self._patterns, log.fileno(), self._progress)
            while True:
                yield from map(strict, reader.read(last=True))
                if reader.caught_up:
                    return
                self._between_slices()

    def entry(self, objective: Objective | None, points: Iterable[Point] | None = None) -> LogReread:
        metrics = summarize(self.points() if points is None else points, objective, self._run.plan.params)
        ended_well = bool(self._attempt.end and self._attempt.end.exit_code == 0)
        return LogReread(
            id=self._run.plan.id,
            log=self._attempt.start.log,
            patterns_hash=patterns_hash(self._patterns),
            metrics=metrics,
            warnings=pattern_warnings(self._patterns, self._progress, is_complete=ended_well),
        )

    def save(self, objective: Objective | None) -> LogReread:
        """Replaces the metrics file. If the journal never hears of that, doing it again gives the same."""
        path = self._output / self._attempt.start.metrics
        with (partial := path.with_suffix(".partial")).open("wb") as file:
            file.writelines(encode(point) + b"\n" for point in self.points())
        partial.replace(path)
        return self.entry(objective, read_points(path))
