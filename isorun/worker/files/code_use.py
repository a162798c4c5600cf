"""Logs and archives the code and config files that a process reads.

A file that a run writes itself, such as a generated config.yaml, counts as output and is left out.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from typing import Any

from isorun.worker.files import kinds, snapshot
from isorun.worker.files.ledger import Ledger
from isorun.worker.files.libraries import Libraries


class CodeUse:
    """Tracks the code and config files that this process reads and writes."""

    def __init__(self, settings: dict[str, Any], libraries: Libraries, log: Callable[[dict[str, Any]], None]) -> None:
        self._settings = settings
        self._libraries = libraries
        self._log = log
        self._roots = tuple(os.path.join(root, "") for root in settings["roots"])
        self._output = os.path.join(settings["output"], "")
        self._kept = settings["snapshot"]
        self._known: set[str] = set()  # paths that are already logged as code, or as written
        self._commands: list[str] = list(settings["named_by_shell"])

    def note_read(self, name: str) -> None:
        """Notes a read of a code or config file. If it is the project's, its hash is logged and it is archived."""
        read_from = path = kinds.in_real_folder(name)
        if self._kept and path.startswith(f"{self._kept}/"):
            path = path[len(self._kept) :]
        is_in_project = path.startswith(self._roots) or path.endswith(".py")
        if path in self._known or not is_in_project or path.startswith(self._output) or self._libraries.is_cache(path):
            return
        if read_from == path and self._kept and (copy := snapshot.edited_copy(self._kept, path)):
            if path.endswith(".py"):
                # Python opens the real main script even when the snapshot's copy is what runs, so log the copy.
                read_from = copy
            elif not self._is_output(path):
                self._log({"read_as_edited": path})
        if read_from == path and self._was_probably_written_by_this_run(path):
            return
        if (text := kinds.read_code(read_from)) is None:
            return
        self._known.add(path)
        self._log({"code": path, "hash": kinds.hash_of(text)})
        if kinds.may_archive(path, self._settings["workdir"], self._settings["umask"]):
            kinds.save_once(f"{self._settings['archive']}/{kinds.hash_of(text)}", text)
        is_unclear_json = path.endswith(".json") and self._may_be_data(path)
        if self._kept and is_unclear_json and kinds.read_code(self._kept + path) == text:
            kinds.save_once(self._kept + path + kinds.WAS_READ, b"")

    def note_write(self, path: str) -> None:
        """Notes that the run has written or deleted a file, which then counts as output and not as code.

        Its copy in the snapshot is deleted, so that later runs read the real file too.
        """
        if path.endswith(kinds.SERVED_SUFFIXES):
            self._known.add(path)
            if self._kept:
                with contextlib.suppress(OSError):
                    os.unlink(self._kept + path)

    def note_folder_deleted(self, path: str) -> None:
        """Deletes the snapshot's copy of a folder that the run is deleting."""
        if self._kept:
            shutil.rmtree(self._kept + path, ignore_errors=True)

    def note_command(self, words: Any) -> None:
        """Remembers a child process's command line if it mentions a config file.

        A program such as `cp` or `sed` could write that file without isorun seeing the write.
        """
        if any(suffix in (text := str(words)) for suffix in kinds.CONFIG_SUFFIXES):
            self._commands = [*self._commands[-100:], text]

    def may_serve_copy(self, path: str) -> bool:
        """Returns whether the run should read the snapshot's copy of a file that differs from that copy.

        It should if the user edited the file. The run reads the real file instead if some run could have changed it, or
        if it could be data. A JSON file that some run has read while it still equalled its copy does not count as data.
        """
        if self._is_output(path):
            return False
        if not self._may_be_data(path):
            return True
        return not self._has_changed_in_this_attempt(path) and os.path.exists(self._kept + path + kinds.WAS_READ)

    def _is_output(self, path: str) -> bool:
        """Returns whether a file was written by a run, and so is output rather than code.

        Either some run's Python wrote the file, or it has changed during this attempt and a child process's command
        line names it.
        """
        if Ledger.of(self._settings["ledgers"], path).is_written_by_runs():
            return True
        return self._is_named_by_a_command(path) and self._has_changed_in_this_attempt(path)

    def _may_be_data(self, path: str) -> bool:
        inside = next((path[len(root) :] for root in self._roots if path.startswith(root)), path)
        return kinds.may_be_data(inside) and not (self._kept and os.path.exists(self._kept + path + kinds.IS_CONFIG))

    def _was_probably_written_by_this_run(self, path: str) -> bool:
        """Returns whether this run has probably written the file in a way that isorun cannot see.

        That is assumed if the file has changed since the attempt began, and is either a config named in a child
        process's command, or a file that could be data.
        """
        could_be_written = self._is_named_by_a_command(path) or self._may_be_data(path)
        return could_be_written and self._has_changed_in_this_attempt(path)

    def _is_named_by_a_command(self, path: str) -> bool:
        name = os.path.basename(path)
        return path.endswith(kinds.CONFIG_SUFFIXES) and any(name in command for command in self._commands)

    def _has_changed_in_this_attempt(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.stat(path).st_ctime_ns >= os.stat(self._settings["began"]).st_mtime_ns
        return False
