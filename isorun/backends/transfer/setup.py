"""The messages that set up a transfer: `Setup` to `sweep_side`, `Hello` to the node, `Welcome` back."""

from msgspec import Struct


class Setup(Struct, frozen=True):
    """The settings that the sweep gives its `sweep_side` process.

    They are sent on stdin, since other users could read a command line.
    """

    name: str | None  # None to use the machine's host name
    job: str  # "ssh" or "ray"
    command: list[str]  # starts the process that carries the stream, such as ssh
    # For Ray, in place of `command`: the path of the Unix socket that `ray/bridge.py` listens on. `request` is the
    # first line sent to that socket.
    socket: str | None
    request: str
    start: str  # a unique id for this start of the sweep
    file: str | None
    output: str
    workdir: str
    roots: list[str]
    ship: list[str]
    needed_paths: list[str]  # absolute paths in the sweep file that exist here; a node that lacks one is refused
    # Absolute paths in the sweep file that do not exist here; a node that lacks their parent folder gets a warning.
    doubtful_paths: list[str]
    texts: list[str]  # the sweep file's strings, which may name paths in the project
    timeout: float
    keeps_folders: bool  # keep finished runs' folders on the node, since a stage may need them


class Hello(Struct, frozen=True):
    """The sweep's first message to an ssh or Ray node."""

    start: str
    proof: str  # a new file in the output folder; if the node sees it, the two machines share a disk
    workdir: str
    paths: list[str]
    timeout: float


class Welcome(Struct, frozen=True):
    """The node's answer to `Hello`, which describes its machine."""

    host: str
    folder: str | None  # where the node keeps its copies. None if it shares the sweep's disk, and needs none
    python: str
    torch: str | None  # the node's version of torch
    variables: dict[str, str]  # the node's own PATH and PYTHONPATH
    missing_paths: list[str]
    sharers: int  # how many nodes of this size Ray can put on the machine; 1 for ssh
