"""`snapshot: true`: a frozen copy of the project's code, in which everything else is a link to the original."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path

from isorun.config.code import entry_hash
from isorun.model.errors import FatalError, describe_os_error
from isorun.model.outcome import CodeInfo
from isorun.model.plan import Experiment, Sweep
from isorun.store.code import git
from isorun.store.code.archive import CodeArchive, hash_of
from isorun.store.code.inspector import CodeInspector
from isorun.store.folder import SNAPSHOTS
from isorun.worker.project_files import SOURCE_SUFFIXES

_LEVELS_ABOVE = 2  # are linked too, so that `../data` is still found
_MOST_LINKS_ABOVE = 1000


class Snapshot:
    """Starts with the same code share one copy. Its links last only as long as the sweep, so that `scp -r` is safe."""

    def __init__(self, sweep: Sweep, inspector: CodeInspector) -> None:
        self.fingerprint, manifest = inspector.fingerprint()
        self.roots = [scanner.root for scanner in inspector.scanners]
        common = Path(os.path.commonpath(self.roots))
        self._top = [common, *common.parents][: _LEVELS_ABOVE + 1][-1]
        self._folder = sweep.output / SNAPSHOTS / self.fingerprint
        self._output, self._git_state = sweep.output, git.commit_and_dirty(sweep.workdir)
        self._links: list[Path] = []
        self.workdir = self._copy_of(sweep.workdir)
        self.copies = {str(root): str(self._copy_of(root)) for root in self.roots}
        self._texts: list[str] = []  # of the files that name the project by its absolute path
        files = {Path(os.path.normpath(sweep.workdir / name)): hash for name, hash in manifest.items()}
        self._files = files
        below = {folder for path in [*files, sweep.workdir / "x"] for folder in path.parents}
        try:
            for folder in sorted(one for one in below if one.is_relative_to(self._top)):
                self._mirror(folder, files, below, CodeArchive(sweep.output))
        except OSError as error:
            self.remove_links()
            raise FatalError(f"the snapshot could not be made: {describe_os_error(error)}") from None

    def locate(self, path: str) -> str:
        """Where the snapshot has this absolute path, or else the path itself."""
        original = Path(os.path.normpath(path))
        is_inside = any(original.is_relative_to(root) for root in self.roots) and not original.is_relative_to(
            self._output
        )
        return str(copy) if is_inside and (copy := self._copy_of(original)).exists() else path

    def describe(self, experiment: Experiment) -> CodeInfo:
        frozen_entry = Path(self.locate(str(experiment.code))) if experiment.code else None
        return CodeInfo(
            *self._git_state, entry_hash(experiment.program, frozen_entry), self.fingerprint, is_snapshot=True
        )

    def editable_installs(self) -> list[Path]:
        """The project's own folders that Python imports from wherever it runs."""
        folders = {Path(folder) for folder in [*sys.path[1:], *_editable_projects()] if "site-packages" not in folder}
        ours = (folder for folder in folders if any(map(folder.is_relative_to, self.roots)))
        own_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return sorted(one for one in ours if str(one) not in own_path and not one.is_relative_to(sys.base_prefix))

    def originals_named(self, texts: Iterable[str]) -> list[Path]:
        """The project's own code and config files, or folders of code, that these texts or its files give in full."""
        starts = "|".join(re.escape(f"{root}/") for root in self.roots)
        named = {
            Path(path) for text in [*texts, *self._texts] for path in re.findall(rf"(?:{starts})[^\s'\",:]+", text)
        }
        frozen = {*self._files, *(file.parent for file in self._files if file.name.endswith(SOURCE_SUFFIXES))}
        return sorted(named & frozen)

    def remove_links(self) -> None:
        for link in filter(Path.is_symlink, self._links):  # a run may have put a file of its own in a link's place
            with contextlib.suppress(OSError):
                link.unlink()

    def _copy_of(self, original: Path) -> Path:
        return self._folder / original.relative_to(self._top)

    def _mirror(self, folder: Path, files: dict[Path, str], folders: set[Path], archive: CodeArchive) -> None:
        if (mirror := self._copy_of(folder)).is_symlink():
            mirror.unlink()  # left by a start that was killed; writing through it would change the project
        mirror.mkdir(parents=True, exist_ok=True)
        is_above = not any(map(folder.is_relative_to, self.roots))
        for original in itertools.islice(_entries_of(folder), _MOST_LINKS_ABOVE if is_above else None):
            copy = mirror / original.name
            if original in folders or original.name in ("__pycache__", ".git"):  # git would take the links for edits
                continue
            if copy.is_symlink():
                copy.unlink()
            if original in files:
                contents = original.read_bytes()
                if any(os.fsencode(root) in contents for root in self.roots):
                    self._texts.append(contents.decode(errors="replace"))
                is_unchanged = hash_of(contents) == files[original]  # since the fingerprint, a moment ago
                _freeze(copy, contents if is_unchanged else archive.file(files[original]), original.stat().st_mode)
            elif not copy.exists():
                copy.symlink_to(original)
                self._links.append(copy)


def _freeze(copy: Path, contents: bytes, mode: int) -> None:
    """A copy that an earlier start made is kept, unless a run has written to it."""
    if not (copy.exists() and copy.read_bytes() == contents):
        copy.unlink(missing_ok=True)
        copy.write_bytes(contents)
    copy.chmod(mode)


def _entries_of(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(PermissionError), os.scandir(folder) as entries:  # as for a cluster's /home
        yield from (Path(entry.path) for entry in entries)


def _editable_projects() -> Iterator[str]:
    for package in importlib.metadata.distributions():
        with contextlib.suppress(ValueError, KeyError):
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            if origin["dir_info"]["editable"] and package.name != "isorun":
                yield urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path)
