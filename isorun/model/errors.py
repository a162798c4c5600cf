"""Errors that a user can act on. Each carries the code that the command exits with."""

import errno


class SweepError(Exception):
    """isorun could not do what was asked. The message says why, and how to fix it."""

    exit_code = 3


class UsageError(SweepError):
    """The file or the call is wrong, and nothing ran."""

    exit_code = 2


class FatalError(SweepError):
    """The machine is in the way: a full disk, a broken driver, no GPU left."""

    exit_code = 3


class AlreadyRunning(SweepError):
    """Another isorun has this sweep."""

    exit_code = 4


class LockLost(AlreadyRunning):
    """The output folder was taken away from a sweep that was running."""


def describe_os_error(error: OSError) -> str:
    where = f": {error.filename}" if error.filename else ""
    fix = "; raise `ulimit -n`, or lower `parallel`" if error.errno == errno.EMFILE else ""
    return f"{error.strerror or error}{where}{fix}"
