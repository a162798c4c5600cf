"""`--detach`: the sweep goes on in a session of its own, once it is sure to run."""

import os
import signal
import sys
from pathlib import Path

from isorun.worker.signal_pipe import stop_signals_not_ignored

LOG = "sweep.log"


class Detached:
    """Made only in the sweep's new process. The one that the shell started waits for `let_go`, and exits."""

    def __init__(self) -> None:
        ready, self._ready_sender = os.pipe()
        sys.stdout.flush()
        if sweep := os.fork():
            os.close(self._ready_sender)
            sys.exit(_wait_for(sweep, ready))
        os.close(ready)
        os.setsid()

    def let_go(self, output: Path) -> None:
        """Until now it has printed to the terminal, so that any error in starting shows there."""
        try:
            with open(os.devnull, "rb") as nothing, open(output / LOG, "ab") as log:
                for file, stream in ((nothing, 0), (log, 1), (log, 2)):
                    os.dup2(file.fileno(), stream)
        finally:
            os.write(self._ready_sender, b".")
            os.close(self._ready_sender)


def _wait_for(sweep: int, ready: int) -> int:
    for number in stop_signals_not_ignored():
        signal.signal(number, lambda number, _: os.kill(sweep, number))
    if os.read(ready, 1):
        return 0
    code = os.waitstatus_to_exitcode(os.waitpid(sweep, 0)[1])
    return code if code >= 0 else 128 - code
