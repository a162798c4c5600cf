"""Keeps a private copy of the project's code during a sweep, so that edits do not reach its runs.

It is made for `snapshot: true`, and for an experiment with a `code` key. Once a file has been edited,
worker/files/snapshot.py makes runs open its copy instead.
"""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from isorun.model.errors import FatalError, SweepError, describe_os_error
from isorun.model.history import SweepHistory
from isorun.model.params import Params
from isorun.model.plan import Experiment, Sweep
from isorun.store.code import git, kept, project
from isorun.store.folder import SNAPSHOT, remove_scratch
from isorun.worker.files import kinds
from isorun.worker.files.snapshot import edited_copy

# JSON files with these names do not count as configs: tokenizers write them from compiled code, so isorun cannot see
# that a run made them.
_OF_A_TOKENIZER = re.compile(r"(?i)token|vocab|bpe")
_FLAG = re.compile(r"[\w-]+")  # matches a flag or a param's name, but not a path such as configs/a.yaml
_SHELLS = ("sh", "bash", "dash", "zsh")


class Snapshot:
    """Copies of the project's code files, which runs read in place of files that have been edited."""

    def __init__(self, folder: Path, files: Mapping[Path, bytes], *, is_of_a_call: bool = False) -> None:
        """Saves copies of `files` under `folder`.

        For an `isorun run` call, JSON files are marked as configs, so that runs read the copy. Users often edit a
        config straight after one call, to prepare the next call.
        """
        self.folder = str(folder)
        self.git_state: tuple[str | None, bool | None] = None, None
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(exist_ok=True)
        for path, contents in files.items():
            copy = Path(self.folder + str(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.touch(mode=0o600)
            copy.write_bytes(contents)
            if is_of_a_call and path.suffix == ".json" and not _OF_A_TOKENIZER.search(path.name):
                Path(f"{copy}{kinds.IS_CONFIG}").touch()

    def locate(self, path: Path) -> Path:
        """Returns the path of the snapshot's copy of a file or folder, or the path itself if it has none."""
        copy = Path(self.folder + str(project.in_real_folder(path)))
        return copy if copy.exists() else path

    def mark_configs_among(self, arguments: list[str], params: Params, cwd: str) -> None:
        """Has runs read the copy of each file that is passed as a config, as in `--config lego.txt` or `@lego.txt`."""
        flags = [*itertools.pairwise(arguments), *(word.partition("=")[::2] for word in arguments), *params.items()]
        names = [
            value for flag, value in flags if flag == "-c" or (_FLAG.fullmatch(flag) and kinds.has_config_word(flag))
        ]
        names += (word[1:] for word in arguments if word.startswith("@"))
        for name in names:
            if isinstance(name, str) and name.endswith(kinds.DATA_OR_CONFIG_SUFFIXES) and "\0" not in name:
                copy = self.folder + kinds.in_real_folder(os.path.join(cwd, name))
                if os.path.isfile(copy):
                    kinds.save_once(copy + kinds.IS_CONFIG, b"")

    def why_not_as_it_was(self, mentioned: Iterable[str]) -> str | None:
        """Returns an error message if a shell script in `mentioned` has been edited since the snapshot.

        A shell would run the edited script, but the run would be recorded as having used the old one.
        """
        for path in mentioned:
            if path.endswith(project.SHELL_SUFFIXES) and edited_copy(self.folder, path):
                return (
                    f"{os.path.basename(path)} has been edited since the call, and a shell would read it as it is now"
                )
        return None

    def command_for(self, words: list[str], cwd: str) -> list[str]:
        """Returns the command, changed to run the snapshot's copy if its shell script has been edited.

        The script still sees its original path as `$0`.
        """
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
        # Scripts find their own folder through $BASH_SOURCE, which is empty under `bash -c`, so replace it with $0.
        to_run = f"{copy}.run"
        kinds.save_once(to_run, re.sub(rb"\$\{BASH_SOURCE(\[0\])?|\$BASH_SOURCE\b", _as_dollar_zero, text))
        return [*shell, "-c", f'eval "$(cat {shlex.quote(to_run)})"', *words[has_shell:]]


class Snapshots:
    """The code snapshots that one isorun process makes for a sweep. It is not safe for two threads at once."""

    def __init__(self, sweep: Sweep, history: SweepHistory) -> None:
        self._sweep = sweep
        self._history = history
        self._folder = sweep.output / SNAPSHOT
        # The snapshots, by the `code` key of the experiments that use them. The one for `snapshot: true` has the key
        # None.
        self._made: dict[str | None, Snapshot] = {}

    def take_of_today(self) -> bool:
        """Takes the snapshot for `snapshot: true`, of the project's files as they are now.

        Returns False if the project has too many files for all to be kept.
        """
        files, is_partial = project.read_files(self._sweep, self._history.run_outputs)
        try:
            self._made[None] = Snapshot(self._folder / "today", files)
        except OSError as error:
            raise FatalError(f"the snapshot could not be made: {describe_os_error(error)}") from None
        self._made[None].git_state = git.commit_and_dirty(self._sweep.workdir)
        return not is_partial

    def of(self, experiment: Experiment) -> Snapshot | None:
        """Returns the snapshot that an experiment's runs use, or None if they use the files as they are."""
        return self._made.get(experiment.kept_code)

    def restore(self, experiment: Experiment) -> str | None:
        """Unpacks the saved code that an experiment's `code` key names, if any.

        Returns an error message if that fails.
        """
        if not (code := experiment.kept_code):
            return None
        try:
            if code not in self._made:
                self._made[code] = Snapshot(
                    self._folder / code, kept.read_saved_code(self._sweep, code), is_of_a_call=True
                )
                self._made[code].git_state = kept.git_state_of(self._sweep.output, code)
        except LookupError as error:
            fix = "delete its `code` line to run today's"
            return f"the output folder no longer has this experiment's code, and {error.args[0]} has changed; {fix}"
        except (OSError, SweepError) as error:
            return f"its code could not be unpacked: {error}"
        return None

    def remove(self) -> None:
        remove_scratch(self._folder)


def _as_dollar_zero(variable: re.Match[bytes]) -> bytes:
    return b"${0" if variable[0].startswith(b"${") else b"$0"
