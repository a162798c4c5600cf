"""Says which code an attempt is about to run."""

import contextlib
import math
import os
import re
import sysconfig
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from isorun.config.code import entry_hash
from isorun.model.outcome import CodeInfo
from isorun.model.plan import Experiment, Sweep, experiments_in
from isorun.store.code import git
from isorun.store.code.archive import CodeArchive, Manifest
from isorun.store.code.scan import LARGEST_SOURCE, Files, FileState, ProjectScanner
from isorun.worker.project_files import SOURCE_SUFFIXES

_GIT_TRUSTED_SECONDS = 5
_MARKS_OF_A_SWEEP_FILE = [re.compile(rb"(?m)^(experiments:|- )"), re.compile(rb"\b(entry|command):")]
_START_OF_AN_EXPORT = re.compile(rb'\[\n\{"id": "[0-9a-f]{12}", "name": ')
_REWRITES_OF_AN_OUTPUT = 10


class _KnownFile(NamedTuple):
    name: str  # relative to the workdir
    state: FileState
    hash: str | None  # None for a file of isorun's own


class CodeInspector:
    """Not safe for two threads at once."""

    def __init__(self, sweep: Sweep, run_outputs: set[str]) -> None:
        """`run_outputs` are files that runs are known to write. It grows while the sweep runs."""
        self._workdir, self._run_outputs, self._archive = sweep.workdir, run_outputs, CodeArchive(sweep.output)
        self._left_out = {str(sweep.output), str(sweep.file)}
        self._entries: set[str] = set()
        self._config_files: set[str] = set()
        self._experiments: set[Experiment] = set()
        self._add_experiments(set(experiments_in(sweep.runs, sweep.searches, sweep.stages)))
        self._scanners: list[ProjectScanner] = []
        self._files: dict[str, _KnownFile] = {}
        self.manifest: Manifest = {}  # of the last fingerprint
        self._fingerprint: str | None = None
        self._last_seen: tuple[Files, set[str]] | None = None  # all that the manifest follows from
        self._scans, self._new = 0, set[str]()
        # By a name without its numbers: the scans that found such a file changed, and the files.
        self._rewrites, self._rewritten = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
        self._git_states: dict[Path, tuple[float, str | None, str | None, bool | None]] = {}

    @property
    def scanners(self) -> list[ProjectScanner]:
        """For the workdir's project, and for any other that holds an entry."""
        if not self._scanners:
            folders = {self._workdir, *(_top_package(Path(entry).parent) for entry in self._entries)}
            roots = {git.repository_of(folder) or folder for folder in folders if folder.is_dir()}
            outermost = (root for root in sorted(roots) if roots.isdisjoint(root.parents))
            self._scanners = [ProjectScanner(root, self._left_out) for root in outermost]
        return self._scanners

    @property
    def has_commands(self) -> bool:
        return any(one.program.kind == "command" for one in self._experiments)

    def fingerprint(self) -> tuple[str, Manifest]:
        """Looks at every file anew, and stores what has changed."""
        found: Files = {}
        for scanner in self.scanners:
            found |= scanner.scan()
        for entry in (self._entries | self._config_files).difference(found):  # whatever its name, size or folder
            with contextlib.suppress(OSError):
                found[entry] = FileState.of(os.stat(entry))
        self._scans += 1
        outputs = self._run_outputs.union(self.files_that_commands_write(_REWRITES_OF_AN_OUTPUT))
        if self._fingerprint and (found, outputs) == self._last_seen:
            return self._fingerprint, self.manifest
        self._last_seen = (found, outputs) if all(state.is_settled for state in found.values()) else None
        files = (self._read(path, state) for path, state in found.items())
        manifest = {file.name: file.hash for file in files if file.hash and file.name not in outputs}
        if manifest != self.manifest or not self._fingerprint:
            self.manifest, self._fingerprint = manifest, self._archive.add_manifest(manifest)
        return self._fingerprint, manifest

    def inspect(self, experiments: set[Experiment]) -> dict[Experiment, CodeInfo]:
        self._add_experiments(experiments)
        fingerprint, _ = self.fingerprint()
        return {one: self._describe(one, fingerprint) for one in experiments}

    def _describe(self, experiment: Experiment, fingerprint: str) -> CodeInfo:
        """Asks git at most every few seconds, or sooner if the code has changed."""
        folder = experiment.code.parent if experiment.code else self._workdir
        asked_at, asked_for, commit, dirty = self._git_states.get(folder, (-math.inf, None, None, None))
        if asked_for != fingerprint or time.monotonic() > asked_at + _GIT_TRUSTED_SECONDS:
            commit, dirty = git.commit_and_dirty(folder)
            self._git_states[folder] = time.monotonic(), fingerprint, commit, dirty
        return CodeInfo(commit, dirty, entry_hash(experiment.program, experiment.code), fingerprint)

    def files_that_commands_write(self, least_rewrites: int = 2) -> list[str]:
        """A command cannot report what it writes. A person edits now and then, but runs rewrite a file each time."""
        least = max(least_rewrites, (self._scans - 1) / 2) if self.has_commands else math.inf
        often = (name for key, scans in self._rewrites.items() if len(scans) >= least for name in self._rewritten[key])
        outputs = (name for name in often if name in self._new or not name.endswith(SOURCE_SUFFIXES))
        return [name for name in outputs if name not in self._run_outputs]

    def _add_experiments(self, experiments: set[Experiment]) -> None:
        new = experiments - self._experiments
        self._config_files |= {os.path.normpath(one.config_file.path) for one in new if one.config_file}
        entries = (one.code for one in new if one.code)
        self._entries |= {os.path.normpath(entry) for entry in entries if _is_the_users_own(entry, self._workdir)}
        self._experiments |= experiments

    def _read(self, path: str, state: FileState) -> _KnownFile:
        if (known := self._files.get(path)) and known.state == state and state.is_settled:
            return known
        name = known.name if known else os.path.relpath(path, self._workdir)
        if self._scans > 1 and (not known or known.state.version != state.version):
            self._rewrites[_without_numbers(name)].add(self._scans)
            self._rewritten[_without_numbers(name)].add(name)
            self._new |= set() if known else {name}
        hash = None
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if name not in self._run_outputs and not _is_isoruns_own(path, contents := file.read()):
                hash = self._archive.add_file(contents, state.mode)
        self._files[path] = _KnownFile(name, state, hash)
        return self._files[path]


def _without_numbers(name: str) -> str:
    """Runs often put their seed or a param into the name of what they write."""
    return name if name.endswith(SOURCE_SUFFIXES) else re.sub(r"\d[\d.e-]*(?<!\.)", "#", name)


def _is_isoruns_own(path: str, contents: bytes) -> bool:
    """Exported results, or another sweep file. That may also hold tokens, which are never saved."""
    if path.endswith(".json"):
        return bool(_START_OF_AN_EXPORT.match(contents))
    return path.endswith((".yaml", ".yml")) and all(mark.search(contents) for mark in _MARKS_OF_A_SWEEP_FILE)


def _is_the_users_own(entry: Path, workdir: Path) -> bool:
    """Rather than an installed module, or a program such as the interpreter."""
    if {"site-packages", "dist-packages"} & {*entry.parts} or entry.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    is_script = entry.is_relative_to(workdir) and entry.is_file() and entry.stat().st_size <= LARGEST_SOURCE
    return entry.name.endswith(SOURCE_SUFFIXES) or (is_script and not entry.is_symlink())


def _top_package(folder: Path) -> Path:
    """The folder that a package is imported from, or else the folder itself."""
    return next(one for one in (folder, *folder.parents) if not (one / "__init__.py").exists())
