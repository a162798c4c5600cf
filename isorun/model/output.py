"""Helpers for the text that a run prints: removing colour codes, and recognizing follow-on errors."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SECONDARY_ERROR = re.compile(
    r"ChildFailedError|ProcessExitedException|CalledProcessError|BrokenProcessPool|TerminatedWorkerError"
    r"|exited unexpectedly|NCCL [Ee]rror|Connection (closed|reset) by peer|ConnectionResetError|BrokenPipeError"
    r"|EOFError|^SystemExit|SignalException|root cause above|(exited|terminated|failed) with (exit )?(code|status)"
)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def is_secondary_error(exception: str) -> bool:
    """Returns whether an exception only says that another process or thread died.

    Such an exception is not the root cause.
    """
    return bool(_SECONDARY_ERROR.search(exception.partition("\n")[0]))
