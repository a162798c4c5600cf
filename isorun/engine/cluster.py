"""A site of Slurm nodes, which can be lost and replaced while the sweep goes on."""

import abc
import contextlib
import functools
import shutil
import time
from collections.abc import Sequence

from isorun.backends.slurm.budget import NodeBudget, NodeProblem
from isorun.backends.slurm.srun import SrunConnection
from isorun.engine.dispatcher import Dispatcher
from isorun.engine.nodes import Node
from isorun.engine.remote import Remote
from isorun.engine.site import News, Site
from isorun.engine.watcher import Reporter
from isorun.model.errors import FatalError
from isorun.model.messages import NodeGone
from isorun.model.plan import REPLACEMENTS, Experiment, Sweep
from isorun.model.units import show_count
from isorun.policy.placement import WaitReason

LOG = "slurm.log"

_REVIEW_SECONDS = 0.2
_LEAVE_SECONDS = 2.0
_SHOWN_TROUBLES = 3


class Cluster(Site):
    def __init__(self, sweep: Sweep, experiments: Sequence[Experiment], reporter: Reporter) -> None:
        super().__init__(sweep, reporter)
        if not shutil.which("srun"):
            place = f"{sweep.places['slurm']}: `slurm`" if sweep.slurm else "this Slurm job has other nodes, which"
            fix = "Start the sweep where Slurm's commands are, or pass --local to run it on this machine"
            raise FatalError(f"{place} needs srun, and PATH has none. {fix}")
        self._grace = max(experiment.grace for experiment in experiments)
        self._remotes: list[Remote] = []
        self._supply = NodeBudget(sweep.slurm.replacements if sweep.slurm else REPLACEMENTS)
        self._problems: list[str] = []
        self._said: set[str] = set()
        self._is_closing = self._is_reviewed = False
        self._next_review = 0.0

    @abc.abstractmethod
    def _resize(self, work: Dispatcher) -> None: ...

    @abc.abstractmethod
    def _most_nodes(self) -> int: ...

    def listen(self, seconds: float) -> News:
        listened_at = time.monotonic()
        news = super().listen(min(seconds, _REVIEW_SECONDS))
        if listened_at >= self._next_review:
            self._next_review, self._is_reviewed = listened_at + _REVIEW_SECONDS, True
            news += self._review(listened_at)
        return news

    def flush(self) -> bool:
        for outbox in (backed_up := [remote.link.outbox for remote in self._remotes if remote.link.outbox.backlog]):
            outbox.flush()
        return not backed_up

    def tend(self, work: Dispatcher, *, closing: bool) -> None:
        self._is_closing = closing
        if not self._is_reviewed:
            return
        self._is_reviewed = False
        self._supply.record_work(len(work.live), work.ended.total())
        if not closing:
            self._resize(work)
        if work.lanes and not closing and not self._remotes and not self._can_ask_again:
            raise self._no_node_left()

    def waits(self) -> list[WaitReason]:
        doubtful = (remote.title for remote in self._remotes if remote.is_in_doubt)
        return [WaitReason(f"doubt {title}", f"until the runs on {title} are sure to be dead") for title in doubtful]

    def close(self) -> None:
        self._is_closing = True
        for remote in self._remotes:
            remote.dismiss()
            remote.link.hang_up()
        self._await_exits()
        for remote in self._remotes:
            remote.link.withdraw()
        self._await_exits()
        for remote in self._remotes:
            remote.link.close()

    def welcome(self, node: Node) -> None:
        self.fleet.nodes.append(node)
        cards = f"{show_count(len(node.gpus), 'GPU')} and " if node.gpus else ""
        cores = show_count(node.ready.cores, "core")
        self._reporter.say(f"{'joined':<11} {node.name} (job {node.job}), with {cards}{cores}")
        if node.ready.driver_fault:
            text = f"the NVIDIA driver on {node.name} does not work ({node.ready.driver_fault})"
            self._say_once(text, text, alert=True)
        if node.ready.cores < len(node.gpus):
            self._say_once("cores", "that is less than a core for each GPU; ask for more, as with --cpus-per-gpu=8")
        for warning in node.ready.warnings:
            self._say_once(warning, f"{node.name}: {warning}")

    def part_with(self, remote: Remote, problem: NodeProblem | None) -> None:
        if remote.node:
            self.fleet.nodes.remove(remote.node)
        if not problem or self._is_closing:
            return
        self._problems.append(problem.text)
        was_last = all(other.is_dismissed for other in self._remotes)
        self._supply.record_problem(problem, remote.name, time.monotonic(), was_last=was_last)
        if problem.kind in ("lost", "unsuited"):
            self._reporter.say(f"{'leaving':<11} {problem.text}", "warning")
        elif self._can_ask_again or not was_last:  # or else it is the sweep's last word
            sequel = "That node is left out" if problem.kind == "unfit" else "isorun will ask again"
            self._say_once(problem.text, f"{problem.text}. {sequel}", alert=True)

    @property
    def _can_ask_again(self) -> bool:
        return not self._supply.is_exhausted and self._most_nodes() > 0

    def _launch(self, options: list[str], step_on: str | None = None) -> None:
        try:
            link = SrunConnection(self._sweep, options, own_job=step_on is None)
        except OSError as error:
            raise FatalError(f"srun cannot be started: {error.strerror}") from None
        self._remotes.append(remote := Remote(link, self._sweep, self._grace, self, step_on))
        self._supply.record_held(len(self._remotes))
        self.wake_on(link.errors.fd, functools.partial(self._hear_remarks, remote))
        self.wake_on(link.inbox.fd, functools.partial(self._on_report, remote))

    def _on_report(self, remote: Remote) -> News:
        news, noise = remote.hear(), remote.link.inbox.noise
        if noise:
            self._say_once("noise", f"ignoring what a login script or the like prints on the nodes; see {LOG}")
            self._log(remote, list(noise))
            noise.clear()
        if remote.link.inbox.closed:
            self._selector.unregister(remote.link.inbox.fd)
        return news

    def _hear_remarks(self, remote: Remote) -> News:
        self._log(remote, remote.link.read_errors())
        if remote.link.errors.closed:
            self._selector.unregister(remote.link.errors.fd)
        return []

    def _review(self, listened_at: float) -> News:
        for remote in self._remotes:
            remote.review(listened_at)
        over = [remote for remote in self._remotes if remote.is_dismissed and remote.is_over]
        for remote in over:
            self._remotes.remove(remote)
            for stream in (remote.link.inbox, remote.link.errors):
                if not stream.closed:
                    self._selector.unregister(stream.fd)
            remote.link.close()
        return [(remote.node, NodeGone()) for remote in over if remote.node]

    def _no_node_left(self) -> FatalError:
        lines, supply = list(dict.fromkeys(self._problems))[-_SHOWN_TROUBLES:], self._supply
        if supply.unfit:
            lines.append(f"left out as unfit: {', '.join(sorted(supply.unfit))}")
        if supply.is_over_budget:
            lines.append(f"gave up after losing {show_count(supply.losses, 'node')} with no run ending in between")
        if supply.is_over_budget and not supply.unfit:
            lines.append("if runs outlast their jobs, raise `time` or `replacements` under `slurm`")
        return FatalError(
            "\n".join([*lines, "no node is left to run on; the same command continues once that is mended"])
        )

    def _await_exits(self) -> None:
        give_up_at = time.monotonic() + _LEAVE_SECONDS
        while not all(one.link.has_exited for one in self._remotes) and time.monotonic() < give_up_at:
            super().listen(0.05)

    def _say_once(self, kind: str, text: str, *, alert: bool = False) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._reporter.say(text, "alert" if alert else "warning")

    def _log(self, remote: Remote, lines: list[str]) -> None:
        if lines:
            stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {remote.title}"
            with contextlib.suppress(OSError), (self._sweep.output / LOG).open("a", encoding="utf-8") as log:
                log.writelines(f"{stamp}: {line}\n" for line in lines)
