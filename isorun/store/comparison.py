"""The warnings that come from comparing runs: other code, or identical values."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from isorun.config.code import file_hash
from isorun.model.entries import AttemptStarted
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.outcome import ENDED_WELL, AttemptWarning
from isorun.model.plan import Experiment
from isorun.study import doubts
from isorun.study.code_versions import changed_files, changed_project_files


class CodeComparison:
    def __init__(self, output: Path, history: SweepHistory, runs: Sequence[RunHistory]) -> None:
        self._output, self._history = output, history
        self._hash_now = functools.cache(file_hash)
        self._differences: dict[str | None, list[str]] = {}  # from the newest version, by fingerprint
        finished = (
            run.attempts[-1].start
            for run in runs
            if run.status in ENDED_WELL and run.attempts[-1].start.code.fingerprint
        )
        self._newest = max(finished, key=lambda start: start.at, default=None)

    def warning(self, run: RunHistory, experiment: Experiment | None) -> AttemptWarning | None:
        """At most one, the most telling first."""
        *earlier, last = (attempt.start for attempt in run.attempts)
        if files := sorted({file for one in earlier for file in changed_files(self._history, one, last)}):
            fix = "it may have resumed from the old code's checkpoint; pass --fresh --only ID to run it anew"
            return doubts.code_changed(files, between="between this run's attempts", fix=fix)
        if run.status in ENDED_WELL and (files := self._changed_for_later_runs(last)):
            fix = "run it again with --fresh --only ID"
            fix += "" if last.code.is_snapshot else ", and set `snapshot: true` to edit while runs wait"
            if all(file.endswith(".json") for file in files):
                fix += ". If runs write such files, have git ignore them, or write them under {run_dir}"
            return doubts.code_changed(files, between="between this run and later ones", fix=fix)
        return self._changed_since(last, experiment)

    def _changed_for_later_runs(self, start: AttemptStarted) -> list[str]:
        if self._newest and start.code.fingerprint not in self._differences:
            self._differences[start.code.fingerprint] = changed_project_files(self._history, start, self._newest)
        return self._differences.get(start.code.fingerprint, [])

    def _changed_since(self, start: AttemptStarted, experiment: Experiment | None) -> AttemptWarning | None:
        if not start.code.entry_hash:
            return None
        if experiment and (sent := experiment.program.pickled) and sent.code_hash != start.code.entry_hash:
            hint = "to run it again, pass fresh=True or change `version`"
            return AttemptWarning("code_changed", f"{experiment.program.function}() has changed since this ran; {hint}")
        if not start.code_file or start.code.is_snapshot:  # a snapshot is there so that the files can be edited
            return None
        is_same_file = experiment and experiment.code and start.code_file.endswith(experiment.code.name)
        file = experiment.code if experiment and experiment.code and is_same_file else self._output / start.code_file
        if self._hash_now(file) in (None, start.code.entry_hash):
            return None
        hint = "to run it again, change `version` or pass --fresh"
        return AttemptWarning("code_changed", f"{file.name} has changed since this ran; {hint}")


def identical_runs(runs: Sequence[RunHistory]) -> Iterator[tuple[str, AttemptWarning]]:
    """Each run's id and warning. The first of a set of identical runs has the second's."""
    first: dict[tuple[str, str], RunHistory] = {}
    warned: set[str] = set()
    for run in (run for run in runs if run.digest):
        twin = first.setdefault((run.plan.experiment or "", run.digest or ""), run)
        if (twin.plan.params, twin.plan.parent) != (run.plan.params, run.plan.parent):
            warning = doubts.no_effect(run.plan, twin.plan)
            yield from ((id, warning) for id in (twin.plan.id, run.plan.id) if id not in warned)
            warned |= {twin.plan.id, run.plan.id}
