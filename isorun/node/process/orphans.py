"""Kills a run's processes when its keeper has itself been killed."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable

import psutil

from isorun.node.process.environment import SWEEP_MARK
from isorun.worker import procs

_MANY = 200


class OrphanReaper:
    """Kills the processes that are left when a keeper dies.

    Linux makes the node their parent. So any child of the node that was not registered with `mark_as_ours` is such an
    orphan.
    """

    def __init__(self) -> None:
        self.can_adopt = procs.adopt_orphans()
        self._started: set[int] = set()

    def mark_as_ours(self, pid: int) -> None:
        """Records that isorun itself started this process, so that it is not killed as an orphan."""
        if pid:
            self._started.add(pid)

    def reap(self) -> None:
        """Collects the node's child processes that have exited, so that none stays a zombie."""
        self._started -= {pid for pid, _, _ in procs.reap()}
        # Drop dead pids: a fork server's keepers are its own children, so `procs.reap` here never returns them.
        if len(self._started) > _MANY:
            self._started = set(filter(_is_running, self._started))

    def kill_those_of(self, keeper: int) -> bool:
        """Kills every orphan that the node has adopted. Returns True once they and `keeper` are all gone.

        Linux gives a dying keeper's children to the node before the keeper becomes a zombie. So the keeper is checked
        first, and no orphan can be missed.
        """
        keeper_is_gone = not keeper or not _is_running(keeper)
        self.reap()
        adopted = set(procs.children(os.getpid())) - self._started
        for pid in adopted:
            procs.send(pid, signal.SIGKILL)
        return not adopted and keeper_is_gone

    def await_all(self, seconds: float) -> None:
        """Kills orphans, and waits up to `seconds` for all of the node's child processes to exit.

        This keeps an unused warm worker from outliving the node.
        """
        deadline = time.monotonic() + seconds
        while not (self.kill_those_of(0) and not procs.children(os.getpid())) and time.monotonic() < deadline:
            time.sleep(0.002)

    def kill_escaped(self, once_ours: Iterable[psutil.Process]) -> None:
        """Kills those of an attempt's processes that left its process tree when their parent exited.

        It does nothing where the node can adopt orphans, as on Linux.
        """
        if not self.can_adopt:
            _kill(once_ours)


def kill_marked(output: str, wait: float = 0) -> int:
    """Kills the processes whose ISORUN_SWEEP_DIR is `output`, and returns how many it killed.

    They first get `wait` seconds to exit. This process and its parents are spared. The caller must hold the output
    folder's lock, so that none of them can belong to another sweep that is running.
    """
    me = psutil.Process()
    kill_at = time.monotonic() + wait
    spared = {me, *me.parents()}
    killed = set[psutil.Process]()
    while (
        marked := {process for process in psutil.process_iter() if _sweep_dir_of(process) == output} - spared - killed
    ):
        if time.monotonic() < kill_at:
            time.sleep(0.05)
        else:
            _kill(marked)
            killed |= marked
    return len(killed)


def _is_running(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process is a zombie once its main thread has ended, but keeps its children until all its threads have.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _sweep_dir_of(process: psutil.Process) -> str | None:
    """Returns the output folder of the sweep that started a process, if it is this user's and one did."""
    try:
        return process.environ().get(SWEEP_MARK) if process.uids().real == os.getuid() else None
    except (psutil.Error, OSError):
        return None


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil first checks that the pid has not passed to another process
