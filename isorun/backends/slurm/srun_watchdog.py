"""Runs srun as a child, and ends it when the sweep sends SIGTERM or dies.

A killed srun would leave its job in the queue, so it gets SIGTERM. That is repeated, since srun misses a signal that
arrives while it submits the job.
"""

import os
import signal
import sys
import time

from isorun.worker import procs

_REPEAT_SECONDS = 2
_PATIENCE_SECONDS = 300
_AWAITED = {signal.SIGTERM, signal.SIGCHLD}


def main(sweep: str, *command: str) -> None:
    """Runs the srun `command`, and ends it when the sweep dies or sends SIGTERM. `sweep` is its pid."""
    for number in _AWAITED:
        signal.signal(number, signal.SIG_DFL)
    procs.die_with(int(sweep), by=signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_SETMASK, _AWAITED)
    srun = os.posix_spawnp(command[0], command, os.environ, setsigmask=())
    os.closerange(0, 2)
    give_up_at = None
    while not (ended := os.waitpid(srun, os.WNOHANG))[0]:
        if give_up_at is None:
            # Ignore a SIGTERM from Slurm, which is ending the sweep's own job and signals srun too. A second signal
            # would make srun kill the runs at once, without their `grace` time.
            heard = signal.sigwaitinfo(_AWAITED)
            if heard.si_signo == signal.SIGTERM and (heard.si_pid == int(sweep) or os.getppid() != int(sweep)):
                give_up_at = time.monotonic() + _PATIENCE_SECONDS
        else:
            os.kill(srun, signal.SIGTERM if time.monotonic() < give_up_at else signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, _REPEAT_SECONDS)
    if os.WIFSIGNALED(ended[1]) and give_up_at is None:
        print("isorun: its srun was killed", file=sys.stderr)
