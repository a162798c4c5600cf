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
        if not self._is_same(os.fstat, self._fd):  # the training has closed every descriptor
            self._open()
        # The file was replaced by a copy. If it is only deleted, the reader still has it open.
        elif not self._is_same(os.stat, self._path):
            with contextlib.suppress(OSError):
                self._open()
        while line:
            line = line[os.write(self._fd, line) :]

    def _open(self) -> None:
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._identity = os.fstat(self._fd)

    def _is_same(self, stat: Callable[[Any], os.stat_result], file: int | str) -> bool:
        try:
            return os.path.samestat(stat(file), self._identity)
        except OSError:
            return False
