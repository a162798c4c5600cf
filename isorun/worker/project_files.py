"""What a run does with the project's own files: which it writes, and which it reads despite a snapshot."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from isorun.worker import client

# fmt: off
SOURCE_SUFFIXES = (
    ".py", ".pyx", ".pxd", ".sh", ".bash", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".rs", ".jl", ".R", ".lua",
)
# fmt: on
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".json5", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin")

_MOST_REPORTED = 1000
_LATEST_KEPT = 20
_WRITING = os.O_WRONLY | os.O_RDWR
_ISORUN = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def follow_writes(output: str, report: Callable[[str], None]) -> Callable[[], list[str]]:
    """Reports each file that looks like code, but that the run itself writes outside the output folder.

    Gives a way to ask for the paths of any kind that it wrote to last, the newest first.
    """
    seen: set[str] = set()
    latest: deque[str] = deque(maxlen=_LATEST_KEPT)
    suffixes, writing, output = SOURCE_SUFFIXES + CONFIG_SUFFIXES, _WRITING, os.path.join(output, "")
    absolute, as_text = os.path.realpath, os.fsdecode  # the hook may run while Python shuts down

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" and event != "os.rename" and event != "os.mkdir":  # this runs very often
            return
        try:
            if event == "open" and not args[2] & writing:
                return
            latest.appendleft(name := as_text(args[event == "os.rename"]))
            if name.endswith(suffixes) and len(seen) < _MOST_REPORTED:
                path = absolute(name)
                if path not in seen and not path.startswith(output):
                    seen.add(path)
                    report(path)
        except Exception:  # an error here would fail the training's own call
            pass

    def last_written() -> list[str]:
        with contextlib.suppress(OSError):  # its working folder may be gone
            return [os.path.abspath(name) for name in latest.copy() if name != os.devnull]
        return []

    sys.addaudithook(hook)
    return last_written


def follow_reads(frozen_roots: dict[str, str]) -> None:
    """Warns if a run that has a snapshot reads one of the project's own config files, of which there is a copy."""
    warned: set[str] = set()

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event != "open":
            return
        try:
            if args[2] & _WRITING or not (path := os.fsdecode(args[0])).endswith(CONFIG_SUFFIXES) or path in warned:
                return
            copies = (copy + path[len(root) :] for root, copy in frozen_roots.items() if path.startswith(f"{root}/"))
            if any(os.path.isfile(copy) and os.path.realpath(copy) == copy for copy in copies):
                warned.add(path)
                fix = "make that path relative, or begin it with {workdir}"
                client.warn(
                    "snapshot_bypassed", f"it read {path} and not the snapshot's copy, and so sees edits; {fix}"
                )
        except Exception:
            pass

    sys.addaudithook(hook)


def check_imports(frozen_roots: list[str], output: str) -> None:
    """Warns if a run that has a snapshot imported the project's own files."""
    if packages := _imported_from(frozen_roots, output):
        names, fix = ", ".join(packages[:5]), "put the folder that holds it in `env`, as in PYTHONPATH: src"
        cause = "through an editable install or an absolute path"
        client.warn("snapshot_bypassed", f"it imported {names} from the project and not the snapshot, {cause}; {fix}")


def _imported_from(folders: list[str], output: str) -> list[str]:
    inside = tuple(os.path.join(folder, "") for folder in folders)
    elsewhere = tuple(
        os.path.join(os.path.realpath(folder), "") for folder in (output, _ISORUN, os.path.dirname(os.__file__))
    )
    found = set()
    for name, module in list(sys.modules.items()):
        file = object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, type(sys)) else None
        if isinstance(file, str) and file.startswith(inside) and not file.startswith(elsewhere):
            found |= set() if f"{os.sep}site-packages{os.sep}" in file else {name.partition(".")[0]}
    return sorted(found)
