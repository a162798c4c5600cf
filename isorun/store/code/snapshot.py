"""`snapshot: true`: keeps a private copy of the project's code for as long as the sweep runs.

worker/files/snapshot.py serves a file from it once the original has been edited.
"""

import itertools
import os
import re
import shlex
from collections.abc import Container
from pathlib import Path

from isorun.model.errors import FatalError, describe_os_error
from isorun.model.plan import Sweep, experiments_in
from isorun.store.code import git, project
from isorun.store.folder import SNAPSHOT, remove_scratch
from isorun.worker.files import kinds
from isorun.worker.files.snapshot import edited_copy

MOST_FILES = 20_000
_SHELLS = ("sh", "bash", "dash", "zsh")


class Snapshot:
    def __init__(self, sweep: Sweep, roots: list[Path], run_outputs: Container[str]) -> None:
        """`run_outputs` are the files that runs are known to write, relative to the workdir."""
        self.folder = str(sweep.output / SNAPSHOT)
        self.git_state = git.commit_and_dirty(sweep.workdir)
        experiments = experiments_in(sweep.runs, sweep.searches, sweep.stages)
        named = [project.own_code(experiment, sweep.workdir) for experiment in experiments]
        named += (experiment.config_file.path for experiment in experiments if experiment.config_file)
        found = list(itertools.islice(itertools.chain(*map(project.files_to_keep, roots)), MOST_FILES + 1))
        self.is_partial = len(found) > MOST_FILES
        try:
            self.remove()
            os.mkdir(self.folder, 0o700)
            for path in dict.fromkeys(map(project.in_real_folder, filter(None, [*named, *found]))):
                if os.path.relpath(path, sweep.workdir) not in run_outputs and not path.is_relative_to(sweep.output):
                    self._keep(path)
        except OSError as error:
            self.remove()
            raise FatalError(f"the snapshot could not be made: {describe_os_error(error)}") from None

    def locate(self, path: Path) -> Path:
        """Returns the path from which to read a file, or a folder of code, as runs get it."""
        copy = Path(self.folder + str(project.in_real_folder(path)))
        return copy if copy.exists() else path

    def command_for(self, words: list[str], cwd: str) -> list[str]:
        """Returns a command in which a shell script that has been edited runs as it was, and under its own name."""
        has_shell = os.path.basename(words[0]) in _SHELLS and len(words) > 1
        script = words[1] if has_shell else words[0]
        if os.sep not in script and not has_shell:
            return words
        if not (copy := edited_copy(self.folder, os.path.join(cwd, script))):
            return words
        text = Path(copy).read_bytes()
        first_line = text.partition(b"\n")[0].decode(errors="replace")
        shell = words[:1] if has_shell else first_line.removeprefix("#!").split()
        if not any(os.path.basename(word) in _SHELLS for word in shell):
            return words
        # Scripts find their folder by this variable, which is empty under -c.
        to_run = f"{copy}.run"
        kinds.save_once(to_run, re.sub(rb"\$\{BASH_SOURCE(\[0\])?|\$BASH_SOURCE\b", _as_first_word, text))
        return [*shell, "-c", f'eval "$(cat {shlex.quote(to_run)})"', *words[has_shell:]]

    def remove(self) -> None:
        remove_scratch(Path(self.folder))

    def _keep(self, path: Path) -> None:
        if (contents := kinds.read_code(str(path))) is not None:
            copy = Path(self.folder + str(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.touch(mode=0o600)
            copy.write_bytes(contents)


def _as_first_word(variable: re.Match[bytes]) -> bytes:
    return b"${0" if variable[0].startswith(b"${") else b"$0"
