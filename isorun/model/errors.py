"""Errors that a user can act on. Each carries the code that the command exits with."""

import errno


class SweepError(Exception):
    """isorun could not do what was asked. The message says why, and how to fix it."""

    exit_code = 3


class UsageError(SweepError):
    """The sweep file, the command line or the Python call is wrong, and nothing ran."""

    exit_code = 2


class FatalError(SweepError):
    """A problem with the machine stops the sweep, such as a full disk, a broken driver or no GPU left."""

    exit_code = 3


class AlreadyRunning(SweepError):
    """Another isorun process is already running this sweep."""

    exit_code = 4


class LockLost(AlreadyRunning):
    """A running sweep has lost its lock on the output folder."""


def describe_os_error(error: OSError) -> str:
    where = f": {error.filename}" if error.filename else ""
    fix = "; raise `ulimit -n`, or lower `parallel`" if error.errno == errno.EMFILE else ""
    return f"{error.strerror or error}{where}{fix}"
