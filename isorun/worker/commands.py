"""Installs isorun's hooks in each Python process that a `command` or an entry starts.

The hooks seed it, capture its metrics, log the files that it opens, and count a probe's steps.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from isorun.worker import client, trackers, trainers
from isorun.worker.files import watch

SETTINGS = "ISORUN_COMMAND"
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.realpath(__file__)), "startup")


def start() -> None:
    """Installs isorun's hooks in a Python that a run's `command` has started."""
    sys.meta_path.append(_EntryPoints())
    watch.start()
    if SETTINGS in os.environ and "ISORUN_METRICS" in os.environ:
        _follow(**json.loads(os.environ[SETTINGS]))


def with_startup_folder(python_path: str | None) -> str:
    """Returns `python_path` with `STARTUP_FOLDER` first, so that each new Python loads isorun's hooks.

    That folder's sitecustomize.py calls `start`.
    """
    others = (folder for folder in python_path.split(os.pathsep) if folder != STARTUP_FOLDER) if python_path else ()
    return os.pathsep.join([STARTUP_FOLDER, *others])


def follow_children(seed: int | None) -> None:
    """Makes the Python processes that an entry starts, such as spawned ranks, load isorun's hooks too."""
    from isorun.worker import seeding

    seeding.mark_as_program()
    os.environ[SETTINGS] = json.dumps({"seed": seed, "probe_steps": None})
    os.environ["PYTHONPATH"] = with_startup_folder(os.environ.get("PYTHONPATH"))


def _follow(seed: int | None, probe_steps: int | None) -> None:
    """Installs the hooks that seed this Python, and either capture its metrics or count a probe's steps.

    The modules for seeding and probing are imported only if needed.
    """
    if seed is not None:
        from isorun.worker import seeding

        seeding.seed_if_program(seed)
    if probe_steps:
        from isorun.worker import probe

        def end_probe() -> None:
            # A `command` cannot send the node a message. The node ends its probe once the metrics file has
            # `probe_steps` lines, so write that many.
            for _ in range(probe_steps if client.rank() == 0 else 0):
                client.record({"probed": True})

        probe.end_after(probe_steps, lambda kind: None, end_probe)
    else:
        client.announce_ranks()
        trackers.follow_all()
        trainers.follow_transformers()


class _EntryPoints:
    """Shows Lightning a stand-in `isorun` package, if isorun is not installed in this Python.

    Lightning finds isorun's callback through the entry points of installed packages. Other callers do not see the
    stand-in, so `pip freeze` and trackers such as W&B do not list it.
    """

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        import traceback
        from importlib import metadata

        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if not any(name.endswith("_external_callbacks") for name in callers):
            return

        class Isorun(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                return {"METADATA": "Name: isorun\nVersion: 0\n", "entry_points.txt": trainers.ENTRY_POINTS}.get(
                    filename
                )

            def locate_file(self, path: Any) -> Any:
                return path

        installed = metadata.MetadataPathFinder().find_distributions(metadata.DistributionFinder.Context(name="isorun"))
        if getattr(context, "name", None) in (None, "isorun") and not any(True for _ in installed):
            yield Isorun()
