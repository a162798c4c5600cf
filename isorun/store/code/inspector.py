"""Works out, before an attempt starts, which code files it will use.

The attempt's processes log any others as they open them.
"""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from isorun.config.code import entry_hash
from isorun.files.archive import CodeArchive, Manifest, current_umask
from isorun.model.file_use import KnownCode
from isorun.model.outcome import CodeInfo
from isorun.model.plan import Experiment, Sweep
from isorun.store.code import git, project
from isorun.store.code.snapshot import Snapshots
from isorun.worker.files import kinds

_GIT_TRUSTED_SECONDS = 5
_MAX_MENTIONED = 100
_PATH = re.compile(r"[\w./+-]+\.\w+")


class ExpectedCode(NamedTuple):
    """The code that an attempt will run, as far as that is known before it starts."""

    info: CodeInfo
    files: Manifest  # the files that its fingerprint covers
    known: KnownCode


class CodeInspector:
    """Works out which code an attempt will run. It is not safe for two threads at once."""

    def __init__(self, sweep: Sweep, snapshots: Snapshots) -> None:
        self._snapshots = snapshots
        self.umask = current_umask()
        self.archive = CodeArchive(sweep.output)
        self._workdir = sweep.workdir
        self._output = sweep.output
        self._git_states: dict[Path, tuple[float, tuple[str | None, bool | None]]] = {}
        self._entry_hashes: dict[Path | None, str | None] = {}

    def as_runs_get(self, experiment: Experiment, path: Path) -> Path:
        """Returns the path of a file's copy in the experiment's snapshot, or `path` if there is no copy."""
        snapshot = self._snapshots.of(experiment)
        return snapshot.locate(path) if snapshot else path

    def inspect(self, experiment: Experiment, command: list[str], cwd: str, used_before: Iterable[str]) -> ExpectedCode:
        """Returns the code that an attempt is expected to use.

        `used_before` names the code files of the run's earlier attempts. They are hashed too, since those attempts'
        metrics count only if the files are unchanged.
        """
        snapshot = self._snapshots.of(experiment)
        entry = project.own_code(experiment, self._workdir)
        config = project.in_real_folder(experiment.config_file.path) if experiment.config_file else None
        certain = self._hashes((path, self.as_runs_get(experiment, path)) for path in (entry, config) if path)
        mentioned = self._hashes((path, path) for path in self._mentioned(command, cwd) if str(path) not in certain)
        earlier = (Path(os.path.normpath(self._workdir / name)) for name in used_before)
        expected = mentioned | self._hashes((path, self.as_runs_get(experiment, path)) for path in earlier) | certain
        files = {os.path.relpath(path, self._workdir): hash for path, hash in expected.items()}
        own_hash = entry_hash(experiment.program, experiment.code and self.as_runs_get(experiment, experiment.code))
        commit, dirty = snapshot.git_state if snapshot else self._git_state(experiment, own_hash)
        info = CodeInfo(commit, dirty, own_hash, self.archive.add_manifest(files), is_snapshot=bool(snapshot))
        return ExpectedCode(info, files, KnownCode(certain, mentioned))

    def _hashes(self, files: Iterable[tuple[Path, Path]]) -> dict[str, str]:
        """Archives files, and returns each one's hash by its path.

        `files` holds pairs: the path in the project, and the path to read, which can be a snapshot's copy.
        """
        hashes = {}
        for path, read_from in files:
            if (contents := kinds.read_code(str(read_from))) is not None:
                hashes[str(path)] = self.archive.add_file(str(path), contents, self._workdir, self.umask)
        return hashes

    def _mentioned(self, command: list[str], cwd: str) -> Iterator[Path]:
        """Yields the non-Python scripts and the configs named in a command, or in the shell scripts it names."""
        texts = [(word, cwd) for word in command]
        seen = set[Path]()
        for text, folder in texts:
            for name in _PATH.findall(text):
                # In `$(dirname "$0")/a.yaml` the name found is `/a.yaml`, so also look beside the script.
                paths = (Path(cwd, name), Path(folder, name.lstrip("/")))
                if not name.endswith(kinds.SOURCE_SUFFIXES + kinds.CONFIG_SUFFIXES) or name.endswith(".py"):
                    continue
                for path in map(project.in_real_folder, filter(os.path.isfile, paths)):
                    if name.endswith(kinds.TEXT_SUFFIXES) and not path.is_relative_to(self._workdir):
                        # Skip a text file outside the project, since it could hold a secret such as an API key.
                        continue
                    if path not in seen and len(seen) < _MAX_MENTIONED and not path.is_relative_to(self._output):
                        seen.add(path)
                        yield path
                        if name.endswith(project.SHELL_SUFFIXES):
                            texts.append(
                                ((kinds.read_code(str(path)) or b"").decode(errors="replace"), str(path.parent))
                            )

    def _git_state(self, experiment: Experiment, entry: str | None) -> tuple[str | None, bool | None]:
        """Returns the git commit, and whether there are uncommitted changes.

        The answer is cached for a few seconds, unless `entry`, the hash of the experiment's script, has changed.
        """
        folder = experiment.code.parent if experiment.code else self._workdir
        asked_at, state = self._git_states.get(folder, (-math.inf, (None, None)))
        has_changed = self._entry_hashes.get(experiment.code, entry) != entry
        self._entry_hashes[experiment.code] = entry
        if has_changed or time.monotonic() > asked_at + _GIT_TRUSTED_SECONDS:
            state = git.commit_and_dirty(folder)
            self._git_states[folder] = time.monotonic(), state
        return state
