"""Handles one remote attempt from the sweep's machine: sends its files, starts it, fetches results.

Each attempt has a thread of its own.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import structs

from isorun.backends.transfer import project_files, project_writes
from isorun.backends.transfer.channel import Channel, LinkLost, NodeError
from isorun.backends.transfer.fetching import Fetcher
from isorun.backends.transfer.files import NodeFiles
from isorun.backends.transfer.paths import NodePaths, with_texts_changed
from isorun.backends.transfer.sending import Sender
from isorun.backends.transfer.setup import Setup
from isorun.model.errors import UsageError, describe_os_error
from isorun.model.messages import AttemptEnded, FromNode, NodeFault, NodeWarning, ResourcesFreed, StartAttempt, ToNode
from isorun.model.units import show_size
from isorun.store import incoming

_LOG_SECONDS = 0.25
_CHECKPOINT_SECONDS = 180.0
_RETRY_SECONDS = 10.0
_USUAL_FETCH_SECONDS = 0.5  # if fetching a run's folder takes longer, the next run gets the GPU meanwhile
_LARGEST_ENDING = 16 << 20


class Link(Protocol):
    """What a `RemoteAttempt` needs from the connection to its node."""

    setup: Setup
    channel: Channel
    node: NodeFiles
    paths: NodePaths
    sender: Sender | None  # None if the node shares the sweep's disk
    has_exited: threading.Event  # set once the node's process has exited

    def emit(self, message: FromNode) -> None:
        """Sends a message to the sweep, as if from the node."""

    def pass_on(self, order: ToNode) -> None:
        """Sends an order to the node as it is."""


class _Withdrawn(Exception):
    """The attempt was stopped, or its node has exited, before it was sent to that node."""


class RemoteAttempt:
    """One attempt on an ssh or Ray node, as the sweep's machine handles it."""

    def __init__(self, order: StartAttempt, link: Link) -> None:
        self.order = order
        self._link = link
        self.sign_of_life = incoming.sign_of_life(Path(link.setup.output), order.run_id)
        self._fetcher = Fetcher(order, link.setup.output, link.channel, link.node, link.paths)
        self._starting = threading.Lock()
        self.was_alone = True  # no other attempt has run on the same machine at the same time as this one
        self.has_freed = False
        self._has_started = self._is_withdrawn = False
        self._ended: AttemptEnded | None = None
        self._is_over = threading.Event()
        self._is_probe = bool(order.hooks.probe_steps)

    def withdraw(self) -> bool:
        """Cancels the attempt if it has not been sent to the node yet. Returns whether it was cancelled."""
        with self._starting:
            self._is_withdrawn = not self._has_started
        return self._is_withdrawn

    def take_ending(self, ended: AttemptEnded | None) -> None:
        """Notes how the attempt ended. `ended` is None if the node's process died without reporting that."""
        self._ended = self._ended or ended
        self._is_over.set()

    def run(self) -> AttemptEnded | None:
        """Sends the attempt's files, starts it, waits for it to end, and fetches its folder.

        Returns how it ended, or None if the node died or the connection was lost before that was reported.
        """
        id = self.order.run_id
        try:
            with self._link.sender.folders_held(self.order) if self._link.sender else contextlib.nullcontext():
                self._start()
                ended = self._follow_until_fetched() if self._link.sender else self._is_over.wait() and self._ended
            self._delete_files_on_node(ended or None)
            return ended or None
        except _Withdrawn:
            return AttemptEnded.never_started(id)
        except (OSError, NodeError, UsageError) as error:
            why = describe_os_error(error) if isinstance(error, OSError) else str(error)
            self._link.emit(NodeFault(f"a run's files could not be moved: {why}"))
            if self._has_started:
                self._is_over.wait()  # wait for the sweep to stop this attempt
            return AttemptEnded(run_id=id, stop_reason="stop")
        except LinkLost:
            return None
        finally:
            if self._is_over.is_set() or not self._has_started:
                self.sign_of_life.unlink(missing_ok=True)

    def _raise_if_withdrawn(self) -> None:
        """Raises `_Withdrawn` if the attempt is no longer wanted, which ends the copying of its files."""
        if self._is_withdrawn or self._link.has_exited.is_set():
            raise _Withdrawn

    def _start(self) -> None:
        """Copies what the node still lacks, and then sends it the order with the node's own paths."""
        link = self._link
        order = self.order
        launch = structs.replace(order.launch, env=link.paths.variables_there(order.launch.env))
        if link.sender:
            self._fetcher.create_files()
            link.sender.send_code(order, self._raise_if_withdrawn)
            link.sender.send_output(order, self._raise_if_withdrawn)
        theirs = with_texts_changed(structs.replace(order, launch=launch), self._path_translator())
        if link.sender and order.displaces:
            link.channel.call("displace", theirs.watch, order.displaces)
        if link.sender:
            for folder, attempt in link.sender.writers_before(order).items():
                link.channel.call("put_back", theirs.watch, link.paths.there(folder), attempt)
        with self._starting:
            self._raise_if_withdrawn()
            self.sign_of_life.parent.mkdir(exist_ok=True)
            self.sign_of_life.touch()
            self._has_started = True
            link.pass_on(theirs)

    def _path_translator(self) -> Callable[[str], str]:
        """Returns a function that replaces this machine's paths in a string with the node's.

        The function leaves a project path unchanged if it was not copied to the node, such as a venv, but exists there
        under the same absolute path.
        """
        link = self._link
        launch = self.order.launch
        words = [*(launch.command or []), *(self.order.entry.args if self.order.entry else []), launch.python or ""]
        paths = [
            path for path in project_files.outside_paths(words, [link.setup.output]) if link.paths.there(path) != path
        ]
        has = link.channel.call("exist", [*paths, *map(link.paths.there, paths)]) if paths and link.sender else []
        own = [path for at, path in enumerate(paths) if has and has[at] and not has[len(paths) + at]]
        return lambda text: (
            text if any(text == path or text.endswith(f"={path}") for path in own) else link.paths.there(text)
        )

    def _follow_until_fetched(self) -> AttemptEnded | None:
        """Fetches logs and checkpoints until the attempt ends, and then its whole folder.

        Returns how it ended, or None if the node did not report that.
        """
        link = self._link
        fetcher = self._fetcher
        checkpoints = threading.Thread(target=self._fetch_checkpoints, daemon=True)
        checkpoints.start()
        while not self._is_over.wait(_LOG_SECONDS):
            fetcher.follow_logs()
        self._keep_project_writes()
        # The files that this run wrote in the project are now saved, so the next run may start and overwrite the
        # originals.
        self.has_freed = True
        certain = threading.Timer(_USUAL_FETCH_SECONDS, link.emit, [ResourcesFreed(self.order.run_id, is_certain=True)])
        certain.start()
        try:
            checkpoints.join()
            ended = self._ended or self._saved_ending()
            fetcher.finish_logs()
            if not self._is_probe:
                fetcher.fetch_folder(is_final=True)
        finally:
            certain.cancel()
            certain.join()
        for name in sorted(fetcher.dropped_links)[:1]:
            link.emit(NodeWarning(f"the link {name} leads out of a run's folder, and so is not brought back"))
        if not ended:
            return None
        theirs = ended
        ended = with_texts_changed(ended, link.paths.here)
        # Keep the metrics as the node sent them, since a name or value that looks like a path must not be changed.
        ended = structs.replace(ended, metrics=theirs.metrics, curve=theirs.curve)
        ended = structs.replace(ended, file_use=fetcher.fetch_code(theirs.file_use))
        partial = Path(f"{self.order.files.ending}.partial")
        partial.write_bytes(msgspec.json.encode(ended))
        partial.replace(self.order.files.ending)
        return ended if self._ended else None

    def _fetch_checkpoints(self) -> None:
        """Copies the run's finished files back every few minutes, or more often with a short `node_timeout`."""
        usual = pause = min(_CHECKPOINT_SECONDS, 1.5 * self._link.setup.timeout)
        while not self._is_probe and not self._is_over.wait(pause):
            with contextlib.suppress(OSError, NodeError, LinkLost):  # errors are reported by the final fetch
                pause = usual if self._fetcher.fetch_folder(is_final=False) else min(usual, _RETRY_SECONDS)

    def _saved_ending(self) -> AttemptEnded | None:
        """Returns the `AttemptEnded` that the node saved on its disk but never sent, or None."""
        with contextlib.suppress(NodeError, msgspec.DecodeError):
            saved = self._link.node.read(self._link.paths.there(self.order.files.ending), 0, _LARGEST_ENDING)
            return structs.replace(msgspec.json.decode(saved, type=AttemptEnded), run_id=self.order.run_id)
        return None

    def _keep_project_writes(self) -> None:
        """Has the node copy the files that the run wrote in the project into the run's folder.

        Warnings tell the user where those files now are, and name any that could not be saved.
        """
        link = self._link
        watch = with_texts_changed(self.order.watch, link.paths.there) if self.order.watch else None
        if not watch or self._is_probe:
            return
        kept = msgspec.convert(link.channel.call("keep", watch, self.was_alone), project_writes.Kept)
        fix = "To keep each run's, save under {run_dir}"
        if kept.has_unsure:
            text = f"runs at the same time wrote into the project; their files are under {project_writes.UNSURE}/"
            link.emit(NodeWarning(f"{text} in the folder of the first to end. {fix}"))
        elif kept.has_any:
            link.emit(
                NodeWarning(f"what runs write into the project is kept in their folders, under {project_writes.OWN}/")
            )
        for name in kept.overwritten[:1]:
            link.emit(NodeWarning(f"runs overwrite each other's {name}, so only the last one's is kept. {fix}"))
        for name in kept.too_large[:1]:
            limit = show_size(project_writes.MAX_DATA)
            link.emit(NodeWarning(f"{name} stays on the node, as a run's new files that look like data exceed {limit}"))

    def _delete_files_on_node(self, ended: AttemptEnded | None) -> None:
        """Deletes the attempt's logs on the node, and old run folders if the disk there is nearly full.

        The attempt's own folder goes too if it was a probe, or has succeeded in a sweep without stages.
        """
        link = self._link
        paths = self.order.files
        if not link.sender:
            return
        with contextlib.suppress(NodeError, LinkLost):
            for path in (paths.log, paths.metrics, *([paths.run_dir] if self._is_probe else [])):
                link.node.remove(link.paths.there(path))
            is_finished = ended and ended.exit_code == 0 and not link.setup.keeps_folders and not self._is_probe
            link.channel.call("tidy", [os.path.basename(paths.run_dir)] if is_finished else [])
