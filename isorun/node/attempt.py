"""One attempt on its node, from its start until its processes are gone."""

import contextlib
import math
import os
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from isorun.model.errors import describe_os_error
from isorun.model.gpus import hardware_of
from isorun.model.messages import AttemptEnded, FromNode, NodeFault, Progress, StartAttempt, StopReason
from isorun.model.outcome import AttemptWarning
from isorun.node.attempt_warnings import AttemptWarnings
from isorun.node.ending import PendingEnding
from isorun.node.files import AttemptFiles
from isorun.node.full_disk import full_output_disk, suspect_disk
from isorun.node.gpu.use import GpuUse
from isorun.node.hangs import HangWatch
from isorun.node.host_info import HostInfo
from isorun.node.memory.meter import MemoryMeter
from isorun.node.memory.shared import SharedSegments
from isorun.node.metrics.reader_pool import MetricsFeed, ReaderPool
from isorun.node.process import reports
from isorun.node.process.ranks import NodeResources, RankGroup
from isorun.policy.endings.machine_faults import find_disk_error
from isorun.policy.endings.verdict import confirmation_delay, judge
from isorun.policy.memory.allocator import may_expand

_FASTEST_SAMPLE = 0.1
_SLOWEST_SAMPLE = 1.0
_CAP_POLL = 0.1
_ORPHAN_POLL = 0.02
_MIN_DEATH_SECONDS = 5.0
# After one rank fails, the others get only this long to exit: they are most likely stuck in a collective, and cannot
# save anything.
_PEER_GRACE_SECONDS = 3.0
# After its GPU is lost, a run gets this long before it is killed, since it may have finished training and be about to
# exit.
_LOST_GPU_SECONDS = 2.0
_RECENT_LOG = 16 << 10
# Seconds to wait before warning that argparse ignored a flag, since the script may have a second parser that takes it.
_PATIENCE_WITH_FLAGS = 60.0


class AttemptSupervisor:
    """Watches one attempt's processes: enforces its limits, measures its memory, and notes how it ends."""

    def __init__(
        self,
        order: StartAttempt,
        node: NodeResources,
        readers: ReaderPool,
        host: HostInfo,
        emit: Callable[[FromNode], None],
    ) -> None:
        self._order = order
        self._limits = order.limits
        self._orphans = node.orphans
        self._host = host
        self._emit = emit
        self._born = time.monotonic()
        self._began_at = math.inf  # when the user's code began
        self._stop_reason: StopReason | None = None
        self._steps_seen: list[str] = []
        self._deadline = math.inf  # set by `timeout` while the code runs, then by `exit_timeout`
        self._kill_at = self._give_up_at = self._first_failure = math.inf
        self._next_sample = self._born + _FASTEST_SAMPLE
        self._next_cap_poll = self._next_sample if self._limits.host_memory else math.inf
        self._terminated = self._has_short_waits = self._has_timed_out = False
        self._log_error: str | None = None
        self._exited_at: float | None = None

        self._trackers = trackers = [node.gpus.by_uuid[uuid] for uuid in order.launch.gpus]
        self._gpus = [tracker.gpu for tracker in trackers]
        with contextlib.ExitStack() as undo:
            self._files = AttemptFiles(order)
            undo.callback(self._files.close)
            self._metrics = MetricsFeed(order, readers, emit)
            undo.callback(self._metrics.abandon)
            self._meter = MemoryMeter(trackers, self._limits.host_memory)
            undo.callback(self._meter.settle)
            self._gpu_use = GpuUse(trackers, node.gpus.on_machine)
            self._warnings = AttemptWarnings(order.launch.gpus, self._gpu_use)
            self._shared_memory = SharedSegments(node.shm_reported)
            self._ranks = RankGroup(order, node, self._files, self._take_report)
            undo.pop_all()
        self._hangs = HangWatch(order, self._ranks, self._meter.tree, self._files)
        if not order.entry:
            self._take_report(0, reports.Began())

    def count_neighbours(self, running: Sequence["AttemptSupervisor"]) -> None:
        """Records the most other attempts that have shared this attempt's machine, and its GPUs, at once.

        `running` lists the node's running attempts, including this one.
        """
        sharing = sum(not set(self._gpus).isdisjoint(other._gpus) for other in running)
        self._meter.neighbours = max(self._meter.neighbours, len(running) - 1)
        self._meter.gpu_neighbours = max(self._meter.gpu_neighbours, sharing - 1)

    def stop(self, stop_reason: StopReason, *, at_once: bool = False) -> None:
        """Sends the attempt SIGTERM, and SIGKILL after its `grace`. With `at_once` it gets only SIGKILL."""
        self._record_stop_reason(stop_reason)
        self._terminate_then_kill(0 if at_once else self._limits.grace)

    def stop_early(self, *, ask_trainer: bool) -> None:
        """Stops the attempt for an early-stopping rule, unless it has already ended by itself.

        With `ask_trainer`, a run that has a Lightning or transformers Trainer is asked to stop, and gets no signal.
        """
        if self._ranks.has_exited or any(member.finished for member in self._ranks.members):
            return  # the run has ended by itself, and may be writing its last files
        if not (ask_trainer and self._files.ask_trainer_to_stop()):
            self.stop("early_stop")

    def cut_waits_short(self) -> None:
        """Shortens the waits for GPU memory and metrics that will follow once the processes are gone."""
        self._has_short_waits = True

    @property
    def wake_at(self) -> float:
        """Returns the time at which `advance` must be called next."""
        if any(tree.keeper_lost or tree.outbox.backlog for tree in self._ranks.trees):
            return time.monotonic() + _ORPHAN_POLL
        samples = min(self._next_sample, self._next_cap_poll, self._hangs.wake_at)
        return min(self._deadline, self._kill_at, self._give_up_at, samples)

    def advance(self, now: float) -> PendingEnding | None:
        """Checks the processes and enforces the limits. Returns the ending once the processes are gone."""
        try:
            self._ranks.review()
        except OSError as error:  # review() starts a fresh process if a preloaded one fails, and that can fail too
            self._fail_node(f"a run could not be started: {describe_os_error(error)}")
        self._stop_if_output_is_lost()
        self._enforce_limits(now)
        if not self._ranks.is_empty() and now < self._give_up_at:
            self._metrics.advance(now)
            self._sample_if_due(now)
            return None
        for tree in self._ranks.trees:
            tree.drain()
        self._orphans.kill_escaped(self._meter.tree.processes.values())
        exited_at = self._exited_at or now
        ended = self._gather_evidence(exited_at - self._born)
        if self._log_error:
            ended = structs.replace(ended, full_disk=full_output_disk(self._order, self._log_error))
        if (status := judge(ended).status) == "failed" and ended.exit_code != 0:
            written = self._ranks.cause.finished.written if self._ranks.cause.finished else []
            ended = structs.replace(ended, full_disk=full_output_disk(self._order, self._log_error))
            self._metrics.disk_suspicion = None if ended.full_disk else suspect_disk(self._order, ended, written)
        self._ranks.close()
        self._files.close()
        delay = confirmation_delay(ended, in_batch_job=self._host.in_batch_job)
        confirm_at = exited_at + delay if delay else None
        path = self._order.files.ending
        ending = PendingEnding(ended, status, confirm_at, path, self._meter, self._metrics, self._emit)
        if self._has_short_waits:
            ending.cut_waits_short()
        return ending

    @property
    def _is_ending_ranks(self) -> bool:
        """Returns whether one rank has failed, so that the others are being stopped.

        The attempt is then judged by that first failure, and no later stop reason is recorded.
        """
        return len(self._ranks.members) > 1 and self._ranks.has_failed and not self._stop_reason

    def _record_stop_reason(self, stop_reason: StopReason) -> None:
        """Notes why isorun is stopping the attempt, unless it was already ending for another reason."""
        if not self._ranks.has_exited and not self._is_ending_ranks:
            self._stop_reason = self._stop_reason or stop_reason

    def _time_out(self, limit: StopReason) -> None:
        """Begins to stop an attempt that passed a time limit, by dumping its stack traces to the log.

        `_enforce_limits` sends SIGTERM once the dump is done.
        """
        if not (self._terminated or self._has_timed_out):
            self._has_timed_out = True
            self._record_stop_reason(limit)
            self._ranks.ignore_later_failures()
            self._hangs.dump_stacks()

    def _stop_if_output_is_lost(self) -> None:
        """Interrupts the attempt once a write to its log has failed, since printed metrics could now be missing."""
        errors = [tree.log_error for tree in self._ranks.trees if tree.log_error]
        if self._log_error or not errors:
            return
        self._log_error = errors[0]
        if find_disk_error(self._log_error):  # the disk is full, which the attempt's ending will report
            self._stop_reason = "stop"
            self._terminate_then_kill(self._limits.grace)
        else:
            self._fail_node(f"a run's log cannot be written: {self._log_error}")

    def _fail_node(self, error: str) -> None:
        """Stops the attempt, and tells the sweep that the node has a fault.

        The attempt counts as interrupted, even if it finishes now.
        """
        self._stop_reason = "stop"
        self._terminate_then_kill(self._limits.grace)
        self._emit(NodeFault(error))

    def _terminate_then_kill(self, seconds: float) -> None:
        """Sends SIGTERM, unless the attempt is already being stopped, and schedules SIGKILL after `seconds`.

        With 0 seconds there is no SIGTERM.
        """
        if seconds and not self._terminated:
            self._ranks.terminate()
        self._terminated = True
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _enforce_limits(self, now: float) -> None:
        """Stops the attempt if it has passed a time or memory limit, or lost a rank, keeper or GPU.

        Also sends SIGKILL when that is due.
        """
        ranks = self._ranks
        if any(tree.keeper_lost for tree in ranks.trees):
            self._stop_reason = self._stop_reason or "lost_keeper"
            self._terminate_then_kill(0)
        elif any(tree.signalled for tree in ranks.trees) and not self._terminated:
            self._stop_reason = self._stop_reason or "stop"
            self._terminate_then_kill(self._limits.grace)
        if self._is_ending_ranks and not self._terminated:
            self._first_failure = min(self._first_failure, now)
            if ranks.knows_cause or now > self._first_failure + _PEER_GRACE_SECONDS:
                self._terminate_then_kill(min(self._limits.grace, _PEER_GRACE_SECONDS))
        if now >= self._deadline:
            self._deadline = math.inf
            self._time_out("exit_timeout" if all(member.finished for member in ranks.members) else "timeout")
        if self._hangs.advance(now) and self._has_timed_out and not self._terminated:
            self._terminate_then_kill(self._limits.grace)
        if self._meter.over_cap and not ranks.has_exited:
            self.stop("host_memory", at_once=True)
        if self._meter.gpu_is_gone and not self._terminated:
            self._terminated = True
            self._kill_at = now + _LOST_GPU_SECONDS
        if ranks.has_exited and self._exited_at is None:
            self._exited_at = now
            self._deadline = math.inf
            # Wait for `exit_timeout` before killing what is left. The main process has exited, but children that the
            # script started, such as its own DDP ranks, may still be saving.
            if not self._terminated:
                self._kill_at = now + self._limits.exit_timeout
        if time.monotonic() >= self._kill_at:
            self._kill_at = math.inf
            ranks.kill()
            self._set_give_up_deadline(now)

    def _set_give_up_deadline(self, now: float) -> None:
        """Sets the time at which to stop waiting for the killed processes to exit.

        A process that is stuck in a GPU driver or a file system survives SIGKILL, and must not hold up the sweep.
        """
        self._give_up_at = min(self._give_up_at, now + max(self._limits.release_timeout, _MIN_DEATH_SECONDS))

    def _sample_if_due(self, now: float) -> None:
        """Measures the attempt's memory, checks for a hang, and sends `Progress`, if a sample is due.

        Between samples it checks only host memory, if that has a cap.
        """
        if now >= self._next_sample:
            # Measure often at first, so that a short run is measured too, and less often as the run gets longer.
            self._next_sample = now + min(max((now - self._born) / 40, _FASTEST_SAMPLE), _SLOWEST_SAMPLE)
            self._meter.sample(self._ranks.keepers)
            self._warnings.check_gpu_use(self._meter.tree.processes.keys())
            self._files.check_log()
            self._shared_memory.observe(self._meter.tree.processes.keys())
            if not self._terminated and (limit := self._hangs.observe(now, self._metrics.points)):
                self._time_out(limit)
            memory = self._meter.point(now - self._born)
            warnings = self._metrics.warnings() + self._warnings.so_far + self._hangs.warnings()
            if now > self._born + _PATIENCE_WITH_FLAGS or self._metrics.points:
                warnings += self._warnings.about_flags()
            seconds = max(0, now - self._began_at)
            self._emit(
                Progress(
                    self._order.run_id,
                    self._metrics.latest,
                    memory,
                    warnings,
                    self._metrics.points,
                    seconds,
                    self._metrics.trend,
                )
            )
            if not self._order.entry and self._metrics.points >= (self._order.hooks.probe_steps or math.inf):
                self._take_report(0, reports.Probed())  # a `command` cannot report the end of its probe itself
        elif now >= self._next_cap_poll:
            self._meter.sample_host()
        else:
            return
        if self._limits.host_memory:
            self._next_cap_poll = now + _CAP_POLL
            self._enforce_limits(now)

    def _take_report(self, rank: int, report: reports.FromWorker) -> None:
        """Handles a message from one rank's worker, such as that its code has begun or finished."""
        match report:
            case reports.Began() if rank == 0:
                self._deadline = time.monotonic() + (self._limits.timeout or math.inf)
                self._began_at = time.monotonic()
                self._hangs.begin()
            case reports.Finished() if all(member.finished for member in self._ranks.members):
                # If the code raised, `timeout` still applies while the process exits.
                timeout_at = self._deadline if report.exceptions else math.inf
                self._deadline = min(timeout_at, time.monotonic() + self._limits.exit_timeout)
            case reports.Stepped():
                self._steps_seen.append(report.kind)
            case reports.Probed():
                self._meter.sample_at_rest(self._ranks.keepers)
                self.stop("probed", at_once=True)
            case reports.WorkerWarning() if rank == 0:
                self._warnings.add(AttemptWarning(report.kind, report.text))
            case reports.MetricsNotSaved():
                self._fail_node(f"a run's metrics cannot be written: {report.error}")
            case reports.FlagsIgnored() if rank == 0:
                self._warnings.ignored_params = report.params
            case reports.HostPeak():
                self._meter.record_host_peak(report.size)
            case reports.TorchMemory() if rank == 0:
                self._meter.record_torch(report)
                self._gpu_use.torch_has_started = True
            case reports.GpusSeen() if rank == 0:
                self._warnings.check_pinning(report.uuids)

    def _gather_evidence(self, seconds: float) -> AttemptEnded:
        """Returns all that is known about how the attempt ended, from which its status is judged."""
        order = self._order
        ranks = self._ranks
        meter = self._meter
        cause = self._ranks.cause
        exit_code = cause.tree.exit.code if cause.tree.exit else None
        is_empty = ranks.is_empty()
        log_tail = self._files.log_tail()
        for tree in ranks.trees:
            meter.record_host_peak(tree.exit.peak_host if tree.exit else None)
        return AttemptEnded(
            run_id=order.run_id,
            seconds=seconds,
            exit_code=exit_code,
            limits=self._limits,
            must_return=bool(order.entry and order.entry.function),
            hardware=hardware_of(self._gpus),
            may_expand=may_expand(ChainMap(order.launch.env, os.environ)),
            stop_reason=self._stop_reason,
            trainer_has_stopped=self._files.has_trainer_stopped(),
            finish=cause.finished.how if cause.finished else None,
            exceptions=cause.finished.exceptions if cause.finished else [],
            tracebacks=cause.finished.tracebacks if cause.finished else [],
            workdir=order.workdir,
            stack_summary=self._hangs.stack_summary if self._has_timed_out else "",
            start_error=cause.tree.start_error,
            log_tail=log_tail if exit_code != 0 or "Traceback" in log_tail[-_RECENT_LOG:] else "",
            kernel_oom_kill=exit_code != 0 and meter.kernel_killed_something,
            suspect_gpus=self._suspect_gpus() if exit_code != 0 else [],
            probe_saw=self._steps_seen,
            gpu_fullness=meter.gpu_fullness,
            released=None if is_empty else False,
            usage=meter.usage(),
            warnings=[
                *self._warnings.so_far,
                *(self._warnings.about_flags() if exit_code == 0 else []),
                *(self._warnings.about_unused_gpus(seconds) if exit_code == 0 else []),
                *(self._hangs.warnings() if self._stop_reason == "stop" else []),
                *self._leftover_warnings(is_empty),
                *self._files.warnings(),
            ],
        )

    def _suspect_gpus(self) -> list[str]:
        """Returns the GPUs to blame for a hardware error: those with ECC errors, or else the failed rank's."""
        if with_errors := [tracker.gpu.uuid for tracker in self._trackers if tracker.has_ecc_errors()]:
            return with_errors
        return [self._gpus[self._ranks.rank_of_cause].uuid] if len(self._gpus) == self._order.ranks else []

    def _leftover_warnings(self, is_empty: bool) -> Iterator[AttemptWarning]:
        """Cleans up the attempt's shared memory, and yields warnings about what it left behind."""
        self._shared_memory.add(
            path for member in self._ranks.members if member.finished for path in member.finished.written
        )
        workers = {tree.worker for tree in self._ranks.trees if tree.worker}
        yield from self._shared_memory.clean_up(workers, has_neighbours=bool(self._meter.neighbours))
        if stragglers := Counter(name for tree in self._ranks.trees for name in tree.stragglers):
            names = ", ".join(name if count == 1 else f"{name} × {count}" for name, count in stragglers.items())
            yield AttemptWarning("stragglers", f"the run left processes behind, which were killed: {names}")
        if not is_empty:
            text = "a process of this run outlasted SIGKILL; it is probably stuck in a driver or a file system"
            yield AttemptWarning("not_released", text)
