"""Decides an attempt's status, such as ok, failed or oom, from its exit code, exceptions and log."""

import re
import signal

from isorun.model.messages import AttemptEnded
from isorun.model.outcome import AttemptWarning, Verdict
from isorun.model.output import is_secondary_error
from isorun.model.units import show_duration, show_size
from isorun.policy.endings import stacks
from isorun.policy.endings.crash_log import FatalPart, fatal_part
from isorun.policy.endings.machine_faults import find_disk_error, find_gpu_error
from isorun.policy.endings.oom_rules import FULL_GPU, ON_A_FULL_GPU, find_oom, line_at

_MAX_ERROR = 600
_RECENT_LOG = 8000
_SHORT_DELAY = 0.25
_LONG_DELAY = 1.0
_KILLED_FROM_OUTSIDE = {code for number in (signal.SIGKILL, signal.SIGTERM) for code in (-number, 128 + number)}
_CRASH_DUMP = re.compile(r"Extension modules:|\(most recent call first\)")
_SOMETHING_WAS_KILLED = re.compile(r"SIGKILL|\bKilled\b|(code|status)\W+(-9|137)\b|BrokenProcessPool|unexpectedly")


def confirmation_delay(ended: AttemptEnded, *, in_batch_job: bool) -> float:
    """Returns how many seconds to wait before trusting that an attempt ended by itself.

    Slurm, systemd and `pkill` signal processes one by one, so a run can die just before its node does. Without the
    wait, that interrupted run would be recorded as failed (or as ok, if a pipe to `tee` hides its exit code), and would
    never be resumed.
    """
    if ended.stop_reason:
        return _LONG_DELAY if ended.stop_reason == "lost_keeper" else 0
    if ended.exit_code in _KILLED_FROM_OUTSIDE or ended.finish == "terminated":
        return _LONG_DELAY
    if ended.finish == "returned" or ended.start_error:
        return 0
    return _LONG_DELAY if in_batch_job else _SHORT_DELAY


def judge(ended: AttemptEnded) -> Verdict:
    """Returns an attempt's status and error, from the evidence about how it ended."""
    verdict = _judge_ending(ended)
    if verdict.status in ("failed", "interrupted") and (full := ended.full_disk) and full.is_certain:
        error = f"the disk at {full.volume} is full or over its quota, with {show_size(full.free)} free"
        return Verdict(
            "interrupted", error=_one_line(f"{error} ({full.words})" if full.words else error), disk_full=True
        )
    return verdict


def disk_error(ended: AttemptEnded) -> str | None:
    """Returns the line in which a failed attempt says that it could not write for lack of space."""
    return next(filter(None, map(find_disk_error, _texts_of(_cause_of(ended)))), None)


def place_of_oom(ended: AttemptEnded) -> str | None:
    """Returns where in the user's code a run ran out of memory, as text for its error."""
    part = _cause_of(ended)
    frames = _frames_of(ended, part, next((text for text in part.exceptions if find_oom(text)), ""))
    place = stacks.users_place(frames, ended.workdir)
    callers = stacks.callers(frames, ended.workdir)
    return f"{place}, under {' and '.join(callers)}" if place and callers else place


def _judge_ending(ended: AttemptEnded) -> Verdict:
    """Returns an attempt's verdict from why it was stopped or how it exited.

    `judge` checks for a full disk afterwards.
    """
    limits = ended.limits
    if ended.gpu_lost and not _finished_well(ended) and (ended.exit_code or ended.stop_reason):
        return Verdict("interrupted", error="its GPU stopped answering", gpu_lost=True)
    if ended.stop_reason == "stop":
        return Verdict("interrupted")
    if ended.stop_reason in ("probed", "early_stop"):
        return Verdict("ok")
    if ended.stop_reason == "timeout":
        error = f"timed out after {show_duration(limits.timeout or 0)} (`timeout`)"
        return Verdict("timeout", error=error + ended.stack_summary)
    if ended.stop_reason == "stall_timeout":
        error = f"it printed and logged nothing for {show_duration(limits.stall_timeout or 0)} (`stall_timeout`)"
        return Verdict("timeout", error=error + ended.stack_summary)
    if ended.stop_reason == "host_memory":
        held = show_size(ended.usage.host or 0)
        cap = show_size(limits.host_memory or 0)
        return Verdict("oom", "host", f"its processes held {held}, above the `host_memory` cap of {cap}")
    if ended.stop_reason == "lost_keeper":
        return Verdict("failed", error="its keeper process was killed from outside, which ends the run")
    if ended.start_error:
        return Verdict("failed", error=ended.start_error)
    if ended.finish == "terminated":
        return Verdict("failed", error="ended early on a SIGTERM or SIGINT that isorun did not send")
    if _finished_well(ended):
        return Verdict("ok")
    if ended.exit_code == 0 and ended.finish != "raised":
        gone = "the process exited with code 0 before the function returned"
        return Verdict("failed", error=gone) if ended.must_return and not ended.finish else Verdict("ok")
    return _judge_failure(ended)


def exit_warnings(ended: AttemptEnded) -> list[AttemptWarning]:
    """Returns warnings for an attempt whose code finished, but whose process did not exit cleanly."""
    if ended.stop_reason == "exit_timeout":
        waited = show_duration(ended.limits.exit_timeout)
        text = f"its threads or other ranks had not ended {waited} after it finished, and were stopped"
        return [AttemptWarning("exit_timeout", text + ended.stack_summary)]
    if _finished_well(ended) and ended.exit_code and not ended.stop_reason:
        return [
            AttemptWarning(
                "unclean_exit", f"after its code had finished, the process {_describe_exit_code(ended.exit_code)}"
            )
        ]
    if ended.exit_code == 0 and not ended.stop_reason and _ends_in_oom(ended.log_tail):
        text = "it exited 0 right after an out-of-memory traceback, so it may have stopped early"
        return [AttemptWarning("swallowed_oom", f"{text}; let that exception end the program, and isorun recovers")]
    return []


def _ends_in_oom(log_tail: str) -> bool:
    return bool(log_tail) and any(map(find_oom, fatal_part(log_tail, by_signal=True).exceptions))


def booking_warnings(booking: int | str | None, peak: int | None) -> list[AttemptWarning]:
    """Returns a warning if an attempt held more GPU memory than its `gpu_memory`."""
    if isinstance(booking, int) and peak and peak > booking:
        return [
            AttemptWarning(
                "over_booking", f"it held {show_size(peak)}, more than its `gpu_memory` of {show_size(booking)}"
            )
        ]
    return []


def _finished_well(ended: AttemptEnded) -> bool:
    """Returns whether the run's code finished without an error, and no outside SIGKILL followed.

    Such a kill could have cut short a checkpoint that was still being saved.
    """
    killed_from_outside = ended.exit_code == -signal.SIGKILL and not ended.stop_reason
    return ended.finish in ("returned", "exited") and not ended.exceptions and not killed_from_outside


def _judge_failure(ended: AttemptEnded) -> Verdict:
    """Returns the verdict for an attempt that crashed: a GPU fault, an OOM, or an ordinary failure."""
    texts = _texts_of(part := _cause_of(ended))
    if ended.hardware != "CPU" and (line := next(filter(None, map(find_gpu_error, texts)), None)):
        return Verdict("interrupted", error=_one_line(f"a fault of the GPU's hardware: {line}"), gpu_lost=True)
    for text in texts:
        if found := find_oom(text):
            return Verdict("oom", found[0], " ".join(found[1].split()))
    if ended.kernel_oom_kill and (ended.exit_code in (-9, 137) or any(map(_SOMETHING_WAS_KILLED.search, texts))):
        return Verdict("oom", "host", "the kernel's OOM killer ended it with SIGKILL")
    for text in texts:
        if match := ON_A_FULL_GPU.search(text):
            if (ended.gpu_fullness or 0) >= FULL_GPU:
                full = f"the GPU was {ended.gpu_fullness:.0%} full"
                return Verdict("oom", "gpu", _one_line(f"{full}: {line_at(text, match.start())}"))
            if "CUDA_ERROR_OUT_OF_MEMORY" in ended.log_tail[-_RECENT_LOG:]:
                # JAX only logs that it ran out of memory, and then raises a different error.
                return Verdict("oom", "gpu", _one_line(line_at(text, match.start())))
    raised = [text for text in part.exceptions if not text.startswith("SystemExit")]
    cause = next((text for text in raised if not is_secondary_error(text)), raised[0] if raised else "")
    place = stacks.users_place(_frames_of(ended, part, cause), ended.workdir)
    return Verdict("failed", error=_one_line(_name_cause(ended, part, cause)) + (f" ({place})" if place else ""))


def _cause_of(ended: AttemptEnded) -> FatalPart:
    """Returns the exceptions and log lines that explain why an attempt failed.

    The log is searched only if the worker reported no exception, or only a side effect such as a lost connection to
    another rank.
    """
    if ended.exceptions and not any(map(is_secondary_error, ended.exceptions[:1])):
        return FatalPart(ended.exceptions, [], ended.tracebacks)
    logged = fatal_part(ended.log_tail, by_signal=(ended.exit_code or 0) < 0)
    return FatalPart(
        [*ended.exceptions, *logged.exceptions], logged.last_lines, [*ended.tracebacks, *logged.tracebacks]
    )


def _texts_of(part: FatalPart) -> list[str]:
    """Returns the texts to search for known errors: each exception's message, then the log's last lines."""
    return [*part.exceptions, "\n".join(part.last_lines)]


def _frames_of(ended: AttemptEnded, part: FatalPart, cause: str) -> list[stacks.Frame]:
    """Returns the stack frames to show for a failure: the first stack that includes the user's code.

    It tries the exception `cause`, and then the other exceptions. If there is no `cause`, it also tries faulthandler's
    "Fatal Python error" dump.
    """
    raised = sorted(zip(part.exceptions, part.tracebacks, strict=False), key=lambda pair: pair[0] != cause)
    # A DataLoader puts its worker's traceback into the message.
    found = [stacks.frames_in_traceback(f"{frames}\n{message}") for message, frames in raised]
    if ended.exit_code and "Fatal Python error" in ended.log_tail and not cause:
        found.append(stacks.frames_in_dump(ended.log_tail.rpartition("Fatal Python error")[2]))
    return next((frames for frames in found if any(frame.is_users for frame in frames)), [])


def _name_cause(ended: AttemptEnded, part: FatalPart, cause: str) -> str:
    """Returns the text that names why an attempt failed: its exception, or its exit code and last line."""
    headline = _headline(cause)
    if headline and (ended.exit_code or 0) >= 0:
        return headline
    last_words = headline or next((line for line in reversed(part.last_lines) if not line.startswith(" ")), "")
    how = _describe_exit_code(ended.exit_code)
    return f"{how}; last output: {last_words}" if last_words and not _CRASH_DUMP.search(last_words) else how


def _headline(exception: str) -> str:
    """Returns the line that sums up an exception's message, which is usually the first.

    If the message contains another traceback, as a DataLoader's does, it is the last line.
    """
    lines = [line for line in exception.splitlines() if line.strip()] or [""]
    if "Traceback (most recent call last)" in exception:
        return lines[-1]
    return " ".join(lines[:2]) if lines[0].rstrip().endswith(":") else lines[0]


def _describe_exit_code(exit_code: int | None) -> str:
    if exit_code is None:
        return "could not be ended"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MAX_ERROR else text[: _MAX_ERROR - 3] + "..."
