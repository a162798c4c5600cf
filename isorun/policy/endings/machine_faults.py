"""The messages with which libraries say that the machine failed them, and not the run's own code."""

import re

from isorun.policy.endings.oom_rules import line_at

_NO_SPACE = re.compile(
    r"No space left on device|(?i:disk quota exceeded|quota exceeded.*\b122\b)|\b(ENOSPC|EDQUOT|StorageFull)\b"
    r"|PytorchStreamWriter failed writing file|inline_container\.cc.*unexpected pos|basic_ios::clear: iostream error"
    r"|database or disk is full|Not enough (free )?disk space|Not enough free space to write"
    r"|OSError: \d+ requested and \d+ written"
)
# "No space left on device" is also the error for running out of inotify watches, semaphores or shared memory segments.
_NOT_A_DISK = re.compile(r"(?i)inotify|file watchers|semget|shmget")

# Only errors that prove a hardware fault. A device-side assert, an illegal address or a failed launch is far more often
# a bug in a CUDA kernel. "GPU is lost" could be about a GPU other than the run's, so NVML is asked about that instead.
_BROKEN_GPU = re.compile(
    r"(?i)uncorrectable (ECC|NVLink) error|cudaError(ECC|Nvlink)Uncorrectable|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE"
)
_PLAIN_BUG = re.compile(
    r"device-side assert|: error: |^(Attribute|FileNotFound|Import|Index|Key|ModuleNotFound|Name|NotImplemented"
    r"|Syntax|Type|UnboundLocal|ZeroDivision)Error\b|^ValueError\b(?![^(]*\b(?i:cuda|gpu|nan)\b)"
)


def find_disk_error(text: str) -> str | None:
    """Returns the line that says that a write failed for lack of space or quota."""
    match = _NO_SPACE.search(text)
    return line_at(text, match.start()) if match and not _NOT_A_DISK.search(text) else None


def find_gpu_error(text: str) -> str | None:
    """Returns the line that says that a GPU is broken."""
    match = _BROKEN_GPU.search(text)
    return line_at(text, match.start()) if match else None


def could_be_the_gpus_fault(error: str) -> bool:
    """Returns whether a faulty GPU could have caused this error, unlike a plain bug such as a `KeyError`."""
    return not _PLAIN_BUG.search(error)
