"""A process on the sweep's machine that relays a remote node's messages, and copies its files.

To the sweep it looks like a local node: orders go to its stdin, and messages come from its stdout. If the sweep is
killed, this process stays until the node has stopped its runs and their folders and results are fetched.
"""

import contextlib
import io
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import structs

from isorun import boot
from isorun.backends.transfer import loader, project_files
from isorun.backends.transfer.attempt import RemoteAttempt
from isorun.backends.transfer.channel import GREETING, Channel, LinkLost, NodeError
from isorun.backends.transfer.files import NodeFiles
from isorun.backends.transfer.paths import NodePaths, with_texts_changed
from isorun.backends.transfer.sending import Sender
from isorun.backends.transfer.setup import Hello, Setup, Welcome
from isorun.model import messages
from isorun.model.errors import UsageError
from isorun.model.messages import FromNode, ToNode
from isorun.node.streams import MARK
from isorun.store import incoming
from isorun.worker import procs

# The remote `python -c` code: it reads loader.py from stdin and runs it. It avoids quotes, `$`, `!` and backslashes,
# which login shells treat differently.
START_LOADER = "import sys;exec(eval(sys.stdin.buffer.readline()))"

_NODE_FOLDERS = ("backends", "files", "metrics", "model", "node", "policy", "study", "worker")
_EXIT_SECONDS = 5


def main() -> None:
    """Reads a `Setup` from stdin, starts isorun on the remote machine, and relays until its node ends."""
    setup = msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup)
    carrier, incoming_stream, outgoing = _connect(setup)
    link = _Link(setup, Channel(incoming_stream, outgoing))
    threading.Thread(target=link.take_orders, daemon=True).start()
    threading.Thread(target=_send_isorun, args=[outgoing], daemon=True).start()
    while (line := incoming_stream.readline(1 << 16)) and not line.endswith(GREETING):
        print(line.decode(errors="replace").rstrip(), file=sys.stderr, flush=True)
    if line:
        link.serve()
    if link.has_exited.is_set():  # closing the stream tells the remote side to delete its copies and exit
        with contextlib.suppress(OSError):
            outgoing.close()
    if carrier:
        with contextlib.suppress(subprocess.TimeoutExpired):
            carrier.wait(_EXIT_SECONDS)
    os._exit(0)


def _connect(setup: Setup) -> tuple[subprocess.Popen[bytes] | None, IO[bytes], IO[bytes]]:
    """Opens the stream to the node. Returns the ssh process (None under Ray), and the ends to read and to write."""
    if setup.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(setup.socket)
        except OSError:
            sys.exit("isorun: the connection to Ray has ended")
        connection.sendall(setup.request.encode() + b"\n")
        return None, connection.makefile("rb"), connection.makefile("wb")
    me = os.getpid()
    pipe = subprocess.PIPE
    carrier = subprocess.Popen(setup.command, stdin=pipe, stdout=pipe, preexec_fn=lambda: procs.die_with(me))
    assert carrier.stdin and carrier.stdout
    return carrier, carrier.stdout, carrier.stdin


def _send_isorun(outgoing: IO[bytes]) -> None:
    """Sends isorun's own source to the remote machine, so that it need not be installed there."""
    package = Path(boot.__file__).parent
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in [
            *package.glob("*.py"),
            *(path for name in _NODE_FOLDERS for path in (package / name).rglob("*.py")),
        ]:
            archive.writestr(f"isorun/{path.relative_to(package)}", path.read_bytes())
    with contextlib.suppress(OSError):
        source = ascii(Path(loader.__file__).read_text(encoding="utf-8"))
        outgoing.write(f"{source}\n{packed.tell()}\n".encode() + packed.getvalue())
        outgoing.flush()


class _Link:
    """The connection to one remote node. It passes messages both ways, and copies files around each attempt."""

    paths: NodePaths

    def __init__(self, setup: Setup, channel: Channel) -> None:
        self.setup = setup
        self.channel = channel
        self.node = NodeFiles(channel)
        self.sender: Sender | None = None
        self.has_exited = threading.Event()
        self._welcome: Welcome | None = None
        self._attempts: dict[str, RemoteAttempt] = {}
        self._early_messages: list[FromNode] = []  # messages that arrived before the node's `Welcome`
        self._changing = threading.RLock()
        self._printing = threading.Lock()
        self._warned: set[str] = set()
        self._unshipped: list[str] = []
        self._has_left_well = False

    def serve(self) -> None:
        """Greets the node, and relays its messages to the sweep.

        Returns once the node's process has ended and its runs' files have been fetched, or the connection is lost.
        """
        notes: dict[str, Any] = {"message": self._take_message, "exited": self._take_exit}
        listener = threading.Thread(target=self.channel.serve, args=[notes, {}], daemon=True)
        listener.start()
        try:
            self._send_hello()
        except (LinkLost, NodeError, OSError, UsageError) as error:
            print(f"isorun: {error}" if str(error) else "", file=sys.stderr)
            return
        while listener.is_alive() and (self._attempts or not self.has_exited.is_set()):
            listener.join(0.05 if self.has_exited.is_set() else 0.25)
            silence = time.monotonic() - self.channel.heard_at
            if silence > 2 * self.setup.timeout:
                return
            if silence < 1:
                for attempt in list(self._attempts.values()):
                    with contextlib.suppress(OSError):
                        os.utime(attempt.sign_of_life)
        if self._has_left_well and not self._attempts:
            self.emit(messages.NodeGone())

    def take_orders(self) -> None:
        """Passes the sweep's orders from stdin on to the node. When stdin closes, tells the node to exit."""
        decode = msgspec.json.Decoder(ToNode).decode
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                self._take_order(decode(line))
        if not self._welcome:
            os._exit(0)
        for attempt in list(self._attempts.values()):
            attempt.withdraw()
        self.channel.note("hang_up")

    def emit(self, message: FromNode) -> None:
        """Sends a message to the sweep, as if from the node. Each warning is sent only once."""
        if isinstance(message, messages.NodeWarning):
            if message.text in self._warned:
                return
            self._warned.add(message.text)
        data = MARK + msgspec.json.encode(message) + b"\n"
        with self._printing, contextlib.suppress(OSError):
            while data:
                data = data[os.write(1, data) :]

    def pass_on(self, order: ToNode) -> None:
        """Sends an order on to the node as it is."""
        self.channel.note("order", msgspec.json.encode(order) + b"\n")

    def _send_hello(self) -> None:
        """Greets the node, checks that it has the paths that runs need, and learns if it shares our disk."""
        setup = self.setup
        (proof := Path(setup.output, incoming.FOLDER, uuid.uuid4().hex)).parent.mkdir(parents=True, exist_ok=True)
        proof.touch()
        try:
            paths = [*setup.needed_paths, *map(os.path.dirname, setup.doubtful_paths)]
            hello = Hello(setup.start, str(proof), setup.workdir, paths, setup.timeout)
            welcome = msgspec.convert(self.channel.call("hello", hello), Welcome)
        finally:
            proof.unlink(missing_ok=True)
        self.emit(messages.JobGranted(setup.name or welcome.host, setup.job))
        if missing := [path for path in setup.needed_paths if path in welcome.missing_paths]:
            raise NodeError(
                f"it has no {', '.join(missing)}. Absolute paths are the node's own, so make or copy that there"
            )
        self.paths = NodePaths(setup, welcome)
        if welcome.folder:
            self._unshipped = project_files.unshipped_paths(setup)
            self.sender = Sender(setup, self.channel, self.node, self.paths, welcome.folder)
        with self._changing:
            self._welcome = welcome
            for message in self._early_messages:
                self._handle_node_message(message)

    def _take_order(self, order: ToNode) -> None:
        """Passes one of the sweep's orders to the node. An order that needs files copied gets its own thread."""
        if isinstance(order, messages.StartAttempt):
            attempt = self._attempts[order.run_id] = RemoteAttempt(order, self)
            going = [other for other in list(self._attempts.values()) if not other.has_freed]
            if len(going) > 1 or (self._welcome and self._welcome.sharers > 1):
                for other in going:
                    other.was_alone = False
            threading.Thread(target=self._follow_attempt, args=[attempt], daemon=True).start()
        elif isinstance(order, messages.SendFolders):
            threading.Thread(target=self._send_folders, args=[order.attempt], daemon=True).start()
        elif isinstance(order, messages.ExpectRuns):
            launches = (
                structs.replace(run.launch, env=self.paths.variables_there(run.launch.env)) for run in order.upcoming
            )
            upcoming = [
                structs.replace(run, launch=launch) for run, launch in zip(order.upcoming, launches, strict=True)
            ]
            expected = with_texts_changed(messages.ExpectRuns(upcoming), self.paths.there)
            # Skip this order until the project has been sent, since it makes the node start warm workers in the
            # project's folder.
            if not self.sender or self.sender.has_sent_code:
                self.pass_on(expected)
        elif isinstance(order, messages.StopAttempt) and (known := self._attempts.get(order.run_id)):
            if not known.withdraw():
                self.pass_on(order)
        else:
            self.pass_on(order)

    def _send_folders(self, order: messages.StartAttempt) -> None:
        """Copies what a waiting run will need to the node, and then tells the sweep."""
        assert self.sender
        # Ignore errors here. When the attempt starts, it copies whatever is still missing and reports any error.
        with contextlib.suppress(OSError, NodeError, UsageError, LinkLost), self.sender.folders_held(order):
            self.sender.send_code(order, self._raise_if_node_has_exited)
            self.sender.send_output(order, self._raise_if_node_has_exited)
        self.emit(messages.FoldersSent(order.run_id))

    def _raise_if_node_has_exited(self) -> None:
        """Raises LinkLost if the node's process has exited."""
        if self.has_exited.is_set():
            raise LinkLost

    def _follow_attempt(self, attempt: RemoteAttempt) -> None:
        """Runs an attempt to its end on this thread, and reports that end to the sweep."""
        try:
            ended = attempt.run()
        except Exception as error:  # such as a node that answers nonsense
            print(f"isorun: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)
        with self._changing:
            if ended:
                self.emit(ended)
            if self._attempts.get(attempt.order.run_id) is attempt:
                del self._attempts[attempt.order.run_id]

    def _take_message(self, line: bytes) -> None:
        """Decodes and handles a message from the node, or holds it until the node's `Welcome` has arrived."""
        message = msgspec.json.decode(line.partition(MARK)[2], type=FromNode)
        with self._changing:
            if self._welcome:
                self._handle_node_message(message)
            else:
                self._early_messages.append(message)

    def _handle_node_message(self, message: FromNode) -> None:
        """Passes a node's message on to the sweep, adding facts about the machine to `NodeReady`.

        Messages that an attempt or the node has ended are held back until the files have been fetched.
        """
        assert self._welcome
        match message:
            case messages.AttemptEnded():
                if attempt := self._attempts.get(message.run_id):
                    attempt.take_ending(message)
            case messages.ResourcesFreed() if self.sender:
                # Ignore the node's message. `RemoteAttempt` frees the GPUs later, once it has saved what the run wrote
                # in the project.
                pass
            case messages.NodeGone():
                self._has_left_well = True
            case messages.NodeReady():
                lacking = (
                    path for path in self.setup.doubtful_paths if os.path.dirname(path) in self._welcome.missing_paths
                )
                warnings = [*message.warnings, *(f"it has no {path}, which the sweep file names" for path in lacking)]
                name = self.setup.name or self._welcome.host
                sharers = self._welcome.sharers
                warnings += (
                    f"it does not get `{path}`; if runs read that, add it to `ship`" for path in self._unshipped
                )
                python = f"{self._welcome.python}, with " + (
                    f"torch {self._welcome.torch}" if self._welcome.torch else "no torch"
                )
                self.emit(
                    structs.replace(
                        message,
                        node=name,
                        warnings=warnings,
                        sharers=sharers,
                        python=python,
                        has_own_disk=bool(self.sender),
                    )
                )
            case _:
                self.emit(message)

    def _take_exit(self, code: int) -> None:
        """Notes that the node's process has exited, which ends all its attempts."""
        if code:
            print(f"isorun: it ended with {'signal' if code < 0 else 'code'} {abs(code)}", file=sys.stderr, flush=True)
        self.has_exited.set()
        for attempt in list(self._attempts.values()):
            attempt.take_ending(None)
