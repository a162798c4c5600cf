"""Warns about runs that used different code or packages, or that logged identical values."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from isorun.config.code import file_hash
from isorun.model.history import AttemptHistory, RunHistory, SweepHistory
from isorun.model.outcome import ENDED_WELL, AttemptWarning, WarningKind
from isorun.model.params import canonical
from isorun.model.plan import Experiment
from isorun.study import code_versions, doubts
from isorun.study.code_versions import changed_packages, files_of, packages_of

_RESUMED = "it may have resumed from the old code's checkpoint, so pass --fresh --only ID to run it anew"
_RUN_AGAIN = "run it again with --fresh --only ID"


class CodeComparison:
    """Compares each run's files and packages with those that the latest runs of its `version` used."""

    def __init__(self, output: Path, history: SweepHistory, runs: Sequence[RunHistory]) -> None:
        self._output = output
        self._history = history
        self._hash_now = functools.cache(file_hash)
        self._differences: dict[Hashable, list[str]] = {}
        # The newest file hashes or package versions, by the group of runs that should share them.
        self._latest: dict[Hashable, dict[str, str]] = defaultdict(dict)
        self._latest_version: dict[str, str] = {}  # the newest `version` of each experiment name
        finished = (run for run in runs if run.status in ENDED_WELL)
        # For each key of `_latest`, the fingerprint of the code or packages last merged into it. A run with the same
        # fingerprint is skipped.
        merged: dict[Hashable, str | None] = {}
        for run in sorted(finished, key=lambda run: run.attempts[-1].start.at):
            last = run.attempts[-1]
            version = _version_of(run)
            self._latest_version[run.plan.name] = version
            if merged.get(version) != last.fingerprint:
                merged[version] = last.fingerprint
                self._latest[version] |= files_of(history, last)
            for key in self._package_groups(run):
                if last.end and merged.get(key) != last.end.packages:
                    merged[key] = last.end.packages
                    self._latest[key] |= packages_of(history, last)

    def warnings(self, run: RunHistory, experiment: Experiment | None) -> list[AttemptWarning]:
        """Returns a run's `code_changed` and `environment_changed` warnings, at most one of each."""
        if not run.attempts:
            return []
        return list(filter(None, [self._about_files(run, experiment), self._about_packages(run)]))

    def _about_files(self, run: RunHistory, experiment: Experiment | None) -> AttemptWarning | None:
        """Returns the `code_changed` warning for a run, or None.

        A run gets the warning if its earlier attempts or newer runs used other code, or if its script has been edited
        since it ran.
        """
        history = self._history
        last = run.attempts[-1]
        version = _version_of(run)
        earlier = run.attempts[run.discarded : -1]
        if files := sorted({file for other in earlier for file in code_versions.changed_files(history, other, last)}):
            return doubts.changed("code_changed", files, between="between this run's attempts", fix=_RESUMED)
        key = version, last.fingerprint
        if key not in self._differences:
            self._differences[key] = code_versions.differing_files(
                history, files_of(history, last), self._latest[version]
            )
        if run.status in ENDED_WELL and (files := self._differences[key]):
            fix = _RUN_AGAIN
            if not last.start.code.is_snapshot:
                fix += ", and set `snapshot: true` to edit while runs wait"
            return doubts.changed("code_changed", files, between="between this run and later ones", fix=fix)
        if self._latest_version.get(run.plan.name, version) != version:  # today's files belong to a newer `version`
            return None
        return self._warning_if_entry_edited(last, experiment)

    def _about_packages(self, run: RunHistory) -> AttemptWarning | None:
        """Returns the `environment_changed` warning for a run, or None.

        A run gets the warning if its earlier attempts or newer runs used other package versions.
        """
        history = self._history
        kind: WarningKind = "environment_changed"
        ours = packages_of(history, run.attempts[-1])
        for earlier in run.attempts[run.discarded : -1]:
            if names := changed_packages(history, packages_of(history, earlier), ours):
                return doubts.changed(kind, names, between="between this run's attempts", fix=_RESUMED)
        end = run.attempts[-1].end
        if not end or run.status not in ENDED_WELL:
            return None
        for key in self._package_groups(run):
            if (key, end.packages) not in self._differences:
                self._differences[key, end.packages] = changed_packages(history, ours, self._latest[key])
            if names := self._differences[key, end.packages]:
                return doubts.changed(kind, names, between="between this run and later ones", fix=_RUN_AGAIN)
        return None

    def _package_groups(self, run: RunHistory) -> list[Hashable]:
        """Returns the keys of the groups of runs that should have the same package versions as this run.

        One is its experiment. The other is the runs with its `version` and Python environment, since an experiment with
        its own `python` is meant to differ.
        """
        end = run.attempts[-1].end
        recorded = self._history.packages.get(end.packages or "") if end else None
        return [("experiment", run.plan.experiment), (_version_of(run), recorded.environment)] if recorded else []

    def _warning_if_entry_edited(self, attempt: AttemptHistory, experiment: Experiment | None) -> AttemptWarning | None:
        start = attempt.start
        if not start.code.entry_hash:
            return None
        if experiment and (sent := experiment.program.pickled) and sent.code_hash != start.code.entry_hash:
            hint = "to run it again, pass fresh=True or change `version`"
            return AttemptWarning("code_changed", f"{experiment.program.function}() has changed since this ran; {hint}")
        if not start.code_file or start.code.is_snapshot:  # with a snapshot, editing the files is expected
            return None
        is_same_file = experiment and experiment.code and start.code_file.endswith(experiment.code.name)
        file = experiment.code if experiment and experiment.code and is_same_file else self._output / start.code_file
        if self._hash_now(file) in (None, start.code.entry_hash):
            return None
        if code_versions.is_entry_ignored(self._history, start.code_file):
            return None
        hint = "to run it again, change `version` or pass --fresh"
        return AttemptWarning("code_changed", f"{file.name} has changed since this ran; {hint}")


def _version_of(run: RunHistory) -> str:
    return "" if run.plan.version is None else canonical(run.plan.version)


def identical_runs(runs: Sequence[RunHistory]) -> Iterator[tuple[str, AttemptWarning]]:
    """Yields (run id, warning) for runs that logged identical values although their params differ."""
    first: dict[tuple[str, str], RunHistory] = {}
    warned: set[str] = set()
    for run in (run for run in runs if run.digest):
        twin = first.setdefault((run.plan.experiment or "", run.digest or ""), run)
        if (twin.plan.params, twin.plan.parent) != (run.plan.params, run.plan.parent):
            warning = doubts.no_effect(run.plan, twin.plan)
            yield from ((id, warning) for id in (twin.plan.id, run.plan.id) if id not in warned)
            warned |= {twin.plan.id, run.plan.id}
