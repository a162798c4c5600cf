"""Delays SIGTERM while a checkpoint is being saved, so that the file is not left half written.

The run is still killed once its `grace` period has passed.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from typing import Any

_MARK = "_isorun_holds_sigterm"
_MORE_THAN_A_SIGACTION = 512  # bytes, enough for C's `struct sigaction` on any platform


def protect(owner: type, *methods: str) -> None:
    """Wraps these saving methods so that SIGTERM waits until they return."""
    for name in methods:
        if (original := getattr(owner, name, None)) and not hasattr(original, _MARK):
            setattr(owner, name, _holding_sigterm(original))


def _holding_sigterm(original: Any) -> Any:
    """Returns a saving function, wrapped so that SIGTERM waits until the save is complete."""

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        with _sigterm_held():
            return original(*args, **kwargs)

    setattr(save, _MARK, True)
    return save


@contextlib.contextmanager
def _sigterm_held() -> Iterator[None]:
    """Delays SIGTERM until the end of the `with` block."""
    import ctypes

    handler = signal.getsignal(signal.SIGTERM)
    held = list[int]()
    # Do not delay the signal off the main thread, which cannot set handlers, or if the handler is None: C code set it
    # before Python started, so Python could not restore it.
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    # Also save the real handler with `sigaction`, to restore it afterwards. `signal.getsignal` misses a handler that C
    # code has set after Python started.
    libc = ctypes.CDLL(None)
    action = ctypes.create_string_buffer(_MORE_THAN_A_SIGACTION)
    libc.sigaction(signal.SIGTERM, None, action)
    signal.signal(signal.SIGTERM, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        libc.sigaction(signal.SIGTERM, action, None)
        if held:
            signal.raise_signal(signal.SIGTERM)
