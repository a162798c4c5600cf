"""Copies to a node what an attempt needs: the project, the run's code snapshot, and run folders."""

import contextlib
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from isorun.backends.transfer import files, project_files
from isorun.backends.transfer.channel import Channel, NodeError
from isorun.backends.transfer.files import FileInfo, Listing, NodeFiles
from isorun.backends.transfer.paths import NodePaths
from isorun.backends.transfer.project_writes import OWN, record_path
from isorun.backends.transfer.setup import Setup
from isorun.model.messages import StartAttempt
from isorun.model.params import texts_in
from isorun.worker.files import kinds

_LARGEST_RECORD = 200 << 20
Check = Callable[[], None]  # raises if the attempt is no longer wanted


class Sender:
    """Copies the code and run folders to one node."""

    def __init__(self, setup: Setup, channel: Channel, node: NodeFiles, paths: NodePaths, folder: str) -> None:
        self._setup = setup
        self._channel = channel
        self._node = node
        self._paths = paths
        self._folder = folder
        self._sent: dict[str, Listing] = {}  # each folder on the node → the listing that was last sent to it
        self._digests = files.DigestCache()
        self._one_at_a_time = threading.Lock()

    def send_code(self, order: StartAttempt, check: Check) -> None:
        """Sends the node what has changed in the project and in the run's snapshot."""
        snapshot = order.watch.snapshot if order.watch else None
        with self._one_at_a_time:
            for root in self._setup.roots:
                listing = project_files.list_project(Path(root), self._setup)
                self._send_changes(root, self._paths.copies[root], listing | {".": FileInfo("folder")}, check)
                if snapshot:
                    kept = files.list_folder(snapshot + root)
                    kept = {name: info for name, info in kept.items() if _is_allowed_on_node(name, root, listing)}
                    self._send_changes(
                        snapshot + root, self._paths.there(snapshot) + self._paths.copies[root], kept, check
                    )

    @property
    def has_sent_code(self) -> bool:
        return bool(self._sent)

    @contextlib.contextmanager
    def folders_held(self, order: StartAttempt) -> Iterator[None]:
        """Locks the run folders that the attempt needs on the remote machine, so that they are not deleted.

        Several nodes can share that machine, and each deletes unlocked folders to free disk space.
        """
        with contextlib.ExitStack() as locks:
            for name in self._folders_of(order):
                locks.enter_context(self._locked(name, is_exclusive=False))
            yield

    def _folders_of(self, order: StartAttempt) -> list[str]:
        """Returns the names of the run folders that the attempt needs on the node.

        They are its own, any that its params or command mention, such as `{parent.dir}`, and those from
        `writers_before`.
        """
        mention = re.compile(re.escape(self._setup.output) + r"/([\w-]+-[0-9a-f]{12})(?![\w.-])")
        names = {name for text in texts_in(_as_plain(order)) for name in mention.findall(text)}
        return sorted(names.union(os.path.basename(folder) for folder in self.writers_before(order)))

    def writers_before(self, order: StartAttempt) -> dict[str, str]:
        """Returns {run folder: last attempt} for the runs whose files must be restored before this attempt.

        Those are this run and its parents in earlier stages, if they have written files into the project. Each run's
        folder keeps such files under `workdir/`.
        """
        attempts = [*reversed(order.watch.ancestors), *order.watch.earlier_attempts] if order.watch else []
        last = {
            name.partition("@")[0]: name for name in sorted(attempts, key=lambda name: float(name.partition("@")[2]))
        }
        found = ((Path(self._setup.output).glob(f"*-{id}/{OWN}"), attempt) for id, attempt in last.items())
        return {str(path.parent): attempt for paths, attempt in found for path in paths}

    def send_output(self, order: StartAttempt, check: Check) -> None:
        """Sends the node the run folders and metrics files that this attempt needs."""
        for name in self._folders_of(order):
            ours = f"{self._setup.output}/{name}"
            with self._locked(f"{name}.sending"):
                self._mirror_folder(ours, self._paths.there(ours), check, deletes=ours == order.files.run_dir)
        single = [file.path for file in order.curve_files[:-1]]
        single += [order.entry.target] if order.entry and order.entry.target.startswith(self._setup.output) else []
        for path in single:
            if info := files.info_of(path):
                self._node.upload(path, self._paths.there(path), info, check)

    def _mirror_folder(self, ours: str, theirs: str, check: Check, *, deletes: bool) -> None:
        """Copies a folder's new and changed files to the node. With `deletes`, it also removes extra ones there."""
        wanted = files.list_folder(ours)
        there = self._node.list(theirs)
        if deletes:
            for name in there.keys() - wanted.keys():
                self._node.remove(f"{theirs}/{name}")
        changed = {name: info for name, info in wanted.items() if not files.is_same(info, there.get(name))}
        self._upload(ours, theirs, changed | {".": FileInfo("folder")}, check)

    def _send_changes(self, ours: str, theirs: str, listing: Listing, check: Check) -> None:
        """Updates the node's folder `theirs` from the local folder `ours`, whose files are in `listing`.

        It sends changed files, and deletes those that were sent before but are no longer listed. Contents that the
        node's machine already has, under any name, are copied within that machine instead of being sent. Other files,
        such as those that runs created, are left alone.
        """
        listing = self._digests.added_to(ours, listing)
        if self._sent.get(theirs) == listing:
            return
        with self._locked("code"):
            before = self._last_sent_to(theirs)
            for name in before.keys() - listing.keys():
                if before[name].kind != "folder":
                    self._node.remove(f"{theirs}/{name}")
            self._upload(
                ours, theirs, {name: info for name, info in listing.items() if before.get(name) != info}, check
            )
            record = record_path(self._folder, theirs)
            self._node.remove(record)
            self._channel.call("write", record, 0, msgspec.msgpack.encode([theirs, files.encoded(listing)]))
        self._sent[theirs] = listing

    def _upload(self, ours: str, theirs: str, listing: Listing, check: Check) -> None:
        def upload(name: str) -> None:
            check()
            with contextlib.suppress(FileNotFoundError):  # the file was deleted after it was listed
                self._node.upload(f"{ours}/{name}", os.path.normpath(f"{theirs}/{name}"), listing[name], check)

        files.for_each(listing, upload)

    def _last_sent_to(self, theirs: str) -> Listing:
        """Returns the listing of the files that were last sent to this folder on the node."""
        with contextlib.suppress(NodeError, msgspec.DecodeError):
            record = self._node.read(record_path(self._folder, theirs), 0, _LARGEST_RECORD)
            return files.decoded(msgspec.msgpack.decode(record)[1])
        return {}

    @contextlib.contextmanager
    def _locked(self, name: str, *, is_exclusive: bool = True) -> Iterator[None]:
        """Holds the lock of this name on the node's machine, where other nodes of the sweep may use the same files."""
        self._channel.call("lock", holder := uuid.uuid4().hex, name, is_exclusive)
        try:
            yield
        finally:
            self._channel.call("unlock", holder)


def _is_allowed_on_node(name: str, root: str, shipped: Listing) -> bool:
    """Returns whether a file in the code snapshot may be sent to a node.

    The answer is False if the original exists in the project but is not in `shipped`, as with a config that git
    ignores.
    """
    original = name.removesuffix(kinds.IS_CONFIG).removesuffix(kinds.WAS_READ).removesuffix(".run")
    return original in shipped or not os.path.isfile(f"{root}/{original}")


def _as_plain(order: StartAttempt) -> object:
    """Returns an order as plain dicts, lists and strings."""
    return msgspec.json.decode(msgspec.json.encode(order))
