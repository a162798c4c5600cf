"""Which checkpoint a later attempt must not be given, because resuming from it has just failed."""

import itertools
import re

from msgspec import structs

from isorun.model.history import RunHistory
from isorun.model.messages import AttemptEnded
from isorun.model.metrics import counters_in
from isorun.model.outcome import Verdict
from isorun.model.plan import ResumeConfig
from isorun.policy.endings.circuit_breaker import AT_ONCE_SECONDS

_MAX_SKIPPED = 3  # the most checkpoints to skip in a row, since the cause may lie elsewhere
_CUT_SHORT = re.compile(
    r"PytorchStreamReader|UnpicklingError|EOFError|BadZipFile|SafetensorError|unexpected EOF|truncated file"
    r"|Can't find a valid checkpoint|trainer_state\.json|OSError: \[Errno 22\]"
)
_RECENT_LOG = 2000


def skipped_checkpoints(run: RunHistory) -> list[tuple[str, int]]:
    """Returns the path and modification time of each checkpoint that has just failed to load.

    Only the latest unbroken series of such failures counts. Once an attempt ends in any other way, the newest
    checkpoint is tried again.
    """
    ended = (attempt for attempt in reversed(run.round) if attempt.end)
    failed = itertools.takewhile(lambda attempt: attempt.end and attempt.end.verdict.bad_checkpoint, ended)
    return [(given.path, given.modified) for attempt in failed if (given := attempt.start.checkpoint)]


def review_failure(run: RunHistory, resume: ResumeConfig | None, ended: AttemptEnded, verdict: Verdict) -> Verdict:
    """Returns the verdict, changed to blame the checkpoint if a resumed attempt failed before training.

    It sets `bad_checkpoint` if that checkpoint can be skipped, and otherwise adds a hint to the error.
    """
    *earlier, attempt = run.attempts
    given = attempt.start.checkpoint
    if not (resume and given and given.is_passed):
        return verdict
    is_cut_short = bool(_CUT_SHORT.search(f"{verdict.error}\n{ended.log_tail[-_RECENT_LOG:]}"))
    usual_names = {name for attempt in earlier if attempt.end for name in attempt.end.metrics.last}
    # Do not blame the checkpoint if the attempt logged metrics, since it has then probably loaded. But a script can log
    # something, such as its model's size, before loading. So if the error suggests a damaged file, the checkpoint
    # counts as loaded only if the attempt logged a step, an epoch, or every metric that earlier attempts logged.
    if (logged := ended.metrics.last) and (not is_cut_short or counters_in(logged) or usual_names <= logged.keys()):
        return verdict
    # If nothing suggests a damaged file, and there are no earlier metrics to compare with, blame the checkpoint only if
    # the attempt failed quickly. Otherwise the time does not matter, since a large model is slow to load.
    if not (is_cut_short or usual_names or (ended.seconds or 0) <= AT_ONCE_SECONDS):
        return verdict
    # Decide whether the next attempt may skip this checkpoint. It can fall back to an older one only if the script is
    # passed `{checkpoint}`. With no older one, the training would start over and overwrite this file, so skip it only
    # if the error shows that it is damaged.
    may_skip = resume.names_checkpoint if given.has_older else is_cut_short
    if may_skip and len(skipped_checkpoints(run)) < _MAX_SKIPPED:
        return structs.replace(verdict, bad_checkpoint=True)
    return structs.replace(verdict, error=f"{verdict.error}; it was resuming from {given.path}, so check `resume` too")
