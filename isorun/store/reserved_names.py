"""Refuses an output folder in which isorun would overwrite, move or delete something of the user's."""

import os
from pathlib import Path

from isorun.config.problems import listing
from isorun.model.errors import UsageError
from isorun.model.plan import Sweep
from isorun.store import journal, lock

# The files that isorun overwrites, each with the bytes that it starts with if isorun wrote it. Logs are left out, since
# they are only appended to.
_FILES = {"lock": b'{"host":', "status.json": b'{"holder":', "status.partial": b'{"holder":'}
_OTHERS = ("aside", "code", "displaced", "functions", "requests", "notify.log")


def check(sweep: Sweep) -> None:
    """Raises UsageError if the output folder has a user's file under a name that isorun needs.

    Call it before anything is written there.
    """
    output = sweep.output
    taken = [name for name, start in _FILES.items() if _holds_something_else(output / name, start)]
    if not any(os.path.lexists(output / name) for name in (journal.NAME, lock.NAME)):
        taken += (name for name in _OTHERS if os.path.lexists(output / name))
    if taken:
        place = f"{sweep.places['output']}: " if "output" in sweep.places else ""
        fix = f"choose a folder of its own, such as {output / 'sweep'}"
        raise UsageError(
            f"{place}{output} already has {listing(taken)}, and isorun needs that name in its `output`; {fix}"
        )


def _holds_something_else(path: Path, start: bytes) -> bool:
    """Returns whether the path holds a folder, or a file that does not begin as isorun's own would."""
    try:
        with path.open("rb") as file:
            # After a crash, isorun's own file can be empty or filled with zeros.
            return not start.startswith(file.read(len(start)).rstrip(b"\0"))
    except IsADirectoryError:
        return True
    except OSError:  # taking the lock will report a folder that cannot be used
        return False
