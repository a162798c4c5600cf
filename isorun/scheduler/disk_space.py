"""Stops the sweep when a disk is full, and warns ahead when the finished runs' sizes say that it will be."""

import statistics

from msgspec import structs

from isorun.model.errors import FatalError
from isorun.model.messages import AttemptEnded
from isorun.model.notices import DiskWillFill
from isorun.model.plan import Run
from isorun.scheduler import stopping
from isorun.scheduler.actions import Actions, MeasureRun
from isorun.scheduler.events import RunMeasured
from isorun.scheduler.sweep_state import SweepState

_ALWAYS_MEASURED = 3  # an experiment's finished runs are all measured until it has this many folder sizes
# Once an experiment has a few sizes, measure at most this often, since it means walking a whole folder.
_SECONDS_BETWEEN = 30.0


def review(state: SweepState, run: Run, ended: AttemptEnded) -> AttemptEnded:
    """Returns `ended`, with `full_disk.is_certain` set if a full disk is to blame for the run's error.

    If the disk seems to have room, it is blamed only once two different runs of the experiment have had a "no space"
    error.
    """
    if not ended.full_disk or ended.full_disk.is_certain:
        return ended
    first = state.disk.first_space_error.setdefault(run.experiment.identity_hash, run.id)
    return structs.replace(ended, full_disk=structs.replace(ended.full_disk, is_certain=first != run.id))


def stop_for(state: SweepState, error: str | None, node: str | None) -> Actions:
    """Stops the sweep, since a disk is full."""
    where = f"on {node}, " if node else ""
    return stopping.fail(state, FatalError(f"{where}{error}. Make room, and the same command continues"))


def after_finished_run(state: SweepState, run: Run) -> Actions:
    """Has a finished run's folder measured now and then, to predict whether the disk will fill."""
    disk = state.disk
    history = state.history.runs[run.id]
    is_due = len(disk.sizes[run.experiment.identity_hash]) < _ALWAYS_MEASURED or state.now >= disk.next_measurement
    if is_due and not disk.has_warned:
        disk.next_measurement = state.now + _SECONDS_BETWEEN
        yield MeasureRun(run.experiment.identity_hash, history.plan.dir, history.attempts[-1].start.log)


def take_measurement(state: SweepState, measured: RunMeasured) -> Actions:
    """Notes a run folder's size, and warns if the runs to come will not fit on the disk."""
    disk = state.disk
    runs = state.history.runs
    disk.sizes[measured.experiment].append(measured.size)
    usual = {experiment: statistics.fmean(sizes) for experiment, sizes in disk.sizes.items() if sizes}
    to_come = [(experiment.identity_hash, count) for experiment, count in state.runs_to_propose().items()]
    at_most = max(usual.values()) * (len(state.runs.states) + sum(count for _, count in to_come))
    if disk.has_warned or at_most <= measured.free:
        return
    to_come += ((run.experiment.identity_hash, 1) for run in state.selected if runs[run.id].status == "pending")
    known = [(usual[experiment], count) for experiment, count in to_come if experiment in usual]
    if (needed := round(sum(size * count for size, count in known))) > measured.free:
        disk.has_warned = True
        yield DiskWillFill(measured.volume, measured.free, sum(count for _, count in known), needed)
