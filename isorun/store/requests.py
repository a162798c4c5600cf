"""How other commands reach a running sweep: through files, which also works from another host."""

import contextlib
import os
import signal
import socket
import time
import uuid
from pathlib import Path
from typing import Literal

import msgspec

from isorun.model.call import Call
from isorun.model.errors import FatalError
from isorun.store import lock

FOLDER = "requests"
WAKE_UP = signal.SIGURG  # makes a sweep on this host check for requests at once. Other programs ignore it
_PATIENCE_SECONDS = 120  # NFS may take a minute to show a new file


class Request(msgspec.Struct, frozen=True):
    """What another command, such as `isorun stop`, asks of a running sweep."""

    # The process that the request is meant for, so that a later sweep in the same folder does not obey it.
    to: lock.LockHolder
    what: Literal["interrupt", "drain", "cancel", "delete", "join"]
    call: Call = Call()  # the `isorun run` call to cancel or to add
    paths: dict[str, list[str]] = {}  # the paths to delete, by run id


class Answer(msgspec.Struct, frozen=True):
    """A running sweep's answer to a `Request`."""

    # "later" answers a "join" request: the running sweep cannot take the new runs, so they wait until it has ended.
    outcome: Literal["done", "refused", "failed", "later"] = "done"
    text: str = ""


def send(output: Path, request: Request) -> Answer | None:
    """Sends a request to the running sweep and returns its answer, or None if the sweep ends first."""
    path = output / FOLDER / f"{uuid.uuid4().hex}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.touch(mode=0o600 if request.call.env else 0o666)
        partial.write_bytes(msgspec.json.encode(request))
        partial.rename(path)
    except OSError as error:
        raise FatalError(f"{path.parent} cannot be written: {error.strerror}") from None
    if request.to.host == socket.gethostname():
        with contextlib.suppress(OSError):
            os.kill(request.to.pid, WAKE_UP)
    try:
        return _await_answer(path, output, request.to)
    finally:
        if request.call.env:
            path.unlink(missing_ok=True)
        path.with_suffix(".answer").unlink(missing_ok=True)


def _await_answer(path: Path, output: Path, holder: lock.LockHolder) -> Answer | None:
    """Waits until the sweep has removed the request's file, and returns the sweep's answer.

    Returns None if the sweep ends without answering, and raises FatalError after `_PATIENCE_SECONDS`.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while path.exists():
        if lock.live_holder(output) != holder and path.exists():
            path.unlink(missing_ok=True)
            return None
        if time.monotonic() > deadline:
            raise FatalError(f"pid {holder.pid} on {holder.host} has not answered; is it suspended?")
        time.sleep(0.02)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.with_suffix(".answer").read_bytes(), type=Answer)
    return Answer()


def pending(output: Path, me: lock.LockHolder) -> dict[Path, Request]:
    """Returns the unanswered requests that are addressed to the process `me`, keyed by file path."""
    requests = {}
    with contextlib.suppress(OSError):
        for path in (output / FOLDER / name for name in os.listdir(output / FOLDER) if name.endswith(".json")):
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                if (request := msgspec.json.decode(path.read_bytes(), type=Request)).to == me:
                    requests[path] = request
    return requests


def acknowledge(path: Path, answer: Answer | None = None) -> None:
    """Answers a request and removes its file.

    Call it only after the request's effects are in the journal. Otherwise a kill could lose what the sender was told is
    done.
    """
    with contextlib.suppress(OSError):
        if answer:
            path.with_suffix(".answer").write_bytes(msgspec.json.encode(answer))
    with contextlib.suppress(OSError):
        path.unlink()
