"""The sweep's end of a node that it reaches through ssh or Ray."""

import os
import sys
import uuid
from pathlib import Path

from isorun import boot
from isorun.backends.cluster.connection import RemoteConnection
from isorun.backends.transfer import project_files
from isorun.backends.transfer.setup import Setup
from isorun.model.errors import UsageError
from isorun.model.plan import Sweep
from isorun.node.process.environment import SWEEP_MARK
from isorun.store.code import project

_LONGEST_PATH = 1000


class TransferConnection(RemoteConnection):
    """The sweep's connection to an ssh or Ray node, which goes through a `sweep_side` process."""

    def __init__(self, setup: Setup) -> None:
        command = [sys.executable, boot.__file__, "isorun.backends.transfer.sweep_side"]
        super().__init__(command, os.environ | {SWEEP_MARK: setup.output})
        self.outbox.send(setup)

    @property
    def was_killed(self) -> bool:
        return "isorun: it ended with signal 9" in self.last_lines

    def release(self) -> None:
        """Closes the stream of orders, but does not kill the transfer process.

        That process might still be fetching a checkpoint, and exits by itself.
        """
        self.hang_up()


def setup_for(sweep: Sweep, job: str) -> Setup:
    """Returns the transfer settings that all of a sweep's nodes share. `job` is `SSH` or `RAY`."""
    roots = list(map(str, project.roots_of(sweep)))
    ship = [os.path.normpath(sweep.workdir / path) for path in sweep.ship]
    for path in ship:
        if not os.path.exists(path) or not any(Path(path).is_relative_to(root) for root in roots):
            raise UsageError(f"{sweep.places['ship']}: `ship`: the project has no {path}; name a path inside it")
    texts = project_files.named_texts(sweep)
    paths = project_files.outside_paths(texts, [*roots, str(sweep.output)])
    paths = [path for path in paths if path != sys.executable]
    return Setup(
        name=None,
        job=job,
        command=[],
        socket=None,
        request="",
        start=uuid.uuid4().hex,
        file=str(sweep.file) if sweep.file and sweep.file.suffix != ".py" else None,
        output=str(sweep.output),
        workdir=str(sweep.workdir),
        roots=roots,
        ship=ship,
        needed_paths=[path for path in paths if os.path.exists(path)],
        doubtful_paths=[path for path in paths if not os.path.exists(path)],
        texts=[text for text in texts if len(text) < _LONGEST_PATH],
        timeout=sweep.node_timeout,
        keeps_folders=bool(sweep.stages),
    )
