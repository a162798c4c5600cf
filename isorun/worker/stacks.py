"""Writes this process's Python stacks to its log when the node asks.

Reading a running thread's frames from a C signal handler can crash a healthy training. So the node first asks for a
handler in Python. Only if that gets no turn does it ask for the main thread alone, which then stands still in C code.
"""

import faulthandler
import signal

# Trainings do not use these two signals, so they can ask for stacks.
ALL_THREADS = signal.SIGURG
MAIN_THREAD = getattr(signal, "SIGRTMAX", signal.SIGWINCH)

_LOG = 2


def answer_requests() -> None:
    signal.signal(ALL_THREADS, lambda *_: faulthandler.dump_traceback(_LOG))
    faulthandler.register(MAIN_THREAD, _LOG, all_threads=False)
