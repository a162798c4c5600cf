"""Loads a sweep for read-only commands, such as `isorun results`.

The entries that the next `isorun sweep` would first add to the journal are applied in memory, so both see the same
results.
"""

from pathlib import Path

from isorun.model.history import RunHistory, SweepHistory
from isorun.model.plan import Objective, Sweep, experiments_in
from isorun.store.old_formats import missing_entries
from isorun.store.rereading import RunFiles
from isorun.study.agenda import Agenda
from isorun.study.outdated import OutdatedRun, is_outdated, outdated_runs
from isorun.study.selection import Selection


class SweepReader:
    """Brings a journal's history up to date with the sweep file, in memory. It writes nothing."""

    def __init__(self, output: Path, history: SweepHistory, sweep: Sweep | None, *, rereads_logs: bool = True) -> None:
        self._output = output
        self._history = history
        self._sweep = sweep
        self._rereads_logs = rereads_logs
        self._objective: Objective | None = sweep.objective if sweep else history.objective
        self._files: dict[str, RunFiles] = {}  # the files of the runs whose metrics have been read again
        for entry in missing_entries(output, history, sweep):
            history.apply(entry)

    def agenda(self, selection: Selection | None = None) -> Agenda:
        """Returns the sweep's `Agenda`: the runs that exist, and those that are still to be made.

        Searches, stages and races make runs from earlier results, so if the sweep has any, out-of-date metrics are
        first read from their files.
        """
        assert self._sweep
        sweep = self._sweep
        if sweep.stages or sweep.searches or any(experiment.race for experiment in experiments_in(sweep.runs)):
            for outdated in list(outdated_runs(sweep, self._history)):
                self.bring_up_to_date(outdated.run, outdated.patterns)
        return Agenda(sweep, self._history, selection)

    def bring_up_to_date(self, run: RunHistory, patterns: dict[str, str]) -> None:
        """Reads a run's metrics from its files again, if the journal's summary of them is out of date.

        That is so while its last attempt has not ended, and after an edit of the objective or the `metrics` patterns.
        """
        if not run.attempts or run.plan.id in self._files:
            return
        patterns = patterns if self._rereads_logs else {}
        is_open = not run.attempts[-1].end
        if not is_open and not is_outdated(self._history, run, patterns, self._objective):
            return
        files = self._files[run.plan.id] = self._files_of(run, patterns)
        metrics = files.metrics()
        for entry in files.entries(metrics):
            self._history.apply(entry)
        if is_open:
            run.attempts[-1].metrics_so_far = metrics.attempts[-1].summary()

    def files(self, run: RunHistory) -> RunFiles:
        """Returns a reader for a run's metrics files."""
        return self._files.get(run.plan.id) or self._files_of(run, {})

    def _files_of(self, run: RunHistory, patterns: dict[str, str]) -> RunFiles:
        return RunFiles(self._output, OutdatedRun.of(self._history, run, patterns, self._objective, self._output))
