"""`--detach`: moves the sweep to the background, so that it outlives the terminal.

The command returns only once the sweep has started without error.
"""

import os
import signal
import sys
from pathlib import Path
from typing import TextIO

from isorun.worker.signal_pipe import stop_signals_not_ignored

LOG = "sweep.log"


class Detached:
    """Moves the sweep to the background by forking.

    The constructor returns only in the child. The child runs the sweep. The parent, which the shell started, exits when
    the child calls `let_go` or ends.
    """

    def __init__(self) -> None:
        ready, self._ready_sender = os.pipe()
        sys.stdout.flush()
        if sweep := os.fork():
            os.close(self._ready_sender)
            sys.exit(_wait_until_detached(sweep, ready))
        os.close(ready)
        os.setsid()
        # Child processes must not inherit the caller's stdout and stderr, or a reader such as `$(isorun sweep -d)`
        # would wait until they had all ended.
        sys.stdout, sys.stderr = _private_copy(sys.stdout), _private_copy(sys.stderr)
        with open(os.devnull, "r+b") as nothing:
            for standard in (0, 1, 2):
                os.dup2(nothing.fileno(), standard)

    def let_go(self, output: Path) -> None:
        """Redirects the output from the terminal to sweep.log, and lets the parent process exit.

        Call it once the sweep has started, so that start-up errors still show on the terminal.
        """
        try:
            with open(output / LOG, "ab") as log:
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
                    os.dup2(log.fileno(), stream.fileno(), inheritable=False)
                os.dup2(log.fileno(), 2)
        finally:
            os.write(self._ready_sender, b".")
            os.close(self._ready_sender)


def leave_terminal(output: Path) -> None:
    """Detaches a new process from its terminal, and sends all its output to the sweep's log."""
    os.setsid()
    output.mkdir(parents=True, exist_ok=True)
    with open(os.devnull, "rb") as nothing, open(output / LOG, "ab") as log:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _private_copy(stream: TextIO) -> TextIO:
    """Returns a duplicate of a stream, which keeps its destination when the original is redirected."""
    return open(os.dup(stream.fileno()), "w", buffering=1, encoding=stream.encoding, errors=stream.errors)


def _wait_until_detached(sweep: int, ready: int) -> int:
    """Waits in the parent until the child has detached or ended, and returns the code to exit with.

    `sweep` is the child's pid, and `ready` is the pipe that the child writes to when it detaches. Stop signals are
    passed on to the child meanwhile.
    """
    for number in stop_signals_not_ignored():
        signal.signal(number, lambda number, _: os.kill(sweep, number))
    if os.read(ready, 1):
        return 0
    code = os.waitstatus_to_exitcode(os.waitpid(sweep, 0)[1])
    return code if code >= 0 else 128 - code
