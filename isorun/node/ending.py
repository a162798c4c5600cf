"""Finishes up an attempt whose processes are gone, and then reports `AttemptEnded` to the sweep.

It waits for three things: the GPU memory to come back, the rest of the metrics to be read, and a short delay that shows
whether the whole node is being killed too. The ending is saved to disk before it is sent, so that a restarted sweep can
read it there.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable

import msgspec
from msgspec import structs

from isorun.model.messages import AttemptEnded, FromNode, ResourcesFreed
from isorun.model.outcome import AttemptWarning, Status
from isorun.model.units import show_duration
from isorun.node.memory.meter import MemoryMeter
from isorun.node.metrics.reader_pool import MetricsFeed

_RELEASE_POLL = 0.02
_UNCLEAR_RELEASE_SECONDS = 5.0
_USUAL_SECONDS = 0.05  # most attempts' GPU memory is back, and their metrics read, within this time
_SHORT_WAIT_SECONDS = 1.5


class PendingEnding:
    """An attempt whose processes are gone. It is reported once its memory is back and its metrics are read."""

    def __init__(
        self,
        ended: AttemptEnded,
        status: Status,
        confirm_at: float | None,
        path: str,
        meter: MemoryMeter,
        metrics: MetricsFeed,
        emit: Callable[[FromNode], None],
    ) -> None:
        self._ended = ended
        self._path = path
        self._meter = meter
        self._metrics = metrics
        self._emit = emit
        self._since = time.monotonic()
        # The time until which the ending is held back, or None if there is no more need to wait. A signal can reach a
        # run a moment before it reaches the node, so if the node starts going down before this time, the run counts as
        # interrupted.
        self._confirm_at = confirm_at
        self._give_up_at = math.inf
        self._is_released = self._is_saved = self._has_freed = False
        self._seems_ok = status == "ok"
        self.wake_at = self._since

    @property
    def is_reading_metrics_late(self) -> bool:
        """Returns whether the attempt's metrics are still being read after its GPUs were freed for reuse."""
        return self._has_freed and not self._metrics.result

    def cut_waits_short(self) -> None:
        """Shortens the waits for memory and metrics, because the sweep is about to end."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + _SHORT_WAIT_SECONDS)

    def advance(self, now: float, *, node_was_signalled: bool, node_is_leaving: bool, may_free: bool) -> bool:
        """Checks on the memory and the metrics.

        Returns True once the ending has been reported. With `may_free`, an attempt that seems to have succeeded may
        hand its GPUs to the next run before its metrics are all read.
        """
        # When the sweep dies, each keeper process kills its run. That is an interruption, not a failure of the run.
        self._mark_interrupted_if_node_is_dying(
            now, node_is_dying=node_was_signalled or (node_is_leaving and not self._seems_ok)
        )
        self._is_released = self._is_released or self._check_release(now)
        self._metrics.finish(self._ended, skip_log=now >= self._give_up_at)
        self._metrics.advance(now)
        is_unconfirmed = self._confirm_at is not None
        is_slow = now >= self._since + _USUAL_SECONDS
        if self._is_released and self._metrics.result and not is_unconfirmed:
            self._report_ending()
            return True
        if is_slow and not is_unconfirmed and not self._is_saved and not self._metrics.disk_suspicion:
            self._is_saved = True
            self._save()
        if (
            (is_slow or is_unconfirmed)
            and self._is_released
            and self._seems_ok
            and not self._has_freed
            and (may_free or self._metrics.result)
        ):
            self._has_freed = True
            self._emit(ResourcesFreed(self._ended.run_id))
        is_complete = self._is_released and self._metrics.result
        self.wake_at = self._confirm_at if self._confirm_at and is_complete else now + _RELEASE_POLL
        return False

    def _mark_interrupted_if_node_is_dying(self, now: float, *, node_is_dying: bool) -> None:
        """Marks the attempt as interrupted if the node starts going down before `_confirm_at`.

        Whatever is killing the node, such as Slurm, probably ended the attempt too.
        """
        if self._confirm_at is not None and (node_is_dying or now >= self._confirm_at):
            self._confirm_at = None
            if node_is_dying:
                self._ended = structs.replace(self._ended, stop_reason="stop")
                self._seems_ok = False

    def _check_release(self, now: float) -> bool:
        """Returns True once the GPU memory is back, or is no longer waited for.

        It then records the outcome in the ending, and stops tracking the attempt's memory on its GPUs.
        """
        release = self._meter.release()
        timeout = self._ended.limits.release_timeout
        patience = min({"held": math.inf, "unclear": _UNCLEAR_RELEASE_SECONDS}.get(release, 0), timeout)
        has_waited = now - self._since >= patience or not patience
        if not has_waited and now < self._give_up_at:
            return False
        if self._ended.released is None and has_waited:
            released = {"back": True, "held": False}.get(release)
            text = f"its GPU memory had not come back after {show_duration(timeout)} (`release_timeout`)"
            self._ended = self._ended_with_warnings([AttemptWarning("not_released", text)] if released is False else [])
            self._ended = structs.replace(self._ended, released=released)
        self._meter.settle()
        self._ended = structs.replace(
            self._ended, memory_context=self._meter.memory_context(), gpu_lost=self._meter.gpu_is_silent
        )
        return True

    def _report_ending(self) -> None:
        """Saves the ending to disk, then sends it to the sweep with the attempt's metrics and curve."""
        assert self._metrics.result
        ended = self._save()
        if not self._has_freed:
            # Read the GPUs' state again. The sweep uses it to choose the next run's GPU, and the previous reading may
            # be a second old.
            self._meter.refresh()
        read = self._metrics.result
        self._emit(structs.replace(ended, metrics=read.summary, curve=read.curve))

    def _ended_with_warnings(self, warnings: list[AttemptWarning]) -> AttemptEnded:
        return structs.replace(self._ended, warnings=[*self._ended.warnings, *warnings])

    def _save(self) -> AttemptEnded:
        """Saves and returns the ending as it stands now, without the metrics, which have their own file."""
        metrics = self._metrics
        ended_well = self._ended.exit_code == 0
        ended = self._ended_with_warnings(metrics.warnings(ended_well=ended_well) + metrics.warnings_if_unfinished())
        # If the run exited with 0 and logged metrics after it last printed, a traceback at the end of its log was not
        # fatal. Drop the log's tail, so that the run is not judged by that traceback.
        survived = ended_well and metrics.result and metrics.result.outlived_its_log
        ended = structs.replace(ended, log_is_read=metrics.log_is_read, log_tail="" if survived else ended.log_tail)
        # Save the findings about shared files now: once other runs change those files, they cannot be worked out again.
        if metrics.result:
            ended = structs.replace(ended, file_use=metrics.result.file_use)
        if metrics.result and metrics.result.full_disk:
            ended = structs.replace(ended, full_disk=metrics.result.full_disk)
        # A full disk can be ignored here, since the next write to the journal reports it.
        with contextlib.suppress(OSError):
            with open(partial := f"{self._path}.partial", "wb") as file:
                file.write(msgspec.json.encode(ended))
            os.replace(partial, self._path)
        return ended
