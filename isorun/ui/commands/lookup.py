"""Finds what a command line names: a sweep's results, or some of its runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from isorun.config.load import load
from isorun.config.problems import suggest
from isorun.model.errors import UsageError
from isorun.model.history import RunHistory
from isorun.model.params import label
from isorun.sources.sweep_file import check_selection, no_match
from isorun.store import journal, lock
from isorun.store.recent import recent_sweeps
from isorun.store.results import Results
from isorun.study.selection import Selection
from isorun.ui.text import near_path

DEFAULT_FILE = "isorun.yaml"


def split_target(words: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Returns the sweep file or output folder that the arguments begin with, and the other arguments.

    If the first argument is neither a sweep file nor a folder, it returns isorun.yaml and all the arguments.
    """
    if words and (words[0].endswith((".yaml", ".yml", ".json")) or "/" in words[0] or _is_sweep(words[0])):
        is_label = "=" in words[0] and not os.path.exists(words[0])
        if not is_label:
            return words[0], words[1:]
    return DEFAULT_FILE, words


def _is_sweep(word: str) -> bool:
    """Returns whether a word names an existing file, or an output folder (one with a journal)."""
    return os.path.isfile(word) or os.path.isfile(Path(word, journal.NAME))


def open_results(target: str, only: Sequence[str] = ()) -> Results:
    """Opens the results of a sweep file or an output folder.

    Raises UsageError for a glob of `only` that picks nothing.
    """
    if folder := _output_folder(target):
        results = Results(folder, only=only)
        plans = [run.plan for run in results.runs]
        searches = set(filter(None, map(results.search_label, results.by_id))) if only else ()
        if (glob := results.selection.first_unmatched(plans, searches)) is not None:
            raise no_match(glob, {plan.name for plan in plans})
        return results
    sweep = load(target, check_code=False)
    results = Results(sweep.output, sweep, only=only)
    assert results.agenda
    check_selection(results.agenda)
    return results


def open_several(targets: Sequence[str], only: Sequence[str]) -> dict[str, Results]:
    """Opens the results of several sweeps, keyed by the file or folder that named each.

    Each glob of `only` must match a run in at least one of them. A sweep that is named twice counts once.
    """
    if len(targets) < 2:
        return {target: open_results(target, only) for target in targets or [DEFAULT_FILE]}
    by_output: dict[Path, tuple[str, Results]] = {}
    for target in targets:
        results = open_results(target)
        results.selection = Selection(only)
        by_output.setdefault(results.output, (target, results))
    plans = [run.plan for _, results in by_output.values() for run in results.runs]
    if (glob := Selection(only).first_unmatched(plans, ())) is not None:
        raise no_match(glob, {plan.name for plan in plans})
    return dict(by_output.values())


def open_running(target: str) -> Results:
    """Opens results like `open_results`, but from the output folder if the sweep file is invalid.

    So a running sweep can still be stopped while its file is being edited.
    """
    try:
        return open_results(target)
    except UsageError:
        return Results(find_output(target)[1])


def find_output(target: str) -> tuple[str | None, Path]:
    """Returns the sweep file (None if `target` is a folder) and the output folder.

    If the file is invalid, as in the middle of an edit, it looks for a running sweep that was started from that file.
    """
    if folder := _output_folder(target):
        return None, folder
    try:
        return target, load(target, check_code=False).output
    except UsageError as error:
        noted = (Path(sweep.output) for sweep in recent_sweeps() if sweep.file == os.path.realpath(target))
        for folder in (*noted, Path(target).absolute().parent / "runs" / Path(target).stem):
            if lock.live_holder(folder):
                return target, folder.resolve()
        raise UsageError(f"{error}\nA sweep can also be named by its output folder, as in: isorun stop DIR") from None


def _output_folder(target: str) -> Path | None:
    """Returns the output folder if `target` names one or its journal, and None if it names no folder.

    Raises UsageError for a folder that has no journal.
    """
    folder = Path(target).parent if Path(target).name == journal.NAME else Path(target)
    if not os.path.isdir(folder):
        return None
    if not os.path.isfile(folder / journal.NAME):
        below = [str(found.parent) for depth in ("*", "*/*") for found in folder.glob(f"{depth}/{journal.NAME}")]
        hint = f"did you mean {below[0]}?" if below else "give a sweep file, or the output folder of one"
        raise UsageError(f"{target}: there is no {journal.NAME} in this folder; {hint}")
    return folder.resolve()


def find_run(results: Results, wanted: str, *, prefer_started: bool = True) -> RunHistory:
    """Returns the one run whose name or label is `wanted`, or whose id starts with `wanted`.

    Raises UsageError if no run matches, or several do. With `prefer_started`, runs that have not started are ignored if
    a started run matches.
    """
    found = find_runs(results, wanted)
    found = [run for run in found if run.attempts and prefer_started] or found
    if len(found) > 1:
        choices = "".join(f"\n  {run.plan.id[:8]}  {_label_of(run, results)}" for run in found[:20])
        raise UsageError(f"`{wanted}` fits {len(found):,} runs; give the id of one:{choices}")
    return found[0]


def _label_of(run: RunHistory, results: Results) -> str:
    return label(run.plan.name, results.shown_params(run.plan.id))


def find_runs(results: Results, wanted: str) -> list[RunHistory]:
    """Returns the runs whose name or label is `wanted`, or else those whose id starts with `wanted`.

    Raises UsageError if there is none.
    """
    labels = {run.plan.id: _label_of(run, results) for run in results.runs}
    found = [run for run in results.runs if wanted in (run.plan.name, labels[run.plan.id])]
    found = found or [run for run in results.runs if run.plan.id.startswith(wanted)]
    if not found:
        if any(id.startswith(wanted) for id in results.sweep_history.runs):
            raise UsageError(
                f"the file no longer has run {wanted}; give its output folder, {near_path(str(results.output))}"
            )
        names = labels.values() if "=" in wanted else {run.plan.name for run in results.runs}
        hint = suggest(wanted, names, "`isorun results` lists their ids")
        raise UsageError(f"no run is called `{wanted}`{hint}")
    return found
