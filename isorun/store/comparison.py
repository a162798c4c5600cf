"""The warnings that come from comparing runs: other code, identical values, or a missing objective."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from isorun.config.code import file_hash
from isorun.model.entries import AttemptStarted
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.outcome import ENDED_WELL, AttemptWarning
from isorun.model.plan import Experiment
from isorun.policy import trust
from isorun.store.code.archive import CodeArchive


class CodeComparison:
    def __init__(self, output: Path, history: SweepHistory, runs: Sequence[RunHistory]) -> None:
        archive, self._output = CodeArchive(output), output
        self._manifest = archive.manifest
        self._hash_now = functools.cache(file_hash)
        self._differences = functools.cache(lambda one, other: archive.differences(one, other, history.run_outputs))
        finished = (
            run.attempts[-1].start
            for run in runs
            if run.status in ENDED_WELL and run.attempts[-1].start.code.fingerprint
        )
        self._newest = max(finished, key=lambda start: start.at, default=None)

    def between(self, one: AttemptStarted, other: AttemptStarted) -> list[str]:
        """The files that differ, for two attempts of one experiment."""
        files = self._project_files(one, other)
        if not files and one.code.entry_hash != other.code.entry_hash and one.code.entry_hash and other.code.entry_hash:
            return [Path(one.code_file).name if one.code_file else "the function"]
        return files

    def version_of(self, run: RunHistory) -> tuple[object, ...]:
        """The same for runs that ran the same code."""
        if run.status not in ENDED_WELL or not self._newest:
            return ()
        files = self._project_files(start := run.attempts[-1].start, self._newest)
        return tuple(self._manifest(start.code.fingerprint or "")[file] for file in files)

    def warning(self, run: RunHistory, experiment: Experiment | None) -> AttemptWarning | None:
        """At most one, the most telling first."""
        *earlier, last = (attempt.start for attempt in run.attempts)
        if files := sorted({file for one in earlier for file in self.between(one, last)}):
            fix = "it may have resumed from the old code's checkpoint; pass --fresh --only ID to run it anew"
            return trust.code_changed(files, between="between this run's attempts", fix=fix)
        if run.status in ENDED_WELL and self._newest and (files := self._project_files(last, self._newest)):
            fix = "run it again with --fresh --only ID"
            fix += "" if last.code.is_snapshot else ", and set `snapshot: true` to edit while runs wait"
            if all(file.endswith(".json") for file in files):
                fix += ". If runs write such files, have git ignore them, or write them under {run_dir}"
            return trust.code_changed(files, between="between this run and later ones", fix=fix)
        return self._changed_since(last, experiment)

    def _project_files(self, one: AttemptStarted, other: AttemptStarted) -> list[str]:
        ours, theirs = one.code.fingerprint, other.code.fingerprint
        return self._differences(ours, theirs) if ours and theirs and ours != theirs else []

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


def experiments_of(runs: Sequence[RunHistory], known: dict[str, Experiment], listed: Sequence[str]) -> dict[str, str]:
    """For each run, a key that it shares with the other runs of its experiment and version."""
    if known:
        return {id: experiment.identity_hash for id, experiment in known.items()}
    # Format 1 did not record that. Runs that have left the file are most likely of an earlier version.
    unrecorded, in_file = {run.plan.name for run in runs if not run.plan.experiment}, set(listed)
    plans = (run.plan for run in runs)
    return {
        one.id: f"{one.name} {one.id in in_file}" if one.name in unrecorded else one.experiment or "" for one in plans
    }


def identical_runs(runs: Sequence[RunHistory], experiments: dict[str, str]) -> Iterator[tuple[str, AttemptWarning]]:
    """Each run's id and warning. The first of a set of identical runs has the second's."""
    first: dict[tuple[str, str], RunHistory] = {}
    warned: set[str] = set()
    for run in (run for run in runs if run.digest):
        twin = first.setdefault((experiments[run.plan.id], run.digest or ""), run)
        if (twin.plan.params, twin.plan.parent) != (run.plan.params, run.plan.parent):
            warning = trust.no_effect(run.plan, twin.plan)
            yield from ((id, warning) for id in (twin.plan.id, run.plan.id) if id not in warned)
            warned |= {twin.plan.id, run.plan.id}
