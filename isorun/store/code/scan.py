"""Lists a project's code and config files, without walking its data."""

import contextlib
import itertools
import operator
import os
import time
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from isorun.store.code import git
from isorun.store.journal import NAME as JOURNAL
from isorun.worker.project_files import CONFIG_SUFFIXES, SOURCE_SUFFIXES

MOST_FILES = 20_000
LARGEST_SOURCE = 4 << 20

_LARGEST_CONFIG = 256 << 10
_SUFFIXES = SOURCE_SUFFIXES + CONFIG_SUFFIXES
# A folder with no source file below it holds data once its entries weigh this much. Most weigh 1.
_WEIGHT_OF_DATA, _WEIGHT_OF_JSON = 999, 5
_MOST_NEW_CONFIGS = 100  # more than a person adds during one sweep
_MOST_ENTRIES = 200_000
_TOOL_FOLDERS = {"__pycache__", "node_modules", "site-packages", "wandb", "mlruns", "lightning_logs", "multirun"}
# A folder that holds one of these is an environment, or the output of isorun or Hydra.
_MARKS_OF_NO_CODE = {"pyvenv.cfg", "conda-meta", JOURNAL, ".hydra"}

# Any write to a file changes this, and so does a new, renamed or deleted entry of a folder.
_version_of = operator.attrgetter("st_mtime_ns", "st_ctime_ns", "st_size", "st_ino")


class FileState(NamedTuple):
    version: object
    mode: int
    is_settled: bool  # another write would change its version

    @classmethod
    def of(cls, status: os.stat_result) -> "FileState":
        # A write within one tick of the file system's clock leaves the times as they are.
        is_settled = time.time() > status.st_ctime + (0.02 if status.st_ctime_ns % 10**9 else 2)
        return cls(_version_of(status), status.st_mode, is_settled)


Files = dict[str, FileState]  # by absolute path


class _Listing(NamedTuple):
    """One folder, without what is below it."""

    files: Files
    subfolders: list[str]
    weight: int
    has_source: bool
    entries: int
    versions: dict[str, object]  # of the folder and each file that may be code. Empty if they could hide a change

    def is_current(self) -> bool:
        try:
            return bool(self.versions) and [*map(_version_of, map(os.stat, self.versions))] == [*self.versions.values()]
        except OSError:
            return False


class ProjectScanner:
    """What it finds to be data or ignored it remembers, and never looks at again."""

    def __init__(self, root: Path, left_out: set[str]) -> None:
        self.root, self.is_too_large = root, False
        self._is_repository = os.path.lexists(root / ".git")
        self._skipped = set(left_out)
        self._known: set[str] = set()
        self._listings: dict[str, _Listing] = {}
        self._new_configs = self._entries = 0

    def scan(self) -> Files:
        found: Files = {}
        self._entries = 0
        self._visit(str(self.root), found)
        if not self._known.issuperset(found):
            self._admit(sorted(found.keys() - self._known), found)
        return found

    def _visit(self, folder: str, found: Files) -> int:
        """Returns how much it looks like data, which is 0 for a folder with any source file below it."""
        files_before = len(found)
        if not (listing := self._listings.get(folder)) or not listing.is_current():
            listing = self._listings[folder] = self._read_folder(folder)
        files, subfolders, weight, has_source, entries, _ = listing
        found |= files
        self._entries += entries
        for subfolder in subfolders:
            if not has_source and weight >= _WEIGHT_OF_DATA:
                break
            self.is_too_large |= (is_full := len(found) >= MOST_FILES or self._entries >= _MOST_ENTRIES)
            below = 1 if is_full else self._visit(subfolder, found)
            # One folder of pictures beside a package does not make their parent data, but three do.
            weight, has_source = weight + min(below, _WEIGHT_OF_DATA // 3), has_source or not below
        if has_source:
            return 0
        if weight >= _WEIGHT_OF_DATA:
            self._skip(folder)
            for path in list(itertools.islice(found, files_before, None)):
                del found[path]
        return weight + 1

    def _read_folder(self, folder: str) -> _Listing:
        is_root = folder == str(self.root)
        candidates, subfolders, weight, has_source, count = [], [], 0, is_root, 0
        own_status = _stat(folder)  # first, so that an entry which is added meanwhile changes it
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for count, entry in enumerate(itertools.islice(entries, MOST_FILES), 1):
                name = entry.name
                weight += _WEIGHT_OF_JSON if name.endswith(".json") else 1
                if (name in _MARKS_OF_NO_CODE and not is_root) or (weight >= _WEIGHT_OF_DATA and not has_source):
                    self._skip(folder)
                    return _Listing({}, [], 0 if name in _MARKS_OF_NO_CODE else weight, False, count, {})
                if name[0] == "." or entry.path in self._skipped:
                    continue
                if name.endswith(_SUFFIXES):
                    candidates.append(entry.path)
                    has_source = has_source or name.endswith(SOURCE_SUFFIXES)
                elif _may_hold_code(entry, self.root):
                    subfolders.append(entry.path)
        statuses = {folder: own_status} | {path: _stat(path) for path in candidates}
        states = {path: FileState.of(status) for path, status in statuses.items() if status}
        files = {path: states[path] for path, status in statuses.items() if status and _is_code(path, status)}
        is_certain = len(states) == len(statuses) and all(state.is_settled for state in states.values())
        versions = {path: state.version for path, state in states.items() if is_certain}
        return _Listing(files, sorted(subfolders), weight, has_source, count, versions)

    def _skip(self, path: str) -> None:
        self._skipped.add(path)
        self._listings.pop(os.path.dirname(path), None)

    def _admit(self, new: list[str], found: Files) -> None:
        """Drops those of the new files that are ignored, or are most likely the runs' output."""
        prefix, is_first_scan = os.path.join(self.root, ""), not self._known
        holders = map(Path, {os.path.dirname(path.removeprefix(prefix)) for path in new})
        folders = {str(folder) for holder in holders for folder in (holder, *holder.parents)} - {"."}
        asked = [*folders, *(path.removeprefix(prefix) for path in new)]
        if self._is_repository:
            for path in git.ignored(self.root, _outside_links(self.root, asked, folders)):
                self._skip(prefix + path)
        for path in new:
            self._new_configs += (is_new_config := not is_first_scan and not path.endswith(SOURCE_SUFFIXES))
            if path in self._skipped or (is_new_config and self._new_configs > _MOST_NEW_CONFIGS):
                self._skip(path)
                del found[path]
            else:
                self._known.add(path)


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _is_code(path: str, status: os.stat_result) -> bool:
    largest = LARGEST_SOURCE if path.endswith(SOURCE_SUFFIXES) else _LARGEST_CONFIG
    return S_ISREG(status.st_mode) and status.st_size <= largest


def _outside_links(root: Path, paths: list[str], folders: set[str]) -> list[str]:
    """git refuses to answer for any path if one lies behind a link, or in a repository of its own."""
    closed = tuple(f"{one}/" for one in folders if (root / one).is_symlink() or os.path.lexists(root / one / ".git"))
    return [path for path in paths if not path.startswith(closed)]


def _may_hold_code(entry: os.DirEntry[str], root: Path) -> bool:
    if entry.name in _TOOL_FOLDERS or entry.name.endswith(".egg-info"):
        return False
    if not entry.is_symlink():
        return entry.is_dir()
    # A linked package is code. Any other link is most likely data, or leads to what is scanned anyway.
    target = Path(os.path.realpath(entry))
    is_apart = not target.is_relative_to(root) and not Path(entry).parent.resolve().is_relative_to(target)
    return is_apart and os.path.exists(target / "__init__.py")
