"""Code shared by `isorun sweep` and `isorun.sweep`: option overrides, the summary and `notify`."""

import dataclasses
import io
import math
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, structs

from isorun.config.values import device_list, time_limit
from isorun.engine.session import SweepOptions, SweepOutcome, run_sweep
from isorun.model.errors import UsageError
from isorun.model.outcome import ENDED_WELL
from isorun.model.plan import Sweep
from isorun.model.units import show_duration
from isorun.policy.endings.deadline import NOTIFY_SECONDS
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.study.agenda import Agenda
from isorun.ui import export
from isorun.ui.terminal.progress import Terminal

LAST_OUTPUT_SECONDS = 3.0  # how long to wait for the remaining output, once the sweep has been told to end

_MIN_NOTIFY_SECONDS = 1.0


class SweepSummary(Struct, frozen=True):
    """A finished sweep's results, with its exit code."""

    outcome: SweepOutcome
    results: Results
    records: list[Record]  # a record for every run in the file
    ends_at: float  # the sweep's time limit, on the monotonic clock

    @property
    def selected(self) -> list[Record]:
        """Returns the records of the runs that `--only` selects."""
        return self.results.selected(self.records)

    @property
    def agenda(self) -> Agenda:
        assert self.results.agenda
        return self.results.agenda

    @property
    def news(self) -> list[Record]:
        """Returns the records of the runs whose failures and warnings are new since this command began.

        `--quiet` prints only these, so that a sweep that cron restarts does not repeat old ones.
        """
        ended = [record for record in self.selected if record.status not in ("pending", "interrupted")]
        ours = [record for record in ended if record.id in self.outcome.worked_on]
        earlier = [
            record for record in ended if record.status in ENDED_WELL and record.id not in self.outcome.worked_on
        ]
        # Include an earlier run's warning of these kinds, since a new run can cause it, as by using other code. But do
        # so only if all earlier runs have the warning. Otherwise an earlier sweep has probably printed it already.
        if ours:
            for kind in ("code_changed", "environment_changed", "no_objective"):
                if all(any(warning.kind == kind for warning in record.warnings) for record in earlier):
                    ours += (
                        dataclasses.replace(record, warnings=[it for it in record.warnings if it.kind == kind])
                        for record in earlier
                    )
        return ours

    @property
    def exit_code(self) -> int:
        """Returns the exit code of `isorun sweep`.

        It is the error's own code, 128 plus the number of a signal, or 75 if the sweep stopped with work left.
        Otherwise it is 1 if a selected run did not end well or a stage or search could not go on, and else 0.
        """
        statuses = {record.status for record in self.selected}
        if self.outcome.error:
            return self.outcome.error.exit_code
        if self.outcome.signal:
            return 128 + self.outcome.signal
        if self.outcome.stopped_early and (self.outcome.was_cut_short or self.agenda.has_work_left()):
            return os.EX_TEMPFAIL
        return int(
            not statuses <= {*ENDED_WELL} or bool(self.agenda.stages_without_parents()) or self._lacks_cleaned_files
        )

    @property
    def _lacks_cleaned_files(self) -> bool:
        """Returns whether an unfinished search needs an ancestor run's files that `isorun clean` deleted."""
        return any(
            progress.left and self.agenda.lacks_files(progress.search) for progress in self.agenda.picked_searches()
        )

    @property
    def seconds_for_output(self) -> float | None:
        """Returns how long to wait for blocked output before exiting, or None for no limit.

        Output blocks when, say, a pager is not reading. Only a sweep that was stopped or has a time limit gives up on
        it.
        """
        if self.outcome.signal or self.outcome.stopped_early:
            return LAST_OUTPUT_SECONDS
        return max(LAST_OUTPUT_SECONDS, self.ends_at - time.monotonic()) if self.ends_at < math.inf else None


def run_and_report(
    plan: Sweep, options: SweepOptions, terminal: Terminal, print_summary: Callable[[SweepSummary], None] | None = None
) -> SweepSummary:
    """Runs a sweep, calls `print_summary`, runs the `notify` command, and returns the summary.

    The summary is printed before `notify` runs, since `notify` could hang or be killed.
    """
    ends_at = time.monotonic() + (options.seconds or math.inf)
    outcome = run_sweep(plan, options, terminal)
    terminal.close_view()
    rereads = not (outcome.signal or outcome.stopped_early)
    results = Results(plan.output, outcome.sweep, outcome.history, only=options.only, rereads=rereads)
    summary = SweepSummary(outcome, results, results.records(), ends_at)
    if print_summary:
        terminal.print(lambda: print_summary(summary))
    if plan.notify and outcome.worked_on:
        seconds = max(_MIN_NOTIFY_SECONDS, min(NOTIFY_SECONDS, ends_at - time.monotonic()))
        if problem := _notify(plan, summary, seconds):
            terminal.say(problem)
    return summary


def _notify(plan: Sweep, summary: SweepSummary, seconds: float) -> str | None:
    """Runs the sweep file's `notify` command, with the results as JSON on its stdin.

    Returns a message if it fails, and otherwise None. The sweep has already written its whole journal, so a failure
    loses no results.
    """
    assert plan.notify
    export.write_json(map(export.as_json, summary.records), results := io.StringIO())
    env = os.environ | plan.env | {"ISORUN_EXIT_CODE": str(summary.exit_code)}
    log = plan.output / "notify.log"
    try:
        with log.open("wb") as output:
            message = results.getvalue().encode()
            subprocess.run(
                plan.notify,
                input=message,
                stdout=output,
                stderr=output,
                cwd=plan.workdir,
                env=env,
                timeout=seconds,
                check=True,
            )
        return None
    # Leave the `notify` command out of these messages, since it may contain an API key.
    except subprocess.TimeoutExpired:
        why = f"it took more than {show_duration(seconds)}"
    except subprocess.CalledProcessError as error:
        why = f"exit code {error.returncode}"
    except OSError as error:
        why = str(error.strerror)
    return f"`notify` failed ({why}); see {log}. The results are safe"


def seconds_in(limit: str | float | None) -> float | None:
    """Returns `--time-limit` in seconds, or None if there is none."""
    try:
        return None if limit is None else time_limit(str(limit))
    except ValueError as error:
        raise UsageError(f"--time-limit: {error}") from None


def with_overrides(
    plan: Sweep, devices: str | None = None, parallel: int | None = None, output: str | os.PathLike[str] | None = None
) -> Sweep:
    """Returns the sweep with `--devices`, `--parallel` and `--output` applied."""
    if devices is not None:
        try:
            plan = structs.replace(plan, devices=device_list(devices), places=plan.places | {"devices": "--devices"})
        except ValueError as error:
            raise UsageError(f"--devices: {error}") from None
    if parallel is not None and parallel < 1:
        raise UsageError(f"--parallel must be 1 or more, not {parallel}")
    folder = Path(os.path.expanduser(output)).resolve() if output else plan.output
    if os.path.isfile(folder):
        place = "--output" if output else plan.places.get("output", "output")
        raise UsageError(f"{place}: {folder} is a file; name a folder for the output")
    for path in map(str, (plan.workdir, folder)):
        if path.encode(errors="replace").decode() != path:
            raise UsageError(f"{os.fsencode(path)!r}: this folder's name is not UTF-8; rename it")
    return structs.replace(plan, parallel=parallel or plan.parallel, output=folder)
