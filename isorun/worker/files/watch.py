"""Logs the code that a process uses, and its reads and writes of files that runs could share.

`isorun.files` judges this log when the attempt ends. Python's own opens are seen through `sys.addaudithook`, and
native.py adds the few calls that open files in compiled code.
"""

from __future__ import annotations

import _thread
import contextlib
import importlib.util
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from isorun.worker import client
from isorun.worker.appending import AppendingFile
from isorun.worker.files import kinds, ledger, native, snapshot
from isorun.worker.files.code_use import CodeUse
from isorun.worker.files.libraries import Libraries
from isorun.worker.files.shared_use import MAX_KINDS, MAX_OF_A_KIND, SharedUse

SETTINGS = "ISORUN_FILES"  # `FileSettings` of model/file_use.py, as JSON

_MAX_SOURCES = 5000
_LATEST_KEPT = 20
_WRITING = os.O_WRONLY | os.O_RDWR
_CHANGES = (
    "os.rename",
    "os.symlink",
    "os.remove",
    "shutil.rmtree",
    "os.mkdir",
    "os.chdir",
    "subprocess.Popen",
    "os.system",
)
_EVENTS = frozenset({"open", "import", "cpython.run_file", "mmap.__new__", *_CHANGES})

_watch: Watch | None = None


def start() -> None:
    """Starts watching this process's files. It does nothing outside a run, or if it has been called before."""
    global _watch
    if _watch or SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    try:
        _watch = Watch(settings)
    except OSError:  # this process has outlived its run, or belongs to another user
        return
    sys.addaudithook(_hook_for(_watch))
    native.follow(_watch)
    if settings["snapshot"]:
        snapshot.serve(settings["snapshot"], _watch.libraries.folders, _watch.code.may_serve_copy)


def last_written() -> list[str]:
    """Returns the last few files and folders that this process wrote or made, the newest first."""
    with contextlib.suppress(OSError):  # its working folder may be gone
        return [os.path.abspath(name) for name in _watch.latest.copy() if name != os.devnull] if _watch else []
    return []


def _hook_for(watch: Watch) -> Callable[[str, tuple[Any, ...]], None]:
    """Returns the audit hook that passes Python's file events to `watch`."""
    events, take = _EVENTS, watch.take  # local names, since the hook may run while Python shuts down

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events:  # test this first, since Python calls the hook very often
            try:  # noqa: SIM105
                take(event, args)
            except Exception:  # an error here would fail the training's own call
                pass

    return hook


class Watch:
    """Receives Python's audit events for files, skips those of data files quickly, and logs the rest."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.latest: deque[str] = deque(maxlen=_LATEST_KEPT)
        self._file = AppendingFile(settings["log"])
        self._ledgers = settings["ledgers"]
        self.libraries = Libraries(settings["roots"], self._log)
        self.code = CodeUse(settings, self.libraries, self._log)
        self.shared = SharedUse(settings, self.libraries, self._log)
        self._busy: set[int] = set()  # threads that are inside this hook, where isorun and not the training opens files
        # A suffix → how many such files this process has read. It is -1 once they count as a data set, whose reads are
        # no longer examined.
        self._reads: dict[str, int] = {}
        self._seen: set[str] = set()  # paths that have been checked once, and need no second look
        self._watched: set[str] = set()  # file names that are checked at every open
        self._events_files: set[str] = set()

    def take(self, event: str, args: tuple[Any, ...]) -> None:
        """Handles one audit event."""
        if event == "open":
            if type(name := args[0]) is not int:
                name = name if type(name) is str else os.fsdecode(name)
                if args[2] & _WRITING:
                    self._opened_to_write(name, args[2])
                else:
                    self.reading(name)
        elif event == "import":
            self.libraries.note_import(args[0])
        elif event == "cpython.run_file":
            self.reading(os.fsdecode(args[0]))
        elif event == "mmap.__new__":
            self.mapping(os.readlink(f"/proc/self/fd/{args[0]}"))
        else:
            with self._reentry_guard() as is_ours_to_note:
                if is_ours_to_note:
                    self._take_change(event, args)

    def reading(self, name: str) -> None:
        """Notes that a file is opened for reading. It returns early for data files, so that loading them stays fast."""
        base = name.rpartition("/")[2]
        suffix = base.rpartition(".")[2]
        is_watched = base in self._watched
        if not is_watched and (self._reads.get(suffix, 0) < 0 or name in self._seen):
            return
        if name.startswith(self.libraries.folders):
            self.libraries.note_read(name)
            return
        with self._reentry_guard() as is_ours_to_note:
            if not is_ours_to_note or not (is_watched or self._count_read(name, suffix)):
                return
            if suffix == "pyc":  # an import can read only the .pyc, so log the source file that it stands for
                self.code.note_read(importlib.util.source_from_cache(name))
                return
            if name.endswith(kinds.SOURCE_SUFFIXES + kinds.CONFIG_SUFFIXES):
                self.code.note_read(name)
            self.shared.note_read(name)

    def mapping(self, name: str) -> None:
        """Logs that a file is mapped into memory, if it is one that a run is known to have written.

        A mapped file is still being read long after it was opened.
        """
        if os.path.basename(name) in self._watched:
            with self._reentry_guard() as is_ours_to_note:
                if is_ours_to_note:
                    self.shared.note_read(name, is_mapped=True)

    def replacing(self, name: str) -> None:
        """Notes that a file is about to be overwritten."""
        self.latest.appendleft(name)
        with self._reentry_guard() as is_ours_to_note:
            if is_ours_to_note and self._note_write(name, path := os.path.realpath(name)):
                self.shared.add_to_ledger(path)

    def saved(self, name: str) -> None:
        """Notes that a library has finished saving a file."""
        with self._reentry_guard() as is_ours_to_note:
            if is_ours_to_note:
                self.shared.note_saved(os.path.realpath(name))

    def writing_events(self, name: str) -> None:
        """Tells the node to read metrics from a TensorBoard event file that this process writes.

        The file's name includes the process id, so no other run writes to it.
        """
        if (path := os.path.realpath(name)) not in self._events_files:
            self._events_files.add(path)
            client.record({client.EVENTS_FILE: path})

    def _opened_to_write(self, name: str, flags: int) -> None:
        if ".tfevents." in name:
            self.writing_events(name)
        elif flags & (os.O_TRUNC | os.O_EXCL):
            self.replacing(name)
        # Appending or updating in place, as a database does, is safe for runs to share, so only code and configs are
        # noted.
        else:
            self.latest.appendleft(name)
            with self._reentry_guard() as is_ours_to_note:
                if is_ours_to_note and name.endswith(kinds.SOURCE_SUFFIXES + kinds.CONFIG_SUFFIXES):
                    self._note_write(name, os.path.realpath(name))

    def _take_change(self, event: str, args: tuple[Any, ...]) -> None:
        """Handles an audit event that changes files or the current folder, or starts a process.

        Some events carry a `dir_fd`, which is -1 if none was given. Calls with one are skipped, since their paths are
        relative to a folder that is not known here.
        """
        if event == "os.chdir":
            self._seen.clear()
        elif event in ("subprocess.Popen", "os.system"):
            self.code.note_command(args[:2])
        elif event == "os.mkdir":
            self.latest.appendleft(os.fsdecode(args[0]))
        elif event == "shutil.rmtree":
            self.code.note_folder_deleted(os.path.realpath(os.fsdecode(args[0])))
        elif event == "os.remove" and args[1] == -1:
            self.code.note_write(kinds.in_real_folder(os.fsdecode(args[0])))
        elif event == "os.symlink" and args[2] == -1:
            if self._note_write(name := os.fsdecode(args[1]), path := kinds.in_real_folder(name)):
                self.shared.add_to_ledger(path, leads_to=os.fsdecode(args[0]))
        elif event == "os.rename" and args[2] == args[3] == -1:
            self._note_rename(kinds.in_real_folder(os.fsdecode(args[0])), kinds.in_real_folder(os.fsdecode(args[1])))

    def _note_rename(self, source: str, target: str) -> None:
        """Records a rename as a write to `target`.

        For a folder, it does so for each file in it that this process has written.
        """
        self.latest.appendleft(target)
        self.code.note_write(source)
        moves = {source: target}
        if os.path.isdir(source) and not os.path.islink(source):
            moves = {
                path: target + path[len(source) :] for path in self.shared.written if path.startswith(f"{source}/")
            }
        for old, new in moves.items():
            if self._note_write(new, new):
                self.shared.add_to_ledger(new, source=old)

    def _note_write(self, name: str, path: str) -> bool:
        """Notes that the run writes a file. Returns whether another run could use that file too."""
        self.code.note_write(path)
        if is_shared := self.shared.note_write(path):
            self._watched |= {os.path.basename(path), os.path.basename(name)}
        return is_shared

    def _count_read(self, name: str, suffix: str) -> bool:
        """Counts a read by its file's suffix, and returns whether the file should be examined.

        Returns False once so many files with this suffix have been read that they count as a data set, or if the suffix
        is new and `MAX_KINDS` suffixes have been seen.
        """
        count = self._reads.get(suffix, 0) + 1
        if count == 1 and len(self._reads) >= MAX_KINDS:
            return False
        if count > (_MAX_SOURCES if suffix in ("py", "pyc") else MAX_OF_A_KIND):
            self._reads[suffix] = -1
            self._watched |= ledger.names_in(self._ledgers)
            self._log({"data_suffix": f".{suffix}"})
            return False
        self._reads[suffix] = count
        self._seen.add(name)
        return True

    def _log(self, event: dict[str, Any]) -> None:
        self._file.append(json.dumps(event).encode() + b"\n")

    @contextlib.contextmanager
    def _reentry_guard(self) -> Iterator[bool]:
        """Guards against the hook calling itself: yields False if this thread is already inside it."""
        thread = _thread.get_ident()
        if thread in self._busy or snapshot.is_comparing(thread):
            yield False
            return
        self._busy.add(thread)
        try:
            yield True
        finally:
            self._busy.discard(thread)
