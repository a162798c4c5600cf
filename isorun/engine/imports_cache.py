"""Remembers what each entry imports first, for as long as its sources stay the same."""

import os
from collections import ChainMap
from pathlib import Path

from isorun.config.imports import EntryImports, read_imports
from isorun.model.plan import Experiment, Sweep
from isorun.store.code.snapshot import Snapshot
from isorun.worker.files.ledger import state_of

_Key = tuple[Path | None, str, str | None]


class ImportsCache:
    """Remembers which libraries each entry imports before it does anything else, for warm workers."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._imports: dict[_Key, EntryImports] = {}
        # The size and modification time of each entry's source files, to notice edits.
        self._states: dict[_Key, object] = {}

    def of(self, experiment: Experiment) -> EntryImports | None:
        """Returns what an experiment's entry imports, or None if that has not been read yet."""
        return self._imports.get(_key_of(experiment))

    def refresh(self, experiment: Experiment, snapshot: Snapshot | None) -> None:
        """Reads which libraries an entry imports, unless that is known and its files are unchanged."""
        program = experiment.program
        known = self.of(experiment)
        key = _key_of(experiment)
        if not experiment.code or program.kind == "command" or (known and self._states[key] == _file_states_of(known)):
            return
        file = experiment.code.resolve()
        workdir = self._sweep.workdir
        import_path = ChainMap(experiment.env, self._sweep.env, os.environ).get("PYTHONPATH", "")
        folders = [file.parent if program.target.endswith(".py") else workdir]
        folders += (workdir / folder.replace("{workdir}", ".") for folder in import_path.split(os.pathsep) if folder)
        if snapshot:
            file = snapshot.locate(file)
            folders = list(map(snapshot.locate, folders))
        self._imports[key] = read_imports(file, program.function, folders)
        self._states[key] = _file_states_of(self._imports[key])


def _file_states_of(imports: EntryImports) -> object:
    """Returns the size and modification time of each source file of these imports, to notice edits."""
    return [state_of(os.path.realpath(source)) for source in imports.sources]


def _key_of(experiment: Experiment) -> _Key:
    return experiment.code, experiment.program.function, experiment.kept_code
