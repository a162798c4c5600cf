"""Copies an attempt's logs and its run's folder back from the node.

File names and links from the node are checked, so that none leads outside the run's folder.
"""

import contextlib
import os
import re
from pathlib import Path

from msgspec import structs

from isorun.backends.transfer import files
from isorun.backends.transfer.channel import Channel, NodeError
from isorun.backends.transfer.files import CHUNK, FileInfo, Listing, NodeFiles
from isorun.backends.transfer.paths import NodePaths
from isorun.files.archive import CodeArchive
from isorun.model.file_use import FileUse
from isorun.model.messages import StartAttempt
from isorun.store import incoming
from isorun.worker.files import kinds

_SETTLED_NANOSECONDS = 10**9
_ONLY_GROWS = re.compile(r"\.(log|txt|out|csv|jsonl)$|tfevents")
_HASH = re.compile(r"[0-9a-f]{16}")


class Fetcher:
    """Copies one attempt's logs and folder back from its node."""

    def __init__(self, order: StartAttempt, output: str, channel: Channel, node: NodeFiles, paths: NodePaths) -> None:
        self._order = order
        self._output = Path(output)
        self._channel = channel
        self._node = node
        self._paths = paths
        self.dropped_links: set[str] = set()
        self._offsets = dict.fromkeys((order.files.log, order.files.metrics), 0)

    def create_files(self) -> None:
        """Creates this machine's copies of the attempt's log, metrics, params and config files.

        The node creates the same files for itself.
        """
        order = self._order
        paths = self._order.files
        os.makedirs(os.path.dirname(paths.log), exist_ok=True)
        os.makedirs(paths.run_dir, exist_ok=True)
        for path in self._offsets:
            Path(path).write_bytes(b"")
        Path(paths.params).write_text(order.params_json, encoding="utf-8")
        if paths.config_file and not order.problem:
            Path(paths.config_file).touch(mode=0o600)
            Path(paths.config_file).write_text(order.config_text, encoding="utf-8")

    def follow_logs(self) -> None:
        """Appends the new parts of the node's log and metrics files to our copies."""
        for path in self._offsets:
            with contextlib.suppress(NodeError):  # the node has not created the file yet
                while data := self._node.read(self._paths.there(path), self._offsets[path], CHUNK):
                    files.write_piece(path, self._offsets[path], data)
                    self._offsets[path] += len(data)
                    if len(data) < CHUNK:
                        break

    def finish_logs(self) -> None:
        """Fetches the rest of the log and metrics files. One that the run has rewritten is fetched whole."""
        self.follow_logs()
        for path in self._offsets:
            if self._channel.call("digest", self._paths.there(path)) not in (None, files.digest_of(path)):
                os.truncate(path, 0)
                self._offsets[path] = 0
        self.follow_logs()

    def fetch_folder(self, *, is_final: bool) -> bool:
        """Replaces this machine's copy of the run's folder with the node's, in one step.

        Unless `is_final`, the run is still going, so files that it is writing are skipped. Returns whether no file was
        skipped.
        """
        ours = self._order.files.run_dir
        theirs = self._paths.there(ours)
        local = files.list_folder(ours)
        wanted = {name: info for name, info in self._node.list(theirs).items() if files.is_plain_path(name)}
        new = {name: info for name, info in wanted.items() if not files.is_same(info, local.get(name))}
        if not new and wanted.keys() == local.keys():
            return True
        unsettled = set() if is_final else self._being_written(new)
        staging = incoming.new_folder(self._output)
        try:
            due = [name for name, info in new.items() if info.kind == "file" and name not in unsettled]
            files.for_each(due, lambda name: self._download(f"{theirs}/{name}", staging / name, new[name], is_final))
            if not is_final:
                now = self._node.list(theirs)
                unsettled.update(name for name in due if now.get(name) != new[name] and not _ONLY_GROWS.search(name))
                wanted = _without_unfinished_files(wanted, local, unsettled, staging)
            self._complete_staging_folder(staging, wanted, theirs)
            incoming.put_in_place(staging, Path(ours))
        finally:
            files.remove(str(staging))
        return not unsettled

    def fetch_code(self, use: FileUse) -> FileUse:
        """Copies the source files that the run used into the output folder's code archive, named by hash.

        Returns `use`, with the paths of those files made relative to this machine's workdir.
        """
        if not (watch := self._order.watch) or not use.fingerprint:
            return use
        archive = CodeArchive(self._output)
        code = {}
        for name, hash in use.code.items():
            path = self._paths.here(os.path.normpath(os.path.join(self._paths.there(watch.workdir), name)))
            if not _HASH.fullmatch(hash):
                continue
            code[os.path.relpath(path, watch.workdir)] = hash
            is_private = kinds.is_private(path, watch.workdir, watch.umask)
            if archive.file(hash) is None and not is_private:
                # This fails if the file is private on the node, since it was then not archived.
                with contextlib.suppress(NodeError):
                    contents = self._node.read(self._paths.there(f"{watch.archive}/{hash}"), 0, kinds.LARGEST_SOURCE)
                    kinds.save_once(f"{archive.files}/{kinds.hash_of(contents)}", contents)
        return structs.replace(use, code=code, fingerprint=archive.add_manifest(code))

    def _being_written(self, new: Listing) -> set[str]:
        """Returns the files that were changed so recently that they may be half written."""
        since = self._channel.call("now") - _SETTLED_NANOSECONDS
        return {name for name, info in new.items() if info.modified > since and not _ONLY_GROWS.search(name)}

    def _download(self, theirs: str, ours: Path, info: FileInfo, is_final: bool) -> None:
        try:
            self._node.download(theirs, str(ours), info)
        except NodeError:
            if is_final:  # while the run is going, it can delete a listed file, so that is no error
                raise

    def _complete_staging_folder(self, staging: Path, wanted: Listing, theirs: str) -> None:
        """Completes the fetched folder with subfolders, unchanged files and links.

        Links come last, so that nothing is written through one.
        """
        for name, info in wanted.items():
            if info.kind == "folder":
                (staging / name).mkdir(parents=True, exist_ok=True)
            elif info.kind == "file" and not (staging / name).exists():
                incoming.reuse(Path(self._order.files.run_dir, name), staging / name)
        links = {name: info.target for name, info in wanted.items() if info.kind == "link"}
        for name, target in links.items():
            if not any(str(parent) in links for parent in Path(name).parents) and not os.path.lexists(staging / name):
                folder = os.path.dirname(f"{theirs}/{name}")
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                os.symlink(os.path.relpath(os.path.join(folder, target), folder), staging / name)
        for path in (staging / name for name in links):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(staging):
                path.unlink()
                self.dropped_links.add(str(path.relative_to(staging)))


def _without_unfinished_files(wanted: Listing, local: Listing, unsettled: set[str], staging: Path) -> Listing:
    """Returns the listing without the files that are still being written, and deletes their downloads.

    `unsettled` names those files. If there are any, all that the local folder already has is kept too.
    """
    if not unsettled:
        return wanted
    # A checkpoint can be a folder of files, so skip the whole folder if any file in it is still being written.
    groups = tuple(os.path.dirname(name) + "/" for name in unsettled if "/" in name)
    kept = dict(local)
    for name, info in wanted.items():
        if name in unsettled or f"{name}/".startswith(groups):
            if info.kind == "file":
                files.remove(str(staging / name))
        else:
            kept[name] = info
    for group in groups:
        if group[:-1] not in local:
            files.remove(str(staging / group))
    return kept
