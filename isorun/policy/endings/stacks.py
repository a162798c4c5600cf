"""Finds the user's own code in Python stacks, as tracebacks and faulthandler print them."""

import codecs
import re
from collections.abc import Sequence
from typing import NamedTuple

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+),? in (\S+)')
_THREAD = re.compile(r"(?m)^(Current thread|Thread|Stack)\b.*\(most recent call first\):$")
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib(64)?/python3[\w.]*/|/isorun/(worker/|boot\.py)|/torchinductor_")
_EVALUATION = re.compile(r"(?i)evaluat|(\b|_)eval(\b|_)|validat|predict|generate|test_step")
_MAX_CALLERS = 4


class Frame(NamedTuple):
    """One line of a Python stack."""

    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        """Returns whether this line is in the user's own code, and not in a library."""
        return self.file.endswith(".py") and not _LIBRARY.search(self.file)

    def describe(self, workdir: str) -> str:
        """Returns the place as messages show it, such as `train.py:41, in evaluate`."""
        place = f"{self.file.removeprefix(f'{workdir}/')}:{self.line}"
        return place if self.function == "<module>" else f"{place}, in {self.function}"


def frames_in_traceback(text: str) -> list[Frame]:
    """Returns the frames of a traceback, the innermost last."""
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def frames_in_dump(text: str) -> list[Frame]:
    """Returns the frames of all threads in faulthandler's output, as one list.

    Each thread's innermost frame comes last, and the thread that got the signal comes after the other threads.
    """
    _, *parts = _THREAD.split(text)
    threads = sorted(zip(parts[::2], parts[1::2], strict=True), key=lambda thread: thread[0] != "Thread")
    frames = (frame for _, stack in threads for frame in reversed(frames_in_traceback(stack)))
    return [Frame(_unescaped(frame.file), frame.line, _unescaped(frame.function)) for frame in frames]


def users_place(frames: Sequence[Frame], workdir: str) -> str | None:
    """Returns the innermost frame of the user's code, such as `train.py:12, in fit`."""
    own = _users_frames(frames, workdir)
    return own[-1].describe(workdir) if own else None


def callers(frames: Sequence[Frame], workdir: str) -> list[str]:
    """Returns the names of the functions that led to the user's innermost frame, the nearest first.

    In an OOM message they show whether a `forward` was called for training or for evaluation.
    """
    own = _users_frames(frames, workdir)
    # Include the innermost function whose name suggests evaluation even if it is a library's, such as
    # `Trainer.evaluate`.
    evaluating = [frame.function for frame in frames if _EVALUATION.search(frame.function)][-1:]
    names = dict.fromkeys([*(frame.function for frame in reversed(own)), *evaluating])
    return [name for name in list(names)[1:] if name not in ("<module>", "forward")][:_MAX_CALLERS]


def _users_frames(frames: Sequence[Frame], workdir: str) -> list[Frame]:
    """Returns the user's frames inside the workdir, or all the user's frames if there are none.

    Those inside are preferred because a file elsewhere could be a library installed with `pip install -e`.
    """
    own = [frame for frame in frames if frame.is_users]
    return [frame for frame in own if frame.file.startswith(f"{workdir}/") or not frame.file.startswith("/")] or own


def _unescaped(text: str) -> str:
    """Returns text with the backslash escapes of a stack dump turned back into characters."""
    return codecs.decode(text.encode(), "unicode_escape", "replace") if text.isascii() else text
