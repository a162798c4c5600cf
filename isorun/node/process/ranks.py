"""The process trees of one attempt: usually one, or one for each rank."""

import itertools
import os
import signal
import time
from collections.abc import Callable

from msgspec import Struct

from isorun.model.messages import StartAttempt
from isorun.model.output import is_secondary_error
from isorun.node.files import AttemptFiles
from isorun.node.gpu.tracker import NodeGpus
from isorun.node.process import reports
from isorun.node.process.environment import attempt_variables, base_environment, rank_variables
from isorun.node.process.interpreter import Interpreter
from isorun.node.process.orphans import OrphanReaper
from isorun.node.process.ports import PortAllocator
from isorun.node.process.tree import ProcessTree, TreeContext, exec_keeper
from isorun.node.process.warm_pool import WarmPool

_LONGEST_WARM_UP = 300


class NodeResources(Struct, frozen=True):
    """The objects that all attempts on a node share, such as its GPUs, warm workers and ports."""

    gpus: NodeGpus
    orphans: OrphanReaper
    pool: WarmPool
    ports: PortAllocator
    trees: TreeContext
    shm_reported: set[str] = set()


class Rank(Struct):
    """One rank of an attempt, with its processes. An attempt without `ranks` has just one."""

    tree: ProcessTree
    # When the run was handed to a warm worker. None for a cold start, and once the run's code has begun.
    warming_since: float | None
    finished: reports.Finished | None = None

    @property
    def is_done(self) -> bool:
        """Returns whether this rank's code has finished, or its process has exited."""
        return bool(self.finished or self.tree.exit)


class RankGroup:
    """Starts and stops the ranks of one attempt, and works out whose failure came first."""

    def __init__(
        self,
        order: StartAttempt,
        node: NodeResources,
        files: AttemptFiles,
        on_report: Callable[[int, reports.FromWorker], None],
    ) -> None:
        self._order = order
        self._node = node
        self._files = files
        self._on_report = on_report
        self._port = node.ports.take() if order.ranks else None
        self._failures: list[Rank] = []
        self._stopping = False
        self._is_decided = False  # once set, a rank that fails no longer counts
        self.members: list[Rank] = []
        try:
            for rank in range(order.ranks or 1):
                self.members.append(self._start(rank, warm=True))
        except OSError:
            self.close()
            raise

    @property
    def trees(self) -> list[ProcessTree]:
        """Returns each rank's process tree."""
        return [member.tree for member in self.members]

    @property
    def keepers(self) -> list[int]:
        """Returns the pids of the ranks' keeper processes."""
        return [tree.keeper for tree in self.trees if tree.keeper]

    @property
    def has_exited(self) -> bool:
        return all(tree.exit or tree.keeper_lost for tree in self.trees)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    @property
    def cause(self) -> Rank:
        """Returns the rank that decides the attempt's status, or rank 0 if none has failed.

        A rank that was killed by a signal comes first, even if the others reported errors sooner, since theirs probably
        result from its death. Next comes a rank with an error of its own.
        """
        sudden = (member for member in self._failures if not member.finished and _exit_code(member) < 0)
        return next(itertools.chain(sudden, filter(_has_own_error, self._failures), self._failures, self.members))

    @property
    def rank_of_cause(self) -> int:
        """Returns the number of the rank that decides the attempt's status, or 0 if none has failed."""
        return next(rank for rank, member in enumerate(self.members) if member is self.cause)

    @property
    def knows_cause(self) -> bool:
        """Returns whether the rank that caused the failure is known.

        It is known once a rank has exited without a `Finished` message, or has raised an error of its own. Errors that
        are only side effects, such as a lost connection, are not enough, since the rank with the real error could still
        be in a `finally` block.
        """
        return any(_has_own_error(member) or not member.finished for member in self._failures)

    def review(self) -> None:
        """Notes which ranks have failed, and restarts cold any rank whose warm start failed.

        It also sends queued messages to the workers, and reads the last messages of those that have exited.
        """
        for rank, member in enumerate(self.members):
            member.tree.outbox.flush()
            if member.tree.exit:
                member.tree.drain()
            if member.warming_since is not None and not self._stopping and self._warm_start_failed(member):
                self.members[rank] = self._start(rank, warm=False)
                member.tree.close()
            elif (
                not self._is_decided
                and self._has_rank_failed(member)
                and not any(member is failed for failed in self._failures)
            ):
                self._failures.append(member)

    def is_empty(self) -> bool:
        """Returns whether all the attempt's processes are gone.

        If a keeper has died, this also kills the processes that it left behind.
        """
        orphans = self._node.orphans
        return all(orphans.kill_those_of(tree.keeper) if tree.keeper_lost else tree.empty for tree in self.trees)

    def ignore_later_failures(self) -> None:
        self._is_decided = True

    def terminate(self) -> None:
        """Asks each rank's keeper to send it SIGTERM."""
        self._stopping = True
        for tree in self.trees:
            tree.terminate()

    def kill(self) -> None:
        """Asks each rank's keeper to kill it, and all that it started."""
        self._stopping = self._is_decided = True
        for tree in self.trees:
            tree.kill()

    def close(self) -> None:
        for tree in self.trees:
            tree.close()
        self._node.ports.give_back(self._port)

    def _start(self, rank: int, *, warm: bool) -> Rank:
        """Starts one rank and returns it. With `warm`, it uses a warm worker if one is available."""
        order = self._order
        node = self._node
        launch = self._order.launch
        own = attempt_variables(order) | {"PWD": launch.cwd}
        if order.ranks and self._port:
            own |= rank_variables(order, rank, self._port) | ({"ISORUN_METRICS": os.devnull} if rank else {})
        tree = node.pool.take(launch, order.preload_spec) if warm and order.preload_spec else None
        if tree:
            tree.give_log(self._files.log)
            member = Rank(tree, time.monotonic())
        else:
            env = base_environment(launch) | node.gpus.pin(launch.gpus) | own
            start_keeper = exec_keeper(launch.command, Interpreter.of(launch), launch.cwd, env, self._files.log)
            member = Rank(ProcessTree(start_keeper, node.trees, self._files.log), None)
        node.orphans.mark_as_ours(member.tree.keeper)
        member.tree.on_keeper = node.orphans.mark_as_ours
        member.tree.on_report = lambda report: self._take_report(rank, member, report)
        if order.entry:
            run_settings = {"cwd": launch.cwd, "env": own} if tree else None
            watch = order.preload_spec and {"modules": order.preload_spec.modules}
            member.tree.outbox.send(
                {"entry": order.entry, "hooks": order.hooks, "run_settings": run_settings, "watch": watch}
            )
        return member

    def _take_report(self, rank: int, member: Rank, report: reports.FromWorker) -> None:
        """Updates a rank's state from a message that its worker sent, and passes the message on."""
        if isinstance(report, reports.Began):
            if member.warming_since is not None and self._order.preload_spec:
                self._node.pool.count_start(self._order.preload_spec, has_worked=True)
            member.warming_since = None
        elif isinstance(report, reports.LoadedTooEarly):
            member.warming_since = time.monotonic()
        elif isinstance(report, reports.Finished):
            member.finished = report
            if self._has_rank_failed(member) and not (self._stopping or self._is_decided):
                self._failures.append(member)
        if self._order.preload_spec:
            self._node.pool.learn(self._order.preload_spec, report)
        self._on_report(rank, report)

    def _warm_start_failed(self, member: Rank) -> bool:
        """Returns whether a rank's warm worker died or hung before the run's code began.

        It also counts such a failure in the `WarmPool`.
        """
        tree = member.tree
        if not (tree.exit or tree.keeper_lost or time.monotonic() > (member.warming_since or 0) + _LONGEST_WARM_UP):
            return False
        tree.drain()  # read its last reports: if the run had begun after all, it must not be started again
        if member.warming_since is not None and self._order.preload_spec:
            self._node.pool.count_start(self._order.preload_spec, has_worked=False)
        return member.warming_since is not None

    def _has_rank_failed(self, member: Rank) -> bool:
        """Returns whether a rank has raised, been ended by SIGTERM, or exited abnormally.

        An exit is abnormal if the worker sent no `Finished` message, and either its exit code is not 0 or its entry is
        a function. Dying of isorun's own SIGTERM without that message does not count.
        """
        if member.finished:
            return bool(member.finished.exceptions) or member.finished.how == "terminated"
        if member.tree.exit is None or (self._stopping and _exit_code(member) == -signal.SIGTERM):
            return False
        return bool(_exit_code(member) or (self._order.entry and self._order.entry.function))


def _has_own_error(member: Rank) -> bool:
    """Returns whether a rank raised an error that is not just a side effect of another rank's failure."""
    return not all(map(is_secondary_error, member.finished.exceptions if member.finished else []))


def _exit_code(member: Rank) -> int:
    return member.tree.exit.code if member.tree.exit else 0
