"""Says which code an attempt ran."""

import hashlib
import math
import subprocess
import time
from pathlib import Path

from isorun.model.outcome import CodeInfo
from isorun.model.plan import Experiment

_GIT_STATUS = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
_TRUSTED_SECONDS = 5
_LARGEST_SCRIPT = 16 << 20


def file_hash(path: Path) -> str | None:
    """The same whichever line endings a checkout has."""
    try:
        with path.open("rb") as file:
            return hashlib.sha256(file.read(_LARGEST_SCRIPT).replace(b"\r\n", b"\n")).hexdigest()[:16]
    except OSError:
        return None


def entry_hash_of(experiment: Experiment) -> str | None:
    if experiment.program.pickled:
        return experiment.program.pickled.code_hash
    return file_hash(experiment.code) if experiment.code else None


class CodeStamps:
    """Asks git at most every few seconds for each file, or sooner if the file itself has changed."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._known: dict[Path | None, tuple[float, CodeInfo]] = {}

    def of(self, experiment: Experiment) -> CodeInfo:
        file, entry_hash = experiment.code, entry_hash_of(experiment)
        taken, code = self._known.get(file, (-math.inf, CodeInfo()))
        if code.entry_hash != entry_hash or time.monotonic() > taken + _TRUSTED_SECONDS:
            code = CodeInfo(*_git_state(file.parent if file else self._workdir), entry_hash)
            self._known[file] = time.monotonic(), code
        return code


def _git_state(folder: Path) -> tuple[str | None, bool | None]:
    try:
        status = subprocess.run(_GIT_STATUS, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None, None
    lines = status.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "(initial)")
    return (None, None) if commit == "(initial)" else (commit, any(not line.startswith("#") for line in lines))
