"""Finds a project's top folders, and the code and config files in them that a snapshot copies."""

import contextlib
import itertools
import os
import re
import sysconfig
from collections import Counter, deque
from collections.abc import Container, Iterator
from pathlib import Path

from isorun.model.plan import Experiment, Sweep, experiments_in
from isorun.store.code import git
from isorun.store.journal import NAME as JOURNAL
from isorun.worker.files import kinds
from isorun.worker.files.kinds import CONFIG_SUFFIXES, LARGEST_SOURCE, SERVED_SUFFIXES, SOURCE_SUFFIXES

MAX_FILES = 20_000
SHELL_SUFFIXES = (".sh", ".bash")
_KEPT_SUFFIXES = SERVED_SUFFIXES + SHELL_SUFFIXES
_MAX_ENTRIES = 200_000
_MAX_IN_A_FOLDER = 2000
# A folder's JSON or text files of one suffix are skipped as data if there are more than this many. Its subfolders are
# skipped too if there are more than this many and the folder has no Python file.
_DATA_SET = 100
_MAX_TEXT_FILES = 1000  # if the project has more text files than this, only those named like configs are kept
_NAME_OF_A_LOG = re.compile(r"(?i)(^|[^a-z]|std)(logs?|out|output|err|results?|metrics)([^a-z]|$)")
_TOOL_FOLDERS = {"__pycache__", "node_modules", "site-packages", "wandb", "mlruns", "lightning_logs", "multirun"}
# A folder that holds one of these is an environment, or the output of isorun or Hydra.
_MARKS_OF_NO_CODE = ("pyvenv.cfg", "conda-meta", JOURNAL, ".hydra")


def roots_of(sweep: Sweep) -> list[Path]:
    """Returns the project's top folders.

    These are the workdir and the import folder of each experiment's script, each replaced by its git repository if it
    has one. A folder inside another is left out.
    """
    by_code = {experiment.code: experiment for experiment in experiments_in(sweep.runs, sweep.searches, sweep.stages)}
    entries = filter(None, (own_code(experiment, sweep.workdir) for experiment in by_code.values()))
    folders = {sweep.workdir, *(_top_package(entry.parent) for entry in entries)}
    roots = {git.repository_of(folder) or folder for folder in folders if folder.is_dir()}
    return [root for root in sorted(roots) if roots.isdisjoint(root.parents)]


def own_code(experiment: Experiment, workdir: Path) -> Path | None:
    """Returns the path of an experiment's entry or script.

    Returns None if it has none, or if that is an installed module or a program such as Python.
    """
    if not (entry := experiment.code):
        return None
    if {"site-packages", "dist-packages"} & {*entry.parts} or entry.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    is_script = entry.is_relative_to(workdir) and entry.is_file() and entry.stat().st_size <= LARGEST_SOURCE
    is_own = entry.name.endswith(SOURCE_SUFFIXES) or (is_script and not entry.is_symlink())
    return in_real_folder(entry) if is_own else None


def in_real_folder(path: Path) -> Path:
    """Returns a file's absolute path with its folder's links resolved, as workers record it."""
    return Path(kinds.in_real_folder(str(path)))


def read_files(sweep: Sweep, run_outputs: Container[str]) -> tuple[dict[Path, bytes], bool]:
    """Returns the contents of the files that a snapshot keeps, and whether there were too many files.

    `run_outputs` are left out: they are the files that runs are known to write, relative to the workdir.
    """
    experiments = experiments_in(sweep.runs, sweep.searches, sweep.stages)
    named = [own_code(experiment, sweep.workdir) for experiment in experiments]
    named += (experiment.config_file.path for experiment in experiments if experiment.config_file)
    found = list(itertools.islice(itertools.chain(*map(files_to_keep, roots_of(sweep))), MAX_FILES + 1))
    files = {}
    for path in dict.fromkeys(map(in_real_folder, filter(None, [*named, *found]))):
        is_output = os.path.relpath(path, sweep.workdir) in run_outputs or path.is_relative_to(sweep.output)
        if not is_output and (contents := kinds.read_code(str(path))) is not None:
            files[path] = contents
    return files, len(found) > MAX_FILES


def files_to_keep(root: Path) -> Iterator[Path]:
    """Yields the project's Python, shell and config files.

    A file that this misses is not in the snapshot, so later runs see edits to it. isorun still warns that the code
    changed.
    """
    listed = git.listed(root) if os.path.lexists(root / ".git") else []
    paths = [root / path for path in listed] or [root]
    files = [path for path in paths if path.name.endswith(_KEPT_SUFFIXES)]
    # git lists a submodule, a linked package and an untracked folder each as one path.
    folders = [path for path in paths if not path.suffix and _may_hold_code(path, root)] if listed else [root]
    files += _walk(folders, root)
    configs = Counter((path.parent, path.suffix) for path in files if path.suffix in CONFIG_SUFFIXES)
    files = [
        path
        for path in files
        if path.suffix not in kinds.DATA_OR_CONFIG_SUFFIXES or configs[path.parent, path.suffix] <= _DATA_SET
    ]
    unclear = {
        path for path in files if path.suffix in kinds.TEXT_SUFFIXES and kinds.may_be_data(str(path.relative_to(root)))
    }
    has_too_many = len(unclear) > _MAX_TEXT_FILES
    for path in files:
        if path not in unclear or not (has_too_many or _NAME_OF_A_LOG.search(path.name)):
            yield path


def _walk(folders: list[Path], root: Path) -> Iterator[Path]:
    """Yields the project's files, upper folders first, since code is usually there. It skips folders of data."""
    waiting = deque(folders)
    seen = 0
    while waiting and seen < _MAX_ENTRIES:
        folder = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _MAX_IN_A_FOLDER))
            seen += len(entries)
            yield from (Path(entry.path) for entry in entries if entry.name.endswith(_KEPT_SUFFIXES))
            subfolders = [Path(entry.path) for entry in entries if entry.is_dir()]
            if len(subfolders) <= _DATA_SET or any(entry.name.endswith(".py") for entry in entries):
                waiting += (path for path in subfolders if _may_hold_code(path, root))


def is_made_by_a_tool(folder: Path) -> bool:
    """Returns whether a folder is an environment, a cache, or the output of isorun or a tracker."""
    if folder.name in _TOOL_FOLDERS or folder.name.startswith("."):
        return True
    return any(os.path.lexists(folder / mark) for mark in _MARKS_OF_NO_CODE)


def _may_hold_code(folder: Path, root: Path) -> bool:
    if not folder.is_dir() or is_made_by_a_tool(folder):
        return False
    if not folder.is_symlink():
        return True
    # Follow a symlink only if it leads to a Python package outside the project. Any other most likely leads to data, or
    # to files that are listed anyway.
    target = folder.resolve()
    is_apart = not target.is_relative_to(root) and not folder.parent.resolve().is_relative_to(target)
    return is_apart and os.path.exists(target / "__init__.py")


def _top_package(folder: Path) -> Path:
    """Returns the folder that a package is imported from, or else the folder itself."""
    return next(above for above in (folder, *folder.parents) if not (above / "__init__.py").exists())
