"""Tells whether anything has emptied a file, however much was written to it afterwards."""

import contextlib
import ctypes
import os

_KEEP_SIZE = 1
_FAR_PAST_THE_END = 1 << 36
_BLOCK = 4096
_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)


class TruncationMark:
    """Detects that a file was truncated, as by `open(path, "w")`, even if it has grown again since.

    It reserves one disk block far past the file's end, without changing the file's size. Truncating frees that block,
    so a missing block is the proof. On NFS it detects nothing.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._is_set = self._reserve()

    def was_truncated(self) -> bool:
        """Returns whether the file was truncated. Call it once, when nothing writes to the file any more."""
        if not self._is_set:
            return False
        before = os.fstat(self._fd)
        was_freed = self._reserve()
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, before.st_size)
            os.utime(self._fd, ns=(before.st_atime_ns, before.st_mtime_ns))
        return was_freed

    def _reserve(self) -> bool:
        """Reserves the block. Returns True if that took new disk space, so the block was not there before."""
        before = os.fstat(self._fd).st_blocks
        if _fallocate:
            _fallocate(self._fd, _KEEP_SIZE, ctypes.c_int64(_FAR_PAST_THE_END), ctypes.c_int64(_BLOCK))
        return os.fstat(self._fd).st_blocks > before
