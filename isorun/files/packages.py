"""Finds the installed packages that some modules belong to."""

import functools
import os
from collections.abc import Collection, Iterator
from importlib import metadata
from pathlib import Path

from isorun.study.code_versions import package_name


def versions_of(modules: Collection[str], installed: dict[str, list[str]]) -> dict[str, str]:
    """Returns the version of each package that provides one of the modules.

    `installed` maps each site-packages folder to the metadata folders that it held when the run began, such as
    `torch-2.4.0.dist-info`.
    """
    versions: dict[str, str] = {}
    for site, folders in installed.items():
        for folder in folders:
            name, _, rest = folder.rpartition(".")[0].partition("-")
            if rest and name != "isorun" and not _modules_of(site, folder).isdisjoint(modules):
                versions.setdefault(package_name(name), rest.partition("-")[0])
    return versions


@functools.cache
def _modules_of(site: str, folder: str) -> frozenset[str]:
    """Returns the top-level modules of the package whose metadata is in `site/folder`.

    If the metadata lists none, the package's own name is taken as its only module.
    """
    name = folder.partition("-")[0]
    # If the package was upgraded after the run began, its metadata folder is gone. Use the new version's, which most
    # likely lists the same modules.
    for path in [
        Path(site, folder),
        *([] if os.path.exists(f"{site}/{folder}") else Path(site).glob(f"{name}-*-info")),
    ]:
        if modules := frozenset(_listed_modules(metadata.PathDistribution(path))):
            return modules
    return frozenset([name])


def _listed_modules(package: metadata.Distribution) -> Iterator[str]:
    if declared := package.read_text("top_level.txt"):
        yield from declared.split()
        return
    for line in (package.read_text("RECORD") or "").splitlines():
        first = line.partition(",")[0].partition("/")[0]
        if not first.endswith(("-info", ".pth")) and first not in ("..", "__pycache__"):
            yield first.partition(".")[0]
