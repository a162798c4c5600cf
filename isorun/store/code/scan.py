"""Lists a project's code and config files, without walking its data."""

import contextlib
import itertools
import os
from pathlib import Path
from stat import S_ISREG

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

Stats = dict[str, os.stat_result]  # by absolute path


class ProjectScanner:
    """What it finds to be data or ignored it remembers, and never looks at again."""

    def __init__(self, root: Path, left_out: set[str]) -> None:
        self.root, self.is_too_large = root, False
        self._is_repository = os.path.lexists(root / ".git")
        self._skipped = set(left_out)
        self._known: set[str] = set()
        self._new_configs = self._entries = 0

    def scan(self) -> Stats:
        found: Stats = {}
        self._entries = 0
        self._visit(str(self.root), found)
        if new := found.keys() - self._known:
            self._admit(sorted(new), found)
        return found

    def _visit(self, folder: str, found: Stats) -> int:
        """Returns how much it looks like data, which is 0 for a folder with any source file below it."""
        is_root, files_before = folder == str(self.root), len(found)
        subfolders, weight, has_source = self._read_folder(folder, found, is_root=is_root)
        for subfolder in sorted(subfolders):
            if not has_source and weight >= _WEIGHT_OF_DATA:
                break
            self.is_too_large |= (is_full := len(found) >= MOST_FILES or self._entries >= _MOST_ENTRIES)
            below = 1 if is_full else self._visit(subfolder, found)
            # One folder of pictures beside a package does not make their parent data, but three do.
            weight, has_source = weight + min(below, _WEIGHT_OF_DATA // 3), has_source or not below
        if has_source:
            return 0
        if weight >= _WEIGHT_OF_DATA:
            self._skipped.add(folder)
            for path in list(itertools.islice(found, files_before, None)):
                del found[path]
        return weight + 1

    def _read_folder(self, folder: str, found: Stats, *, is_root: bool) -> tuple[list[str], int, bool]:
        """Adds its own files to `found`. Returns its subfolders, its weight, and whether it holds source."""
        subfolders, files, weight, has_source = [], [], 0, is_root
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MOST_FILES):
                name, self._entries = entry.name, self._entries + 1
                weight += _WEIGHT_OF_JSON if name.endswith(".json") else 1
                if (name in _MARKS_OF_NO_CODE and not is_root) or (weight >= _WEIGHT_OF_DATA and not has_source):
                    self._skipped.add(folder)
                    return [], 0 if name in _MARKS_OF_NO_CODE else weight, False
                if name[0] == "." or entry.path in self._skipped:
                    continue
                if name.endswith(_SUFFIXES):
                    files.append(entry)
                    has_source = has_source or name.endswith(SOURCE_SUFFIXES)
                elif _may_hold_code(entry, self.root):
                    subfolders.append(entry.path)
        for entry in files:
            try:
                status = entry.stat()
            except OSError:
                continue
            is_small = status.st_size <= _LARGEST_CONFIG
            if S_ISREG(status.st_mode) and (
                is_small or (entry.name.endswith(SOURCE_SUFFIXES) and status.st_size <= LARGEST_SOURCE)
            ):
                found[entry.path] = status
        return subfolders, weight, has_source

    def _admit(self, new: list[str], found: Stats) -> None:
        """Drops those of the new files that are ignored, or are most likely the runs' output."""
        prefix, is_first_scan = os.path.join(self.root, ""), not self._known
        folders = {str(above) for path in new for above in Path(path.removeprefix(prefix)).parents} - {"."}
        asked = [*folders, *(path.removeprefix(prefix) for path in new)]
        if self._is_repository:
            self._skipped |= {
                prefix + path for path in git.ignored(self.root, _outside_links(self.root, asked, folders))
            }
        for path in new:
            self._new_configs += (is_new_config := not is_first_scan and not path.endswith(SOURCE_SUFFIXES))
            if path in self._skipped or (is_new_config and self._new_configs > _MOST_NEW_CONFIGS):
                self._skipped.add(path)
                del found[path]
            else:
                self._known.add(path)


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
