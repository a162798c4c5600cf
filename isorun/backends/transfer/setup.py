"""What the two sides tell each other at the start."""

from msgspec import Struct


class Setup(Struct, frozen=True):
    """From the sweep to its side of a node. It goes by stdin, where no other user can see it."""

    name: str | None  # None for the machine's own
    job: str  # "ssh" or "ray"
    command: list[str]  # that carries the stream
    socket: str | None  # or else the Ray bridge's, which first gets `request`
    request: str
    start: str  # tells this start of the sweep from any other
    file: str | None
    output: str
    workdir: str
    roots: list[str]
    ship: list[str]
    needed_paths: list[str]  # absolute ones that the file names, and that the sweep's machine has
    doubtful_paths: list[str]  # and those that it does not
    texts: list[str]  # of the file, which may name paths in the project
    timeout: float
    keeps_folders: bool  # of runs that have ended well, since a stage may need them


class Hello(Struct, frozen=True):
    start: str
    proof: str  # a file that the node sees only if the folder is shared
    workdir: str
    paths: list[str]
    timeout: float


class Welcome(Struct, frozen=True):
    host: str
    folder: str | None  # for its copies. None if the folder is shared
    python: str
    torch: str | None  # its version
    variables: dict[str, str]  # its own PATH and PYTHONPATH
    missing_paths: list[str]
    sharers: int  # how many such nodes its machine has room for
