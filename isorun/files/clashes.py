"""Detects runs that disturb each other through a file outside their folders, such as `./best.pt`.

The evidence is the file's ledger, which lists in order the runs that wrote it. worker/files/ledger.py describes its
lines.
"""

import itertools
import os
from typing import Any

from isorun.model.file_use import Clash, ClashKind, FileSettings, Overwrite
from isorun.worker.files import contents, kinds, ledger
from isorun.worker.files.ledger import Ledger, Line

Event = dict[str, Any]  # a line of an attempt's log of files, as worker/files/watch.py writes it

_OPENING_SECONDS = 0.005
_READING_SECONDS = 60.0
# A rewritten file counts as a table that runs add to if it still has this share of its old words. It need not have them
# all, since numbers may have been rounded.
_KEPT_SHARE = 0.9


class SharedFile:
    """Checks one attempt's reads and writes of one file outside its folder against those of other runs."""

    def __init__(self, settings: FileSettings, path: str, shown_as: str) -> None:
        self.reads: list[Event] = []
        self.rewrite: Event | None = None  # set if the attempt replaced the file after reading it
        self.was_written = self.is_meant = False
        self._settings = settings
        self._path = path
        self._shown_as = shown_as
        self._ledger = Ledger.of(settings.ledgers, path)
        self._me = settings.attempt
        self._own = {self._me, *settings.earlier_attempts}

    def judge(self, *, has_failed: bool) -> Clash | Overwrite | None:
        """Returns a `Clash` if this attempt read another run's version of the file by mistake.

        Otherwise it returns an `Overwrite` if this attempt replaced another run's version, or else None.
        """
        lines = self._ledger.lines(only_latest=not self.reads)
        self.is_meant = self._is_meant_to_be_shared(lines)
        if self.is_meant:
            return None
        for read in self.reads:
            if clash := self._judge_read(read, lines, has_failed=has_failed):
                return clash
        return self._find_overwrite(lines)

    def close(self) -> None:
        """Records the file's final size and time in the ledger, if this attempt was the last to write it.

        A later edit by the user can then be told from the run's own write.
        """
        if not self.was_written:
            return
        write = ledger.last_write(self._ledger.lines(only_latest=True))
        if write and write["by"] == self._me:
            if state := ledger.state_of(self._path):
                self._ledger.append({"by": self._me, "left": state})
            else:  # the file is gone, as a temporary one would be
                self._ledger.delete()

    def _judge_read(self, read: Event, lines: list[Line], *, has_failed: bool) -> Clash | None:
        """Returns a `Clash` if another run's write may have spoiled this read, or else None."""
        writes = [line for line in lines[: read["lines"]] if "at" in line]
        if not writes:
            return None
        if writes[-1]["by"] == self._me:
            later = (line for line in lines[read["lines"] :] if "at" in line and line["by"] != self._me)
            return self._judge_own_read(read, writes, next(later, None), has_failed=has_failed)
        ours = self._own.union(self._settings.ancestors)
        if writes[-1]["by"] in ours:
            return None
        last_of_ours = max((at for at, write in enumerate(writes) if write["by"] in ours), default=None)
        if last_of_ours is None:
            return self._judge_foreign_read(read, writes)
        return self._judge_replacement(read, writes[last_of_ours], writes[last_of_ours + 1], writes[-1])

    def _judge_own_read(self, read: Event, writes: list[Line], later: Line | None, *, has_failed: bool) -> Clash | None:
        """Returns a `Clash` if another run may have spoiled a read of this attempt's own file, or None.

        This attempt was the last to write the file, but another run may have been writing it at about the same moment.
        `writes` are the writes before the read, and `later` is the first write by another attempt after the read.
        """
        if read["is_changed"] and not later:
            return Clash("replaced", self._shown_as, None, is_proven=False)
        # A file that is replaced in the middle of a read usually fails to load. So after a failure, also suspect writes
        # that came well after the file was opened.
        read_until = read["at"] + (_READING_SECONDS if has_failed else _OPENING_SECONDS)
        is_still_read = later and (later["at"] < read_until or (read["is_mapped"] and later["is_in_place"]))
        if later and is_still_read and self._write_changed_contents(later):
            return Clash("replaced", self._shown_as, later["run"], is_proven=False)
        own = writes[-1]
        other = next((write for write in reversed(writes) if write["by"] != self._me), None)
        if not (other and own["follows_at_once"]):
            return None
        if any(contents.is_same(write["digest"], read["digest"]) for write in (own, other)):
            return None
        found = own["replaced"]
        was_whole = found and read["digest"] and found[0] >= read["digest"][0] and found != other["replaced"]
        if was_whole:
            return None
        return Clash("replaced", self._shown_as, other["run"], is_proven=False, unless_ended_by=own["at"])

    def _write_changed_contents(self, write: Line) -> bool:
        """Returns whether a write changed the file's contents. It is also True if that is not known."""
        return not contents.is_same(write["replaced"], write["digest"] or contents.digest(self._path))

    def _judge_replacement(self, read: Event, ours: Line, following: Line, newest: Line) -> Clash | None:
        """Returns a `Clash` if another run replaced a file that this run expected to read, or None.

        `ours` is the last write by this run or an ancestor (its parent, its parent's parent and so on). `following` is
        the write just after `ours`, and `newest` is the last write before the read.
        """
        expected = ours["digest"] or following["replaced"]
        if contents.is_same(expected, read["digest"]):
            return None
        is_own_attempt = ours["by"] == self._me
        if not expected and not is_own_attempt and not newest["is_weights"]:
            return None  # the file is a cache that was deleted and built again, which harms no run
        kind: ClashKind = "replaced" if is_own_attempt else "inherited" if ours["by"] in self._own else "lost"
        was_cut_short = following["follows_at_once"] and expected and read["digest"] and expected[0] < read["digest"][0]
        return Clash(kind, self._shown_as, newest["run"], is_proven=bool(expected) and not was_cut_short)

    def _judge_foreign_read(self, read: Event, writes: list[Line]) -> Clash | None:
        """Returns a `Clash` if this attempt read training state that only other runs wrote, or None.

        A checkpoint is training state. A cache is not, so reading another run's cache is fine.
        """
        newest = writes[-1]
        if self.rewrite:
            is_state = not contents.is_same(self.rewrite["replaced"], contents.digest(self._path))
        else:
            # Treat the file as training state if a run of the same experiment wrote it, and it looks like a checkpoint
            # or its contents differ between runs.
            versions = (write["replaced"] for write in writes if write["replaced"] and not write["follows_at_once"])
            differs = any(not contents.is_same(version, read["digest"]) for version in versions)
            is_checkpoint = newest["is_weights"] or newest["is_saved_again"]
            is_state = newest["experiment"] == self._settings.experiment and (is_checkpoint or differs)
        if not is_state:
            return None
        kind: ClashKind = "lost" if any(write["replaced_original"] for write in writes) else "inherited"
        return Clash(kind, self._shown_as, newest["run"])

    def _is_meant_to_be_shared(self, lines: list[Line]) -> bool:
        """Returns whether runs share the file on purpose, as a table of results or a cache.

        The first attempt to find this out records it in the file's ledger.
        """
        if any("is_meant" in line for line in lines):
            return True
        if self._has_extended_table() or self._has_rebuilt_same_file(lines):
            self._ledger.append({"by": self._me, "is_meant": True})
            return True
        return False

    def _has_extended_table(self) -> bool:
        """Returns whether the attempt read the file and wrote it back with more, as with a results.csv."""
        name = os.path.basename(self._path)
        state = ledger.state_of(self._path)
        if not (self.rewrite and self.rewrite["replaced"] and state) or kinds.looks_like_checkpoint(name):
            return False
        # A file named like results need not grow, since a run may only update its own row.
        if kinds.looks_like_results(name):
            return bool(state[0] >= self.rewrite["replaced"][0] / 2)
        before = self.rewrite["words"]
        now = contents.word_hashes_in(self._path)
        if before is None or now is None or state[0] <= self.rewrite["replaced"][0]:
            return False
        return len(now.intersection(before)) >= _KEPT_SHARE * len(before)

    def _has_rebuilt_same_file(self, lines: list[Line]) -> bool:
        """Returns whether this attempt wrote the same contents as another run had written at this path.

        The other run's version is one that isorun has moved to `displaced/`. If the two match, the file is a cache that
        every run builds alike, and is safe to share.
        """
        moved = (line["displaced"] for line in lines if "displaced" in line and line["run"] != self._settings.run)
        return self.was_written and any(contents.is_same(version, contents.digest(self._path)) for version in moved)

    def _find_overwrite(self, lines: list[Line]) -> Overwrite | None:
        """Returns an `Overwrite` if this attempt replaced another run's version of the file with other contents.

        Only model weights count, and files that the attempt then reads back.
        """
        writes = [line for line in lines if "at" in line]
        for other, own in itertools.pairwise(writes):
            if own["by"] != self._me or other["by"] in self._own or not own["replaced"] or not own["replaced"][0]:
                continue
            is_read_back = any(read["at"] > own["at"] for read in self.reads)
            is_of_value = is_read_back or writes[-1]["is_weights"]
            now = contents.digest(self._path) if is_of_value else None
            was_cut_short = own["follows_at_once"] and now and own["replaced"][0] < now[0]
            if now and not was_cut_short and not contents.is_same(own["replaced"], now):
                return Overwrite(self._shown_as, other["run"], is_read_back)
        return None
