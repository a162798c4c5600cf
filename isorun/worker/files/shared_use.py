"""Logs what a process does with files outside its run's folder, and adds its writes to their ledgers."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from isorun.worker.files import contents, kinds, ledger
from isorun.worker.files.ledger import Ledger
from isorun.worker.files.libraries import Libraries

# Once a process has opened this many files with one suffix, such as .jpg, they are taken for a data set. Further reads
# are then logged only for files that some run has written.
MAX_OF_A_KIND = 100
MAX_KINDS = 200
# A file that is written or renamed this soon after a call such as `torch.save` can be that checkpoint.
_SAVE_SECONDS = 5
_SAME_MOMENT_SECONDS = 2


class SharedUse:
    """Tracks this process's reads and writes of files that other runs could use too."""

    def __init__(self, settings: dict[str, Any], libraries: Libraries, log: Callable[[dict[str, Any]], None]) -> None:
        self.written: set[str] = set()
        self._settings = settings
        self._me = settings["attempt"]
        self._libraries = libraries
        self._log = log
        self._roots = tuple(os.path.join(root, "") for root in settings["roots"])
        output = settings["output"]
        self._own = (f"{settings['run_dir']}/", f"{output}/logs/", f"{output}/functions/", settings["snapshot"] or "\0")
        self._writes: dict[str, int] = {}  # how many files it has written, by suffix
        self._read_originals: set[str] = set()  # files that it read before any run had written them
        self._last_read: dict[str, object] = {}
        self._saved_at = -_SAVE_SECONDS - 1.0
        self._has_saved_model = False

    def note_saving(self, *, is_model: bool) -> None:
        """Notes that a library is saving tensors, or has just done so."""
        self._saved_at = time.monotonic()
        self._has_saved_model = is_model

    def note_saved(self, path: str) -> None:
        """Records a saved file's size and modification time in its ledger, to detect later changes by others."""
        if path in self.written:
            self._ledger(path).append({"by": self._me, "left": ledger.state_of(path)})

    def note_read(self, name: str, *, is_mapped: bool = False) -> None:
        """Notes that the run reads a file.

        If the path goes through a symlink that a run has made, such as latest.pt, the read is logged for that link and
        not for its target.
        """
        given = os.path.abspath(name)
        path = os.path.realpath(name)
        while given != path and given != os.path.dirname(given):
            if os.path.islink(given) and self._ledger(link := kinds.in_real_folder(given)).is_written_by_runs():
                path = link
                break
            given = os.path.dirname(given)
        if self._is_shared(path):
            self._log_read(path, is_mapped=is_mapped)

    def note_write(self, path: str) -> bool:
        """Notes that the run writes a file. Returns whether that could affect another run."""
        if path in self.written:
            return True
        if not self._is_shared(path):
            return False
        suffix = path.rpartition("/")[2].rpartition(".")[2]
        self._writes[suffix] = self._writes.get(suffix, 0) + 1
        is_mass = self._writes[suffix] > MAX_OF_A_KIND or len(self._writes) > MAX_KINDS
        if is_mass and not (self._is_checkpoint(path) or path in self._last_read):
            return False
        self.written.add(path)
        self._log({"wrote": path})
        return True

    def add_to_ledger(self, path: str, *, source: str | None = None, leads_to: str | None = None) -> None:
        """Records in the ledger of `path` that this run is writing it.

        If the write is a rename, `source` is the old path. If it makes a symlink, `leads_to` is the link's target.
        """
        book = self._ledger(path)
        state = ledger.state_of(path)
        if source and os.path.islink(source):
            leads_to = os.readlink(source)
        is_weights = self._is_checkpoint(path) or bool(leads_to and self._has_checkpoint_name(path))
        link_digest = contents.digest_of_link(leads_to) if leads_to else None
        lines = book.lines(only_latest=True)
        before = ledger.last_write(lines)
        if before and before["by"] == self._me:
            again = {**before, "is_weights": before["is_weights"] or is_weights, "digest": link_digest}
            again["is_saved_again"] = before["is_saved_again"] or bool(state and state[0])
            if before is not lines[-1]:  # this attempt finished a save earlier, so this is a new write, with a new time
                again |= {"at": time.time(), "replaced": None, "follows_at_once": False}
            if again != before:
                book.append(again)
            return
        if before and state and ledger.was_changed_since(lines, state):
            book.delete()  # the user has replaced the file, so forget which runs wrote it
            before = None
        now = time.time()
        is_unfinished = before is not None and before is lines[-1]
        newest = max(before["at"] if before else 0, state[1] / 1e9 if state else 0)
        line = {
            "by": self._me,
            "at": now,
            "path": path,
            "run": self._settings["run"],
            "experiment": self._settings["experiment"],
            "replaced": contents.digest(path) if before else None,
            "digest": link_digest or (contents.digest(source) if source and not is_weights else None),
            # True if the previous writer could still be writing. The digest in `replaced` might then be that of a
            # half-written file.
            "follows_at_once": is_unfinished and now - newest < _SAME_MOMENT_SECONDS,
            "is_in_place": not (source or leads_to) and state is not None,
            "is_weights": is_weights,
            # This becomes True if the attempt later writes the file again, which suggests a checkpoint rather than a
            # cache.
            "is_saved_again": False,
            "replaced_original": path in self._read_originals,
        }
        if path in self._last_read:
            words = None if is_weights else contents.sample_of_words(path)
            self._log({"rewrote": path, "replaced": line["replaced"], "words": words})
        book.append(line)

    def _log_read(self, path: str, *, is_mapped: bool) -> None:
        """Logs a read of a file that some run has written, so that a clash between runs can be found later.

        If no run wrote the file, or another run did and it has since been changed from outside the sweep, the read is
        only remembered.
        """
        if (state := ledger.state_of(path)) is None:
            return
        lines = self._ledger(path).lines()
        write = ledger.last_write(lines)
        is_changed = ledger.was_changed_since(lines, state)
        if not write or (is_changed and write["by"] != self._me):
            self._read_originals.add(path)
            return
        if self._last_read.get(path) == (state, len(lines)) and not is_mapped:
            return
        self._last_read[path] = state, len(lines)
        # Hashing a large file is slow, so do it only if this run could be reading the wrong contents: another run has
        # overwritten the version that this run expects, or may still be writing the file.
        writers = {line["by"] for line in lines}
        ours = writers & {self._me, *self._settings["earlier_attempts"], *self._settings["ancestors"]}
        is_in_doubt = write["by"] not in ours if ours else any(line.get("replaced") for line in lines)
        is_in_doubt = is_in_doubt or (write["by"] == self._me and write["follows_at_once"])
        read = {"read": path, "at": time.time(), "lines": len(lines), "is_changed": is_changed, "is_mapped": is_mapped}
        self._log(read | {"digest": contents.digest(path) if is_in_doubt else None})

    def _is_checkpoint(self, path: str) -> bool:
        """Returns whether a file that is being written just now seems to be a model's checkpoint."""
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            return False
        return self._has_checkpoint_name(path) or (self._has_saved_model and path.endswith(kinds.TENSOR_SUFFIXES))

    def _has_checkpoint_name(self, path: str) -> bool:
        inside = next((path[len(root) :] for root in self._roots if path.startswith(root)), path)
        return kinds.looks_like_checkpoint("/".join(inside.split("/")[-2:]))

    def _is_shared(self, path: str) -> bool:
        """Returns whether a file lies outside the run's own folders and the libraries' caches."""
        return not (path.startswith(self._own) or self._libraries.is_cache(path))

    def _ledger(self, path: str) -> Ledger:
        return Ledger.of(self._settings["ledgers"], path)
