"""Puts a sweep's notices into words."""

import signal
from collections.abc import Iterator

from isorun.config.problems import suggest
from isorun.model import notices
from isorun.model.entries import RunPlanned
from isorun.model.notices import Level, Notice, Place
from isorun.model.outcome import AttemptWarning
from isorun.model.units import show_count, show_duration, show_size
from isorun.study import doubts
from isorun.ui.terminal.searches import describe_settings, describe_stop, warnings_about_top
from isorun.ui.text import show_status

_LEVELS: dict[str, Level] = {"ok": "good", "pruned": "plain", "interrupted": "warning", "cancelled": "warning"}
_STOP_CAUSES = {"time_limit": "the time limit is near", "request": "asked to stop", "error": "cannot go on"}
_MAX_NAMED = 5
_SEARCH_ENDINGS = {
    "runs": "has tried {}; raise `runs` to go on",
    "target": "has reached its target, after {}",
    "patience": "has stopped finding better ones, after {}; raise `patience` to go on",
    "time": "has used its time, on {}; raise `time` to go on",
    "cancelled": "was cancelled after {}; the same call goes on with it",
    "used_up": "has used up its space, which holds no more than these {}",
}


def describe(notice: Notice) -> Iterator[tuple[str, Level]]:
    """Yields the lines to print for a notice, each with its level."""
    match notice:
        case notices.Message(text, level):
            yield text, level
        case notices.RunStarted(run, place, attempt, reason):
            which = f"attempt {attempt}: " if attempt > 1 else ""
            why = f" ({which}{reason})" if reason else ""
            yield (
                _progress_line("started", f"{_id_and_label(run)} on {describe_place(place)}{why}"),
                "plain" if why else "routine",
            )
        case notices.RunWarned(run, warning):
            yield _progress_line("warning", f"{_id_and_label(run)}: {warning.text}"), _level_of(warning)
        case notices.RunEnded():
            yield _describe_ending(notice), _LEVELS.get(notice.ending.verdict.status, "bad")
        case notices.WaitingRunCancelled(run):
            yield _progress_line("cancelled", _id_and_label(run)), "warning"
        case notices.ProbeEnded(run, place):
            yield (
                _progress_line("probed", f"{run.label} on {describe_place(place)}: {_describe_probe(notice)}"),
                "plain",
            )
        case notices.BatchSearchEnded(run, result) if not result.error:
            found = f"a batch of {result.batch_size}" if result.batch_size else "no batch that fits"
            yield _progress_line("found", f"{found} for {run.label}, in {show_count(result.probes, 'probe')}"), "plain"
        case notices.RunsHeldBack(experiment, count, failures, error):
            why = f"{failures} in a row failed at once with: {error}"
            fix = "Fix that, then sweep again with --retry-failed"
            yield f"holding back {show_count(count, 'run')} of `{experiment}`, as {why}. {fix}", "alert"
        case notices.RunsReleased(experiment):
            yield f"a run of `{experiment}` works, so the rest are no longer held back", "alert"
        case notices.GpuRetired(place, error):
            fix = "See `nvidia-smi -q` and the kernel's log; the next start tries it again"
            yield f"{describe_place(place)} is out of use, and its runs go elsewhere, after {error}. {fix}", "alert"
        case notices.GpuRestored(place):
            yield f"{describe_place(place)} is in use again, since a run has met its error on another GPU too", "alert"
        case notices.DiskWillFill(volume, free, runs, needed):
            need = f"the {show_count(runs, 'run')} to come will write about {show_size(needed)}"
            yield f"the disk at {volume} has {show_size(free)} free, and {need}; make room now", "alert"
        case notices.SearchEnded(search, cause, tried):
            yield f"the search `{search}` {_SEARCH_ENDINGS[cause].format(show_count(tried, 'setting'))}", "plain"
        case notices.SearchResumed(search):
            yield f"the search `{search}` goes on, since its best run has changed", "plain"
        case notices.ParentsChosen(stage, follows, top, settings) if not settings:
            yield f"`{stage}` has nothing to run, since no run of `{follows}` has finished with an objective", "alert"
        case notices.ParentsChosen(stage, follows, top, settings):
            only_so_many = f" (only {len(settings)} of {top}, as no more have finished)" if len(settings) < top else ""
            yield (
                f"`{stage}` takes the best of `{follows}`{only_so_many}: {describe_settings(settings)}",
                "warning" if only_so_many else "plain",
            )
            yield from ((text, "warning") for text in warnings_about_top(notice))
        case notices.ParentCleaned(stage, ancestor):
            yield f"a run of `{stage}` cannot start, since {doubts.parent_cleaned(ancestor).text}", "alert"
        case notices.OutputMovedAside(runs, to):
            yield f"moved the output of {show_count(runs, 'run')} to {to}", "plain"
        case notices.StageSuperseded(stage, follows, runs):
            ids = ", ".join(run.id[:8] for run in runs[:_MAX_NAMED]) + (", ..." if len(runs) > _MAX_NAMED else "")
            kept = "`isorun results` on the output folder still lists them"
            yield (
                f"the best runs of `{follows}` have changed, so these runs of `{stage}` are superseded: {ids}. {kept}",
                "alert",
            )
        case notices.ObjectiveMissing(experiment, metric, logged):
            hint = suggest(metric, logged, "correct `objective` or `metrics`")
            yield (
                f"`{experiment}` logged no number for `{metric}`, which `search` and `early_stop` go by{hint}",
                "alert",
            )
        case notices.EditApplied(added, dropped):
            yield f"the file has changed: {added:,} added, {dropped:,} dropped", "plain"
        case notices.EditIgnored(problems):
            for line in ["the edit is ignored, and the sweep goes on as it was:", *problems.splitlines()]:
                yield line, "alert"
        case notices.Waiting(why_waiting):
            level = "routine" if why_waiting.routine else "alert" if why_waiting.broken else "warning"
            yield _progress_line("waiting", why_waiting.text), level
        case notices.Draining(running):
            yield f"draining: {show_count(running, 'run')} may finish, and no more will start", "warning"
        case notices.Stopping(cause, running):
            why = _STOP_CAUSES[cause] if isinstance(cause, str) else signal.Signals(cause).name
            why += " (press Ctrl-C again to kill at once)" if cause == signal.SIGINT and running else ""
            yield f"{why}: stopping {show_count(running, 'run')}", "warning"


def describe_place(place: Place) -> str:
    """Returns where a run executes, such as `GPU 0,1`, `host2 GPU 0` or `the CPU`."""
    gpus = f"GPU {','.join(map(str, place.gpus))}" if place.gpus else ""
    return f"{place.node} {gpus}".rstrip() if place.node else gpus or "the CPU"


def _level_of(warning: AttemptWarning) -> Level:
    """Returns how urgent a warning is. A stall is printed at once even under --quiet, since that run may never end."""
    return "alert" if warning.kind == "stalled" else "warning"


def _describe_ending(notice: notices.RunEnded) -> str:
    verdict = notice.ending.verdict
    released = notice.ending.released
    text = _id_and_label(notice.run) + ("" if notice.seconds is None else f" after {show_duration(notice.seconds)}")
    text += f": {describe_stop(notice.stopped_by)}" if notice.stopped_by else ""
    if verdict.error:
        text += f": {verdict.error}"
    elif notice.had_gpus and released:
        text += "; GPU memory is back"
    elif notice.had_gpus and released is None and verdict.status == "ok":
        text += "; this GPU cannot show whether its memory is back"
    return _progress_line(show_status(verdict.status, verdict.oom), text)


def _describe_probe(notice: notices.ProbeEnded) -> str:
    if not (result := notice.result):
        return "crowded out, so it is tried again"
    if result.fits:
        return f"a batch of {result.size} fits" + (f" in {show_size(result.used)}" if result.used else "")
    ran_out = notice.verdict.status in ("ok", "oom")
    return f"a batch of {result.size} " + ("does not fit" if ran_out else f"failed: {notice.verdict.error}")


def _progress_line(word: str, text: str) -> str:
    """Returns a progress line: a word such as `started`, padded to a fixed width, and then the text."""
    return f"{word:<11} {text}"


def _id_and_label(run: RunPlanned) -> str:
    """Returns a run's short id and its label."""
    return f"{run.id[:8]} {run.label}"
