"""Adds the experiment of an `isorun run` to the sweep file, with the code as it is now."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from isorun.config import values
from isorun.config.editing import SweepText
from isorun.config.from_call import CallOptions, experiment_keys
from isorun.config.load import load_tree
from isorun.config.problems import Problems
from isorun.config.reader import parse_tree
from isorun.config.tree import YamlNode, from_python
from isorun.files.archive import CodeArchive
from isorun.model.call import Call
from isorun.model.errors import UsageError
from isorun.model.history import SweepHistory
from isorun.model.outcome import ENDED_WELL
from isorun.model.params import canonical
from isorun.model.plan import Experiment, Sweep, experiments_in
from isorun.store import journal, reserved_names
from isorun.store.code.kept import CodeAtCall
from isorun.study.code_versions import files_of

_MAX_REPEATS_TRIED = 20  # how many earlier calls with the same options have their code compared file by file


class Submission(NamedTuple):
    """An `isorun run` that has been checked, with what to save for it."""

    sweep: Sweep  # the loaded sweep file, including this call's new experiment
    call: Call
    text: SweepText  # the edited file, not saved yet
    code: CodeAtCall | None  # the snapshot to save, or None if an earlier call's snapshot is reused


@contextlib.contextmanager
def one_call_at_a_time(file: Path) -> Iterator[None]:
    """Makes `isorun run` calls on one file take turns.

    It locks the folder, since the file itself is replaced and may not exist yet.
    """
    try:
        folder = os.open(os.path.dirname(os.path.realpath(file)), os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"--file: {error.filename}: {error.strerror}") from None
    try:
        with contextlib.suppress(OSError):  # go on unlocked if the file system has no locks
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            # Unlock explicitly: closing is not enough while a forked sweep has the same descriptor.
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def prepare(options: CallOptions, file: Path) -> Submission:
    """Returns the experiment of an `isorun run`, checked and added to the sweep file's text.

    Nothing is saved yet.
    """
    text = SweepText(file)
    if metric := options.min or options.max:
        text.set_objective(metric, "min" if options.min else "max")
    draft = _Draft(text.edited(), file)
    keys = experiment_keys(options, draft.workdir, has_objective="objective" in draft.top)
    alone, _ = draft.load_with(keys)
    reserved_names.check(alone)
    history = journal.replay(alone.output)
    code = CodeAtCall(alone, history)
    versions = _Versions(draft, alone, history, code)
    keys, is_new = versions.choose(keys)
    if is_new:
        text.add_experiment(keys)
        if _Draft(text.edited(), file).experiments[-1].plain() != keys:
            raise UsageError(f"{file}: isorun cannot add to this layout; make `experiments` a plain list at its end")
    sweep, own = draft.load_with(keys, is_alone=False)
    open_ended = (experiment for experiment in own if experiment.searched or experiment.race or experiment.after)
    call = Call(
        runs=frozenset(run.id for run in sweep.runs if run.experiment in own),
        open_ended=frozenset(experiment.identity_hash for experiment in open_ended),
        identities=frozenset(experiment.identity_hash for experiment in own),
    )
    return Submission(sweep, call, text, code if keys["code"] == code.fingerprint else None)


class _Draft:
    """The sweep file, before the call's experiment is added."""

    def __init__(self, text: str, file: Path) -> None:
        self._file = file
        problems = Problems(str(file))
        root = parse_tree(text, problems)
        problems.raise_any()
        self.top: dict[str, YamlNode] = root.value if isinstance(root.value, dict) else {"experiments": root}
        listed = self.top["experiments"].children if "experiments" in self.top else []
        self.experiments = [node for node in listed if isinstance(node.value, dict)]
        self._listed = listed

    @property
    def workdir(self) -> Path:
        with contextlib.suppress(KeyError, ValueError):  # loading the file will report the mistake
            return (self._file.parent / values.expand_path(self.top["workdir"].text)).resolve()
        return self._file.parent.resolve()

    def load_with(self, keys: dict[str, Any], *, is_alone: bool = True) -> tuple[Sweep, list[Experiment]]:
        """Loads the sweep with the experiment that `keys` describes added to it.

        Returns the sweep, and the `Experiment` objects that came from `keys`. With `is_alone`, the file's other
        experiments are left out, unless `keys` has `after`.
        """
        problems = Problems(str(self._file))
        others = [] if is_alone and "after" not in keys else self._listed
        listed = YamlNode([*others, from_python(keys, problems)], 0)
        try:
            sweep = load_tree(YamlNode(self.top | {"experiments": listed}, 1), self._file, problems)
        except UsageError as error:
            raise UsageError(re.sub(rf"(?m)^{re.escape(str(self._file))}: ", "", str(error))) from None
        program = "entry" if "entry" in keys else "command"
        experiments = experiments_in(sweep.runs, sweep.searches, sweep.stages)
        return sweep, [experiment for experiment in experiments if experiment.places.get(program) == problems.place(0)]


class _Versions:
    """Chooses an experiment's `version` by comparing today's code with that of earlier `isorun run`s."""

    def __init__(self, draft: _Draft, alone: Sweep, history: SweepHistory, code: CodeAtCall) -> None:
        self._draft = draft
        self._history = history
        self._code = code
        self._archive = CodeArchive(alone.output)
        self._earlier = [_keys_of(node) for node in reversed(draft.experiments) if "code" in node.value]

    def choose(self, keys: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Returns the experiment's keys with `version` and `code` added, and whether it is new to the file.

        Unchanged code keeps its earlier version, and changed code gets the next number.
        """
        ours = {"code", *([] if "version" in keys else ["version"])}
        wanted = canonical(keys)
        repeats = (
            earlier
            for earlier in self._earlier
            if canonical({key: value for key, value in earlier.items() if key not in ours}) == wanted
        )
        for tried, earlier in enumerate(repeats):
            if self._is_same(earlier["code"], is_tried=tried < _MAX_REPEATS_TRIED) or (
                not tried and self._has_used_no_edited_file(earlier)
            ):
                return earlier, False
        for at, earlier in enumerate(self._earlier):
            if self._is_same(earlier["code"], is_tried=at == 0):
                return keys | {key: earlier[key] for key in sorted(ours, reverse=True) if key in earlier}, True
        numbers = [earlier["version"] for earlier in self._earlier if type(earlier.get("version")) is int]
        version = keys.get("version", max(numbers, default=0) + 1)
        return keys | {"version": version, "code": self._code.fingerprint}, True

    def _is_same(self, fingerprint: str, *, is_tried: bool) -> bool:
        """Returns whether the current code is the same as the snapshot with this fingerprint.

        If the fingerprints differ and `is_tried` is set, the files are compared one by one, ignoring those that runs
        write.
        """
        if fingerprint == self._code.fingerprint:
            return True
        return is_tried and self._code.equals(self._archive.manifest(fingerprint))

    def _has_used_no_edited_file(self, keys: dict[str, Any]) -> bool:
        """Returns whether an earlier experiment's runs all ended well, and the files they used are unchanged.

        Then adding or editing an unrelated file, such as plot.py, does not repeat those runs.
        """
        sweep, own = self._draft.load_with(keys)
        identities = {experiment.identity_hash for experiment in own}
        runs = [run for run in self._history.runs.values() if run.plan.experiment in identities]
        has_unplanned = any(run.id not in self._history.runs for run in sweep.runs)
        if not runs or has_unplanned or any(run.status not in ENDED_WELL for run in runs):
            return False
        endings = filter(None, (run.attempts[-1].end for run in runs))
        if any(warning.kind == "code_changed" for end in endings for warning in end.warnings):
            return False  # a run read an edited file that the snapshot does not hold
        used = {path for run in runs for path in files_of(self._history, run.attempts[-1])}
        return self._code.agrees_on(self._archive.manifest(keys["code"]), used)


def _keys_of(node: YamlNode) -> dict[str, Any]:
    """Returns an experiment's keys as plain values. `code` stays text, even if it has only digits."""
    return dict(node.plain()) | {"code": node.value["code"].text}
