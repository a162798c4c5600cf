"""One node of a cluster, from the request for it until its runs are known to be dead."""

import math
import signal
import time
from typing import Protocol

from isorun.backends.slurm import commands as slurm
from isorun.backends.slurm.budget import NodeProblem
from isorun.backends.slurm.srun import SrunConnection
from isorun.engine.clock import Deadline, plan_deadline
from isorun.engine.nodes import Node
from isorun.engine.site import News
from isorun.model.messages import (
    FromNode,
    Heartbeat,
    JobGranted,
    NodeFault,
    NodeGone,
    NodeReady,
    NodeSignalled,
    StopAttempt,
)
from isorun.model.plan import Sweep
from isorun.model.units import show_duration

_LAUNCH_SECONDS = 900.0  # Slurm may have to boot the node, and run its prolog
_LEAST_START_SECONDS = 60.0  # Python can be slow to load from a shared file system
_KILL_SECONDS = 30.0  # for a kill to take effect on a node that cannot confirm it
_SETTLE_SECONDS = 2.0  # keepers kill their runs when their node dies, and their janitors get a second


class Owner(Protocol):
    def welcome(self, node: Node) -> None: ...

    def part_with(self, remote: "Remote", problem: NodeProblem | None) -> None: ...


class Remote:
    """It is asked for, granted, ready, dismissed and over, in that order, though it may be dismissed at any point."""

    def __init__(self, link: SrunConnection, sweep: Sweep, grace: float, owner: Owner, step_on: str | None) -> None:
        self.link = link
        self.name = step_on
        self.node: Node | None = None
        self.is_dismissed = False
        self._sweep, self._grace, self._owner = sweep, grace, owner
        self._is_own_job = step_on is None
        self._granted: JobGranted | None = None
        self._heard = time.monotonic()
        self._deadline = Deadline()
        self._is_written_off = False
        self._dead_by = math.inf

    @property
    def job(self) -> str | None:
        return self._granted.job if self._granted else self.link.queued_as

    @property
    def title(self) -> str:
        if not self._is_own_job:
            return str(self.name)
        job = f"job {self.job}" if self.job else "a job"
        return f"{self.name} ({job})" if self.name else job

    @property
    def is_coming(self) -> bool:
        return self.node is None and not self.is_dismissed

    @property
    def is_over(self) -> bool:
        """Only then may its runs start elsewhere."""
        is_empty = self.node is None or not self.node.live
        return (self.link.has_exited and is_empty) or time.monotonic() >= self._dead_by

    @property
    def is_in_doubt(self) -> bool:
        return self._is_written_off and bool(self.node and self.node.live)

    def hear(self) -> News:
        news: News = []
        for event in self.link.inbox.receive():
            if not self._is_written_off:  # what it says after that comes too late
                self._heard = time.monotonic()
                self._heed(event)
                news += [(self.node, event)] if self.node else []
        return news

    def review(self, listened_at: float) -> None:
        """Silence counts only up to when we last listened, since it may be the sweep that was stalled."""
        now = time.monotonic()
        if self.link.is_queued and not self._granted:
            self._heard = now
        if self.link.inbox.garbled:
            self.write_off(
                NodeProblem("unfit", f"something on {self.title} prints into the midst of isorun's messages")
            )
        if self.link.has_exited:
            self.write_off(self._cause_of_exit())
        if listened_at > self._heard + self._patience:
            self.write_off(NodeProblem("lost", f"{self.title} has been silent for {show_duration(self._patience)}"))
        if self.link.task_has_ended:
            self.note_cleaned_up()
        if now >= self._deadline.wind_up:
            self.dismiss(NodeProblem("lost", f"{self.title} is near its time limit"))
        if now >= self._deadline.kill:
            self._deadline = Deadline()
            self._stop_runs(at_once=True)
        if self.is_dismissed and self.node and not self.node.live:
            self.link.hang_up()

    def note_cleaned_up(self) -> None:
        """Slurm vouches that the node's process is dead."""
        self._dead_by = min(self._dead_by, time.monotonic() + _SETTLE_SECONDS)

    def dismiss(self, problem: NodeProblem | None = None) -> None:
        """It gets no more runs, and those it has get their grace."""
        if self.is_dismissed:
            return
        self.is_dismissed = True
        if self.node:
            self.node.leaving = problem.text if problem else f"{self.title} was given back"
            self._stop_runs(at_once=False)
        else:
            self._cut_off()
        self._owner.part_with(self, problem)

    def write_off(self, problem: NodeProblem) -> None:
        self._cut_off()
        self.dismiss(problem)

    @property
    def _patience(self) -> float:
        if self.node:
            return self._sweep.node_timeout
        return max(self._sweep.node_timeout, _LEAST_START_SECONDS if self.name else _LAUNCH_SECONDS)

    def _cut_off(self) -> None:
        """Nothing more is believed of it. It gets no beat back either, so it will end its runs by itself."""
        if not self._is_written_off:
            self._is_written_off, timeout = True, self._sweep.node_timeout
            lifeline_breaks = self._heard + timeout if self.node else 0
            self._dead_by = min(self._dead_by, max(lifeline_breaks, time.monotonic()) + min(timeout, _KILL_SECONDS))
            self.link.withdraw()

    def _heed(self, event: FromNode) -> None:
        match event:
            case JobGranted():
                self.name, self._granted = event.node, event
            case NodeReady():
                self.node = Node(self.link, event, self._sweep, self.job)
                self._deadline = plan_deadline(event.seconds_left or math.inf, self._grace)
                self._owner.welcome(self.node)
            case Heartbeat():
                self.link.send(event)
            case NodeSignalled():
                slurm_reason = self.link.slurm_reason or f"got {signal.Signals(event.number).name}"
                self.dismiss(NodeProblem("lost", f"{self.title} {slurm_reason}"))
            case NodeFault():
                self.dismiss(NodeProblem("unfit", f"on {self.title}, {event.error}"))
            case NodeGone():
                slurm_reason = self.link.slurm_reason or "lost touch with the sweep, and ended its runs"
                self.dismiss(NodeProblem("lost", f"{self.title} {slurm_reason}"))

    def _stop_runs(self, *, at_once: bool) -> None:
        for key in self.node.live if self.node else ():
            self.link.send(StopAttempt(key, at_once))

    def _cause_of_exit(self) -> NodeProblem:
        words = self.link.exit_reason
        if self.link.slurm_reason:
            return NodeProblem("lost", f"{self.title} {self.link.slurm_reason}")
        if self.node:
            return NodeProblem("lost", f"isorun's process on {self.title} has died: {words}")
        if not self._granted and slurm.is_temporary(words):
            return NodeProblem("unanswered", f"Slurm does not answer: {words}")
        if self.name:
            return NodeProblem("unfit", f"isorun cannot start on {self.title}: {words}")
        if self.job:
            return NodeProblem("lost", f"{self.title} was dropped from the queue: {words}")
        return NodeProblem("refused", f"{self._sweep.places['slurm']}: Slurm refused a job: {words}")
