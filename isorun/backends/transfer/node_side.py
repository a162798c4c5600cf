"""Runs on the node: starts the node's process, and reads and writes files as the sweep's side asks.

All nodes of one sweep on a machine share one private folder. The last to leave deletes it.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec

from isorun import boot
from isorun.backends.transfer import files, project_writes
from isorun.backends.transfer.channel import GREETING, Channel
from isorun.backends.transfer.setup import Hello, Welcome
from isorun.files import displacing
from isorun.model.file_use import FileSettings
from isorun.node.process.environment import SWEEP_MARK
from isorun.node.process.orphans import kill_marked

SHARERS = "ISORUN_NODES_ON_MACHINE"
_MIN_FREE = 0.25  # with less than this share of the disk free, the oldest run folders not in use are deleted
_EXIT_SECONDS = 20


def serve(base: str, own_code: str) -> None:
    """Answers the sweep's requests over stdin and stdout, until the sweep disconnects.

    `base` is this user's private temporary folder, and `own_code` the subfolder that isorun was unpacked to.
    """
    outgoing = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)
    os.chdir("/")
    outgoing.write(GREETING)
    outgoing.flush()
    code_lock = _lock(f"{own_code}/.in-use", fcntl.LOCK_SH)
    node = _Node(Channel(sys.stdin.buffer, outgoing), base)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: node.is_done.set())
    threading.Thread(target=node.listen, daemon=True).start()
    node.wait_and_leave()
    code_lock.close()


def _lock(path: str, kind: int) -> IO[bytes]:
    """Locks a file until the returned handle is closed. If the file is deleted meanwhile, it is made again."""
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = open(path, "ab")  # noqa: SIM115
        try:
            fcntl.flock(file, kind)
        except OSError:
            file.close()
            raise
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()


def _remove_if_unused(folder: str, lock: str) -> None:
    """Deletes a folder, unless the file `lock` is locked, which shows that the folder is in use."""
    with contextlib.suppress(OSError), _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
        subprocess.run(["chmod", "-R", "u+w", folder], capture_output=True)  # a run may make its files read-only
        shutil.rmtree(folder, ignore_errors=True)


class _Node:
    """The remote end of an ssh or Ray connection. It runs the node's process, and serves the sweep's calls."""

    def __init__(self, channel: Channel, base: str) -> None:
        self.is_done = threading.Event()
        self._channel = channel
        self._base = base
        self._agent: subprocess.Popen[bytes] | None = None
        self._folder: str | None = None
        self._timeout = 60.0
        self._locks: dict[str, IO[bytes]] = {}  # the open lock files, by the id with which the sweep asked for each
        self._mark = f"{base}#{os.getpid()}"

    def listen(self) -> None:
        """Serves the sweep's calls until its stream ends."""
        calls: dict[str, Callable[..., object]] = {
            "hello": self._answer_hello,
            "list": lambda folder: files.encoded(files.list_folder(os.fsdecode(folder))),
            "read": files.read_piece,
            "write": files.write_piece,
            "put_in_place": self._put_in_place,
            "copy_known": self._copy_known,
            "remove": lambda path: files.remove(os.fsdecode(path)),
            "exist": lambda paths: [os.path.exists(path) for path in paths],
            "digest": files.digest_of,
            "now": time.time_ns,
            "lock": self._lock,
            "unlock": self._unlock,
            "tidy": self._delete_unneeded_folders,
            "displace": _displace,
            "keep": self._keep_project_writes,
            "put_back": _put_back,
        }
        try:
            self._channel.serve({"order": self._pass_on, "hang_up": self._hang_up}, calls)
        finally:
            self.is_done.set()

    def wait_and_leave(self) -> None:
        """Waits until the sweep disconnects or goes silent, then stops the node and deletes the copied files.

        Silence must count, since a network failure leaves the stream open.
        """
        while not self.is_done.wait(1) and time.monotonic() < self._channel.heard_at + 2 * self._timeout:
            pass
        if self._agent:
            self._hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._agent.wait(_EXIT_SECONDS)
            if self._agent.returncode != 0:
                kill_marked(self._mark)
        for holder in list(self._locks):
            self._unlock(holder)
        if self._folder:
            _remove_if_unused(self._folder, f"{self._folder}/.in-use")

    def _answer_hello(self, sent: Any) -> Welcome:
        """Starts the node's process, and tells the sweep about this machine and whether it shares its disk."""
        hello = msgspec.convert(sent, Hello)
        host = socket.gethostname()
        self._timeout = hello.timeout
        for left in Path(self._base).glob("*/.in-use"):  # left by nodes that were killed
            _remove_if_unused(str(left.parent), str(left))
        if not (os.path.exists(hello.proof) and os.path.isdir(hello.workdir)):
            self._folder = f"{self._base}/{hashlib.sha256(f'{host} {hello.start}'.encode()).hexdigest()[:12]}"
            self._locks["node"] = _lock(f"{self._folder}/.in-use", fcntl.LOCK_SH)
        sharers = int(os.environ.pop(SHARERS, 1))
        # Put this Python's folder first on PATH, so that runs get its `python` and `torchrun` without activating the
        # environment.
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        command = [sys.executable, boot.__file__, "isorun.backends.node_main", "granted", str(hello.timeout)]
        env = os.environ | {SWEEP_MARK: self._mark}
        pipe = subprocess.PIPE
        self._agent = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, start_new_session=True)
        threading.Thread(target=self._relay_node_messages, daemon=True).start()
        variables = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
        missing = [path for path in hello.paths if not os.path.exists(path)]
        torch = next((package.version for package in importlib.metadata.distributions(name="torch")), None)
        return Welcome(host, self._folder, sys.executable, torch, variables, missing, sharers)

    def _relay_node_messages(self) -> None:
        assert self._agent and self._agent.stdout
        for line in self._agent.stdout:
            self._channel.note("message", line)
        if self._agent.wait():
            kill_marked(self._mark, wait=2)
        self._channel.note("exited", self._agent.returncode)

    def _pass_on(self, line: bytes) -> None:
        """Passes one of the sweep's orders to the node's process."""
        assert self._agent and self._agent.stdin
        with contextlib.suppress(OSError, ValueError):
            self._agent.stdin.write(line)
            self._agent.stdin.flush()

    def _hang_up(self) -> None:
        """Closes the stdin of the node's process, which makes it kill its runs and exit."""
        if self._agent and self._agent.stdin:
            with contextlib.suppress(OSError):
                self._agent.stdin.close()

    def _lock(self, holder: str, name: str, is_exclusive: bool) -> None:
        """Takes the file lock `name`, which this sweep's nodes on this machine share.

        It is held until `_unlock` is called with the same `holder`, an id that the sweep chooses.
        """
        self._locks[holder] = _lock(f"{self._folder}/locks/{name}", fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)

    def _unlock(self, holder: str) -> None:
        if lock := self._locks.pop(holder, None):
            lock.close()

    def _put_in_place(self, path: bytes, partial: bytes, rows: list[Any]) -> None:
        """Completes a file that has been sent, and notes where its contents are, for `_copy_known`."""
        info = files.decoded(rows)[""]
        files.put_in_place(os.fsdecode(path), os.fsdecode(partial), info)
        if info.digest:
            with contextlib.suppress(FileExistsError):
                os.makedirs(f"{self._folder}/by-digest", exist_ok=True)
                os.symlink(path, f"{self._folder}/by-digest/{info.digest}")

    def _copy_known(self, digest: str, partial: bytes) -> bool:
        """Copies a file with this hash to `partial`, if one was sent to this machine. Returns whether it did."""
        link = f"{self._folder}/by-digest/{digest}"
        if not os.path.lexists(link):
            return False
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(os.path.dirname(partial), exist_ok=True)
            shutil.copyfile(link, partial)
        if files.digest_of(os.fsdecode(partial)) == digest:
            return True
        for stale in (link, os.fsdecode(partial)):  # the file has been changed or deleted since it was sent
            Path(stale).unlink(missing_ok=True)
        return False

    def _keep_project_writes(self, watch: Any, was_alone: bool) -> project_writes.Kept:
        """Copies the files that an attempt wrote in the project into its run's folder.

        Returns whether any were saved, and which could not be.
        """
        assert self._folder
        # Block uploads of the project while the files are collected, or one that was just sent would look as if the run
        # had written it.
        with _lock(f"{self._folder}/locks/code", fcntl.LOCK_SH):
            return project_writes.keep(self._folder, msgspec.convert(watch, FileSettings), was_alone)

    def _delete_unneeded_folders(self, unwanted: list[str]) -> None:
        """Deletes the run folders named in `unwanted`, then the oldest others while the disk is low on space.

        A folder that an attempt has locked is never deleted.
        """
        output = Path(f"{self._folder}/output")
        for name in unwanted:
            _remove_if_unused(str(output / name), f"{self._folder}/locks/{name}")
        locks = (lock for lock in Path(f"{self._folder}/locks").iterdir() if (output / lock.name).is_dir())
        if _is_low_on_space(output):
            for lock in sorted(locks, key=lambda lock: lock.stat().st_mtime):
                if _is_low_on_space(output):
                    _remove_if_unused(str(output / lock.name), str(lock))


def _is_low_on_space(folder: Path) -> bool:
    """Returns whether the folder's disk is low on space."""
    usage = shutil.disk_usage(folder)
    return usage.free < _MIN_FREE * usage.total


def _displace(settings: Any, families: list[str]) -> None:
    """Moves other runs' files out of the way of an attempt that would load them."""
    displacing.displace_others_files(msgspec.convert(settings, FileSettings), families)


def _put_back(watch: Any, run_dir: str, attempt: str) -> None:
    """Restores into the project's copy the files that an earlier attempt wrote there."""
    project_writes.put_back(msgspec.convert(watch, FileSettings), run_dir, attempt)
