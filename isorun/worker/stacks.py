"""Writes this process's Python stacks to its log when the node sends a signal.

The node first sends ALL_THREADS, whose Python handler safely dumps every thread. That handler cannot run while the main
thread is stuck in C code, and only then does the node send MAIN_THREAD. Its C handler dumps just that thread, since
reading a running thread's frames from C can crash a healthy training.
"""

import faulthandler
import signal

# Trainings do not use these two signals, so the node uses them to ask for stacks.
ALL_THREADS = signal.SIGURG
MAIN_THREAD = getattr(signal, "SIGRTMAX", signal.SIGWINCH)

_LOG = 2


def answer_requests() -> None:
    """Installs the signal handlers by which the node has this process write its stacks to the log."""
    signal.signal(ALL_THREADS, lambda *_: faulthandler.dump_traceback(_LOG))
    faulthandler.register(MAIN_THREAD, _LOG, all_threads=False)
