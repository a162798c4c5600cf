"""On the node: saves the files that a run writes into the project's copy, and restores them later.

They are copied into the run's folder, which is fetched to the sweep's machine and sent to other nodes. They are
restored before a retry of the run, or a run of a later stage that follows from it.
"""

import contextlib
import os
import shutil
import time
from pathlib import Path

import msgspec

from isorun.backends.transfer import files
from isorun.backends.transfer.files import FileInfo, Listing
from isorun.model.file_use import FileSettings
from isorun.model.params import hash_of_values
from isorun.model.units import GIB
from isorun.worker.files import contents, kinds, ledger
from isorun.worker.files.ledger import Ledger

OWN = "workdir"
# The subfolder for files whose writer is unknown, as when a non-Python program wrote them while several runs were
# going.
UNSURE = "workdir-of-any-run"
MAX_DATA = GIB  # the most bytes saved for one attempt, not counting checkpoints and tensor files

_OVERWRITTEN = ".overwritten"  # lists the run's files that another run replaced before they could be kept
_UP = "__parent__"  # replaces `..` in the path of a kept file


class Kept(msgspec.Struct):
    """Whether any files that an attempt wrote in the project were saved, and which ones could not be."""

    has_any: bool = False
    has_unsure: bool = False
    overwritten: list[str] = []
    too_large: list[str] = []


def keep(folder: str, watch: FileSettings, was_alone: bool) -> Kept:
    """Copies the files that the attempt wrote in the node's copy of the project into its run folder.

    Returns whether any were saved, and which could not be. `folder` holds all of the sweep's copies on this machine,
    and `was_alone` means that no other attempt ran here at the same time. Call this after the attempt's processes have
    ended, and before the next attempt starts.
    """
    kept = Kept()
    room = MAX_DATA
    own = Path(watch.run_dir, OWN)
    # Delete the files that an earlier attempt saved here. Without isorun's marker file, the folder `workdir` was made
    # by the run itself, and stays.
    if (own / _OVERWRITTEN).exists():
        files.remove(str(own))
    for path, info in sorted(_new_files(folder).items(), key=lambda pair: pair[1].size):
        name = os.path.relpath(path, watch.workdir)
        writers = [line["run"] for line in Ledger.of(watch.ledgers, path).lines() if "at" in line]
        if writers and writers[-1] != watch.run:
            kept.overwritten += [name] if watch.run in writers else []
            continue
        if not writers and not _claim(folder, path, info):
            continue
        if not (kinds.looks_like_checkpoint(name) or name.endswith(kinds.TENSOR_SUFFIXES)):
            if info.size > room:
                kept.too_large.append(name)
                continue
            room -= info.size
        is_sure = bool(writers) or was_alone
        target = Path(
            watch.run_dir, OWN if is_sure else UNSURE, *(_UP if part == ".." else part for part in Path(name).parts)
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(path, target)
        kept.has_any, kept.has_unsure = True, kept.has_unsure or not is_sure
    if kept.has_any or kept.overwritten:
        own.mkdir(parents=True, exist_ok=True)
        (own / _OVERWRITTEN).write_bytes(b"\0".join(map(os.fsencode, kept.overwritten)))
    return kept


def put_back(watch: FileSettings, run_dir: str, attempt: str) -> None:
    """Restores the files that an earlier attempt wrote in the project, and records that attempt as their writer."""
    own = Path(run_dir, OWN)
    if not (own / _OVERWRITTEN).exists():
        return
    run = attempt.partition("@")[0]
    for name in filter(None, os.fsdecode((own / _OVERWRITTEN).read_bytes()).split("\0")):
        path = os.path.normpath(os.path.join(watch.workdir, name))
        # The attempt's version of this file was overwritten before it could be saved. If the file here is only the
        # project's original, delete it, so that it is not read in place of that version.
        if not Ledger.of(watch.ledgers, path).lines():
            files.remove(path)
    for name, info in files.list_folder(str(own)).items():
        path = os.path.normpath(os.path.join(watch.workdir, name.replace(f"{_UP}/", "../")))
        if info.kind != "file" or name == _OVERWRITTEN:
            continue
        book = Ledger.of(watch.ledgers, path)
        before = ledger.last_write(book.lines(only_latest=True))
        if before and before["run"] == run and files.is_same(info, files.info_of(path)):
            continue
        os.makedirs(watch.ledgers, exist_ok=True)
        write = {"by": attempt, "at": time.time(), "path": path, "run": run, "experiment": ""}
        write |= {"replaced": contents.digest(path) if before else None, "digest": contents.digest(str(own / name))}
        flags = ("follows_at_once", "is_in_place", "is_saved_again", "replaced_original")
        book.append(write | dict.fromkeys(flags, False) | {"is_weights": kinds.looks_like_checkpoint(name)})
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copy2(own / name, partial := f"{path}.{os.getpid()}.partial")
        os.replace(partial, path)
        book.append({"by": attempt, "left": ledger.state_of(path)})


def record_path(folder: str, copy: str) -> str:
    """Returns the path of the node's file that lists what was last sent to the folder `copy`.

    `folder` holds all of the sweep's copies on that machine.
    """
    return f"{folder}/sent/{hash_of_values(copy)}"


def _new_files(folder: str) -> Listing:
    """Returns the files in the project's copy that the sweep did not send, by absolute path."""
    sent: Listing = {}
    for record in Path(folder, "sent").iterdir():
        with contextlib.suppress(OSError, msgspec.DecodeError):  # the list is being replaced just now
            copy, rows = msgspec.msgpack.decode(record.read_bytes())
            sent |= {f"{copy}/{name}": info for name, info in files.decoded(rows).items()}
    found = ((f"{folder}/project/{name}", info) for name, info in files.list_folder(f"{folder}/project").items())
    return {
        path: info
        for path, info in found
        if info.kind == "file" and not files.is_same(info, sent.get(path))
        if "/__pycache__/" not in path and not path.endswith(".partial")
    }


def _claim(folder: str, path: str, info: FileInfo) -> bool:
    """Marks this version of a file as saved, so that only one run saves it.

    Returns False if it was already marked.
    """
    os.makedirs(f"{folder}/claimed", exist_ok=True)
    try:
        Path(folder, "claimed", hash_of_values(path, info)).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
