"""Starts one of isorun's helper processes: `python boot.py MODULE ARGS...`.

Unlike `python -m`, this keeps the working folder off sys.path, where a user's `select.py` would shadow
the standard library, and it runs this very copy of isorun whether or not that is installed.
"""

import importlib.util
import os
import sys

_PACKAGE = os.path.dirname(os.path.realpath(__file__))


def import_isorun() -> None:
    """Imports isorun from this file's folder, without changing sys.path.

    The parent folder is often site-packages. Adding it to sys.path would expose packages built for isorun's Python to a
    run that uses a different Python.
    """
    if "isorun" not in sys.modules:
        spec = importlib.util.spec_from_file_location("isorun", os.path.join(_PACKAGE, "__init__.py"))
        assert spec and spec.loader
        sys.modules["isorun"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["isorun"])


if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if folder != _PACKAGE]
    import_isorun()
    __import__(sys.argv[1], fromlist=["main"]).main(*sys.argv[2:])
