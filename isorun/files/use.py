"""Creates and reads the log of the files that an attempt opens.

The node creates the log, and each Python process of the attempt appends to it.
"""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from isorun.files import packages
from isorun.files.archive import CodeArchive
from isorun.files.clashes import Event, SharedFile
from isorun.model.file_use import Clash, FileSettings, FileUse, KnownCode, Overwrite, family_of
from isorun.worker.files import kinds

# Once a run has opened so many files with one suffix, such as .json, that they look like a data set, only this many of
# them count as code.
_CONFIGS_BEFORE_DATA = 10


def begin_log(settings: FileSettings, known: KnownCode) -> None:
    """Starts an attempt's log of opened files.

    The first line holds `settings` and `known`, so that `read_log` needs nothing else, even if the node has died.
    """
    CodeArchive(Path(settings.output)).create()
    Path(settings.ledgers).mkdir(mode=0o700, exist_ok=True)
    Path(settings.log).write_bytes(msgspec.json.encode({"settings": settings, "known": known}) + b"\n")


def read_log(log: str, *, has_failed: bool) -> FileUse:
    """Returns what an attempt did with files, from its log. Call it once the attempt's processes are gone."""
    events = list(_events_in(log))
    if not events or "settings" not in events[0]:
        return FileUse()
    settings = msgspec.convert(events[0]["settings"], FileSettings)

    def shown(path: str) -> str:
        return os.fsencode(os.path.relpath(path, settings.workdir)).decode(errors="replace")

    shared = _shared_files(events, settings, shown)
    findings = []
    for file in shared.values():
        # A full disk can be ignored here, since the next write to the journal reports it.
        with contextlib.suppress(OSError):
            findings.append(file.judge(has_failed=has_failed))
            file.close()
    written = {path for path, file in shared.items() if file.was_written}
    code = {shown(path): hash for path, hash in _code(events, settings).items() if path not in written}
    first_python = next((event for event in events if "python" in event), None)
    return FileUse(
        fingerprint=CodeArchive(Path(settings.output)).add_manifest(code),
        code=code,
        environment=kinds.hash_of(os.fsencode(first_python["prefix"])) if first_python else None,
        packages=_packages(events),
        outputs=sorted(shown(path) for path in written if _could_pass_for_code(path, settings)),
        written=sorted({family_of(shown(path)) for path in written if not shared[path].is_meant}),
        read_as_edited=sorted({shown(event["read_as_edited"]) for event in events if "read_as_edited" in event}),
        clashes=[finding for finding in findings if isinstance(finding, Clash)],
        overwrites=[finding for finding in findings if isinstance(finding, Overwrite)],
    )


def _events_in(log: str) -> Iterator[Event]:
    with contextlib.suppress(OSError), open(log, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # skip a line that a kill has cut off
                yield json.loads(line)


def _shared_files(events: list[Event], settings: FileSettings, shown: Callable[[str], str]) -> dict[str, SharedFile]:
    """Returns what the attempt read and wrote of each file that other runs could use too, by path."""
    files: dict[str, SharedFile] = {}
    for event in events:
        if path := event.get("read") or event.get("wrote") or event.get("rewrote"):
            file = files.get(path) or files.setdefault(path, SharedFile(settings, path, shown(path)))
            if "read" in event:
                file.reads.append(event)
            elif "wrote" in event:
                file.was_written = True
            else:
                file.rewrite = file.rewrite or event
    return files


def _code(events: list[Event], settings: FileSettings) -> dict[str, str]:
    """Returns the absolute path of each code file that the attempt used, with its hash at first use."""
    data_suffixes = tuple(event["data_suffix"] for event in events if "data_suffix" in event)
    used: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for event in events:
        if (path := event.get("code")) and path not in used:
            suffix = os.path.splitext(path)[1]
            counts[suffix] += 1
            if suffix not in data_suffixes or suffix == ".py" or counts[suffix] <= _CONFIGS_BEFORE_DATA:
                used[path] = event["hash"]
    known = msgspec.convert(events[0]["known"], KnownCode)
    used = known.certain | used
    for path, hash in known.mentioned.items():
        if path not in used and not _was_rewritten_by_command(path, hash, settings):
            used[path] = hash
    return used


def _was_rewritten_by_command(path: str, hash: str, settings: FileSettings) -> bool:
    """Returns whether a config file that the command names has changed or gone since the run started.

    Python never opened the file as code, so another program probably wrote it. If so, this also deletes the file's copy
    in the snapshot, so that later runs get the file as it is now.
    """
    if not path.endswith(kinds.CONFIG_SUFFIXES) or kinds.hash_of(kinds.read_code(path) or b"") == hash:
        return False
    if settings.snapshot:
        with contextlib.suppress(OSError):
            os.unlink(settings.snapshot + path)
    return True


def _could_pass_for_code(path: str, settings: FileSettings) -> bool:
    """Returns whether a path is an existing file in the project, with a source or config file's suffix."""
    is_in_project = any(Path(path).is_relative_to(root) for root in settings.roots)
    return is_in_project and path.endswith(kinds.SOURCE_SUFFIXES + kinds.CONFIG_SUFFIXES) and os.path.exists(path)


def _packages(events: list[Event]) -> dict[str, str]:
    """Returns the versions of Python and of the packages that the run imported.

    A command may use several Python environments. Where their versions differ, the last to start wins, since a launcher
    starts before the training.
    """
    modules = {event["module"] for event in events if "module" in event}
    pythons = {event["prefix"]: event for event in events if "python" in event}
    found: dict[str, str] = {}
    for event in pythons.values():
        found |= {"python": event["python"], **packages.versions_of(modules, event["installed"])}
    return found
