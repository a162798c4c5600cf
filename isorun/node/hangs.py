"""Notices that an attempt has hung, and finds out where."""

import contextlib
import math
import time

import psutil

from isorun.model.messages import StartAttempt, StopReason
from isorun.model.outcome import AttemptWarning
from isorun.model.units import show_duration
from isorun.node import stack_dump
from isorun.node.files import AttemptFiles
from isorun.node.memory.host import TreeMemory
from isorun.node.process.ranks import RankGroup
from isorun.policy.endings.silence import Silence

# A rank that uses less than this share of a core is idle. Watchdog threads use a little even in a deadlock.
_IDLE_SHARE = 0.05


class HangWatch:
    """Watches an attempt for silence, and gets its Python stacks when it seems to hang."""

    def __init__(self, order: StartAttempt, ranks: RankGroup, tree: TreeMemory, files: AttemptFiles) -> None:
        self._order = order
        self._ranks = ranks
        self._tree = tree
        self._files = files
        self._silence: Silence | None = None  # measured from when the run's code starts
        self._idleness: Silence | None = None  # measured from when rank 0 has finished
        self._cpu_seconds = 0.0
        self._cpu_read_at = 0.0
        self._last_busy = 0.0
        self._dump: stack_dump.StackDump | None = None
        self._is_dumping = self._is_stalled = False
        self._output = self._log_size = 0
        self._stalled_for = 0.0

    @property
    def wake_at(self) -> float:
        """Returns the time at which `advance` must be called next."""
        return time.monotonic() + stack_dump.POLL_SECONDS if self._is_dumping else math.inf

    @property
    def stack_summary(self) -> str:
        """Returns where the run was when its stacks were last dumped."""
        return self._dump.description if self._dump else ""

    def begin(self) -> None:
        """Starts timing the attempt's silence, now that its code has begun."""
        self._silence = Silence(time.monotonic())

    def observe(self, now: float, points: int) -> StopReason | None:
        """Checks the attempt for signs of life, and returns the time limit that it has passed, if any.

        It also starts a stack dump when the attempt stalls. `points` is how many lines of metrics the attempt has
        logged so far.
        """
        limits = self._order.limits
        members = self._ranks.members
        if not self._silence or self._is_dumping or all(member.is_done for member in members):
            return None
        before = self._log_size
        self._log_size = self._files.log_size
        self._output += before != self._log_size
        self._silence.observe(now, (self._output, points))
        if members[0].is_done and not self._ranks.has_failed:
            self._idleness = self._idleness or Silence(now)
            self._idleness.observe(now, (self._output, self._when_last_busy(now)))
            if self._idleness.seconds >= limits.exit_timeout:
                return "exit_timeout"
        if self._silence.seconds >= (limits.stall_timeout or math.inf):
            return "stall_timeout"
        if self._silence.is_stall and not self._is_stalled:
            self._stalled_for = self._silence.seconds
            self.dump_stacks()
        self._is_stalled = self._silence.is_stall
        return None

    def dump_stacks(self) -> None:
        """Starts having each of the attempt's Python processes write its stack to the log."""
        if not self._is_dumping:
            self._tree.find(self._ranks.keepers)
            trees = self._ranks.trees
            workers = {tree.worker or 0: f"rank {at}" if len(trees) > 1 else "it" for at, tree in enumerate(trees)}
            self._dump = stack_dump.StackDump(
                workers, [*self._tree.processes.values()], self._files, self._order.workdir
            )
            self._is_dumping = True

    def advance(self, now: float) -> bool:
        """Continues the stack dump, if one is under way. Returns False while stacks are still being written."""
        if self._is_dumping and self._dump and self._dump.advance(now):
            # The stacks were written to the log, so note its new size, or they would count as output from the run.
            self._is_dumping, self._log_size = False, self._files.log_size
        return not self._is_dumping

    def warnings(self) -> list[AttemptWarning]:
        """Returns the `stalled` warning, if the run is stalled now."""
        if not self._is_stalled or self._is_dumping:
            return []
        text = f"it has printed and logged nothing for {show_duration(round(self._stalled_for))}{self.stack_summary}"
        return [AttemptWarning("stalled", f"{text}; if it hangs, end it with `isorun stop`, and set `stall_timeout`")]

    def _when_last_busy(self, now: float) -> float:
        """Returns the last time at which the attempt's processes were using the CPU."""
        used = 0.0
        for process in self._tree.processes.values():
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:2])
        if now >= self._cpu_read_at + 0.5:  # the kernel counts in steps of 10 ms
            if abs(used - self._cpu_seconds) > (now - self._cpu_read_at) * _IDLE_SHARE * len(self._ranks.members):
                self._last_busy = now
            self._cpu_seconds = used
            self._cpu_read_at = now
        return self._last_busy
