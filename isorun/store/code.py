"""Says which code an attempt ran."""

import math
import subprocess
import time
from pathlib import Path

from isorun.config.code import entry_hash
from isorun.model.outcome import CodeInfo
from isorun.model.plan import Experiment

_GIT_STATUS = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
_TRUSTED_SECONDS = 5


class CodeInspector:
    """Asks git at most every few seconds for each file, or sooner if the file itself has changed."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._known: dict[Path | None, tuple[float, CodeInfo]] = {}

    def inspect(self, experiment: Experiment) -> CodeInfo:
        file, hash_now = experiment.code, entry_hash(experiment.program, experiment.code)
        taken, code = self._known.get(file, (-math.inf, CodeInfo()))
        if code.entry_hash != hash_now or time.monotonic() > taken + _TRUSTED_SECONDS:
            code = CodeInfo(*_git_state(file.parent if file else self._workdir), hash_now)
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
