"""Classifies files as code, config, checkpoint or results, and hashes and archives code files.

Both the worker and the sweep's main process use these rules.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat

# fmt: off
SOURCE_SUFFIXES = (
    ".py", ".pyx", ".pxd", ".sh", ".bash", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".rs", ".jl", ".R", ".lua",
)
# A file with one of these suffixes can be a config or a prompt, but also data, a run's output or an API key.
TEXT_SUFFIXES = (".txt", ".xml")
CONFIG_SUFFIXES = (
    ".yaml", ".yml", ".json", ".json5", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".args", ".flags",
    ".hocon", ".properties", ".prototxt", ".pbtxt", ".jinja", ".jinja2", ".j2", *TEXT_SUFFIXES,
)
# fmt: on
DATA_OR_CONFIG_SUFFIXES = (".json", *TEXT_SUFFIXES)
# The files that Python itself reads, and which a snapshot can therefore replace.
SERVED_SUFFIXES = (".py", *CONFIG_SUFFIXES)
TENSOR_SUFFIXES = (".pt", ".pth", ".bin", ".tar", ".pkl", ".tmp")
# The suffixes of two empty marker files. One of them beside a file's copy in the snapshot means that the file is a
# config, and not data. WAS_READ marks a JSON file that a run has read unchanged. IS_CONFIG marks a JSON file that
# `isorun run` saved, or a file that a command passes as a config.
WAS_READ = ".read"
IS_CONFIG = ".config"
LARGEST_SOURCE = 4 << 20
LARGEST_CONFIG = 256 << 10

_MARKS_OF_A_SWEEP_FILE = (rb"""(?m)\bexperiments["']?\s*:|^- |^\[""", rb"""\b(entry|command)["']?\s*:""")
_CHECKPOINT_NAME = (
    r"(?i)ckpt|checkpoint|model|weights|optim|state|snapshot|last|latest|best|epoch|resume|\.safetensors$"
)
_CONFIG_NAME = r"(?i)conf|cfg|setting|param|option|arg|hyper|default"
# Text files are more often data than JSON files are, so only a whole word counts: `large.txt` has no `arg`.
_CONFIG_WORD = (
    r"(?i)(?<![a-z])(conf|config|configuration|cfg|setting|h?param|option|opt|arg|flag|prompt|template)"
    r"s?(file)?(?![a-z])"
)
_TABLE_NAME = r"(?i)result|metric|score|summary|leaderboard|\.(csv|tsv|xlsx|md)$"


def in_real_folder(name: str) -> str:
    """Returns a file's absolute path with symlinks resolved in its folders, but not in its own name."""
    folder, base = os.path.split(os.path.abspath(name))
    return os.path.join(os.path.realpath(folder), base)


def hash_of(contents: bytes) -> str:
    """Returns the hash under which a file is archived. It is the same whichever line endings a checkout has."""
    return hashlib.sha256(contents.replace(b"\r\n", b"\n")).hexdigest()[:16]


def read_code(path: str) -> bytes | None:
    """Returns a code or config file's contents. None if it is gone, too large to be one, or a sweep file."""
    largest = LARGEST_CONFIG if path.endswith(CONFIG_SUFFIXES) else LARGEST_SOURCE
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > largest:
            return None
        # Open by descriptor, to get the real file and not the snapshot's copy.
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            contents = file.read()
    except OSError:
        return None
    # Never archive a sweep file, since its `env` may hold API keys.
    if path.endswith((".yaml", ".yml", ".json")) and all(re.search(mark, contents) for mark in _MARKS_OF_A_SWEEP_FILE):
        return None
    return contents


def is_private(path: str, top: str, umask: int) -> bool:
    """Returns whether a file's contents must stay out of the code archive and of exports.

    That is so if the group or others cannot read it, as after `chmod 600`, although `umask` would let them read a new
    file. A folder between the file and `top` that they cannot enter counts too. Plain text files are always private,
    since API keys are often kept in them.
    """
    if path.endswith(TEXT_SUFFIXES):
        return True
    with contextlib.suppress(OSError):
        if ~os.stat(path).st_mode & 0o044 & ~umask:
            return True
        folder = os.path.dirname(os.path.realpath(path))
        while not os.path.join(top, "").startswith(os.path.join(folder, "")):
            if ~os.stat(folder).st_mode & 0o011 & ~umask:
                return True
            folder = os.path.dirname(folder)
    return False


def may_archive(path: str, top: str, umask: int) -> bool:
    """Returns whether it is allowed to copy a file to the code archive: it must exist and not be private.

    A deleted file is refused because its permissions can no longer be checked.
    """
    return os.path.lexists(path) and not is_private(path, top, umask)


def save_once(path: str, contents: bytes) -> None:
    """Writes a copy that only its owner can read, unless it is there already."""
    if os.path.exists(path):
        return
    partial = f"{path}.{os.getpid()}.partial"
    with contextlib.suppress(OSError):  # if the disk is full, the next write to the journal fails too and reports it
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(contents)
            os.replace(partial, path)
        except OSError:
            os.unlink(partial)


def looks_like_checkpoint(name: str) -> bool:
    return bool(re.search(_CHECKPOINT_NAME, name))


def looks_like_config(name: str) -> bool:
    return bool(re.search(_CONFIG_NAME, name))


def has_config_word(name: str) -> bool:
    """Returns whether a path or a flag has a whole word such as `config` or `prompt`."""
    return bool(re.search(_CONFIG_WORD, name))


def may_be_data(path_in_project: str) -> bool:
    """Returns whether a JSON or text file may be data rather than config, as a tokenizer's vocabulary is."""
    if path_in_project.endswith(TEXT_SUFFIXES):
        return not has_config_word(path_in_project)
    return path_in_project.endswith(".json") and not looks_like_config(path_in_project)


def looks_like_results(name: str) -> bool:
    return bool(re.search(_TABLE_NAME, name))
