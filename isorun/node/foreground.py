"""Runs one attempt on the caller's own terminal, for `isorun debug`."""

import contextlib
import os
import signal
import subprocess
import time

import msgspec

from isorun import boot
from isorun.model.messages import StartAttempt
from isorun.node.files import AttemptFiles
from isorun.node.process.environment import attempt_variables, base_environment, rank_variables
from isorun.node.process.interpreter import Interpreter
from isorun.node.process.ports import PortAllocator
from isorun.worker import procs
from isorun.worker.signal_pipe import stop_signals_not_ignored

_POLL_SECONDS = 0.05


def run_in_foreground(order: StartAttempt, pinning: dict[str, str]) -> int:
    """Runs an attempt on this terminal.

    Returns its exit code as a shell gives it, once all of its processes are gone.
    """
    AttemptFiles(order).close()
    env = base_environment(order.launch) | pinning | attempt_variables(order)
    ranks = list[subprocess.Popen[bytes]]()

    def pass_on(number: int, _: object) -> None:
        # The terminal already sends Ctrl-C to the ranks, and a second SIGINT would disturb pdb.
        if number != signal.SIGINT:
            for rank in ranks:
                rank.send_signal(number)

    for number in stop_signals_not_ignored():
        signal.signal(number, pass_on)
    procs.adopt_orphans()
    port = PortAllocator().take() if order.ranks else None
    me = os.getpid()
    try:
        for rank in range(order.ranks or 1):
            ranks.append(
                subprocess.Popen(
                    _command_for(order),
                    cwd=order.launch.cwd,
                    env=env | (rank_variables(order, rank, port) if port else {}),
                    stdin=subprocess.DEVNULL if rank else None,
                    preexec_fn=lambda: procs.die_with(me),
                )
            )
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(_POLL_SECONDS)
    finally:
        _kill_children()
    code = next(filter(None, codes), 0)
    return code if code >= 0 else 128 - code


def _command_for(order: StartAttempt) -> list[str]:
    python = Interpreter.of(order.launch)
    if order.launch.command:
        return [*python.activation, *order.launch.command]
    call = msgspec.json.encode(msgspec.to_builtins(order.entry) | msgspec.to_builtins(order.hooks)).decode()
    return [*python.activation, python.path, boot.__file__, "isorun.worker.foreground", call]


def _kill_children() -> None:
    """Kills all descendants. The children of a killed process are adopted by this one, and are killed next."""
    while children := procs.children(os.getpid()):
        for pid in children:
            procs.send(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
