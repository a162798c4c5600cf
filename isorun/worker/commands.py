"""Gives each Python that a `command` starts what an entry has: seeding, the hooks for metrics, and a probe's count."""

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
    sys.meta_path.append(_EntryPoints())
    watch.start()
    if SETTINGS in os.environ and "ISORUN_METRICS" in os.environ:
        _follow(**json.loads(os.environ[SETTINGS]))


def with_startup_folder(python_path: str | None) -> str:
    """Returns a PYTHONPATH under which each Python calls `start`."""
    others = (folder for folder in python_path.split(os.pathsep) if folder != STARTUP_FOLDER) if python_path else ()
    return os.pathsep.join([STARTUP_FOLDER, *others])


def follow_children() -> None:
    """An entry's spawned ranks and workers import the project's code, and save files, as the entry itself does."""
    os.environ["PYTHONPATH"] = with_startup_folder(os.environ.get("PYTHONPATH"))


def _follow(seed: int | None, probe_steps: int | None) -> None:
    """Most commands are neither seeded nor probes, and are spared those imports."""
    if seed is not None and not _is_helper():
        from isorun.worker import entry

        entry.seed_generators(seed)
    if probe_steps:
        from isorun.worker import probe

        def end_probe() -> None:
            for _ in range(probe_steps if client.rank() == 0 else 0):  # the node counts a command's lines
                client.record({"probed": True})

        probe.end_after(probe_steps, lambda kind: None, end_probe)
    else:
        client.announce_ranks()
        trackers.follow_all()
        trainers.follow_transformers()


def _is_helper() -> bool:
    """A pool's worker, or a one-liner that picks a port. With one seed, they would all draw the same numbers."""
    from isorun.worker import procs

    is_the_command = os.getppid() == os.getsid(0)  # the keeper leads the session
    return (sys.argv[:1] == ["-c"] and not is_the_command) or "loky.backend" in procs.command_line(os.getpid())


class _EntryPoints:
    """Lightning finds isorun's callback through a package's entry points. Here isorun may not be installed."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        from importlib import metadata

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
