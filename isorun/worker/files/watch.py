"""Logs the code that a process uses, and what it does with files that other runs write too. It judges nothing.

It sees Python's own opens through an audit hook. native.py adds the few calls that open files in compiled code.
"""

from __future__ import annotations

import _thread
import contextlib
import importlib.util
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from isorun.worker import client
from isorun.worker.appending import AppendingFile
from isorun.worker.files import contents, kinds, ledger, native, snapshot
from isorun.worker.files.ledger import Ledger
from isorun.worker.files.libraries import Libraries

SETTINGS = "ISORUN_FILES"  # `FileSettings` of model/file_use.py, as JSON

# Past so many files with one suffix, they are a data set, and only those that some run has written are looked at.
_MOST_OF_A_KIND, _MOST_SOURCES, _MOST_KINDS = 100, 5000, 200
_LATEST_KEPT = 20
_SAVE_SECONDS = 5  # a file that is written this soon after a save, or renamed, holds what was saved
_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = frozenset({"open", "import", "os.rename", "os.mkdir", "os.chdir", "cpython.run_file"})

_watch: Watch | None = None


def start() -> None:
    """Does nothing outside a run, or if it has been called before."""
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
        snapshot.serve(settings["snapshot"], _watch.libraries.folders)


def last_written() -> list[str]:
    """Returns the paths of any kind that this process wrote to last, the newest first."""
    with contextlib.suppress(OSError):  # its working folder may be gone
        return [os.path.abspath(name) for name in _watch.latest.copy() if name != os.devnull] if _watch else []
    return []


def _hook_for(watch: Watch) -> Callable[[str, tuple[Any, ...]], None]:
    events, take = _EVENTS, watch.take  # the hook may run while Python shuts down

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events:  # this runs very often
            try:  # noqa: SIM105
                take(event, args)
            except Exception:  # an error here would fail the training's own call
                pass

    return hook


class Watch:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.latest: deque[str] = deque(maxlen=_LATEST_KEPT)
        self._settings, self._me = settings, settings["attempt"]
        self._file = AppendingFile(settings["log"])
        self.libraries = Libraries(settings["roots"], self._log)
        self._roots = tuple(os.path.join(root, "") for root in settings["roots"])
        self._output = os.path.join(settings["output"], "")
        self._own = (os.path.join(settings["run_dir"], ""), f"{self._output}logs/", f"{self._output}functions/")
        self._kept = settings["snapshot"]
        self._busy: set[int] = set()  # the threads that are in here, whose opens are our own
        self._reads: dict[str, int] = {}  # by suffix
        self._writes: dict[str, int] = {}
        self._seen: set[str] = set()  # names as they were given, which need no second look
        self._watched: set[str] = set()  # names without their folders, which always do
        self._code: set[str] = set()
        self._read_originals: set[str] = set()  # files that it has read as no run had written them
        self._written: set[str] = set()
        self._events_files: set[str] = set()
        self._last_read: dict[str, object] = {}
        self._saved_at = 0.0

    def take(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if type(name := args[0]) is not int:
                name = name if type(name) is str else os.fsdecode(name)
                if args[2] & _WRITING:
                    self._opened_to_write(name, args[2])
                else:
                    self.reading(name)
        elif event == "import":
            self.libraries.note_import(args[0])
        elif event == "os.rename":
            if args[2] == args[3] == -1:  # otherwise the names are relative to folders that are not known here
                self._renaming(os.fsdecode(args[0]), os.fsdecode(args[1]))
        elif event == "os.mkdir":
            self.latest.appendleft(os.fsdecode(args[0]))
        elif event == "os.chdir":
            self._seen.clear()
        else:
            self.reading(os.fsdecode(args[0]))

    def reading(self, name: str) -> None:
        """The first lines are all that a data file costs."""
        base = name.rpartition("/")[2]
        suffix = base.rpartition(".")[2]
        is_watched = base in self._watched
        if not is_watched and (self._reads.get(suffix, 0) < 0 or name in self._seen):
            return
        if name.startswith(self.libraries.folders):
            self.libraries.note_read(name)
            return
        with self._exclusively() as is_ours_to_note:
            if is_ours_to_note and (is_watched or self._count_read(name, suffix)):
                self._note_read(name)

    def replacing(self, name: str, *, source: str | None = None) -> None:
        """`source` is the file that is being renamed to it."""
        self.latest.appendleft(name)
        with self._exclusively() as is_ours_to_note:
            if is_ours_to_note and (path := self._note_write(name)):
                self._add_to_ledger(path, source)

    def saving(self) -> None:
        """A library is saving tensors, or has just done so."""
        self._saved_at = time.monotonic()

    def saved(self, name: str) -> None:
        """Any later change to the file is someone else's."""
        with self._exclusively() as is_ours_to_note:
            if is_ours_to_note and (path := os.path.realpath(name)) in self._written:
                self._ledger(path).append({"by": self._me, "left": ledger.state_of(path)})

    def writing_events(self, name: str) -> None:
        """Has the node read a TensorBoard file. Its name has the process id, so it is this run's alone."""
        if (path := os.path.realpath(name)) not in self._events_files:
            self._events_files.add(path)
            client.record({client.EVENTS_FILE: path})

    def _opened_to_write(self, name: str, flags: int) -> None:
        if ".tfevents." in name:
            self.writing_events(name)
        elif flags & (os.O_TRUNC | os.O_EXCL):
            self.replacing(name)
        else:  # runs may share a file that they append to, or that a database updates
            self._appending(name)

    def _appending(self, name: str) -> None:
        self.latest.appendleft(name)
        if name.endswith(kinds.SOURCE_SUFFIXES + kinds.CONFIG_SUFFIXES):
            with self._exclusively() as is_ours_to_note:
                if is_ours_to_note:
                    self._note_write(name)

    def _renaming(self, source: str, target: str) -> None:
        if _thread.get_ident() in self._busy:
            return
        if not os.path.isdir(source):
            self.replacing(target, source=source)
            return
        folder = os.path.join(os.path.realpath(source), "")
        for path in [path for path in self._written if path.startswith(folder)]:
            self.replacing(os.path.join(target, path[len(folder) :]), source=path)

    def _count_read(self, name: str, suffix: str) -> bool:
        """False once there have been so many such files that they are a data set."""
        count = self._reads.get(suffix, 0) + 1
        most = _MOST_SOURCES if suffix in ("py", "pyc") else _MOST_OF_A_KIND
        if count == 1 and len(self._reads) >= _MOST_KINDS:
            return False
        if count > most:
            self._reads[suffix] = -1
            self._watched |= ledger.names_in(self._settings["ledgers"])
            self._log({"data_suffix": f".{suffix}"})
            return False
        self._reads[suffix] = count
        self._seen.add(name)
        return True

    def _note_read(self, name: str) -> None:
        if name.endswith(".pyc"):  # Python looks for one, whether or not it then reads the source
            self._note_code(importlib.util.source_from_cache(name))
            return
        if name.endswith(kinds.SOURCE_SUFFIXES + kinds.CONFIG_SUFFIXES):
            self._note_code(name)
        path = os.path.realpath(name)
        if self._is_shared(path):
            self._note_shared_read(path)

    def _note_code(self, name: str) -> None:
        folder, base = os.path.split(os.path.abspath(name))
        read_from = path = os.path.join(os.path.realpath(folder), base)
        if self._kept and path.startswith(f"{self._kept}/"):
            path = path[len(self._kept) :]
        elif self._kept and path.endswith(".py"):  # Python opens its main script even if the copy then runs
            read_from = snapshot.edited_copy(self._kept, path) or path
        is_in_project = path.startswith(self._roots) or path.endswith(".py")
        if path in self._code or not is_in_project or path.startswith(self._output) or self.libraries.is_cache(path):
            return
        if path in self._written or (text := kinds.read_code(read_from)) is None:
            return
        self._code.add(path)
        self._log({"code": path, "hash": kinds.hash_of(text)})
        if not kinds.is_private(path, self._settings["workdir"], self._settings["umask"]):
            kinds.save_once(f"{self._settings['archive']}/{kinds.hash_of(text)}", text)

    def _note_shared_read(self, path: str) -> None:
        if (state := ledger.state_of(path)) is None:
            return
        lines = self._ledger(path).lines()
        write = ledger.last_write(lines)
        is_changed = ledger.was_changed_since(lines, state)
        if not write or (is_changed and write["by"] != self._me):
            self._read_originals.add(path)
            return
        if self._last_read.get(path) == (state, len(lines)):
            return
        self._last_read[path] = state, len(lines)
        # Reading a large file a second time is worth it only if it may have taken the place of one of ours.
        writers = {line["by"] for line in lines}
        ours = writers & {self._me, *self._settings["earlier_attempts"], *self._settings["ancestors"]}
        is_in_doubt = write["by"] not in ours if ours else any(line.get("replaced") for line in lines)
        is_in_doubt = is_in_doubt or (write["by"] == self._me and write["follows_at_once"])
        digest = contents.digest(path) if is_in_doubt else None
        self._log({"read": path, "at": time.time(), "lines": len(lines), "digest": digest, "is_changed": is_changed})

    def _note_write(self, name: str) -> str | None:
        """Returns the real path, unless no other run could mind."""
        path = os.path.realpath(name)
        if path in self._written:
            return path
        if not self._is_shared(path):
            return None
        if self._kept and path.endswith(kinds.SERVED_SUFFIXES):  # what a run writes is no code, for any later run
            with contextlib.suppress(OSError):
                os.unlink(self._kept + path)
        suffix = path.rpartition("/")[2].rpartition(".")[2]
        self._writes[suffix] = self._writes.get(suffix, 0) + 1
        is_mass = self._writes[suffix] > _MOST_OF_A_KIND or len(self._writes) > _MOST_KINDS
        if is_mass and not (self._is_checkpoint(path) or path in self._last_read):
            return None
        self._written.add(path)
        self._watched |= {os.path.basename(path), os.path.basename(name)}
        self._log({"wrote": path})
        return path

    def _add_to_ledger(self, path: str, source: str | None) -> None:
        book, state = self._ledger(path), ledger.state_of(path)
        lines = book.lines(only_latest=True)
        before = ledger.last_write(lines)
        if before and before["by"] == self._me:
            if before is not lines[-1]:  # the file will no longer be as this attempt last left it
                book.append({**before, "at": time.time(), "replaced": None, "digest": None, "follows_at_once": False})
            elif not before["is_weights"] and self._is_checkpoint(path):
                book.append({**before, "is_weights": True})
            return
        if before and state and ledger.was_changed_since(lines, state):
            book.delete()  # the user has put a file of their own there
            before = None
        is_weights, now = self._is_checkpoint(path), time.time()
        is_unfinished = before is not None and before is lines[-1]
        newest = max(before["at"] if before else 0, state[1] / 1e9 if state else 0)
        line = {
            "by": self._me,
            "at": now,
            "path": path,
            "run": self._settings["run"],
            "experiment": self._settings["experiment"],
            "replaced": contents.digest(path) if before else None,
            "digest": contents.digest(source) if source and not is_weights else None,
            "follows_at_once": is_unfinished and now - newest < 2,  # so the other run may still be writing
            "is_weights": is_weights,
            "replaced_original": path in self._read_originals,
        }
        if path in self._last_read:
            words = None if is_weights else contents.sample_of_words(path)
            self._log({"rewrote": path, "replaced": line["replaced"], "words": words})
        book.append(line)

    def _is_checkpoint(self, path: str) -> bool:
        is_saving = time.monotonic() < self._saved_at + _SAVE_SECONDS and bool(self._saved_at)
        inside = next((path[len(root) :] for root in self._roots if path.startswith(root)), path)
        return is_saving and kinds.looks_like_checkpoint("/".join(inside.split("/")[-2:]))

    def _is_shared(self, path: str) -> bool:
        is_a_copy = self._kept and path.startswith(self._kept)
        return not (path.startswith(self._own) or is_a_copy or self.libraries.is_cache(path))

    def _ledger(self, path: str) -> Ledger:
        return Ledger.of(self._settings["ledgers"], path)

    def _log(self, event: dict[str, Any]) -> None:
        self._file.append(json.dumps(event).encode() + b"\n")

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[bool]:
        """Yields False if this thread is in here already."""
        thread = _thread.get_ident()
        if thread in self._busy or snapshot.is_comparing(thread):
            yield False
            return
        self._busy.add(thread)
        try:
            yield True
        finally:
            self._busy.discard(thread)
