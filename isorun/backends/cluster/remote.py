"""One node of a cluster, from the request for it until its runs are known to be dead."""

import math
import signal
import time
from typing import Protocol

from isorun.backends.cluster.budget import NodeProblem
from isorun.backends.cluster.connection import RemoteConnection
from isorun.model.messages import RAY, FromNode, Heartbeat, JobGranted, NodeFault, NodeGone, NodeReady, NodeSignalled
from isorun.model.plan import Sweep
from isorun.model.units import show_duration
from isorun.policy.endings.deadline import Deadline, plan_deadline
from isorun.scheduler.events import Event, NodeLeaving, NodeReported

_LAUNCH_SECONDS = 900.0  # Slurm may have to boot the node, and run its prolog
_MIN_START_SECONDS = 60.0  # Python can be slow to load from a shared file system
_KILL_SECONDS = 30.0  # time for a kill to take effect on a node that cannot confirm it
_SETTLE_SECONDS = 2.0  # time for a run's parent process, its keeper, to kill the run after the node has died


class RemoteOwner(Protocol):
    """What a `RemoteNode` needs from the backend that it belongs to."""

    sweep: Sweep
    grace: float

    def emit(self, event: Event) -> None:
        """Queues an event for the scheduler."""

    def on_ready(self, remote: "RemoteNode", ready: NodeReady) -> None:
        """Tells the scheduler and the user that a node has joined and can take runs."""

    def on_node_signalled(self, number: int) -> None:
        """Reacts to a signal that a node's process has received."""

    def diagnose_failed_start(self, remote: "RemoteNode", error_text: str) -> NodeProblem:
        """Returns the problem to record for a node whose connection ended before it joined the sweep."""

    def on_dismissed(self, remote: "RemoteNode", problem: NodeProblem | None) -> None:
        """Records that a node takes no more runs. `problem` is None if it was simply no longer needed."""


class RemoteNode:
    """One node of a cluster.

    It is requested, then granted (it has a machine), joined (it is ready for runs), dismissed (it gets no more runs)
    and over (its runs are surely dead). It can be dismissed at any step.
    """

    def __init__(self, id: int, link: RemoteConnection, owner: RemoteOwner, name: str | None) -> None:
        """`name` is None where the cluster chooses the machine."""
        self.id = id
        self.link = link
        self.name = name
        self.has_joined = self.is_dismissed = self.has_runs = False
        self._owner = owner
        self._timeout = owner.sweep.node_timeout
        self._is_own_job = name is None
        self._granted: JobGranted | None = None
        self._last_heard = time.monotonic()
        self._deadline = Deadline()
        self._is_fenced = False
        self._dead_by = math.inf

    @property
    def job(self) -> str | None:
        """Returns the id of the node's Slurm job, or the constant `SSH` or `RAY`, or None if not yet known."""
        return self._granted.job if self._granted else self.link.queued_as

    @property
    def title(self) -> str:
        """Returns the node's name for messages, with the Slurm job if one was submitted for this node."""
        if not self._is_own_job or self.job == RAY:
            return str(self.name)
        job = f"job {self.job}" if self.job else "a job"
        return f"{self.name} ({job})" if self.name else job

    @property
    def is_granted(self) -> bool:
        """Returns whether the cluster has given this request a machine."""
        return bool(self._granted)

    @property
    def is_coming(self) -> bool:
        """Returns whether the node has been asked for, and is not ready for runs yet."""
        return not self.has_joined and not self.is_dismissed

    @property
    def is_over(self) -> bool:
        """Returns whether the node has left and its runs are surely dead. Only then may they start elsewhere."""
        return self.is_dismissed and ((self.link.has_exited and not self.has_runs) or time.monotonic() >= self._dead_by)

    @property
    def may_have_live_runs(self) -> bool:
        """Returns whether the sweep has cut the node off while it has runs, which might still be running."""
        return self._is_fenced and self.has_runs

    def read(self) -> None:
        """Handles the messages that the node has sent, unless the sweep has given up on it."""
        for message in self.link.inbox.receive():
            if not self._is_fenced:
                self._last_heard = time.monotonic()
                self._handle_message(message)

    def check(self, polled_at: float, *, has_runs: bool) -> None:
        """Dismisses the node if it has exited, gone silent, sent garbled messages or neared its time limit.

        Silence is measured up to `polled_at`, when messages were last read, so that a stall in the sweep is not blamed
        on the node.
        """
        now = time.monotonic()
        self.has_runs = has_runs
        if self.link.is_queued and not self._granted:
            self._last_heard = now
        if self.link.inbox.garbled:
            self._treat_as_lost(
                NodeProblem("unfit", f"something on {self.title} prints into the midst of isorun's messages")
            )
        if self.link.has_exited:
            self._treat_as_lost(self._cause_of_exit())
        if polled_at > self._last_heard + self._silence_timeout:
            self._treat_as_lost(
                NodeProblem("lost", f"{self.title} has been silent for {show_duration(self._silence_timeout)}")
            )
        if self.link.task_has_ended:
            self.confirm_dead()
        if now >= self._deadline.stop:
            near_limit = f"{self.title} is near its time limit"
            self.dismiss(NodeProblem("lost", near_limit))
            if now >= self._deadline.kill:
                self._deadline = Deadline()
                self._owner.emit(NodeLeaving(self.id, near_limit, at_once=True))
        if self.is_dismissed and self.has_joined and not has_runs:
            self.link.hang_up()

    def confirm_dead(self) -> None:
        """Notes that the cluster has reported the node's process as dead."""
        self._dead_by = min(self._dead_by, time.monotonic() + _SETTLE_SECONDS)

    def dismiss(self, problem: NodeProblem | None = None) -> None:
        """Stops giving runs to the node, and has its current runs stopped, allowing each its `grace` time."""
        if self.is_dismissed:
            return
        self.is_dismissed = True
        if self.has_joined:
            reason = problem.text if problem else f"{self.title} was given back"
            self._owner.emit(NodeLeaving(self.id, reason, was_killed=self.link.was_killed))
        else:
            self._cut_off()
        self._owner.on_dismissed(self, problem)

    def _treat_as_lost(self, problem: NodeProblem) -> None:
        """Treats the node as lost: it gets no more runs, and its messages are ignored from now on."""
        self._cut_off()
        self.dismiss(problem)

    @property
    def _silence_timeout(self) -> float:
        """Returns how many seconds the node may be silent before it counts as lost."""
        if self.has_joined:
            return self._timeout
        return max(self._timeout, _MIN_START_SECONDS if self.name else _LAUNCH_SECONDS)

    def _cut_off(self) -> None:
        """Cuts the node off, and sets `_dead_by`, the time by which its runs are surely dead.

        The node's messages are ignored from now on. Its heartbeats thus go unanswered, so it kills its own runs after
        `node_timeout`.
        """
        if not self._is_fenced:
            self._is_fenced, watchdog_expires = True, self._last_heard + self._timeout if self.has_joined else 0
            killed_by = max(watchdog_expires, time.monotonic()) + min(self._timeout, _KILL_SECONDS)
            self._dead_by = min(self._dead_by, killed_by)
            self.link.withdraw()

    def _handle_message(self, message: FromNode) -> None:
        match message:
            case JobGranted():
                self.name = message.node
                self._granted = message
            case NodeReady():
                self.has_joined = True
                self._deadline = plan_deadline(time.monotonic(), message.seconds_left or math.inf, self._owner.grace)
                self._owner.on_ready(self, message)
            case Heartbeat():
                self.link.send(message)
            case NodeSignalled():
                reason = self.link.end_reason or f"got {signal.Signals(message.number).name}"
                self.dismiss(NodeProblem("lost", f"{self.title} {reason}"))
                self._owner.on_node_signalled(message.number)
            case NodeFault():
                self.dismiss(NodeProblem("unfit", f"on {self.title}, {message.error}"))
            case NodeGone():
                reason = self.link.end_reason or "lost touch with the sweep, and ended its runs"
                self.dismiss(NodeProblem("lost", f"{self.title} {reason}"))
                self._dead_by = time.monotonic()
            case _:
                self._owner.emit(NodeReported(self.id, message))

    def _cause_of_exit(self) -> NodeProblem:
        words = self.link.exit_reason
        if self.link.end_reason:
            return NodeProblem("lost", f"{self.title} {self.link.end_reason}")
        if self.has_joined:
            return NodeProblem("lost", f"isorun's process on {self.title} has died: {words}")
        return self._owner.diagnose_failed_start(self, words)
