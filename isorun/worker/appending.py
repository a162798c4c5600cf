"""Appends to one of an attempt's files from inside its training."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any


class AppendingFile:
    """A file that a training appends to directly, so that it depends on no other process.

    It stays open, as closing is slow on NFS.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._open()

    def append(self, line: bytes) -> None:
        # Open the file again if the training has closed our descriptor, as code that closes all descriptors does.
        if not self._is_same(os.fstat, self._fd):
            self._open()
        # If the path no longer leads to the open file, reopen it. If the file was deleted, reopening fails and the old
        # descriptor is kept, since whoever reads the file still has it open.
        elif not self._is_same(os.stat, self._path):
            with contextlib.suppress(OSError):
                new = os.open(self._path, os.O_WRONLY | os.O_APPEND)
                os.dup2(new, self._fd, inheritable=False)  # keeps the number, which another thread could be using
                os.close(new)
                self._identity = os.fstat(self._fd)
        while line:
            line = line[os.write(self._fd, line) :]

    def _open(self) -> None:
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._identity = os.fstat(self._fd)

    def _is_same(self, stat: Callable[[Any], os.stat_result], file: int | str) -> bool:
        """Returns whether a path or a descriptor still leads to the file that was opened."""
        try:
            return os.path.samestat(stat(file), self._identity)
        except OSError:
            return False
