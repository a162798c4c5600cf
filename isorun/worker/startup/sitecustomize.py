"""Installs isorun's hooks in each new Python process of a run. Python imports this file as it starts.

isorun puts this folder first on PYTHONPATH for a `command`, for an entry with its own `python:`, and for an entry's
child processes. Those can be any version of Python, so this file uses no modern syntax.
"""

import os
import sys


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        if sys.version_info[:2] >= (3, 9):
            _start_isorun(os.path.join(here, "..", "..", "boot.py"))
    finally:
        _run_the_users_own()


def _start_isorun(boot_file):
    # type: (str) -> None
    boot = {"__name__": "isorun.boot", "__file__": boot_file}  # type: dict[str, Any]
    with open(boot_file, "rb") as source:
        exec(compile(source.read(), boot_file, "exec"), boot)
    boot["import_isorun"]()
    __import__("isorun.worker.commands", fromlist=["start"]).start()


def _run_the_users_own():
    # type: () -> None
    """Imports the user's own `sitecustomize`, which this file hides."""
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

_start()
