"""Where things lie in an output folder."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from isorun.files.use import read_log
from isorun.metrics.files import read_points
from isorun.model.entries import AttemptStarted
from isorun.model.errors import FatalError
from isorun.model.messages import AttemptEnded
from isorun.model.metrics import MetricsFile
from isorun.model.plan import ConfigFile, Experiment, Objective, PickledFunction
from isorun.model.timeline import MemorySample
from isorun.study.summary import RunMetrics

LOGS = "logs"
# isorun deletes these folders itself, so their names must not clash with a folder of the user's.
LEDGERS = ".isorun-written"
SNAPSHOT = ".isorun-snapshot"
PRIVATE_CODE = ".isorun-private"


class AttemptPaths(NamedTuple):
    """An attempt's log and metrics files, relative to the output folder.

    They lie outside the run's folder, which a training may wipe.
    """

    log: str
    metrics: str
    params: str
    memory: str
    ending: str
    wandb_config: str
    trainer_stop: str
    files: str

    @classmethod
    def of(cls, run_dir: str, number: int) -> "AttemptPaths":
        """Returns the paths of the files of a run's attempt with this number."""
        return cls.beside(f"{LOGS}/{run_dir}.{number}.log")

    @classmethod
    def beside(cls, log: str) -> "AttemptPaths":
        """Returns the paths of all of an attempt's files, given the path of its log."""
        stem = log.removesuffix(".log")
        suffixes = ("metrics.jsonl", "params.json", "memory.json", "ending.json", "wandb.yaml", "stop", "files")
        return cls(log, *(f"{stem}.{suffix}" for suffix in suffixes))

    def config_file(self, base: ConfigFile | None) -> str | None:
        """Returns the path of the attempt's copy of the config file `base`, or None if there is none.

        The copy keeps the original's suffix, such as `.yaml`, since many scripts choose their parser by it.
        """
        return f"{self.log.removesuffix('.log')}.config{base.path.suffix}" if base else None


def unused_attempt_paths(output: Path, run_dir: str, first: int) -> tuple[int, AttemptPaths]:
    """Returns the lowest attempt number, from `first` up, whose files do not exist, and its paths.

    The disk is checked because a damaged journal may have lost attempts whose files remain.
    """
    for number in itertools.count(first):
        paths = AttemptPaths.of(run_dir, number)
        if not any(os.access(f"{output}/{path}", os.F_OK) for path in (paths.log, paths.metrics)):
            break
    return number, paths


def function_path(function: PickledFunction) -> str:
    """Returns where in the output folder a function that was passed from Python is saved."""
    return f"functions/{function.data_hash}.pickle"


def save_functions(folder: Path, experiments: Iterable[Experiment]) -> None:
    """Writes each pickled training function that was passed from Python to the output folder."""
    for function in filter(None, (experiment.program.pickled for experiment in experiments)):
        path = folder / function_path(function)
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(function.data)
        except OSError as error:
            raise FatalError(f"{path} cannot be written: {error.strerror}") from None


def remove_scratch(path: Path) -> None:
    """Deletes a temporary folder and all that it holds, ignoring errors."""
    shutil.rmtree(path, ignore_errors=True)


def read_ending(
    output: Path, start: AttemptStarted, files: Sequence[MetricsFile], objective: Objective | None
) -> AttemptEnded:
    """Returns how an attempt ended, from the file that its node saved, with the metrics read again.

    If the node saved no such file, the attempt is taken to have been interrupted.
    """
    try:
        ended = msgspec.json.decode((output / AttemptPaths.beside(start.log).ending).read_bytes(), type=AttemptEnded)
    except (OSError, ValueError, msgspec.DecodeError):
        ended = AttemptEnded(run_id=start.id, stop_reason="stop", log_is_read=False)
    if not ended.file_use.fingerprint:
        log = f"{output}/{AttemptPaths.beside(start.log).files}"
        ended = msgspec.structs.replace(ended, file_use=read_log(log, has_failed=bool(ended.exit_code)))
    run = RunMetrics(objective, read_points)
    for file in files:
        run.read_attempt(file)
    if ended.ran_to_end:
        run.mark_as_run_to_end()
    return msgspec.structs.replace(ended, metrics=run.attempts[-1].summary(), curve=run.summary())


def tidy_attempt(output: Path, start: AttemptStarted, timeline: Sequence[MemorySample]) -> None:
    """Deletes an ended attempt's temporary files, and saves its memory timeline."""
    paths = AttemptPaths.beside(start.log)
    for path in (paths.ending, paths.files):
        with contextlib.suppress(OSError):
            os.unlink(f"{output}/{path}")
    if timeline:
        # A full disk is ignored here, since the next write to the journal reports it.
        with contextlib.suppress(OSError):
            (output / paths.memory).write_bytes(msgspec.json.encode(timeline))
