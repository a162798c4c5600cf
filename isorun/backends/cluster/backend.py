"""Remote nodes, which can be lost and replaced while the sweep goes on."""

import abc
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from isorun.backends.backend import Backend
from isorun.backends.cluster.budget import NodeBudget, NodeProblem
from isorun.backends.cluster.connection import RemoteConnection
from isorun.backends.cluster.remote import RemoteNode
from isorun.model.errors import FatalError
from isorun.model.machines import REPLACEMENTS
from isorun.model.messages import RAY, SSH, NodeReady, ToNode
from isorun.model.notices import Level, Message, WaitReason
from isorun.model.plan import Experiment, Sweep
from isorun.model.units import show_count
from isorun.scheduler.events import Event, NodeJoined, NodeLost
from isorun.scheduler.sweep_state import SweepState

_CHECK_SECONDS = 0.2
_EXIT_SECONDS = 2.0
_SHOWN_PROBLEMS = 3


class ClusterBackend(Backend):
    """The base of the Slurm, Ray and ssh backends. It tracks each remote node, and handles its loss."""

    log = "nodes.log"  # the file in the output folder that gets what nodes print

    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment]) -> None:
        super().__init__()
        self.sweep = sweep
        self.grace = max((experiment.grace for experiment in experiments), default=0)
        self._remotes: dict[int, RemoteNode] = {}
        self._ids = itertools.count()
        self._budget = NodeBudget(sweep.slurm.replacements if sweep.slurm else REPLACEMENTS)
        self._problems: list[str] = []
        self._said: set[str] = set()
        self._is_closing = False
        self._polled_at = self._next_check = 0.0

    @abc.abstractmethod
    def _request_or_release_nodes(self, state: SweepState) -> None:
        """Starts more nodes, or releases spare ones, to suit the runs that are left."""

    @abc.abstractmethod
    def _max_nodes_to_hold(self) -> int:
        """Returns the most nodes that the sweep can have at once, counting those only requested."""

    def poll(self, seconds: float) -> list[Event]:
        self._polled_at = time.monotonic()
        return super().poll(min(seconds, _CHECK_SECONDS))

    def send(self, node: int, order: ToNode) -> None:
        if node in self._remotes:
            self._remotes[node].link.send(order)

    def adjust_to_work(self, state: SweepState) -> None:
        """Checks each node's health, and then asks for more nodes or gives some back, as the waiting work needs."""
        self._is_closing = state.shutdown.has_begun
        if self._polled_at < self._next_check:
            return
        self._next_check = self._polled_at + _CHECK_SECONDS
        for remote in list(self._remotes.values()):
            remote.check(self._polled_at, has_runs=remote.has_joined and bool(state.nodes.by_id[remote.id].runs))
            if remote.is_over:
                self._remove(remote)
        self._budget.record_work(state.in_progress, state.runs.done.total() + state.ooms_that_killed_nodes)
        self._request_or_release_nodes(state)
        if state.runs.queue and not self._is_closing and not self._remotes and not self._can_ask_again:
            raise self._no_node_left_error()

    def wait_reasons(self) -> list[WaitReason]:
        titles = (remote.title for remote in self._remotes.values() if remote.may_have_live_runs)
        return [WaitReason(f"doubt {title}", f"until the runs on {title} are sure to be dead") for title in titles]

    def close(self) -> None:
        self._is_closing = True
        for remote in self._remotes.values():
            remote.dismiss()
            remote.link.hang_up()
        self._await_exits()
        for link in self._connections():
            link.release()
        self._await_exits()
        for link in self._connections():
            link.close()

    def survey(self) -> Iterator[NodeReady | str]:
        """Starts a node on each machine, for `isorun doctor`.

        Yields a `NodeReady`, with the GPUs and cores, for each that works, and then an error text for each that does
        not.
        """
        self._launch_on_every_machine()
        while any(remote.is_coming for remote in self._remotes.values()) or self._events:
            yield from (event.ready for event in self.poll(_CHECK_SECONDS) if isinstance(event, NodeJoined))
            for remote in self._remotes.values():
                remote.check(self._polled_at, has_runs=False)
        yield from self._problems

    def _launch_on_every_machine(self) -> None:
        """Starts a node on each machine that does not have one yet."""
        raise NotImplementedError

    def emit(self, event: Event) -> None:
        """Queues an event for the scheduler, which the next `poll` returns."""
        self._events.append(event)

    def on_ready(self, remote: RemoteNode, ready: NodeReady) -> None:
        """Tells the scheduler and the user that a node has joined and can take runs."""
        self._budget.record_join()
        self.emit(NodeJoined(remote.id, ready, remote.job))
        count = sum(gpu.is_among(self.sweep.devices) for gpu in ready.gpus)
        gpus = f"{show_count(count, 'GPU')} and " if count else ""
        cores = show_count(ready.cores, "core")
        job = "" if remote.job in (SSH, RAY) else f" (job {remote.job})"
        self.emit(Message(f"{'joined':<11} {ready.node}{job}, with {gpus}{cores}"))
        if ready.driver_fault:
            self._say_once(f"the NVIDIA driver on {ready.node} does not work ({ready.driver_fault})", "alert")
        if ready.cores < count and job:
            self._say_once("that is less than a core for each GPU; ask for more, as with --cpus-per-gpu=8")
        for warning in ready.warnings:
            self._say_once(f"{ready.node}: {warning}", once_for=warning)

    def on_node_signalled(self, number: int) -> None:
        """Reacts to a signal that a node received. By default it does nothing, since the node handles that itself."""

    def diagnose_failed_start(self, remote: RemoteNode, error_text: str) -> NodeProblem:
        """Returns the problem to record for a node whose connection ended before it joined the sweep.

        By default its machine counts as unfit, and is not used again.
        """
        return NodeProblem("unfit", f"isorun cannot start on {remote.title}: {error_text}")

    def on_dismissed(self, remote: RemoteNode, problem: NodeProblem | None) -> None:
        """Records why a node takes no more runs, and tells the user if that was a problem."""
        if not problem or self._is_closing:
            return
        self._problems.append(problem.text)
        was_last = not self._nodes_in_use
        self._budget.record_problem(problem, remote.name, time.monotonic(), was_last=was_last)
        if problem.kind in ("lost", "unsuited"):
            self.emit(Message(f"{'leaving':<11} {problem.text}", "warning"))
        # Warn only if the sweep can go on. With no node left and none to request, its final error shows this text
        # instead.
        elif self._can_ask_again or not was_last:
            sequel = "That node is left out" if problem.kind == "unfit" else "isorun will ask again"
            self._say_once(f"{problem.text}. {sequel}", "alert")

    @property
    def _nodes_in_use(self) -> list[RemoteNode]:
        """Returns the nodes that are in use or have been asked for, without those that are leaving."""
        return [remote for remote in self._remotes.values() if not remote.is_dismissed]

    @property
    def _can_ask_again(self) -> bool:
        """Returns whether the sweep can still request a node, now or after a pause."""
        return not self._budget.is_exhausted and self._max_nodes_to_hold() > 0

    def _connections(self) -> Iterable[RemoteConnection]:
        return (remote.link for remote in self._remotes.values())

    def _launch_node(self, connect: Callable[[], RemoteConnection], name: str | None = None) -> RemoteNode:
        """Calls `connect` to start a node's process, listens to its output, and returns the new node.

        `name` is the machine's name, or None if the cluster chooses the machine.
        """
        try:
            link = connect()
        except OSError as error:
            raise FatalError(f"the process for a node cannot be started: {error.strerror}") from None
        remote = RemoteNode(next(self._ids), link, self, name)
        self._remotes[remote.id] = remote
        self._budget.record_held(len(self._remotes))
        self.wake_on(link.errors.fd, functools.partial(self._read_errors, remote))
        self.wake_on(link.inbox.fd, functools.partial(self._read_messages, remote))
        return remote

    def _remove(self, remote: RemoteNode) -> None:
        """Closes the connection to a node whose runs are surely dead, and tells the scheduler that it is gone."""
        del self._remotes[remote.id]
        for stream in (remote.link.inbox, remote.link.errors):
            if not stream.closed:
                self._selector.unregister(stream.fd)
        remote.link.close()
        if remote.has_joined:
            self.emit(NodeLost(remote.id))

    def _read_messages(self, remote: RemoteNode) -> None:
        """Handles a node's new messages, and moves any other text on its stdout to the nodes' log file."""
        remote.read()
        if noise := remote.link.inbox.noise:
            self._say_once(f"ignoring what a login script or the like prints on the nodes; see {self.log}")
            self._write_node_log(remote, list(noise))
            noise.clear()
        if remote.link.inbox.closed:
            self._selector.unregister(remote.link.inbox.fd)

    def _read_errors(self, remote: RemoteNode) -> None:
        self._write_node_log(remote, remote.link.read_errors())
        if remote.link.errors.closed:
            self._selector.unregister(remote.link.errors.fd)

    def _no_node_left_error(self) -> FatalError:
        """Returns the error with which the sweep ends when it can get no node, with the latest reasons."""
        lines = list(dict.fromkeys(self._problems))[-_SHOWN_PROBLEMS:]
        budget = self._budget
        if budget.unfit:
            lines.append(f"left out as unfit: {', '.join(sorted(budget.unfit))}")
        if budget.is_over_budget:
            lines.append(f"gave up after losing {show_count(budget.losses, 'node')} with no run ending in between")
        if budget.is_over_budget and not budget.unfit and self.sweep.slurm:
            lines.append("if runs outlast their jobs, raise `time` or `replacements` under `slurm`")
        lines.append("no node is left to run on; the same command continues once that is mended")
        return FatalError("\n".join(lines))

    def _await_exits(self) -> None:
        """Waits a moment for the nodes' processes to exit."""
        give_up_at = time.monotonic() + _EXIT_SECONDS
        while not all(link.has_exited for link in self._connections()) and time.monotonic() < give_up_at:
            self.poll(0.05)

    def _say_once(self, text: str, level: Level = "warning", once_for: str = "") -> None:
        """Shows a message unless it, or one with the same `once_for` key, has been shown before."""
        if (once_for or text) not in self._said:
            self._said.add(once_for or text)
            self.emit(Message(text, level))

    def _write_node_log(self, remote: RemoteNode, lines: list[str]) -> None:
        if lines:
            stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {remote.title}"
            with contextlib.suppress(OSError), (self.sweep.output / self.log).open("a", encoding="utf-8") as log:
                log.writelines(f"{stamp}: {line}\n" for line in lines)
