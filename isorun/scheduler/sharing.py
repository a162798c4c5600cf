"""Handles runs that write the same file, such as a fixed `best.pt`.

An attempt that read another run's version is discarded and repeated. Runs that write the file then "take turns": they
run one at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from isorun.model.entries import FileShared, SharingEnded
from isorun.model.file_use import Clash, FileUse, Overwrite, attempt_name, family_of
from isorun.model.history import RunHistory, SweepHistory
from isorun.model.notices import WaitReason
from isorun.model.outcome import AttemptWarning, Verdict
from isorun.model.plan import Run
from isorun.policy.placement.fitting import ResourceRequest
from isorun.scheduler.actions import FilePlan
from isorun.scheduler.states import Lost
from isorun.scheduler.sweep_state import SweepState

_MAX_REPEATS = 3
_CURE = 'save that file under {run_dir}, or set `cwd: "{run_dir}"`'


class Review(NamedTuple):
    """What follows from an attempt's use of shared files: its verdict, warnings and journal entries."""

    verdict: Verdict
    warnings: list[AttemptWarning]
    entries: list[FileShared | SharingEnded]


def review(history: SweepHistory, run: RunHistory, use: FileUse, verdict: Verdict) -> Review:
    """Checks the files that a run's last attempt read and wrote for clashes with other runs, and returns what to do."""
    clashes = [clash for clash in use.clashes if _clash_is_possible(history, clash)]
    # An unproven clash makes runs write the file one at a time only if this run has already been discarded once. If the
    # two runs' files are not known to differ, both might just have built the same cache.
    proven = [clash for clash in clashes if clash.is_proven or _times_discarded(run)]
    findings: list[Clash | Overwrite] = [*proven, *use.overwrites]
    entries: list[FileShared | SharingEnded] = []
    warnings: list[AttemptWarning] = []
    for finding in {family_of(finding.path): finding for finding in reversed(findings)}.values():
        entry = _entry_for(history, run, finding)
        is_news = entry.family not in history.shared_files
        if is_news or _changes_who_takes_turns(history, entry):
            entries.append(entry)
        if is_news and not warnings:
            warnings.append(_shared_file_warning(run, finding, takes_turns=bool(entry.experiments)))
    if clashes:
        clash = max(clashes, key=lambda clash: (clash.kind == "lost", clash.is_proven))
        if proven and not warnings:
            text = f"it had to run again, since other runs write {clash.path} too; {_CURE}"
            warnings.append(AttemptWarning("shared_file", text))
        return Review(_discarding_verdict(run, clash, verdict), warnings, entries)
    families = history.taking_turns.get(run.plan.experiment or "")
    if families and verdict.status == "ok" and use.fingerprint and families.keys().isdisjoint(use.written):
        entries.insert(0, SharingEnded(experiment=run.plan.experiment or ""))
    return Review(verdict, warnings, entries)


def plan_files(history: SweepHistory, run: RunHistory, *, is_probe: bool) -> FilePlan:
    """Returns what a run's next attempt needs to know about earlier attempts' and other runs' files."""
    ancestors: list[str] = []
    ancestor = run
    while parent := history.runs.get(ancestor.plan.parent or ""):
        ancestors += _names_of_attempts(parent)
        ancestor = parent
    counted = run.attempts[run.discarded :]
    families = history.taking_turns.get(run.plan.experiment or "", {})
    return FilePlan(
        used_before=sorted({path for attempt in counted for path in history.code.get(attempt.fingerprint or "", {})}),
        earlier_attempts=_names_of_attempts(run),
        ancestors=ancestors,
        follows_discarded=bool(run.attempts) and not counted and not is_probe,
        inherited=[family for family, is_inherited in families.items() if is_inherited],
    )


def line_of(history: SweepHistory, run: Run) -> str | None:
    """Returns the name of a separate queue for a run that may have to wait for a shared file, or None.

    In the common queue, such a run would hold up the runs behind it.
    """
    if _times_discarded(history.runs[run.id]):
        return run.id
    return run.experiment.identity_hash if run.experiment.identity_hash in history.taking_turns else None


def whose_turn(state: SweepState, waiting: list[ResourceRequest]) -> tuple[list[ResourceRequest], list[WaitReason]]:
    """Returns the requests whose next run shares no file with a running run, and why the rest wait."""
    going = [current.assignment for node in state.nodes.by_id.values() for current in node.runs.values()]
    going += (lost.assignment for lost in state.runs.of_type(Lost).values())
    if not any(request.line for request in [*waiting, *(assignment.request for assignment in going)]):
        return waiting, []
    ahead = [assignment.run for assignment in going]
    free = []
    reasons = []
    for request in waiting:
        run = state.next_in_line(request)
        if not (why := next(_reasons_to_wait(state.history, run, ahead), None)):
            free.append(request)
            continue
        reasons.append(WaitReason("shared file", why, routine=True))
        if request.line == run.id:
            # Let a run that is repeated after a clash go before later runs, or they would keep it waiting until the
            # sweep ends.
            ahead.append(run)
    return free, reasons


def _reasons_to_wait(history: SweepHistory, run: Run, others: Sequence[Run]) -> Iterator[str]:
    """Yields each reason why a shared file keeps `run` from running at the same time as `others`."""
    families = history.taking_turns.get(run.experiment.identity_hash, {})
    for other in others:
        for family in families.keys() & history.taking_turns.get(other.experiment.identity_hash, {}).keys():
            yield f"runs that write {family} take turns"
        # Keep a run away from others if an attempt of it was discarded for reading another run's file. After one
        # discard, it does not run beside runs of the same script, which most likely write the same files. After two, it
        # runs alone.
        repeats = max(_times_discarded(history.runs[run.id]), _times_discarded(history.runs[other.id]))
        if repeats > 1 or (repeats and run.experiment.code == other.experiment.code):
            yield "a run that read another's file is repeated on its own"


def _times_discarded(run: RunHistory) -> int:
    """Returns how many of a run's attempts read another run's file, since it last got fresh retries."""
    return sum(bool(attempt.end and attempt.end.verdict.is_discarded) for attempt in run.round)


def _names_of_attempts(run: RunHistory) -> list[str]:
    return [attempt_name(run.plan.id, attempt.start.at) for attempt in run.attempts[run.discarded :]]


def _clash_is_possible(history: SweepHistory, clash: Clash) -> bool:
    """Returns False if the other run had ended by `clash.unless_ended_by`, and so was not writing the file."""
    at = clash.unless_ended_by
    other = history.runs.get(clash.other_run or "")
    if at is None or not other:
        return True
    begun = (attempt for attempt in other.attempts if attempt.start.at <= at)
    return any(not attempt.end or (attempt.end.at or attempt.start.at) > at for attempt in begun)


def _entry_for(history: SweepHistory, run: RunHistory, finding: Clash | Overwrite) -> FileShared:
    """Returns the journal entry which records that runs share a file.

    The entry also names the experiments, if any, whose runs must now run one at a time.
    """
    family = family_of(finding.path)
    if isinstance(finding, Overwrite) and not finding.is_read_back:
        return FileShared(family=family, experiments=[])
    runs = filter(None, [run, history.runs.get(finding.other_run or "")])
    experiments = sorted({known.plan.experiment or "" for known in runs})
    is_inherited = isinstance(finding, Clash) and finding.kind == "inherited"
    return FileShared(family=family, experiments=experiments, is_inherited=is_inherited)


def _changes_who_takes_turns(history: SweepHistory, entry: FileShared) -> bool:
    """Returns whether `entry` adds an experiment to those whose runs write the file one at a time.

    It is also true if `entry` is the first to say that an experiment's runs load the copy that another run left.
    """
    known = (history.taking_turns.get(experiment, {}).get(entry.family) for experiment in entry.experiments)
    return any(is_inherited is None or (entry.is_inherited and not is_inherited) for is_inherited in known)


def _discarding_verdict(run: RunHistory, clash: Clash, verdict: Verdict) -> Verdict:
    """Returns the verdict for an attempt that read another run's file: it is repeated, or it fails."""
    if verdict.status == "cancelled":
        return Verdict("cancelled", is_discarded=True)
    other = _name_of(clash.other_run, run)
    if clash.kind == "lost":
        error = f"it read {clash.path}, but {other} had overwritten the one that it needs; have each run {_CURE}"
        return Verdict("failed", error=error, is_discarded=True)
    if _times_discarded(run) >= _MAX_REPEATS:
        error = f"{other} changes {clash.path} even while it runs on its own, so no result would be its own; {_CURE}"
        return Verdict("failed", error=error, is_discarded=True)
    if clash.kind == "inherited":
        error = f"it began from the {clash.path} that {other} had left"
    else:
        error = f"it read {clash.path} after {other} {'had' if clash.is_proven else 'may have'} replaced it"
    return Verdict("interrupted", error=error, is_discarded=True)


def _shared_file_warning(run: RunHistory, finding: Clash | Overwrite, *, takes_turns: bool) -> AttemptWarning:
    own = f"run {run.plan.id[:8]}"
    other = _name_of(finding.other_run, run)
    if isinstance(finding, Clash) and finding.kind == "inherited":
        text = f"{own} began from the {finding.path} of {other}, so runs now take turns"
        text += ". Only the last run's copy stays, and the others go to displaced/"
    else:
        text = f"{own} and {other} both write {finding.path}, so only the last run's copy survives"
        text += ", and runs that write it now take turns" if takes_turns else ""
    return AttemptWarning("shared_file", f"{text}. To keep each copy and run in parallel, {_CURE}")


def _name_of(run_id: str | None, beside: RunHistory) -> str:
    """Returns how a message about the run `beside` refers to the writer of a file, given its `run_id`."""
    if run_id == beside.plan.id:
        return "its own earlier try"
    return f"run {run_id[:8]}" if run_id else "another program"
