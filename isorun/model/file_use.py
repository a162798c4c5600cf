"""What an attempt did with files outside its own folder. Paths are relative to the workdir."""

import re
from typing import Literal

from msgspec import Struct

ClashKind = Literal[
    "replaced",  # the attempt saved a file, and read it back after another run had replaced it
    "inherited",  # the attempt began from a file that another run had left
    "lost",  # another run overwrote a file that the attempt needed: its parent run's, or the user's original
]


class FileSettings(Struct, frozen=True):
    """What each Python process of an attempt needs to log the files that it opens. Paths are absolute."""

    log: str
    ledgers: str
    archive: str
    snapshot: str | None
    workdir: str
    roots: list[str]  # the project's top folders
    output: str
    run_dir: str
    umask: int
    run: str
    experiment: str
    # The next three fields hold the names of attempts, in the form `<run id>@<start time>`.
    attempt: str
    earlier_attempts: list[str]  # attempts of the same run, whose files count as its own
    ancestors: list[str]
    began: str  # a file whose modification time marks the start of the attempt
    named_by_shell: list[str] = []  # files that the attempt's shell script may write


class KnownCode(Struct, frozen=True):
    """Files that count as an attempt's code even if Python never opens them, such as a shell script.

    Both fields map an absolute path to the file's hash.
    """

    certain: dict[str, str] = {}  # the attempt's entry or script, and its `config_file`
    mentioned: dict[str, str] = {}  # files named in its command or shell script, which could be inputs or outputs


class Clash(Struct, frozen=True, omit_defaults=True):
    """An attempt has read a file that another run wrote, so its result may not be its own."""

    kind: ClashKind
    path: str
    other_run: str | None  # the run that wrote the file. None if the writer was not a run of this sweep
    is_proven: bool = True  # whether the other run's version of the file is known to have other contents
    # If the other run had ended by this time, it cannot have been writing the file, and the clash is dismissed.
    unless_ended_by: float | None = None


class Overwrite(Struct, frozen=True, omit_defaults=True):
    """A run replaced another run's checkpoint, with no harm to its own result."""

    path: str
    other_run: str
    is_read_back: bool  # the run that replaced the file also reads it back, so another run's write could harm that run


class FileUse(Struct, frozen=True, omit_defaults=True):
    """The code and packages that an attempt used, and what it did with files that runs share."""

    fingerprint: str | None = None  # a hash of `code`, both its paths and its hashes
    code: dict[str, str] = {}  # path → hash
    environment: str | None = None  # a hash that tells one Python installation from another
    packages: dict[str, str] = {}  # name → version
    outputs: list[str] = []  # files that the attempt wrote, although they look like code
    written: list[str] = []  # files written outside its folder, each as `family_of` gives it
    read_as_edited: list[str] = []  # files that were read with later edits, not as the snapshot has them
    clashes: list[Clash] = []
    overwrites: list[Overwrite] = []


def attempt_name(run_id: str, started_at: float) -> str:
    """Returns a name that is unique to an attempt.

    It has the start time, since `--fresh` reuses ids and attempt numbers.
    """
    return f"{run_id}@{started_at:.3f}"


def family_of(path: str) -> str:
    """Returns a pattern shared by paths that differ only in a number, such as `ckpt-100.pt` and `ckpt-200.pt`."""
    return re.sub(r"\d+", "#", path)
