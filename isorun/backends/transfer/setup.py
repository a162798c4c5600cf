"""What the two sides tell each other at the start."""

from msgspec import Struct


class Setup(Struct, frozen=True):
    """The settings that the sweep gives its transfer process. They go by stdin, where no other user can see them."""

    name: str | None  # None to use the machine's host name
    job: str  # "ssh" or "ray"
    command: list[str]  # starts the process that carries the stream, such as ssh
    socket: str | None  # or else the Ray bridge's socket, which first gets `request`
    request: str
    start: str  # a unique id for this start of the sweep
    file: str | None
    output: str
    workdir: str
    roots: list[str]
    ship: list[str]
    needed_paths: list[str]  # absolute paths that the file names, and that the sweep's machine has
    doubtful_paths: list[str]  # absolute paths that the file names, and that the sweep's machine lacks
    texts: list[str]  # the sweep file's strings, which may name paths in the project
    timeout: float
    keeps_folders: bool  # keep finished runs' folders on the node, since a stage may need them


class Hello(Struct, frozen=True):
    start: str
    proof: str  # a file that the node sees only if the folder is shared
    workdir: str
    paths: list[str]
    timeout: float


class Welcome(Struct, frozen=True):
    host: str
    folder: str | None  # where the node keeps its copies. None if the folder is shared
    python: str
    torch: str | None  # the node's version of torch
    variables: dict[str, str]  # the node's own PATH and PYTHONPATH
    missing_paths: list[str]
    sharers: int  # how many such nodes fit on its machine
