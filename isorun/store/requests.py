"""How `isorun stop` and `isorun clean` reach a running sweep: through files, which also works from another host."""

import contextlib
import os
import time
import uuid
from pathlib import Path
from typing import Literal

import msgspec

from isorun.model.errors import FatalError
from isorun.store import lock

FOLDER = "requests"
_PATIENCE_SECONDS = 120  # NFS may take a minute to show a new file


class Request(msgspec.Struct, frozen=True):
    to: lock.LockHolder  # so that a later sweep does not obey it
    what: Literal["interrupt", "drain", "cancel", "delete"]
    run: str | None = None  # to cancel
    paths: dict[str, list[str]] = {}  # to delete, by run id


def send(output: Path, request: Request) -> bool:
    """Waits until the sweep has acknowledged it. False if the sweep ended first."""
    path = output / FOLDER / f"{uuid.uuid4().hex}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".partial").write_bytes(msgspec.json.encode(request))
        path.with_suffix(".partial").rename(path)
    except OSError as error:
        raise FatalError(f"{path.parent} cannot be written: {error.strerror}") from None
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while path.exists():
        if lock.live_holder(output) != request.to:
            taken = not path.exists()
            path.unlink(missing_ok=True)
            return taken
        if time.monotonic() > deadline:
            raise FatalError(f"pid {request.to.pid} on {request.to.host} has not answered; is it suspended?")
        time.sleep(0.05)
    return True


def pending(output: Path, me: lock.LockHolder) -> dict[Path, Request]:
    requests = {}
    with contextlib.suppress(OSError):
        for path in (output / FOLDER / name for name in os.listdir(output / FOLDER) if name.endswith(".json")):
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                if (request := msgspec.json.decode(path.read_bytes(), type=Request)).to == me:
                    requests[path] = request
    return requests


def acknowledge(path: Path) -> None:
    """Only once the journal has what follows from the request, so that a kill cannot undo it."""
    with contextlib.suppress(OSError):
        path.unlink()
