"""Watches a sweep's output folder until all its runs, or those of one `isorun run`, have ended."""

import math
import os
import time
from collections.abc import Callable

from isorun.engine.status import read_status
from isorun.model.call import Call
from isorun.model.entries import RunPlanned
from isorun.model.history import RunHistory
from isorun.model.notices import Place, RunEnded, RunStarted
from isorun.model.outcome import ENDED_WELL
from isorun.scheduler.snapshot import StatusSnapshot
from isorun.store import lock
from isorun.store.journal import JournalReader
from isorun.store.records import Record
from isorun.store.results import Results
from isorun.study.selection import Selection
from isorun.ui.terminal.progress import Terminal

_POLL_SECONDS = 0.1
_GAP_SECONDS = 1.5  # how long to allow for a queued sweep to start, or for a saved status to be renewed


class Waiter:
    """Waits for runs of a sweep that another process is running, and prints their progress."""

    def __init__(self, open_results: Callable[[], Results], call: Call | None) -> None:
        """Sets up waiting for the runs that one `isorun run` call added, or for all runs if `call` is None."""
        self._open = open_results
        self._call = call
        self.results = open_results()
        self._journal = JournalReader(self.results.output)
        # How many starts and endings of each run have been shown.
        self._shown = {run.plan.id: _count_starts_and_ends(run) for run in self.results.runs}

    @property
    def records(self) -> list[Record]:
        """Returns the records of the runs that are being waited for."""
        return [record for record in self.results.records() if self._is_ours(self.results.by_id[record.id].plan)]

    @property
    def has_ended(self) -> bool:
        """Returns whether all the awaited runs have ended, and no search, race or stage will add more."""
        results = self.results
        call = self._call
        if not all(run.has_ended for run in results.runs if self._is_ours(run.plan)):
            return False
        if not results.agenda:  # without the sweep file, only the running sweep knows whether more runs will come
            return bool(call) or not results.live
        return not results.agenda.owes_runs(call.open_ended if call else None)

    @property
    def exit_code(self) -> int:
        """Returns the exit code that `isorun sweep` would give for these runs."""
        if not self.has_ended:
            return os.EX_TEMPFAIL
        agenda = self.results.agenda
        has_no_parents = not self._call and agenda and agenda.stages_without_parents()
        return int(bool(has_no_parents) or any(record.status not in ENDED_WELL for record in self.records))

    def wait(self, seconds: float | None, terminal: Terminal | None = None, *, is_later: bool = False) -> None:
        """Waits until the runs have ended, `seconds` have passed, or no running sweep is going to run them.

        `is_later` means that the running sweep accepts no more runs, so the awaited runs are queued for the next sweep.
        The wait then continues while one sweep ends and the next starts.
        """
        output = self.results.output
        give_up_at = time.monotonic() + (math.inf if seconds is None else seconds)
        seen_at = time.monotonic() if is_later else -math.inf
        checked = -1
        has_ended = self.has_ended
        idle_since = math.inf
        while not has_ended and (now := time.monotonic()) < give_up_at:
            holder = lock.live_holder(output)
            history = self._journal.update()
            ours = [history.runs[id] for id in history.listed if self._is_ours(history.runs[id].plan)]
            saved = read_status(output, holder) if holder else None
            if terminal:
                self._print_progress(ours, terminal)
                if saved:
                    terminal.show(saved[0])
            open_runs = [run.plan for run in ours if not run.has_ended]
            seen_at = now if holder else seen_at
            is_left_out = saved and not is_later and self._are_all_held_back_or_unselected(open_runs, saved[0])
            idle_since = min(idle_since, now) if is_left_out else math.inf
            if now > min(seen_at, idle_since) + _GAP_SECONDS:
                break
            # Loading the results is slower than reading the journal, so do it only when the journal shows that all our
            # runs have ended.
            if not open_runs and checked != (news := sum(map(_count_starts_and_ends, ours))):
                self.results = self._open()
                checked = news
                has_ended = self.has_ended
            else:
                time.sleep(_POLL_SECONDS)
        if not has_ended:
            self.results = self._open()
        if terminal:
            self._print_progress([run for run in self.results.runs if self._is_ours(run.plan)], terminal)

    def _are_all_held_back_or_unselected(self, plans: list[RunPlanned], status: StatusSnapshot) -> bool:
        """Returns whether the running sweep will start none of these runs.

        That is so if each is left out by `--only`, or is held back because its experiment keeps failing. Returns False
        if `plans` is empty.
        """
        if not (plans and (status.only or status.held_back)):
            return False
        selection = Selection(status.only)
        held_back = set(status.held_back)
        labels = {plan.id: self.results.search_label(plan.id) for plan in plans if plan.id in self.results.by_id}
        return all(plan.id in held_back or not selection.picks_run(plan, labels.get(plan.id)) for plan in plans)

    def _is_ours(self, plan: RunPlanned) -> bool:
        """Returns whether this run is one of those being waited for."""
        return not self._call or self._call.includes(plan.id, plan.experiment)

    def _print_progress(self, runs: list[RunHistory], terminal: Terminal) -> None:
        for run in runs:
            for news in range(self._shown.get(run.plan.id, 0), _count_starts_and_ends(run)):
                attempt = run.attempts[news // 2]
                start, end = attempt.start, attempt.end
                if news % 2 == 0:
                    reason = None if start.reason == "first attempt" else start.reason
                    terminal.report(RunStarted(run.plan, Place(None, start.gpus), news // 2 + 1, reason))
                elif end:
                    terminal.report(RunEnded(run.plan, end, attempt.seconds, bool(start.gpus), attempt.stopped_by))
            self._shown[run.plan.id] = _count_starts_and_ends(run)


def _count_starts_and_ends(run: RunHistory) -> int:
    """Returns how many attempts of a run have started, plus how many have ended."""
    return 2 * len(run.attempts) - (run.status == "running")
