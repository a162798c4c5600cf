"""Which project files are copied to a node, and which absolute paths must already exist there."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from isorun.backends.transfer.files import FileInfo, Listing, info_of
from isorun.backends.transfer.setup import Setup
from isorun.model.errors import UsageError
from isorun.model.params import texts_in
from isorun.model.plan import Sweep, experiments_in
from isorun.model.units import GIB, show_size
from isorun.store.code import git, project

MAX_BYTES = GIB
MAX_FILES = 100_000
_MAX_PATHS = 1000
_ABSOLUTE = re.compile(r"(?:[\w.+-]+=)?(/[^/\s{}*?:,][^{}*?:,\n]*)")


def list_project(root: Path, setup: Setup) -> Listing:
    """Returns the files to copy to a node: those that git tracks or does not ignore, and those in `ship`.

    `ship` is the sweep file's list of extra paths to copy. Raises UsageError above MAX_BYTES or MAX_FILES.
    """
    listing: Listing = {}
    # The sweep file is not sent, since its `env` may hold API keys.
    ship = setup.ship
    left_out = [setup.output, *filter(None, [setup.file])]
    size = 0
    skipped = tuple(os.path.join(path, "") for path in left_out)
    for path in _paths_in(root, [Path(path) for path in ship if Path(path).is_relative_to(root)]):
        if f"{path}/".startswith(skipped) or not (info := _as_shipped(path, root, ship)):
            continue
        if (name := os.path.relpath(path, root)) not in listing:
            listing[name], size = info, size + info.size
        if size > MAX_BYTES or len(listing) > MAX_FILES:
            raise UsageError(_too_large_message(root, listing))
    return listing


def _paths_in(root: Path, ship: list[Path]) -> Iterator[str]:
    """Yields the paths of the project's files that git does not ignore, and of those under `ship`."""
    listed = git.not_ignored(root) if os.path.lexists(root / ".git") else []
    for path in (root / name for name in listed):
        # git lists a submodule only as a folder.
        yield from _walk(path, is_asked_for=False) if _is_folder(path) else [str(path)]
    if not listed:
        yield from _walk(root, is_asked_for=False)
    for path in ship:
        yield from _walk(path, is_asked_for=True) if path.is_dir() else [str(path)]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _walk(top: Path, *, is_asked_for: bool) -> Iterator[str]:
    """Yields the paths under a folder.

    Files that git ignores and folders that tools made are skipped, unless `is_asked_for` says that the sweep file's
    `ship` lists this folder.
    """
    if not is_asked_for and os.path.lexists(top / ".git") and (listed := git.not_ignored(top)):
        for path in (top / name for name in listed):
            yield from _walk(path, is_asked_for=False) if _is_folder(path) else [str(path)]
        return
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if is_asked_for or not project.is_made_by_a_tool(Path(parent, name))]
        yield from (os.path.join(parent, name) for name in (*folders, *names))


def _as_shipped(path: str, root: Path, ship: Sequence[str]) -> FileInfo | None:
    """Returns the FileInfo that a project file will have on the node.

    A link to a path outside the project stays a link to that absolute path. If `ship` names the link, what it points to
    is copied instead.
    """
    info = info_of(os.path.realpath(path) if path in ship else path)
    if not info or info.kind != "link":
        return info
    target = os.path.normpath(os.path.join(os.path.dirname(path), info.target))
    is_inside = Path(target).is_relative_to(root)
    return info._replace(target=os.path.relpath(target, os.path.dirname(path)) if is_inside else target)


def _too_large_message(root: Path, listing: Listing) -> str:
    """Returns the error text for a project that is too large to copy, which names its largest part."""
    sizes: dict[str, int] = {}
    for name, info in listing.items():
        top = name.partition("/")[0]
        sizes[top] = sizes.get(top, 0) + info.size + MAX_BYTES // MAX_FILES
    limit = f"{show_size(MAX_BYTES)} or {MAX_FILES:,} files"
    fix = "Have git ignore data, put that on the nodes yourself, and name it by its absolute path"
    return (
        f"{root} is past the limit of {limit} for a node's copy, mostly by `{max(sizes, key=sizes.__getitem__)}`. {fix}"
    )


def named_texts(sweep: Sweep) -> list[str]:
    """Returns the strings in a sweep file that may be paths."""
    texts = dict.fromkeys(sweep.env.values())
    for experiment in experiments_in(sweep.runs, sweep.searches, sweep.stages):
        own = [experiment.program.target, *experiment.program.words, experiment.cwd, experiment.python or ""]
        texts |= dict.fromkeys([*own, *experiment.env.values()])
    settings = [run.params for run in sweep.runs] + [search.fixed for search in sweep.searches]
    settings += (point for stage in sweep.stages for point in stage.points)
    for text in texts_in(settings):
        if len(texts) < _MAX_PATHS:
            texts[text] = None
    return [text for text in texts if text and "\0" not in text]


def outside_paths(texts: Sequence[str], copied: Sequence[str]) -> list[str]:
    """Returns the absolute paths among the texts that lie in none of the copied folders."""
    paths = (found[1] for text in texts if (found := _ABSOLUTE.fullmatch(text)))
    return sorted({path for path in paths if not any(Path(path).is_relative_to(folder) for folder in copied)})


def unshipped_paths(setup: Setup) -> list[str]:
    """Returns the project's files that the sweep file names, but that are not sent to nodes."""
    shipped = {f"{root}/{name}" for root in setup.roots for name in list_project(Path(root), setup)}
    folders = {str(parent) for path in shipped for parent in Path(path).parents}
    links = tuple(os.path.join(path, "") for path in shipped if os.path.islink(path))
    names = (text.rpartition("=")[2].removeprefix("{workdir}/") for text in setup.texts)
    found = []
    for name in names:
        path = os.path.normpath(Path(setup.workdir, name))
        is_ours = not os.path.isabs(name) and os.path.exists(path) and not Path(path).is_relative_to(setup.output)
        if is_ours and path not in shipped and path not in folders and not path.startswith(links):
            found.append(name)
    return found
