"""Finds the part of a log that killed the run, leaving out errors that it logged and survived."""

import copy
import re
from collections import deque
from collections.abc import Iterator

from msgspec import Struct

from isorun.model.output import is_secondary_error, without_colour

# torch.distributed puts this before an exception that nothing caught.
_UNCAUGHT_ON_A_RANK = re.compile(r"\[rank\d+\]:")
_LAUNCHER_PREFIX = re.compile(
    r"^(\[(rank|default)\d+\]: ?|\[\d+,\d+\]<std\w+>: ?| *\d+: |\(\w[\w. ]* pid=\d+[^)]*\) )+"
)
_GROUP_MARGIN = re.compile(r"^ +[|+] ")
_HEADER = "Traceback (most recent call last)"
_LINK = re.compile(r"During handling of the above|The above exception was the direct cause|Original Traceback")
_IGNORED_EXCEPTION = re.compile(r"Exception ignored|Error in atexit|Exception in thread|--- Logging error")
_FRAME_STARTS = (" ", "\t", "│", "╰")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(: |:?$)")
_SOURCE_FOLLOWS = re.compile(r'\s+File "')

_RECOVERY = re.compile(
    r"(?i)attempting to recover|recovered from|retrying with|falling back to|(reducing|halving) (the )?batch"
    r"|skipping (this |the )?(batch|step|sample|iteration)"
)
_PROGRESS = re.compile(r"""(?i)\b(step|epoch|iter|iteration|loss)['"]?[ :=\[]+\d""")
_BAR = re.compile(r"(?:%\|.*?\| *|^ *(?=\S+ +(?:\[[=.>]|━)))(\d+/\d+)")
# Lines that do not count as progress even if they name a step or a loss, since W&B, Slurm and exit hooks print such
# lines while the program dies.
_PRINTED_AT_EXIT = re.compile(r"(?i)^\s|^(wandb|comet|slurmstepd|srun)|checkpoint|\bsav(ed|ing)\b|fail|crash")
_MERE_WARNING = re.compile(r"(?<!NCCL )\bWARN(ING)?\b|\w+Warning:|: W |^\[?W\d")
_LAST_LINES = 12
_MAX_LINE = 2000


class FatalPart(Struct, frozen=True):
    """The part of a run's log that tells why it died: its last exceptions, and its last lines."""

    exceptions: list[str]  # the one raised last comes first
    last_lines: list[str]  # the lines that were printed outside any traceback, if they could hold the cause
    tracebacks: list[str]  # the frames of each exception


class _SignsOfLife(Struct):
    """Counts of output that suggests a run was still going.

    `progress` counts lines such as "step 12", `bars` the steps of progress bars, and `lines` other output too.
    """

    progress: int = 0
    bars: int = 0
    lines: int = 0


# The most output that can follow a traceback before the run is taken to have survived that error. The three limits are
# for a run killed by a signal, a run that exited, and one failed rank among several. Some output is normal, since
# progress bars are redrawn as they close, messages can be pages long, and other ranks train on until they are stopped.
_AFTER_A_CRASH = _SignsOfLife(progress=0, bars=3, lines=40)
_AFTER_AN_EXIT = _SignsOfLife(progress=1, bars=3, lines=400)
_AFTER_ONE_RANK = _SignsOfLife(progress=50, bars=50, lines=2000)


class _Traceback(Struct):
    """One Python traceback that was found in a log.

    `lines` is its exception's message, and `signs_before` counts the output up to it. `aside` marks an error that does
    not end the program, as in another thread or an exit hook. `uncaught` marks one that torch.distributed printed with
    a `[rankN]:` prefix.
    """

    lines: list[str]
    frames: list[str]
    signs_before: _SignsOfLife
    linked: bool  # it is chained to the exception before it
    aside: bool
    uncaught: bool


def fatal_part(log: str, *, by_signal: bool) -> FatalPart:
    """Returns the exceptions and last lines in a log that explain why the run died."""
    read = _ParsedLog(log)
    recent = read.not_survived(_AFTER_A_CRASH if by_signal else _AFTER_AN_EXIT)
    chain: list[_Traceback] = []
    for traceback in (traceback for traceback in recent if not traceback.aside):
        chain.append(traceback)
        if not traceback.linked:
            break
    if chain and not any(traceback.uncaught or is_secondary_error(traceback.lines[0]) for traceback in chain):
        return _as_fatal_part(chain, [])
    earlier = read.not_survived(_AFTER_ONE_RANK) if chain else recent
    others = [traceback for traceback in earlier if not any(traceback is member for member in chain)]
    return _as_fatal_part(chain + others, read.loose[-_LAST_LINES:])


def _as_fatal_part(raised: list[_Traceback], last_lines: list[str]) -> FatalPart:
    """Returns these tracebacks and lines as a `FatalPart`."""
    return FatalPart(
        ["\n".join(traceback.lines) for traceback in raised],
        last_lines,
        ["\n".join(traceback.frames) for traceback in raised],
    )


class _ParsedLog:
    """The end of a log, split into its tracebacks and the lines around them."""

    def __init__(self, log: str) -> None:
        self.loose: list[str] = []  # lines outside tracebacks, since the run last showed progress
        self._raised: list[_Traceback] = []
        self._signs = _SignsOfLife()
        self._bar_steps: deque[str] = deque(maxlen=4)
        self._message: list[str] | None = None
        frames: list[str] = []
        open_tracebacks = 0
        linked = False
        aside = False
        source_follows = False
        for printed, line in _without_prefixes(log):
            is_source = source_follows and line.startswith(" ")
            source_follows = bool(_SOURCE_FOLLOWS.match(line))
            frames += [line] if source_follows and open_tracebacks else []
            if _LINK.search(line):
                linked = True
                aside = bool(self._raised) and self._raised[-1].aside
                self._message = None
            elif _IGNORED_EXCEPTION.search(line):
                aside = True
                self._message = None
            if _HEADER in line:
                open_tracebacks = open_tracebacks + 1
                self._message = None
            elif is_source or source_follows or not line or (open_tracebacks and line.startswith(_FRAME_STARTS)):
                continue
            elif not self._is_sign_of_life(line, in_traceback=bool(open_tracebacks)) and open_tracebacks:
                self._message = [line]
                uncaught = bool(_UNCAUGHT_ON_A_RANK.search(printed))
                self._raised.append(_Traceback(self._message, frames, copy.copy(self._signs), linked, aside, uncaught))
                open_tracebacks = open_tracebacks - 1
                linked = False
                aside = False
                frames = []

    def not_survived(self, most: _SignsOfLife) -> list[_Traceback]:
        """Returns the tracebacks that may have killed the run, the newest first.

        Those are the ones followed by no more output than `most`, and any that torch.distributed marked as uncaught.
        """
        now = self._signs
        return [
            traceback
            for traceback in reversed(self._raised)
            if traceback.uncaught
            or (
                now.progress - traceback.signs_before.progress <= most.progress
                and now.bars - traceback.signs_before.bars <= most.bars
                and now.lines - traceback.signs_before.lines <= most.lines
            )
        ]

    def _is_sign_of_life(self, line: str, *, in_traceback: bool) -> bool:
        """Records a line of output, and returns whether it shows that the run was still going.

        A progress bar, a line such as "step 12" and a message of recovery all do. Any other line outside a traceback,
        except a warning, is added to the latest exception's message, or else to `self.loose`.
        """
        if in_traceback and _EXCEPTION.match(line):
            return False
        self._signs.lines += 1
        if bar := _BAR.search(line):
            self._signs.bars += bar[1] not in self._bar_steps
            self._bar_steps.append(bar[1])
            self.loose = self.loose[-1:]
        elif _RECOVERY.search(line):
            self._raised = [traceback for traceback in self._raised if traceback.uncaught]
            self.loose = []
        elif _PROGRESS.search(line) and not _PRINTED_AT_EXIT.search(line):
            self._signs.progress += 1
            self.loose = [line]
        else:
            if not in_traceback and line.strip() and not _MERE_WARNING.search(line):
                (self.loose if self._message is None else self._message).append(line)
            return False
        self._message = None
        return True


def _without_prefixes(log: str) -> Iterator[tuple[str, str]]:
    """Yields each line twice, as a pair: as it was printed, and without prefixes.

    A prefix is what a launcher or a logger puts before each line, such as `[rank0]:` or a timestamp.
    """
    stamp = None
    for printed in without_colour(log).splitlines():
        line = _LAUNCHER_PREFIX.sub("", printed[:_MAX_LINE])
        if _HEADER in line and not (stamp and stamp.match(line)):
            before = line.partition(_HEADER)[0]
            stamp = re.compile(re.sub(r"\d+", r"\\d+", re.escape(before))) if re.search(r"\d", before) else None
        if stamp and (stamped := stamp.match(line)):
            line = line[stamped.end() :]
        yield printed, _GROUP_MARGIN.sub("", line)
