"""Asks git about a project. Without git, or outside a repository, the answers are empty or None."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

_ANSWER_SECONDS = 5
_LISTING_SECONDS = 600


def commit_and_dirty(folder: Path) -> tuple[str | None, bool | None]:
    """Returns the current commit, and whether tracked files have uncommitted changes.

    Both are None if git finds no commit.
    """
    lines = _run_git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "(initial)")
    return (None, None) if commit == "(initial)" else (commit, any(not line.startswith("#") for line in lines))


def repository_of(folder: Path) -> Path | None:
    """Returns the top folder of the git repository that holds `folder`, or None.

    A repository above `folder` does not count if it is the home folder or `/`, or if it ignores `folder`.
    """
    top = next((above for above in (folder, *folder.parents) if os.path.lexists(above / ".git")), None)
    if top is None or top == folder:
        return top
    return None if top in (Path.home(), Path("/")) or ignored(top, [str(folder.relative_to(top))]) else top


def ignored(repository: Path, paths: Iterable[str]) -> set[str]:
    """Returns the paths that git ignores. A tracked file, or a folder that holds one, is never among them."""
    return set(_run_git(repository, "check-ignore", "-z", "--stdin", stdin="\0".join(paths)).split("\0")) - {""}


def listed(repository: Path) -> list[str]:
    """Returns the tracked and untracked files, including ignored files but not ignored folders.

    An untracked folder is listed as one path, without its contents.
    """
    tracked_and_new = _run_git(
        repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--directory"
    )
    ignored_ones = _run_git(repository, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    # Keep ignored files, such as a local.yaml, but not ignored folders.
    ignored_files = (path for path in ignored_ones.split("\0") if not path.endswith("/"))
    return [path for path in [*tracked_and_new.split("\0"), *ignored_files] if path]


def not_ignored(repository: Path) -> list[str]:
    """Returns each file that git tracks or would track. A submodule is listed as one path."""
    listed = _run_git(
        repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard", seconds=_LISTING_SECONDS
    )
    return [path.rstrip("/") for path in listed.split("\0") if path]


def _run_git(folder: Path, *words: str, stdin: str = "", seconds: float = _ANSWER_SECONDS) -> str:
    command = ["git", "--no-optional-locks", *words]
    try:
        done = subprocess.run(command, cwd=folder, input=os.fsencode(stdin), capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)
